"""What `train_many` and `tune` share: each training's request, their folder and their scheduler."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from paramserver.client import requests
from paramserver.client.display import Display
from paramserver.client.requests import Submission
from paramserver.core.config import parsers, settings, toml_file
from paramserver.core.errors import InputError
from paramserver.core.formats import files, run_folder
from paramserver.core.system import signals
from paramserver.experiments.overview import Overview
from paramserver.experiments.pool import pool
from paramserver.experiments.scheduler import Scheduler
from paramserver.launch import rank, relaunch

MAX_TRAININGS = 10_000


@contextmanager
def scheduling(
    world: rank.Rank | None, first: Submission, parallel: Any, most: int, out: str, display: Display
) -> Iterator[Scheduler]:
    """For up to `most` trainings like `first`. `out` holds them, if the user has named it."""
    if parallel is not None:
        parallel = settings.checked("parallel", parsers.integer(1, MAX_TRAININGS), parallel)
    with ExitStack() as stack:
        stack.enter_context(signals.catching())
        if world is not None:
            stack.enter_context(relaunch.tracked(out, bool(out), first.max_relaunches))
        groups = stack.enter_context(pool(world, first, parallel, most, display))
        yield stack.enter_context(closing(Scheduler(groups, Overview(display))))


def submission(given: Mapping[str, Any]) -> Submission:
    if given.get("render"):
        raise InputError("render shows one training. Leave it out, and use paramserver play.")
    has_run = "out" in given and files.runs_in(Path(given["out"]))
    return requests.training({"resume": True, **given, **({} if has_run else {"unset": None})})


def new_folder(given: Mapping[str, Any], kind: str) -> str:
    env = toml_file.describe({"env": given.get("env")}).get("env")
    return run_folder.new_name("env" if env == settings.UNSAVED else str(env), kind)
