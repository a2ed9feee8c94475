"""Several trainings in one job."""

import itertools
import os
import shlex
import statistics
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from paramserver.api import Result, reported
from paramserver.client import requests
from paramserver.client.display import Display
from paramserver.client.requests import with_config
from paramserver.client.text import cut_off, span, table
from paramserver.core import score
from paramserver.core.comm.client_protocol import Trained, TrainRequest
from paramserver.core.config import settings, stored_run
from paramserver.core.config.declarations import FIELDS, having
from paramserver.core.config.traits import Trait
from paramserver.core.errors import Error, InputError
from paramserver.core.formats import files, run_folder
from paramserver.core.policy.policy import load
from paramserver.core.readable import figure
from paramserver.experiments.scheduler import Training
from paramserver.experiments.trainings import MAX_TRAININGS, new_folder, scheduling, submission
from paramserver.keywords import Many, StrPath, also_taking
from paramserver.launch import rank


@also_taking(Many)
def train_many(
    trainings: Sequence[Mapping[str, Any]],
    *,
    parallel: int | None = None,
    config: StrPath | None = None,
    **shared: Any,
) -> list[Result]:
    """Runs each set of settings, `parallel` at a time, and returns their results in order.

    Each goes over the `shared` settings. A shared `out` gets a folder for each. A training that
    fails has the status `failed` and its `error` in its summary, and maybe no policy. If all fail,
    the first error is raised. Called again with the same `out`, it goes on where it was stopped.
    """
    world, display = rank.enter(), Display()
    with reported(display):
        common = with_config(shared, config)
        each, parent = _settings_of(trainings, common), common.pop("out", None)
        if not (is_named := parent is not None or all("out" in given for given in each)):
            for given in each:  # Before a folder is made for them.
                submission({**given, "resume": False})
            parent = new_folder(each[0], "runs")
        todo = _trainings(each, parent)
        display.quiet = all(training.submission.quiet for training in todo)
        out = os.path.commonpath([os.path.abspath(_out(training)) for training in todo])
        first = todo[0].submission
        with scheduling(world, first, parallel, len(todo), out if is_named else "", display) as job:
            job.out = None if is_named else parent
            job.overview.expect(len(todo))
            for training in job.run(todo):
                job.overview.ended(training.name, training.outcome)
        errors = [t.outcome for t in todo if isinstance(t.outcome, Error)]
        if len(errors) == len(todo):
            raise errors[0]
        results = list(map(_result, todo))
        display.end()
        display.report(_closing_report(todo, results, each, parent))
        return results


def _require_no_run(folder: str) -> None:
    if files.is_run(Path(folder)):
        raise InputError(
            f"{folder} holds one run, and this job needs a folder for several. Choose another "
            "--out."
        )


def _settings_of(trainings: Any, common: dict[str, Any]) -> list[dict[str, Any]]:
    is_list = isinstance(trainings, Iterable) and not isinstance(trainings, Mapping | str)
    listed = list(itertools.islice(trainings, MAX_TRAININGS + 1)) if is_list else []
    if not 1 <= len(listed) <= MAX_TRAININGS or not all(isinstance(x, Mapping) for x in listed):
        raise InputError(
            f"train_many takes a list of 1 to {MAX_TRAININGS:,} dicts of settings, as in "
            '[{"env": MyEnv, "seed": 0}, {"env": MyEnv, "seed": 1}].'
        )
    shared = {name: value for name, value in common.items() if name != "out"}
    own = (with_config({k: x[k] for k in x if k != "config"}, x.get("config")) for x in listed)
    return [requests.over(shared, given) for given in own]


def _trainings(each: list[dict[str, Any]], parent: str | None) -> list[Training]:
    if parent is not None:
        _require_no_run(parent)
    seeds = [given.get("seed", 0) for given in each]
    by_seed = len(set(seeds)) == len(seeds)
    todo, folders = [], set()
    for index, (given, seed) in enumerate(zip(each, seeds, strict=True)):
        name = given.get("out", f"seed-{seed}" if by_seed else f"run-{index}")
        out = given.get("out") or os.path.join(str(parent), name)
        if (folder := os.path.realpath(out)) in folders:
            raise InputError(f"two trainings have the out {out}. Give each its own.")
        folders.add(folder)
        todo.append(Training(name, submission({**given, "out": out})))
    return todo


def _out(training: Training) -> str:
    assert isinstance(training.submission.request, TrainRequest)
    return str(training.submission.request.given["out"])


def _result(training: Training) -> Result:
    out = Path(_out(training))
    if isinstance(training.outcome, Trained):
        return Result(training.outcome.summary, load(out), out)
    summary: dict[str, Any] = {"env_steps": 0, "eval": None}
    policy: Any = None
    if not isinstance(training.outcome, InputError):  # The folder may be another run's.
        with suppress(InputError):
            summary, policy = run_folder.RunFolder(str(out)).summary() or summary, load(out)
    return Result(summary | {"status": "failed", "error": str(training.outcome)}, policy, out)


def _are_alike(each: list[dict[str, Any]]) -> bool:
    names = FIELDS.keys() - {"seed", *having(Trait.OF_ONE_SEED)}
    return not any(settings.changed(each[0], given, names) for given in each)


def _closing_report(
    todo: list[Training], results: list[Result], each: list[dict[str, Any]], parent: str | None
) -> str:
    rows, returns = [["Run", "Status", "Steps", "Return", "Curve"]], []
    for training, summary in zip(todo, (result.summary for result in results), strict=True):
        returns += [summary["eval"]["mean_return"]] if summary["eval"] else []
        trend = (
            (learning["trend"] or "cannot tell") if (learning := summary.get("learning")) else ""
        )
        figures = f"{summary['env_steps']:,}", figure(returns[-1]) if summary["eval"] else ""
        rows.append(
            [training.name, *(x.replace("_", " ") for x in (summary["status"], *figures, trend))]
        )
    lines = [table(rows)]
    scored = [result for result in results if result.summary["eval"]]
    if capped := sum(result.summary["eval"]["capped"] for result in scored):
        lines.append(f"Of the episodes behind these returns, {cut_off(capped)}.")
    # A run that is reused has the settings with which it was trained, whatever is given now.
    alike = _are_alike(each) and _are_alike([stored_run.read(result.out) for result in scored])
    if alike and (interval := score.interval(returns)):
        mean = statistics.fmean(returns)
        lines.append(
            f"Over {len(returns)} seeds: return {figure(mean)} (95% interval: {span(interval)})"
        )
        if parent:
            runs = os.path.join(shlex.quote(parent), "*")
            lines.append(f"Each played other episodes. To pick one: paramserver compare {runs}")
    return "\n".join(lines + ([f"Folder: {parent}"] if parent else []))
