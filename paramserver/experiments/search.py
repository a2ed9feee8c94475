"""A search for good settings: trials, of which poor ones end early, and then finalists."""

import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from paramserver.api import reported
from paramserver.client import requests
from paramserver.client.display import Display
from paramserver.core import events
from paramserver.core.comm.client_protocol import PRUNED, Notice, Resolved, TrainRequest
from paramserver.core.config import parsers, settings, toml_file
from paramserver.core.config.declarations import Code, Settings, having
from paramserver.core.config.traits import Trait
from paramserver.core.errors import DiskError, Diverged, Error, InputError, RunError
from paramserver.core.formats import files
from paramserver.core.formats.run_folder import RunFolder
from paramserver.core.readable import figure
from paramserver.experiments import search_space, strategy, study_file
from paramserver.experiments.finalists import (
    closing_excess,
    closing_return,
    ranked_finalists,
    require_own_outcome,
)
from paramserver.experiments.scheduler import Scheduler, Training
from paramserver.experiments.study import Study, report
from paramserver.experiments.study_file import StudyFile, Trial
from paramserver.experiments.trainings import MAX_TRAININGS, new_folder, scheduling, submission
from paramserver.keywords import Search, StrPath, taking
from paramserver.launch import rank

BEST = "best.toml"
_HOPELESS = 3


@taking(Search)
def tune(
    env: Code | None = None,
    *,
    trials: int = 30,
    parallel: int | None = None,
    space: StrPath | Mapping[str, Any] | None = None,
    finalists: int = 3,
    final_seeds: int = 3,
    config: StrPath | None = None,
    **given: Any,
) -> Study:
    """Searches `space`, or the algorithm's default one, with `parallel` trainings at a time.

    The first trial has the `given` settings as they are. The best `finalists` are then trained on
    `final_seeds` new seeds each. Called again with the same `out`, it goes on where it was stopped.
    """
    world, display = rank.enter(), Display()
    with reported(display):
        counts = {"trials": trials, "finalists": finalists, "final_seeds": final_seeds}
        count = parsers.integer(1, MAX_TRAININGS)
        trials, finalists, final_seeds = (settings.checked(k, count, v) for k, v in counts.items())
        strategy.require_optuna()
        search = _Search(requests.with_config({"env": env, **given}, config), space, display)
        most = max(trials, min(finalists, trials) * final_seeds)
        with scheduling(world, search.first, parallel, most, search.out, display) as job:
            try:
                search.open(job)
                search.run_trials(job, trials)
                return search.conclude(job, finalists, final_seeds)
            finally:
                job.close()
                search.release()


