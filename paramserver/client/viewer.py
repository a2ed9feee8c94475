"""`train --render`: the newest policy plays in a process and an env of its own.

Nothing waits for it. Its policy comes through a file, which is replaced as training goes on.
"""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from paramserver.core import seeds
from paramserver.core.comm.client_protocol import ScoreRequest
from paramserver.core.comm.messages import Job
from paramserver.core.errors import Error
from paramserver.core.formats import codec, from_dict
from paramserver.core.policy.matchup import RANDOM, Contestant, Matchup
from paramserver.core.system import imports, launcher_env
from paramserver.launch import packages

# No other env of the job has this slot number.
_SLOT = -1
_CLOSE_SECONDS = 2


class Viewer:
    def __init__(self, job: Job, opponent: Contestant | None) -> None:
        """It refuses at once if no window could open."""
        packages.load("workers")
        from workers.render import screens

        screens.require_window("Leave render out, and use paramserver play --video afterwards.")
        self._folder = tempfile.TemporaryDirectory(prefix="paramserver-")
        Path(self._folder.name, "job").write_bytes(
            codec.encode(ScoreRequest(job, Matchup(RANDOM, opponent), 0))
        )
        self._process: subprocess.Popen[bytes] | None = None

    def show(self, policy: bytes) -> None:
        with contextlib.suppress(OSError):  # A full disk must not cost the run.
            Path(self._folder.name, "draft").write_bytes(policy)
            Path(self._folder.name, "draft").replace(Path(self._folder.name, "policy"))
            self._process = self._process or subprocess.Popen(
                imports.command(__name__, self._folder.name),
                env={**launcher_env.ONE_THREAD, **launcher_env.without_launcher(os.environ)},
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )

    def close(self) -> None:
        self._folder.cleanup()  # This asks it to end.
        if self._process is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLOSE_SECONDS)
            self._process.kill()
            self._process.wait()


def main() -> None:
    os.nice(19)
    packages.load("workers")
    from workers.render import screens

    try:
        with contextlib.suppress(screens.Closed, FileNotFoundError):
            _watch(Path(sys.argv[2]), os.getppid())
    except Error as error:
        print(f"notice: training goes on without a window, since {error}", file=sys.stderr)


def _watch(folder: Path, parent: int) -> None:
    from workers.render import screens
    from workers.render.playback import Playback

    request = from_dict.build(ScoreRequest, codec.decode((folder / "job").read_bytes()))
    job, policy = request.job, folder / "policy"
    job.enter(0)
    loaded = policy.stat().st_mtime_ns

    def refresh() -> None:
        nonlocal loaded
        if os.getppid() != parent:
            raise screens.Closed
        if (written := policy.stat().st_mtime_ns) != loaded:
            loaded = written
            show.use(Contestant(policy.read_bytes()))

    first = replace(request.matchup, ours=Contestant(policy.read_bytes()))
    show = Playback(replace(request, matchup=first), _SLOT, screens.Window("paramserver train"))
    with contextlib.closing(show):
        for index in itertools.count():
            show.episode(index, seeds.derive(job.seed, "show", index), refresh)
