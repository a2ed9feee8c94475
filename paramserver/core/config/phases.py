"""The shares of a run at which its early phases end. The learner and the explorers must agree."""

HELD_UNTIL = _HANDOVER_UNTIL = 0.5
# Held actions show the critic its way sooner, and none is held once the leash is off.
_BOTH_UNTIL = 0.3


def held_until(has_controller: bool) -> float:
    """By then the share of episodes with held actions has fallen to 0."""
    return _BOTH_UNTIL if has_controller else HELD_UNTIL


def handover_until(holds_actions: bool) -> float:
    """By then the policy has taken over from a controller or from logs."""
    return _BOTH_UNTIL if holds_actions else _HANDOVER_UNTIL
