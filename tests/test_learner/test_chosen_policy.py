"""The user gets the last policy, unless the shared episodes show that an earlier one is better."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import paramserver
from learner.evaluation.evaluator import Evaluator
from learner.evaluation.ranking import SavedEvaluator, Snapshot
from learner.evaluation.task import EvalSetup
from learner.report import trend
from learner.server.credit import RoundCredit
from paramserver.core.comm.messages import EvalEpisodeResult
from paramserver.core.config.declarations import Settings
from paramserver.core.policy.matchup import Contestant

import quizzes
from helpers.short_runs import TINY

LUCK = np.random.default_rng(0).normal(0, 50, 10)


def after(*scores, setup=None, saved=None):
    """An evaluator that has seen these returns, at the steps 100, 200 and so on."""
    settings = Settings(steps=1000, explorers=1, eval_episodes=len(LUCK))
    evaluator = Evaluator(
        settings, RoundCredit(1, 1, 1), setup or EvalSetup(), saved or SavedEvaluator()
    )
    for number, returns in enumerate(scores, 1):
        evaluator.begin(Snapshot(bytes([number]), 100 * number, 0), 100 * number)
        while orders := evaluator.task.hand_out():
            ((explorer, order),) = orders
            figures = order.evaluation, order.index, returns[order.index], 1, None, False, 1
            evaluator.task.record(explorer, EvalEpisodeResult(*figures))
        evaluator.result()
    return evaluator


def test_the_best_policy_must_lead_by_more_than_luck_on_the_same_episodes():
    assert after(LUCK + 5, LUCK).better_than_last(200).policy == b"\x01"
    assert after(LUCK + 5, LUCK[::-1]).better_than_last(200) is None
    assert after(LUCK + 5, LUCK, LUCK + 6).better_than_last(300) is None


def test_an_old_fall_says_nothing_of_a_policy_that_has_learnt_much_since():
    fallen = after(LUCK + 5, LUCK)
    assert fallen.better_than_last(300) and not fallen.better_than_last(301)


def test_the_best_policy_is_scored_again_against_another_opponent():
    saved = after(LUCK, setup=EvalSetup(opponent=Contestant(b"old"))).save()
    assert after(setup=EvalSetup(opponent=Contestant(b"old")), saved=saved).state.unscored is None
    assert after(setup=EvalSetup(opponent=Contestant(b"new")), saved=saved).state.unscored == 100


class Turncoat(quizzes.Quiz):
    """In training, it pays the wrong answer from its 64th step on."""

    def __init__(self):
        gauge = quizzes.gauge()
        super().__init__(gauge.observation_space, gauge.show)
        self.honest_steps = np.inf if paramserver.env_slot().evaluation else 64

    def step(self, action):
        self.honest_steps -= 1
        return super().step(action if self.honest_steps >= 0 else 1 - action)


def test_a_run_that_fell_back_gives_its_best_policy_everywhere_and_keeps_its_last(solo, capsys):
    run = {**TINY, "algo": "ppo", "steps": 1536, "rollout_steps": 16, "deterministic": True}
    run |= {"eval_episodes": 20, "eval_every": 256, "learning_rate": 0.01, "ent_coef": 0.3}
    result = solo.train(Turncoat, out="run", **run)
    assert (result.summary["policy"], result.summary["eval"]["mean_return"]) == ("best", 1)
    assert result.summary["learning"]["trend"] == "fell_back"
    assert "With --last, eval scores that one" in capsys.readouterr().out
    signs = np.array([[-1], [1]], np.float32)
    for last, actions in ((False, [0, 1]), (True, [1, 0])):
        assert paramserver.load("run", last=last).act(signs).tolist() == actions
        assert solo.evaluate("run", episodes=5, last=last).mean_return == 1 - last
        paramserver.export("run", "p.onnx", last=last)
        session = onnxruntime.InferenceSession("p.onnx")
        assert session.run(None, {"observation": signs})[0].tolist() == actions
    assert result.policy.act(signs).tolist() == [0, 1]

    Path("run/last.msgpack").unlink()
    solo.train(out="run", resume=True)
    assert paramserver.load("run", last=True).act(signs).tolist() == [1, 0]
    # Its envs are built anew, and so teach the right answer again.
    assert solo.train(out="run", resume=True, steps=2048).summary["policy"] == "last"
    assert not Path("run/last.msgpack").exists()


def course(training, evaluations, noise):
    """Of a run whose training returns have these five means. Random actions get -156."""
    rng = np.random.default_rng(0)
    periods = [trend.of_returns((mean + rng.normal(0, 2, 20)).tolist()) for mean in training]
    scores = []
    for number, mean in enumerate(evaluations, 1):
        luck = LUCK + rng.normal(0, noise, 10)
        scores.append((300 * number, list(mean + luck - luck.mean())))
    return trend.judge(periods, [-156.0] * 5, None, scores)


@pytest.mark.parametrize(
    ("evaluations", "noise", "expected"),
    [
        ([-99, -89, -76], 1, "rising"),
        ([-99, -89, -76], 40, None),
        ([-77, -76, -76], 1, "levelled_off"),
        ([-99, -76, -130], 1, "fell_back"),
    ],
)
def test_the_trend_follows_the_evaluations_where_training_looks_level(evaluations, noise, expected):
    assert course([-150, -110, -110, -110, -110], evaluations, noise) == expected
