"""A run's own copy of its demonstrations, so that it resumes without their files."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from learner.demos import reader
from learner.demos.reader import Demos
from learner.demos.source import Counts
from learner.replay import ring
from learner.replay.origin import Origin
from learner.storage import changes, checkpoints, stored_rows
from learner.storage.checkpoints import Checkpoint, Say
from learner.storage.sources import Sources
from paramserver.core.arrays import Columns
from paramserver.core.config import settings
from paramserver.core.config.run_plan import RunPlan
from paramserver.core.errors import InputError
from paramserver.core.formats import files
from paramserver.core.formats.files import CHECKPOINTS
from paramserver.core.formats.run_folder import RunFolder

_FILE_BYTES = 16 * 2**20


def _name(number: int) -> str:
    return f"demos-{number}.msgpack" if number else "demos.msgpack"


def write(folder: RunFolder, demos: ring.Ring) -> None:
    for path in (folder.path / CHECKPOINTS).glob("demos*.msgpack"):
        path.unlink()
    size = max(_FILE_BYTES // ring.row_bytes(demos.schema), 1)
    for number, first in enumerate(range(0, len(demos), size)):
        rows = demos.export(first, min(first + size, len(demos)))
        folder.write(f"{CHECKPOINTS}/{_name(number)}", files.seal("segment", rows))


def _pieces(source: Checkpoint) -> Iterator[Columns]:
    number = count = 0
    while not number or count < source.manifest.demo_rows:
        yield (rows := checkpoints.read_rows(source.folder / _name(number)))
        number, count = number + 1, count + len(rows["reward"])


def find(plan: RunPlan, sources: Sources, origin: Origin, masked: bool, say: Say) -> Demos | None:
    """From the copy of this run or of `init_from`, or else from their files."""
    if plan.settings.demos is None:
        return None
    source, lost = sources.last or sources.init_from, None
    names = ("demos", "demo_columns")
    is_kept = sources.last or (source and source.manifest.plan.settings.is_offline)
    is_kept = is_kept and source and not changes.uncounted_cost(source.manifest.plan, plan)
    if source and is_kept and not settings.changed(source.manifest.plan.values, plan.values, names):
        try:  # Damage must show before the replay has taken any piece, and RAM holds only one.
            count = sum(len(rows["reward"]) for rows in _pieces(source))
        except files.DamagedFileError:
            lost = f"the copy {Path(source.folder, _name(0))} is damaged or missing"
        else:
            if source is sources.last:
                return Demos.of(_pieces(source), count, Counts(), is_new=False)
            pieces = map(origin.subtract, stored_rows.borrowed(source, _pieces(source), plan))
            return Demos.of(pieces, count, Counts(), is_new=True)
    try:
        demos = reader.read(plan.settings, plan.policies[0], masked)
    except InputError as error:
        raise InputError(f"{lost}, and {error} Or add --unset demos.") if lost else error from None
    if lost:
        paths = ", ".join(reader.paths(plan.settings))
        say(f"{lost}, so the demonstrations were read again from {paths}.")
    return replace(demos, pieces=map(origin.subtract, demos.pieces))
