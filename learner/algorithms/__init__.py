"""The registry. Without `algo`, a run takes the first entry that suits its env and its settings."""

import pkgutil

from learner.algorithms.base import Algorithm

# Each class lies in the file of its name in lower case, which is also its name as `algo`.
_CLASSES = ("SAC", "PPO", "DQN", "TD3", "DDPG", "TQC")
ALGORITHMS: dict[str, type[Algorithm]] = {
    name.lower(): pkgutil.resolve_name(f"{__name__}.{name.lower()}:{name}") for name in _CLASSES
}
