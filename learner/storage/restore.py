"""What a run starts from: its own checkpoint, or another run's networks or replay."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from learner.replay import demos, ring
from learner.server import open_episodes
from learner.setup.run_spec import RunSpec
from learner.storage import changes, checkpoints
from learner.storage.checkpoints import Checkpoint, Say
from learner.updates.updater import Updater
from paramserver.core.arrays import Columns
from paramserver.core.errors import InputError
from paramserver.core.formats import files
from paramserver.core.spaces.env_description import EnvDescription

Others = dict[str, Checkpoint]


def other_runs(values: Mapping[str, Any], say: Say) -> Others:
    """The checkpoints that `init_from` and `replay_from` point to, under those names."""
    found = {}
    for name in ("init_from", "replay_from"):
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
        leaves = [leaf for space in source.manifest.spaces for leaf in space.leaves()]
        flattened = [path for path, leaf in leaves if not leaf.is_image]
        env = replace(env, observation_space=env.observation_space.without_images(flattened))
    return replace(env, mask_key=last.manifest.env.mask_key) if last else env


def resumed(spec: RunSpec, last: Checkpoint, say: Say) -> dict[str, Any]:
    """What the parts of a `RunState` restore themselves from.

    It has the fields of a `Manifest`, the replay's `rows`, and whether those are `complete`.
    """
    old, now = last.manifest, spec.describe()
    evaluator: dict[str, Any] = dict(old.referee)
    saved = {**vars(old), "referee": evaluator, "rows": last.rows(), "complete": last.complete}
    if changes.asks_for_more(old.settings, spec.settings):
        evaluator["winner"] = None
    # A placeholder may stand for anything. A target that was reached stays so on that doubt alone.
    may_differ = changes.unknown(now, changes.SCORING) and not evaluator.get("winner")
    if may_differ or changes.changed(old.settings, now, changes.SCORING):
        evaluator["random_returns"] = None
        if best := evaluator.get("best"):
            evaluator |= {"best": None, "winner": None, "unscored": best["env_steps"]}
    if names := changes.changed(old.settings, now, changes.TRAINING_ENV):
        saved["tally"] = {**old.tally, "recent": [], "history": {}}
        if old.steps and spec.settings.updates_per_step is not None:
            say(
                f"{' and '.join(names)} changed, but the replay keeps the old env's rewards and "
                "transitions until new ones push them out. To start without them, use another "
                f"--out and --init-from {last.folder.parent}."
            )
    for name in changes.changed(old.settings, now, changes.FIRST_JOB):
        say(f"{name} has no effect on a run that has already begun.")
    for name in changes.too_late(old, spec):
        say(f"the new {name} has no effect, since the run is past the steps that it applies to.")
    return saved


def borrowed(spec: RunSpec, others: Others) -> dict[str, Any]:
    """As `resumed`, for a new run. It has only what the run borrows from others."""
    for name, other in others.items():
        if problem := changes.misfit(other.manifest, spec):
            path = getattr(spec.settings, name)
            raise InputError(f"{name} {path} does not fit {spec.env.name}, where {problem}.")
    saved = {}
    if (source := others.get("init_from")) and spec.settings.normalize_rewards:
        # Its critics' values are in the units of these statistics. Another env has its own.
        theirs, ours, names = source.manifest.settings, spec.describe(), changes.TRAINING_ENV
        if not changes.changed(theirs, ours, names) and not changes.unknown(ours, names):
            saved["memory"] = {"rewards": source.manifest.memory.get("rewards", {})}
    if (source := others.get("replay_from")) is None:
        return saved
    rows = (_with_masks(part, spec) for part in source.rows())
    # PPO stores its draws, which the env got clipped. A carry means nothing to other weights.
    rows = ({**part, "action": spec.actions.clipped(part["action"])} for part in rows)
    rows = ({name: x for name, x in part.items() if name != "carry"} for part in rows)
    # A borrowed replay's episodes keep their numbers, and their seeds are not used again.
    episodes = list(map(open_episodes.closed, source.manifest.episodes))
    return {**saved, "rows": rows, "first_row": source.manifest.first_row, "episodes": episodes}


def _with_masks(rows: Columns, spec: RunSpec) -> Columns:
    """Rows that were collected without obeying the mask in their observations still hold it."""
    for leaf in spec.layout.under([spec.env.mask_key]):
        for prefix in ("", "next_"):
            mask = rows[f"{prefix}vector"][:, leaf.span] != 0
            rows = {f"{prefix}mask": mask | ~mask.any(axis=1, keepdims=True), **rows}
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
    spec: RunSpec, last: Checkpoint | None, columns: ring.Schema, say: Say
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
        rows = demos.read(source, spec.layout, spec.actions, columns, spec.env.mask_key)
    except InputError as error:
        raise InputError(f"{lost}, and {error} Or add --unset demos.") if lost else error from None
    if lost:
        say(f"{lost}, so the demonstrations were read again from {source}.")
    return {"demos": rows, "demos_are_new": True}
