"""What a setting's declaration can say about it."""

import dataclasses
from collections.abc import Callable
from enum import Flag, auto
from typing import TYPE_CHECKING, Any, Generic, TypeVar, dataclass_transform

from paramserver.core.config.parsers import Parser

T = TypeVar("T")


class Trait(Flag):
    NONE = 0
    # Who reads it: every algorithm with a replay, every one that learns from rollouts, or those
    # that list it in their `defaults`. Every run reads a setting that has none of the three.
    REPLAY = auto()
    ROLLOUTS = auto()
    LISTED = auto()
    PER_ALGORITHM = REPLAY | ROLLOUTS | LISTED
    # The compiled update sees it. A traced one is an array there, and may change at no cost.
    COMPILED = auto()
    TRACED = auto()
    # `tune` may vary it.
    SEARCHED = auto()
    # It names the user's code that runs on the learner.
    CODE = auto()
    # It needs a critic with a network of its own.
    CRITIC = auto()
    # Scoring and playing take it from the run, or from their caller.
    PLAYED = auto()
    # A run's networks or rows depend on it, so a resume cannot change it. `init_from` also passes
    # on those of the networks.
    INPUTS = auto()
    NETWORKS = auto()
    FIXED = INPUTS | NETWORKS
    # It only says how a run begins, or when it ends.
    FIRST_JOB = auto()
    LIMIT = auto()
    # A change alters the env's transitions, its episodes, the evaluation env, or else the scores.
    TRANSITIONS = auto()
    EPISODES = auto()
    EVAL_ENV = auto()
    SCORES = auto()
    TRAINING_ENV = TRANSITIONS | EPISODES
    ENVS = TRAINING_ENV | EVAL_ENV
    # It belongs to one command, and is not stored.
    COMMAND = auto()
    # It says where a job runs, or how it copes with a failure, and not what it learns.
    JOB = auto()
    REMEDY = auto()
    # The seeds of one configuration may differ in it, as in the three above.
    PER_SEED = auto()
    OF_ONE_SEED = COMMAND | JOB | REMEDY | PER_SEED


@dataclasses.dataclass(frozen=True)
class Declaration:
    """One setting. With a `default` of None, it is off or a rule works it out.

    A run that does not read it has `off` in its place. It is not read while the setting that it
    `needs` is off. A resume works its default out again if a setting that it `follows` changes.
    """

    group: str
    parse: Parser
    about: str
    default: Any = None
    traits: Trait = Trait.NONE
    off: Any = None
    needs: str | None = None
    follows: tuple[str, ...] = ()


def group(title: str, shared: Trait = Trait.NONE) -> Callable[..., Any]:
    """A function that declares settings under this title of the help, with the `shared` traits."""

    def declare(
        parse: Parser, about: str, default: Any = None, traits: Trait = Trait.NONE, **more: Any
    ) -> Any:
        more.setdefault("off", None if default else default)
        declaration = Declaration(title, parse, about, default, shared | traits, **more)
        return dataclasses.field(default=default, metadata={Declaration: declaration})

    return declare


class Setting(Generic[T]):
    """For type checkers: a setting is given in any form that its parser takes, and read as a T."""

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: type) -> T: ...

        def __set__(self, instance: object, value: object) -> None: ...


@dataclass_transform(frozen_default=True)
def declared(cls: type[T]) -> type[T]:
    return dataclasses.dataclass(frozen=True)(cls)
