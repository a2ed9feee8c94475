"""The one table of rules that choose the settings which the user and the preset leave open.

A later rule overrides an earlier one. Rules look only at values, and never at who chose them, so
stating a setting at the value that it would have had changes nothing.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from learner.algorithms.base import Algorithm
from learner.algorithms.cloning import explores_narrowly
from learner.replay import capacity
from paramserver.core.config.declarations import FEW_STEPS, FIELDS, Settings, Values, having
from paramserver.core.config.run_plan import PolicyPlan, env_by_policy
from paramserver.core.config.traits import Trait
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.env_description import EnvDescription

_ENVS = 8
_ROUND = 2048
# A memory learns discrete actions in half the steps from these. Numbers need the longer rounds.
_SHORT_ROUND = 512
_FEWEST_UPDATES = 5000
_BUFFER_SIZE = 1_000_000
DEMO_UPDATES = 5000
# Numbers gain from more. Choices then drift to ones that the logs never showed.
_OFFLINE_UPDATES, _OFFLINE_UPDATES_OF_CHOICES = 150_000, 50_000
# An actor's share of the learning rate times the updates for each step. A quicker one is unstable.
_QUICKEST_ACTOR = 3
_NOISE_SCALES = {
    "normal": (0.05, 0.4),
    "ornstein-uhlenbeck": (0.05, 0.3),
    "parameter": (0.1, 0.5),
    "epsilon": (0.01, 0.2),
}


class Effort(NamedTuple):
    """How the setting of that name was settled. `fills_time` says that the simulator is slow, and
    that the learner is to use the time which it leaves.
    """

    level: str
    reason: str = ""
    fills_time: bool = False

    @property
    def saves_steps(self) -> bool:
        return self.fills_time or self.level != "low"


@dataclass(frozen=True)
class Draft:
    """A run as the rules so far have left it. `ram` is the bytes that its learner may use.

    `actions` are those with the most numbers, where agents have their own.
    """

    settings: Settings
    env: EnvDescription
    actions: ActionLayout
    algorithm: type[Algorithm]
    ram: int
    effort: Effort

    @property
    def effort_defaults(self) -> Values:
        if self.effort.level == "low":
            return {}
        return self.algorithm.effort_defaults(self.effort.level, self.actions, self.is_plain)

    @property
    def is_plain(self) -> bool:
        settings = self.settings
        return not (settings.her or settings.recurrent or settings.network or self.reads_image)

    @property
    def has_several_critics(self) -> bool:
        return "n_critics" in self.algorithm.defaults and self.settings.n_critics > 1

    @property
    def reads_image(self) -> bool:
        keys = self.settings.observation_keys
        keys = keys and (*keys, *(self.settings.critic_observation_keys or ()))
        views = env_by_policy(self.env, self.settings.policies).values()
        spaces = (view.observation_space for view in views)
        read = (space.only(keys) if space.kind == "Dict" else space for space in spaces)
        return any(leaf.is_image for space in read for _, leaf in space.leaves())

    @property
    def budget(self) -> int:
        return int(self.settings.steps or FIELDS["steps"].default)


class Rule(NamedTuple):
    reason: str
    applies: Callable[[Draft], object]
    values: Callable[[Draft], Values]


def _default(name: str, reason: str, value: Callable[[Draft], object]) -> Rule:
    """For a setting that has no value yet."""
    return Rule(
        reason, lambda run: getattr(run.settings, name) is None, lambda run: {name: value(run)}
    )


def _rollout_steps(run: Draft) -> int:
    settings, rows = run.settings, run.env.transitions_per_step
    has_few_steps = run.effort.level != "low" or settings.controller is not None
    is_short = has_few_steps or (settings.recurrent and run.actions.discrete)
    size = _SHORT_ROUND if is_short else _ROUND
    turns = run.env.streams_per_env // rows
    steps = max(size / (settings.envs * rows), 16 * turns)
    return math.ceil(steps / settings.sequence_length) * settings.sequence_length


def _enough_updates(run: Draft) -> Values:
    low, high = run.settings.updates_per_step
    enough = round(_FEWEST_UPDATES / run.budget, 2)
    return {"updates_per_step": (max(low, min(enough, high / 2)), high)}


def _fill_time(run: Draft) -> Values:
    """A range around the effort's updates. The explorers wait only if the learner is far slower
    than was estimated. More updates than those of `high` overfit the replay.
    """
    _, usual = run.settings.updates_per_step
    most = usual if run.effort.level == "high" else 2 * usual
    return {"updates_per_step": (usual / 4, most)}


def _quicker_actor(run: Draft) -> Values:
    usual, updates = run.settings.actor_learning_share, run.settings.updates_per_step[1]
    wanted = usual * math.sqrt(FEW_STEPS / run.budget)
    stable = _QUICKEST_ACTOR / updates if updates > _QUICKEST_ACTOR else 1.0
    return {"actor_learning_share": round(max(min(wanted, stable), usual), 2)}


def _limit_defaults(run: Draft) -> Values:
    """With a single critic, a higher learning rate makes the policy swing."""
    values = dict(run.algorithm.limit_defaults)
    if run.settings.n_critics == 1:
        values.pop("learning_rate", None)
    return values


def _explores_narrowly(run: Draft) -> bool:
    return run.settings.has_handover and explores_narrowly(run.settings, run.actions)


def _needs_no_norm(run: Draft) -> bool:
    """Without one, many actions find the critics' errors, and few can stick at their bounds.

    A higher effort has a slower actor, and does without one for few actions too.
    """
    is_at_risk = run.actions.many or (run.actions.few and run.effort.level == "low")
    is_at_risk |= run.settings.has_handover and run.effort.level == "low"
    return run.has_several_critics and run.is_plain and not is_at_risk


def _envs_per_explorer(run: Draft) -> int:
    is_expensive = run.effort.saves_steps or run.env.is_bridge or run.settings.controller
    envs = 1 if is_expensive else _ENVS
    if (limit := run.env.time_limit) and not run.algorithm.sampler.on_policy:
        envs = min(envs, run.budget // (2 * limit))
    return max(envs // run.settings.explorers, 1)


def _demo_updates(run: Draft) -> int | None:
    settings = run.settings
    if settings.demos is None or "demo_updates" not in run.algorithm.defaults:
        return None
    if settings.is_offline:
        return _OFFLINE_UPDATES if run.actions.continuous else _OFFLINE_UPDATES_OF_CHOICES
    is_wanted = settings.updates_per_step[1] and not settings.init_from
    return DEMO_UPDATES if is_wanted else 0


def _buffer_size(run: Draft) -> int:
    """An env may give its first mask at any step, so there is room for masks."""
    policy = PolicyPlan(run.settings, run.env.with_readings(run.settings.image_size))
    size = capacity.row_bytes(run.settings, capacity.columns(run.settings, policy, masked=True))
    return min(_BUFFER_SIZE, capacity.rounded_down(capacity.rows_that_fit(size, run.ram) // 2))


RULES = (
    Rule("The algorithm's default", lambda run: True, lambda run: run.algorithm.defaults),
    Rule(
        "The algorithm's default for these actions",
        lambda run: True,
        lambda run: run.algorithm.action_defaults(run.actions),
    ),
    _default(
        "demo_updates",
        "Enough to reach the level of the demos, unless init_from has a level of its own",
        _demo_updates,
    ),
    Rule(
        "There is no env to evaluate in",
        lambda run: run.settings.env is None,
        lambda run: {"eval_every": 0},
    ),
    Rule(
        "The policy starts near a controller or demos, and explores around them",
        lambda run: run.settings.has_handover,
        lambda run: {"log_std_init": -1.5},
    ),
    Rule(
        "Held actions would lose the level of the controller or the demos",
        _explores_narrowly,
        lambda run: {"held_actions": 0},
    ),
    Rule(
        "Critics overrate the actions that a controller or demos have not shown",
        _explores_narrowly,
        lambda run: {"n_critics": run.algorithm.defaults.get("n_critics"), "cap_values": True},
    ),
    Rule(
        "The policy is held near the replay's actions, so those must be recent",
        lambda run: run.settings.controller and _explores_narrowly(run),
        lambda run: {"recency": 1},
    ),
    Rule(
        "No step can correct a critic that overrates an action",
        lambda run: run.settings.is_offline,
        lambda run: {"layer_norm_depth": "all"},
    ),
    Rule(
        "A policy with less noise can go closer to its limits",
        lambda run: run.settings.limits and run.algorithm.defaults.get("entropy_annealing"),
        lambda run: {"entropy_annealing": 4.0},
    ),
    Rule(
        "The algorithm's default under limits",
        lambda run: run.settings.limits and run.is_plain,
        _limit_defaults,
    ),
    Rule(
        "The networks of init_from need no random start",
        lambda run: run.settings.init_from,
        lambda run: {"held_actions": 0},
    ),
    Rule("The env has goals", lambda run: run.env.has_goals, lambda run: {"her": True}),
    Rule(
        "Values run away from the sparse rewards of goals",
        lambda run: run.settings.her,
        lambda run: {"cap_values": True},
    ),
    Rule(
        "The algorithm's default with hindsight",
        lambda run: run.settings.her,
        lambda run: run.algorithm.hindsight_defaults,
    ),
    Rule(
        "The algorithm's default for self-play in turns",
        lambda run: run.settings.self_play and run.env.turn_based and run.actions.discrete,
        lambda run: run.algorithm.turn_based_defaults,
    ),
    Rule(
        "Your network gets images as they are",
        lambda run: run.settings.network,
        lambda run: {"image_size": 0},
    ),
    Rule("No image is read", lambda run: not run.reads_image, lambda run: {"image_size": 0}),
    Rule(
        "The algorithm's default with images",
        lambda run: run.reads_image,
        lambda run: run.algorithm.image_defaults,
    ),
    Rule(
        "The critic has settings of its own",
        lambda run: any(getattr(run.settings, name) for name in having(Trait.CRITIC)),
        lambda run: {"share_network": False},
    ),
    Rule(
        "The algorithm's default with a memory",
        lambda run: run.settings.recurrent,
        lambda run: run.algorithm.recurrent_defaults(run.actions),
    ),
    Rule(
        "The algorithm's default at this effort", lambda run: True, lambda run: run.effort_defaults
    ),
    Rule(
        "The learner fills the time that the simulator leaves",
        lambda run: run.effort.fills_time and "updates_per_step" in run.effort_defaults,
        _fill_time,
    ),
    Rule(
        "Expensive steps go to held actions only where the reward is sparse",
        lambda run: run.effort.saves_steps and run.settings.held_actions,
        lambda run: {"held_actions": "auto"},
    ),
    Rule(
        "A short run needs a quicker actor",
        lambda run: "actor_learning_share" in run.effort_defaults and run.budget < FEW_STEPS,
        _quicker_actor,
    ),
    # The lower of two values is cautious already, and a norm in every layer slows it.
    Rule(
        "Several critics learn sooner with one norm",
        lambda run: run.has_several_critics,
        lambda run: {"layer_norm_depth": run.settings.layer_norm_depth or 1},
    ),
    Rule(
        "With a norm in several critics, the actor can stall on the first skill that it finds",
        _needs_no_norm,
        lambda run: {"layer_norm": False} if run.settings.layer_norm_depth == 1 else {},
    ),
    _default(
        "layer_norm_depth", "A single critic takes layer_norm in every layer", lambda run: "all"
    ),
    _default(
        "envs_per_explorer",
        f"About {_ENVS} envs in the whole job, or fewer where steps are few or expensive",
        _envs_per_explorer,
    ),
    _default("rollout_steps", "A round of the usual size, over all envs", _rollout_steps),
    _default(
        "noise_scale",
        "The usual range for this action_noise",
        lambda run: _NOISE_SCALES.get(run.settings.action_noise),
    ),
    _default(
        "learning_starts",
        "A tenth of the steps, up to 1,000",
        lambda run: min(run.budget // 10, 1000),
    ),
    Rule(
        "The replay has steps from the start",
        lambda run: run.settings.replay_from or run.settings.demo_updates,
        lambda run: {"learning_starts": 0},
    ),
    Rule(
        f"A short run needs about {_FEWEST_UPDATES:,} updates",
        lambda run: run.settings.updates_per_step,
        _enough_updates,
    ),
    _default("buffer_size", "A million steps, or what fills half of the RAM", _buffer_size),
)
