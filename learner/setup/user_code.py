"""Finds the algorithm and the network that a run's settings name, which may be the user's own."""

import dataclasses
import inspect
from typing import Any

import cloudpickle

from learner.algorithms import ALGORITHMS
from learner.algorithms.base import OFF_POLICY, ON_POLICY, Algorithm
from learner.networks import libraries
from learner.replay.replay_sampler import ReplaySampler
from learner.replay.rollout_sampler import RolloutSampler
from paramserver.core.config import settings
from paramserver.core.config.declarations import FIELDS
from paramserver.core.config.settings import UNSAVED
from paramserver.core.errors import InputError
from paramserver.core.system import imports

_REQUIRED = {ReplaySampler: ("OFF_POLICY", OFF_POLICY), RolloutSampler: ("ON_POLICY", ON_POLICY)}


def is_users(name: object) -> bool:
    return isinstance(name, str) and (":" in name or name == UNSAVED)


def title(algo: str, algorithm: type[Algorithm]) -> str:
    """The algorithm's name in messages."""
    return algorithm.__name__ if is_users(algo) else algo


def require_known(algo: str) -> None:
    if algo not in ALGORITHMS and not is_users(algo):
        raise InputError(
            f"unknown algo {algo}. Choose one of: {', '.join(sorted(ALGORITHMS))}. Name your own "
            "as module:Class."
        )


class UserCode:
    def __init__(self, pickled: bytes | None = None) -> None:
        """`pickled` holds what the user gave as an object with no name to import it by."""
        self.pickled = pickled
        self._objects: dict[str, Any] = cloudpickle.loads(pickled) if pickled else {}

    def _find(self, setting: str, name: str) -> Any:
        if name != UNSAVED:
            return imports.attribute(name)
        if setting not in self._objects:
            raise settings.not_stored(setting)
        return self._objects[setting]

    def network(self, name: str) -> Any:
        return libraries.instantiate(self._find("network", name))

    def algorithm(self, name: str) -> type[Algorithm]:
        require_known(name)
        if name in ALGORITHMS:
            return ALGORITHMS[name]
        found = self._find("algo", name)
        if not (isinstance(found, type) and issubclass(found, Algorithm)):
            raise InputError(
                f"algo must be a subclass of paramserver.extend.Algorithm, not {found!r}."
            )
        if problem := _fault(found):
            raise InputError(f"{found.__name__} {problem}.")
        return found


def _fault(algorithm: type[Algorithm]) -> str | None:
    if inspect.isabstract(algorithm):
        return f"lacks the methods {', '.join(sorted(algorithm.__abstractmethods__))}. Add them"
    if not inspect.ismethod(algorithm.head):
        return "has a head that is not a class method. Put @classmethod before it"
    if algorithm.sampler not in _REQUIRED:
        return "has an unknown sampler. Use ReplaySampler or RolloutSampler"
    base, required = _REQUIRED[algorithm.sampler]
    if missing := sorted(required.keys() - algorithm.defaults.keys()):
        return f"has no default for {', '.join(missing)}. Write: defaults = {base} | {{...}}"
    if unknown := algorithm.defaults.keys() - FIELDS.keys():
        return f"has a default for {min(unknown)}, which is not a setting. Put it in its Options"
    options = algorithm.Options
    fields = (
        {f.name for f in dataclasses.fields(options)} if dataclasses.is_dataclass(options) else ()
    )
    values = (name for name, value in vars(options).items() if not hasattr(value, "__get__"))
    if any(name not in fields for name in values if not name.startswith("_")):
        return "has Options that are not fields. Put @dataclass before it, and give each a type"
    return None
