"""An operator's rule for reservoir.f90."""


def rule(observation):
    """Release more when the price is above its mean."""
    return [6.0 if observation[1] > 60 else 2.0]
