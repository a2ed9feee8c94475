"""Each algorithm and feature really learns a small task, and the well-known envs run."""

import threading
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

import paramserver
from learner.storage import checkpoints

import toys
from helpers.commands import COMMAND, run
from helpers.run_files import checkpoint, latest, replay
from helpers.short_runs import COLLECT, SHORT, SHORT_PPO

# Deterministic runs make these scores the same at every try.
LEARN = {"deterministic": True, "net_arch": [32, 32], "batch_size": 32, "eval_episodes": 100}
LEARN |= {"eval_every": 1e9, "learning_rate": 3e-3}


def score(cluster, env, **settings):
    return cluster.train(env, **{**LEARN, **settings}).summary["eval"]


@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "ddpg", "action_noise": "parameter"},
        {"algo": "td3", "prioritized": True},
        {"algo": "tqc", "prioritized": True},
        {"algo": "ppo", "rollout_steps": 64, "steps": 12_000, "target_kl": 0.05},
    ],
    ids=lambda settings: settings["algo"],
)
def test_continuous_control_is_learnt(solo, settings):
    # Walking straight to 0 gives about -0.6, and standing still -5.
    assert score(solo, toys.Walk, **{"steps": 6000, **settings})["mean_return"] > -1.2


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (toys.Masked, {"algo": "dqn", "prioritized": True, "action_noise": "parameter"}),
        (toys.MaskedByMethod, {"algo": "ppo", "rollout_steps": 32}),
    ],
)
def test_a_masked_task_is_solved_without_one_forbidden_action(solo, env, settings):
    result = solo.train(env, **LEARN, **settings, steps=6000)
    assert result.summary["eval"]["mean_return"] > 0.95
    masks = np.eye(8, dtype=bool)
    assert result.policy.act([0], action_masks=masks[2]) == 2
    drawn, _ = result.policy.predict(np.zeros((8, 1)), deterministic=False, action_masks=masks)
    assert drawn.tolist() == list(range(8))


@pytest.mark.parametrize("settings", [{"algo": "dqn"}, {"algo": "ppo", "rollout_steps": 32}])
def test_an_image_task_that_needs_a_frame_stack_is_solved(solo, settings):
    result = solo.train(toys.Blink, **LEARN, **settings, steps=4000, frame_stack=2)
    assert result.summary["eval"]["mean_return"] > 0.95

    envs = gymnasium.vector.SyncVectorEnv([toys.Blink] * 20, autoreset_mode="SameStep")
    (seen, _), state, starts, total = envs.reset(seed=0), None, None, 0
    for _ in range(4):
        action, state = result.policy.predict(seen, state, starts)
        seen, reward, starts, _, _ = envs.step(action)
        total += reward.sum()
    assert total >= 38
    with pytest.raises(paramserver.InputError, match=r"policy\.predict\(observation, state\)"):
        result.policy.act(seen)


class Untidy(toys.Reach):
    def more_info(self):
        return {"lock": threading.Lock(), f"key{self.t}": [[1], [2, 3]], "text": "", "none": None}


class Buttons(gymnasium.ActionWrapper):
    """One for each way to move by -1, 0 or 1 along every axis."""

    def __init__(self, size=2, radius=0.15):
        super().__init__(toys.Reach(size, radius))
        self.action_space, self._shape = gymnasium.spaces.Discrete(3**size), (3,) * size

    def action(self, action):
        return np.array(np.unravel_index(action, self._shape), np.float32) - 1

    def expert(self, seen):
        moves = np.rint(toys.reach_expert(seen)).astype(int) + 1
        return np.ravel_multi_index(moves, self._shape)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Untidy, {"algo": "ddpg"}),
        (lambda: toys.Reach(win=1, ends=True), {"algo": "sac", "n_step": 2}),
        (Buttons, {}),
    ],
    ids=["ddpg", "sac", "dqn"],
)
def test_hindsight_learns_goal_tasks(trainer, env, settings):
    assert score(trainer, env, **settings, steps=12_000)["success_rate"] > 0.8


def expert_table(episodes, env, expert=toys.reach_expert):
    steps = []
    for seed in range(episodes):
        (seen, _), over = env.reset(seed=seed), False
        while not over:
            action = expert(seen)
            after, reward, terminated, over, _ = env.step(action)
            step = {"actions": action, "rewards": reward}
            step |= {"terminations": terminated, "truncations": over}
            step |= {f"observations/{key}": value for key, value in seen.items()}
            steps.append(step | {f"next_observations/{key}": value for key, value in after.items()})
            seen = after
    return {name: np.array([step[name] for step in steps]) for name in steps[0]}


def demo_rows(out):
    return checkpoints.read_rows(Path(out, "checkpoints", "demos.msgpack"))


