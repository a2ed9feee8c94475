"""Reinforcement learning over MPI: many explorers, one learner, one replay memory."""

import atexit
import importlib
import sys
from typing import TYPE_CHECKING, Any

from paramserver.core import VERSION as __version__
from paramserver.core.env_slot import env_slot
from paramserver.core.errors import Error, InputError, RunError, Stopped

if TYPE_CHECKING:
    from paramserver.api import LocalCluster, Result, evaluate, is_main, train
    from paramserver.core.bridges.callback_env import CallbackEnv
    from paramserver.core.bridges.program_env import ProgramEnv
    from paramserver.core.events import Episode, Evaluation, Event, Progress
    from paramserver.core.policy.policy import Policy, load
    from paramserver.core.score import Score
    from paramserver.experiments.comparison import compare
    from paramserver.experiments.many import train_many
    from paramserver.experiments.search import tune
    from paramserver.experiments.study import Study
    from paramserver.tools.export import export
    from paramserver.tools.play import play
    from paramserver.tools.plotting import plot

__all__ = [
    "CallbackEnv",
    "Episode",
    "Error",
    "Evaluation",
    "Event",
    "InputError",
    "LocalCluster",
    "Policy",
    "ProgramEnv",
    "Progress",
    "Result",
    "RunError",
    "Score",
    "Stopped",
    "Study",
    "__version__",
    "compare",
    "env_slot",
    "evaluate",
    "export",
    "is_main",
    "load",
    "play",
    "plot",
    "train",
    "train_many",
    "tune",
]

# Imported on first use, so that `--help` is quick and a policy loads with NumPy and msgpack alone.
_HOMES = {
    **dict.fromkeys(("LocalCluster", "Result", "evaluate", "is_main", "train"), "api"),
    **dict.fromkeys(("Episode", "Evaluation", "Event", "Progress"), "core.events"),
    **dict.fromkeys(("Policy", "load"), "core.policy.policy"),
    "CallbackEnv": "core.bridges.callback_env",
    "ProgramEnv": "core.bridges.program_env",
    "Score": "core.score",
    "plot": "tools.plotting",
    "play": "tools.play",
    "export": "tools.export",
    "train_many": "experiments.many",
    "compare": "experiments.comparison",
    "tune": "experiments.search",
    "Study": "experiments.study",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'paramserver' has no attribute {name!r}")
        return getattr(importlib.import_module(f"paramserver.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


@atexit.register
def _leave_mpi() -> None:
    """A rank that ends without having joined says so, or rank 0 would wait for it."""
    if "mpi4py.MPI" in sys.modules:
        importlib.import_module("paramserver.launch.rank").leave()
