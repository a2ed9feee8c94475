"""An extra learner. It only computes: rank 0 keeps the replay, and sends it batches."""

import jax
import numpy as np

from learner.setup import resolve_settings
from learner.setup.run_spec import Plan
from learner.updates import devices, jax_setup
from learner.updates.updater import Trainer
from paramserver.core.comm import messages as m
from paramserver.core.comm.job_session import Duty


class Assistant:
    def __init__(self, duty: Duty) -> None:
        self._duty = duty
        self._trainer: Trainer | None = None

    def work(self) -> None:
        duty = self._duty
        while True:
            duty.poll()
            while duty.orders:
                self._obey(duty.orders.popleft())
            while self._trainer is not None and self._trainer.finished():
                pass
            duty.rest()

    def _obey(self, order: object) -> None:
        match order:
            case m.Assist():
                self._plan = Plan(resolve_settings.from_described(order.settings), order.env)
                self._card = jax_setup.configure(self._plan, order.neighbours_before)
                self._duty.send(m.Ready(False))
            case m.Meet():
                devices.meet(order.address, self._duty.job.learners, self._duty.channel.rank)
                self._trainer = Trainer(
                    self._plan, devices.local(self._plan.settings.device, self._card)
                )
            case m.State() if self._trainer is not None:
                self._trainer.restore(order.arrays)
                self._trainer.spread()
            case m.Work() if self._trainer is not None:
                sample = jax.tree.map(np.array, order.sample)
                self._trainer.start(sample, np.zeros(0), order.progress, order.done_before)

    def close(self) -> None:
        if self._trainer is not None:
            self._trainer.close(wait=True)
        devices.part()
