"""Packs the user's code and this process's place, so that other ranks can use them."""

import dataclasses
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from paramserver.core import VERSION
from paramserver.core.comm.messages import MAX_BYTES, Job, Recipe
from paramserver.core.config import toml_file
from paramserver.core.config.declarations import Settings, having
from paramserver.core.config.settings import UNSAVED
from paramserver.core.config.traits import Trait
from paramserver.core.errors import InputError
from paramserver.core.system import imports, pickling

# A job's message holds two recipes.
_LARGEST_RECIPE = MAX_BYTES // 2 - 2**20


def job(run: Settings, recipe: bytes | None, eval_recipe: bytes | None) -> Job:
    folder = os.getcwd()
    return Job(
        version=VERSION,
        folder=folder,
        import_path=[*(os.path.abspath(entry) for entry in sys.path), folder],
        recipe=recipe,
        eval_recipe=eval_recipe,
        seed=run.seed,
        isolate=run.isolate_envs,
        max_restarts=run.max_env_restarts,
        env_timeout=run.env_timeout,
        learners=run.learners,
        argv=list(sys.argv),
    )


def recipe(
    env: Any, kwargs: dict[str, Any] | None, time_limit: int | None, two_sided: bool
) -> bytes:
    try:
        packed = pickling.dumps(Recipe(env, kwargs or {}, time_limit, _registered(env), two_sided))
    except Exception as error:
        raise InputError(
            f"the env cannot be sent to the explorers: {error}. Make locks, open files and "
            "connections inside the factory, or put it in a module and name it as module:factory."
        ) from None
    if len(packed) > _LARGEST_RECIPE:
        raise InputError(
            f"env and env_kwargs take {len(packed) >> 20:,} MiB, and the limit is "
            f"{_LARGEST_RECIPE >> 20} MiB. Let the env load its data from a file."
        )
    return packed


def code(given: Mapping[str, Any]) -> bytes | None:
    described = toml_file.describe({name: given.get(name) for name in having(Trait.CODE)})
    objects = {name: given[name] for name, text in described.items() if text == UNSAVED}
    try:
        return pickling.dumps(objects) if objects else None
    except Exception as error:
        raise InputError(
            f"{' or '.join(objects)} cannot be sent to the learner: {error}. Put it in a module, "
            "and name it as module:name."
        ) from None


def _registered(env: Any) -> list[bytes]:
    """The ids that this process has registered, which other ranks lack. A factory may use any."""
    gymnasium = sys.modules.get("gymnasium")
    if gymnasium is None or (isinstance(env, str) and ":" in env):
        return []
    packed = []
    for name, spec in gymnasium.registry.items():
        if isinstance(env, str) and name != env:
            continue
        where = spec.entry_point if isinstance(spec.entry_point, str) else ""
        try:
            if where.startswith("__main__:"):
                spec = dataclasses.replace(spec, entry_point=imports.function(where))
            packed.append(pickling.dumps(spec))
        except Exception:
            if name == env:
                raise
    return packed


def callbacks(given: Any) -> tuple[Callable[[Any], object], ...]:
    if given is None:
        return ()
    found = tuple(map(imports.callers_function, given if isinstance(given, tuple) else [given]))
    for callback in (f for f in found if inspect.isfunction(f) or inspect.ismethod(f)):
        try:
            inspect.signature(callback).bind(None)
        except TypeError:
            raise InputError("callback must take one argument: def callback(event): ...") from None
    return found
