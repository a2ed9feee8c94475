"""The registry. Without `algo`, a run takes the first entry that suits its env and its settings."""

import pkgutil

from learner.algorithms.base import Algorithm

# file:class. The file's name is the algorithm's.
_ENTRIES = (
    "sac:SAC",
    "ppo:PPO",
    "dqn:DQN",
    "td3:TD3",
    "ddpg:DDPG",
    "tqc:TQC",
)
ALGORITHMS: dict[str, type[Algorithm]] = {
    entry.partition(":")[0]: pkgutil.resolve_name(f"{__name__}.{entry}") for entry in _ENTRIES
}
