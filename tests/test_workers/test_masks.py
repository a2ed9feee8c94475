"""Each kind of env obeys each form of mask or refuses it, and so do its policy and its export."""

import itertools

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import paramserver
from paramserver.core.policy.distributions import Categorical
from paramserver.core.spaces.actions import ActionLayout
from workers.envs.describe import describe

import toys
from helpers.run_files import replay
from helpers.short_runs import COLLECT, SHORT, SHORT_PPO
from quizzes import MASK_FORMS, Gates, GatesForTwo, gates

KINDS = ("single", "NextStep", "SameStep", "Disabled", "parallel", "turns")


@pytest.mark.parametrize("kind", KINDS)
def test_every_form_of_mask_is_obeyed_and_stored(solo, kind):
    for form in MASK_FORMS:
        env = {"env": gates, "env_kwargs": {"kind": kind, "form": form}}
        assert solo.evaluate("random", **env, episodes=9).returns == [6] * 9, form
    for form in ("late", "attribute"):
        env = {"env": gates, "env_kwargs": {"kind": kind, "form": form}}
        solo.train(**env, algo="dqn", out=form, **COLLECT)
        rows = replay(form)
        assert rows["mask"][np.arange(len(rows["mask"])), rows["action"][:, 0]].all()
        assert set(rows["mask"].sum(axis=1)) == ({1, 3} if form == "late" else {1})


@pytest.mark.parametrize(
    "run",
    [
        {**SHORT, "algo": "dqn", "env_kwargs": {"kind": "single", "form": "late"}},
        {**SHORT_PPO, "env_kwargs": {"kind": "single", "form": "step"}, "isolate_envs": True},
        {**SHORT_PPO, "env_kwargs": {"kind": "parallel", "form": "late"}, "policies": "separate"},
    ],
    ids=["replay", "isolated", "separate"],
)
def test_a_policy_that_was_trained_with_masks_needs_them(solo, run):
    solo.train(gates, out="run", envs_per_explorer=2, **run)
    policy = solo.train(out="run", resume=True, steps=400).policy
    with pytest.raises(paramserver.InputError, match="trained with action masks"):
        policy.act([0], agent="a")
    masks = np.eye(3, dtype=bool)
    assert policy.act(np.zeros((3, 1)), action_masks=masks, agent="a").tolist() == [0, 1, 2]
    paramserver.export("run", "p.onnx", agent="a")
    feed = {"observation": np.zeros((3, 1), np.float32), "action_masks": masks}
    assert onnxruntime.InferenceSession("p.onnx").run(None, feed)[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("keys", [None, ["x"]])
def test_a_policy_finds_a_mask_in_parts_in_its_observation(solo, keys):
    policy = solo.train(lambda: Gates("parts"), observation_keys=keys, **COLLECT).policy
    x, masks = np.zeros((3, 1), np.float32), np.eye(3, dtype=np.int64)
    assert policy.act({"x": x, "action_mask": {"gate": masks}})["gate"].tolist() == [0, 1, 2]
    paramserver.export(policy, "p.onnx")
    feed = {"observation/x": x, "observation/action_mask/gate": masks}
    assert onnxruntime.InferenceSession("p.onnx").run(None, feed)[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("kind", KINDS)
def test_a_rule_that_takes_masks_gets_them(solo, kind):
    def rule(observation, action_masks):
        return int(action_masks.argmax())

    for form in ("step", "method"):
        score = solo.evaluate(rule, gates, env_kwargs={"kind": kind, "form": form}, episodes=3)
        assert score.returns == [6] * 3


class Unfit(toys.Spaced):
    def __init__(self, place, action_space, is_mask=True):
        seen = {"action_mask" if place == "observation" else "x": spaces.MultiBinary(5)}
        super().__init__(spaces.Dict(seen), action_space)
        self.info = {"action_mask": np.ones(5)} if place == "info" else {}
        self.metadata = {} if is_mask else {"action_masks": False}
        if place == "attribute":
            self.action_masks = np.ones(5)

    def step(self, action):
        return *super().step(action)[:4], self.info


@pytest.mark.parametrize("place", ["info", "observation", "attribute"])
@pytest.mark.parametrize("actions", [spaces.Discrete(3), toys.box(1, 0, 4, np.int64)], ids=str)
def test_a_mask_that_cannot_be_obeyed_is_refused_unless_it_is_none(solo, place, actions):
    with pytest.raises(
        paramserver.Error, match=r'action_mask.*metadata\["action_masks"\] to False'
    ):
        solo.evaluate("random", lambda: Unfit(place, actions), episodes=1)
    assert solo.evaluate("random", lambda: Unfit(place, actions, False), episodes=1).lengths == [5]


class Additive(Gates):
    def show(self):
        return super().show()[0], {"action_mask": np.where(self.open, 0, -1e9)}


def nested():
    env = Gates("observation")
    space = spaces.Dict(inner=env.observation_space)
    return gymnasium.wrappers.TransformObservation(env, lambda seen: {"inner": seen}, space)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Additive("info"), "must be 1 where allowed"),
        (nested, r"a mask in observation\['inner'\]\['action_mask'\]"),
        (lambda: gymnasium.wrappers.FlattenObservation(Gates("observation")), "a wrapper hides it"),
    ],
)
def test_a_mask_that_would_be_misread_or_missed_is_refused(solo, make, message):
    with pytest.raises(paramserver.RunError, match=message):
        solo.evaluate("random", make, episodes=1)


def test_one_entry_of_the_info_may_hold_the_masks_of_all_agents(solo):
    class Together(GatesForTwo):
        def by_agent(self, results):
            *rest, infos = super().by_agent(results)
            return *rest, {"action_mask": {k: info["action_mask"] for k, info in infos.items()}}

    assert solo.evaluate("random", lambda: Together("info"), episodes=3).returns == [6] * 3


def layout_of(action_space):
    return ActionLayout(describe(toys.Spaced(toys.box(1), action_space), None).action_space)


@settings(max_examples=40)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=8), st.integers(0, 99))
def test_each_entry_of_an_action_has_its_own_softmax_and_its_own_best(counts, seed):
    actions, rng = layout_of(spaces.MultiDiscrete(counts)), np.random.default_rng(seed)
    ends = list(itertools.accumulate(counts))
    logits, mask = rng.normal(0, 5, (4, ends[-1])), rng.random((4, ends[-1])) < 0.6
    mask[:, np.array(ends) - 1] = True
    policy = Categorical(actions, logits, mask=mask)
    parts = np.split(np.where(mask, logits, -np.inf), ends[:-1], axis=1)
    expected = np.hstack([np.exp(x) / np.exp(x).sum(axis=1, keepdims=True) for x in parts])
    np.testing.assert_allclose(np.exp(policy.log_probs()), expected, atol=1e-9)
    assert policy.mode().tolist() == np.column_stack([x.argmax(axis=1) for x in parts]).tolist()
    by_entry = tuple(np.split(mask, ends[:-1], axis=1))
    assert (actions.mask(by_entry, (4,)) == mask).all()


def test_the_work_of_compiling_does_not_grow_with_the_entries_of_an_action():
    import jax

    from learner.kernels.xla_forms import Namespace

    def operations(counts):
        actions = layout_of(gymnasium.spaces.MultiDiscrete(counts))

        def entropy(logits):
            return Categorical(actions, logits, xp=Namespace()).log_probs().sum()

        return len(jax.make_jaxpr(jax.grad(entropy))(np.zeros((2, sum(counts)), np.float32)).eqns)

    assert operations([3] * 300) == operations([3] * 10)
    assert operations([2, 3, 9] * 100) == operations([2, 3, 9] * 3)
