"""Whether a stored run needs nothing more, so that its result stands."""

from typing import Any

from learner.setup.run_spec import RunSpec
from learner.storage import changes
from learner.storage.checkpoints import Checkpoint, Say
from paramserver.core.comm.client_protocol import TrainRequest
from paramserver.core.config.settings import FIELDS, HARMLESS_EDIT, OF_THE_COMMAND, proper_name
from paramserver.core.errors import FolderError
from paramserver.core.formats.run_folder import RunFolder


def summary_if_ended(
    folder: RunFolder, last: Checkpoint | None, spec: RunSpec, request: TrainRequest, say: Say
) -> dict[str, Any] | None:
    """None for a run that goes on. It refuses a run that cannot."""
    summary, given = folder.summary() or {}, request.given
    if last is not None:
        changes.require_resumable(last.manifest, spec, folder.name)
        if summary.get("status") == "finished":
            changes.require_room(last.manifest, spec, folder.name)
    before = last.manifest.settings if last else request.stored
    ended = summary.get("status") in ("finished", "target_reached")
    if ended and not changes.asks_for_more(before, spec.settings):
        if last is not None and request.job.trainings_on_host is not None:
            _require_same_env(folder, last, spec, say)
        elif last is not None and _is_edited(last, spec):
            say("the env's code has changed since this run ended.")
        names = given.keys() - {*OF_THE_COMMAND, "explorers"}
        names |= {proper_name(entry.partition(".")[0]) for entry in given.get("unset", ())}
        names &= FIELDS.keys()
        if late := changes.changed(before, {**spec.describe(), **given}, names):
            say(f"the new {', '.join(late)} has no effect, since the run has ended.")
        return summary
    if last is None:
        folder.require_no_files()
    return None


def _is_edited(last: Checkpoint, spec: RunSpec) -> bool:
    named = changes.changed(last.manifest.settings, spec.describe(), changes.ENVS)
    return not named and changes.code_changed(last.manifest, spec)


def _require_same_env(folder: RunFolder, last: Checkpoint, spec: RunSpec, say: Say) -> None:
    """The result of one of several trainings is averaged and ranked with the others'."""
    what = ", ".join(changes.changed(last.manifest.settings, spec.describe(), changes.ENVS))
    if is_edited := _is_edited(last, spec):
        what = "version of the env's code"
    if what:
        raise FolderError(
            f"{folder.name} holds a run that ended with another {what}, so its result cannot be "
            "mixed with new ones. Move it away to train it again, or choose another --out."
            + f" {HARMLESS_EDIT}"
            * is_edited
        )
    if last.manifest.env.code is None:
        say("it cannot be checked whether the env's code has changed since this run.")
