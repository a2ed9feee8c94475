"""EnvPool takes a seed only as it is built, so each seed needs a new pool."""

from typing import Any

from gymnasium.vector import VectorEnv

from workers.envs.layers import is_env_pool


def seeded(env: Any, seed: int) -> Any:
    """`env` with a new pool in place of its own, inside any wrappers. None if it has no pool."""
    if is_env_pool(env):
        spec = type(env.spec)
        fresh = type(env)(spec(spec.gen_config(**{**env.config, "seed": seed, "env_seed": []})))
        vars(fresh).update({k: value for k, value in vars(env).items() if k.startswith("_render")})
        env.close()
        return fresh
    for name, inner in vars(env).items():
        if isinstance(inner, VectorEnv) and inner is not env:
            if (fresh := seeded(inner, seed)) is None:
                continue
            setattr(env, name, fresh)
            return env
    return None
