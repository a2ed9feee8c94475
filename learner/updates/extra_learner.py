"""An extra learner. It only computes: rank 0 keeps the replay, and sends it batches."""

import jax
import numpy as np

from learner.setup import resolve_settings
from learner.setup.run_spec import RunSpec
from learner.updates import devices, jax_setup
from learner.updates.updater import Updater
from paramserver.core.comm import messages as m
from paramserver.core.comm.job_session import JobSession


class ExtraLearner:
    def __init__(self, session: JobSession) -> None:
        self._session = session
        self._updater: Updater | None = None

    def work(self) -> None:
        session = self._session
        while True:
            session.poll()
            while session.inbox:
                self._handle(session.inbox.popleft())
            while self._updater is not None and self._updater.finished():
                pass
            session.rest()

    def _handle(self, order: object) -> None:
        match order:
            case m.LearnerSetup():
                self._plan = RunSpec(resolve_settings.from_described(order.settings), order.env)
                self._card = jax_setup.configure(self._plan, order.neighbours_before)
                self._session.send(m.Ready(False))
            case m.LearnerAddress():
                devices.meet(order.address, self._session.job.learners, self._session.channel.rank)
                self._updater = Updater(
                    self._plan, devices.local(self._plan.settings.device, self._card)
                )
            case m.LearnerState() if self._updater is not None:
                self._updater.restore(order.arrays)
                self._updater.spread()
            case m.LearnerBatch() if self._updater is not None:
                sample = jax.tree.map(np.array, order.sample)
                self._updater.start(sample, np.zeros(0), order.progress, order.done_before)

    def close(self) -> None:
        if self._updater is not None:
            self._updater.close(wait=True)
        devices.part()
