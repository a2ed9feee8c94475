"""Checkpoints: immutable segments of the replay, and a manifest whose renaming commits them."""

import secrets
import shutil
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path

from learner.replay import ring
from learner.replay.buffer import ReplayBuffer
from learner.storage.manifest import Manifest, Segment
from paramserver.core.arrays import Columns
from paramserver.core.config import stored_run
from paramserver.core.errors import InputError
from paramserver.core.formats import files, from_dict
from paramserver.core.formats.files import CHECKPOINTS
from paramserver.core.formats.run_folder import Contents, RunFolder

# Gives the user a notice.
Say = Callable[[str], None]
_KEPT = 2
_SEGMENT_BYTES = 16 * 2**20
# A smaller last segment is written again with the new rows, so that slow runs leave few files.
_SMALL_BYTES = 2**20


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
    for name in (*(part.name for part in last.whole), f"state-{last.number:06d}.msgpack"):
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


class CheckpointWriter:
    """Writes checkpoints from a thread of its own, one at a time."""

    def __init__(
        self,
        folder: RunFolder,
        buffer: ReplayBuffer,
        saved: Checkpoint | None,
        keeps_segments: bool,
    ) -> None:
        self._folder, self._buffer = folder, buffer
        self._path = folder.path / CHECKPOINTS
        self._number = saved.number if saved else 0
        # Those of the last checkpoint that was committed.
        self.steps = saved.manifest.steps if saved else 0
        self._segments = saved.whole if saved and keeps_segments else []
        self._before = saved.manifest.segments if saved else []
        self._row_bytes = ring.row_bytes(buffer.schema)
        self._thread = futures.ThreadPoolExecutor(1, "checkpoints")
        self._job: futures.Future[None] | None = None
        # Checkpoints after the one in use were damaged.
        for number, path in files.manifests(self._path.parent):
            if number > self._number:
                path.unlink()

    def segments(self) -> list[Segment]:
        """The segments that will hold the replay as it is now."""
        held = self._buffer
        segments = [part for part in self._segments if part.end > held.start]
        if segments and segments[-1].end < held.end:
            last = segments[-1]
            if (last.end - last.start) * self._row_bytes < _SMALL_BYTES:
                segments.pop()
        # Writing a segment takes three copies of it, which must be small beside the replay.
        share = held.capacity * self._row_bytes // 64
        size = max(min(max(share, 2 * _SMALL_BYTES), _SEGMENT_BYTES) // self._row_bytes, 1)
        starts = range(segments[-1].end if segments else held.start, held.end, size)
        new = [Segment(s, min(s + size, held.end), secrets.token_hex(4)) for s in starts]
        return segments + new

    def start(self, manifest: Manifest, sync_log: Callable[[], None], policies: Contents) -> None:
        """The log reaches the disk before `manifest` is committed, and the `policies` after."""
        known = set(self._segments)
        new = [part for part in manifest.segments if part not in known]
        self._buffer.hold(new[0].start if new else None)
        self._job = self._thread.submit(self._write, manifest, new, sync_log, policies)

    @property
    def busy(self) -> bool:
        """Raises what the last write raised."""
        if self._job is not None and self._job.done():
            self.wait()
        return self._job is not None

    def wait(self) -> None:
        job, self._job = self._job, None
        if job is not None:
            job.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _write(
        self,
        manifest: Manifest,
        new: list[Segment],
        sync_log: Callable[[], None],
        policies: Contents,
    ) -> None:
        try:
            for part in new:
                rows = self._buffer.export(part.start, part.end)
                self._buffer.hold(part.end)
                self._folder.write(f"{CHECKPOINTS}/{part.name}", files.seal("segment", rows))
            self._buffer.hold(None)
            sync_log()
            name = f"{CHECKPOINTS}/state-{self._number + 1:06d}.msgpack"
            self._folder.write(name, files.seal("checkpoint", manifest))
        except OSError:
            if not (self._path / f"state-{self._number + 1:06d}.msgpack").exists():
                for part in new:  # On a full disk, this makes room for the policy and the summary.
                    (self._path / part.name).unlink(missing_ok=True)
            raise
        finally:
            self._buffer.hold(None)
        self._number, self.steps = self._number + 1, manifest.steps
        self._prune({part.name for part in self._before + manifest.segments})
        self._segments = self._before = manifest.segments
        self._folder.write_all(policies)

    def _prune(self, needed: set[str]) -> None:
        for _, path in files.manifests(self._path.parent)[_KEPT:]:
            path.unlink()
        for path in self._path.glob("rows-*.msgpack"):
            if path.name not in needed:
                path.unlink()
