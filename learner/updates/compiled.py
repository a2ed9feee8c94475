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
from paramserver.core.config.settings import FIELDS, INPUTS, PER_ALGORITHM, Settings
from paramserver.core.formats import codec
from paramserver.core.policy.networks import Params

# `update` gets these settings as arrays, so that a search over them compiles only once.
_TRACED = ("learning_rate", "gamma", "tau", "gae_lambda", "clip_range", "vf_coef")
_READ = PER_ALGORITHM | {name for name, f in FIELDS.items() if f.metadata["group"] == INPUTS}
# XLA's own generator compiles about a fifth sooner than JAX's default one.
_GENERATOR = "unsafe_rbg"
_MOST_KEPT = 8
_kept: dict[object, "CompiledAlgorithm"] = {}


class CompiledAlgorithm:
    def __init__(self, plan: RunSpec, settings: Settings, placement: Placement) -> None:
        self._plan, self._settings = plan, settings
        self._algorithm = plan.algorithm(settings, plan.shapes)
        self.init = jax.jit(self._init)
        self.weights = jax.jit(self._weights)
        self.updates = placement.compiled(self._updates)

    def _init(self, seed: jax.Array) -> tuple[State, Params]:
        with jax.default_prng_impl(_GENERATOR):
            state = {"algorithm": self._algorithm.init(jax.random.PRNGKey(seed))}
        if self._settings.normalize_observations:
            state["normalizer"] = normalizer.init(self._plan.layout.width)
        return state, self._weights(state)

    def _updates(
        self, state: State, sample: Sample, progress: jax.Array, traced: dict[str, Any]
    ) -> tuple[State, Params, Metrics, jax.Array]:
        plan, state, scaling = self._plan, dict(state), None
        algorithm = plan.algorithm(dataclasses.replace(self._settings, **traced), plan.shapes)
        if "normalizer" in state:
            # It moves first, so that the policy that goes out is the very one that was trained.
            newest = jax.lax.collapse(sample["obs"]["vector"][:, :, -1], 0, 2)
            state["normalizer"] = normalizer.update(state["normalizer"], newest)
            scaling = normalizer.scaling(state["normalizer"])

        def step(inner: State, rows: Sample) -> tuple[State, Metrics]:
            stacks = rows.pop("obs"), rows.pop("next_obs")
            views: list[Any] = [
                view(jnp, stack, scaling) for view in plan.views for stack in stacks
            ]
            return algorithm.update(inner, Batch(*views, **{**rows, "progress": progress}))

        with jax.default_prng_impl(_GENERATOR):
            state["algorithm"], metrics = jax.lax.scan(step, state["algorithm"], sample)
        # One sum for each array compiles much sooner than a look at each number.
        finite = jnp.isfinite(sum(leaf.sum(dtype=jnp.float32) for leaf in jax.tree.leaves(state)))
        return state, self._weights(state), metrics, finite

    def _weights(self, state: State) -> Params:
        scaling = None
        if "normalizer" in state:
            whole = normalizer.scaling(state["normalizer"])
            scaling = {name: x[: self._plan.actor.layout.width] for name, x in whole.items()}
        return {"network": self._algorithm.policy(state["algorithm"]), "normalizer": scaling}


def for_run(plan: RunSpec, placement: Placement) -> tuple[CompiledAlgorithm, dict[str, Any]]:
    """The run's program, and its dials. A warm rank reuses the program of an earlier job.

    An algorithm sees only the learning settings, so no other can make two programs differ.
    """
    read = {name: getattr(plan.settings, name) for name in sorted(_READ)}
    read["precision"] = jax_setup.precision(plan.settings, placement.device)
    fixed = {name: value for name, value in read.items() if name not in _TRACED}
    key = plan.algorithm, codec.encode([fixed, plan.spaces, plan.actions.space]), placement.key
    _kept[key] = (
        _kept.pop(key) if key in _kept else CompiledAlgorithm(plan, Settings(**fixed), placement)
    )
    if len(_kept) > _MOST_KEPT:
        del _kept[next(iter(_kept))]
    traced = {name: np.float32(read[name]) for name in _TRACED if read[name] is not None}
    return _kept[key], traced
