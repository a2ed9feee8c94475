"""`paramserver slurm`: checks the job here, so that a typing error does not wait in the queue."""

import os
from pathlib import Path
from typing import Any

from paramserver.client import requests
from paramserver.core.config import parsers, settings
from paramserver.core.errors import InputError
from paramserver.core.formats import files
from paramserver.experiments import search_space
from paramserver.experiments.trainings import MAX_TRAININGS
from paramserver.launch import packages, slurm

_RUN_SIGNS = (files.CONFIG, files.CHECKPOINTS)
_OF_A_SEARCH = ("trials", "space", "parallel", "finalists", "final_seeds")


def command(
    submit: bool,
    nodes: str | None,
    tasks: str | None,
    cores_per_explorer: str | None,
    time: str | None,
    sbatch: list[str],
    setup: list[str],
    seeds: list[str],
    script: list[str] | None,
    **flags: Any,
) -> str:
    """The script, or what sbatch says of it. `flags` are those of `train`, as they were typed."""
    named = {"nodes": nodes, "ntasks": tasks, "time": time}
    if cores_per_explorer is not None:
        cores = settings.checked("cores_per_explorer", parsers.integer(1), cores_per_explorer)
        named["cpus-per-task"] = str(cores)
    options: dict[str, str | None] = {name: value for name, value in named.items() if value}
    for word in sbatch:
        name, equals, value = word.removeprefix("--").partition("=")
        options[name] = value if equals else None
    flags = {name: value for name, value in flags.items() if value is not None}
    numbers = settings.seeds(seeds, flags.get("seed"))
    if script is None:
        search = _search({name: flags.pop(name) for name in _OF_A_SEARCH if name in flags}, numbers)
        given, words = _checked(flags), _arguments("tune" if search else "train", flags | search)
        sized = _sized(options, given, int(search.get("parallel", 1)))
        text = slurm.job(sized, setup, words, given["out"], numbers)
    else:
        text = slurm.job(options, setup, _script(script, flags), None, numbers)
    return slurm.submit(text) if submit else text.rstrip()


def _script(words: list[str], flags: dict[str, Any]) -> list[str]:
    if flags:
        raise InputError(f"--script takes no setting such as {min(flags)}. Set it in the script.")
    if not words or not os.path.isfile(words[0]):
        raise InputError(
            f"--script needs a Python file, and {' '.join(words[:1])!r} is not a file."
        )
    return [os.path.abspath(words[0]), *words[1:]]


def _search(given: dict[str, Any], seeds: list[int]) -> dict[str, Any]:
    if given and (seeds or "trials" not in given):
        raise InputError(
            f"--{min(given).replace('_', '-')} is for a search, which needs --trials and takes no "
            "--seeds. Here, --seeds makes a job array."
        )
    for name in given.keys() - {"space"}:
        given[name] = settings.checked(name, parsers.integer(1, MAX_TRAININGS), given[name])
    if "space" in given:
        search_space.read(given["space"])
    return given


def _checked(flags: dict[str, Any]) -> dict[str, Any]:
    typed = {name: value for name, value in flags.items() if name != "config"}
    given = requests.with_config(typed, flags.get("config"))
    if "out" not in given:
        raise InputError("a batch job needs --out, so that it finds its run again when requeued.")
    out = Path(given["out"])
    if "env" not in given and not any(any(out.glob(f"**/{name}")) for name in _RUN_SIGNS):
        requests.require_no_env_needed(given, given)
    if given.get("render") or given.get("resume") is False:
        raise InputError("a batch job has no screen and always resumes. Omit render and resume.")
    if "algo" in given:
        packages.load("learner")
        from learner.setup.user_code import require_known

        require_known(given["algo"])
    return given


def _sized(
    options: dict[str, str | None], given: dict[str, Any], groups: int
) -> dict[str, str | None]:
    """Left alone, SLURM starts one task on each node."""
    learners, tasks = given.get("learners", 1), options.get("ntasks") or ""
    if tasks.isdigit() and int(tasks) <= learners > 1:
        raise InputError(
            f"{tasks} tasks leave no explorer beside {learners} learners. Raise --tasks."
        )
    if tasks.isdigit() and groups > 1 and int(tasks) < groups * (learners + 1):
        raise InputError(
            f"{groups} trainings at a time need {groups * (learners + 1)} tasks. Raise --tasks."
        )
    counted = any(name.startswith("ntasks") for name in options)
    if counted or ("nodes" in options and "explorers" not in given and groups == 1):
        return options
    return {**options, "ntasks": str(groups * (learners + given.get("explorers", 1)))}


def _arguments(command: str, flags: dict[str, Any]) -> list[str]:
    arguments = ["-m", "paramserver", command, "--resume"]
    for name, value in flags.items():
        if name not in ("out", "resume"):
            words = value if isinstance(value, list) else [value]
            arguments += [f"--{name.replace('_', '-')}={word}" for word in words]
    return arguments
