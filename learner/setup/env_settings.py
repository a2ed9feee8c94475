"""The settings that follow from the kind of env: a vector env's size, and the agents' policies."""

from typing import Any

from learner.algorithms.base import Algorithm
from learner.replay.rollout_sampler import RolloutSampler
from paramserver.core.config.settings import Settings
from paramserver.core.errors import InputError
from paramserver.core.policy import matchup
from paramserver.core.spaces.env_description import MAX_ENVS, EnvDescription


def fixed_by(env: EnvDescription, given: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """They go over a stored run's and the preset's."""
    if size := env.vector_size:
        if given.get("envs_per_explorer", size) != size:
            raise InputError(
                f"each explorer holds one {env.name}, which has {size} envs. Leave "
                "envs_per_explorer out, and set the size as you build the vector env."
            )
        return {"envs_per_explorer": size, "policies": given.get("policies")}
    if not env.agents:
        return {"policies": given.get("policies")}
    problem = env.unlike_agents()
    policies = {**stored, **given}.get("policies", "separate" if problem else "shared")
    if problem and (policies == "shared" or given.get("self_play")):
        fix = "Leave self_play out: separate policies learn against each other"
        fix = fix if given.get("self_play") else "Set policies to separate"
        raise InputError(f"the agents of {env.name} cannot share a policy, since {problem}. {fix}.")
    return {"policies": policies}


def check(run: Settings, env: EnvDescription, algorithm: type[Algorithm]) -> None:
    if run.envs > MAX_ENVS:
        raise InputError(
            f"the job has {run.envs:,} envs, and the limit is {MAX_ENVS:,}. Use fewer explorers, "
            "or fewer envs in each."
        )
    if run.deterministic and env.vector_size:
        raise InputError(
            f"deterministic must seed and step each env alone, which the vector env {env.name} "
            "cannot. Return a single env from the factory, or leave deterministic out."
        )
    for name in ("policies", "central_critic"):
        if getattr(run, name) and not env.agents:
            raise InputError(f"{name} needs several agents, and {env.name} has one. Leave it out.")
    if run.self_play:
        matchup.require_two_sides(env, "self_play")
    if run.policies == "separate" and run.self_play:
        raise InputError("self_play trains one policy for both sides. Leave policies out.")
    if run.policies == "separate" and algorithm.sampler is not RolloutSampler:
        cause = f" They are needed since {why}." if (why := env.unlike_agents()) else ""
        raise InputError(f"separate policies learn only from rollouts.{cause} Use --algo ppo.")
