"""Runs an algorithm's updates, many to one compiled call, on a thread beside the loop."""

import time
from collections import deque
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from learner.algorithms.base import State
from learner.replay.transitions import Sample
from learner.setup.run_setup import RunSetup
from learner.updates import compiled, saved_state
from learner.updates.devices import Placement
from learner.updates.saved_state import is_network, named, storable
from learner.updates.threads import Threads
from learner.updates.worker_thread import WorkerThread
from paramserver.core import seeds
from paramserver.core.arrays import Array, Columns, Params
from paramserver.core.config.declarations import Settings
from paramserver.core.config.settings import highest
from paramserver.core.errors import Diverged, InputError, RunError
from paramserver.core.formats.files import MAX_FILE_BYTES
from paramserver.core.system import resources

_COMPILE_SECONDS = 600.0
# Gradients and the copies that a checkpoint makes need room beside the state itself.
_STATE_COPIES = 3


# One for each policy, or None for a policy that waits.
Samples = list[Sample | None]


@dataclass(frozen=True)
class Update:
    """The result of one compiled call of each policy. `errors` are the batches' TD errors."""

    weights: list[Params]
    metrics: list[dict[str, float]]
    errors: list[Array | None]
    seconds: float


class Updater:
    """It has a compiled algorithm and a state for each policy."""

    def __init__(self, setup: RunSetup, device: Any) -> None:
        self._settings = settings = setup.settings
        self.placement = Placement(device, setup.plan.on_policy, settings.deterministic)
        self._algorithms = [compiled.for_policy(one, self.placement) for one in setup.policies]
        self._traced = self.placement.put(compiled.traced_settings(settings))
        first = np.uint32(seeds.derive(settings.seed, "networks"))
        keys = jax.device_put(list(first + np.arange(len(setup.policies), dtype=np.uint32)), device)
        each = list(zip(self._algorithms, keys, strict=True))
        _require_room(settings, [algorithm.shapes(key) for algorithm, key in each])
        started = [algorithm.init(key) for algorithm, key in each]
        self._states: list[State] = [state for state, _ in started]
        self._weights = [weights for _, weights in started]
        self._thread = WorkerThread("updater")
        self._kernel_threads = Threads(settings.explorers, setup.learners)
        self._running: deque[futures.Future[Update]] = deque()
        self._compiling: futures.Future[None] | None = None
        self.diverged = False

    def first_weights(self) -> list[Params]:
        return list(jax.tree.map(np.array, self._weights))

    def replicate(self) -> None:
        """Joins these states to those of the other learners, which must hold the same."""
        self._states = self.placement.put(jax.tree.map(np.array, self._states))

    def compile_ahead(self, examples: Samples) -> None:
        """Uses the wait for the first steps. `examples` are shaped as this learner's slices are."""
        samples, progress = self._inputs(examples, 0)
        each = list(zip(self._algorithms, self._states, samples, strict=True))

        def compile_() -> None:
            with self.placement.context():
                for algorithm, state, sample in each:
                    algorithm.compile(state, sample, progress, self._traced)

        self._compiling = self._thread.submit(compile_)
        self._compile_deadline = time.monotonic() + _COMPILE_SECONDS

    def _inputs(self, samples: Samples, progress: float) -> tuple[Samples, jax.Array]:
        put = self.placement.put
        return put(samples, sliced=True), put(np.array(progress, np.float32))

    def start(self, samples: Samples, progress: float, done_before: int) -> None:
        """`samples` are this learner's slices. They move to the device while the last call runs."""
        self._kernel_threads.follow()
        inputs = self._inputs(samples, progress)
        self._running.append(self._thread.submit(lambda: self._run(samples, *inputs, done_before)))

    def _run(
        self, samples: Samples, on_device: Samples, progress: jax.Array, done_before: int
    ) -> Update:
        began, weights, means, errors = time.monotonic(), [], [], []
        for policy, sample in enumerate(samples):
            with self.placement.context():
                results = self._call(policy, on_device[policy], progress)
            own, metrics, finite = jax.tree.map(np.array, results)
            if sample is not None:
                self._require_finite(metrics, finite, sample, done_before)
            weights.append(own)
            errors.append(metrics.pop("td_error", None))
            means.append({k: float(values.mean(dtype=np.float64)) for k, values in metrics.items()})
        return Update(weights, means, errors, time.monotonic() - began)

    def _call(self, policy: int, sample: Sample | None, progress: jax.Array) -> list[Any]:
        """Its new weights, its metrics, and whether its state is still finite."""
        algorithm, state = self._algorithms[policy], self._states[policy]
        if sample is None:
            self._states[policy] = saved_state.unmoved(state)
            return [algorithm.weights(state), {}, True]
        self._states[policy], *results = algorithm.updates(state, sample, progress, self._traced)
        return list(results)

    def _require_finite(self, metrics: Columns, finite: bool, sample: Sample, done: int) -> None:
        # For each of the call's updates. An algorithm need not have any metrics.
        sound = np.ones(len(sample["reward"]), bool)
        for values in metrics.values():
            sound &= np.isfinite(values.reshape(len(sound), -1).sum(axis=1))
        if not (finite and sound.all()):
            self.diverged = True
            update = done + 1 + (len(sound) - 1 if sound.all() else int(sound.argmin()))
            raise Diverged(_divergence(self._settings, sample, update))

    def finished(self) -> Update | None:
        """It raises whatever went wrong on the thread."""
        if self._compiling is not None and self._compiling.done():
            compiling, self._compiling = self._compiling, None
            compiling.result()
        elif self._compiling is not None and time.monotonic() > self._compile_deadline:
            raise RunError(
                f"the update did not compile within {_COMPILE_SECONDS:g} s. Memory may have run "
                "out: allow the job more, or use a smaller net_arch."
            )
        ready = self._running and self._running[0].done()
        return self._running.popleft().result() if ready else None

    def wait(self, seconds: float) -> None:
        """Sleeps, but no longer than the oldest running call takes."""
        if self._running:
            futures.wait([self._running[0]], seconds)
        else:
            time.sleep(seconds)

    def save(self) -> list[Columns]:
        """Each array of each state under its path. Call it only while no update is running."""
        return [{name: storable(x) for name, x in named(state).items()} for state in self._states]

    def restore(self, saved: list[Columns], networks_only: bool = False) -> str | None:
        """Returns the first part that does not fit, and then changes nothing."""
        if len(saved) != len(self._states):
            return f"they have {len(saved)} policies, not {len(self._states)}"
        leaves = []
        for theirs, ours in zip(saved, map(named, self._states), strict=True):
            wanted = {name: x for name, x in ours.items() if not networks_only or is_network(name)}
            theirs = {
                name: x for name, x in theirs.items() if not networks_only or is_network(name)
            }
            if problem := saved_state.misfit(theirs, wanted):
                return problem
            leaves += [np.array(theirs.get(name, x)).view(x.dtype) for name, x in ours.items()]
        leaves = jax.device_put(leaves, self.placement.device)
        self._states = jax.tree.unflatten(jax.tree.structure(self._states), leaves)
        self._weights = [a.weights(s) for a, s in zip(self._algorithms, self._states, strict=True)]
        return None

    def close(self, seconds: float) -> bool:
        """Waits this long for the compiler, which crashes a process that exits under it.

        False if it is still at work. An update that is running is left to end by itself.
        """
        for update in self._running:
            update.cancel()
        self._thread.stop(0)
        compiling = [] if self._compiling is None else [self._compiling]
        return not futures.wait(compiling, seconds).not_done

    def drain(self) -> None:
        """Ends the thread after every update that it was given."""
        self._thread.stop(None)


