"""Whether a stored run needs nothing more, so that its result stands."""

from typing import Any

from learner.storage import changes
from learner.storage.checkpoints import Checkpoint, Say
from paramserver.core.comm.client_protocol import TrainRequest
from paramserver.core.config import settings
from paramserver.core.config.declarations import FIELDS, having
from paramserver.core.config.run_plan import RunPlan
from paramserver.core.config.traits import Trait
from paramserver.core.errors import FolderError
from paramserver.core.formats.run_folder import RunFolder


def summary_if_ended(
    folder: RunFolder, last: Checkpoint | None, plan: RunPlan, request: TrainRequest, say: Say
) -> dict[str, Any] | None:
    """None for a run that goes on. It refuses a run that cannot."""
    summary, given = folder.summary() or {}, request.given
    if last is not None:
        changes.require_resumable(last.manifest.plan, plan, folder.name)
        if summary.get("status") == "finished":
            changes.require_room(last.manifest, plan, folder.name)
    before = last.manifest.plan.values if last else request.stored
    has_ended = summary.get("status") in ("finished", "target_reached")
    if not has_ended or changes.asks_for_more(before, plan):
        if last is None:
            folder.require_no_files()
        return None
    if last is not None:
        is_one_of_several = request.job.trainings_on_host is not None
        _compare_envs(last.manifest.plan, plan, folder.name, is_one_of_several, say)
    names = given.keys() - {*having(Trait.COMMAND), "explorers"}
    names |= {settings.proper_name(entry.partition(".")[0]) for entry in given.get("unset", ())}
    if late := settings.changed(before, plan.values | given, names & FIELDS.keys()):
        say(f"the new {', '.join(late)} has no effect, since the run has ended.")
    return summary


def _compare_envs(old: RunPlan, new: RunPlan, out: str, is_one_of_several: bool, say: Say) -> None:
    """The result of one of several trainings is averaged and ranked with the others'."""
    named = ", ".join(changes.changed(old, new, Trait.ENVS))
    is_edited = not named and changes.code_changed(old, new)
    if not is_one_of_several:
        if is_edited:
            say("the env's code has changed since this run ended.")
    elif named or is_edited:
        what = named or "version of the env's code"
        harmless = f" {settings.HARMLESS_EDIT}" if is_edited else ""
        raise FolderError(
            f"{out} holds a run that ended with another {what}, so its result cannot be mixed "
            f"with new ones. Move it away to train it again, or choose another --out.{harmless}"
        )
    elif old.env.code is None:
        say("it cannot be checked whether the env's code has changed since this run.")
