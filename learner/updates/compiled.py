"""An algorithm as compiled functions of one state, which holds the normaliser too."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from learner.algorithms.base import Batch, Metrics, State
from learner.replay.transitions import Sample
from learner.setup.run_spec import RunSpec
from learner.updates import jax_setup, normalizer
from learner.updates.devices import Placement
from paramserver.core.arrays import Params
from paramserver.core.config.settings import OF_THE_INPUTS, PER_ALGORITHM, Settings
from paramserver.core.formats import codec

# `update` gets these settings as arrays, so that a search over them compiles only once.
_TRACED = ("learning_rate", "tau", "gae_lambda", "clip_range", "vf_coef")
# The discount reaches an algorithm in its batches.
_READ = PER_ALGORITHM - {"gamma"} | OF_THE_INPUTS | {"algo_kwargs"}
# XLA's own generator compiles about a fifth sooner than JAX's default one.
_GENERATOR = "unsafe_rbg"
_MOST_KEPT = 8
_kept: dict[object, "CompiledAlgorithm"] = {}


class CompiledAlgorithm:
    def __init__(self, spec: RunSpec, settings: Settings, placement: Placement) -> None:
        self._spec, self._settings = spec, settings
        self._algorithm = spec.algorithm(settings, spec.shapes)
        self.init = jax.jit(self._init)
        self.weights = jax.jit(self._weights)
        self.updates = placement.compiled(self._updates)

    def _init(self, seed: jax.Array) -> tuple[State, Params]:
        with jax.default_prng_impl(_GENERATOR):
            state = {"algorithm": self._algorithm.init(jax.random.PRNGKey(seed))}
        if self._settings.normalize_observations:
            state["normalizer"] = normalizer.init(self._spec.layout.width)
        return state, self._weights(state)

    def _updates(
        self, state: State, sample: Sample, progress: jax.Array, traced: dict[str, Any]
    ) -> tuple[State, Params, Metrics, jax.Array]:
        spec, state, before, scaling = self._spec, dict(state), None, None
        algorithm = spec.algorithm(dataclasses.replace(self._settings, **traced), spec.shapes)
        if "normalizer" in state:
            before = normalizer.scaling(state["normalizer"])
            # It moves first, so that the policy that goes out is the very one that was trained.
            newest = jax.lax.collapse(sample["obs"]["vector"][:, :, -1], 0, 2)
            state["normalizer"] = normalizer.update(state["normalizer"], newest)
            scaling = normalizer.scaling(state["normalizer"])

        def step(inner: State, rows: Sample) -> tuple[State, Metrics]:
            stacks = rows.pop("obs"), rows.pop("next_obs")
            inputs: list[Any] = [p(jnp, x, scaling) for p in spec.preprocessors for x in stacks]
            rows["progress"] = progress
            rows["acting_obs"] = spec.preprocessors[0](jnp, stacks[0], before)
            return algorithm.update(inner, Batch(*inputs, **rows))

        with jax.default_prng_impl(_GENERATOR):
            state["algorithm"], metrics = jax.lax.scan(step, state["algorithm"], sample)
        # One sum for each array compiles much sooner than a look at each number.
        finite = jnp.isfinite(sum(leaf.sum(dtype=jnp.float32) for leaf in jax.tree.leaves(state)))
        return state, self._weights(state), metrics, finite

    def _weights(self, state: State) -> Params:
        scaling = None
        if "normalizer" in state:
            whole = normalizer.scaling(state["normalizer"])
            scaling = {name: x[: self._spec.actor.layout.width] for name, x in whole.items()}
        return {"network": self._algorithm.policy(state["algorithm"]), "normalizer": scaling}


def for_run(spec: RunSpec, placement: Placement) -> tuple[CompiledAlgorithm, dict[str, Any]]:
    """The compiled algorithm, and its traced settings. A warm rank reuses that of an earlier job.

    An algorithm sees only the learning settings, so no other can make the compiled code differ.
    """
    read = {name: getattr(spec.settings, name) for name in sorted(_READ)}
    read["precision"] = jax_setup.precision(spec.settings, placement.device)
    fixed = {name: value for name, value in read.items() if name not in _TRACED}
    key = spec.algorithm, codec.encode([fixed, spec.spaces, spec.actions.space]), placement.key
    kept = _kept.pop(key, None)
    _kept[key] = kept or CompiledAlgorithm(spec, Settings(**fixed), placement)
    if len(_kept) > _MOST_KEPT:
        del _kept[next(iter(_kept))]
    traced = {name: np.float32(read[name]) for name in _TRACED if read[name] is not None}
    return _kept[key], traced
