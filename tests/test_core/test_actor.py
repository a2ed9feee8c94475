"""What an actor remembers between steps."""

import numpy as np

from paramserver.core.policy.actor import Actor, PolicySpec
from paramserver.core.spaces.space import Space


def test_frames_stay_within_their_stream_and_episode_and_no_state_is_changed_in_place():
    one, three = (Space("Box", -np.ones(n), np.ones(n)) for n in (1, 3))
    actor = Actor(PolicySpec(one, three, "gaussian", "relu", frame_stack=3))
    # The network passes its three frames through.
    network = {"encoders": [], "layers": [{"w": np.eye(3), "b": np.zeros(3)}]}
    weights, state, seen = {"network": network, "normalizer": None}, actor.initial_state(2), []
    for step, is_first in enumerate([[True, True], [False, False], [False, True]], 1):
        # The second number is for the critic alone.
        frame = {"vector": np.array([[step, 99], [-step, 99]], np.float32)}
        actor.step(weights, state, frame, np.array(is_first))
        policy, state = actor.step(weights, state, frame, np.array(is_first))
        seen.append(policy.mode().tolist())
    assert seen == [[[1, 1, 1], [-1, -1, -1]], [[1, 1, 2], [-1, -1, -2]], [[1, 2, 3], [-3, -3, -3]]]
