"""An env is read as its author meant it, or refused with the cause."""

import os
import sys
from pathlib import Path

import cloudpickle
import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import paramserver
from paramserver.core.comm.messages import EnvSetup, Recipe
from paramserver.core.env_slot import EnvSlot
from paramserver.core.spaces.observations import ObservationLayout
from paramserver.tools.export import export
from workers.envs import kinds
from workers.envs.checked import EnvFault
from workers.envs.describe import describe
from workers.envs.factory import Factory

import toys
from helpers import testbeds
from helpers.commands import mpiexec, run, script, train_command
from helpers.run_files import latest, replay, summary
from helpers.short_runs import COLLECT, SCORED, SHORT, SHORT_PPO
from toys import box


def checked(make, exact=False, evaluation=False, log_info=()):
    """The env as an explorer holds it, and the columns that it writes to."""
    env = kinds.build(Factory(cloudpickle.dumps(Recipe(make, {}))), EnvSlot(0, evaluation), 0)
    space = env.description.observation_space
    env.configure([EnvSetup((space,), env.description.mask_key, exact, log_info)])
    return env, ObservationLayout(space).empty(1)


def showing(space, value):
    class Showing(toys.Paid):
        observation_space = space

        def observe(self):
            return value

    return checked(Showing)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (box(2, 0, 9, np.int32), [0.7, 0.2], "0.7, which its dtype int32"),
        (box(2, 0, 255, np.uint8), [3, 300], "300, which its dtype uint8"),
        (box((8, 8), 0, 255, np.uint8), np.full((8, 8), 0.5), "0.5, which its dtype uint8"),
        (box(1, 0, 1, np.bool_), [2], "2, which its dtype bool"),
        (spaces.Discrete(3), 1.5, "1.5, which its dtype int64"),
        (spaces.MultiBinary(2), [0.2, 1], "0.2, which its dtype int8"),
        (box(2), np.array(["1", 2], object), "must be all numbers"),
        (box(2), [None, 2], "must be all numbers"),
        (box(2), [1j, 2], "must be all numbers"),
        (box((3, 16, 16), 0, 1), np.full((3, 16, 16), np.nan), "holds nan"),
    ],
)
def test_a_value_that_would_be_changed_is_refused(space, value, message):
    env, seen = showing(space, value)
    with pytest.raises(EnvFault, match=f"observation .*{message}"):
        env.reset(0, seen, 0)


@pytest.mark.parametrize(
    ("space", "value"),
    [(box(3, 0, 9), np.array([2.0, 3, True], object)), (box(3, 0, 9, np.int32), [2.0, 3.0, 1.0])],
)
def test_numbers_of_any_type_are_taken_where_nothing_is_lost(space, value):
    env, seen = showing(space, value)
    env.reset(0, seen, 0)
    assert seen["vector"].tolist() == [[2, 3, 1]]


def stepping(**changes):
    class Stepping(toys.Paid):
        def step(self, action):
            usual = {"observation": np.zeros(2), "reward": 1, "terminated": 0, "truncated": 0}
            return tuple({**usual, "info": {}, **changes}.values())

    env, seen = checked(Stepping, log_info=("speed",))
    env.reset(0, seen, 0)
    return env.step(0, seen, 0)


@pytest.mark.parametrize("value", [float("nan"), 0.5, "False"])
def test_an_unclear_end_flag_is_refused(value):
    with pytest.raises(EnvFault, match="terminated"):
        stepping(terminated=value)


