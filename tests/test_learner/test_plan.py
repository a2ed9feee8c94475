"""A run is decided once, by a pure function of the request, the env and the machine."""

import dataclasses
import functools
import tomllib
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import paramserver
from learner.algorithms.sac import SAC
from learner.setup import effort, planner
from learner.storage.sources import Sources
from paramserver.client import requests
from paramserver.core.config import toml_file
from paramserver.core.config.declarations import FIELDS
from paramserver.core.config.run_plan import NetworkSpec
from paramserver.core.formats import codec

import toys
from helpers.plans import MACHINE, described, planned
from helpers.run_files import checkpoint
from helpers.short_runs import COLLECT

ENVS = ["toys:Walk", "toys:Reach", "toys:Blink", "toys:Masked", "toys:Tools", "toys:Picture"]
ENVS += ["agent_toys:Nim", "agent_toys:Shifts", "HalfCheetah-v5", "FetchPush-v4", "CartPole-v1"]
CHOICES = {
    "algo": ["sac", "td3", "ddpg", "tqc", "ppo", "dqn"],
    "recurrent": ["gru"],
    "steps": [2000, 10**6],
    "max_seconds": [60],
    "her": [False],
    "self_play": [True],
    "policies": ["separate"],
    "n_critics": [1, 3],
    "critic_net_arch": [[8]],
    "layer_norm": [True, False],
    "action_noise": ["parameter", "none"],
    "ent_coef": [0.1],
    "eval_every": [0],
    "envs_per_explorer": [3],
    "presets": [False],
    "init_from": ["old"],
    "replay_from": ["old"],
}
PAIRS = [(name, value) for name, values in CHOICES.items() for value in values]


@functools.cache
def description(env):
    return described(requests.training({"env": env}).request)


def plan_of(env, given):
    request = requests.training({**given, "env": env}).request
    return effort.plan(request, description(env), MACHINE._replace(spare=1))


def content(plan):
    """All but who chose each value."""
    return codec.encode(dataclasses.replace(plan, stated=[], reasons={}))


@settings(max_examples=50)
@given(st.sampled_from(ENVS), st.lists(st.sampled_from(PAIRS), max_size=3).map(dict))
def test_stating_any_setting_at_its_resolved_value_gives_the_same_plan(env, given):
    try:
        plan = plan_of(env, given)
    except paramserver.InputError:
        assume(False)
    expected = content(plan)
    for name, value in plan.values.items():
        assert content(plan_of(env, given | {name: value})) == expected, name
    Path("config.toml").write_text(toml_file.dumps(plan.values, plan.reasons))
    assert content(plan_of(env, toml_file.read(Path("config.toml")))) == expected

    # Whatever is not the user's, the machine's or the declared default has its reason.
    others = plan.values.keys() - given.keys() - {"env", "algo", "explorers", "policies"}
    chosen = {name for name in others if getattr(plan.settings, name) != FIELDS[name].default}
    assert chosen <= plan.reasons.keys() <= plan.values.keys() - given.keys()


@pytest.mark.parametrize(
    ("env", "given", "hidden", "norms"),
    [
        ("HalfCheetah-v5", {}, (128, 128), 0),
        ("HalfCheetah-v5", {"recurrent": "gru"}, (128, 128), 1),
        ("Ant-v5", {}, (128, 128), 1),
        ("HalfCheetah-v5", {"layer_norm": True}, (128, 128), 1),
        ("HalfCheetah-v5", {"algo": "ddpg"}, (128, 128), 2),
        ("HalfCheetah-v5", {"algo": "tqc"}, (128, 128), 0),
        ("HalfCheetah-v5", {"layer_norm_depth": "all", "critic_net_arch": [8] * 3}, (8, 8, 8), 3),
        ("toys:Walk", {}, (128, 128), 2),
        ("toys:Walk", {"n_critics": 2}, (128, 128), 1),
        ("toys:Walk", {"effort": "medium"}, (64, 64), 0),
    ],
)
def test_the_critics_norms_follow_their_number(env, given, hidden, norms):
    critic = plan_of(env, given).critic
    assert (critic.hidden, critic.layer_norm * critic.norm_depth) == (hidden, norms)


@pytest.mark.parametrize(
    ("env", "given", "algo", "explorers"),
    [
        ("toys:Masked", {}, "ppo", 2),
        ("toys:Masked", {"algo": "ppo"}, "ppo", 2),
        ("toys:Masked", {"buffer_size": 9}, "dqn", 1),
        ("toys:Walk", {}, "sac", 1),
        ("toys:Walk", {"n_epochs": 3}, "ppo", 2),
    ],
)
def test_the_algorithm_follows_the_spaces_and_takes_the_spare_cores(env, given, algo, explorers):
    run = plan_of(env, given).settings
    assert (run.algo, run.explorers, run.envs) == (algo, explorers, 8)


