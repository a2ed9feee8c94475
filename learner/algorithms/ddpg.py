"""DDPG (Lillicrap et al., 2016): TD3 with one critic and a plain target action."""

from learner.algorithms.td3 import TD3


class DDPG(TD3):
    defaults = TD3.defaults | {"n_critics": 1}
    target_noise = 0.0
