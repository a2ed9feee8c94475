"""The best policy that keeps a budget."""

import json
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
import pytest

import paramserver
from learner.evaluation.ranking import EvalResult, SavedEvaluator, Snapshot
from learner.replay.cost_estimate import cautious_cost
from learner.replay.multipliers import Multiplier
from learner.replay.penalties import Penalties
from learner.replay.ring import Ring
from learner.replay.transitions import penalised, recorded, transitions
from paramserver.core import limits
from paramserver.core.config.settings import parse
from paramserver.core.score import Score
from paramserver.experiments import strategy
from paramserver.experiments.study_file import Trial

import toys
from helpers.plans import planned
from helpers.run_files import records, replay
from helpers.short_runs import COLLECT, SHORT, SHORT_PPO

# With action = k * price, an episode earns 42 k and costs 42 k**2. So the best k is 0.1**0.5.
LIMIT, BEST, PRICE_OF_FUEL = 4.2, 42 * 0.1**0.5, 0.5 / 0.1**0.5


class Fuel(gymnasium.Env):
    """A step sells its action at the price that it shows, and burns its square."""

    observation_space, action_space = toys.box(1, 0, 9), toys.box(1, 0, 2)
    PRICES: ClassVar = [1, 2, 3] * 3

    def __init__(self, unit=1.0, idle=0.0):
        self.unit, self.idle = unit, idle

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prices = [0, *self.np_random.permutation(self.PRICES)]
        return [self.prices[-1]], {}

    def step(self, action):
        sold, price = float(action[0]), self.prices.pop()
        info = {"fuel": self.unit * sold**2 + self.idle, "sold": sold}
        return [self.prices[-1]], price * sold, len(self.prices) == 1, False, info


def scored(costs):
    count = len(costs)
    return Score([0.0] * count, [1] * count, [0] * count, None, 0, info={"heat/sum": costs})


def test_a_limit_is_kept_only_by_more_than_one_standard_error():
    # The mean is 4, and its standard error 1.
    found = [limits.digest(scored([3.0, 5.0]), {"heat": most}) for most in (5, 4, 0)]
    assert [one["excess"] for one in found] == pytest.approx([0, 0.25, 5])
    assert limits.digest(scored([np.nan, 6.0]), {"heat": 9})["limits"]["heat"]["mean"] == 3


def test_training_episodes_correct_only_the_luck_that_evaluations_share():
    """The evaluation's mean is 14, with a variance of 3. At this limit, 0.07**2 * limit**2 is 1."""
    costs, trained, limit = [11.0, 14.0, 17.0], [10.0] * 30, 1 / 0.07
    shared = cautious_cost(costs, [1.0, 2.0, 3.0], trained, limit)
    assert shared == pytest.approx((14 + 3 * 10) / 4 + 0.75**0.5)
    for before in ([], [3.0, 2.0, 1.0], [2.0, 2.0, 2.0]):
        assert cautious_cost(costs, before, trained, limit) == pytest.approx(14 + 3**0.5)
    assert cautious_cost([14.0] * 3, costs, trained, limit) == 14


@pytest.mark.parametrize("cost", [1e-100, 3.0])
def test_no_training_episode_excuses_a_cost_where_the_limit_is_0(cost):
    assert cautious_cost([0, 0, cost], [0, 0, cost], [0.0] * 30, 0) > cost / 100


def test_a_policy_is_ranked_by_its_estimated_cost_and_reported_with_the_measured_one():
    penalties = Penalties(planned(Fuel, limits={"heat": 12}).settings, {})
    penalties.multipliers["heat"].add_episodes([10.0] * 30, 100, 100)
    state, found = SavedEvaluator(), []
    for steps, costs in enumerate(([10.0, 13.0, 16.0], [11.0, 14.0, 17.0]), 1):
        estimates = penalties.evaluated(scored(costs))
        result = EvalResult(scored(costs), steps, 0, limits={"heat": 12}, cautious_costs=estimates)
        found.append((state.rank(Snapshot(b"", steps, 0), result), result.excess > 0))
    assert found == [(True, True), (True, False)] and state.best["limits"]["heat"]["mean"] == 14


def test_each_step_of_a_return_pays_for_its_own_cost():
    columns = {"vector": ((1,), float), "next_vector": ((1,), float), "terminated": ((), bool)}
    columns |= dict.fromkeys(("action", "reward", "cost/heat"), ((), float))
    ring = Ring(columns | dict.fromkeys(("env", "episode", "step"), ((), int)), 2)
    rows = {name: np.zeros((2, *shape), kind) for name, (shape, kind) in ring.schema.items()}
    ring.add(rows | {"reward": [1, 2], "cost/heat": [10, 30], "step": np.arange(2)})
    outcome = penalised(ring, recorded(ring), {"heat": Multiplier(value=0.1)})
    assert transitions(ring, np.array([0]), outcome, 0.5, 2, 1)["reward"] == [0 + 0.5 * -1]