def test_demonstrations_speed_up_a_goal_task_and_stay_with_the_run(solo):
    def env():
        return toys.Reach(size=7, radius=0.3)

    np.savez("demos.npz", **expert_table(100, env()))
    settings = {"algo": "td3", "steps": 2500, "updates_per_step": 0.5}
    helped = score(solo, env, demos="demos.npz", out="run", **settings)
    assert helped["success_rate"] > score(solo, env, **settings)["success_rate"] + 0.4
    Path("demos.npz").unlink()
    assert solo.train(env, out="run", resume=True, steps=2700).summary["status"] == "finished"


# Without demonstrations, these runs have too few steps to learn the task.
@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "tqc", "steps": 1000, "updates_per_step": 1, "batch_size": 64},
        {
            "algo": "dqn",
            "steps": 300,
            "updates_per_step": 3,
            "batch_size": 128,
            "net_arch": [64, 64],
        },
    ],
    ids=lambda settings: settings["algo"],
)
def test_other_algorithms_learn_from_demonstrations_with_hindsight_and_priorities(
    trainer, settings
):
    discrete = settings["algo"] == "dqn"

    def env():
        return Buttons(3, 0.3) if discrete else toys.Reach(size=7, radius=0.3)

    expert = env().expert if discrete else toys.reach_expert
    np.savez("demos.npz", **expert_table(100, env(), expert))
    settings = {**settings, "prioritized": True}
    helped, alone = (score(trainer, env, demos=x, **settings) for x in ("demos.npz", None))
    assert helped["success_rate"] > alone["success_rate"] + 0.3


def test_minari_and_converted_baselines_files_give_the_same_rows_as_npz(cluster, tmp_path):
    table = expert_table(3, toys.Reach())
    np.savez("plain.npz", **table)

    def seen(prefix, i):
        return {name.split("/")[1]: table[name][i] for name in table if name.startswith(prefix)}

    episodes = [range(first, first + 20) for first in (0, 20, 40)]
    np.savez_compressed(
        "old.npz",
        acs=table["actions"].reshape(3, 20, 2),
        obs=[[seen("obs", i) for i in rows] + [seen("next_obs", rows[-1])] for rows in episodes],
        info=[[{"is_success": 0.0} for _ in rows] for rows in episodes],
    )
    with pytest.raises(paramserver.InputError, match=r"holds pickles.*convert-demos"):
        cluster.train(toys.Reach, demos="old.npz")
    run([*COMMAND, "convert-demos", "old.npz", "new.npz", "--env", "toys:Reach"])

    with pytest.MonkeyPatch.context() as patch, paramserver.LocalCluster(1) as fresh:
        patch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
        write_minari("toys/reach-v0", table)
        for out, demos in (("a", "plain.npz"), ("b", "new.npz"), ("c", "toys/reach-v0")):
            fresh.train(toys.Reach, demos=demos, out=out, **COLLECT)
    for out in "bc":
        for name in ("vector", "next_vector", "action", "reward", "truncated", "episode", "step"):
            np.testing.assert_array_equal(demo_rows(out)[name], demo_rows("a")[name])


def write_minari(name, table):
    def episode(rows):
        keys = ("observation", "achieved_goal", "desired_goal")
        seen = {
            k: np.vstack(
                [table[f"observations/{k}"][rows][:1], table[f"next_observations/{k}"][rows]]
            )
            for k in keys
        }
        rest = ("actions", "rewards", "terminations", "truncations")
        return EpisodeBuffer(observations=seen, **{key: table[key][rows] for key in rest})

    env = toys.Reach()
    with pytest.warns(UserWarning):  # About the metadata that this leaves out.
        minari.create_dataset_from_buffers(
            name,
            [episode(slice(first, first + 20)) for first in (0, 20, 40)],
            observation_space=env.observation_space,
            action_space=env.action_space,
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.pop("rewards"), "rewards.*It needs observations"),
        (lambda table: table.update(actions=table["actions"][1:]), "every array needs 19 rows"),
        (lambda table: table.update(rewards=table["rewards"] * np.nan), "not finite"),
        (lambda table: table.update(rewards=np.array([{}] * 20)), "plain arrays"),
        (
            lambda table: table.update(terminations=["False"] * 20),
            "terminations is an array of text",
        ),
        (lambda table: table.update(terminations=[np.nan] * 20), "terminations holds nan"),
        (lambda table: table.update(truncations=[0.5] * 20), "truncations holds 0.5"),
        (lambda table: table.update(rewards=["1"] * 20), "rewards is an array of text"),
        (lambda table: table.update({"observations/observation": np.ones((20, 3))}), "shape"),
    ],
)
def test_bad_demonstrations_get_their_cause(cluster, change, message):
    table = expert_table(1, toys.Reach())
    change(table)
    np.savez("demos.npz", **table)
    with pytest.raises(paramserver.InputError, match=message):
        cluster.train(toys.Reach, demos="demos.npz", out="run", **COLLECT)
    assert not Path("run").exists()


