"""An env as the explorer holds it: watched, named in its faults, and rebuilt where allowed."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from paramserver.core import seeds
from paramserver.core.comm.messages import Call, Job, Note
from paramserver.core.env_slot import EnvSlot
from paramserver.core.errors import InputError, RunError
from paramserver.core.spaces.observations import Columns
from paramserver.core.spaces.space import Space
from workers.envs.checked import Fault, Outcome, Simulator
from workers.envs.factory import Factory
from workers.envs.isolation import IsolatedSimulator

T = TypeVar("T")


@dataclass
class Surroundings:
    """What all envs of one explorer share. `busy` is a new tuple for each call in progress."""

    job: Job
    say: Callable[[Note], None]
    busy: tuple["Env", str] | None = None
    built: list["Env"] = field(default_factory=list)


class Env:
    def __init__(self, factory: Factory, slot: EnvSlot, around: Surroundings) -> None:
        self.slot = slot
        self.name = f"{'evaluation ' if slot.evaluation else ''}env {slot.number}"
        self._factory, self._around = factory, around
        self._simulator: Simulator | IsolatedSimulator | None = None
        self._setup: tuple[tuple[Space, ...], bool] | None = None
        self._calls: list[Call] = []
        self._steps = self._restarts = 0
        around.built.append(self)
        self.facts = self._insist(self._alive).facts
        self.name += f" ({self.facts.name})"

    @property
    def masked(self) -> bool:
        return self._alive().masked

    def configure(self, spaces: tuple[Space, ...], exact: bool = False) -> None:
        self._setup = spaces, exact
        self._insist(lambda: self._alive().configure(spaces, exact))

    def reset(self, seed: int, into: Columns, row: int) -> None:
        def attempt() -> None:
            rebuilt, simulator = self._simulator is None, self._alive()
            # A seed that crashed the env once would crash it again.
            fresh = seed ^ (self._restarts - restarts)
            if rebuilt and self._calls:
                # The calls first came after a reset, and may rely on one.
                self._watched("reset", simulator.reset, fresh, into, row)
                for call in self._calls:
                    self._watched(call.method, simulator.call, call.method, call.arguments)
            self._watched("reset", simulator.reset, fresh, into, row)

        restarts = self._restarts
        self._insist(attempt)

    def step(self, action: Any, into: Columns, row: int) -> Outcome | None:
        """None means that the env failed and may be restarted. It then needs a reset."""
        assert self._simulator is not None
        self._steps += 1
        self._around.busy = (self, "step")
        try:
            return self._simulator.step(action, into, row)
        except Fault as fault:
            self._discard(fault)
            return None
        finally:
            self._around.busy = None

    def call(self, call: Call) -> None:
        try:
            self._watched(call.method, self._alive().call, call.method, call.arguments)
        except Fault as fault:
            raise RunError(f"{self.name} {fault}") from None
        if self._around.job.max_restarts:
            self._calls.append(call)

    def render(self) -> tuple[Any, float | None]:
        simulator = self._simulator
        assert isinstance(simulator, Simulator)
        return self._insist(simulator.render)

    def close(self) -> None:
        simulator, self._simulator = self._simulator, None
        if simulator is not None:
            self._watched("close", simulator.close)

    def _alive(self) -> Simulator | IsolatedSimulator:
        if self._simulator is None:
            simulator = self._simulator = self._watched("its constructor", self._build)
            if self._setup is not None:
                simulator.configure(*self._setup)
        return self._simulator

    def _build(self) -> Simulator | IsolatedSimulator:
        job = self._around.job
        # Evaluation envs are all built alike, so that a score does not depend on who played.
        seed = seeds.derive(job.seed, "build", -1 if self.slot.evaluation else self.slot.number)
        if job.isolate:
            return IsolatedSimulator(self._factory, self.slot, seed, job.env_timeout)
        return Simulator(self._factory, self.slot, seed)

    def _watched(self, call: str, function: Callable[..., T], *arguments: Any) -> T:
        self._around.busy = (self, call)
        try:
            return function(*arguments)
        finally:
            self._around.busy = None

    def _insist(self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                return attempt()
            except Fault as fault:
                self._discard(fault)

    def _discard(self, fault: Fault) -> None:
        """Drops the faulty simulator, or ends the job if it has no restart left."""
        allowed = self._around.job.max_restarts
        text = f"{self.name}{f', at its step {self._steps},' if self._steps else ''} {fault}"
        if self._restarts >= allowed:
            spent = f"\nIt had used up max_env_restarts ({allowed})." if allowed else ""
            raise RunError(text + spent) from None
        self._restarts += 1
        self._around.say(Note(f"{text}\nRestarting it ({self._restarts} of {allowed}).", True))
        with suppress(Fault, InputError):
            self.close()
