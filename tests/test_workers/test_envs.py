"""Users' own envs, with every quirk."""

import importlib.util
import os
import random
import subprocess
import threading
from pathlib import Path
from unittest.mock import Mock

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces

import paramserver

import toys
from helpers.commands import until
from helpers.run_files import checkpoint, latest, records, replay
from helpers.short_runs import COLLECT, SHORT, SHORT_PPO
from toys import LOPSIDED, NESTED, box


@pytest.mark.parametrize(
    ("observation", "action", "settings"),
    [
        (box((2, 3), dtype=np.float64), box((2, 2), dtype=np.float64), SHORT),
        (box((), -5, 5, np.int64), box((), 0, 3, np.int16), {**SHORT, "algo": "ddpg"}),
        (NESTED, box(2, 0, 1, np.bool_), {**SHORT, "algo": "td3"}),
        (spaces.Discrete(4, start=2), spaces.Discrete(3, start=-1), {**SHORT, "algo": "dqn"}),
        (spaces.Tuple((box(2), spaces.Dict(a=box(1)))), box(2, -np.inf, np.inf), SHORT_PPO),
        (box(2), spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [0, -5]]), SHORT_PPO),
        (spaces.MultiBinary(3), spaces.MultiBinary(3), SHORT_PPO),
    ],
)
def test_any_fixed_space_trains_saves_and_predicts(cluster, observation, action, settings):
    result = cluster.train(lambda: toys.Spaced(observation, action), **settings)
    assert result.summary["updates"] > 0
    result.policy.save("saved.msgpack")
    policy, env = paramserver.load("saved.msgpack"), toys.Spaced(observation, action)
    seen = [env.reset(seed=seed)[0] for seed in range(4)]
    env.step(policy.act(seen[0]))
    env.step(policy.predict(seen[0], deterministic=False)[0])
    empty = gymnasium.vector.utils.create_empty_array(observation, 4)
    batch = gymnasium.vector.utils.concatenate(observation, seen, empty)
    np.testing.assert_allclose(policy.act(batch), [policy.act(one) for one in seen], atol=1e-5)
    if isinstance(seen[0], dict):
        assert np.array_equal(policy.act(dict(reversed(seen[0].items()))), policy.act(seen[0]))


def test_noise_is_centred_and_independent_in_lopsided_bounds(cluster):
    settings = {**COLLECT, "steps": 3000, "learning_starts": 0, "noise_scale": 0.3}
    settings["held_actions"] = 0
    cluster.train(lambda: toys.Spaced(box(1, 0, 1e-9), LOPSIDED), algo="td3", out="r", **settings)
    actions = replay("r")["action"]
    np.testing.assert_allclose(actions.mean(axis=0), 0, atol=0.03)
    np.testing.assert_allclose(actions.std(axis=0), 0.3, atol=0.03)
    assert abs(np.corrcoef(actions.T)[0, 1]) < 0.08
    np.testing.assert_allclose(paramserver.load("r").act(np.zeros(1)), [5, -2], atol=1e-5)


class Sloppy(toys.Walk):
    """One array for ever, in the wrong dtype, with odd rewards, flags and infos."""

    def __init__(self):
        super().__init__(length=6)
        self.array = np.zeros(3, np.float64)

    def observe(self):
        self.array[:] = super().observe()
        return self.array

    def step(self, action):
        seen, _, _, over, _ = super().step(action)
        action[:] = 99
        reward = [np.array([2.0]), np.float32(2), 2, np.array(2), np.int8(2), [2]][self.t - 1]
        info = {"lock": threading.Lock(), f"key{self.t}": [[1], [2, 3]], "text": "x", 3: None}
        info["speed"] = [None, np.float32(4), "fast", np.array([4]), float("nan"), 4][self.t - 1]
        return seen, reward, np.bool_(False), int(over), info


@pytest.mark.parametrize("isolate", [False, True])
def test_sloppy_values_are_stored_as_clean_ones(cluster, isolate):
    settings = {**COLLECT, "isolate_envs": isolate, "envs_per_explorer": 1}
    cluster.train(Sloppy, out="run", log_info=["speed"], **settings)
    rows = replay("run")
    assert np.array_equal(rows["vector"][:, 1], rows["step"])
    assert np.array_equal(rows["next_vector"][:, 1], rows["step"] + 1)
    assert np.array_equal(rows["truncated"], rows["step"] == 5) and not rows["terminated"].any()
    assert set(rows["reward"]) == {2} and abs(rows["action"]).max() <= 1
    assert (latest("run", "info/speed"), latest("run", "episode_return")) == (4, 12)


