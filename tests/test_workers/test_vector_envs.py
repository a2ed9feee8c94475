"""Vector envs give the rows and the scores that their single envs would."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import paramserver
from paramserver.core import seeds

from helpers.commands import COMMAND, mpiexec, run, script, train_command
from helpers.run_files import latest, replay, summary
from helpers.short_runs import COLLECT, SCORED, SHORT, SHORT_PPO
from toys import box

MODES = list(AutoresetMode)


class Walk(gymnasium.Env):
    """Its episodes terminate or are truncated at random, and its mask forbids the last action."""

    observation_space = spaces.Dict(place=box(2, -99, 99), time=spaces.Discrete(20))
    action_space = spaces.Discrete(3)
    bonus = 0

    def seen(self):
        return {"place": np.array([self.place, self.last], np.float32), "time": self.time}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.last, self.time = self.np_random.normal(), 0, 0
        self.length = self.np_random.integers(1, 9)
        return self.seen(), {"action_mask": np.arange(3) != 0}

    def step(self, action):
        assert action != self.last
        self.place, self.last, self.time = self.place + action, action, self.time + 1
        over, odd = self.time == self.length, self.length % 2 == 1
        info = {"action_mask": np.arange(3) != action, "twice": 2.0}
        info |= {"is_success": odd} if over else {}
        return self.seen(), self.place + self.bonus, over and odd, over and not odd, info

    def set_bonus(self, bonus):
        self.bonus = bonus


def walks(mode, size=3, kind=SyncVectorEnv):
    return functools.partial(kind, [Walk] * size, autoreset_mode=mode)


def flat(observation):
    return [*observation["place"], observation["time"]]


def require_as_single(rows, size, limit=None):
    """Single envs, on the same first seeds and the same actions."""
    for number in range(size):
        own = {name: column[rows["env"] == number] for name, column in rows.items()}
        env, episode, step = Walk(), 0, 0
        seen, info = env.reset(seed=seeds.derive(0, "episode", 0, 0) + number)
        assert len(own["env"]) > 20
        for i, action in enumerate(own["action"][:, 0]):
            after, reward, terminated, truncated, next_info = env.step(action)
            truncated |= step + 1 == limit and not terminated
            expected = {
                "vector": flat(seen),
                "next_vector": flat(after),
                "reward": reward,
            }
            expected |= {"terminated": terminated, "truncated": truncated, "episode": episode}
            expected |= {"step": step, "mask": info["action_mask"]}
            for name, value in (expected | {"next_mask": next_info["action_mask"]}).items():
                np.testing.assert_array_equal(own[name][i], value, name)
            seen, info, step = after, next_info, step + 1
            if terminated or truncated:
                (seen, info), episode, step = env.reset(), episode + 1, 0


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("kind", "more"),
    [
        (SyncVectorEnv, {"log_info": ["twice"]}),
        (SyncVectorEnv, {"max_episode_steps": 4}),
        (AsyncVectorEnv, {}),
        (SyncVectorEnv, {"isolate_envs": True}),
    ],
)
def test_rows_equal_those_of_single_envs(solo, mode, kind, more):
    result = solo.train(walks(mode, kind=kind), **COLLECT, **more, out="run")
    rows = replay("run")
    require_as_single(rows, 3, more.get("max_episode_steps"))
    assert 300 <= result.summary["env_steps"] == len(rows["env"]) < 306
    assert result.summary["episodes"] == (rows["terminated"] | rows["truncated"]).sum()
    if "log_info" in more:
        assert latest("run", "info/twice") == 2
        assert 0.3 < latest("run", "success_rate") < 0.7


@pytest.mark.parametrize("mode", MODES)
def test_a_score_has_exactly_its_episodes_and_favours_no_short_one(cluster, solo, mode):
    policy = solo.train(Walk, **COLLECT, out="run").policy
    score = cluster.evaluate(policy, walks(mode, 4), episodes=10)
    assert len(set(score.seeds)) == 10
    for seed, total, length in zip(score.seeds, score.returns, score.lengths, strict=True):
        env, rewards = Walk(), []
        seen, info = env.reset(seed=seed)
        for _ in range(env.length):
            seen, reward, _, _, info = env.step(policy.act(seen, action_masks=info["action_mask"]))
            rewards.append(reward)
        assert (total, length) == (pytest.approx(sum(rewards)), len(rewards))
    assert score.success_rate == np.mean(np.array(score.lengths) % 2)


def test_a_batchs_own_time_limit_lifts_the_cap_on_evaluations(solo):
    make = functools.partial(gymnasium.make_vec, "Pendulum-v1", 1, max_episode_steps=10_050)
    assert solo.evaluate("random", make, episodes=1).lengths == [10_050]


def test_each_explorer_has_a_batch_and_calls_reach_its_envs(cluster):
    def callback(event):
        if event.kind == "progress" and not event.env_steps:
            event.run.call_envs("set_bonus", 1000)

    result = cluster.train(walks(MODES[0]), **SHORT_PPO, callback=callback, out="run")
    rows = replay("run")
    assert set(rows["env"]) == set(range(9)) and rows["reward"].min() > 900
    assert sum(e["env_steps"] for e in result.summary["explorers"]) == result.summary["env_steps"]
    assert len({tuple(rows["vector"][rows["env"] == env][0]) for env in range(9)}) == 9


@pytest.mark.parametrize("more", [{}, {"recurrent": "gru", "frame_stack": 2}])
def test_ppo_learns_the_vectorised_cartpole(solo, more):
    make = functools.partial(gymnasium.make_vec, "CartPole-v1", 32)
    result = solo.train(make, steps=100_000, stop_at_return=150, **more, out="run")
    assert result.summary["status"] == "target_reached"
    assert solo.evaluate(result.policy, "CartPole-v1", episodes=10).mean_return > 80


def test_a_failed_batch_is_rebuilt_and_no_row_spans_that(solo):
    class Fragile(Walk):
        steps = 0

        def step(self, action):
            self.steps += 1
            assert self.steps < 40
            return super().step(action)

    make = functools.partial(SyncVectorEnv, [Fragile] * 3)
    assert solo.train(make, **COLLECT, max_env_restarts=9, out="run").summary["env_restarts"] >= 2
    rows = replay("run")
    np.testing.assert_array_equal(rows["vector"][:, 2], rows["step"])
    np.testing.assert_array_equal(rows["next_vector"][:, 2], rows["step"] + 1)


def test_envpool_is_seeded_by_the_run_and_by_the_explorer(cluster):
    pool = {"task_id": "Pendulum-v1", "num_envs": 2}
    starts = []
    for seed in (0, 1):
        settings = {**SCORED, "steps": 1500, "seed": seed, "out": f"run{seed}"}
        cluster.train("envpool:make_gymnasium", env_kwargs=pool, **settings)
        rows = replay(f"run{seed}")
        assert rows["truncated"].any() and (rows["truncated"] == (rows["step"] == 199)).all()
        starts += map(tuple, rows["vector"][rows["step"] == 0])
    assert len(set(starts)) == len(starts)
    scores = [cluster.evaluate("run0", episodes=5).returns for _ in range(2)]
    assert scores[0] == scores[1] and len(set(scores[0])) == 5


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ales_own_batch_keeps_the_last_frame_of_an_episode(solo, mode):
    game = {"game": "pong", "num_envs": 2, "autoreset_mode": mode, "noop_max": 0}
    game |= {"max_num_frames_per_episode": 200, "stack_num": 2}
    solo.train("ale_py:AtariVectorEnv", env_kwargs=game, **COLLECT, buffer_size=400, out="run")
    rows = replay("run")
    assert rows["truncated"].sum() >= 4
    # The newer frame of a stack is the older one of the next.
    np.testing.assert_array_equal(rows["image0"][..., 1], rows["next_image0"][..., 0])


def test_hindsight_asks_a_single_env_for_its_rewards(solo):
    make = functools.partial(gymnasium.make_vec, "gymnasium_robotics:FetchReach-v4", 2)
    assert solo.train(make, **SHORT, her=True, out="run").summary["updates"]


def test_it_resumes_under_mpiexec_and_plays():
    kwargs = {"env_kwargs": {"id": "CartPole-v1", "num_envs": 4}}
    run(train_command("gymnasium:make_vec", mpiexec(3), **kwargs, **SHORT_PPO))
    run([*COMMAND, "train", "--resume", "--out", "run", "--explorers", 1, "--steps", 600])
    assert summary("run")["env_steps"] >= 600
    assert "Wrote" in run([*COMMAND, "play", "run", "--video", "a.gif"]).out


def test_a_killed_job_leaves_no_worker_of_an_async_env():
    source = """
        import os, gymnasium, paramserver
        def callback(event):
            if event.env_steps:
                os.kill(os.getpid(), 9)
        make = lambda: gymnasium.make_vec("CartPole-v1", 2, "async")
        paramserver.train(make, explorers=1, steps=10**9, callback=callback)
    """
    run(script(source), -9)


def cartpoles(change=lambda result: result):
    class Changed(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            return change(self.env.step(actions))

    return lambda: Changed(gymnasium.make_vec("CartPole-v1", 2))


def unordered_pool():
    import envpool

    return envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (cartpoles(), {"deterministic": True}, "deterministic must seed.*single env"),
        (cartpoles(), {"envs_per_explorer": 5}, "has 2 envs. Leave envs_per_explorer out"),
        (cartpoles(), {"max_episode_steps": 5}, "max_episode_steps needs.*as you build it"),
        (cartpoles(lambda r: (*r[:4], [{"a": 1}] * 2)), {}, "Remove DictInfoToList"),
        (unordered_pool, {}, "only some of its envs.*batch_size"),
        (cartpoles(lambda r: (r[0][:1], *r[1:])), {}, r"shape \(1, 4\).*\(4,\) for each of 2"),
        (cartpoles(lambda r: (r[0] * np.nan, *r[1:])), {}, "observation holds nan"),
        (cartpoles(lambda r: (r[0], [1, np.nan], *r[2:])), {}, "reward is nan"),
        (cartpoles(lambda r: (r[0], 1.0, *r[2:])), {}, r"reward has shape \(\), but there are 2"),
        (cartpoles(lambda r: (*r[:4], {"final_obs": r[0]})), {}, "must be SAME_STEP"),
    ],
)
def test_what_a_batch_cannot_do_or_gets_wrong_is_named(solo, env, settings, message):
    with pytest.raises(paramserver.Error, match=message):
        solo.train(env, **COLLECT, **settings, out="run")
