"""Any two features work together, or are refused at the start and stand in the manual's table."""

import itertools
import random
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import pytest

import paramserver

import plant_forms
from helpers.commands import ROOT
from helpers.plans import planned
from helpers.policies import leaf, onnx_outputs, samples
from helpers.short_runs import TINY


class Feature(NamedTuple):
    """`words` find it in a cell of the table. `form` has arguments of the env."""

    words: str
    settings: dict = {}  # noqa: RUF012
    form: dict = {}  # noqa: RUF012


_TABLE = {"demos": "logs.csv", "demo_updates": 4}
_AGENTS = {"kind": "agents"}
NEW = {
    "effort": Feature("`effort`", {"effort": "high"}),
    "controller": Feature("`controller`", {"controller": True}),
    "table": Feature("`demos`|[Tt]able", _TABLE),
    "offline": Feature("`demos`|[Tt]able|`steps=0`", _TABLE | {"steps": 0}),
    "limits": Feature("`limits`", {"limits": {"heat": 4}}),
    "program": Feature("`ProgramEnv`", form={"kind": "program"}),
    "callback": Feature("`CallbackEnv`", form={"kind": "callback"}),
}
FEATURES = NEW | {
    **{
        algo: Feature(f"`{algo}`" + "|but `ppo`" * (algo != "ppo"), {"algo": algo})
        for algo in ("sac", "tqc", "td3", "ddpg", "ppo")
    },
    "dqn": Feature("`dqn`|but `ppo`", {"algo": "dqn"}, {"actions": "discrete"}),
    "discrete": Feature("[Dd]iscrete", form={"actions": "discrete"}),
    "mixed": Feature("[Dd]iscrete", form={"actions": "mixed"}),
    "masks": Feature("[Dd]iscrete|[Mm]asks", form={"actions": "discrete", "masks": True}),
    "images": Feature("`image_size`", {"image_size": 8}, {"seen": "image"}),
    "hindsight": Feature("`her`", {"her": True}, {"seen": "goals"}),
    "vector": Feature("[Vv]ector env", form={"kind": "vector"}),
    "agents": Feature("[Ss]everal agents", form=_AGENTS),
    "separate": Feature("[Ss]everal agents|`policies`", {"policies": "separate"}, _AGENTS),
    "central": Feature("[Ss]everal agents|`central_critic`", {"central_critic": True}, _AGENTS),
    "self_play": Feature("[Ss]everal agents|`self_play`", {"self_play": True}, _AGENTS),
    **{
        name: Feature(f"`{name}`", {name: value})
        for name, value in {
            "recurrent": "gru",
            "frame_stack": 2,
            "network": "plant_forms:Encoder",
            "prioritized": True,
            "overlap_rounds": True,
            "share_network": True,
            "deterministic": True,
            "isolate_envs": True,
            "max_episode_steps": 5,
            "max_seconds": 600,
        }.items()
    },
}


def is_pair(first, second):
    """Two algorithms are none. A bridge has no goals, and a program gives only numbers."""
    values = [FEATURES[name].settings | FEATURES[name].form for name in (first, second)]
    agree = all(values[1].get(key, value) == value for key, value in values[0].items())
    impossible = {"program", "hindsight"}, {"callback", "hindsight"}, {"program", "masks"}
    return agree and {first, second} not in impossible


PAIRS = [pair for pair in itertools.combinations(FEATURES, 2) if is_pair(*pair)]
_CHANCE = random.Random(0)
DRAWN = [_CHANCE.choice([pair for pair in PAIRS if name in pair]) for name in [*NEW] * 2]
DRAWN += _CHANCE.sample(PAIRS, 10)


def given(pair):
    first, second = (FEATURES[name] for name in pair)
    form, settings = first.form | second.form, first.settings | second.settings
    if "controller" in settings:
        settings["controller"] = f"plant_forms:{form.get('actions', 'box')}_rule"
    if "demos" in settings:
        settings["demo_columns"] = plant_forms.write_table(settings["demos"], **form)
    return {**TINY, "env": "plant_forms:make", "env_kwargs": form, "steps": 96, **settings}


def is_in_the_table(pair):
    text = (ROOT / "docs/settings.md").read_text().split("## What does not combine")[1]
    text = text.partition("\n## ")[0]
    rows = [line.split("|")[1:3] for line in text.splitlines() if line.startswith("|")]
    return any(
        all(re.search(FEATURES[name].words, cell) for name, cell in zip(order, row, strict=True))
        for order in (pair, pair[::-1])
        for row in rows
    )


def test_every_pair_that_a_plan_refuses_is_in_the_table():
    missing = []
    for pair in PAIRS:
        try:
            planned(**given(pair))
        except paramserver.InputError as error:
            missing += [] if is_in_the_table(pair) else [(pair, str(error))]
    assert missing == []


def assert_the_export_acts_alike(policy, settings):
    agent = {"agent": "left"} if settings.get("policies") == "separate" else {}
    paramserver.export("run", "policy.onnx", **agent)
    session = onnxruntime.InferenceSession("policy.onnx")
    seen = samples(plant_forms.OBSERVATIONS[settings["env_kwargs"].get("seen", "vector")], 5)
    masks = {"action_masks": np.array([[1, 1, 0]] * 5, bool)}
    masks = masks if settings["env_kwargs"].get("masks") else {}
    ports = (port for port in session.get_inputs() if port.name == "state")
    state = {port.name: np.zeros((5, port.shape[1]), np.float32) for port in ports}
    outputs = onnx_outputs(session, [seen] * settings.get("frame_stack", 1), **masks, **state)
    action, _ = policy.predict(seen, **masks, **agent)
    for name in outputs.keys() - {"next_state"}:
        np.testing.assert_allclose(outputs[name], leaf(action, name), atol=1e-4)


@pytest.mark.parametrize("pair", sorted(set(DRAWN)), ids="-".join)
def test_a_pair_trains_resumes_evaluates_and_exports(solo, pair):
    settings = given(pair)
    try:
        if planned(**settings).on_policy:
            settings |= {"rollout_steps": 16, "n_epochs": 1}
        first = solo.train(out="run", **settings).summary
    except paramserver.InputError as error:
        assert is_in_the_table(pair) and not Path("run").exists(), error
        return
    assert first["status"] == "finished" and first["updates"] > 0
    more = {"steps": first["env_steps"] + 64} if settings["steps"] else {"demo_updates": 100}
    resumed = solo.train(out="run", resume=True, **more)
    assert resumed.summary["updates"] > first["updates"]
    assert resumed.summary["env_steps"] >= more.get("steps", 0)
    score = solo.evaluate("run", episodes=2)
    assert score.lengths == [settings.get("max_episode_steps", plant_forms.LENGTH)] * 2
    assert_the_export_acts_alike(resumed.policy, settings)
