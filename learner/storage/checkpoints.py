"""Reads checkpoints: immutable segments of the replay, and the manifest that commits them."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from learner.replay import ring
from learner.storage.manifest import Manifest, Segment, manifest_name
from paramserver.core.arrays import Columns
from paramserver.core.config import stored_run
from paramserver.core.errors import InputError
from paramserver.core.formats import files, from_dict
from paramserver.core.formats.files import CHECKPOINTS

# Gives the user a notice.
Say = Callable[[str], None]


@dataclass(frozen=True)
class Checkpoint:
    """The checkpoint to go on from. `whole` lists its segments that can be read."""

    folder: Path
    number: int
    manifest: Manifest
    whole: list[Segment]

    @property
    def complete(self) -> bool:
        return self.whole == self.manifest.segments

    def rows(self) -> Iterator[Columns]:
        for segment in self.whole:
            skipped = max(self.manifest.parts.replay.first_row - segment.start, 0)
            rows = read_rows(self.folder / segment.name)
            yield {name: column[skipped:] for name, column in rows.items()}


def set_aside(last: Checkpoint) -> Path:
    """Copies a checkpoint into a folder of its own, and returns that. `replay_from` can read it."""
    run = last.folder / f"before-{last.number}"
    (run / CHECKPOINTS).mkdir(parents=True, exist_ok=True)
    for name in (*(part.name for part in last.whole), manifest_name(last.number)):
        try:
            (run / CHECKPOINTS / name).unlink(missing_ok=True)
            (run / CHECKPOINTS / name).hardlink_to(last.folder / name)
        except OSError:  # Some file systems have no hard links.
            shutil.copyfile(last.folder / name, run / CHECKPOINTS / name)
    return run


def read_rows(path: Path) -> Columns:
    content = files.read("segment", path)
    with files.reading(path, "segment"):
        rows = ring.expand(content)
        if len({len(column) for column in rows.values()}) != 1:
            raise ValueError("its columns differ in length")
        return rows


def find(run: Path, say: Say, need_rows: bool = True) -> Checkpoint | None:
    """The newest whole checkpoint, or else the newest whose manifest can be read."""
    folder, partial, problems = run / CHECKPOINTS, None, []
    for number, path in files.manifests(run):
        try:
            content = files.read("checkpoint", path)
            with files.reading(path, "checkpoint"):
                manifest = from_dict.build(Manifest, content)
                stored_run.parse(manifest.plan.values)
                paths = {part: folder / part.name for part in manifest.segments}
        except files.DamagedFileError:
            problems.append(f"{path} is damaged")
            continue
        bad = [part for part, file in paths.items() if need_rows and not _is_sound(file, part)]
        saved = Checkpoint(folder, number, manifest, [part for part in paths if part not in bad])
        if not bad:
            if problems:
                say(f"{problems[0]}. Using the checkpoint before, of step {manifest.steps:,}.")
            return saved
        problems.append(f"{paths[bad[0]]} is damaged or missing")
        lost = sum(part.end - max(part.start, manifest.parts.replay.first_row) for part in bad)
        loss = f"{problems[-1]}, so {lost:,} transitions of the replay are lost"
        partial = partial or (saved, loss)
    if partial is not None:
        say(f"{partial[1]}. All else is whole, as of step {partial[0].manifest.steps:,}.")
        return partial[0]
    if problems:
        raise InputError(
            f"{' and '.join(problems)}, so the critics and the optimisers are lost. Restore the "
            f"folder from a copy, or start a new run with another --out. {run}/policy.msgpack may "
            "still load."
        )
    return None


def _is_sound(path: Path, segment: Segment) -> bool:
    try:
        return len(read_rows(path).get("reward", ())) == segment.end - segment.start
    except files.DamagedFileError:
        return False
