"""An algorithm as compiled functions of one state, which holds the normaliser too."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from learner.algorithms.base import Metrics, State
from learner.kernels import library
from learner.replay.transitions import Sample
from learner.setup.run_setup import PolicySetup
from learner.setup.user_code import is_users
from learner.updates import batches, jax_setup, normalizer, saved_state
from learner.updates.devices import Placement
from paramserver.core.arrays import Params
from paramserver.core.config.declarations import Settings, Values, having
from paramserver.core.config.traits import Trait
from paramserver.core.errors import InputError
from paramserver.core.formats import codec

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

    def __init__(self, setup: PolicySetup, settings: Settings, placement: Placement) -> None:
        self._setup, self._settings = setup, settings
        self._actor_layout = setup.actor.layout  # Making the actor runs JAX, so it comes first.
        self._algorithm = setup.run.algorithm(settings, setup.shapes)
        # The bounds of each image whose contrast is measured. A user's encoder gets it as it is.
        self._images = {
            leaf.column: leaf.pixel_bounds
            for leaf in setup.layout.leaves
            if leaf.column != "vector" and leaf.reading.stretches and setup.encoder is None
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
            shuffled = not self._algorithm.sampler.on_policy
            state["normalizer"] = normalizer.init(self._setup.layout.width, shuffled)
            columns = self._setup.layout.columns
            state["extremes"] = {k: normalizer.init_extremes(columns[k][0]) for k in self._images}
        if self._settings.overlap_rounds:
            state[saved_state.LAST_MOVE] = jax.tree.map(jnp.zeros_like, self._policy(state))
        return state, self._weights(state)

    def _updates(
        self, state: State, sample: Sample, progress: jax.Array, traced: dict[str, Any]
    ) -> tuple[State, Params, Metrics, jax.Array]:
        setup, state = self._setup, dict(state)
        before = self._policy(state)
        scaling = None
        acting = before[0], None
        if (move := state.get(saved_state.LAST_MOVE)) is not None:
            acting = jax.tree.map(jnp.subtract, before, move)
        algorithm = setup.run.algorithm(dataclasses.replace(self._settings, **traced), setup.shapes)
        if "normalizer" in state:
            # It moves first, so that the policy that goes out is the very one that was trained.
            newest = {k: jax.lax.collapse(x[:, :, -1], 0, 2) for k, x in sample["obs"].items()}
            state["normalizer"] = normalizer.update(state["normalizer"], newest["vector"])
            extremes = state["extremes"].items()
            state["extremes"] = {k: normalizer.update_extremes(x, newest[k]) for k, x in extremes}
            scaling = self._scaling(state)

        def step(inner: State, rows: Sample) -> tuple[State, Metrics]:
            inner, metrics = algorithm.update(
                inner, batches.batch(setup, rows, scaling, *acting, progress)
            )
            return inner, _checked(metrics, setup, rows["reward"].shape)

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
            own, contrasts = self._actor_layout, scaling["contrasts"]
            scaling = {name: scaling[name][: own.width] for name in ("mean", "scale")}
            scaling["contrasts"] = {k: x for k, x in contrasts.items() if k in own.columns}
        if not isinstance(network, dict) or "layers" not in network:
            raise InputError(
                f"{self._setup.run.algorithm_name}.policy must return the parameters of a "
                f"policy_network(), not a {type(network).__name__}."
            )
        if (encoder := self._setup.encoder) is not None:
            network = {**network, "encoder": encoder.weights(network["encoder"])}
        network = jax.tree.map(lambda x: x.astype(jnp.float32), network)
        return {"network": network, "normalizer": scaling}


def _checked(metrics: Metrics, setup: PolicySetup, rows: tuple[int, ...]) -> Metrics:
    algorithm = setup.run.algorithm_name
    if setup.settings.prioritized and "td_error" not in metrics:
        raise InputError(
            f"prioritized needs the metric td_error. Return it from {algorithm}.update."
        )
    if clashes := metrics.keys() & _LOGGED:
        raise InputError(
            f"{algorithm}.update has a metric {min(clashes)}, which the log has too. Rename it."
        )
    for name, value in metrics.items():
        if jnp.shape(value) != (wanted := rows if name == "td_error" else ()):
            raise InputError(
                f"the metric {name} of {algorithm}.update has shape {jnp.shape(value)}, and must "
                f"have {wanted}. Only td_error has a value for each row: take the mean of others."
            )
    return {name: jnp.asarray(value, jnp.float32) for name, value in metrics.items()}


def traced_settings(settings: Settings) -> Values:
    """Those that `updates` gets as arrays, so that a search over them compiles only once."""
    values = {name: getattr(settings, name) for name in having(Trait.TRACED)}
    if not values["ent_coef"] or is_users(settings.algo):  # An algorithm may branch on these.
        del values["ent_coef"]
    return {k: np.float32(x) for k, x in values.items() if not isinstance(x, str | None)}


def for_policy(setup: PolicySetup, placement: Placement) -> CompiledAlgorithm:
    """A warm rank reuses that of an earlier job, or of an agent with like spaces.

    A built-in algorithm sees only the compiled settings, so no other can make its code differ.
    """
    precision = jax_setup.precision(setup.settings, placement.device)
    settings = dataclasses.replace(setup.settings, precision=precision)
    if setup.encoder or is_users(settings.algo):  # The user's code may read anything.
        return CompiledAlgorithm(setup, settings, placement)
    names = set(having(Trait.COMPILED)) - traced_settings(settings).keys()
    fixed = {name: getattr(settings, name) for name in sorted(names)}
    spaces = *setup.observed, *setup.central, setup.actions.space
    networks = setup.run.plan.actor, setup.run.plan.critic
    where = placement.key, library.choice()
    key = setup.run.algorithm, codec.encode([fixed, spaces, networks]), where
    kept = _kept.pop(key, None)
    _kept[key] = kept or CompiledAlgorithm(setup, Settings.of(fixed), placement)
    if len(_kept) > _MOST_KEPT:
        del _kept[next(iter(_kept))]
    return _kept[key]
