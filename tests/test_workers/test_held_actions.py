"""Some early episodes hold random actions for many steps."""

import numpy as np
import pytest

from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.space import Space
from workers.held_actions import HeldActions

BOX = Space("Box", np.full(1, -1.0), np.full(1, 1.0))


def held(space, share, progress, seed, mask=None, reward=lambda number, action: 0):
    """An episode's 200 actions, where the policy's own are all 9."""
    layout = ActionLayout(space)
    holder, actions = HeldActions(layout, share, 1), np.full((200, 1, layout.size), 9.0)
    holder.set_progress(progress)
    holder.begin_episode(0, seed)
    for number, step in enumerate(actions):
        holder.apply(slice(None), step, mask)
        holder.observe(slice(None), [reward(number, step[0, 0])])
    return actions[:, 0, 0]


@pytest.mark.parametrize(("progress", "share"), [(0, 0.5), (0.25, 0.25), (0.5, 0), (1, 0)])
def test_the_share_of_episodes_falls_to_0_by_half_of_the_run(progress, share):
    episodes = [held(BOX, 0.5, progress, seed) for seed in range(0, 1000, 10)]
    assert np.mean([(actions != 9).all() for actions in episodes]) == share
    assert np.mean([(actions == 9).all() for actions in episodes]) == 1 - share


def test_actions_last_for_many_steps_and_cover_the_bounds():
    actions = np.concatenate([held(BOX, 1, 0, seed) for seed in range(100)])
    assert 15 < len(actions) / len(set(actions)) < 25
    assert (actions.min(), actions.max()) == pytest.approx((-1, 1), abs=0.02)


@pytest.mark.parametrize(
    ("share", "reward", "holds"),
    [
        ("auto", lambda number, action: -1, True),
        ("auto", lambda number, action: 100 * (number == 50) - action**2, True),
        ("auto", lambda number, action: number / 7, False),
        (0.5, lambda number, action: number / 7, True),
    ],
)
def test_auto_lets_go_where_the_reward_tells_states_apart(share, reward, holds):
    for seed in range(20):
        steps = (held(BOX, share, 0, seed, reward=reward) != 9).sum()
        assert steps == 200 if holds else 0 < steps < 20


def test_a_held_action_obeys_the_mask():
    space, mask = (
        Space("Discrete", np.array(0), np.array(3)),
        np.array([[False, True, False, True]]),
    )
    assert {*np.concatenate([held(space, 1, 0, seed, mask) for seed in range(5)])} == {1, 3}


def test_the_defaults_find_the_top_of_the_hill(trainer):
    settings = {"presets": False, "deterministic": True, "steps": 30_000, "eval_every": 1e9}
    assert trainer.train("MountainCarContinuous-v0", **settings).summary["eval"]["mean_return"] > 85