def test_tensors_count_wherever_numpy_can_take_them_and_are_named_where_not():
    testbeds.require(module="torch")
    import torch

    info = {"success": torch.tensor(True), "speed": torch.tensor([2.0])}
    outcome = stepping(reward=torch.tensor(3), terminated=torch.tensor(True), info=info)
    assert outcome == (3, True, False, {"success": 1, "speed": 2})
    learning = torch.ones(2, requires_grad=True)
    for field, change in [
        ("observation", {"observation": learning}),
        ("reward", {"reward": learning[0] * 1}),
        (r"info\['speed'\]", {"info": {"speed": learning[0] * 1}}),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cloudpickle, "dumps", lambda recipe: recipe)  # It cannot be pickled.
            patch.setattr(cloudpickle, "loads", lambda recipe: recipe)
            with pytest.raises(EnvFault, match=f"from step: {field} is a Tensor.*detach"):
                stepping(**change)


class Wrapped:
    """A scalar of some array library."""

    def __init__(self, value):
        self.value = value

    def __array__(self, dtype=None, copy=None):
        return np.array(self.value)


@pytest.mark.parametrize("isolate", [False, True])
def test_such_scalars_reach_the_log_and_a_key_that_never_comes_is_named(solo, capsys, isolate):
    class Reporting(toys.Paid):
        def step(self, action):
            return *super().step(action)[:4], {"success": Wrapped(True), "speed": Wrapped(2.0)}

    settings = {**SCORED, "isolate_envs": isolate, "envs_per_explorer": 1}
    result = solo.train(Reporting, out="run", log_info=["speed", "sped"], **settings)
    assert (result.summary["eval"]["success_rate"], latest("run", "info/speed")) == (1, 2)
    (notice,) = (line for line in capsys.readouterr().err.splitlines() if "log_info" in line)
    assert "log_info has sped" in notice and notice.endswith("Its keys are: speed, success.")


@pytest.mark.parametrize(
    ("space", "read_as"),
    [
        (box((4, 40, 40, 3), 0, 255, np.uint8), (40, 40, 12)),
        (box((4, 3, 40, 30), 0, 255, np.uint8), (40, 30, 12)),
        (box((3, 40, 40), 0, 255), (40, 40, 3)),
        (box((84, 84), 0, 1), (84, 84, 1)),
        (box((64, 64, 3), -1, 1, np.float64), (64, 64, 3)),
        (box((3, 40, 40), -np.inf, np.inf), None),
        (box((20, 17), 0, 1), None),
        (box((30, 20, 20), 0, 1), None),
    ],
)
def test_what_counts_as_an_image(space, read_as):
    layout = ObservationLayout(describe(toys.Spaced(space, box(1)), None).observation_space)
    assert layout.columns.get("image0", [None])[0] == read_as


@pytest.mark.parametrize(
    ("dtype", "high", "stored"), [(np.uint8, 255, np.uint16), (np.float32, 1, np.float32)]
)
def test_a_large_image_is_stored_as_the_means_of_its_squares(solo, dtype, high, stored):
    image = (np.random.default_rng(0).random((3, 85, 130)) * high).astype(dtype)
    space = box(image.shape, 0, high, dtype)

    def make():
        env = toys.Spaced(space, spaces.Discrete(2))
        return gymnasium.wrappers.TransformObservation(env, lambda _: image, space)

    policy = solo.train(make, out="run", **COLLECT, buffer_size=300).policy
    padded = np.pad(image, ((0, 0), (0, 7), (0, 2)), "edge")
    means = padded.reshape(3, 46, 2, 66, 2).mean(axis=(2, 4)).transpose(1, 2, 0)
    row = replay("run")["image0"][0]
    assert row.dtype == stored and np.abs(row / (4 if high > 1 else 1) - means).max() <= 1e-6
    assert policy.observation_space == space and policy.act(image) in (0, 1)
    with pytest.raises(paramserver.InputError, match=r"image_size makes observation \(92, 132, 3"):
        solo.train(make, **COLLECT, replay_from="run", image_size=0)


def test_an_image_keeps_each_pixel_in_its_place_and_its_fractions():
    frames = np.random.default_rng(0).random((2, 3, 16, 17), np.float32)
    env, seen = showing(box(frames.shape, 0, 1), frames)
    env.reset(0, seen, 0)
    assert seen["image0"][0, 5, 7].tolist() == frames[:, :, 5, 7].ravel().tolist()


