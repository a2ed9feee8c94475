"""What a run starts from: its own checkpoint, or another run's networks or replay."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from learner.replay import demos
from learner.replay.origin import Origin, added_back
from learner.server import open_episodes
from learner.setup.run_spec import RunSpec
from learner.storage import changes, checkpoints
from learner.storage.checkpoints import Checkpoint, Say
from learner.storage.manifest import Manifest
from learner.updates.updater import Updater
from paramserver.core.arrays import Columns
from paramserver.core.errors import InputError
from paramserver.core.formats import files
from paramserver.core.formats.run_folder import RunFolder
from paramserver.core.spaces import observations
from paramserver.core.spaces.env_description import EnvDescription
from paramserver.core.spaces.observations import ObservationLayout

Others = dict[str, Checkpoint]


def other_runs(values: Mapping[str, Any], last: Checkpoint | None, say: Say) -> Others:
    """The checkpoints that `init_from` and `replay_from` point to, under those names.

    A run that has begun takes only a replay that it has not taken before, or its own.
    """
    found, names = {}, ["init_from", "replay_from"]
    if last is not None:
        paths = values.get("replay_from"), last.manifest.settings.get("replay_from")
        given, taken = (path and Path(path).resolve() for path in paths)
        if given == last.folder.parent.resolve():
            return {"replay_from": last}
        names = ["replay_from"] if given != taken else []
    for name in names:
        if (path := values.get(name)) is not None:
            checkpoint = checkpoints.find(Path(path), say, need_rows=name == "replay_from")
            if checkpoint is None:
                raise InputError(f"{name} needs a run with a checkpoint, and {path} has none.")
            found[name] = checkpoint
    return found


def inherited(others: Others, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that borrowed networks and rows depend on."""
    found: dict[str, Any] = {}
    for source, other in others.items():
        if source == "init_from" or "network" not in given:
            names = changes.OF_THE_NETWORKS if source == "init_from" else ("image_size",)
            found |= {k: value for k, value in other.manifest.settings.items() if k in names}
    return found


def as_stored(env: EnvDescription, last: Checkpoint | None, others: Others) -> EnvDescription:
    """The env, read as the stored networks and rows read it, whatever a new run would do."""
    for source in [last] if last else others.values():
        has_networks = source is last or source is others.get("init_from")
        env = env.read_as(source.manifest.env, readings=has_networks)
    return env


def resumed(spec: RunSpec, last: Checkpoint, others: Others, say: Say) -> dict[str, Any]:
    """What the parts of a `RunState` restore themselves from.

    It has the fields of a `Manifest`, the replay's `rows`, and whether those are `complete`.
    `sets_aside` says that the rows are another env's, and must be kept elsewhere.
    """
    old, now = last.manifest, spec.describe()
    saved = vars(old) | _scores(spec, old) | _replay(spec, last, others.get("replay_from"))
    for name in changes.changed(old.settings, now, changes.FIRST_JOB):
        say(f"{name} has no effect on a run that has already begun.")
    for name in changes.too_late(old, spec):
        say(f"the new {name} has no effect, since the run is past the steps that it applies to.")
    return saved


def _scores(spec: RunSpec, old: Manifest) -> dict[str, Any]:
    """The evaluator's and the statistics' fields, without the scores that no longer compare."""
    now = spec.describe()
    evaluator: dict[str, Any] = dict(old.referee)
    stats: dict[str, Any] = dict(old.tally)
    if changes.asks_for_more(old.settings, spec.settings):
        evaluator["winner"] = None
    differs = changes.code_changed(old, spec) or changes.changed(old.settings, now, changes.SCORING)
    if differs:
        evaluator["is_endless"] = False
        stats["history"] = stats.get("history", {}) | {"scores": []}
    # A placeholder may stand for anything. A target that was reached stays so on that doubt alone.
    if differs or (changes.unknown(now, changes.SCORING) and not evaluator.get("winner")):
        evaluator |= {"random_returns": None, "ranked": None}
        if best := evaluator.get("best"):
            evaluator |= {"best": None, "winner": None, "unscored": best["env_steps"]}
    if changes.changed(old.settings, now, changes.TRAINING_ENV):
        stats |= {"recent": [], "history": {}, "policies": []}
    return {"referee": evaluator, "tally": stats}


def _replay(spec: RunSpec, last: Checkpoint, source: Checkpoint | None) -> dict[str, Any]:
    """`source` is that of a `replay_from` which this job names."""
    old, rows = last.manifest, (_with_masks(part, spec) for part in last.rows())
    saved: dict[str, Any] = {"rows": rows, "complete": last.complete}
    if source is not None and source.folder == last.folder:
        return saved
    summary = RunFolder(str(last.folder.parent)).summary() or {}
    has_failed = summary.get("stop_reason") in ("error", "rank_lost")
    has_replay = old.segments and spec.settings.updates_per_step is not None
    if has_replay and changes.is_another_env(old, spec, has_failed):
        saved = {"rows": (), "segments": [], "complete": False, "sets_aside": True, "masked": []}
        saved["memory"] = {name: value for name, value in old.memory.items() if name != "goals"}
    if source is not None:
        saved |= {"borrowed_rows": _borrowed_rows(spec, "replay_from", source), "complete": False}
    return saved


