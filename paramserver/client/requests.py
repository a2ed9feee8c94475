"""Turns what a user asks for into a request that rank 0 can take."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from paramserver import presets
from paramserver.client import contestants, packing
from paramserver.core.comm.client_protocol import CheckRequest, Request, ScoreRequest, TrainRequest
from paramserver.core.config import parsers, settings, stored_run, toml_file
from paramserver.core.config.declarations import EPISODES, KEYWORDS, Settings, having
from paramserver.core.config.settings import UNSAVED
from paramserver.core.config.traits import Trait
from paramserver.core.errors import InputError
from paramserver.core.formats.files import CONFIG
from paramserver.core.policy.matchup import Matchup

_NO_ENV = "no env is given. Name one, as in --env Pendulum-v1."


@dataclasses.dataclass(frozen=True)
class Submission:
    """`explorers` is what the user asked for, and `usual` what the run had before, if anything."""

    request: Request
    explorers: int | None
    usual: int | None = None
    callbacks: tuple[Callable[[Any], object], ...] = ()
    render: bool = False
    max_relaunches: int = 0
    notices: tuple[str, ...] = ()
    quiet: bool = False


def training(keywords: Mapping[str, Any], file: Any = None) -> Submission:
    given = settings.parse(keywords)
    unset, filed, stored = given.get("unset", ()), {}, {}
    if file is not None:
        filed = read_config(file)
        unset = unset or filed.get("unset", ())
    if (command := {**filed, **given}).get("resume"):
        if "out" not in command:
            raise InputError("resume needs out, the folder of the run to start or to continue.")
        stored = stored_run.read(Path(command["out"]))
        # The run's own config.toml has placeholders for some values that its checkpoint holds.
        filed = {k: v for k, v in filed.items() if not (v == UNSAVED and k in stored)}
    before = settings.merged(stored, filed)
    notices = _not_set(before, unset)
    unset = (*unset, *_replaced(before, given))
    given = settings.merged(settings.without(filed, unset), given)
    stored = settings.without(stored, unset)
    both = settings.merged(stored, given)
    given = {name: both[name] for name in given}
    if "env" not in both:
        require_no_env_needed(both, given)
    _require_code(both)

    run = Settings(**both)
    recipe = eval_recipe = None
    if "env" in both:
        recipe = eval_recipe = packing.recipe(
            run.env, run.env_kwargs, run.max_episode_steps, run.self_play
        )
    opponent = contestants.opponent("eval_opponent", run.eval_opponent)
    if (run.eval_env, run.eval_env_kwargs, opponent) != (None, None, None) or run.self_play:
        eval_recipe = packing.recipe(
            *_evaluation_env(run), run.max_episode_steps, opponent is not None
        )
    callbacks = packing.callbacks(run.callback)
    preset_name, preset = presets.find(run.env if run.presets else None)
    request = TrainRequest(
        job=packing.job(run, recipe, eval_recipe),
        given=toml_file.describe(given),
        stored=toml_file.describe(stored),
        preset=preset,
        listening=bool(callbacks) or run.render,
        preset_name=preset_name,
        code=packing.code(given),
        opponent=opponent,
        controller=contestants.controller(run.controller),
    )
    notices += [
        f"{name} has a value that cannot be stored, so resuming or scoring this run needs it "
        "again. Python's own numbers, text, None, and lists, tuples and dicts of them are stored."
        for name in settings.unsaved(settings.parse({k: request.given.get(k) for k in KEYWORDS}))
    ]
    return Submission(
        request,
        explorers=given.get("explorers"),
        usual=stored.get("explorers") if recipe else 1,
        callbacks=callbacks,
        render=run.render,
        max_relaunches=run.max_relaunches,
        notices=tuple(notices),
        quiet=run.quiet,
    )


def scoring(
    source: Any,
    /,
    best: bool = False,
    last: bool = False,
    episodes: Any = 100,
    opponent: Any = None,
    **keywords: Any,
) -> Submission:
    given, self_play = settings.parse(keywords), False
    if others := given.keys() - {*having(Trait.PLAYED), "explorers", "seed", "unset"}:
        raise InputError(f"{min(others)} is a setting of training, not of scoring. Leave it out.")
    ours, folder = contestants.contestant("the policy", source, best, last), _run_folder(source)
    stored: dict[str, Any] = {}
    notices: tuple[str, ...] = ()
    if folder is not None and (trained := stored_run.read(folder)):
        if edited := stored_run.compare_config(folder, trained)[0]:
            names = ", ".join(edited)
            notices = (f"the edits of {names} in {folder / CONFIG} have no effect. Use flags.",)
        run = Settings(**trained)
        stored = {name: getattr(run, name) for name in having(Trait.PLAYED)}
        if opponent is None or not run.self_play or run.eval_env is None:  # That has its own.
            stored["env"], stored["env_kwargs"] = _evaluation_env(run)
        named = toml_file.describe(given).get("env", stored["env"])
        if UNSAVED not in (named, stored["env"]) and named != stored["env"]:
            stored = {}  # Another env has no use for this one's arguments.
        elif named == UNSAVED != stored["env"]:
            stored["env_kwargs"] = None  # A lambda brings its own.
        self_play = run.self_play
        opponent = run.eval_opponent if opponent is None and stored else opponent
    notices += (*_not_set(stored, given.get("unset", ())),)
    both = settings.merged(settings.without(stored, given.get("unset", ())), given)
    if both.get("env") is None:
        raise InputError("a policy alone does not name its env. Give one, as in --env Pendulum-v1.")
    _require_code(both)
    run = Settings(**both)
    job = packing.job(
        run,
        None,
        packing.recipe(run.env, run.env_kwargs, run.max_episode_steps, opponent is not None),
    )
    count = settings.checked("episodes", EPISODES, episodes)
    matchup = Matchup(ours, contestants.opponent("opponent", opponent), run.info_keys)
    request = ScoreRequest(job, matchup, count, self_play, limits=run.limits or {})
    return Submission(request, given.get("explorers"), notices=notices)


def checking_env(keywords: Mapping[str, Any], file: Any) -> Submission:
    """Of the settings of a training, it leaves out those that would write or hide a failure."""
    given = with_config(keywords, file)
    task = training(settings.without(given, ("out", "resume", "max_env_restarts", "callback")))
    if not isinstance(task.request, TrainRequest) or task.request.job.recipe is None:
        raise InputError(_NO_ENV)
    request = dataclasses.replace(task.request, checks_env=True)
    return Submission(request, given.get("explorers"), usual=1)


def checking_cluster() -> Submission:
    return Submission(CheckRequest(packing.job(Settings(), None, None)), None)


def require_no_env_needed(both: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """For a run without an env. `both` are its stored and its `given` settings together."""
    if "demos" not in both:
        missing = f"{given['out']} holds no run to resume, and " if given.get("resume") else ""
        raise InputError(missing + _NO_ENV)
    if both.get("steps") != 0:
        raise InputError("no env is given. Name one, or add --steps 0 to learn from demos alone.")
    of_envs = (*having(Trait.ENVS), "controller", "eval_opponent", "self_play", "render")
    if needing := [name for name in (*of_envs, "eval_every") if both.get(name)]:
        raise InputError(f"{needing[0]} needs an env. Name one, or leave {needing[0]} out.")


def _run_folder(source: Any) -> Path | None:
    is_path = isinstance(source, str | os.PathLike) and os.path.isdir(os.path.expanduser(source))
    return Path(source).expanduser() if is_path else None


def _require_code(given: Mapping[str, Any]) -> None:
    if names := " and ".join(settings.unsaved(given)):
        raise settings.not_stored(names)


def _not_set(values: Mapping[str, Any], unset: Iterable[str]) -> list[str]:
    return [
        f"unset has {entry}, which was not set."
        for entry in unset
        if settings.proper_name(entry) != settings.ENV_CODE
        and not settings.differing(values, settings.without(values, [entry]))
    ]


def read_config(file: Any) -> dict[str, Any]:
    return toml_file.read(Path(settings.checked("config", parsers.path, file)))


def with_config(given: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """The parsed settings, over those of the file."""
    if config is None:
        return settings.parse(given)
    return over(read_config(config), settings.parse(given))


def over(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The parsed settings `given`, over a file's or shared ones, as `training` puts them."""
    dropped = (*given.get("unset", ()), *_replaced(earlier, given))
    return settings.merged(settings.without(earlier, dropped), given)


def _replaced(before: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """Keyword arguments are not merged if they are empty, or come with another env or algo."""
    named = toml_file.describe({name: given.get(name) for name in ("env", "eval_env", "algo")})
    owners = settings.differing({k: v for k, v in named.items() if k in before}, before)
    return [
        name
        for name in KEYWORDS
        if name in given and (not given[name] or name.removesuffix("_kwargs") in owners)
    ]


def _evaluation_env(run: Settings) -> tuple[Any, Any]:
    """`eval_env_kwargs` change `env_kwargs`, unless they are for another env."""
    if run.eval_env is not None:
        return run.eval_env, run.eval_env_kwargs
    parts: list[Any] = [run.env_kwargs or {}, run.eval_env_kwargs or {}]
    return run.env, UNSAVED if UNSAVED in parts else {**parts[0], **parts[1]}
