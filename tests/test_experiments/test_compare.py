"""Rules, comparisons and their intervals."""

import functools
import json
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from scipy import stats

import paramserver
from paramserver.experiments.difference import difference, interval, verdict

import toys
from agent_toys import Copying, Nim
from helpers.commands import COMMAND, run
from helpers.run_files import records
from helpers.short_runs import COLLECT, SCORED


def simulated(rng, seeds, by_episode, by_seed, rest):
    """Two sides with one true mean. Both share each episode's difficulty."""
    shared = 10 * rng.normal(size=30)
    return [
        shared
        + by_episode * rng.normal(size=30)
        + (by_seed * rng.normal(size=(count, 1)) if count > 1 else 0)
        + rest * rng.normal(size=(count, 30))
        for count in seeds
    ]


@pytest.mark.parametrize("seeds", [(1, 1), (5, 1), (3, 3), (5, 10)])
@pytest.mark.parametrize("spreads", [(0, 1, 1), (1, 0, 1), (1, 0.2, 1), (0, 0, 1), (3, 3, 0.1)])
def test_a_difference_that_is_not_there_is_claimed_in_about_one_case_of_twenty(seeds, spreads):
    rng = np.random.default_rng(0)
    verdicts = [verdict(difference(*simulated(rng, seeds, *spreads))[1]) for _ in range(2000)]
    assert 0.015 < 1 - verdicts.count("cannot tell") / 2000 < 0.075


def test_the_interval_is_students_for_two_policies_and_welchs_where_only_seeds_differ():
    a, b = np.random.default_rng(0).normal(size=(2, 12))
    paired = stats.ttest_rel(a, b).confidence_interval()
    assert difference(a[None], b[None])[1] == pytest.approx(paired)
    welch = stats.ttest_ind(a, b[:5], equal_var=False).confidence_interval()
    assert difference(*(x[:, None] + np.arange(9) for x in (a, b[:5])))[1] == pytest.approx(welch)
    assert verdict(difference(a[None] + 1, a[None])[1]) == "better"
    assert verdict(difference(a[None], a[None])[1]) == "cannot tell"


