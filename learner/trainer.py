"""Runs an algorithm's updates, many to one compiled call, on a thread beside the loop."""

import time
from collections import deque
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from learner import normalizer
from learner.algorithms.base import Batch, Metrics, State
from learner.devices import Placement
from learner.plan import Plan
from learner.replay.transitions import Sample
from paramserver.core import seeds
from paramserver.core.codec import Array
from paramserver.core.errors import RunError
from paramserver.core.networks import Params

# XLA's own generator compiles about a fifth sooner than JAX's default one.
_GENERATOR = "unsafe_rbg"


@dataclass(frozen=True)
class Update:
    """The result of one compiled call. `errors` belong to the replay's `slots`."""

    weights: Params
    metrics: dict[str, float]
    slots: Array
    errors: Array | None
    seconds: float


class Trainer:
    def __init__(self, plan: Plan, device: Any) -> None:
        self._plan, self._algorithm = plan, plan.algorithm
        self.placement = Placement(device, whole_batches=plan.on_policy)
        self._call = self.placement.compiled(self._many_updates)
        seed = np.uint32(seeds.derive(plan.settings.seed, "networks"))
        self._state = jax.jit(self._init)(jax.device_put(seed, device))
        self._thread = futures.ThreadPoolExecutor(1, "trainer")
        self._running: deque[futures.Future[Update]] = deque()
        self._diverged = False

    def _init(self, seed: jax.Array) -> State:
        with jax.default_prng_impl(_GENERATOR):
            state = {"algorithm": self._algorithm.init(jax.random.PRNGKey(seed))}
        if self._plan.settings.normalize_observations:
            state["normalizer"] = normalizer.init(self._plan.layout.width)
        return state

    def _many_updates(
        self, state: State, sample: Sample, progress: jax.Array
    ) -> tuple[State, Params, Metrics, jax.Array]:
        state, scaling = dict(state), None
        if "normalizer" in state:
            # It moves first, so that the policy that goes out is the very one that was trained.
            newest = jax.lax.collapse(sample["obs"]["vector"][:, :, -1], 0, 2)
            state["normalizer"] = normalizer.update(state["normalizer"], newest)
            scaling = normalizer.scaling(state["normalizer"])

        def step(inner: State, rows: Sample) -> tuple[State, Metrics]:
            stacks = rows.pop("obs"), rows.pop("next_obs")
            views: list[Any] = [
                view(jnp, stack, scaling) for view in self._plan.views for stack in stacks
            ]
            return self._algorithm.update(inner, Batch(*views, **{**rows, "progress": progress}))

        with jax.default_prng_impl(_GENERATOR):
            state["algorithm"], metrics = jax.lax.scan(step, state["algorithm"], sample)
        finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]).all()
        return state, self._weights(state), metrics, finite

    def _weights(self, state: State) -> Params:
        scaling = None
        if "normalizer" in state:
            whole = normalizer.scaling(state["normalizer"])
            scaling = {name: x[: self._plan.actor.layout.width] for name, x in whole.items()}
        return {"network": self._algorithm.policy(state["algorithm"]), "normalizer": scaling}

    def weights(self) -> Params:
        """Call it only before `spread`."""
        return jax.tree.map(np.array, jax.jit(self._weights)(self._state))

    def spread(self) -> None:
        """Joins this state to those of the other learners, which must hold the same."""
        self._state = self.placement.put(jax.tree.map(np.array, self._state))

    def start(self, sample: Sample, slots: Array, progress: float, done_before: int) -> None:
        """`sample` is this learner's slice. It moves to the device while the last call runs."""
        inputs = (
            self.placement.put(sample, sliced=True),
            self.placement.put(np.array(progress, np.float32)),
        )
        self._running.append(self._thread.submit(self._run, inputs, sample, slots, done_before))

    def _run(
        self, inputs: tuple[Any, Any], sample: Sample, slots: Array, done_before: int
    ) -> Update:
        began = time.monotonic()
        self._state, *results = self._call(self._state, *inputs)
        weights, metrics, finite = jax.tree.map(np.array, results)
        errors = metrics.pop("td_error", None)
        sound: Any = np.isfinite(list(metrics.values())).all(axis=0)
        if not (finite and sound.all()):
            self._diverged = True
            update = done_before + 1 + (len(sound) - 1 if sound.all() else int(sound.argmin()))
            raise RunError(_divergence(self._plan, sample, update))
        means = {name: float(values.mean(dtype=np.float64)) for name, values in metrics.items()}
        return Update(weights, means, slots, errors, time.monotonic() - began)

    def finished(self) -> Update | None:
        return (
            self._running.popleft().result() if self._running and self._running[0].done() else None
        )

    def wait(self, seconds: float) -> None:
        """Sleeps, but no longer than the oldest running call takes."""
        if self._running:
            futures.wait([self._running[0]], seconds)
        else:
            time.sleep(seconds)

    @property
    def diverged(self) -> bool:
        return self._diverged

    def save(self) -> dict[str, Array]:
        """Each array of the state under its path. Call it only while no update is running."""
        return {name: np.array(leaf) for name, leaf in _named(self._state).items()}

    def restore(self, saved: dict[str, Array], networks_only: bool = False) -> str | None:
        """Returns the first part that does not fit, and then changes nothing."""
        ours = _named(self._state)
        if networks_only:
            saved = {name: x for name, x in saved.items() if _is_network(name)}
        wanted = {name for name in ours if not networks_only or _is_network(name)}
        for name in sorted(wanted | saved.keys()):
            if name not in saved or name not in wanted:
                return f"only one of them has {name}"
            if (saved[name].shape, saved[name].dtype) != (ours[name].shape, ours[name].dtype):
                return f"{name} has shape {saved[name].shape}, not {ours[name].shape}"
        leaves = [
            jax.device_put(np.array(saved.get(name, leaf)), self.placement.device)
            for name, leaf in ours.items()
        ]
        self._state = jax.tree.unflatten(jax.tree.structure(self._state), leaves)
        return None

    def close(self, wait: bool = False) -> None:
        self._thread.shutdown(wait, cancel_futures=not wait)


def _named(state: State) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def _is_network(name: str) -> bool:
    return not {"optimizer", "key", "step", "actor_loss"} & set(name.split("/"))


def _divergence(plan: Plan, sample: Sample, update: int) -> str:
    reward, seen = (
        float(np.abs(x).max(initial=0)) for x in (sample["reward"], sample["obs"]["vector"])
    )
    if reward > 1e6:
        cause = f"Rewards reach {reward:.3g}: scale them down."
    elif seen > 1e6:
        cause = f"Observations reach {seen:.3g}: scale them down."
    else:
        cause = (
            f"The likely cause is learning_rate ({max(plan.settings.learning_rate):g}): lower it."
        )
    return f"training diverged at update {update}: its numbers are no longer finite. {cause}"
