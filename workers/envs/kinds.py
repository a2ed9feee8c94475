"""Builds an env, and puts it behind the checks for its kind."""

import math
from dataclasses import replace

import gymnasium

from paramserver.core import env_slot
from paramserver.core.arrays import Columns
from paramserver.core.bridges.bridge import Bridge
from paramserver.core.comm.messages import EnvSetup
from paramserver.core.spaces import padding
from paramserver.core.spaces.env_description import EnvDescription
from paramserver.core.spaces.observations import ObservationLayout
from workers.envs.checked import CheckedEnv, seed_globals, user_call
from workers.envs.factory import Factory
from workers.envs.layers import has_agents, takes_turns
from workers.envs.multi_agent import ParallelEnv, TurnBasedEnv
from workers.envs.single import SingleEnv
from workers.envs.vector import VectorEnv

# A bridge enforces `env_timeout` itself, since it can say more. It gets this much longer for that.
_BRIDGE_GRACE = 25.0


def call_limit(env_timeout: float, is_bridge: bool) -> float:
    """The seconds after which a call of an env is taken for stuck."""
    return (env_timeout or math.inf) + (_BRIDGE_GRACE if is_bridge else 0)


def build(factory: Factory, slot: env_slot.EnvSlot, seed: int, timeout: float = 0) -> CheckedEnv:
    seed_globals(seed)
    with env_slot.building(slot, timeout):
        env = user_call("its constructor", factory)
    kind: type[CheckedEnv] = SingleEnv
    if isinstance(env, gymnasium.vector.VectorEnv):
        kind = VectorEnv
    elif has_agents(env):
        kind = TurnBasedEnv if takes_turns(env) else ParallelEnv
    checked = kind(env, slot, factory.time_limit)
    is_bridge = kind is SingleEnv and isinstance(getattr(env, "unwrapped", env), Bridge)
    code = factory.fingerprint(env)
    checked.description = replace(checked.description, code=code, is_bridge=is_bridge)
    return checked


def empty_columns(env: EnvDescription, setups: list[EnvSetup], envs: int) -> Columns:
    """For the observations of this many envs, with a row for each stream."""
    examples = [ObservationLayout(*setup.spaces, *setup.central).empty(0) for setup in setups]
    return padding.widest(examples, envs * env.streams_per_env)
