"""Envs that would run, and give a wrong result."""

from typing import Any

from paramserver.core.errors import InputError
from workers.envs.layers import attribute, has_attribute

_RESUME = (
    "A stored run goes on without it: add --resume, and --env with a factory that leaves it out."
)
# The attribute in which Gymnasium's wrappers, and their copies, keep their running statistics.
_NORMALISERS = {
    "obs_rms": "NormalizeObservation, whose statistics a saved policy would lack",
    "return_rms": "NormalizeReward, whose scale changes, so that scores could not rank policies",
}


def refuse_running_statistics(env: Any) -> None:
    """A wrapper whose statistics are frozen is a fixed part of the env."""
    for name, what in _NORMALISERS.items():
        if has_attribute(env, name) and not _is_frozen(env, name):
            raise InputError(
                f"the env is wrapped in {what}. Remove that wrapper: paramserver normalises "
                f"observations and rewards itself. {_RESUME}"
            )


def _is_frozen(env: Any, name: str) -> bool:
    while name not in vars(env) and "env" in vars(env):
        env = env.env
    updates = attribute(env, "update_running_mean")
    return updates is not None and not (any(updates()) if callable(updates) else updates)


def refuse_supersuit_vectors(env: Any) -> None:
    if any(cls.__module__.startswith("supersuit.vector") for cls in type(env).__mro__):
        raise InputError(
            "the env factory returned one of SuperSuit's vector envs. Return the PettingZoo env "
            "itself, without pettingzoo_env_to_vec_env_v1 and concat_vec_envs_v1, and set "
            "envs_per_explorer."
        )
