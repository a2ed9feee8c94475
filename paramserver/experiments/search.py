"""A search for good settings: trials, of which poor ones end early, and then finalists."""

import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

from paramserver.api import reported
from paramserver.client.display import Display
from paramserver.core import events
from paramserver.core.comm.client_protocol import PRUNED, Notice, Resolved, TrainRequest
from paramserver.core.config import parsers, settings, toml_file
from paramserver.core.config.settings import Code
from paramserver.core.errors import Error, InputError, RunError
from paramserver.core.formats import files
from paramserver.core.formats.run_folder import RunFolder
from paramserver.core.score import figure
from paramserver.experiments import many, search_space, strategy, study_file
from paramserver.experiments.finalists import closing_return, ranked_finalists
from paramserver.experiments.scheduler import Scheduler, Training
from paramserver.experiments.study import Study, report
from paramserver.experiments.study_file import StudyFile, Trial
from paramserver.keywords import StrPath
from paramserver.keywords import Training as Keywords
from paramserver.launch import rank

BEST = "best.toml"
# These may change when a search goes on.
_OF_THE_JOB = (*settings.OF_THE_COMMAND, "explorers", "device", "callback", "checkpoint_seconds")
# These too, and they are kept.
_REMEDIES = ("isolate_envs", "max_env_restarts", "max_relaunches", "env_timeout")
# Errors of the folder or the disk, which say nothing of a trial's settings.
_NOT_THE_TRIALS = (" is in use by ", "cannot write ")
_HOPELESS = 3


