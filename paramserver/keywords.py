"""The keywords of `train`, `train_many`, `tune` and `evaluate`, as editors see them."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypedDict, TypeVar

from paramserver.core.config.declarations import FIELDS, Settings
from paramserver.core.config.traits import declared
from paramserver.core.policy.policy import Policy

StrPath = str | os.PathLike[str]
# A policy, its file or its run, a rule from an observation to an action, or "random".
PolicyLike = Policy | StrPath | Callable[..., Any]
P = ParamSpec("P")
R = TypeVar("R")
First = TypeVar("First")


class Scoring(TypedDict, total=False):
    episodes: int
    best: bool
    last: bool
    opponent: PolicyLike | None
    env_kwargs: Mapping[str, Any] | None
    max_episode_steps: int | None
    seed: int | None
    explorers: int | None
    isolate_envs: bool | None
    env_timeout: float | None
    log_info: Sequence[str] | None
    limits: Mapping[str, float] | None
    unset: Sequence[str] | None


@declared
class Training(Settings):
    config: StrPath | None = None


@declared
class Many(Training):
    parallel: int | None = None


@declared
class Search(Many):
    trials: int = 30
    space: StrPath | Mapping[str, Any] | None = None
    finalists: int = 3
    final_seeds: int = 3


def taking(_: Callable[P, Settings]) -> Callable[[Callable[..., R]], Callable[P, R]]:
    """For a function that has the arguments of one of these classes."""
    return lambda function: spelt_out(function, *FIELDS)


def also_taking(
    _: Callable[P, Settings],
) -> Callable[[Callable[Concatenate[First, ...], R]], Callable[Concatenate[First, P], R]]:
    """The same, after a first argument."""
    return lambda function: spelt_out(function, *FIELDS)


def spelt_out(function: Any, *names: str) -> Any:
    """Puts keywords in place of the `**` of its signature, where notebooks and `help` look."""
    signature = inspect.signature(function)
    *named, _ = signature.parameters.values()
    more = (name for name in names if name not in signature.parameters)
    named += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=...) for name in more]
    function.__signature__ = signature.replace(parameters=named)
    return function
