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
from learner.setup.run_spec import RunSpec
from learner.updates import compiled
from learner.updates.devices import Placement
from learner.updates.saved_state import is_network, is_optional, named, storable, stored_dtype
from learner.updates.separate import SeparateAlgorithms
from learner.updates.worker_thread import WorkerThread
from paramserver.core import seeds
from paramserver.core.arrays import Array, Params
from paramserver.core.config.settings import Settings, highest
from paramserver.core.errors import Diverged, InputError, RunError
from paramserver.core.formats.files import MAX_FILE_BYTES
from paramserver.core.system import resources

_COMPILE_SECONDS = 600.0
# Gradients and the copies that a checkpoint makes need room beside the state itself.
_STATE_COPIES = 3


@dataclass(frozen=True)
class Update:
    """The result of one compiled call. `errors` belong to the replay's `slots`."""

    weights: Params
    metrics: dict[str, float]
    slots: Array
    errors: Array | None
    seconds: float


class Updater:
    def __init__(self, spec: RunSpec, device: Any) -> None:
        self._settings = spec.settings
        whole_batches = spec.algorithm.sampler.whole_batches
        self.placement = Placement(device, whole_batches, spec.settings.deterministic)
        self._compiled: compiled.CompiledAlgorithm | SeparateAlgorithms
        if spec.separate:
            self._compiled = SeparateAlgorithms(spec.separate, self.placement)
            traced = self._compiled.traced
        else:
            self._compiled, traced = compiled.for_run(spec, self.placement)
        self._traced = self.placement.put(traced)
        seed = jax.device_put(np.uint32(seeds.derive(spec.settings.seed, "networks")), device)
        _require_room(spec.settings, *self._compiled.shapes(seed))
        self._state: State
        self._state, self._weights = self._compiled.init(seed)
        self._thread = WorkerThread("updater")
        self._running: deque[futures.Future[Update]] = deque()
        self._compiling: futures.Future[None] | None = None
        self.diverged = False

    def first_weights(self) -> Params:
        return jax.tree.map(np.array, self._weights)

    def replicate(self) -> None:
        """Joins this state to those of the other learners, which must hold the same."""
        self._state = self.placement.put(jax.tree.map(np.array, self._state))

    def compile_ahead(self, example: Sample) -> None:
        """Uses the wait for the first steps. `example` is shaped as this learner's slices are."""
        inputs = self._state, *self._inputs(example, 0), self._traced

        def compile_() -> None:
            with self.placement.context():
                self._compiled.compile(*inputs)

        self._compiling = self._thread.submit(compile_)
        self._compile_deadline = time.monotonic() + _COMPILE_SECONDS

    def _inputs(self, sample: Sample, progress: float) -> tuple[Any, Any]:
        put = self.placement.put
        return put(sample, sliced=True), put(np.array(progress, np.float32))

    def start(self, sample: Sample, slots: Array, progress: float, done_before: int) -> None:
        """`sample` is this learner's slice. It moves to the device while the last call runs."""
        inputs = self._inputs(sample, progress)
        self._running.append(
            self._thread.submit(lambda: self._run(inputs, sample, slots, done_before))
        )

    def _run(
        self, inputs: tuple[Any, Any], sample: Sample, slots: Array, done_before: int
    ) -> Update:
        began = time.monotonic()
        with self.placement.context():
            self._state, *results = self._compiled.updates(self._state, *inputs, self._traced)
        weights, metrics, finite = jax.tree.map(np.array, results)
        errors = metrics.pop("td_error", None)
        # For each of the call's updates. An algorithm need not have any metrics.
        sound = np.ones(len(jax.tree.leaves(sample)[0]), bool)
        for values in (*metrics.values(), *([] if errors is None else [errors.sum(axis=1)])):
            sound &= np.isfinite(values)
        if not (finite and sound.all()):
            self.diverged = True
            update = done_before + 1 + (len(sound) - 1 if sound.all() else int(sound.argmin()))
            raise Diverged(_divergence(self._settings, sample, update))
        means = {name: float(values.mean(dtype=np.float64)) for name, values in metrics.items()}
        return Update(weights, means, slots, errors, time.monotonic() - began)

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

    def save(self) -> dict[str, Any]:
        """Each array of the state under its path. Call it only while no update is running."""
        return {"state": {name: storable(leaf) for name, leaf in named(self._state).items()}}

    def restore(self, saved: dict[str, Array], networks_only: bool = False) -> str | None:
        """Returns the first part that does not fit, and then changes nothing."""
        ours = named(self._state)
        if networks_only:
            saved = {name: x for name, x in saved.items() if is_network(name)}
        wanted = {name for name in ours if not networks_only or is_network(name)}
        for name in sorted(wanted | saved.keys()):
            if name not in saved or name not in wanted:
                if is_optional(name):
                    continue
                return f"only one of them has {name}"
            if saved[name].shape != ours[name].shape:
                return f"{name} has shape {saved[name].shape}, not {ours[name].shape}"
            if saved[name].dtype != stored_dtype(ours[name].dtype):
                return f"{name} is not of the type {ours[name].dtype}"
        leaves = [np.array(saved.get(name, x)).view(x.dtype) for name, x in ours.items()]
        leaves = jax.device_put(leaves, self.placement.device)
        self._state = jax.tree.unflatten(jax.tree.structure(self._state), leaves)
        self._weights = self._compiled.weights(self._state)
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


def _require_room(settings: Settings, state: State, weights: Params) -> None:
    size, policy = (
        sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) for tree in (state, weights)
    )
    memory = min(resources.memory(), resources.address_space_left())
    # A checkpoint also holds the best policy, and the one that reached the target.
    too_large_to_store = size + 2 * policy > MAX_FILE_BYTES
    if too_large_to_store or _STATE_COPIES * size > memory:
        left = f"only {max(memory, 0) / 2**30:.1f} GiB of memory is left"
        limit = "a checkpoint holds at most 2 GiB" if too_large_to_store else left
        raise InputError(
            f"with net_arch {list(settings.net_arch)}, the networks and their optimisers take "
            f"{size / 2**30:,.1f} GiB and training {_STATE_COPIES} times that, but {limit}. Use a "
            "smaller net_arch, or a smaller observation."
        )


def _divergence(settings: Settings, sample: Sample, update: int) -> str:
    each = list(sample.values()) if settings.policies == "separate" else [sample]
    reward = max(float(np.abs(s["reward"]).max()) * float(s["reward_scale"].max()) for s in each)
    seen = max(float(np.abs(s["obs"]["vector"]).max(initial=0)) for s in each)
    if reward > 1e6 and (not settings.normalize_rewards or reward > 1e18):
        cause = f"Rewards reach {reward:.3g}: scale them down."
    elif seen > 1e6 and not settings.normalize_observations:
        cause = f"Observations reach {seen:.3g}: scale them down."
    else:
        cause = (
            f"The likely cause is learning_rate ({highest(settings.learning_rate):g}): lower it."
        )
    return f"training diverged at update {update}: its numbers are no longer finite. {cause}"