def _require_room(settings: Settings, shapes: list[tuple[State, Params]]) -> None:
    size, policy = (
        sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(trees))
        for trees in zip(*shapes, strict=True)
    )
    ram = min(resources.ram(), resources.address_space_left())
    # A checkpoint also holds the best policy, and the one that reached the target.
    too_large_to_store = size + 2 * policy > MAX_FILE_BYTES
    if too_large_to_store or _STATE_COPIES * size > ram:
        left = f"only {max(ram, 0) / 2**30:.1f} GiB of RAM is left"
        limit = "a checkpoint holds at most 2 GiB" if too_large_to_store else left
        raise InputError(
            f"with net_arch {list(settings.net_arch)}, the networks and their optimisers take "
            f"{size / 2**30:,.1f} GiB and training {_STATE_COPIES} times that, but {limit}. Use a "
            "smaller net_arch, or a smaller observation."
        )


def _divergence(settings: Settings, sample: Sample, update: int) -> str:
    reward = float(abs(sample["reward"]).max()) * float(sample["reward_scale"].max())
    seen = float(abs(sample["obs"]["vector"]).max(initial=0))
    if reward > 1e6 and (not settings.normalize_rewards or reward > 1e18):
        cause = f"Rewards reach {reward:.3g}: scale them down."
    elif seen > 1e6 and not settings.normalize_observations:
        cause = f"Observations reach {seen:.3g}: scale them down."
    else:
        cause = (
            f"The likely cause is learning_rate ({highest(settings.learning_rate):g}): lower it."
        )
    return f"training diverged at update {update}: its numbers are no longer finite. {cause}"
