"""DDPG (Lillicrap et al., 2016): TD3 with one critic and a plain target action."""

from learner.algorithms.td3 import TD3


class DDPG(TD3):
    # Layer norm holds back the overestimation that a second critic would.
    defaults = TD3.defaults | {"layer_norm": True}
    critics = 1
    target_noise = 0.0
