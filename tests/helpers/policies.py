"""Policies, observations and ONNX sessions to compare them on."""

import gymnasium
import numpy as np
import onnxruntime

import paramserver
from paramserver.core.policy import policy as policies
from paramserver.tools.export import export

DTYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(uint8)": np.uint8}


def shaken(policy):
    """Every weight matters, as it does not in a network that has hardly been trained."""
    import jax

    rng, (actor, weights) = np.random.default_rng(0), policies.of_agent(policy, None)
    weights = jax.tree.map(lambda x: np.asarray(x + rng.normal(0, 0.1, x.shape), x.dtype), weights)
    return paramserver.Policy({None: (actor, weights)})


def samples(space, count):
    space.seed(count)
    empty = gymnasium.vector.utils.create_empty_array(space, count)
    return gymnasium.vector.utils.concatenate(space, [space.sample() for _ in range(count)], empty)


def leaf(observation, name):
    for key in name.split("/")[1:]:
        observation = observation[key if isinstance(observation, dict) else int(key)]
    return observation


def onnx_outputs(session, frames, **more):
    """`frames` are batches of observations, the oldest first."""
    feed = dict(more)
    for port in session.get_inputs():
        if port.name not in feed:
            parts = [leaf(frame, port.name) for frame in frames]
            value = np.stack(parts, axis=1) if len(parts) > 1 else parts[0]
            feed[port.name] = value.astype(DTYPES[port.type])
    names = [port.name for port in session.get_outputs()]
    return dict(zip(names, session.run(names, feed), strict=True))


def exported(policy, action_masks=False):
    policy.save("p.msgpack")
    export("p.msgpack", "p.onnx", best=False, action_masks=action_masks)
    return onnxruntime.InferenceSession("p.onnx")
