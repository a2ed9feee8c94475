"""A training starts at the level of the user's controller, and then leaves it behind."""

import math
from dataclasses import replace
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramserver
from learner.algorithms.cloning import pull, pull_loss
from learner.replay.controller_record import ControllerRecord
from learner.replay.handover import Handover
from paramserver.core.comm.messages import ControllerLevel
from paramserver.core.spaces.actions import ActionLayout
from workers.envs.batch import Episode
from workers.fallback import Fallback, led_steps, shortfall
from workers.leash import held_near

import agent_toys
import toys
from helpers.plans import planned, set_up
from helpers.run_files import replay
from helpers.short_runs import COLLECT, SHORT, SHORT_PPO


def timid(observation):
    """On toys.Walk it earns about -2.6. Random actions get -5.5, and the best policy -0.9."""
    return -0.8 * observation[:1]


def wrong_way(observation):
    return np.sign(observation[:1])


class Tightrope(toys.Walk):
    """A step earns 1. It falls at once unless the action is very near `steady`'s."""

    def step(self, action):
        seen, _, _, is_over, info = super().step(action)
        return seen, 1.0, bool(abs(action[0] - 0.5) > 0.09), is_over, info


def steady(observation):
    return np.array([0.5])


class Counting:
    """Its action tells how often it has been asked."""

    asked = -1

    def __call__(self, observation):
        self.asked += 1
        return np.array([self.asked / 10])


def test_the_leash_bounds_numbers_and_sometimes_lets_a_choice_through():
    actions, rng = ActionLayout(planned(toys.Tools).env.action_space), np.random.default_rng(0)
    drawn, shown = np.tile([0.9, 2.0], (4000, 1)), np.tile([0.1, 0.0], (4000, 1))
    shown[0] = np.nan
    held = held_near(actions, drawn, shown, np.full((4000, 1), 0.25), rng)
    assert held[0] == pytest.approx([0.9, 2]) and held[1:, 0] == pytest.approx(0.35)
    assert set(held[:, 1]) == {0, 2} and (held[:, 1] == 2).mean() == pytest.approx(0.25, abs=0.03)


def test_the_handover_never_goes_back():
    handover, leashes = Handover(), []
    for progress in (0, 0.1, 0.02, 0.2, 0.5, 0):
        handover.follow(progress)
        leashes.append(handover.leash)
    assert leashes[0] < leashes[1] == leashes[2] < leashes[3] < leashes[4] == leashes[5] == math.inf


def test_a_run_that_holds_actions_takes_over_sooner():
    sooner, later = Handover(), Handover()
    sooner.follow(0.15, holds_actions=True)
    later.follow(0.25)
    assert sooner.done == later.done == 0.5


def test_the_first_steps_are_the_controllers_own():
    assert Handover().leash == 0 and Handover(0.1).leash == pytest.approx(0.072, abs=1e-3)


def test_the_horizon_is_long_from_the_start_once_an_episode_has_terminated():
    for given, expected in [({"controller": timid}, 0.995), ({}, 0.98)]:
        sampler = set_up(toys.Walk, algo="sac", **given).policies[0].sampler(False, None)
        assert sampler.gamma(0) == pytest.approx(0.98)
        sampler.rewards.terminated = True
        assert sampler.gamma(0) == pytest.approx(expected)


def test_only_a_controller_of_several_actions_is_explored_around_narrowly():
    one, three = (planned(env, controller=timid).settings for env in (toys.Walk, "Hopper-v5"))
    assert (one.held_actions, one.n_critics, one.recency) == (0.5, 1, 0)
    assert (three.held_actions, three.n_critics, three.recency) == (0, 2, 1)


@pytest.mark.parametrize("slope", [1e-3, 1e4])
def test_the_pull_balances_any_slope_at_the_same_distance(slope):
    """With a leeway of 0.03, the distance d = 0.03 + 0.7 d is 0.1. Row 2 has nothing shown."""
    shown, leeway = jnp.zeros((3, 1)), jnp.array([0.03, 0.03, jnp.inf])

    def loss(action):
        return pull_loss(action, shown, pull(action, shown, leeway), slope) - slope * action.mean()

    gradient = jax.grad(loss)(jnp.array([[0.1], [0.1], [0.9]])) / slope
    assert gradient.ravel().tolist() == pytest.approx([0, 0, -1 / 3], abs=1e-5)