def test_demonstrations_in_other_units_are_refused_and_a_trace_is_clipped(solo):
    table = expert_table(10, toys.Reach())
    np.savez("percent.npz", **table | {"actions": 100 * table["actions"]})
    with pytest.raises(paramserver.InputError, match=r"% of actions lie outside Box.*own units"):
        solo.train(toys.Reach, demos="percent.npz", **COLLECT)
    table["actions"][0] = 1.5
    np.savez("demos.npz", **table)
    solo.train(toys.Reach, demos="demos.npz", out="run", **COLLECT)
    assert demo_rows("run")["action"][0].tolist() == [1, 1]

    Path("run/checkpoints/demos.msgpack").unlink()
    Path("percent.npz").replace("demos.npz")
    with pytest.raises(paramserver.InputError, match=r"lie outside.*add --unset demos"):
        solo.train(out="run", resume=True, steps=400)
    assert (
        solo.train(out="run", resume=True, steps=400, unset=["demos"]).summary["env_steps"] >= 400
    )


def test_a_compute_reward_that_raises_on_demonstrations_shows_its_own_traceback(solo):
    class Broken(toys.Reach):
        def compute_reward(self, achieved, desired, info):
            return info["cost"]

    np.savez("demos.npz", **expert_table(2, toys.Reach()))
    with pytest.raises(paramserver.RunError, match=r'(?s)return info\["cost"\].*KeyError'):
        solo.train(Broken, demos="demos.npz", **COLLECT)


def test_demonstrations_in_a_masked_env_need_their_real_masks(solo):
    table = {"observations": np.zeros((3, 1)), "next_observations": np.zeros((3, 1))}
    table |= {"actions": [0, 1, 2], "rewards": [1] * 3, "terminations": [1] * 3}
    table |= {"truncations": [0] * 3}
    masks = {"action_masks": np.eye(3, 8), "next_action_masks": np.zeros((3, 8))}

    def train(**changes):
        np.savez("demos.npz", **table | changes)
        return solo.train(toys.Masked, demos="demos.npz", **COLLECT).out

    for changes, message in [
        ({}, "Add the arrays action_masks"),
        ({**masks, "actions": [0, 5, 2]}, "forbids the action of row 1"),
        ({**masks, "actions": [0, 1.5, 2]}, "actions holds 1.5"),
    ]:
        with pytest.raises(paramserver.InputError, match=message):
            train(**changes)
    assert np.array_equal(demo_rows(train(**masks))["mask"], np.eye(3, 8))


def test_a_rollout_of_65_with_minibatches_of_64_has_a_finite_loss(solo):
    settings = {"rollout_steps": 65, "batch_size": 64, "envs_per_explorer": 1, "steps": 130}
    result = solo.train(toys.Walk, out="run", **{**SHORT_PPO, **settings})
    assert result.summary["updates"] == 2 * 2 * 2
    assert np.isfinite([latest("run", "actor_loss"), latest("run", "critic_loss")]).all()


def test_noise_is_spread_over_the_envs_and_ornstein_uhlenbeck_noise_lingers(cluster):
    settings = {**COLLECT, "algo": "td3", "steps": 6000, "learning_starts": 0, "held_actions": 0}
    settings |= {"noise_scale": [0.01, 0.16], "deterministic": True, "envs_per_explorer": 1}
    for noise, memory in (("normal", 0), ("ornstein-uhlenbeck", 0.85)):
        cluster.train(lambda: toys.Forever("never"), out=noise, action_noise=noise, **settings)
        rows = replay(noise)
        for env, scale in enumerate([0.01, 0.04, 0.16]):
            actions = rows["action"][rows["env"] == env, 0]
            assert actions.std() == pytest.approx(scale / (1 - memory**2) ** 0.5, rel=0.15)
            assert np.corrcoef(actions[1:], actions[:-1])[0, 1] == pytest.approx(memory, abs=0.08)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("FetchReach-v4", {**SHORT, "algo": "ddpg"}),
        ("SlimeVolley-v0", SHORT_PPO),
        ("ALE/Pong-v5", {**SHORT, "algo": "dqn", "buffer_size": 1000, "max_episode_steps": 60}),
    ],
)
def test_well_known_envs_train_by_their_bare_ids(solo, env, settings):
    result = solo.train(env, out="run", envs_per_explorer=1, **settings)
    assert result.summary["updates"] > 0 and np.isfinite(latest("run", "critic_loss"))
    saved = checkpoint("run").manifest.plan.values
    assert saved.get("her", False) == env.startswith("Fetch")
    if "Pong" in env:
        assert (replay("run")["image0"].shape[1:], saved["frame_stack"]) == ((42, 42, 1), 4)
