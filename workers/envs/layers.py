"""Looks through an env's wrappers, and into the single envs of a vector env."""

import functools
from collections.abc import Iterator
from typing import Any

import gymnasium


def has_agents(env: Any) -> bool:
    """In PettingZoo, the spaces are methods that take an agent."""
    return callable(getattr(env, "action_space", None)) and hasattr(env, "step")


def takes_turns(env: Any) -> bool:
    """Whether an env with agents has PettingZoo's turn-based form."""
    return hasattr(env, "last")


def is_env_pool(env: Any) -> bool:
    return hasattr(type(env), "all_env_ids")


def holds_single_envs(env: Any) -> bool:
    kinds = gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv
    return isinstance(getattr(env, "unwrapped", env), kinds)


def batch_config(env: Any) -> Any:
    """The arguments of a vector env, by name. EnvPool keeps its own apart."""
    core = env.unwrapped
    return core.config if is_env_pool(core) else vars(core)


def attribute(env: Any, name: str) -> Any:
    """An attribute of the env or of any wrapper around it, or None.

    A method of the single envs inside a vector env is called on all, and returns all results.
    """
    for layer in wrappers(env):
        if (found := getattr(layer, name, None)) is not None:
            return found
    if holds_single_envs(env) and has_attribute(env, name):
        return functools.partial(env.unwrapped.call, name)
    return None


def has_attribute(env: Any, name: str) -> bool:
    """As `attribute`, but also true for one that is None for now."""
    if any(hasattr(layer, name) for layer in wrappers(env)):
        return True
    return holds_single_envs(env) and all(env.unwrapped.call("has_wrapper_attr", name))


def wrappers(env: Any) -> Iterator[Any]:
    """The env, and each one inside it down to the simulator."""
    core = getattr(env, "unwrapped", env)
    while env is not core and env is not None:
        yield env
        env = getattr(env, "__dict__", {}).get("env")
    yield core


def all_layers(env: Any) -> Iterator[Any]:
    """As `wrappers`, and on through the first single env of a vector env in this process."""
    yield from wrappers(env)
    for inner in getattr(env.unwrapped, "envs", ())[:1] if holds_single_envs(env) else ():
        yield from wrappers(inner)
