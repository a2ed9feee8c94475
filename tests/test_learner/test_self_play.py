"""Self-play, its pool of opponents, and scores against an opponent."""

import numpy as np
import pytest

import paramserver
from learner.server.opponent_pool import MAX_OPPONENTS, OpponentPool
from paramserver.core.formats import codec

from agent_toys import Copying, Nim
from helpers.run_files import checkpoint, latest, replay
from helpers.short_runs import COLLECT, SHORT_PPO

PPO = {"net_arch": [32], "batch_size": 64, "rollout_steps": 32, "learning_rate": 0.005}


def move(policy, sticks):
    return policy.act({"sticks": sticks, "action_mask": np.arange(3) < sticks}) + 1


@pytest.mark.parametrize("settings", [{**PPO, "ent_coef": 0.05}, {"algo": "dqn", "n_step": 1}])
def test_self_play_alone_finds_the_best_moves(solo, settings):
    result = solo.train(
        Nim, **settings, self_play=True, steps=25_000, deterministic=True, out="run"
    )
    winning = [sticks for sticks in range(1, 12) if sticks % 4]
    assert [move(result.policy, sticks) for sticks in winning] == [n % 4 for n in winning]
    # Its scores are those against random moves, and the report goes by them.
    assert result.summary["eval"]["agent_returns"]["first"] == 1
    assert result.summary["learning"]["trend"] != "never_moved"
    assert not result.summary["learning"]["causes"]
    assert solo.evaluate("run").mean_return > 0.7

    # Whoever begins can force a win, and the sides alternate.
    even = solo.evaluate("run", opponent="run", episodes=5)
    assert (even.returns, even.success_rate) == ([1, -1, 1, -1, 1], 0.6)
    weak = solo.train(Nim, **COLLECT, out="weak").policy
    ours, theirs = solo.evaluate("run", opponent=weak), solo.evaluate("weak", opponent="run")
    assert ours.mean_return > 0.3 and theirs.mean_return < -0.3
    assert theirs.agent_returns["second"] == -1


def test_an_opponents_moves_are_not_learnt_from(solo):
    settings = {**COLLECT, "steps": 4000, "envs_per_explorer": 1}
    solo.train(Copying, **settings, self_play=True, out="run")
    rows = replay("run")
    games = [set(rows["env"][rows["episode"] == number]) for number in range(1000)]
    shares = [games.count(sides) / 1000 for sides in ({0}, {1}, {0, 1})]
    assert shares == pytest.approx([0.25, 0.25, 0.5], abs=0.05)


def test_teams_are_sides(solo):
    class Teams(Copying):
        def __init__(self):
            self.kinds = dict.fromkeys(["red_0", "blue_0", "red_1", "blue_1"], "choice")
            self.possible_agents = list(self.kinds)

        def earned(self, agent, action):
            return 1 if agent.startswith("red") else -1

    solo.train(Teams, **SHORT_PPO, self_play=True, out="run")
    assert solo.evaluate("run", Teams, episodes=4).returns == [4, -4, 4, -4]
    assert latest("run", "episode_return/blue_1") == -4


def test_a_fixed_earlier_policy_can_be_the_judge(solo):
    solo.train(Nim, **COLLECT, out="weak")
    settings = {**PPO, "steps": 2000, "eval_episodes": 30}
    result = solo.train(Nim, **settings, self_play=True, eval_opponent="weak", out="run")
    assert result.summary["eval"]["episodes"] == 30
    default, named, random = (solo.evaluate("run", opponent=o) for o in (None, "weak", "random"))
    assert default.returns == named.returns != random.returns
    solo.train("CartPole-v1", **COLLECT, out="other")
    with pytest.raises(paramserver.InputError, match="the opponent does not fit nim"):
        solo.evaluate("run", opponent="other")


def test_a_game_whose_returns_cancel_is_told_of_self_play(solo):
    causes = solo.train(Nim, **PPO, steps=3000, out="run").summary["learning"]["causes"]
    assert list(causes) == ["zero_sum"] and "--self-play" in causes["zero_sum"]


def test_slime_volley_trains_for_two_and_is_scored_against_the_built_in_player(solo):
    result = solo.train("SlimeVolley-v0", **SHORT_PPO, self_play=True, out="run")
    assert result.summary["eval"]["mean_return"] <= -3
    assert "agent_returns" not in result.summary["eval"]
    assert checkpoint("run").manifest.plan.env.names == ["right", "left"]
    score = solo.evaluate("run", opponent="run", episodes=10)
    assert set(score.agent_returns) == {"right", "left"} and score.mean_return > -3


def test_the_pool_is_bounded_spans_the_run_and_survives_a_resume():
    pool, held = OpponentPool(True, []), {}
    for steps in range(0, 10**7, 1000):
        held |= {o.place: codec.decode(o.weights) for o in pool.news(steps, steps)}
    ages = sorted(held.values())
    assert len(ages) == MAX_OPPONENTS and ages[0] == 0 and ages[-1] > 0.95 * 10**7
    assert np.diff(ages).max() < 2 * 10**7 / MAX_OPPONENTS
    resent = OpponentPool(True, pool.save()).news(ages[-1], None)
    assert {opponent.place: codec.decode(opponent.weights) for opponent in resent} == held
    assert OpponentPool(False, []).news(0, 0) == []
