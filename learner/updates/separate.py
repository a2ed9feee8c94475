"""For a policy for each agent: a compiled algorithm for each, behind the methods of one."""

from typing import Any

import jax
import numpy as np

from learner.algorithms.base import Metrics, State
from learner.replay.transitions import Sample
from learner.setup.run_spec import RunSpec
from learner.updates import compiled, saved_state
from learner.updates.devices import Placement
from paramserver.core.arrays import Params


class SeparateAlgorithms:
    """Agents with like spaces share their compiled code. A sample has an entry for each agent."""

    def __init__(self, specs: dict[str, RunSpec], placement: Placement) -> None:
        self._each = {}
        for name, spec in specs.items():
            self._each[name], self.traced = compiled.for_run(spec, placement)

    def init(self, seed: jax.Array) -> tuple[State, Params]:
        each = enumerate(self._each.values())
        return _joined([algorithm.init(seed + np.uint32(i)) for i, algorithm in each])

    def shapes(self, seed: jax.Array) -> tuple[State, Params]:
        return _joined([algorithm.shapes(seed) for algorithm in self._each.values()])

    def weights(self, state: State) -> Params:
        pairs = zip(self._each.values(), state["policies"], strict=True)
        return {"policies": [algorithm.weights(own) for algorithm, own in pairs]}

    def compile(self, state: State, sample: Sample, *rest: Any) -> None:
        for (name, algorithm), own in zip(self._each.items(), state["policies"], strict=True):
            algorithm.compile(own, sample[name], *rest)

    def updates(
        self, state: State, sample: Sample, *rest: Any
    ) -> tuple[State, Params, Metrics, bool]:
        """A policy that has no rows in `sample` stays as it is."""
        metrics: Metrics = {}
        results, finite = [], True
        for (name, algorithm), own in zip(self._each.items(), state["policies"], strict=True):
            if name not in sample:
                results.append((saved_state.unmoved(own), algorithm.weights(own)))
                continue
            own, weights, measured, is_finite = algorithm.updates(own, sample[name], *rest)
            results.append((own, weights))
            metrics |= {f"{metric}/{name}": value for metric, value in measured.items()}
            finite &= bool(is_finite)
        return *_joined(results), metrics, finite


def _joined(pairs: list[tuple[State, Params]]) -> tuple[State, Params]:
    states, weights = zip(*pairs, strict=True)
    return {"policies": list(states)}, {"policies": list(weights)}
