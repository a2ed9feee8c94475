"""Trains a search's best trials again on new seeds, so that luck does not pick the winner."""

import os
import statistics
from collections.abc import Callable
from typing import Any

from paramserver.core import limits, score
from paramserver.core.comm.client_protocol import Trained
from paramserver.core.errors import DiskError, FolderError, RunError
from paramserver.experiments.scheduler import Scheduler, Training
from paramserver.experiments.study_file import Trial


def ranked_finalists(
    job: Scheduler,
    trials: list[Trial],
    count: int,
    seeds: range,
    make: Callable[..., Training],
    out: str,
) -> list[dict[str, Any]]:
    """The winner comes first. `make` takes a folder below `out`, a trial and a seed."""
    finished = [trial for trial in trials if trial.status == "finished"]
    if not finished:
        first = next(filter(None, (trial.error for trial in trials)), "")
        raise RunError(f"no trial ran to its end. The first to fail said: {first}")
    best = sorted(finished, key=Trial.standing, reverse=True)[:count]
    runs = [[make(f"finalist-{t.number}/seed-{s}", t, seed=s) for s in seeds] for t in best]
    job.overview.expect(len(best) * len(seeds))
    for training in job.run(one for each in runs for one in each):
        require_own_outcome(training)
        job.overview.ended(training.name, training.outcome)
    job.overview.display.end()

    rows = [_row(trial, each, out) for trial, each in zip(best, runs, strict=True)]
    if not any(row["seed_returns"] for row in rows):
        raise RunError(f"every finalist failed on every new seed. {job.go_on}")
    # Settings that fail on some seed come after those that never do.
    return sorted(rows, key=lambda row: (row["failed"], row["excess"], -(row["mean_return"] or 0)))


def require_own_outcome(training: Training) -> None:
    """An error of the disk or the folder ends the search. It says nothing of the settings."""
    if isinstance(training.outcome, DiskError | FolderError):
        raise training.outcome


def closing_return(training: Training) -> float | None:
    return _closing(training).get("mean_return")


def closing_excess(trainings: list[Training]) -> float:
    """Of their mean costs."""
    each = [found for one in trainings if (found := _closing(one).get("limits"))]
    most = {key: found["limit"] for key, found in each[0].items()} if each else {}
    means = {key: statistics.fmean(one[key]["mean"] for one in each) for key in most}
    return limits.excess(means, most)


def _closing(training: Training) -> dict[str, Any]:
    return (isinstance(training.outcome, Trained) and training.outcome.summary["eval"]) or {}


def _row(trial: Trial, runs: list[Training], out: str) -> dict[str, Any]:
    returns = [value for run in runs if (value := closing_return(run)) is not None]
    return {
        "number": trial.number,
        "settings": trial.settings,
        "mean_return": statistics.fmean(returns) if returns else None,
        "confidence_interval": score.interval(returns),
        "seed_returns": returns,
        "excess": closing_excess(runs),
        "failed": len(runs) - len(returns),
        "capped": sum(_closing(run).get("capped", 0) for run in runs),
        "out": os.path.join(out, f"finalist-{trial.number}"),
    }
