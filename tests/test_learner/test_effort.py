"""How much the learner computes for each step, and how auto chooses that."""

import tomllib
from pathlib import Path

import numpy as np
import pytest

import paramserver
from learner.algorithms.base import Algorithm
from learner.algorithms.dqn import DQN
from learner.algorithms.sac import lower_of_two
from learner.setup import cost
from paramserver.core.config import stored_run
from paramserver.core.config.run_plan import Timing

import toys
from helpers.plans import MACHINE, planned, set_up
from helpers.run_files import checkpoint

# About that of one core with AVX2.
SPEED = 45e9
SMALL = {"net_arch": [8], "batch_size": 8}


def machine(step_seconds, explorers=1, speed=SPEED):
    return MACHINE._replace(explorers=explorers, timing=Timing(step_seconds, speed))


@pytest.mark.parametrize(
    ("step_seconds", "explorers", "speed", "effort"),
    [
        (0.0001, 1, SPEED, "low"),
        (0.002, 1, 100 * SPEED, "low"),
        (0.1, 1, SPEED, "high"),
        (0.1, 32, SPEED, "medium"),
        (0.1, 32, 4 * SPEED, "high"),
        (0.1, 128, SPEED, "low"),
        (10, 128, SPEED, "high"),
    ],
)
def test_auto_takes_the_most_that_the_simulator_leaves_time_for(
    step_seconds, explorers, speed, effort
):
    plan = planned("Walker2d-v5", machine(step_seconds, explorers, speed))
    assert plan.settings.effort == effort and plan.reasons["effort"]
    if effort != "low":
        assert cost.learner_seconds(plan, speed) < step_seconds / explorers


def test_a_quick_simulator_gets_the_plan_of_low():
    for env in ("HalfCheetah-v5", "CartPole-v1"):
        assert planned(env, machine(1e-4)).values == planned(env, effort="low").values


def test_auto_fills_the_time_and_a_stated_effort_keeps_its_cost():
    def updates(step_seconds, **given):
        return planned("Walker2d-v5", machine(step_seconds), **given).settings.updates_per_step

    assert (updates(0.004, effort="medium"), updates(0.004)) == ((3, 3), (0.75, 6))
    assert (updates(1, effort="high"), updates(1)) == ((6, 6), (1.5, 6))


@pytest.mark.parametrize(
    ("effort", "steps", "share"),
    [("medium", 50_000, 0.25), ("medium", 12_500, 0.5), ("medium", 500, 1), ("high", 500, 0.5)],
)
def test_a_short_run_gets_a_quicker_actor_unless_it_has_many_updates(effort, steps, share):
    run = planned("Pendulum-v1", effort=effort, steps=steps).settings
    assert run.actor_learning_share == share


def test_the_discount_of_a_higher_effort_grows_as_soon_in_a_long_run():
    def gamma(effort, steps):
        setup = set_up("Walker2d-v5", effort=effort, steps=steps)
        return setup.policies[0].sampler(False, None).gamma(30_000 / steps)

    assert gamma("high", 50_000) == gamma("high", 500_000) == pytest.approx(0.99)
    assert gamma("low", 500_000) == pytest.approx(1 - 1 / (50 * 2**0.1))


def test_further_critics_leave_the_lower_of_two_as_high_on_average():
    # The six pairs give 1, 1, 1, 2, 2 and 4.
    assert lower_of_two(np.array([[1.0], [2], [4], [8]])) == pytest.approx([11 / 6])
    assert lower_of_two(np.array([[3.0]])) == [3]


def test_auto_counts_what_images_cost():
    assert planned("toys:Walk", machine(0.02)).settings.effort == "high"
    image = toys.box((3, 40, 40), 0, 255, "uint8")
    plan = planned(lambda: toys.Spaced(image, toys.box(1)), machine(0.02))
    assert plan.settings.effort == "low"


@pytest.mark.parametrize(
    ("env", "given", "algo"),
    [
        ("CartPole-v1", {}, "sac"),
        ("CartPole-v1", {"algo": "dqn"}, "dqn"),
        ("CartPole-v1", {"algo": "ppo"}, "ppo"),
        ("CartPole-v1", {"n_epochs": 3}, "ppo"),
        ("CartPole-v1", {"effort": "low"}, "ppo"),
        (lambda: toys.Spaced(toys.box(2), toys.spaces.MultiDiscrete([2, 3])), {}, "sac"),
        ("toys:Tools", {}, "sac"),
        ("agent_toys:Shifts", {}, "ppo"),
    ],
)
def test_slow_steps_are_used_again_where_an_algorithm_can(env, given, algo):
    assert planned(env, machine(1), **given).settings.algo == algo