def borrowed(spec: RunSpec, others: Others) -> dict[str, Any]:
    """As `resumed`, for a new run. It has only what the run borrows from others."""
    saved: dict[str, Any] = {}
    if source := others.get("init_from"):
        _require_fit(spec, "init_from", source)
        saved["origin"] = source.manifest.origin
    if (source := others.get("init_from")) and spec.settings.normalize_rewards:
        # Its critics' values are in the units of these statistics. Another env has its own.
        theirs, ours, names = source.manifest.settings, spec.describe(), changes.TRAINING_ENV
        if not changes.changed(theirs, ours, names) and not changes.unknown(ours, names):
            saved["memory"] = {"rewards": source.manifest.memory.get("rewards", {})}
    if (source := others.get("replay_from")) is None:
        return saved
    saved["borrowed_rows"] = _borrowed_rows(spec, "replay_from", source)
    # A borrowed replay's episodes keep their numbers, and their seeds are not used again.
    episodes = list(map(open_episodes.closed, source.manifest.episodes))
    return {**saved, "first_row": source.manifest.first_row, "episodes": episodes}


def _require_fit(spec: RunSpec, name: str, source: Checkpoint) -> None:
    if problem := changes.misfit(source.manifest, spec):
        path = getattr(spec.settings, name)
        raise InputError(f"{name} {path} does not fit {spec.env.name}, where {problem}.")


def _borrowed_rows(spec: RunSpec, name: str, source: Checkpoint) -> Iterator[Columns]:
    """Another run's replay, as this run's explorers would have sent it."""
    _require_fit(spec, name, source)
    theirs = ObservationLayout(*source.manifest.spaces).leaves

    def converted(rows: Columns) -> Columns:
        rows = added_back(_with_masks(rows, spec), source.manifest.origin)
        # PPO stores its draws, which the env got clipped. A carry means nothing to other weights.
        rows["action"] = spec.actions.clipped(rows["action"])
        rows.pop("carry", None)
        for old, new in zip(theirs, spec.layout.leaves, strict=True):
            for column in () if new.column == "vector" else (new.column, f"next_{new.column}"):
                images = observations.fitted(rows[column], 1, *new.image_shape[:2])
                if new.levels != old.levels:
                    images = np.rint(images * np.float32(new.levels / old.levels))
                rows[column] = images
        return rows

    return map(converted, source.rows())


def _with_masks(rows: Columns, spec: RunSpec) -> Columns:
    """Rows that were collected without obeying the mask in their observations still hold it."""
    leaves = spec.layout.under([spec.env.mask_key])
    is_whole = leaves and sum(leaf.space.size for leaf in leaves) == spec.actions.choices
    if "mask" in rows or spec.separate or not is_whole:
        return rows
    for prefix in ("", "next_"):
        mask = np.hstack([rows[f"{prefix}vector"][:, leaf.span] != 0 for leaf in leaves])
        rows = {f"{prefix}mask": mask | ~spec.actions.playable(mask)[:, None], **rows}
    return rows


def require_masks(source: Checkpoint, spec: RunSpec) -> None:
    if any("mask" not in _with_masks(rows, spec) for rows in itertools.islice(source.rows(), 1)):
        raise InputError(
            f"the env has action masks, but the replay in {source.folder.parent} has none. "
            "Leave replay_from out, or collect that replay with masks."
        )


def load_networks(updater: Updater, spec: RunSpec, source: Checkpoint, whole: bool) -> None:
    """`whole` also takes the optimisers and the counters."""
    problem = updater.restore(source.manifest.state, networks_only=not whole)
    before = source.manifest.settings
    if before.get("activation_fn") != spec.settings.activation_fn:
        problem = "activation_fn differs"
    if problem:
        names = ("algo", *changes.OF_THE_NETWORKS)
        named = ", ".join(f"{name} = {before[name]}" for name in names if name in before)
        raise InputError(
            f"the networks in {source.folder.parent} do not fit this run: {problem}. "
            f"They were made with {named}."
        )


def load_demos(
    spec: RunSpec, last: Checkpoint | None, masked: bool, origin: Origin, say: Say
) -> dict[str, Any]:
    """The rows as `demos`, and `demos_are_new` if the run's folder has no copy of them yet."""
    if (source := spec.settings.demos) is None:
        return {}
    lost = None
    if last and last.manifest.settings.get("demos") == source:
        try:
            return {"demos": checkpoints.read_rows(last.folder / checkpoints.DEMOS)}
        except files.DamagedFileError:
            lost = f"{last.folder / checkpoints.DEMOS} is damaged or missing"
    try:
        rows = demos.read(source, spec.layout, spec.actions, masked, spec.env.mask_key)
    except InputError as error:
        raise InputError(f"{lost}, and {error} Or add --unset demos.") if lost else error from None
    if lost:
        say(f"{lost}, so the demonstrations were read again from {source}.")
    return {"demos": origin.subtract(rows), "demos_are_new": True}