class _Search:
    def __init__(self, given: dict[str, Any], space: Any, display: Display) -> None:
        self._display, display.quiet = display, given.get("quiet", False)
        self._space = None if space is None else search_space.read(space)
        self._folder = RunFolder(given["out"]) if "out" in given else None
        self.out: str = given.pop("out", "")
        stored = self._folder and study_file.read(self._folder)
        if given.pop("resume", None) is False and stored:
            raise InputError(f"{self.out} already holds a search. Choose another --out.")
        has_files = self.out and (files.runs_in(Path(self.out)) or Path(self.out, BEST).exists())
        if has_files and not stored:
            raise InputError(
                f"{self.out} has runs or a {BEST}, but no search. Choose another --out."
            )
        if stored and given.get("effort") == "auto":
            del given["effort"]
        self._given = settings.merged(settings.parse(stored.settings if stored else {}), given)
        self._base = self._given
        self.first = submission({**self._given, "resume": False})

    def open(self, job: Scheduler) -> None:
        """Nothing is written until the settings and the space have proved good."""
        first = self._resolved(job, {})
        self._defaults = resolved = first.settings
        if "steps" not in resolved or resolved["eval_every"] == 0:
            raise InputError(
                "tune compares trials by their evaluations over a number of steps. Give steps, "
                "and leave eval_every out."
            )
        # These defaults would otherwise change with the settings that a trial names.
        self._base = {"algo": resolved["algo"], "steps": resolved["steps"]} | self._base
        if self._base.get("effort", "auto") == "auto":  # It would change with each trial's timing.
            self._given = self._given | {"effort": resolved["effort"]}
            self._base |= {"effort": resolved["effort"]}
        space = self._space or search_space.default(resolved)
        if self._space and "algo" not in space:
            self._resolved(job, search_space.first_point(space))
        if not (self._folder and study_file.read(self._folder)):
            self._require_one_scale(space)
        if not self.out:
            job.out = self.out = new_folder(self._given, "search")
        self._folder = folder = self._folder or RunFolder(self.out)
        folder.claim(lambda text: self._display.tell(Notice(text)), lambda: None)
        folder.remove_leftovers()
        described = _described(self._given)
        self._study = study = study_file.read(folder) or StudyFile(described, space)
        changed = settings.differing(settings.parse(described), settings.parse(study.settings))
        changed = [name for name in changed if name not in having(Trait.REMEDY)]
        if changed := changed + ["space"] * (self._space not in (None, study.space)):
            raise InputError(
                f"the search in {self.out} began with another {', '.join(changed)}, so its trials "
                "would not be comparable. Keep the old value, or choose another --out."
            )
        study.settings = described
        self._check_code(first.env_code)
        if study.trials:
            study.trials[0].settings = search_space.point_of(study.space, resolved)
        if _is_hopeless(study.trials):
            for trial in study.trials:  # The fault may have been mended.
                trial.status, trial.error = "running", None
        self._save()
        lines = [f"Searching, into {self.out}", *search_space.lines(study.space)]
        if reused := [str(trial.number) for trial in study.trials if trial.status != "running"]:
            lines.append(f"Trials that an earlier job ended are reused: {', '.join(reused)}.")
        self._display.report("\n".join(lines))

    def _require_one_scale(self, space: search_space.Space) -> None:
        varied = ", ".join(name for name in space if name.startswith("env_kwargs."))
        if varied and not {"eval_env", "eval_env_kwargs"} & self._given.keys():
            raise InputError(
                f"the space varies {varied}, so the trial whose env pays most would win, and not "
                "the best policy. Give eval_env_kwargs the values with which all are to be scored. "
                "If the scores do not depend on them, give --eval-env-kwargs {}."
            )

    def _check_code(self, code: str | None) -> None:
        """A search that has no result yet may well have been mended since."""
        study = self._study
        if any(trial.checks or trial.mean_return is not None for trial in study.trials):
            if study.env_code is None:
                text = "it cannot be checked whether the env's code has changed since this search "
                self._display.tell(Notice(text + "began. If it has, choose another --out."))
            elif study.env_code != code and not settings.trusts_edits(self._given):
                raise InputError(
                    f"the env's code has changed since the search in {self.out} began, so its "
                    "trials would not be comparable. Undo the edit, or choose another --out. "
                    + settings.HARMLESS_EDIT
                )
        study.env_code = code

    def release(self) -> None:
        if self._folder is not None:
            self._folder.release()

    def _save(self) -> None:
        self._write(study_file.NAME, self._study.dumps())

    def _write(self, name: str, data: bytes) -> None:
        assert self._folder is not None
        try:
            self._folder.write(name, data)
        except OSError as error:
            raise DiskError(
                f"cannot write {error.filename}: {error.strerror}. Free disk space, and run it "
                "again."
            ) from None

    def _settings_of(self, trial: Trial) -> dict[str, Any]:
        return search_space.applied(self._base, trial.settings if trial.number else {})

    def _resolved(self, job: Scheduler, point: Mapping[str, Any]) -> Resolved:
        task = submission({**search_space.applied(self._base, point), "resume": False})
        assert isinstance(task.request, TrainRequest)
        (asked,) = job.run(
            [Training("", replace(task, request=replace(task.request, dry_run=True)))]
        )
        if isinstance(asked.outcome, Error):
            raise asked.outcome
        assert isinstance(asked.outcome, Resolved)
        return asked.outcome

    def _training(self, name: str, trial: Trial, **more: Any) -> Training:
        # Every score gets all of its episodes, since the scores are ranked.
        episodes = Settings.of(settings.parse(self._defaults)).most_eval_episodes
        own = {"out": os.path.join(self.out, name), "eval_episodes": episodes, **more}
        return Training(name, submission({**self._settings_of(trial), **own}))

    def run_trials(self, job: Scheduler, count: int) -> None:
        trials, running = self._study.trials, dict[str, Trial]()
        every = self._given.get("eval_every", "auto")
        every = (
            max(self._defaults["steps"] // strategy.EVALUATIONS, 1) if every == "auto" else every
        )

        def started(trial: Trial) -> Training:
            training = self._training(f"trial-{trial.number}", trial, eval_every=every)
            training.watch = functools.partial(self._watch, trial, training)
            running[training.name] = trial
            return training

        def trainings() -> Iterator[Training]:
            yield from map(started, [trial for trial in trials if trial.status == "running"])
            while len(trials) < count:
                space, seed = self._study.space, self._defaults["seed"]
                if not trials:
                    trials.append(Trial(0, search_space.point_of(space, self._defaults)))
                elif (point := strategy.propose(space, trials, seed)) is not None:
                    trials.append(Trial(len(trials), point))
                else:
                    self._display.report(f"{len(trials)} trials cover every point of the space.")
                    return
                self._save()
                yield started(trials[-1])

        ended = sum(trial.status != "running" for trial in trials)
        job.overview.expect(max(count, len(trials)) - ended)
        for training in job.run(trainings()):
            self._record(job, running.pop(training.name), training)
            if len(trials) >= _HOPELESS and _is_hopeless(trials):
                raise RunError(
                    f"the first {_HOPELESS} trials all failed. One said: {trials[0].error}"
                )

    def _watch(self, trial: Trial, training: Training, event: events.Event) -> None:
        trial.env_steps = max(trial.env_steps, event.env_steps)
        rungs = strategy.RUNGS[len(trial.checks) :]
        if not (isinstance(event, events.Evaluation) and rungs and trial.status == "running"):
            return
        if event.env_steps >= rungs[0] * (self._defaults["steps"] // strategy.EVALUATIONS):
            trial.checks.append(event.mean_return)
            trial.check_excesses.append(event.excess)
            if strategy.should_prune(trial, self._study.trials):
                trial.status, trial.mean_return = "pruned", event.mean_return
                trial.excess = event.excess
                training.stop_reason = PRUNED
            self._save()

    def _record(self, job: Scheduler, trial: Trial, training: Training) -> None:
        summary = RunFolder(os.path.join(self.out, training.name)).summary() or {}
        trial.env_steps = summary.get("env_steps", trial.env_steps)
        if trial.status == "pruned":
            assert trial.mean_return is not None
            result = f"return {figure(trial.mean_return)}"
            self._display.report(f"{training.name}: pruned at step {trial.env_steps:,}, {result}")
        else:
            require_own_outcome(training)
            trial.diverged = isinstance(training.outcome, Diverged)
            job.overview.ended(training.name, training.outcome)
            trial.mean_return, trial.excess = closing_return(training), closing_excess([training])
            trial.status = "failed" if trial.mean_return is None else "finished"
            trial.error = str(training.outcome) if trial.mean_return is None else None
        self._save()

    def conclude(self, job: Scheduler, count: int, final_seeds: int) -> Study:
        first = self._defaults["seed"] + 1
        seeds = range(first, first + final_seeds)
        rows = ranked_finalists(job, self._study.trials, count, seeds, self._training, self.out)
        chosen = self._settings_of(self._study.trials[rows[0]["number"]])
        self._write(BEST, toml_file.dumps(_described(chosen)).encode())
        trials = [
            {**asdict(t), "out": os.path.join(self.out, f"trial-{t.number}")}
            for t in self._study.trials
        ]
        best = search_space.as_settings(rows[0]["settings"])
        study = Study(best, Path(self.out, BEST), trials, rows, Path(self.out))
        self._display.report(report(study, self._defaults["steps"]))
        return study


def _described(given: Mapping[str, Any]) -> dict[str, Any]:
    """Without the settings that may change when a search goes on."""
    may_change = having(Trait.COMMAND | Trait.JOB)
    return toml_file.describe({k: v for k, v in given.items() if k not in may_change})


def _is_hopeless(trials: list[Trial]) -> bool:
    """If the first trials all fail, and not by diverging, no setting will mend their fault."""
    faults = (trial.error and not trial.diverged for trial in trials[:_HOPELESS])
    return all(faults) and not any(trial.checks for trial in trials)