def test_envs_that_use_global_generators_get_their_own_repeatable_streams(cluster):
    class Global(toys.Walk):
        def observe(self):
            return np.array([np.random.rand(), random.random(), 0])

    streams = []
    for out, seed in (("a", 0), ("b", 0), ("c", 1)):
        cluster.train(Global, out=out, seed=seed, **{**COLLECT, "steps": 3000})
        rows = replay(out)
        streams.append([tuple(rows["vector"][rows["env"] == e][:2, :2].flat) for e in range(6)])
    assert streams[0] == streams[1]
    assert len({value for stream in streams[1] + streams[2] for value in stream}) == 2 * 6 * 4


def test_each_env_can_ask_for_a_number_of_its_own(cluster):
    cluster.train(toys.Counted, **{**COLLECT, "eval_every": 1000})
    assert {path.name for path in Path().glob("env-*")} == {f"env-{n}.json" for n in range(9)}
    assert sum(env["evaluation"] for env in toys.counted()) == 3


def test_a_simulator_with_global_state_works_in_isolation(solo):
    class Singleton(toys.Walk):
        def __init__(self):
            assert "TAKEN" not in os.environ
            os.environ["TAKEN"] = "1"
            super().__init__()

    settings = {**SHORT, "isolate_envs": True, "envs_per_explorer": 2}
    result = solo.train(Singleton, **settings)
    score = solo.evaluate(result.policy, Singleton, episodes=3, isolate_envs=True)
    assert score.returns == solo.evaluate(result.policy, toys.Walk, episodes=3).returns


def test_training_and_evaluation_report_the_outermost_rewards(cluster):
    def env():
        counted = gymnasium.wrappers.RecordEpisodeStatistics(toys.Forever())
        return gymnasium.wrappers.TransformReward(counted, lambda reward: 0.1 * reward)

    result = cluster.train(env, out="run", **SHORT)
    assert latest("run", "episode_return") == pytest.approx(0.5)
    assert result.summary["eval"]["mean_return"] == pytest.approx(0.5)


def test_episodes_that_never_end_are_reported_and_capped(cluster, capsys):
    result = cluster.train(lambda: toys.Forever("never"), out="run", **SHORT)
    assert records("run", "train")[-1]["episode_return"] is None
    assert (result.summary["eval"]["capped"], result.summary["eval"]["mean_return"]) == (2, 10_000)
    report = capsys.readouterr().out
    assert "no training episode has ended" in report and "capped" in report


@pytest.mark.parametrize(
    ("env", "settings", "length"),
    [
        ("toys:ToyWalk-v0", {}, 7),
        ("toys:ToyWalk-v0", {"max_episode_steps": 9}, 9),
        ("toys:Walk", {"env_kwargs": {"length": 4}}, 4),
        (toys.Walk, {"max_episode_steps": 3}, 3),
    ],
)
def test_every_way_to_name_an_env(cluster, env, settings, length):
    cluster.train(env, out="run", **settings, **COLLECT)
    assert latest("run", "episode_length") == length


@pytest.mark.parametrize("old_spaces", [True, False])
def test_the_old_gym_api_works(cluster, old_spaces):
    class Old:
        def __init__(self):
            import gym

            kind = gym.spaces.Box if old_spaces else spaces.Box
            self.observation_space, self.action_space = kind(-9, 9, (3,)), kind(-1, 1, (1,))

        def reset(self):
            self.t = 0
            return np.zeros(3)

        def step(self, action):
            self.t += 1
            return np.zeros(3), 1.0, self.t == 4, {"TimeLimit.truncated": self.t == 4}

    assert cluster.train(Old, out="run", **SHORT).summary["eval"]["mean_return"] == 4
    assert replay("run")["truncated"].any() and not replay("run")["terminated"].any()


