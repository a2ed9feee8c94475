"""An env as the explorer holds it: watched, named in its faults, and rebuilt where allowed."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from paramserver.core import seeds
from paramserver.core.arrays import Array, Columns
from paramserver.core.comm.env_calls import CallHistory
from paramserver.core.comm.job_session import JobEnded
from paramserver.core.comm.messages import Call, EnvSetup, Job, Note
from paramserver.core.env_slot import EnvSlot
from paramserver.core.errors import DiskError, InputError, RunError
from paramserver.core.system import signals
from workers.envs import kinds
from workers.envs.checked import CheckedEnv, DiskFault, EnvFault
from workers.envs.factory import Factory
from workers.envs.isolation import SubprocessEnv

T = TypeVar("T")
# A scheduler's signal may end a bridge's program just before it reaches us. That is no fault.
_SIGNAL_SECONDS = 0.2


@dataclass
class EnvContext:
    """What all envs of one explorer share. `busy` is a new tuple for each call in progress.

    Once the job is `ending`, no env takes another step, and the next reset raises `JobEnded`. So a
    batch still hands in the steps that its other envs had finished.
    """

    job: Job
    say: Callable[[Note], None]
    busy: tuple["SupervisedEnv", str] | None = None
    built: list["SupervisedEnv"] = field(default_factory=list)
    ending: bool = False


class SupervisedEnv:
    def __init__(self, factory: Factory, slot: EnvSlot, context: EnvContext) -> None:
        self.slot = slot
        self.name = f"{'evaluation ' if slot.evaluation else ''}env {slot.number}"
        self._factory, self._context = factory, context
        self._env: CheckedEnv | SubprocessEnv | None = None
        self._setups: list[EnvSetup] = []
        self._calls = CallHistory()
        self._steps = self._restarts = 0
        self._is_bridge = False  # Until it has been built.
        self._explorers_context, self._is_closed = context, False
        self._seen_busy: tuple[object, float] = None, 0.0
        context.built.append(self)
        self.description = self._retry(self._alive).description
        self.name += f" ({self.description.name})"
        self._is_bridge = self.description.is_bridge

    @property
    def call_limit(self) -> float:
        """The seconds after which a call is taken for stuck."""
        return kinds.call_limit(self._context.job.env_timeout, self._is_bridge)

    def move_to_thread(self) -> None:
        """The watchdog does not see that thread's calls. `require_progress` takes its place."""
        self._context = replace(self._context)

    def require_progress(self) -> None:
        busy, timeout = self._context.busy, self._context.job.env_timeout
        if busy is not self._seen_busy[0]:
            self._seen_busy = busy, time.monotonic()
        elif busy and time.monotonic() > self._seen_busy[1] + self.call_limit:
            raise RunError(
                f"{self.name} has not returned from {busy[1]} within env_timeout ({timeout:g} s). "
                "If it needs longer, raise env_timeout."
            )

    @property
    def mask_source(self) -> str | None:
        return self._alive().mask_source

    def configure(self, setups: list[EnvSetup]) -> None:
        self._setups = setups
        self._retry(lambda: self._watched("configure", self._alive().configure, setups))

    def reset(self, seed: int, into: Columns, row: int) -> Any:
        def attempt() -> Any:
            rebuilt, env = self._env is None, self._alive()
            # A seed that crashed the env once would crash it again.
            fresh = seed ^ (self._restarts - restarts)
            if rebuilt and self._calls:
                # The calls first came after a reset, and may rely on one.
                self._watched("reset", env.reset, fresh, into, row)
                for call in self._calls:
                    self._watched(call.method, env.call, call.method, call.arguments)
            return self._watched("reset", env.reset, fresh, into, row)

        if self._context.ending:
            raise JobEnded
        restarts = self._restarts
        return self._retry(attempt)

    def step(self, action: Any, into: Columns, row: int) -> Any:
        """None means that the env failed and may be restarted, or that the job is ending.

        It then needs a reset.
        """
        assert self._env is not None
        if self._context.ending:
            return None
        self._steps += 1
        try:
            self._context.busy = (self, "step")
            return self._env.step(action, into, row)
        except JobEnded:
            self._context.ending = True
            return None
        except EnvFault as fault:
            self._discard(fault)
            return None
        finally:
            self._context.busy = None

    def ask_controller(self, streams: list[int], is_first: list[bool]) -> Array:
        """Its actions for these of the env's streams, some of which begin an episode."""
        self._explorers_context.busy = (self, "the controller")  # On the explorer's own thread.
        try:
            return self._alive().ask_controller(streams, is_first)
        except EnvFault as fault:
            raise RunError(f"{self.name} {fault}") from None
        finally:
            self._explorers_context.busy = None

    def call(self, call: Call) -> None:
        try:
            if self._env is not None:  # One that has failed gets all calls when it is rebuilt.
                self._watched(call.method, self._env.call, call.method, call.arguments)
        except EnvFault as fault:
            raise RunError(f"{self.name} {fault}") from None
        if self._context.job.max_restarts:
            self._calls.add(call)

    def render(self) -> tuple[Any, float | None]:
        env = self._env
        assert isinstance(env, CheckedEnv)
        return self._retry(env.render)

    def close(self) -> None:
        """For good. A call that is still running on its thread then ends without a word."""
        self._is_closed, self._context = True, self._explorers_context
        self._drop()

    def _drop(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            self._watched("close", env.close)

    def _alive(self) -> CheckedEnv | SubprocessEnv:
        if self._is_closed:
            raise JobEnded
        if self._env is None:
            env = self._env = self._watched("its constructor", self._build)
            if self._setups:
                env.configure(self._setups)
        return self._env

    def _build(self) -> CheckedEnv | SubprocessEnv:
        job = self._context.job
        # Evaluation envs are all built alike, so that a score does not depend on who played.
        seed = seeds.derive(job.seed, "build", -1 if self.slot.evaluation else self.slot.number)
        if job.isolate:
            return SubprocessEnv(self._factory, self.slot, seed, job.env_timeout)
        return kinds.build(self._factory, self.slot, seed, job.env_timeout)

    def _watched(self, call: str, function: Callable[..., T], *arguments: Any) -> T:
        self._context.busy = (self, call)
        try:
            return function(*arguments)
        finally:
            self._context.busy = None

    def _retry(self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                return attempt()
            except EnvFault as fault:
                self._discard(fault)

    def _discard(self, fault: EnvFault) -> None:
        """Drops the faulty simulator, or ends the job if it has no restart left."""
        if self._is_bridge and not self._is_closed:
            time.sleep(_SIGNAL_SECONDS)
        if self._is_closed or (self._is_bridge and signals.received()):
            raise JobEnded
        allowed = self._context.job.max_restarts
        text = f"{self.name}{f', at its step {self._steps},' if self._steps else ''} {fault}"
        if self._restarts >= allowed:
            spent = f"\nIt had used up max_env_restarts ({allowed})." if allowed else ""
            raise (DiskError if isinstance(fault, DiskFault) else RunError)(text + spent) from None
        self._restarts += 1
        self._context.say(Note(f"{text}\nRestarting it ({self._restarts} of {allowed}).", True))
        with suppress(EnvFault, InputError):
            self._drop()