def test_the_replay_takes_half_of_the_ram_that_rank_0_has_left():
    # Two masks of 3 bytes, an image of 16 x 16, and 38 bytes of all else, in 421.6 MiB.
    image = toys.box((16, 16), 0, 255, "uint8")
    env = functools.partial(toys.Spaced, image, toys.Masked.action_space)
    small = MACHINE._replace(ram=2**30)
    choices = int(toys.Masked.action_space.n)
    fitting = 421.6 * 2**20 / (2 * choices + 256 + 38) / 2
    assert planned(env, small, algo="dqn").settings.buffer_size == fitting // 10**4 * 10**4
    assert planned(env, algo="dqn").settings.buffer_size == 10**6


def test_no_rule_overrides_a_value_that_an_algorithm_gives():
    class Patient(SAC):
        defaults = SAC.defaults | {"learning_starts": 5000, "layer_norm_depth": 2}
        defaults |= {"critic_net_arch": [8]}

        @classmethod
        def action_defaults(cls, actions):
            return {"critic_net_arch": None}

    run = planned("HalfCheetah-v5", algo=Patient).settings
    assert (run.learning_starts, run.layer_norm_depth, run.critic_net_arch) == (5000, 2, None)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"algo": "sac", "n_epochs": 3}, "sac would ignore n_epochs.*ppo"),
        ({"algo": "ppo", "buffer_size": 9}, "ppo would ignore buffer_size"),
        ({"n_epochs": 3, "prioritized": True}, r"both prioritized \(sac.* and n_epochs \(ppo\)"),
        ({"algo": "a2c"}, "unknown algo a2c. Choose one of: ddpg"),
        ({"noise_scale": 0.1, "algo": "sac"}, "action_noise is none"),
        ({"stop_at_return": 0, "eval_every": 0}, "eval_every is 0"),
        ({"recurrent_size": 64}, "recurrent is off"),
        ({"her": True}, "needs a goal env"),
        ({"image_size": 2}, "from 8 on, or 0 for all"),
        ({"image_size": 20}, "no image is read"),
        ({"algo": "ppo", "share_network": True, "critic_net_arch": [8]}, "needs a separate critic"),
        ({"deterministic": True, "max_seconds": 9}, "cannot stop by the clock"),
        ({"callback": lambda event, run: None}, "one argument"),
        ({"algo_kwargs": {"delta": 2}}, "do not fit sac. Its options .* none"),
        ({"resume": True}, "resume needs out"),
    ],
)
def test_settings_that_cannot_work_are_refused(given, message):
    with pytest.raises(paramserver.InputError, match=message):
        planned(toys.Walk, **given)


def test_the_config_says_why_each_value_was_chosen_also_after_a_resume(solo):
    solo.train(toys.Walk, out="run", **COLLECT)
    solo.train(out="run", resume=True, steps=400, held_actions=0.25)
    text = Path("run/config.toml").read_text()
    assert "# The algorithm's default for these actions:\nn_critics = 1\n" in text
    assert ":\nheld_actions" not in text and tomllib.loads(text)["held_actions"] == 0.25
    assert checkpoint("run").manifest.plan.critic == NetworkSpec((16,), "relu", True, 1)


@pytest.mark.parametrize("explorers", [1, 3, 16])
def test_stating_a_resolved_value_changes_no_resumed_plan_either(solo, explorers):
    solo.train(toys.Masked, out="run", n_epochs=1, steps=1, eval_every=0)
    sources, env = Sources(checkpoint("run")), description("toys:Masked")

    def resumed(**given):
        request = requests.training({"out": "run", "resume": True, "steps": 9999, **given}).request
        return sources.plan(request, env, MACHINE._replace(explorers=explorers))

    plan = resumed()
    for name, value in plan.values.items():
        assert content(resumed(**{name: value})) == content(plan), name


def test_a_resumed_run_has_the_networks_that_it_stored(solo, monkeypatch):
    """A later release may build others from the same settings."""
    solo.train(toys.Walk, out="run", **COLLECT)
    monkeypatch.setattr(planner, "_network", lambda *_, **__: NetworkSpec((9,), "elu", False, 0))
    request, last = requests.training({"out": "run", "resume": True}).request, checkpoint("run")
    resumed = Sources(last).plan(request, described(request), MACHINE)
    assert content(resumed) == content(last.manifest.plan)
