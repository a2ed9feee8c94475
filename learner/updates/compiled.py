"""An algorithm as compiled functions of one state, which holds the normaliser too."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from learner.algorithms.base import Metrics, State
from learner.replay.transitions import Sample
from learner.setup.run_spec import RunSpec
from learner.setup.user_code import is_users
from learner.updates import batches, jax_setup, normalizer, saved_state
from learner.updates.devices import Placement
from paramserver.core.arrays import Params
from paramserver.core.config.settings import OF_THE_INPUTS, OF_THE_MEMORY, PER_ALGORITHM, Settings
from paramserver.core.errors import InputError
from paramserver.core.formats import codec

# `update` gets these settings as arrays, so that a search over them compiles only once.
_TRACED = ("learning_rate", "tau", "gae_lambda", "clip_range", "vf_coef")
# The discount reaches an algorithm in its batches.
_READ = PER_ALGORITHM - {"gamma"} | OF_THE_INPUTS | OF_THE_MEMORY | {"algo_kwargs"}
# XLA's own generator compiles about a fifth sooner than JAX's default one.
_GENERATOR = "unsafe_rbg"
_MOST_KEPT = 8
# The fields that a `train` record has beside an algorithm's metrics.
_LOGGED = {"kind", "env_steps", "updates", "seconds", "replay_size", "gamma", "policy_lag"}
_LOGGED |= {"format_version"}
_LOGGED |= {"episodes", "episode_return", "episode_length", "success_rate", "env_restarts"}
_kept: dict[object, "CompiledAlgorithm"] = {}


class CompiledAlgorithm:
    """Outside its functions, typed random keys in the state are plain arrays."""

    def __init__(self, spec: RunSpec, settings: Settings, placement: Placement) -> None:
        self._spec, self._settings, self._width = spec, settings, spec.actor.layout.width
        self._algorithm = spec.algorithm(settings, spec.shapes)
        # The bounds of each image whose contrast is measured. A user's encoder gets it as it is.
        self._images = {
            leaf.column: leaf.pixel_bounds
            for leaf in spec.layout.leaves
            if leaf.column != "vector" and leaf.reading.stretches and spec.encoder is None
        }
        self.init = jax.jit(self._init)
        self.shapes: Any = self.init.eval_shape
        self.weights = jax.jit(self._weights)
        self.updates = placement.compiled(self._updates)

    def compile(self, *inputs: Any) -> None:
        """Prepares `updates` for such inputs."""
        self.updates.lower(*inputs).compile()

    def _init(self, seed: jax.Array) -> tuple[State, Params]:
        with jax.default_prng_impl(_GENERATOR):
            inner = jax.tree.map(jnp.asarray, self._algorithm.init(jax.random.PRNGKey(seed)))
        self._key_types = jax.tree.map(saved_state.key_type, inner)
        state = {"algorithm": saved_state.without_keys(inner)}
        if self._settings.normalize_observations:
            state["normalizer"] = normalizer.init(self._spec.layout.width)
            columns = self._spec.layout.columns
            state["extremes"] = {k: normalizer.init_extremes(columns[k][0]) for k in self._images}
        if self._settings.overlap_rounds:
            state[saved_state.LAST_MOVE] = jax.tree.map(jnp.zeros_like, self._policy(state))
        return state, self._weights(state)

    def _updates(
        self, state: State, sample: Sample, progress: jax.Array, traced: dict[str, Any]
    ) -> tuple[State, Params, Metrics, jax.Array]:
        spec, state, before, scaling = self._spec, dict(state), self._policy(state), None
        acting = before[0], None
        if (move := state.get(saved_state.LAST_MOVE)) is not None:
            acting = jax.tree.map(jnp.subtract, before, move)
        algorithm = spec.algorithm(dataclasses.replace(self._settings, **traced), spec.shapes)
        if "normalizer" in state:
            # It moves first, so that the policy that goes out is the very one that was trained.
            newest = {k: jax.lax.collapse(x[:, :, -1], 0, 2) for k, x in sample["obs"].items()}
            state["normalizer"] = normalizer.update(state["normalizer"], newest["vector"])
            extremes = state["extremes"].items()
            state["extremes"] = {k: normalizer.update_extremes(x, newest[k]) for k, x in extremes}
            scaling = self._scaling(state)

        def step(inner: State, rows: Sample) -> tuple[State, Metrics]:
            inner, metrics = algorithm.update(
                inner, batches.batch(spec, rows, scaling, *acting, progress)
            )
            return inner, _checked(metrics, spec, rows["reward"].shape)

        with jax.default_prng_impl(_GENERATOR):
            inner = saved_state.with_keys(state["algorithm"], self._key_types)
            inner, metrics = jax.lax.scan(step, inner, sample)
        state["algorithm"] = saved_state.without_keys(inner)
        if move is not None:
            state[saved_state.LAST_MOVE] = jax.tree.map(jnp.subtract, self._policy(state), before)
        # One sum for each array compiles much sooner than a look at each number.
        finite = jnp.isfinite(
            sum(leaf.real.sum(dtype=jnp.float32) for leaf in jax.tree.leaves(state))
        )
        return state, self._weights(state), metrics, finite

    def _scaling(self, state: State) -> Params:
        if "normalizer" not in state:
            return None
        images = self._images.items()
        contrasts = {k: normalizer.contrast(state["extremes"][k], bounds) for k, bounds in images}
        return normalizer.scaling(state["normalizer"]) | {"contrasts": contrasts}

    def _policy(self, state: State) -> tuple[Params, Params]:
        """The normaliser's scaling, and the network."""
        inner = saved_state.with_keys(state["algorithm"], self._key_types)
        return self._scaling(state), self._algorithm.policy(inner)

    def _weights(self, state: State) -> Params:
        scaling, network = self._policy(state)
        if scaling is not None:  # The critic's inputs come after the policy's.
            scaling |= {name: scaling[name][: self._width] for name in ("mean", "scale")}
            own = self._spec.actor.layout.columns
            scaling["contrasts"] = {k: x for k, x in scaling["contrasts"].items() if k in own}
        if not isinstance(network, dict) or "layers" not in network:
            raise InputError(
                f"{self._spec.algorithm_name}.policy must return the parameters of a "
                f"policy_network(), not a {type(network).__name__}."
            )
        if (encoder := self._spec.encoder) is not None:
            network = {**network, "encoder": encoder.weights(network["encoder"])}
        network = jax.tree.map(lambda x: x.astype(jnp.float32), network)
        return {"network": network, "normalizer": scaling}