class FloatBlink(gymnasium.wrappers.TransformObservation):
    def __init__(self):
        def enlarged(image):
            return np.kron(image[..., 0] / 255, np.ones((2, 2)))[None].astype(np.float32)

        super().__init__(toys.Blink(), enlarged, box((1, 24, 24), 0, 1))


def test_a_float_image_task_is_solved_by_convolutions_and_the_start_says_so(trainer, capsys):
    settings = {"net_arch": [32], "deterministic": True, "eval_every": 1e9, "eval_episodes": 50}
    result = trainer.train(FloatBlink, algo="dqn", frame_stack=2, steps=3000, **settings)
    assert result.summary["eval"]["mean_return"] > 0.95
    assert "an image of 24 x 24 with 1 channel(s), by convolutions" in capsys.readouterr().out


@pytest.mark.parametrize("keys", [None, ["board"]])
@pytest.mark.parametrize("settings", [{**SHORT, "algo": "dqn"}, SHORT_PPO], ids=["dqn", "ppo"])
def test_a_mask_in_the_observation_is_obeyed_everywhere(solo, capsys, settings, keys):
    # The env raises at a forbidden action.
    solo.train(toys.MaskInObservation, out="run", observation_keys=keys, **settings)
    assert "masked by observation['action_mask']" in capsys.readouterr().out
    seen = {"board": np.zeros((8, 1), np.float32), "action_mask": np.eye(8, dtype=np.int64)}
    policy = paramserver.load("run")
    assert policy.act(seen).tolist() == list(range(8))
    assert policy.act({key: value[5] for key, value in seen.items()}) == 5
    export("run", "p.onnx", best=False, action_masks=False)
    feed = {f"observation/{key}": value for key, value in seen.items()}
    assert onnxruntime.InferenceSession("p.onnx").run(None, feed)[0].tolist() == list(range(8))


def test_a_part_that_cannot_be_read_may_be_left_out(solo, capsys):
    def env():
        return toys.Spaced(spaces.Dict(place=box(2), order=spaces.Text(12)), box(1))

    with pytest.raises(paramserver.InputError, match=r"a Text space.*--observation-keys place\."):
        solo.train(env)
    result = solo.train(env, observation_keys=["place"], **SHORT)
    assert result.summary["updates"] and solo.evaluate(result.policy, env, episodes=1).returns
    assert "['order']: not read" in capsys.readouterr().out


def test_minigrid_trains_on_its_image_and_direction(solo):
    keys = {"observation_keys": ["image", "direction"], "max_episode_steps": 20}
    result = solo.train("minigrid:MiniGrid-Empty-5x5-v0", **keys, **SHORT_PPO)
    assert result.summary["updates"] > 0


def test_the_start_of_a_run_says_what_was_understood(solo, capsys):
    solo.train("Pendulum-v1", **COLLECT)
    solo.train(toys.Reach, algo="td3", observation_keys=["observation", "desired_goal"], **COLLECT)
    said = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {
        "Observation 3 number(s), normalised",
        "Action Box(-2, 2, (1,), float32)",
        "Algorithm sac by default, with the preset Pendulum-v*",
        "['achieved_goal']: 2 number(s), normalised, for hindsight alone",
        "Goals hindsight, by compute_reward",
        "Algorithm td3, with no preset",
    } <= set(said)


class NoSeed(toys.Paid):
    def reset(self):
        return super().reset()


class NoOptions(toys.Paid):
    def reset(self, seed=None):
        return super().reset()


@pytest.mark.parametrize(
    ("env", "missing"),
    [
        (NoSeed, "NoSeed.reset takes no seed"),
        (lambda: gymnasium.Wrapper(NoOptions()), "no options"),
    ],
)
def test_a_reset_with_the_wrong_signature_is_shown_the_right_one(solo, env, missing):
    with pytest.raises(paramserver.InputError, match=rf"{missing}.*seed=None, options=None\)"):
        solo.train(env)


