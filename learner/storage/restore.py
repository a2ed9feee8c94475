"""What a run starts from: its own checkpoint, or another run's networks or replay."""

from pathlib import Path
from typing import Any

from learner.replay import demos, ring
from learner.server import open_episodes
from learner.setup.run_spec import RunSpec
from learner.storage import checkpoints
from learner.storage.checkpoints import Checkpoint, Manifest, Say
from learner.updates.updater import Updater
from paramserver.core.config import settings
from paramserver.core.errors import InputError
from paramserver.core.spaces.observations import ObservationLayout
from paramserver.core.spaces.space import difference, label

# The saved networks and rows depend on these, and on the settings of the observations.
_FIXED = ("algo", "net_arch", "activation_fn", "layer_norm", "critic_observation_keys", "her")
_LIMITS = ("steps", "max_seconds", "stop_at_return", "stop_at_success")


def require_resumable(manifest: Manifest, spec: RunSpec, out: str) -> None:
    before = settings.Settings(**settings.parse(manifest.settings))
    for name in (*_FIXED, *sorted(settings.OF_THE_INPUTS)):
        if (old := getattr(before, name)) != (new := getattr(spec.settings, name)):
            raise InputError(
                f"the run in {out} has {name} = {old}, and cannot go on with {new}. Leave {name} "
                "out, or start a new run in another out."
            )
    if problem := _misfit(manifest, spec):
        raise InputError(
            f"the run in {out} cannot go on in {spec.env.name}, where {problem}. Use the env that "
            "it was trained on, or start a new run in another out."
        )


def require_room(manifest: Manifest, spec: RunSpec, out: str) -> None:
    """One limit is raised in vain if the other has been reached."""
    for name, used in (("steps", manifest.steps), ("max_seconds", manifest.seconds)):
        limit = getattr(spec.settings, name)
        if limit is not None and used >= limit and asks_for_more(manifest.settings, spec.settings):
            raise InputError(f"the run in {out} has used up its {name} ({limit:g}). Raise it too.")


def asks_for_more(before: dict[str, Any], now: settings.Settings) -> bool:
    limits = {name: limit for name in _LIMITS if (limit := getattr(now, name)) is not None}
    return any(limit > before.get(name, -1e300) for name, limit in limits.items())


def _misfit(manifest: Manifest, spec: RunSpec) -> str | None:
    """How the columns of this run would differ from those of the saved one."""
    old, new = ObservationLayout(*manifest.spaces).leaves, spec.layout.leaves
    if [leaf.path for leaf in old] != [leaf.path for leaf in new]:
        return f"the run reads {[leaf.name for leaf in new]}, not {[leaf.name for leaf in old]}"
    for a, b in zip(old, new, strict=True):
        if problem := difference(label("observation", a.path), a.space, b.space):
            return problem
    return difference("action", manifest.env.action_space, spec.env.action_space)


def _other_run(name: str, spec: RunSpec, say: Say) -> Checkpoint | None:
    """The checkpoint of the run that the setting `name` points to, if it is set."""
    if (path := getattr(spec.settings, name)) is None:
        return None
    saved = checkpoints.find(Path(path), say, need_rows=name == "replay_from")
    if saved is None:
        raise InputError(f"{name} needs a run folder with a checkpoint, and {path} has none.")
    if problem := _misfit(saved.manifest, spec):
        raise InputError(f"{name} {path} does not fit {spec.env.name}, where {problem}.")
    return saved


def starting_point(spec: RunSpec, last: Checkpoint | None, say: Say) -> dict[str, Any]:
    """What the parts of a `RunState` restore themselves from. It is empty for a plain new run.

    It has the fields of a `Manifest`, the replay's `rows`, and whether those are `complete`.
    """
    if last is not None:
        old = last.manifest
        saved = {**vars(old), "rows": last.rows(), "complete": last.complete}
        if asks_for_more(old.settings, spec.settings):
            saved["referee"] = {**old.referee, "winner": None}
        return saved
    if (source := _other_run("replay_from", spec, say)) is None:
        return {}
    # A borrowed replay's episodes keep their numbers, and their seeds are not used again.
    episodes = list(map(open_episodes.closed, source.manifest.episodes))
    return {"rows": source.rows(), "first_row": source.manifest.first_row, "episodes": episodes}


def load_networks(updater: Updater, spec: RunSpec, last: Checkpoint | None, say: Say) -> None:
    if (source := last or _other_run("init_from", spec, say)) is None:
        return
    problem = updater.restore(source.manifest.state, networks_only=last is None)
    before = source.manifest.settings
    if before.get("activation_fn") != spec.settings.activation_fn:
        problem = "activation_fn differs"
    if problem:
        named = ", ".join(f"{name} = {before[name]}" for name in _FIXED[:4] if name in before)
        raise InputError(
            f"the networks in {source.folder.parent} do not fit this run: {problem}. "
            f"They were made with {named}."
        )


def load_demos(spec: RunSpec, last: Checkpoint | None, columns: ring.Schema) -> dict[str, Any]:
    """The rows as `demos`, and `demos_are_new` if the run's folder has no copy of them yet."""
    if (source := spec.settings.demos) is None:
        return {}
    if last and last.manifest.settings.get("demos") == source:
        return {"demos": checkpoints.read_rows(last.folder / checkpoints.DEMOS)}
    return {"demos": demos.read(source, spec.layout, spec.actions, columns), "demos_are_new": True}