def _checked(metrics: Metrics, spec: RunSpec, rows: tuple[int, ...]) -> Metrics:
    algorithm = spec.algorithm_name
    if spec.settings.prioritized and "td_error" not in metrics:
        raise InputError(
            f"prioritized needs the metric td_error. Return it from {algorithm}.update."
        )
    for name in sorted(metrics.keys() & _LOGGED):
        raise InputError(
            f"{algorithm}.update has a metric {name}, which the log has too. Rename it."
        )
    for name, value in metrics.items():
        if jnp.shape(value) != (wanted := rows if name == "td_error" else ()):
            raise InputError(
                f"the metric {name} of {algorithm}.update has shape {jnp.shape(value)}, and must "
                f"have {wanted}. Only td_error has a value for each row: take the mean of others."
            )
    return {name: jnp.asarray(value, jnp.float32) for name, value in metrics.items()}


def for_run(spec: RunSpec, placement: Placement) -> tuple[CompiledAlgorithm, dict[str, Any]]:
    """The compiled algorithm, and its traced settings. A warm rank reuses that of an earlier job.

    An algorithm sees only the learning settings, so no other can make the compiled code differ.
    """
    read = {name: getattr(spec.settings, name) for name in sorted(_READ)}
    read["precision"] = jax_setup.precision(spec.settings, placement.device)
    traced = {name: np.float32(read[name]) for name in _TRACED if read[name] is not None}
    if spec.encoder or is_users(spec.settings.algo):  # The user's code may read anything.
        return CompiledAlgorithm(spec, Settings(**read), placement), traced
    if read["ent_coef"] and not isinstance(read["ent_coef"], str):
        traced["ent_coef"] = np.float32(read["ent_coef"])
    fixed = {name: value for name, value in read.items() if name not in (*_TRACED, *traced)}
    key = spec.algorithm, codec.encode([fixed, spec.spaces, spec.actions.space]), placement.key
    kept = _kept.pop(key, None)
    _kept[key] = kept or CompiledAlgorithm(spec, Settings(**fixed), placement)
    if len(_kept) > _MOST_KEPT:
        del _kept[next(iter(_kept))]
    return _kept[key], traced
