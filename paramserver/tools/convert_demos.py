"""Converts a `demo_file` of OpenAI baselines. It holds pickles, so nothing else ever reads one."""

import io
import os
import sys
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from paramserver.core.comm.messages import Recipe
from paramserver.core.errors import InputError
from paramserver.core.formats import files
from paramserver.launch import packages


def convert_demos(old: str, new: str, env: str) -> str:
    """Returns a line that says what was written."""
    if Path(new).exists():
        raise InputError(f"{new} exists. Choose another name.")
    packages.load("workers")
    from workers.envs.goal_env import GoalEnv

    sys.path.append(os.getcwd())
    goal_env = GoalEnv(cloudpickle.dumps(Recipe(env, {})), 0)
    try:
        if goal_env.compute_reward is None:
            raise InputError(f"{env} has no compute_reward. Name the goal env of the file.")
        with np.load(old, allow_pickle=True) as file:
            episodes = list(zip(file["acs"], file["obs"], file["info"], strict=True))
        steps = [step for episode in episodes for step in _steps(*episode, goal_env)]
        shared = [key for key in steps[0] if all(key in step for step in steps)]
        table = {key: np.array([step[key] for step in steps]) for key in shared}
        # The scripts that wrote such files left it to the env to clip their actions.
        if hasattr(space := goal_env.action_space, "low"):
            table["actions"] = table["actions"].clip(space.low, space.high)
    except InputError:
        raise
    except Exception as error:  # Unpickling can raise anything.
        raise InputError(
            f"cannot read {old} ({error}). It needs acs, obs and info, for each episode."
        ) from None
    finally:
        goal_env.close()
    packed = io.BytesIO()
    numbers: dict[str, Any] = {k: v for k, v in table.items() if v.dtype.kind in "biuf"}
    np.savez_compressed(packed, **numbers)
    files.save(Path(new), packed.getvalue())
    return f"Wrote {len(steps):,} steps of {len(episodes):,} episodes to {new}."


def _steps(actions: Any, seen: Any, infos: Any, goal_env: Any) -> list[dict[str, Any]]:
    """The old file has no rewards and no end flags."""
    steps = []
    for i, (action, before, after, info) in enumerate(
        zip(actions, seen[:-1], seen[1:], infos, strict=True)
    ):
        reward = goal_env.compute_reward(after["achieved_goal"], before["desired_goal"], info)
        step = {"actions": action, "rewards": reward}
        step |= {"terminations": False, "truncations": i == len(actions) - 1}
        groups = {"observations": before, "next_observations": after, "infos": info}
        for prefix, parts in groups.items():
            step |= {f"{prefix}/{key}": value for key, value in parts.items()}
        steps.append(step)
    return steps