@pytest.mark.parametrize(
    ("timed", "given", "explorers", "envs"),
    [
        (machine(1e-4), {"steps": 5000}, 1, 2),
        (machine(1e-4), {"steps": 50_000}, 1, 8),
        (machine(1, 4), {"steps": 50_000}, 4, 4),
        (machine(1, 16), {"steps": 5000}, 5, 5),
        (machine(1, 16), {"steps": 5000, "explorers": 16}, 16, 16),
        (machine(1, 16), {"steps": 500}, 1, 1),
    ],
)
def test_there_are_few_enough_envs_that_episodes_end(timed, given, explorers, envs):
    run = planned("HalfCheetah-v5", timed, **given).settings
    assert (run.explorers, run.envs) == (explorers, envs)


def test_a_preset_gives_a_higher_effort_only_its_budget():
    low, medium = (planned("Hopper-v5", algo="ppo", effort=x).settings for x in ("low", "medium"))
    assert (low.gamma, medium.gamma, medium.steps) == (0.995, "auto", 1_200_000)


def test_an_algorithm_with_no_recipe_stays_at_low():
    class Plain(DQN):
        effort_defaults = Algorithm.effort_defaults

    assert planned("CartPole-v1", machine(1), algo=Plain).settings.effort == "low"
    with pytest.raises(paramserver.InputError, match="no settings for the effort high"):
        planned("CartPole-v1", algo=Plain, effort="high")


def test_a_config_of_an_earlier_release_is_low():
    Path("old.toml").write_text('format_version = 2\nenv = "CartPole-v1"\n')
    Path("typed.toml").write_text('env = "CartPole-v1"\n')
    read = paramserver.client.requests.read_config
    assert read("old.toml")["effort"] == "low" and "effort" not in read("typed.toml")


def test_a_slow_run_says_what_it_chose_and_a_resume_keeps_it(cluster, capsys):
    slow = {"env_kwargs": {"sleep": 0.03}, "max_episode_steps": 10, **SMALL}
    summary = cluster.train(toys.Walk, steps=20, out="run", **slow).summary
    said = capsys.readouterr().out
    assert "Effort       high. A step takes" in said and "Time         about" in said
    assert "Explorers    2. With more, no episode would end" in said
    assert (summary["effort"], summary["envs"], len(summary["explorers"])) == ("high", 2, 2)
    config = Path("run/config.toml").read_text()
    assert "# A step takes" in config and tomllib.loads(config)["optimizer"] == "soap"

    before = checkpoint("run").manifest.plan.settings.updates_per_step
    quick = {"env_kwargs": {"sleep": 0}, "effort": "auto"}
    assert cluster.train(out="run", resume=True, steps=60, **quick).summary["effort"] == "high"
    assert checkpoint("run").manifest.plan.settings.updates_per_step[1] == before[1]
    with pytest.raises(paramserver.InputError, match="has effort = high"):
        cluster.train(out="run", resume=True, steps=90, effort="low")


def test_seeds_may_differ_in_what_auto_chose_but_not_in_what_was_stated(solo):
    given = {"env_kwargs": {"sleep": 0.03}, "steps": 4, "eval_every": 0, "updates_per_step": 0}
    solo.train(toys.Walk, out="a", **given)
    solo.train(toys.Walk, out="b", tau=0.5, **given)
    solo.train(toys.Walk, out="quick", effort="low", **given)
    may_differ = stored_run.left_to_the_clock([Path("a"), Path("b")])
    assert {"effort", "net_arch"} <= may_differ and not {"tau", "env_kwargs", "steps"} & may_differ
    assert not stored_run.left_to_the_clock([Path("quick")])


def test_a_deterministic_run_does_not_time_its_env(solo):
    given = {"env_kwargs": {"sleep": 0.03}, "steps": 8, "eval_every": 0, "updates_per_step": 0}
    summary = solo.train(toys.Walk, deterministic=True, envs_per_explorer=1, **given).summary
    assert (summary["effort"], summary["eval_steps"]) == ("low", 0)


@pytest.mark.parametrize(
    ("env", "given"),
    [
        (toys.Tools, {}),
        (toys.Reach, {}),
        (toys.Walk, {"recurrent": "gru", "recurrent_size": 4, "algo": "td3"}),
        (toys.Masked, {"network": "encoders:Dense"}),
    ],
)
def test_a_high_effort_resumes_exactly_with_other_features(solo, env, given):
    given = {"effort": "high", "deterministic": True, "steps": 90, **SMALL, **given}
    whole = solo.train(env, out="whole", eval_every=0, **given)

    def stop(event):
        if event.kind == "episode" and event.env_steps > 30:
            event.run.stop()

    assert solo.train(env, out="parts", eval_every=0, callback=stop, **given).summary["updates"]
    solo.train(env, out="parts", resume=True, unset=["callback"], **given)
    assert whole.summary["updates"] > 128
    assert Path("parts/policy.msgpack").read_bytes() == Path("whole/policy.msgpack").read_bytes()


def test_a_medium_effort_learns_from_a_few_hundred_steps(trainer):
    """The best policy gets about -0.9, and random actions -5.5."""
    given = {"effort": "medium", "deterministic": True, "eval_episodes": 30, "eval_every": 10**6}
    assert trainer.train(toys.Walk, steps=600, **given).summary["eval"]["mean_return"] > -1.6
