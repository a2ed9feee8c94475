"""A `CheckedEnv` in a process of its own, which can crash or hang without harming the explorer."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from typing import Any

from paramserver.core.arrays import Array, Columns
from paramserver.core.comm import env_calls
from paramserver.core.comm.messages import EnvSetup
from paramserver.core.env_slot import EnvSlot
from paramserver.core.errors import InputError
from paramserver.core.formats import codec, from_dict
from paramserver.core.spaces.env_description import EnvDescription
from paramserver.core.system import imports, launcher_env, signals
from workers.envs import infos, kinds, masks
from workers.envs.checked import CallFault, DiskFault, EnvFault
from workers.envs.factory import Factory

_BOOT = f"import sys; sys.path.insert(0, sys.argv[1]); from {__name__} import main; main()"
# Starting Python on a busy node is not the env's doing.
_BOOT_SECONDS = 60.0
_PR_SET_PDEATHSIG = 1
_FAULTS = {kind.__name__: kind for kind in (EnvFault, CallFault, DiskFault)}


class SubprocessEnv:
    def __init__(self, factory: Factory, place: EnvSlot, seed: int, timeout: float) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # A new interpreter, since a process that has started MPI must not fork.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, str(imports.HOME), str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=launcher_env.without_launcher(os.environ),
                start_new_session=True,
            )
        self._pipe = Connection(ours.detach())
        self.mask_source: str | None = None
        self._env_timeout = timeout
        try:
            self._limit = _BOOT_SECONDS
            self._ask("start-up", sys.path, sys.argv)
            self._limit = kinds.call_limit(timeout, is_bridge=False)
            description = self._ask("its constructor", factory.recipe, *place, seed, timeout)
        except BaseException:
            self._kill()
            raise
        self.description = from_dict.build(EnvDescription, description)
        self._limit = kinds.call_limit(timeout, self.description.is_bridge)

    def configure(self, setups: list[EnvSetup]) -> None:
        self._ask("configure", *setups)

    def reset(self, seed: int, into: Columns, row: int) -> Any:
        outcome, observation, self.mask_source = self._ask("reset", seed)
        _copy(observation, into, row)
        return outcome

    def step(self, action: Any, into: Columns, row: int) -> Any:
        outcome, observation = self._ask("step", env_calls.tag(action))
        _copy(observation, into, row)
        return outcome

    def ask_controller(self, streams: list[int], is_first: list[bool]) -> Array:
        actions: Array = self._ask("the controller", streams, is_first)
        return actions

    def call(self, method: str, arguments: bytes) -> None:
        self._ask("call", method, arguments)

    def close(self) -> None:
        try:
            if self._process.returncode is None:
                self._ask("close")
        finally:
            self._kill()

    def _ask(self, call: str, *arguments: Any) -> Any:
        try:
            self._pipe.send_bytes(codec.encode([call, arguments]))
            if not self._answered():
                self._kill()
                raise EnvFault(self._too_slow(call))
            kind, content = codec.decode(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            code = self._kill()
            how = f"of {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
            raise EnvFault(f"died {how} in {call}.") from None
        except EnvFault:
            raise
        except BaseException:  # The job is ending, and this answer will never be read.
            self._kill()
            raise
        if kind != "ok":
            raise _FAULTS.get(kind, InputError)(content)
        return content

    def _too_slow(self, call: str) -> str:
        if call == "start-up":
            return f"got no Python process within {_BOOT_SECONDS:g} s. Check the load of its host."
        return (
            f"did not return from {call} within env_timeout ({self._env_timeout:g} s). If it needs "
            "longer, raise env_timeout."
        )

    def _answered(self) -> bool:
        # The pipe outlives a dead env if a child of the env holds it, so look at the process too.
        waited = 0.0
        while not self._pipe.poll(0.1):
            if self._process.poll() is not None:
                raise EOFError
            waited += 0.1
            if waited >= self._limit:
                return False
        return True

    def _kill(self) -> int:
        if not self._pipe.closed:
            self._pipe.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()


def _copy(observation: Columns, into: Columns, row: int) -> None:
    rows, mask = slice(row, row + len(observation["vector"])), observation.pop("mask", None)
    for name, column in observation.items():
        into[name][rows] = column
    masks.write(mask, into, rows, 0 if mask is None else mask.shape[1])


class _Child:
    def answer(self, call: str, arguments: list[Any]) -> Any:
        match call, arguments:
            case "start-up", [path, argv]:
                sys.path[:], sys.argv[:] = path, argv
            case "its constructor", [recipe, number, evaluation, seed, timeout]:
                self._env = kinds.build(Factory(recipe), EnvSlot(number, evaluation), seed, timeout)
                return self._env.description
            case "configure", each:
                setups, env = (
                    [from_dict.build(EnvSetup, one) for one in each],
                    self._env.description,
                )
                self._env.configure(setups)
                self._seen = kinds.empty_columns(env, setups, env.vector_size or 1)
            case "reset", [seed]:
                outcome = self._env.reset(seed, self._seen, 0)
                return infos.plain(outcome), self._seen, self._env.mask_source
            case "step", [action]:
                outcome = self._env.step(env_calls.untag(action), self._seen, 0)
                return infos.plain(outcome), self._seen
            case "the controller", [streams, is_first]:
                return self._env.ask_controller(streams, is_first)
            case "call", [method, packed]:
                self._env.call(method, packed)
            case "close", []:
                self._env.close()
        return None


def main() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.enable()
    pipe, child = Connection(int(sys.argv[2])), _Child()
    # A batch system signals every process of the job. The explorer decides when this one ends.
    with signals.catching(), contextlib.suppress(EOFError, ConnectionError):
        while True:
            call, arguments = codec.decode(pipe.recv_bytes())
            try:
                answer = ["ok", child.answer(call, arguments)]
            except (EnvFault, InputError) as error:
                answer = [type(error).__name__, str(error)]
            sys.stdout.flush()
            pipe.send_bytes(codec.encode(answer))