class Ledger(gymnasium.Env):
    """Three steps, each of which pays the action. Neither part of the observation is a float32."""

    observation_space = spaces.Dict(price=spaces.Box(0, 1e12, (), np.float64), note=spaces.Text(5))
    action_space = spaces.Box(0, 1e12, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.price = 0, np.array(1e9 + self.np_random.random())
        return {"price": self.price, "note": "hello"}, {}

    def step(self, action):
        self.t += 1
        seen = {"price": self.price, "note": "hello"}
        return (
            seen,
            action[0],
            False,
            self.t == 3,
            {"t": self.t} | ({"odd": 1} if self.t % 2 else {}),
        )


@pytest.mark.parametrize(
    ("env", "more"),
    [
        (Ledger, {}),
        (Ledger, {"isolate_envs": True}),
        (functools.partial(gymnasium.vector.SyncVectorEnv, [Ledger] * 3), {}),
    ],
)
def test_a_rule_gets_the_envs_own_values_and_a_fresh_memory(cluster, env, more):
    class Rule:
        calls = 0

        def __call__(self, seen):
            self.calls += 1
            return np.array([seen["price"] * (self.calls == 1) + len(seen["note"])])

    score = cluster.evaluate(Rule(), env, episodes=5, log_info=["t", "odd", "none"], **more)
    prices = [Ledger().reset(seed=seed)[0]["price"] for seed in score.seeds]
    assert score.returns == [price + 15 for price in prices]
    sums = {"t/sum": 6, "t/last": 3, "odd/sum": 2, "odd/last": 1}
    assert score.info == {name: [value] * 5 for name, value in sums.items()}


def test_a_rule_plays_every_agent_or_the_other_side(solo):
    assert solo.evaluate(lambda seen: int(seen[0] > 0), Copying, episodes=3).returns == [4] * 3

    def perfect(seen):
        return max(seen["sticks"] % 4 - 1, 0)

    assert solo.evaluate(perfect, Nim, opponent=perfect, episodes=4).returns == [1, -1, 1, -1]
    assert solo.evaluate("random", Nim, opponent=perfect).agent_returns["second"] == -1


@pytest.mark.parametrize(
    ("rule", "message"),
    [(lambda seen: None, "the rule returned None"), (lambda seen: 1 / 0, "in the rule:.*ZeroDiv")],
)
def test_a_rules_fault_is_named(solo, rule, message):
    with pytest.raises(paramserver.Error, match=f"(?s){message}"):
        solo.evaluate(rule, "CartPole-v1")


def test_a_rule_of_the_wrong_shape_is_named_when_the_env_fails(solo):
    with pytest.raises(paramserver.Error, match=r"rule's action has shape \(\).*Box.*\(1,\)"):
        solo.evaluate(lambda seen: 0.5, toys.Walk)


def test_a_rule_is_held_to_the_action_space_as_a_policy_is(solo):
    def returns(action):
        return solo.evaluate(lambda seen: [action], toys.Walk, episodes=2).returns

    assert returns(1.5) == pytest.approx(returns(1.0)) and returns(-7) == pytest.approx(returns(-1))
    with pytest.raises(paramserver.InputError, match=r"holds 4. Let it lie inside Discrete\(4\)"):
        solo.evaluate(lambda seen: 4, toys.Paid)


def test_info_reaches_episode_events_evaluations_and_each_callback_quietly(solo, capsys):
    first, second = [], []
    more = {"observation_keys": ["price"], "log_info": ["t"], "quiet": True}
    solo.train(Ledger, **SCORED, **more, callback=[first.append, second.append], out="run")
    assert first == second and capsys.readouterr().out == ""
    for kind in ("episode", "evaluation"):
        assert {str(e.info) for e in first if e.kind == kind} == {"{'t/sum': 6.0, 't/last': 3.0}"}
    assert records("run", "eval")[-1]["info/t/sum"] == 6


def test_runs_seeds_and_a_rule_are_compared_on_the_same_episodes(solo, capsys):
    Path("mine.py").write_text("def lean(seen):\n    return int(seen[2] + seen[3] > 0)\n")
    settings = {**COLLECT, "algo": "dqn", "max_episode_steps": 100}
    for seed in range(3):
        solo.train("CartPole-v1", **settings, seed=seed, out=f"a/seed-{seed}")
    solo.train("CartPole-v1", **settings, gamma=0.5, out="b")
    words = [*COMMAND, "compare", "a", "b", "--baseline", "mine:lean", "--episodes", 8]
    a, b, rule = json.loads(run([*words, "--json"]).out)
    assert [(row["name"], row["seeds"]) for row in (a, b, rule)] == [
        ("a", 3),
        ("b", 1),
        ("mine:lean", 0),
    ]
    returns = np.array([solo.evaluate(f"a/seed-{s}", episodes=8).returns for s in range(3)])
    assert a["seed_returns"] == returns.mean(axis=1).tolist() and rule["mean_return"] == 100
    assert a["confidence_interval"] == pytest.approx(interval(returns))
    assert (b["difference"], b["verdict"]) == (pytest.approx(b["mean_return"] - 100), "worse")
    assert (a["settings"], b["settings"]) == ({"gamma": "auto"}, {"gamma": 0.5})

    capsys.readouterr()
    assert paramserver.compare("a/seed-0", "b", episodes=8)[1]["verdict"] == "cannot tell"
    assert "cannot tell" in (out := capsys.readouterr().out) and "With one seed" in out
    with pytest.raises(paramserver.InputError, match="several runs of one seed"):
        paramserver.compare(".")
    with pytest.raises(paramserver.InputError, match=r"holds several runs.*compare"):
        solo.evaluate("a")
    with pytest.raises(paramserver.InputError, match=r"holds several runs.*a/seed-0"):
        paramserver.export("a", "a.onnx")
    with pytest.raises(paramserver.InputError, match="name a rule as module:lean"):
        paramserver.compare("a", baseline="lean")

    for baseline, height in ((lambda seen: int(seen[2] + seen[3] > 0), 100), (12.5, 12.5)):
        line = paramserver.plot("a", baseline=baseline).axes[0].lines[-1]
        assert list(line.get_ydata()) == [height] * 2


def test_export_and_play_from_python(solo):
    policy = solo.train(Copying, **COLLECT).policy
    paramserver.export(policy, Path("a.onnx"))
    seen = np.array([[-1], [1]], np.float32)
    (actions,) = onnxruntime.InferenceSession("a.onnx").run(None, {"observation": seen})
    assert actions.tolist() == policy.act(seen).tolist()
    returns = paramserver.play(policy, Copying, video="a.gif", episodes=2)
    assert returns == solo.evaluate(policy, Copying, episodes=2).returns and Path("a.gif").exists()