def test_the_policy_reads_only_its_keys_and_the_critic_its_own(cluster):
    space = spaces.Dict(seen=box(2), secret=box(5), unused=box(7))
    keys = {"observation_keys": ["seen"], "critic_observation_keys": ["secret", "seen"]}
    result = cluster.train(lambda: toys.Spaced(space, box(1)), out="run", **keys, **SHORT)
    assert result.policy.act({"seen": np.ones(2)}).shape == (1,)
    state = checkpoint("run").manifest.states[0]
    assert state["algorithm/actor/params/layers/0/w"].shape == (2, 16)
    assert state["algorithm/critic/params/0/layers/0/w"].shape == (2 + 5 + 1, 16)
    assert replay("run")["vector"].shape[1] == 7


@pytest.mark.ranks
def test_a_process_that_an_env_leaves_behind_does_not_hold_the_job_up():
    class Untidy(toys.Counted):
        def __init__(self):
            super().__init__()
            self.file = open("left-open", "w")  # noqa: SIM115
            self.child = subprocess.Popen(["sleep", "1000"])
            Path("child").write_text(str(self.child.pid))

    paramserver.train(Untidy, explorers=1, envs_per_explorer=1, **COLLECT)
    pid = int(Path("child").read_text())
    until(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie", 10)
    assert len(toys.counted()) == 1


SHARED, LOCK = toys.Walk(), threading.Lock()
HUGE = float(np.finfo(np.float32).max)


def by_number():
    return toys.Spaced(box(26 + (paramserver.env_slot().number == 2)), box(1))


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (toys.Walk(), {}, r"env=lambda: Walk\(\.\.\.\)"),
        (lambda: SHARED, {}, "same object twice.*envs_per_explorer"),
        (lambda: Mock(spec=["step_async", "close"]), {}, "not Gymnasium's.*envs_per_explorer"),
        (lambda: LOCK and toys.Walk(), {}, "cannot be sent"),
        (lambda: None, {}, "returned a NoneType"),
        ("cartpole-v1", {}, "Did you mean CartPole-v1"),
        pytest.param(
            "Walker2DBulletEnv-v0",
            {},
            "-m pip install pybullet.envs.gymnasium",
            marks=pytest.mark.skipif(
                importlib.util.find_spec("pybullet_envs_gymnasium") is not None,
                reason="the bullet extra is installed",
            ),
        ),
        ("no_such_module:Env-v0", {}, "needs the module no_such_module"),
        ("toys:Wakl", {}, "Did you mean toys:Walk"),
        ("envs/my_env.py:make", {}, "Write my_env:name"),
        ("toys:Walk", {"env_kwargs": {"lenght": 3}}, "takes no argument lenght"),
        (by_number, {}, r"rank 3 on .* rank 1 on .*\(27,\).*\(26,\)"),
        (lambda: toys.Spaced(spaces.Dict(a=spaces.Text(3)), box(1)), {}, r"\['a'\].* a Text space"),
        (lambda: toys.Spaced(spaces.Sequence(box(1)), box(1)), {}, "a Sequence space"),
        (lambda: toys.Spaced(box(1), spaces.Dict(a=spaces.Text(3))), {}, r"action.*'a'.* a Text"),
        (lambda: toys.Spaced(box(1), box(1, -np.inf, np.inf)), {"algo": "sac"}, "finite action"),
        (lambda: toys.Spaced(box(1), box(1, -HUGE, HUGE)), {"algo": "ddpg"}, "--algo ppo"),
        (lambda: toys.Spaced(box(1), spaces.MultiBinary(2)), {"algo": "dqn"}, "or --algo ppo"),
        (toys.Odd, {"observation_keys": ["pear"]}, "has only: number, pair"),
        (toys.Walk, {"eval_env": toys.Scaled}, "evaluation env.*differs"),
    ],
)
def test_an_env_that_cannot_work_is_refused_before_anything_is_written(
    cluster, env, settings, message
):
    with pytest.raises(paramserver.InputError, match=message):
        cluster.train(env, out="run", **settings)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("env", "settings", "least"),
    [(toys.Scaled, {"steps": 8000}, -0.3), (toys.Odd, {"steps": 20_000}, 1.95)],
)
def test_odd_and_badly_scaled_envs_are_learnt_on_the_defaults(trainer, env, settings, least):
    result = trainer.train(env, **settings)
    assert trainer.evaluate(result.policy, env).mean_return > least
