"""Dict and Tuple actions, and SAC with discrete ones."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

import paramserver
from paramserver.core.spaces.actions import ActionLayout
from workers.envs.describe import describe

import toys
from helpers import run_files
from helpers.plans import planned
from helpers.policies import exported, leaf, onnx_outputs, samples, shaken
from helpers.short_runs import COLLECT, SHORT, SHORT_PPO
from toys import LOPSIDED, box

MIXED = spaces.Dict(
    {
        "move": spaces.Tuple((spaces.Discrete(3, start=-1), LOPSIDED, box((), 0, 9, np.int16))),
        "set": spaces.Dict(bits=spaces.MultiBinary(2), dials=spaces.MultiDiscrete([2, 4])),
    }
)


def layout(space):
    return ActionLayout(describe(toys.Spaced(box(1), space), None).action_space)


@pytest.mark.parametrize(
    ("space", "options"),
    [
        (MIXED, {**SHORT, "isolate_envs": True, "envs_per_explorer": 1, "held_actions": 1}),
        (MIXED, {**SHORT, "algo": "tqc", "action_noise": "parameter", "prioritized": True}),
        (MIXED, SHORT_PPO),
        (MIXED["set"], {**SHORT, "algo": "sac", "action_noise": "epsilon"}),
        (spaces.Tuple((box(1), LOPSIDED)), {**SHORT, "algo": "td3"}),
    ],
)
def test_the_env_the_policy_and_onnx_get_the_action_in_its_spaces_form(solo, space, options):
    policy = shaken(solo.train(lambda: toys.Spaced(box(3), space), **options).policy)
    assert policy.action_space == space and policy.observation_space == box(3)
    seen = samples(box(3), 20)
    assert space.contains(policy.act(seen[0]))
    assert space.contains(policy.predict(seen[0], deterministic=False)[0])
    expected, outputs = policy.act(seen), onnx_outputs(exported(policy), [seen])
    assert len(outputs) == len(layout(space).parts)
    for name, found in outputs.items():
        assert found.dtype == leaf(expected, name).dtype
        np.testing.assert_allclose(found, leaf(expected, name), atol=1e-4)


def test_actions_come_back_from_the_learners_form():
    actions, batch = layout(MIXED), samples(MIXED, 30)
    again = actions.to_env(actions.from_env(batch))
    assert data_equivalence(again, batch)


def test_a_mask_may_be_flat_or_have_the_form_of_the_action():
    actions, flat = layout(MIXED), [0, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 1, 1]
    nested = {
        "move": ([0, 1, 1], None, None),
        "set": {"bits": None, "dials": ([1, 0], [0, 0, 1, 1])},
    }
    assert actions.mask(nested).tolist() == actions.mask(flat).tolist() == list(map(bool, flat))
    assert actions.mask({**nested, "set": None}).tolist() == [False] + [True] * 12
    with pytest.raises(ValueError, match=r"mask\['set'\]\['bits'\] is missing"):
        actions.mask({**nested, "set": {}})
    with pytest.raises(ValueError, match=r"mask\['move'\]\[0\] has shape \(2,\)"):
        actions.mask({**nested, "move": ([0, 1],)})


@pytest.mark.parametrize(("algo", "steps"), [("sac", 8000), ("ppo", 30_000)])
def test_a_choice_and_the_number_that_depends_on_it_are_learnt_under_a_mask(trainer, algo, steps):
    result = trainer.train(toys.Tools, algo=algo, steps=steps, deterministic=True, eval_every=steps)
    assert result.summary["eval"]["mean_return"] > 9
    # The network never sees the mask, so the number must follow from the choice itself.
    forced = result.policy.act([1, 0, 0], action_masks={"tool": [0, 1, 0]})
    assert forced["tool"] == 2 and forced["setting"][0] > 60


@pytest.mark.parametrize(
    ("space", "options", "algo"),
    [
        (spaces.Discrete(3), {}, "ppo"),
        (spaces.Discrete(3), COLLECT, "dqn"),
        (spaces.MultiBinary(3), {}, "ppo"),
        (MIXED, {}, "sac"),
        (spaces.Tuple((spaces.Discrete(2), box(1, -np.inf, np.inf))), {}, "ppo"),
    ],
)
def test_the_default_algorithm(space, options, algo):
    assert planned(lambda: toys.Spaced(box(3), space), **options).settings.algo == algo


@pytest.mark.parametrize(
    ("space", "algo", "message"),
    [
        (MIXED, "td3", "td3 cannot act in Dict.*--algo sac or --algo ppo"),
        (spaces.Dict(say=spaces.Text(3)), None, r"action\['say'\] of Spaced is a Text space"),
        (spaces.Dict(), None, "empty action space"),
    ],
)
def test_actions_that_cannot_work_are_refused(solo, space, algo, message):
    with pytest.raises(paramserver.InputError, match=message):
        solo.train(lambda: toys.Spaced(box(3), space), algo=algo)


def test_demonstrations_have_an_array_for_each_part(solo):
    seen, mask = np.eye(3, dtype=np.float32), np.ones((3, 3))
    table = {"observations": seen, "next_observations": seen, "rewards": [1, 1, 1]}
    table |= {"terminations": [1] * 3, "truncations": [0] * 3}
    table |= {"action_masks": mask, "next_action_masks": mask, "actions/tool": [1, 2, 3]}
    np.savez("shown.npz", **table, **{"actions/setting": [[0], [100], [50]]})
    solo.train(toys.Tools, demos="shown.npz", out="a", **SHORT)
    from learner.storage import checkpoints

    rows = checkpoints.read_rows(run_files.checkpoint("a").folder / "demos.msgpack")
    assert rows["action"].tolist() == [[-1, 0], [1, 1], [0, 2]]
