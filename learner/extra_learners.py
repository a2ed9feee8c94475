"""Joins rank 0 to the job's other learners, where they can pay."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from learner.kernels import library
from learner.ranks import RemoteRanks
from learner.setup.run_setup import RunSetup
from learner.updates import cards, devices
from paramserver.core.comm import messages as m
from paramserver.core.errors import InputError, Stopped

# The names and shapes in a message.
_HEADER_BYTES = 2**20


@contextlib.contextmanager
def connected(
    ranks: RemoteRanks, setup: RunSetup, card: int, say: Callable[[str], None]
) -> Iterator[None]:
    """`card` is the GPU that rank 0 may use."""
    if setup.learners < setup.settings.learners:
        ranks.extra_learners = range(0)
        say(
            f"{setup.settings.learners} learners would spend more time exchanging gradients than "
            "they save on networks and batches this small, so rank 0 updates alone. Leave "
            "learners out to use those ranks as explorers."
        )
    if not ranks.extra_learners:
        yield
        return
    _meet(ranks, setup, card)
    # After any other failure, a learner may be inside an update that the others will never join.
    # The extra learners then wait in vain, and the job ends by an abort.
    try:
        yield
    except (Stopped, InputError):
        _part(ranks)
        raise
    _part(ranks)


def require_sendable(ranks: RemoteRanks, what: str, arrays: Any) -> None:
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(arrays))
    if ranks.extra_learners and size > m.MAX_BYTES - _HEADER_BYTES:
        raise InputError(
            f"several learners must send each other {what}, which takes {size / 2**30:.1f} GiB, "
            "and a message holds 1 GiB. Use one learner, or a smaller rollout_steps, batch_size "
            "or net_arch."
        )


def _meet(ranks: RemoteRanks, setup: RunSetup, card: int) -> None:
    hosts = ranks.hosts_with(ranks.extra_learners)
    for rank, learner in enumerate(ranks.extra_learners, 1):
        neighbours = hosts[:rank].count(hosts[rank])
        ranks.send(learner, m.LearnerSetup(setup.plan, neighbours, setup.code.pickled))
    readies = ranks.gather(m.Ready, ranks.extra_learners)
    # Different programs might exchange their gradients in different orders, and wait for ever.
    if any(ready.has_kernels != bool(library.for_cpu().instructions) for ready in readies):
        raise InputError(
            f"only some learners have the fused kernels. Set {library.VARIABLE}={library.PLAIN} on "
            "all of them, or run them with one installation on one kind of processor."
        )
    theirs = [ready.card for ready in readies]
    cards.require_distinct([cards.identity(setup.settings.device, card), *theirs], hosts)
    address = devices.free_address(one_host=len(set(hosts)) == 1)
    for learner in ranks.extra_learners:
        ranks.send(learner, m.LearnerAddress(address))
    devices.connect(address, len(hosts), 0)


def _part(ranks: RemoteRanks) -> None:
    ranks.stop()
    devices.disconnect()
