"""An extra learner. It only computes: rank 0 keeps the replay, and sends it batches."""

import jax
import numpy as np

from learner.kernels import library
from learner.setup.run_setup import RunSetup
from learner.setup.user_code import UserCode
from learner.updates import cards, devices, jax_setup
from learner.updates.updater import Updater
from paramserver.core.comm import messages as m
from paramserver.core.comm.job_session import Role


class ExtraLearner(Role):
    _updater: Updater | None = None

    def work(self) -> bool:
        return self._updater is not None and self._updater.finished() is not None

    def handle(self, message: object) -> None:
        session = self.session
        match message:
            case m.LearnerSetup():
                self._setup = RunSetup(message.plan, UserCode(message.code))
                device, before = self._setup.settings.device, session.job.place_on_host
                self._card = cards.choose(
                    device, before * session.job.learners, message.neighbours_before
                )
                jax_setup.configure(self._setup, self._card)
                has_kernels = library.for_cpu().instructions is not None
                session.send(
                    m.Ready(card=cards.identity(device, self._card), has_kernels=has_kernels)
                )
            case m.LearnerAddress():
                devices.connect(message.address, session.job.learners, session.channel.rank)
                device = devices.local(self._setup.settings.device, self._card)
                self._updater = Updater(self._setup, device)
            case m.LearnerState() if self._updater is not None:
                self._updater.restore(message.states)
                self._updater.replicate()
            case m.LearnerBatch() if self._updater is not None:
                samples = jax.tree.map(np.array, message.samples)
                self._updater.start(samples, message.progress, message.done_before)

    def close(self) -> None:
        if self._updater is not None:
            self._updater.drain()
        devices.disconnect()
