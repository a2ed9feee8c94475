"""`paramserver check` plays a few steps, and says what it found."""

from pathlib import Path

import numpy as np
import pytest

import paramserver
from paramserver.client import requests

import agent_toys
import plant_forms
import toys


def check(cluster, env, **given):
    return cluster._run(lambda: requests.checking_env({"env": env, **given}, None)).report


def test_a_sound_env_is_described_and_timed(solo):
    said = check(solo, "Pendulum-v1")
    assert "3 number(s), normalised" in said and "after 200 steps on average" in said
    assert said.endswith("Nothing is wrong.") and "\n  Step  " in said


def test_flags_override_a_config_as_they_do_for_a_training(solo):
    Path("run.toml").write_text('env = "Pendulum-v1"\nenv_kwargs = {g = 3.0}\nlimits = {hot = 1}')
    given = {"env": "CartPole-v1", "env_kwargs": {"sutton_barto_reward": True}, "unset": "limits"}
    assert "Discrete(2)" in solo._run(lambda: requests.checking_env(given, "run.toml")).report


def test_the_logs_are_read_and_a_cost_may_have_any_column(solo):
    columns = plant_forms.write_table("logs.csv")
    Path("logs.csv").write_text(Path("logs.csv").read_text().replace("heat", "Über (K·h)"))
    given = {"demos": "logs.csv", "limits": {"heat": 4}, "effort": "low"}
    with pytest.raises(paramserver.InputError, match=r"no costs .* as info\.heat=COLUMN"):
        check(solo, plant_forms.make, demo_columns=columns | {"info": "Über (K·h)"}, **given)
    columns["info"] = {"heat": "Über (K·h)"}
    assert "Demos        28 steps" in check(solo, plant_forms.make, demo_columns=columns, **given)
    with pytest.raises(paramserver.InputError, match=r"missing\.csv"):
        check(solo, plant_forms.make, demos="missing.csv")


def test_a_slow_env_plays_only_a_few_steps(solo):
    said = check(solo, toys.Walk, env_kwargs={"sleep": 0.8})
    assert "Played 4 steps" in said or "Played 3 steps" in said
    assert "Effort       high" in said and "never changed" not in said


class Careless(toys.Walk):
    def step(self, action):
        return np.array([np.random.default_rng().random(), 0, 0]), 0.0, False, False, {}


def test_what_would_spoil_a_training_is_named(solo):
    said = check(solo, Careless)
    for text in ("the same seed", "every reward was 0", "[2] never changed", "no episode ended"):
        assert text in said


@pytest.mark.parametrize(
    ("env", "text"),
    [
        (toys.Tools, "masked by"),
        (toys.Blink, "an image of 12 x 12"),
        (toys.Reach, "Info         is_success"),
        (lambda: toys.gymnasium.make_vec("CartPole-v1", 3), "Vector env   3 envs"),
        (agent_toys.Shifts, "Agents"),
    ],
)
def test_any_kind_of_env_can_be_checked(solo, env, text):
    assert text in check(solo, env)


class Broken(toys.Walk):
    def step(self, action):
        return [0, np.nan, 0], 0.0, False, False, {}


def test_a_fault_ends_the_check_whatever_restarts_a_training_would_have(solo):
    with pytest.raises(paramserver.RunError, match="returned bad data from step"):
        check(solo, Broken, max_env_restarts=5, effort="low")
