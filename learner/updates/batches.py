"""Turns a sampler's rows into the `Batch` that an algorithm gets, inside the compiled update."""

from typing import Any

import jax
import jax.numpy as jnp

from learner.algorithms.base import Batch
from learner.networks.memory import Sequences
from learner.replay.transitions import Sample
from learner.setup.run_setup import PolicySetup
from paramserver.core.arrays import Params
from paramserver.core.policy.inputs import Inputs

_POLICY, _CRITIC = 0, 1


def batch(
    setup: PolicySetup,
    rows: Sample,
    scaling: Params,
    acting_scaling: Params,
    acting_policy: Params,
    progress: Any,
) -> Batch:
    """`acting_scaling` is the normaliser as the explorers had it."""
    rows = dict(rows)
    stacks, steps = (rows.pop("obs"), rows.pop("next_obs")), rows.pop("history", None)

    def inputs(reader: int, scaling: Params) -> list[Inputs]:
        """The observation and the next one."""
        preprocess = setup.preprocessors[reader]
        both = [preprocess(jnp, stack, scaling) for stack in stacks]
        if steps is None:
            return both
        flat = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), steps["obs"])
        history = Sequences(
            preprocess(jnp, flat, scaling),
            setup.actions.encode(jnp, steps["action"]),
            steps["is_first"],
            steps["carry"] if reader == _POLICY else jnp.zeros_like(steps["carry"]),
            steps["places"],
            steps["elapsed"],
        )
        after = history._replace(places=steps["next_places"], elapsed=steps["next_elapsed"])
        return [both[0]._replace(history=history), both[1]._replace(history=after)]

    (obs, next_obs), (critic_obs, next_critic_obs) = (
        inputs(r, scaling) for r in (_POLICY, _CRITIC)
    )
    is_scaled = scaling is not None and setup.layout.width
    rows["acting_obs"] = inputs(_POLICY, acting_scaling)[0] if is_scaled else obs
    rows["progress"] = progress
    return Batch(obs, next_obs, critic_obs, next_critic_obs, **rows, acting_policy=acting_policy)