@pytest.mark.parametrize("isolate", [False, True])
def test_an_env_sees_the_callers_arguments_and_current_environment(solo, monkeypatch, isolate):
    def env():
        return toys.Paid(pay=float(sys.argv[1]) + float(os.environ.get("BONUS", 0)))

    settings = {**SCORED, "isolate_envs": isolate, "envs_per_explorer": 1}
    monkeypatch.setattr(sys, "argv", ["mine.py", "2"])
    monkeypatch.setenv("BONUS", "10")
    assert solo.train(env, **settings).summary["eval"]["mean_return"] == 5 * 12
    monkeypatch.delenv("BONUS")
    assert solo.train(env, **settings).summary["eval"]["mean_return"] == 5 * 2


@pytest.mark.ranks
def test_under_mpiexec_envs_follow_a_change_that_only_rank_0_has_made():
    command = script(f"""
        import os, paramserver, toys
        for pay in ("1", "3"):
            os.environ["PAY"] = pay
            paramserver.train(lambda: toys.Paid(pay=float(os.environ["PAY"])), out=pay, **{SCORED})
    """)
    run([*mpiexec(2), *command])
    assert summary("3")["eval"]["mean_return"] == 15


@pytest.mark.ranks
@pytest.mark.parametrize("launcher", [[], mpiexec(2), mpiexec(1)], ids=["alone", "two", "one"])
def test_an_env_may_parse_arguments_and_start_an_mpi_program_of_its_own(launcher):
    size = "from mpi4py import MPI; print(MPI.COMM_WORLD.size)"
    Path("mine.py").write_text(
        "import argparse, subprocess, sys, toys\n"
        "def make():\n"
        "    argparse.ArgumentParser().parse_args()\n"
        f"    alone = subprocess.check_output([sys.executable, '-c', {size!r}])\n"
        f"    two = subprocess.check_output([*{mpiexec(2)}, sys.executable, '-c', {size!r}])\n"
        "    return toys.Paid(pay=int(alone) + 10 * int(two[:1]))\n"
    )
    run(train_command("mine:make", launcher, envs_per_explorer=1, **COLLECT))
    assert set(replay("run")["reward"]) == {21}


def test_breakout_serves_its_ball_for_a_policy_that_never_fires():
    env, seen = checked("ALE/Breakout-v5")
    env.reset(0, seen, 0)
    assert any(env.step(0, seen, 0)[1] for _ in range(1000))


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [1, None]), ({"exact": True}, [1, 2]), ({"evaluation": True}, [1, 2])],
)
def test_atari_is_seeded_once_unless_its_episodes_must_repeat(options, expected):
    class Noting(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            self.seeds.append(seed)
            return super().reset(seed=seed)

    def make():
        import ale_py  # noqa: F401

        env = Noting(gymnasium.make("ALE/Pong-v5"))
        env.seeds = []
        return env

    env, seen = checked(make, **options)
    for seed in (1, 2):
        env.reset(seed, seen, 0)
    assert env._env.seeds == expected


def test_a_policys_draws_can_be_seeded(solo):
    policy, draws = solo.train(toys.Walk, **COLLECT).policy, []
    for seed in (1, 1, 2):
        policy.set_random_seed(seed)
        draws.append([policy.predict(np.zeros(3), deterministic=False)[0][0] for _ in range(2)])
    assert draws[0] == draws[1] != draws[2] and draws[0][0] != draws[0][1]


def test_a_mask_in_the_info_may_be_named_in_the_plural(solo):
    class Plural(toys.Masked):
        def reset(self, *, seed=None, options=None):
            seen, info = super().reset(seed=seed)
            return seen, {"action_masks": info["action_mask"]}

    solo.train(Plural, out="run", algo="dqn", **COLLECT)
    assert not replay("run")["mask"].all()
