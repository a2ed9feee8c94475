"""Every simulator step is counted, evaluation takes few of them, and a stop loses none."""

import os
import signal
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paramserver
from learner.evaluation.evaluator import Evaluator
from learner.evaluation.ranking import SavedEvaluator, Snapshot
from learner.evaluation.task import EvalSetup
from learner.report import opening
from learner.server.credit import AsyncCredit
from paramserver.core.comm.messages import EvalEpisodeResult
from paramserver.core.config.declarations import Settings
from paramserver.core.config.run_plan import Timing

import toys
from helpers.plans import MACHINE, set_up
from helpers.run_files import checkpoint

NO_LEARNING = {"updates_per_step": 0, "net_arch": [16], "batch_size": 16}


def evaluations(steps, length, time_limit, ends_at=None):
    """Drives an evaluator as the loop does. Returns it, its results and the steps that it took."""
    run = Settings(steps=steps, explorers=2, deterministic=True, effort="low")
    evaluator = Evaluator(
        run, AsyncCredit(2, 1), EvalSetup(time_limit=time_limit), SavedEvaluator()
    )
    results, spent, end = [], 0, ends_at or steps

    def play(now):
        nonlocal spent
        while evaluator.task is not None:
            for explorer, order in evaluator.task.hand_out():
                figures = float(order.index), length(now), None, False, 0.0
                played = EvalEpisodeResult(order.evaluation, order.index, *figures)
                evaluator.task.record(explorer, played)
                spent += length(now)
            results.extend(filter(None, [evaluator.result()]))
            evaluator.begin_owed(now)

    for now in range(0, end, 500):
        if now >= length(now):
            evaluator.state.lengths.add([length(now)])
        if evaluator.is_due(now, 0, length(now)):
            evaluator.begin(Snapshot(b"policy", now, 0), now)
            play(now)
    for closing in (False, True):
        if closing or evaluator.ranks_last(end):
            evaluator.begin(Snapshot(b"policy", end, 0), end, closing)
            play(end)
    return evaluator, results, spent


@settings(max_examples=60)
@given(st.integers(100, 200_000), st.integers(5, 2000), st.booleans(), st.floats(0.1, 1))
def test_evaluation_takes_a_quarter_of_the_steps_or_two_episodes(steps, length, is_known, share):
    end = int(share * steps)
    _, results, spent = evaluations(steps, lambda _: length, length if is_known else None, end)
    assert spent <= max(end / 4, 2 * length)
    assert results[-1].closing and len(results[-1].score.returns) >= 2


@settings(max_examples=60)
@given(st.integers(100, 200_000), st.integers(5, 2000))
def test_the_closing_score_comes_first(steps, length):
    _, results, _ = evaluations(steps, lambda _: length, length)
    assert len(results[-1].score.returns) == min(max(steps // 4 // length, 2), 10)


def test_episodes_that_grow_to_their_limit_keep_the_budget():
    _, results, spent = evaluations(100_000, lambda now: min(20 + now // 60, 1000), 1000)
    assert spent <= 25_000 and len(results) > 1 and len(results[-1].score.returns) >= 8


@pytest.mark.parametrize(
    ("steps", "left_out"),
    [
        (5000, ["8 of the 10 closing episodes", "the score of random", "all evaluations"]),
        (48_000, ["all evaluations"]),
        (1_000_000, []),
    ],
)
def test_what_was_left_out_is_named(steps, left_out):
    evaluator, results, _ = evaluations(steps, lambda _: 1000, 1000)
    named = evaluator.left_out(results[-1])
    assert len(named) == len(left_out) and all(map(str.startswith, named, left_out))


@pytest.mark.parametrize(("given", "episodes"), [({}, 2), ({"eval_episodes": 7}, 7)])
def test_the_summary_counts_every_step_that_an_env_took(cluster, capsys, given, episodes):
    given = {"env_kwargs": {"length": 100}, "steps": 200, **NO_LEARNING, **given}
    summary = cluster.train(toys.Counted, **given).summary
    total, said = sum(env["steps"] for env in toys.counted()), capsys.readouterr().out
    assert summary["env_steps"] + summary["eval_steps"] == total
    assert summary["eval"]["episodes"] == episodes and f"{total:,} in the simulator" in said
    assert ("8 of the 10 closing episodes" in said) == (episodes == 2)
    assert "One takes up to 100 steps" in said and "max_episode_steps" not in said


class Logged(toys.Walk):
    """Each step that it finishes leaves a byte in a file."""

    def step(self, action):
        result = super().step(action)
        with open("finished", "ab") as file:
            file.write(b".")
        return result


@pytest.mark.parametrize("given", [NO_LEARNING, {"algo": "ppo", "rollout_steps": 8}])
def test_a_stop_loses_no_finished_step(solo, given):
    """The explorer is stopped within a batch of envs, and PPO within its first round."""
    given = {"effort": "low", "envs_per_explorer": 8, "eval_every": 0, "out": "run", **given}

    def interrupt(event):
        if Path("finished").exists() and not Path("sent").exists():
            Path("sent").touch()
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.01)

    with pytest.raises(paramserver.Stopped):
        solo.train(Logged, env_kwargs={"sleep": 0.15}, callback=interrupt, **given)
    finished, saved = Path("finished").stat().st_size, checkpoint("run").manifest
    assert saved.steps == finished == saved.segments[-1].end

    summary = solo.train(Logged, resume=True, steps=64, unset=["callback"], **given).summary
    assert summary["env_steps"] == Path("finished").stat().st_size < 64 + 8
    assert bool(summary["updates"]) == ("algo" in given)


@pytest.mark.parametrize(("controller", "minutes"), [(None, 17), ("bridged:rule", 33)])
def test_the_estimate_of_the_closing_score_counts_the_controllers_episodes(controller, minutes):
    # Each plays 10 episodes of 200 steps, at half a second a step.
    machine = MACHINE._replace(timing=Timing(0.5, 1e10))
    setup = set_up("Pendulum-v1", machine, steps=100_000, controller=controller)
    said = "".join(opening.lines(setup, None, None, EvalSetup(), 0))
    assert f"up to {minutes} min for the closing score" in said
