"""Refuses settings that do not fit each other, or the env."""

import math
import shlex

from learner.algorithms.base import Algorithm
from paramserver.core.config import settings
from paramserver.core.config.declarations import Settings, Values, having
from paramserver.core.config.run_plan import env_by_policy
from paramserver.core.config.traits import Trait
from paramserver.core.errors import InputError
from paramserver.core.policy import matchup
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.env_description import MAX_ENVS, EnvDescription
from paramserver.core.spaces.space import SUPPORTED, Space, label


def check_spaces(run: Settings, env: EnvDescription) -> None:
    """Whether each policy can read its part of the env. The rules rely on that."""
    for name in ("policies", "central_critic"):
        if getattr(run, name) and not env.agents:
            raise InputError(f"{name} needs several agents, and {env.name} has one. Leave it out.")
    if (problem := env.unlike_agents()) and (run.policies == "shared" or run.self_play):
        fix = "Set policies to separate"
        if run.self_play:
            fix = "Leave self_play out: separate policies learn against each other"
        raise InputError(f"the agents of {env.name} cannot share a policy, since {problem}. {fix}.")
    for view in env_by_policy(env, run.policies).values():
        for name in ("observation_keys", "critic_observation_keys"):
            _require_keys(name, getattr(run, name), view)
        for keys in (run.observation_keys, run.critic_observation_keys or run.observation_keys):
            _require_readable(view.observation_space.only(keys), view)
    for name in ("controller", "limits", "her"):
        if getattr(run, name) and env.agents:
            raise InputError(f"{name} needs one agent, and {env.name} has several. Leave it out.")
    if run.her and not env.has_goals:
        raise InputError(
            f"her needs a goal env, and {env.name} is not one. Give its Dict observation an "
            "achieved_goal and a desired_goal, and give the env a compute_reward method."
        )


def check(run: Settings, env: EnvDescription, algorithm: type[Algorithm]) -> None:
    _check_envs(run, env)
    if run.is_offline and not run.demo_updates:
        raise InputError(
            "with steps = 0, a run learns in its demo_updates alone, and this one has none. Raise "
            "steps, or give demos to sac, tqc, td3, ddpg or dqn."
        )
    if run.limits and run.is_offline:
        raise InputError(
            "limits does not work with steps = 0, since only episodes in the env show whether a "
            "limit is kept. Raise steps, or leave limits out."
        )
    if run.limits and run.her:
        raise InputError(
            "limits does not work with hindsight, since the stored costs are those on the way to "
            "the real goal. Add --no-her, or leave limits out."
        )
    if run.policies == "separate" and not algorithm.sampler.on_policy:
        cause = f" They are needed since {why}." if (why := env.unlike_agents()) else ""
        raise InputError(f"separate policies learn only from rollouts.{cause} Use --algo ppo.")
    is_continuous = ActionLayout(env.action_space).continuous
    if not is_continuous and run.action_noise in ("normal", "ornstein-uhlenbeck"):
        raise InputError(
            f"action_noise is {run.action_noise}, which cannot be added to discrete actions. Use "
            "epsilon, parameter or none."
        )
    for name in having(Trait.CRITIC):
        if run.share_network and getattr(run, name):
            raise InputError(f"{name} needs a separate critic. Add --no-share-network.")
    if run.image_size and run.network:
        raise InputError(
            "your network gets images as the env gives them. Leave image_size out, and shrink them "
            "in the env."
        )
    if run.deterministic and run.max_seconds is not None:
        raise InputError("a deterministic run cannot stop by the clock. Omit max_seconds.")
    if run.batch_size % run.learners:
        raise InputError(
            f"{run.learners} learners cannot share a batch_size of {run.batch_size} evenly. Use a "
            f"multiple of {run.learners}."
        )
    low, high = run.updates_per_step or (0, 0)
    if run.deterministic and high and not low:
        raise InputError(
            "a deterministic run uses the lower end of updates_per_step. Set that above 0."
        )
    if run.batch_size < 2 * run.sequence_length and run.demos:
        raise InputError(
            f"batch_size must be at least {2 * run.sequence_length} with demos. Raise it."
        )
    if run.recurrent is not None:
        _check_sequences(run)
    if not settings.highest(run.learning_rate):
        raise InputError("learning_rate must be above 0, or nothing is learnt.")


