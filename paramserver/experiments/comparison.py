"""Scores runs, folders of seeds and rules on the same fresh episodes."""

import functools
import os
import shlex
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from paramserver.api import LocalCluster, Result
from paramserver.client import contestants, requests
from paramserver.client.display import Display
from paramserver.core import score
from paramserver.core.comm.client_protocol import Notice, ScoreRequest
from paramserver.core.config import settings, stored_run, toml_file
from paramserver.core.config.declarations import FIELDS, Code, having
from paramserver.core.config.traits import Trait
from paramserver.core.errors import InputError
from paramserver.core.formats import files
from paramserver.core.formats.run_folder import RunFolder
from paramserver.core.limits import Limits, costs, excess
from paramserver.core.policy.matchup import Contestant
from paramserver.core.score import Score
from paramserver.experiments.comparison_table import Row, report
from paramserver.experiments.difference import difference, interval, verdict
from paramserver.keywords import PolicyLike, Scoring
from paramserver.launch import rank


@dataclass
class _Entry:
    """What one row is about: a policy for each seed, or one rule."""

    name: str
    sources: list[Any]
    # Of the first run, without its seed. None for anything but runs.
    settings: dict[str, Any] | None = None
    scores: list[Score] = field(default_factory=list)

    @property
    def capped(self) -> int:
        return sum(one.capped for one in self.scores)

    @property
    def returns(self) -> Any:
        return np.array([one.returns for one in self.scores])

    def info(self, name: str) -> Any:
        """(seeds, episodes), or None if an episode lacks it. A sum is then 0."""
        absent = [np.nan] * len(self.scores[0].returns)
        values = np.array([one.info.get(name, absent) for one in self.scores])
        values = np.nan_to_num(values) if name.endswith("/sum") else values
        return None if np.isnan(values).any() else values

    def excess(self, limits: Limits) -> float:
        means = {key: float(np.mean([costs(one, key) for one in self.scores])) for key in limits}
        return excess(means, limits)


def compare(
    *runs: PolicyLike,
    baseline: PolicyLike | None = None,
    env: Code | None = None,
    quiet: bool = False,
    **options: Unpack[Scoring],
) -> list[Row]:
    """Prints a table, and returns a dict for each run, folder of seeds or rule, and the baseline.

    All play the same episodes, in `env` or else the first run's. Without a `baseline`, the
    differences are from the first. The other options are those of `evaluate`.
    """
    rows = scored(runs, baseline, env, dict(options))
    if not quiet:
        Display().write(report(rows))
    return rows


def scored(
    runs: Sequence[Any],
    baseline: Any,
    env: Any,
    options: dict[str, Any],
    env_of: Any = None,
    purpose: str | None = None,
) -> list[Row]:
    """`env_of` is a run whose env counts, in place of the first's. `purpose` picks episodes."""
    rank.enter()
    if not runs:
        raise InputError('compare takes runs or rules, as in compare("runs/a", baseline=my_rule).')
    sources = runs if baseline is None else (*runs, baseline)
    entries = [_entry(source, settings.trusts_edits(options)) for source in sources]
    trained = [entry for entry in entries if entry.settings is not None]
    differing = _differing([entry.settings for entry in trained])
    if env is None and (names := [name for name in having(Trait.ENVS) if name in differing]):
        _notice(f"the runs differ in {', '.join(names)}. All play in the env of {trained[0].name}.")
    choice = {name: options.pop(name, False) for name in ("best", "last")}
    task = requests.scoring(env_of or (trained or entries)[0].sources[0], env=env, **options)
    request = task.request
    assert isinstance(request, ScoreRequest)
    request = replace(request, purpose=purpose or request.purpose)
    # All are loaded before any plays, so that a mistake costs no time.
    players = [[_player(e, source, choice) for source in e.sources] for e in entries]
    with LocalCluster() as cluster:
        for entry, each in zip(entries, players, strict=True):
            for ours in each:
                own = replace(request, matchup=replace(request.matchup, ours=ours))
                try:
                    entry.scores.append(cluster._run(functools.partial(replace, task, request=own)))
                except InputError as error:
                    raise InputError(f"{entry.name}: {error}") from None
                task = replace(task, notices=())
    reference = entries[0 if baseline is None else -1]
    return [_row(entry, reference, differing, request.limits) for entry in entries]


