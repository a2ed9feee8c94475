"""How much of a run goes to evaluation, on a simulated clock."""

import pytest

from learner.evaluation.evaluator import Evaluator
from learner.evaluation.ranking import SavedEvaluator, Snapshot
from learner.evaluation.task import EvalSetup
from learner.server.credit import RoundCredit
from paramserver.core.comm.messages import EvalEpisodeResult
from paramserver.core.config.declarations import Settings

STEP_SECONDS, QUOTA, ROUNDS = 0.01, 100, 2000


def evaluation_seconds(explorers, training_length, evaluated_length, **given):
    """Rounds of one second each. Returns how long each evaluation held them up."""
    rule = RoundCredit(explorers, 1, QUOTA)
    for account in rule.accounts:
        account.rate = 1 / STEP_SECONDS
    settings = Settings(
        steps=ROUNDS * QUOTA * explorers, explorers=explorers, eval_episodes=10, **given
    )
    evaluator, pauses = Evaluator(settings, rule, EvalSetup(), SavedEvaluator()), []
    for done in range(1, ROUNDS + 1):
        steps, seconds = done * QUOTA * explorers, evaluated_length * STEP_SECONDS
        if evaluator.is_due(steps, done + sum(pauses), training_length):
            evaluator.begin(Snapshot(b"policy", steps, 0), steps)
            pauses.append(0)
            while episodes := evaluator.task.hand_out():
                pauses[-1] += seconds
                for explorer, episode in episodes:
                    figures = 0.0, evaluated_length, None, False, seconds
                    played = EvalEpisodeResult(episode.evaluation, episode.index, *figures)
                    evaluator.task.record(explorer, played)
            assert evaluator.result() is not None
    return pauses


@pytest.mark.parametrize("explorers", [1, 8, 100])
def test_evaluation_holds_rounds_up_for_a_tenth_of_the_time(explorers):
    paused = sum(evaluation_seconds(explorers, 1000, 1000))
    assert 0.08 < paused / (ROUNDS + paused) <= 0.1


@pytest.mark.parametrize("training_length", [50, 1000])
def test_with_a_target_the_interval_follows_how_long_an_evaluation_really_takes(training_length):
    # A pause of c seconds is due every sqrt(2 c t), so t seconds hold sqrt(2 t / c) of them.
    pauses = evaluation_seconds(100, training_length, 1000, stop_at_return=1)
    assert set(pauses) == {10}
    assert len(pauses) == pytest.approx((2 * (ROUNDS + sum(pauses)) / 10) ** 0.5, rel=0.15)