def without_effect(given: Values, run: Settings) -> list[str]:
    """A notice for each setting that is allowed, but does nothing in this run."""
    reasons = {}
    if run.eval_every == 0:
        evaluation = ("eval_episodes", "eval_env", "eval_env_kwargs", "eval_opponent")
        reasons = dict.fromkeys(evaluation, "eval_every is 0")
    if not run.layer_norm and given.get("layer_norm_depth") != "all":
        reasons["layer_norm_depth"] = "layer_norm is off"
    if run.prioritized and run.recency:
        reasons["recency"] = "priorities decide which steps are drawn"
    if run.is_offline:
        targets = ("stop_at_return", "stop_at_success", "updates_per_step", "learning_starts")
        reasons |= dict.fromkeys(targets, "steps is 0")
    if run.save_every > (math.inf if run.steps is None else run.steps):
        reasons["save_every"] = "it is more than steps"
    return [f"{name} has no effect, since {why}." for name, why in reasons.items() if name in given]


def _check_envs(run: Settings, env: EnvDescription) -> None:
    if env.vector_size not in (None, run.envs_per_explorer):
        raise InputError(
            f"each explorer holds one {env.name}, which has {env.vector_size} envs. Leave "
            "envs_per_explorer out, and set the size as you build the vector env."
        )
    if run.envs > MAX_ENVS:
        raise InputError(
            f"the job has {run.envs:,} envs, and the limit is {MAX_ENVS:,}. Use fewer explorers, "
            "or fewer envs in each."
        )
    if run.deterministic and env.vector_size:
        raise InputError(
            f"deterministic must seed and step each env alone, which the vector env {env.name} "
            "cannot. Return a single env from the factory, or leave deterministic out."
        )
    if run.self_play:
        matchup.require_two_sides(env, "self_play")
    if run.policies == "separate" and run.self_play:
        raise InputError("self_play trains one policy for both sides. Leave policies out.")


def _require_keys(name: str, keys: tuple[str, ...] | None, env: EnvDescription) -> None:
    space = env.observation_space
    if keys is not None and space.kind != "Dict":
        raise InputError(
            f"{name} needs a Dict observation, but {env.name} has {space}. Leave it out."
        )
    offered = [str(key) for key in space.keys]
    if missing := set(keys or ()) - set(offered):
        raise InputError(
            f"{name} has {min(missing)}, but {env.name} has only: {', '.join(offered)}."
        )


def _check_sequences(run: Settings) -> None:
    if run.her:
        raise InputError(
            "recurrent does not work with hindsight, since the stored memory has seen the real "
            "goal. Add --no-her, or use frame_stack in place of recurrent."
        )
    length = run.sequence_length
    for name, unit in (("batch_size", length * run.learners), ("rollout_steps", length)):
        if (value := getattr(run, name) or 0) % unit:
            raise InputError(
                f"{name} is {value}, but must be a multiple of {unit} with a sequence_length of "
                f"{length}. Change one of the two."
            )


def _require_readable(seen: Space, env: EnvDescription) -> None:
    for path, kind in seen.unsupported():
        whole = env.observation_space
        parts = zip(whole.keys, whole.parts, strict=True)
        others = [str(key) for key, part in parts if not part.unsupported()]
        fix = f"Leave it out with: --observation-keys {shlex.join(others)}. Or wrap"
        raise InputError(
            f"{label('observation', path)} of {env.name} is a {kind} space, which cannot be read. "
            f"{fix if whole.kind == 'Dict' and others else 'Wrap'} the env so that every part has "
            f"a fixed size: {SUPPORTED}, alone or in a Dict or Tuple."
        )
    if not sum(leaf.size for _, leaf in seen.leaves()):
        raise InputError(f"{env.name} has an empty observation space. Give it at least one number.")
