"""The registry. Without `algo`, a run takes the first entry that suits its env and its settings."""

from learner.algorithms import ddpg, dqn, ppo, sac, td3, tqc
from learner.algorithms.base import Algorithm

ALGORITHMS: dict[str, type[Algorithm]] = {
    "sac": sac.SAC,
    "ppo": ppo.PPO,
    "dqn": dqn.DQN,
    "td3": td3.TD3,
    "ddpg": ddpg.DDPG,
    "tqc": tqc.TQC,
}
