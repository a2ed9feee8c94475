"""Learning does not depend on the rewards' units, and what is logged stays in the env's."""

import gymnasium
import numpy as np
import pytest

from learner.replay.discount import discount, horizons, summed_steps
from learner.replay.reward_normalizer import RewardNormalizer

import toys
from helpers.run_files import latest, mean_over_updates
from helpers.short_runs import SHORT_PPO

SMALL = {"deterministic": True, "net_arch": [32, 32], "batch_size": 32, "eval_every": 1e9}
SMALL |= {"eval_episodes": 50, "steps": 6000, "learning_rate": 3e-3}
ALGORITHMS = {algo: {} for algo in ("sac", "td3", "ddpg", "tqc", "dqn")}
ALGORITHMS["ppo"] = {"rollout_steps": 64, "steps": 12_000}
SEEN = np.random.default_rng(0).uniform(-1, 1, (50, 3))


class ThreeWays(gymnasium.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = gymnasium.spaces.Discrete(3)

    def action(self, action):
        return [action - 1.0]


def walk(algo, factor=1.0, constant=0.0):
    def env():
        plain = ThreeWays(toys.Walk()) if algo == "dqn" else toys.Walk()
        return gymnasium.wrappers.TransformReward(plain, lambda r: factor * r + constant)

    return env


def train(solo, env, algo, **more):
    return solo.train(env, algo=algo, **SMALL | ALGORITHMS[algo] | more)


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_rewards_of_any_size_give_the_same_policy_and_logs_in_their_units(trainer, algo):
    # Powers of two, about 1e-6 and 1e6, so that rounding does not differ either.
    policies, values = [], []
    for factor in (2.0**-20, 2.0**20):
        result = train(trainer, walk(algo, factor), algo, steps=2000)
        score = result.summary["eval"]["mean_return"] / factor
        policies.append([*result.policy.predict(SEEN)[0].ravel(), score])
        values.append(mean_over_updates(result.out, "value") / factor)
    np.testing.assert_allclose(policies[1], policies[0], rtol=1e-4, atol=1e-4)
    assert values[1] == pytest.approx(values[0], rel=0.02) and -100 < values[0] < -10


@pytest.mark.parametrize(
    ("algo", "constant"), [("sac", -1000), ("td3", 1000), ("dqn", -1000), ("ppo", 1000)]
)
def test_a_constant_does_no_harm_where_episodes_never_terminate(trainer, algo, constant):
    result = train(trainer, walk(algo, constant=constant), algo)
    # Walking straight to 0 gives about -0.6, or -1.3 in whole steps, and standing still -5.
    assert result.summary["eval"]["mean_return"] - 10 * constant > -1.8


class Quit(gymnasium.Env):
    """Action 0 ends the episode. Each step pays `wage`."""

    observation_space, action_space = toys.box(1), gymnasium.spaces.Discrete(2)

    def __init__(self, wage):
        self.wage = wage

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.zeros(1, np.float32), self.wage, action == 0, self.t == 10, {}


@pytest.mark.parametrize("algo", ["dqn", "ppo"])
@pytest.mark.parametrize(("wage", "best"), [(1000, 10_000), (-1000, -1000)])
def test_where_episodes_terminate_the_constant_decides_the_task(trainer, algo, wage, best):
    result = train(trainer, lambda: Quit(wage), algo, steps=3000)
    assert result.summary["eval"]["mean_return"] == best


class Lottery(gymnasium.Env):
    """Action 0 pays 1. Action 1 pays 1,000 once in 200 times if it sees 1, and else nothing."""

    observation_space, action_space = toys.box(1), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.open = self.np_random.integers(2)
        return np.array([self.open], np.float32), {}

    def step(self, action):
        prize = 1000.0 * (self.open and self.np_random.random() < 1 / 200)
        return np.zeros(1, np.float32), prize if action else 1.0, True, False, {}


@pytest.mark.parametrize("algo", ["dqn", "ppo"])
def test_a_rare_large_reward_is_neither_clipped_nor_hides_the_small_ones(trainer, algo):
    policy = trainer.train(
        Lottery, algo=algo, deterministic=True, steps=40_000, eval_every=0
    ).policy
    assert [policy.act([0]), policy.act([1])] == [0, 1]


def test_a_fixed_ent_coef_is_in_the_envs_units(solo):
    actions = []
    for factor in (1, 1024):
        result = train(solo, walk("sac", factor), "sac", steps=2000, ent_coef=0.05 * factor)
        assert latest(result.out, "ent_coef") == pytest.approx(0.05 * factor)
        actions.append(result.policy.predict(SEEN)[0])
    np.testing.assert_allclose(*actions, atol=1e-4)


def test_a_run_that_starts_from_another_envs_networks_finds_its_own_units(solo):
    old = train(solo, walk("td3", 2.0**20), "td3", steps=2000).out
    new = train(solo, walk("td3"), "td3", steps=2000, init_from=old)
    assert -100 < latest(new.out, "value") < 100 and new.summary["eval"]["mean_return"] > -1.8


def test_rewards_are_centred_on_their_value_and_divided_by_their_spread():
    rewards, left = np.array([7.0, 13.0]), np.full(2, 0.9)
    normalizer = RewardNormalizer()
    normalizer.observe(rewards, left, 0.9)
    assert (normalizer.shift, normalizer.scale(1)) == pytest.approx((100, 3))
    assert normalizer.centre(rewards, left) == pytest.approx([-3, 3])


@pytest.mark.parametrize(
    ("entries", "hindsight", "progress", "longest_episode", "horizon"),
    [
        (1, False, 0, 1000, 50),
        (1, False, 0.3, 500, 100),
        (1, False, 0.6, 500, 200),
        (1, False, 1, 10, 100),
        (4, False, 1, 10**6, 400),
        (5, False, 1, 10**6, 100),
        (4, True, 1, 50, 25),
        (4, True, 1, 200, 80),
    ],
)
def test_the_horizon_grows_as_far_as_the_task_calls_for(
    entries, hindsight, progress, longest_episode, horizon
):
    task = horizons(entries, hindsight), progress, longest_episode
    assert (discount("auto", *task), discount(0.9, *task)) == pytest.approx((1 - 1 / horizon, 0.9))


@pytest.mark.parametrize(("gamma", "steps"), [(0, 1), (0.98, 1), (0.99, 2), (0.995, 4), (1, 5)])
def test_more_rewards_are_summed_for_a_longer_horizon(gamma, steps):
    assert (summed_steps("auto", gamma), summed_steps(3, gamma)) == (steps, 3)


def test_ppo_stays_random_until_a_reward_comes(solo):
    def env():
        spaced = toys.Spaced(toys.box(3), gymnasium.spaces.Discrete(4))
        return gymnasium.wrappers.TransformReward(spaced, lambda _: 0.0)

    solo.train(env, steps=4000, rollout_steps=16, learning_rate=0.01, eval_every=0, out="run")
    assert latest("run", "entropy") == pytest.approx(np.log(4), abs=1e-3)


def test_without_normalize_rewards_ppo_neither_scales_nor_clips_them(solo):
    def critic_loss(pay):
        run = {**SHORT_PPO, "steps": 128, "learning_rate": 1e-9, "normalize_rewards": False}
        result = solo.train(toys.Paid, env_kwargs={"length": 1, "pay": pay}, **run)
        return latest(result.out, "critic_loss")

    # A critic that has learnt nothing misses a return by about all of it.
    assert critic_loss(1000.0) == pytest.approx(1000**2, rel=0.01)
