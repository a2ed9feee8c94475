"""Refuses resolved settings that do not fit each other, or the env's spaces."""

import shlex

from paramserver.core.config import settings
from paramserver.core.config.settings import Settings
from paramserver.core.errors import InputError
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.env_description import EnvDescription
from paramserver.core.spaces.space import SUPPORTED, Space, label


def check(run: Settings, env: EnvDescription, actions: ActionLayout) -> None:
    space = env.observation_space
    for name in ("observation_keys", "critic_observation_keys"):
        offered = [str(key) for key in space.keys]
        if getattr(run, name) is not None and space.kind != "Dict":
            raise InputError(f"{name} needs a Dict observation, but {env.name} has {space}.")
        for key in set(getattr(run, name) or ()) - set(offered):
            raise InputError(f"{name} has {key}, but {env.name} has only: {', '.join(offered)}.")
    critic_keys = run.critic_observation_keys or run.observation_keys
    for keys in (run.observation_keys, critic_keys):
        _require_readable(space.only(keys), env)
    if run.her and not env.has_goals:
        raise InputError(
            f"her needs a goal env, and {env.name} is not one. Give its Dict observation an "
            "achieved_goal and a desired_goal, and give the env a compute_reward method."
        )
    if not actions.continuous and run.action_noise in ("normal", "ornstein-uhlenbeck"):
        raise InputError("discrete actions take an action_noise of epsilon, parameter or none.")
    for name in settings.OF_THE_CRITIC if run.share_network else ():
        if getattr(run, name):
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
