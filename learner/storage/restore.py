"""What a run starts from: its own checkpoint, or another run's networks or replay."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from learner.replay.buffer import ReplayBuffer
from learner.replay.demos import complete
from learner.setup.resolve_settings import Values
from learner.setup.run_spec import RunSpec
from learner.storage import checkpoints
from learner.storage.checkpoints import Checkpoint, Manifest
from learner.updates.updater import Updater
from paramserver.core.config import settings
from paramserver.core.errors import InputError
from paramserver.core.formats import files
from paramserver.core.spaces.observations import ObservationLayout
from paramserver.core.spaces.space import difference, label

# The saved networks and rows depend on these.
_FIXED = (
    "algo",
    "net_arch",
    "activation_fn",
    "layer_norm",
    "frame_stack",
    "normalize_observations",
    "observation_keys",
    "critic_observation_keys",
    "her",
)
_LIMITS = ("steps", "max_seconds", "stop_at_return", "stop_at_success")


def require_resumable(manifest: Manifest, plan: RunSpec, out: str) -> None:
    before = settings.Settings(**settings.parse(manifest.settings))
    for name in _FIXED:
        if (old := getattr(before, name)) != (new := getattr(plan.settings, name)):
            raise InputError(
                f"the run in {out} has {name} = {old}, and cannot go on with {new}. Leave {name} "
                "out, or start a new run in another out."
            )
    if problem := _misfit(manifest, plan):
        raise InputError(
            f"the run in {out} cannot go on in {plan.env.name}, where {problem}. Use the env that "
            "it was trained on, or start a new run in another out."
        )


def require_room(manifest: Manifest, plan: RunSpec, out: str) -> None:
    """One limit is raised in vain if the other has been reached."""
    for name, used in (("steps", manifest.steps), ("max_seconds", manifest.seconds)):
        limit = plan.values[name]
        if limit is not None and used >= limit and asks_for_more(manifest.settings, plan.values):
            raise InputError(
                f"the run in {out} has used up its {name} ({limit:g}). Raise that too."
            )


def asks_for_more(before: dict[str, Any], now: Values) -> bool:
    return any(
        now.get(name) is not None and now[name] > before.get(name, -1e300) for name in _LIMITS
    )


def _misfit(manifest: Manifest, plan: RunSpec) -> str | None:
    """How the columns of this run would differ from those of the saved one."""
    old, new = ObservationLayout(*manifest.spaces).leaves, plan.layout.leaves
    if [leaf.path for leaf in old] != [leaf.path for leaf in new]:
        return f"the run reads {[leaf.name for leaf in new]}, not {[leaf.name for leaf in old]}"
    for a, b in zip(old, new, strict=True):
        if problem := difference(label("observation", a.path), a.space, b.space):
            return problem
    return difference("action", manifest.env.action_space, plan.env.action_space)


def other_run(name: str, plan: RunSpec, say: Callable[[str], None]) -> Checkpoint | None:
    """The checkpoint of the run that the setting `name` points to, if it is set."""
    if (path := getattr(plan.settings, name)) is None:
        return None
    saved = checkpoints.find(Path(path), say, need_rows=name == "replay_from")
    if saved is None:
        raise InputError(f"{name} needs a run folder with a checkpoint, and {path} has none.")
    if problem := _misfit(saved.manifest, plan):
        raise InputError(f"{name} {path} does not fit {plan.env.name}, where {problem}.")
    return saved


def load_networks(updater: Updater, saved: Checkpoint, plan: RunSpec, borrowed: bool) -> None:
    problem = updater.restore(saved.manifest.state, networks_only=borrowed)
    before = saved.manifest.settings
    if before.get("activation_fn") != plan.settings.activation_fn:
        problem = "activation_fn differs"
    if problem:
        named = ", ".join(f"{name} = {before[name]}" for name in _FIXED[:4] if name in before)
        raise InputError(
            f"the networks in {saved.folder.parent} do not fit this run: {problem}. "
            f"They were made with {named}."
        )


def load_rows(memory: ReplayBuffer, saved: Checkpoint) -> None:
    memory.ring.start = memory.ring.end = saved.manifest.first_row
    with files.reading(saved.folder, "checkpoint"):
        for rows in saved.rows():
            memory.add(complete(rows, memory.ring.schema))