def _notice(text: str) -> None:
    Display().tell(Notice(text))


def _entry(source: Any, trusts_edits: bool) -> _Entry:
    source = source.out if isinstance(source, Result) else source
    if not isinstance(source, str | os.PathLike):
        name = getattr(source, "__name__", type(source).__name__.lower())
        return _Entry("rule" if name == "<lambda>" else name, [source])
    folder, name = Path(source).expanduser(), os.fspath(source)
    if not folder.is_dir() or not (runs := files.runs_in(folder)):
        return _Entry(name, [source])
    runs = [folder] if folder in runs else runs
    each = [toml_file.describe(stored_run.read(run)) for run in runs]
    if len({one.pop("seed", 0) for one in each}) < len(runs):
        raise InputError(
            f"{name} holds several runs of one seed, so they are not seeds of one configuration. "
            "Name its subfolders instead, such as "
            f"{runs[0].parent if runs[0].parent != folder else runs[0]}."
        )
    endings = ((run, (RunFolder(str(run)).summary() or {}).get("status")) for run in runs)
    if early := [
        str(run) for run, status in endings if status not in ("finished", "target_reached")
    ]:
        _notice(f"{', '.join(early)} did not finish. Unfinished runs are evaluated too.")
    may_differ = {*having(Trait.OF_ONE_SEED), *stored_run.left_to_the_clock(list(runs))}
    names = [name for name in _differing(each) if name not in may_differ]
    is_edited = (
        not (names or trusts_edits) and len(set(map(stored_run.env_code, runs)) - {None}) > 1
    )
    if names or is_edited:
        harmless = f"\n{settings.HARMLESS_EDIT}" if is_edited else ""
        raise InputError(
            f"the runs in {name} differ in {', '.join(names) or 'the code of their env'}, so they "
            "are not seeds of one configuration. Name them one by one, as in paramserver compare "
            f"{shlex.quote(name)}/*{harmless}"
        )
    return _Entry(name, list(runs), each[0])


def _player(entry: _Entry, source: Any, choice: dict[str, bool]) -> Contestant:
    return contestants.contestant("a run", source, **({} if entry.settings is None else choice))


def _differing(each: list[Any]) -> list[str]:
    """Of two algorithms, only the settings that both read."""
    names = [name for name in FIELDS if len({repr(one.get(name)) for one in each}) > 1]
    unread = {name for name in having(Trait.PER_ALGORITHM) if any(name not in one for one in each)}
    return [name for name in names if not ("algo" in names and name in unread)]


def _row(entry: _Entry, reference: _Entry, differing: list[str], limits: Limits) -> Row:
    means = [one.mean_return for one in entry.scores]
    rates = [one.success_rate for one in entry.scores if one.success_rate is not None]
    gap, gap_interval, finding = None, None, "baseline"
    if entry is not reference:
        gap, gap_interval = difference(entry.returns, reference.returns)
        # What an episode would have earned after it was cut off is not known.
        finding = verdict(None if entry.capped or reference.capped else gap_interval)
        ours, theirs = entry.excess(limits), reference.excess(limits)
        if ours != theirs:
            finding = "better" if ours < theirs else "worse"
    info = {name: entry.info(name) for name in score.info_means(entry.scores)}
    info = {name: values for name, values in info.items() if values is not None}
    paired = {} if entry is reference else {name: reference.info(name) for name in info}
    gaps = {name: difference(info[name], x) for name, x in paired.items() if x is not None}
    return {
        "name": entry.name,
        "seeds": 0 if contestants.is_rule(entry.sources[0]) else len(means),
        "episodes": len(entry.scores[0].returns),
        "mean_return": statistics.fmean(means),
        "confidence_interval": interval(entry.returns),
        "capped": entry.capped,
        "seed_returns": means,
        "success_rate": statistics.fmean(rates) if rates else None,
        "info": score.info_means(entry.scores),
        "info_intervals": {name: interval(values) for name, values in info.items()},
        "info_differences": {name: found[0] for name, found in gaps.items()},
        "info_difference_intervals": {name: found[1] for name, found in gaps.items()},
        "limits_kept": not entry.excess(limits) if limits else None,
        "difference": gap,
        "difference_interval": gap_interval,
        "verdict": finding,
        "settings": {name: entry.settings.get(name) for name in differing}
        if entry.settings
        else {},
    }