@pytest.mark.parametrize(
    ("algo", "steps"), [("sac", 6000), ("td3", 6000), ("ppo", 16_000)], ids=lambda x: str(x)
)
def test_training_starts_at_the_controllers_level_and_ends_above_it(trainer, algo, steps, capsys):
    events, given = [], {"algo": algo, "steps": steps, "net_arch": [32, 32], "eval_episodes": 30}
    given |= {"deterministic": True, "eval_every": 10**6, "callback": events.append}
    summary = trainer.train(toys.Walk, controller=timid, **given).summary
    returns = [event.episode_return for event in events if event.kind == "episode"]
    assert np.convolve(returns, np.ones(40) / 40, "valid").min() > -3.5
    versus, ours = summary["controller"], summary["eval"]["mean_return"]
    assert versus["lead_interval"][0] > 0.5 and versus["episodes"] == 30
    assert versus["lead"] == pytest.approx(ours - versus["mean_return"])
    assert summary["learning"]["random_return"] is None
    assert "on the same episodes, so the policy is" in capsys.readouterr().out


def test_a_controller_that_is_worse_than_random_does_no_lasting_harm(trainer):
    given = {"algo": "sac", "steps": 6000, "net_arch": [32, 32], "eval_episodes": 30}
    result = trainer.train(toys.Walk, controller=wrong_way, deterministic=True, **given).summary
    assert result["controller"]["mean_return"] < -10 and result["eval"]["mean_return"] > -1.5


def vector():
    return gymnasium.vector.SyncVectorEnv([toys.Walk] * 3)


@pytest.mark.parametrize(
    ("env", "given"), [(toys.Walk, {}), (toys.Walk, {"isolate_envs": True}), (vector, {})]
)
def test_each_episode_has_its_own_copy_of_a_controller_with_a_state(solo, env, given):
    given = {**COLLECT, **given} | ({} if env is vector else {"envs_per_explorer": 2})
    rows = replay(solo.train(env, controller=Counting(), **given).out)
    asked = ~np.isnan(rows["shown"][:, 0])
    assert asked[:60].all() and not asked[-60:].any()
    assert rows["shown"][asked, 0] == pytest.approx(rows["step"][asked] / 10)
    assert abs(rows["action"] - rows["shown"])[:12].max() < 0.2


def lowest_allowed(observation, action_masks):
    return int(action_masks.argmax())


def first_tool(observation):
    """The mask forbids it at a third of the steps."""
    return {"tool": 1, "setting": [15.0]}


@pytest.mark.parametrize(
    ("env", "controller", "given"),
    [
        (toys.Walk, Counting(), {**SHORT, "algo": "sac", "recurrent": "gru", "recurrent_size": 4}),
        (toys.Walk, Counting(), {**SHORT_PPO, "steps": 400, "overlap_rounds": True}),
        (toys.Tools, first_tool, {**SHORT_PPO, "steps": 400}),
        (toys.Tools, first_tool, SHORT),
        (Tightrope, steady, {**SHORT, "steps": 200}),
        (Tightrope, steady, {**SHORT_PPO, "rollout_steps": 8, "overlap_rounds": True}),
        (toys.Masked, lowest_allowed, {**SHORT, "algo": "dqn", "prioritized": True}),
        (toys.Reach, toys.reach_expert, {**SHORT, "algo": "tqc"}),
    ],
)
def test_a_run_resumes_exactly_in_the_middle_of_its_handover(solo, env, controller, given):
    given = {**given, "controller": controller, "deterministic": True, "eval_every": 0}
    given |= {"envs_per_explorer": 2} | (
        {"learning_starts": 10, "updates_per_step": 1} if "n_epochs" not in given else {}
    )
    solo.train(env, out="whole", **given)

    def stop(event):
        if event.kind == "episode" and event.env_steps > 30:
            event.run.stop()

    assert solo.train(env, out="parts", callback=stop, **given).summary["env_steps"] < 130
    solo.train(env, out="parts", resume=True, unset=["callback"], **given)
    assert Path("parts/policy.msgpack").read_bytes() == Path("whole/policy.msgpack").read_bytes()


def test_a_run_is_a_controller_and_shares_the_budget_for_evaluation(solo):
    earlier = solo.train(toys.Walk, frame_stack=2, **COLLECT).out
    given = {**SHORT, "steps": 400, "eval_episodes": None}
    result = solo.train(toys.Walk, controller=earlier, **given).summary
    assert result["eval"]["episodes"] == result["controller"]["episodes"] >= 4
    assert result["eval_steps"] <= 100
    with pytest.raises(paramserver.InputError, match="the controller does not fit"):
        solo.train(toys.Masked, controller=earlier, **COLLECT)


def breaks(observation):
    return np.array([1 / int(observation[1] - 5)])


