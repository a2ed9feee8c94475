"""The closing report judges the learning. Each cause is named for its own fault alone."""

import numpy as np
import pytest

from learner.report import trend

import agent_toys
import toys

SMALL = {"deterministic": True, "net_arch": [32, 32], "batch_size": 32, "eval_every": 1e9}
SMALL |= {"steps": 6000}
PPO = {"algo": "ppo", "rollout_steps": 64}


def learning(solo, env, **settings):
    return solo.train(env, **SMALL | settings).summary["learning"]


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        # Its level is an input that never changes.
        (toys.Walk, {}),
        (toys.Walk, {"algo": "td3"}),
        (toys.Walk, {**PPO, "steps": 12_000}),
        (toys.Scaled, {}),
        # Its best policy has no entropy.
        (toys.Odd, {**PPO, "steps": 20_000}),
        (toys.Masked, {"algo": "dqn"}),
        # Its reward is always 1.
        ("CartPole-v1", {**PPO, "steps": 12_000, "max_episode_steps": 100}),
        # Its best action is at the bound.
        (lambda: toys.Spaced(toys.box(2), toys.box(1)), {}),
    ],
)
def test_a_healthy_run_gets_no_diagnosis(trainer, capsys, env, settings):
    found = learning(trainer, env, **settings)
    assert found["trend"] in ("rising", "levelled_off") and not found["causes"]
    report = capsys.readouterr().out
    assert report.index("with random actions") < report.index("Curve") < report.index("Pace")
    assert "Cause" not in report and "Try" not in report


class Dice(toys.Spaced):
    """Nothing can be learnt: the reward is a random draw."""

    def __init__(self):
        super().__init__(toys.box(2), toys.box(1))

    def reset(self, *, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        return super().reset(seed=seed)

    def step(self, action):
        seen, _, *rest = super().step(action)
        return seen, self.rng.normal(), *rest


class Blind(toys.Walk):
    """Its observation is never updated."""

    def observe(self):
        return np.zeros(3, np.float32)

    def step(self, action):
        seen, _, *rest = super().step(action)
        return seen, float(action[0]) * self.np_random.choice([-1, 1]), *rest


@pytest.mark.parametrize(
    ("env", "settings", "causes", "words"),
    [
        (lambda: toys.Forever(reward=0.0), {}, {"no_reward"}, "every step's reward was 0"),
        (Dice, {"ent_coef": 100}, {"far_values"}, "--ent-coef auto"),
        (
            Dice,
            {**PPO, "log_std_init": -5, "learning_rate": 1e-6},
            {"collapsed_entropy"},
            "higher --ent-coef",
        ),
        (Blind, {}, {"constant_inputs"}, "observation[0], observation[1], observation[2] never"),
        (Dice, {}, set(), "more --steps"),
    ],
)
def test_a_fault_is_named_with_a_setting_to_try(trainer, capsys, env, settings, causes, words):
    found = learning(trainer, env, **settings)
    assert found["trend"] == "never_moved" and found["causes"].keys() == causes
    assert words in capsys.readouterr().out


def test_an_action_that_is_stuck_at_a_bound_is_named(trainer, capsys):
    settings = {"algo": "td3", "noise_scale": 0.01}
    old = trainer.train(lambda: toys.Spaced(toys.box(2), toys.box(1)), **SMALL, **settings).out
    found = learning(trainer, Dice, **settings, init_from=old, learning_rate=1e-9)
    assert found["trend"] == "never_moved" and "stuck_actions" in found["causes"]
    assert "entry 0 of the action is stuck at its upper bound" in capsys.readouterr().out


def test_random_actions_are_scored_in_the_envs_units(solo):
    assert learning(solo, lambda: toys.Forever(reward=30.0), steps=400)["random_return"] == 150


@pytest.mark.parametrize(
    ("means", "expected"),
    [
        ([0, 10, 20, 30, 40], "rising"),
        ([0, 30, 40, 40, 40], "levelled_off"),
        ([0, 30, 40, 30, 10], "fell_back"),
        ([0, 0, 0, 0, 0], "never_moved"),
    ],
)
@pytest.mark.parametrize(("factor", "constant"), [(1, 0), (1e-6, 0), (1e6, -1e9)])
def test_the_trend_of_a_noisy_curve(means, expected, factor, constant):
    rng = np.random.default_rng(0)
    periods = [trend.of_returns(factor * rng.normal(mean, 3, 50) + constant) for mean in means]
    assert trend.judge(periods, None, None) == expected


def test_a_steep_rise_over_few_episodes_has_not_levelled_off():
    returns = [[15, 16, 17], [20, 22, 24], [40, 60, 80], [50, 100, 150], [60, 140, 220]]
    random, closing = [19, 20, 21], [145, 150, 155]
    assert trend.judge([*map(trend.of_returns, returns)], random, closing) is None


def test_a_gain_over_random_actions_shows_beside_the_luck_of_the_episodes():
    luck = np.array([0, 400, -300, 900, -700])
    periods = [trend.of_returns(luck)] * 5
    gains, noise = np.array([95, 110, 100, 90, 105]), np.array([95, -110, 100, -90, 105])
    # It has moved, and five such episodes cannot show whether it still does.
    assert trend.judge(periods, list(luck), list(luck + gains)) is None
    assert trend.judge(periods, list(luck), list(luck + noise)) == trend.NEVER_MOVED


def test_a_fault_of_one_of_several_policies_is_named_with_its_agent(solo):
    run = {**PPO, "log_std_init": -5, "learning_rate": 1e-9, "steps": 3000, "eval_every": 0}
    found = learning(solo, lambda: agent_toys.Secret(("choice", "number")), **run)
    assert found["causes"]["collapsed_entropy"].startswith("for agent_1, the policy's entropy")