@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
def test_a_multiplier_finds_the_price_in_any_units(unit):
    multiplier, rng, k = Multiplier(), np.random.default_rng(0), 0.6
    for step in range(1, 1001):
        prices = rng.integers(1, 4, 9)
        multiplier.observe(k * prices**2, unit * (k * prices) ** 2)
        multiplier.add_episodes([unit * 42 * k**2], step, 1000)
        multiplier.move(unit * LIMIT, 1 / 1000)
        k += 0.05 * (min(0.5 / (unit * multiplier.value), 0.6) - k)  # A policy that lags.
    assert unit * multiplier.value == pytest.approx(PRICE_OF_FUEL, rel=0.02)
    assert 0.96 * LIMIT < 42 * k**2 < LIMIT


def test_sac_ends_with_less_noise_under_a_limit():
    found = [planned(Fuel, **given).settings for given in ({}, {"limits": {"fuel": LIMIT}})]
    assert [one.entropy_annealing for one in found] == [2, 4]


def test_critics_learn_quicker_under_a_limit():
    def recipe(**given):
        settings = planned(Fuel, **given).settings
        return settings.optimizer, settings.recency, settings.learning_rate[0]

    assert recipe() == recipe(limits="fuel=4", algo="tqc") == ("adam", 0, 2e-3)
    assert recipe(limits="fuel=4") == ("soap", 1, 2e-3)
    assert recipe(limits="fuel=4", n_critics=2) == ("soap", 1, 4e-3)
    assert recipe(limits="fuel=4", algo="ppo") == ("adam", 0, 1e-3)


def test_a_multiplier_aims_two_standard_errors_lower_where_episodes_differ_in_cost():
    steady, varying = Multiplier(), Multiplier()
    for multiplier, costs in ((steady, [20.0, 20.0]), (varying, [19.0, 21.0])):
        multiplier.add_episodes([20.0], 1, 10)
        for _ in range(30):
            multiplier.evaluated(costs, 25)
    assert (steady.offset, varying.offset) == pytest.approx((0, 2), abs=1e-3)


def test_a_limit_that_is_never_passed_takes_nothing():
    multiplier = Multiplier()
    multiplier.observe(np.arange(3.0), np.ones(3))
    multiplier.add_episodes([3.0], 3, 10)
    multiplier.move(4, 0.3)
    assert multiplier.value == 0


def test_the_policy_comes_near_the_best_that_keeps_the_limit(trainer, capsys):
    given = {"net_arch": [32, 32], "deterministic": True, "eval_every": 1000, "eval_episodes": 2}
    given, unit = {**given, "steps": 60_000, "batch_size": 64}, 1000
    result = trainer.train(Fuel, env_kwargs={"unit": unit}, limits={"fuel": unit * LIMIT}, **given)
    score = trainer.evaluate(result.out, episodes=5)
    assert score.mean_return > 0.95 * BEST and max(score.info["fuel/sum"]) <= unit * LIMIT
    assert unit * result.summary["multipliers"]["fuel"] == pytest.approx(PRICE_OF_FUEL, rel=0.2)
    assert "is kept. One more unit is worth about" in capsys.readouterr().out
    assert records(result.out, "train")[-1]["limit/fuel"] == unit * LIMIT
    figure = paramserver.plot(result.out, evaluations=True)
    assert figure.axes[1].get_ylabel() == "fuel"
    assert figure.axes[1].lines[-1].get_ydata()[0] == unit * LIMIT


def test_a_limit_that_cannot_be_met_gives_the_nearest_policy_and_reaches_no_target(solo, capsys):
    given = {**SHORT, "steps": 900, "updates_per_step": 1, "eval_every": 100, "stop_at_return": -1}
    result = solo.train(Fuel, env_kwargs={"idle": 1}, limits="fuel=5", deterministic=True, **given)
    said, summary = capsys.readouterr().out, result.summary
    assert "NOT kept" in said and "You get the one that came nearest" in said
    costs = [record["cost/fuel"] for record in records(result.out, "eval")]
    assert summary["status"] == "finished" and costs[-1] == pytest.approx(min(costs), rel=1e-4)


def vector():
    return gymnasium.vector.SyncVectorEnv([Fuel] * 2)


@pytest.mark.parametrize(
    ("env", "given"),
    [
        (vector, {**SHORT, "algo": "td3", "controller": lambda seen: [0.5]}),
        (Fuel, {**SHORT, "algo": "tqc", "recurrent": "gru", "recurrent_size": 4}),
        (Fuel, {**SHORT_PPO, "isolate_envs": True, "envs_per_explorer": 2}),
    ],
)
def test_costs_are_stored_beside_the_rewards_and_outlast_a_changed_limit(solo, env, given):
    solo.train(env, out="run", limits={"fuel": 4, "sold": 99}, **given)
    given = {**given, "steps": 400, "limits": "fuel=1"}
    summary = solo.train(env, out="run", resume=True, **given).summary
    rows = replay("run")
    assert rows["cost/fuel"] == pytest.approx((rows["action"][:, 0].clip(-1, 1) + 1) ** 2, abs=1e-5)
    assert summary["replay_size"] in (0, summary["env_steps"])
    assert summary["eval"]["limits"]["fuel"]["limit"] == 1 and summary["multipliers"]["fuel"] > 0


