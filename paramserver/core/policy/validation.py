"""Checks a policy from a file, before its arrays could take any amount of memory or time."""

import numpy as np

from paramserver.core.arrays import Params
from paramserver.core.policy import recurrent
from paramserver.core.policy.actor import MAX_FRAME_STACK, Actor, PolicySpec
from paramserver.core.policy.distributions import HEADS
from paramserver.core.spaces.images import ImageSpec

_MAX_CHANNELS = 1024
# No encoder's strides leave more pixels than this to fill up.
_MOST_PADDING = 8


def require_sound(spec: PolicySpec, weights: Params) -> None:
    """Raises ValueError, or whatever NumPy raises for arrays that do not fit."""
    if spec.head not in HEADS or not 1 <= spec.frame_stack <= MAX_FRAME_STACK:
        raise ValueError("its head or its frame stack is unknown")
    if spec.recurrent is not None and not 1 <= (spec.recurrent_size or 0) <= recurrent.MAX_SIZE:
        raise ValueError("its memory has an impossible size")
    choices = (leaf.counts for _, leaf in spec.action_space.leaves() if leaf.kind != "Box")
    if sum(map(sum, choices)) > weights["network"]["layers"][-1]["b"].size:
        raise ValueError("its weights do not fit its spaces")
    for _, leaf in spec.observation_space.leaves():
        if leaf.reading is not None:
            _check_reading(leaf.reading, *leaf.sides)
    actor = Actor(spec)
    _check_shapes(actor, weights)
    stack = actor.layout.empty(1, spec.frame_stack)
    with np.errstate(all="ignore"):
        if actor.encoder is not None:
            inputs = actor.preprocess(np, stack, weights["normalizer"])
            actor.encoder.check(weights["network"]["encoder"], inputs.parts)
        # One trial step proves that the weights fit the spaces.
        trial, _ = actor.forward(weights, stack, None)
        # An observation of zeros may be impossible, and the user's encoder may divide by it.
        is_finite = actor.encoder is not None or np.isfinite(trial.outputs).all()
        fits = trial.fits(actor.actions) and trial.outputs.shape == (1, trial.width(actor.actions))
        if not (fits and is_finite):
            raise ValueError("its weights do not fit its spaces")
        actor.actions.to_env(trial.sample(np.random.default_rng(0)))


def _check_reading(reading: ImageSpec, height: int, width: int) -> None:
    if not (1 <= reading.shrink <= min(height, width) and 1 <= reading.levels <= reading.shrink**2):
        raise ValueError("an image is shrunk by an impossible factor")
    for read, side in ((reading.height, height), (reading.width, width)):
        if not 1 <= read <= side // reading.shrink + _MOST_PADDING:
            raise ValueError("an image is read at an impossible size")


def _check_shapes(actor: Actor, weights: Params) -> None:
    """Odd shapes could broadcast a small file's arrays into huge ones."""
    network, spec = weights["network"], actor.spec
    convolutions = [layer for encoder in network["encoders"] for layer in encoder]
    dense = list(network["layers"])
    normalizer = dict(weights["normalizer"] or {})
    shapes = []
    for name, contrast in normalizer.pop("contrasts", {}).items():
        shapes += [(contrast["black"], list(actor.layout.columns[name][0])), (contrast["gain"], [])]
    shapes += [(x, [actor.layout.width]) for x in normalizer.values()]
    shapes += [(network["log_std"], [actor.actions.numbers])] if "log_std" in network else []
    if spec.recurrent and (size := spec.recurrent_size):
        memory, width = network["memory"], recurrent.CELLS[spec.recurrent].gates * size
        shapes += [(memory["u"], [size, width]), (memory["b"], [width])]
        dense.append({"w": memory["w"], "b": memory["b"]})
    for layer in (*convolutions, *dense):
        shapes += [(x, [layer["w"].shape[-1]]) for name, x in layer.items() if name != "w"]
    if (
        any(list(x.shape) != shape for x, shape in shapes)
        or any(layer["w"].ndim != 2 or not layer["w"].size for layer in dense)
        or any(
            not 0 < min(c["w"].shape) <= max(c["w"].shape) <= _MAX_CHANNELS for c in convolutions
        )
    ):
        raise ValueError("its weights have impossible shapes")
