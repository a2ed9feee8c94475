"""About how long the learner takes for each env step, before anything is compiled."""

import itertools
import math
import time

import numpy as np

from learner.kernels import library
from paramserver.core.config.run_plan import NetworkSpec, PolicyPlan, RunPlan

MULTIPLICATIONS_PER_PIXEL = 100
# A compiled update reaches this share of the speed of bare matrix products.
_EFFICIENCY = 0.5
# Its small operations take as long as so many multiplications.
_OVERHEAD = 3e6
# Each row of a batch meets a weight so often: forwards, backwards and in target networks.
_CRITIC_PASSES, _ACTOR_PASSES, _ROLLOUT_PASSES = 4.5, 2, 3
_SOAP_COST = 1.3
# With the fused kernels, an update is about this much quicker than the figures above say.
_FUSED_GAIN = 1.5


def learner_speed() -> float:
    """The multiplications that this process does in a second. It takes a few milliseconds."""
    matrix, seconds = np.ones((128, 128), np.float32), []
    for _ in range(50):
        began = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - began)
    gain = _FUSED_GAIN if library.for_cpu().instructions else 1
    return gain * 128**3 / float(np.median(seconds))


def learner_seconds(plan: RunPlan, speed: float) -> float:
    """At the fewest updates that the plan allows. A user's encoder is left out."""
    settings, multiplications = plan.settings, 0.0
    for policy in plan.policies:
        actor, critic = (_weights(plan, policy, spec) for spec in (plan.actor, plan.critic))
        if plan.on_policy:
            for_each_row = _ROLLOUT_PASSES * (actor + critic)
            rows = plan.env.transitions_per_step / len(plan.policies)
            updates = (settings.n_epochs or 1) * rows / settings.batch_size
        else:
            critics = settings.n_critics if "n_critics" in plan.values else 0
            for_each_row = _CRITIC_PASSES * critics * critic + _ACTOR_PASSES * actor
            for_each_row = for_each_row if critics else _CRITIC_PASSES * actor
            updates = settings.updates_per_step[0]
        multiplications += updates * (settings.batch_size * for_each_row + _OVERHEAD)
    multiplications *= _SOAP_COST if settings.optimizer == "soap" else 1
    return multiplications / (_EFFICIENCY * speed)


def _weights(plan: RunPlan, policy: PolicyPlan, spec: NetworkSpec) -> float:
    """The multiplications of one forward pass of one row."""
    settings = plan.settings
    width = policy.layout.width * settings.frame_stack + policy.actions.width
    count = float(pixels(policy, settings.frame_stack) * MULTIPLICATIONS_PER_PIXEL)
    if size := spec.recurrent_size:
        # The cell has about four gates, and also reads the burn-in.
        count += 4 * size * (width + size) * (1 + settings.burn_in / settings.sequence_length)
        width += size
    return count + sum(a * b for a, b in itertools.pairwise([width, *spec.hidden]))


def pixels(policy: PolicyPlan, frames: int) -> int:
    images = (leaf for leaf in policy.layout.leaves if leaf.space.is_image)
    return sum(math.prod(leaf.image_shape) for leaf in images) * frames
