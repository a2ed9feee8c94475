"""Writes checkpoints: first the new segments of the replay, and then the manifest."""

import secrets
from collections.abc import Callable
from concurrent import futures

from learner.replay import ring
from learner.replay.buffer import ReplayBuffer
from learner.storage.checkpoints import Checkpoint
from learner.storage.manifest import Manifest, Segment, manifest_name
from paramserver.core.formats import files
from paramserver.core.formats.files import CHECKPOINTS
from paramserver.core.formats.run_folder import Contents, RunFolder

_KEPT = 2
_SEGMENT_BYTES = 16 * 2**20
# A smaller last segment is written again with the new rows, so that slow runs leave few files.
_SMALL_BYTES = 2**20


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
        name = manifest_name(self._number + 1)
        try:
            for part in new:
                rows = self._buffer.export(part.start, part.end)
                self._buffer.hold(part.end)
                self._folder.write(f"{CHECKPOINTS}/{part.name}", files.seal("segment", rows))
            self._buffer.hold(None)
            sync_log()
            self._folder.write(f"{CHECKPOINTS}/{name}", files.seal("checkpoint", manifest))
        except OSError:
            if not (self._path / name).exists():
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