def test_a_run_with_limits_resumes_exactly(solo):
    given = {**SHORT, "limits": "fuel=2", "deterministic": True, "updates_per_step": 1}
    given |= {"eval_every": 0, "eval_episodes": None}
    solo.train(Fuel, out="whole", **given)

    def stop(event):
        if event.kind == "episode" and event.env_steps > 150:
            event.run.stop()

    assert solo.train(Fuel, out="parts", callback=stop, **given).summary["env_steps"] < 300
    solo.train(out="parts", resume=True, unset=["callback"])
    assert Path("parts/policy.msgpack").read_bytes() == Path("whole/policy.msgpack").read_bytes()


def test_a_table_gives_its_costs_and_rows_without_them_are_refused(solo):
    Path("log.csv").write_text("obs,action,reward,Fuel\n" + "1,0.5,0.5,0.25\n" * 9)
    given = {**COLLECT, "demos": "log.csv", "limits": "fuel=4"}
    with pytest.raises(paramserver.InputError, match=r"as info\.fuel=COLUMN"):
        solo.train(Fuel, **given)
    solo.train(Fuel, demo_columns="info=fuel", out="run", **given)
    with pytest.raises(paramserver.InputError, match="no costs for the new limit on sold"):
        solo.train(out="run", resume=True, steps=400, limits="fuel=4 sold=3")
    with pytest.raises(paramserver.InputError, match="has no costs for sold"):
        solo.train(Fuel, replay_from="run", limits="sold=3", **COLLECT)


def test_a_key_that_never_comes_or_is_no_number_is_an_error(solo):
    with pytest.raises(paramserver.InputError, match=r"limits has feul.*Its keys are: fuel, sold"):
        solo.train(Fuel, limits="feul=1", **COLLECT)
    with pytest.raises(paramserver.InputError, match="limits has feul"):
        solo.evaluate("random", Fuel, limits={"feul": 1}, episodes=1)
    with pytest.raises(paramserver.RunError, match="a cost must be a finite number"):
        solo.train(Fuel, env_kwargs={"idle": np.nan}, limits="fuel=1", **COLLECT)


@pytest.mark.ranks
def test_compare_puts_the_limits_first_and_pairs_each_key(capsys):
    def greedy(seen):
        return [1.0]

    def thrifty(seen):
        return [0.5]

    given = {"env": Fuel, "limits": {"fuel": LIMIT}, "episodes": 3, "explorers": 1}
    ours, theirs = paramserver.compare(thrifty, baseline=greedy, **given)
    assert (ours["difference"], ours["verdict"]) == (-9, "better")
    assert (ours["limits_kept"], theirs["limits_kept"]) == (True, False)
    assert ours["info_differences"]["fuel/sum"] == 2.25 - 9 and json.dumps(ours)
    assert ours["info_intervals"]["fuel/sum"] == (2.25, 2.25)
    said = capsys.readouterr().out
    assert "NOT kept" in said and "the limits decide the verdict" in said


def test_a_search_prunes_a_richer_trial_that_breaks_a_limit():
    kept = Trial(0, {}, checks=[1.0], check_excesses=[0.0])
    richer = Trial(1, {}, checks=[9.0], check_excesses=[0.1])
    assert strategy.should_prune(richer, [kept, richer])
    richer.check_excesses = [0.0]
    assert not strategy.should_prune(richer, [kept, richer])


@pytest.mark.parametrize("given", ["heat=5 a/b=.5", "heat = 5, a/b=0.5", '{"heat": 5, "a/b": 0.5}'])
def test_limits_may_be_written_in_several_forms(given):
    assert parse({"limits": given})["limits"] == {"heat": 5, "a/b": 0.5}


@pytest.mark.parametrize("given", ["heat", "heat=1,5", "heat=1 heat=2", {"heat": np.inf}, 5, {}])
def test_unclear_limits_are_refused(given):
    with pytest.raises(paramserver.InputError, match="limits must be keys of info"):
        parse({"limits": given})


@pytest.mark.parametrize(
    ("env", "given", "message"),
    [(toys.Reach, {}, "Add --no-her"), (Fuel, {"steps": 0, "demos": "a.csv"}, "Raise steps")],
)
def test_what_cannot_keep_a_limit_is_refused(env, given, message):
    with pytest.raises(paramserver.InputError, match=message):
        planned(env, limits="fuel=1", **given)