def tune(
    env: Code | None = None,
    *,
    trials: int = 30,
    parallel: int | None = None,
    space: StrPath | Mapping[str, Any] | None = None,
    finalists: int = 3,
    final_seeds: int = 3,
    config: StrPath | None = None,
    **given: Unpack[Keywords],
) -> Study:
    """Searches `space`, or the algorithm's default one, with `parallel` trainings at a time.

    The first trial has the `given` settings as they are. The best `finalists` are then trained on
    `final_seeds` new seeds each. Called again with the same `out`, it goes on where it was stopped.
    """
    world, display = rank.enter(), Display()
    with reported(display):
        counts = {"trials": trials, "finalists": finalists, "final_seeds": final_seeds}
        count = parsers.integer(1, many.MAX_TRAININGS)
        trials, finalists, final_seeds = (settings.checked(k, count, v) for k, v in counts.items())
        strategy.require_optuna()
        search = _Search(many.with_config({"env": env, **given}, config), space, display)
        most = max(trials, min(finalists, trials) * final_seeds)
        with many.scheduling(world, search.first, parallel, most, search.out, display) as job:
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
        self._given = settings.merged(settings.parse(stored.settings if stored else {}), given)
        self._base = self._given
        self.first = many.submission({**self._given, "resume": False})

    def open(self, job: Scheduler) -> None:
        """Nothing is written until the settings and the space have proved good."""
        self._defaults = resolved = self._resolved(job, {})
        if "steps" not in resolved or resolved["eval_every"] == 0:
            raise InputError(
                "tune compares trials by their evaluations over a number of steps. Give steps, "
                "and leave eval_every out."
            )
        # These defaults would otherwise change with the settings that a trial names.
        self._base = {"algo": resolved["algo"], "steps": resolved["steps"]} | self._base
        space = self._space or search_space.default(resolved)
        if self._space and "algo" not in space:
            self._resolved(job, search_space.first_point(space))
        if not self.out:
            job.out = self.out = many.new_folder(self._given, "search")
        self._folder = folder = self._folder or RunFolder(self.out)
        folder.claim(lambda text: self._display.tell(Notice(text)), lambda: None)
        folder.remove_leftovers()
        described = toml_file.describe(
            {k: v for k, v in self._given.items() if k not in _OF_THE_JOB}
        )
        self._study = study = study_file.read(folder) or StudyFile(described, space)
        changed = settings.differing(settings.parse(described), settings.parse(study.settings))
        changed = [name for name in changed if name not in _REMEDIES]
        if changed := changed + ["space"] * (self._space not in (None, study.space)):
            raise InputError(
                f"the search in {self.out} began with another {', '.join(changed)}, so its trials "
                "would not be comparable. Keep the old value, or choose another --out."
            )
        study.settings = described
        if _is_hopeless(study.trials):
            for trial in study.trials:  # The fault may have been mended.
                trial.status, trial.error = "running", None
        self._save()
        lines = [f"Searching, into {self.out}", *search_space.lines(study.space)]
        self._display.report("\n".join(lines))
        varied = [name for name in study.space if name.startswith("env_kwargs.")]
        if varied and not {"eval_env", "eval_env_kwargs"} & self._given.keys():
            text = f"each trial is scored with its own {', '.join(varied)}. If that changes the "
            self._display.tell(Notice(text + "rewards, fix it for scoring with eval_env_kwargs."))

    def release(self) -> None:
        if self._folder is not None:
            self._folder.release()

    def _save(self) -> None:
        assert self._folder is not None
        try:
            self._study.save(self._folder)
        except OSError as error:
            raise RunError(
                f"cannot write {error.filename}: {error.strerror}. Free disk space, and run it "
                "again."
            ) from None

    def _at(self, point: Mapping[str, Any]) -> dict[str, Any]:
        return settings.merged(self._base, settings.parse(search_space.as_settings(point)))

    def _resolved(self, job: Scheduler, point: Mapping[str, Any]) -> dict[str, Any]:
        task = many.submission({**self._at(point), "resume": False})
        assert isinstance(task.request, TrainRequest)
        (asked,) = job.run(
            [Training("", replace(task, request=replace(task.request, dry_run=True)))]
        )
        if isinstance(asked.outcome, Error):
            raise asked.outcome
        assert isinstance(asked.outcome, Resolved)
        return asked.outcome.settings

    def _training(self, name: str, point: Mapping[str, Any], **more: Any) -> Training:
        own = {"out": os.path.join(self.out, name), **more}
        return Training(name, many.submission({**self._at(point), **own}))

    def run_trials(self, job: Scheduler, count: int) -> None:
        trials, running = self._study.trials, dict[str, Trial]()
        every = self._given.get("eval_every", "auto")
        every = (
            max(self._defaults["steps"] // strategy.EVALUATIONS, 1) if every == "auto" else every
        )

        def started(trial: Trial) -> Training:
            training = self._training(f"trial-{trial.number}", trial.settings, eval_every=every)
            training.watch = functools.partial(self._watch, trial, training)
            running[training.name] = trial
            return training

        def trainings() -> Iterator[Training]:
            yield from map(started, [trial for trial in trials if trial.status == "running"])
            while len(trials) < count:
                seed = self._defaults["seed"]
                point = strategy.propose(self._study.space, trials, seed) if trials else {}
                trials.append(Trial(len(trials), point))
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
            if strategy.should_prune(trial, self._study.trials):
                trial.status, trial.mean_return = "pruned", event.mean_return
                training.stop_reason = PRUNED
            self._save()

    def _record(self, job: Scheduler, trial: Trial, training: Training) -> None:
        summary = RunFolder(os.path.join(self.out, training.name)).summary() or {}
        trial.env_steps = summary.get("env_steps", trial.env_steps)
        if trial.status == "pruned":
            assert trial.mean_return is not None
            result = f"return {figure(trial.mean_return)}"
            self._display.report(f"{training.name}: pruned at step {trial.env_steps:,}, {result}")
        elif isinstance(error := training.outcome, Error) and any(
            words in str(error) for words in _NOT_THE_TRIALS
        ):
            raise error
        else:
            job.overview.ended(training.name, training.outcome)
            trial.mean_return = closing_return(training)
            trial.status = "failed" if trial.mean_return is None else "finished"
            trial.error = str(training.outcome) if trial.mean_return is None else None
        self._save()

    def conclude(self, job: Scheduler, count: int, final_seeds: int) -> Study:
        first = self._defaults["seed"] + 1
        seeds = range(first, first + final_seeds)
        rows = ranked_finalists(job, self._study.trials, count, seeds, self._training, self.out)
        chosen = self._at(rows[0]["settings"])
        kept = {name: value for name, value in chosen.items() if name not in _OF_THE_JOB}
        assert self._folder is not None
        self._folder.write(BEST, toml_file.dumps(toml_file.describe(kept)).encode())
        trials = [
            {**asdict(t), "out": os.path.join(self.out, f"trial-{t.number}")}
            for t in self._study.trials
        ]
        best = search_space.as_settings(rows[0]["settings"])
        study = Study(best, Path(self.out, BEST), trials, rows, Path(self.out))
        self._display.report(report(study, self._defaults["steps"]))
        return study


def _is_hopeless(trials: list[Trial]) -> bool:
    """If the first trials all fail, and not by diverging, no setting will mend their fault."""
    faults = (
        trial.error and "training diverged" not in trial.error for trial in trials[:_HOPELESS]
    )
    return all(faults) and not any(trial.checks for trial in trials)