def test_a_controller_that_raises_is_named_and_the_run_goes_on_once_it_is_mended(solo):
    given = {**COLLECT, "out": "run", "max_env_restarts": 3}
    with pytest.raises(paramserver.InputError, match=r"(?s)controller raised.*ZeroDivisionError"):
        solo.train(toys.Walk, controller=breaks, **given)
    summary = solo.train(resume=True, controller=timid, **given).summary
    assert (summary["status"], summary["env_restarts"]) == ("finished", 0)


@pytest.mark.parametrize(
    ("controller", "message"),
    [
        (lambda seen: None, "the controller returned None"),
        (lambda seen: [0, 1], r"the controller returned \[0, 1\].*Let it fit Box"),
        (lambda seen: [math.nan], "the controller's action holds nan"),
        ("random", "Leave controller out"),
        ("toys:missing", "missing"),
    ],
)
def test_a_bad_controller_gets_its_cause(solo, controller, message):
    with pytest.raises(paramserver.InputError, match=message):
        solo.train(toys.Walk, controller=controller, **COLLECT)


def test_several_agents_take_no_controller():
    with pytest.raises(paramserver.InputError, match="controller needs one agent"):
        planned(agent_toys.Shifts, controller=timid)


LEVEL = ControllerLevel(total=100.0, length=100.0, deviation=0.0)


@pytest.mark.parametrize(
    ("total", "length", "expected"),
    [(20, 25, 0.75), (300, 250, -1.5), (120, 25, 0), (20, 250, 0), (-50, 100, 0)],
)
def test_an_episode_falls_short_only_if_it_is_both_shorter_and_poorer(total, length, expected):
    assert shortfall(Episode([total], [None], length), LEVEL) == expected


def test_shortfalls_add_up_and_only_later_episodes_offset_them():
    histories = [0.4], [0.4, 0.2], [-2, 0.6], [0.6, -0.2]
    assert [led_steps(history, LEVEL) for history in histories] == [0, 100, 100, 0]
    assert led_steps([0.9], replace(LEVEL, deviation=40.0)) == led_steps([0.9], None) == 0


def test_the_controller_leads_nine_episodes_at_most_and_only_in_the_env_that_failed():
    fallback, led = Fallback([[], []]), []
    fallback.set_level(LEVEL)
    for _ in range(12):
        fallback.end_episode(1, Episode([5.0], [None], 5))
        led.append(list(fallback.led_steps))
    assert led == [[0, 100]] * 9 + [[0, 0]] + [[0, 100]] * 2


def test_the_controllers_level_is_that_of_the_first_episodes():
    def ended(*lengths):
        zeros, lengths = np.zeros(len(lengths), int), np.array(lengths)
        return {"env": zeros, "total": 2.0 * lengths, "length": lengths, "shortfall": zeros}

    record, late, too_late = ControllerRecord(), ControllerRecord(), ControllerRecord()
    for done, lengths in [(0.0, (8, 12)), (0.1, (10,)), (0.2, (99,))]:
        record.add(ended(*lengths), Handover(done))
    late.add(ended(7), Handover(0.9))
    too_late.add(ended(7), Handover(1.0))
    assert record.level == ControllerLevel(total=20, length=10, deviation=2)
    assert (late.level, too_late.level) == (ControllerLevel(14, 7, 0), None)


def vector_of_tightropes():
    return gymnasium.vector.SyncVectorEnv([Tightrope] * 2)


@pytest.mark.parametrize("env", [Tightrope, vector_of_tightropes])
def test_a_policy_that_keeps_falling_is_relieved_by_the_controller(solo, env):
    """It learns far too slowly to stay on the rope."""
    events, given = [], {**SHORT_PPO, "steps": 3000, "learning_rate": 1e-9, "eval_every": 0}
    del given["eval_episodes"]
    solo.train(env, controller=steady, callback=events.append, **given)
    returns = [e.episode_return for e in events if e.kind == "episode" and e.env == 0]
    assert min(returns[-10:]) < 5 and np.convolve(returns, np.ones(10) / 10, "valid").min() >= 8


def test_the_controllers_level_is_not_held_against_another_env(solo):
    given = {**COLLECT, "controller": steady, "deterministic": True, "out": "run"}
    given |= {"updates_per_step": 0.1, "learning_rate": 1e-9}
    solo.train(Tightrope, **given)
    assert not np.isnan(replay("run")["shown"][-50:]).all()
    solo.train(Tightrope, env_kwargs={"length": 3}, resume=True, **{**given, "steps": 500})
    assert np.isnan(replay("run")["shown"][-50:]).all()
