"""One env in every form: any of its observations and actions, behind any kind of interface."""

import csv
import sys
from typing import ClassVar

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces

import paramserver

from toys import box

LENGTH = 8
OBSERVATIONS = {
    "vector": box(3),
    "image": box((16, 16), 0, 255, np.uint8),
    "goals": spaces.Dict(observation=box(2), achieved_goal=box(2), desired_goal=box(2)),
}
ACTIONS = {
    "box": box(2),
    "discrete": spaces.Discrete(3),
    "mixed": spaces.Dict(setting=box(1), tool=spaces.Discrete(3)),
}
# Its arguments are the length of an episode, and the size of an observation.
PROGRAM = """
import os, random, sys
length, size = map(int, sys.argv[1:])
out = open(os.environ["PARAMSERVER_OBSERVATIONS"], "w")
actions = open(os.environ["PARAMSERVER_ACTIONS"])
random.seed(os.environ["PARAMSERVER_SEED"])
for step in range(length + 1):
    seen = [random.randrange(2) for _ in range(size)]
    print(2 * (step == length), random.random(), *seen, 1, file=out, flush=True)
    if step < length:
        actions.readline()
"""


class Plant(gymnasium.Env):
    """It shows noise, and insists on valid actions. With `masks`, the last choice is forbidden."""

    def __init__(self, seen="vector", actions="box", masks=False):
        self.observation_space, self.action_space = OBSERVATIONS[seen], ACTIONS[actions]
        self.info = {"heat": 1.0} | ({"action_mask": np.array([1, 1, 0])} if masks else {})

    def observe(self):
        size = spaces.flatdim(self.observation_space)
        return spaces.unflatten(self.observation_space, self.np_random.integers(2, size=size))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), dict(self.info)

    def step(self, action):
        assert self.action_space.contains(action), action
        if "action_mask" in self.info:
            assert (action["tool"] if isinstance(action, dict) else action) != 2
        self.t += 1
        reward = float(spaces.flatten(self.action_space, action)[0])
        return self.observe(), reward, False, self.t == LENGTH, dict(self.info)

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(axis=-1)


class Pair(pettingzoo.ParallelEnv):
    """Two agents with a plant each."""

    metadata: ClassVar = {"name": "pair"}
    possible_agents: ClassVar = ["left", "right"]

    def __init__(self, **form):
        self.plants = {agent: Plant(**form) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.plants[agent].observation_space

    def action_space(self, agent):
        return self.plants[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self._by_agent([plant.reset(seed=seed) for plant in self.plants.values()])

    def step(self, actions):
        results = self._by_agent([plant.step(actions[a]) for a, plant in self.plants.items()])
        self.agents = [agent for agent, truncated in results[3].items() if not truncated]
        return results

    def _by_agent(self, results):
        return tuple(dict(zip(self.plants, x, strict=True)) for x in zip(*results, strict=True))


def make(kind="single", **form):
    plant = Plant(**form)
    both = plant.observation_space, plant.action_space

    def simulate(decide, seed):
        (seen, info), reward, truncated = plant.reset(seed=seed), 0.0, False
        while not truncated:
            seen, reward, _, truncated, info = plant.step(decide(seen, reward, info=info))
        decide(seen, reward, truncated=True, info=info)

    match kind:
        case "vector":
            return gymnasium.vector.SyncVectorEnv([lambda: Plant(**form)] * 2)
        case "agents":
            return Pair(**form)
        case "callback":
            return paramserver.CallbackEnv(simulate, *both)
        case "program":
            command = [sys.executable, "-ISc", PROGRAM, str(LENGTH), str(spaces.flatdim(both[0]))]
            return paramserver.ProgramEnv(command, *both, info=["heat"])
    return plant


def box_rule(observation):
    return np.float32([0.5, 0])


def discrete_rule(observation):
    return 1


def mixed_rule(observation):
    return {"setting": np.float32([0.5]), "tool": 1}


def write_table(path, kind="single", **form):
    """Logs four episodes of its rule, and returns the `demo_columns`."""
    plant, rule = Plant(**form), globals()[form.get("actions", "box") + "_rule"]
    columns, rows = {"reward": ["reward"], "episode": ["episode"], "info": ["heat"]}, []
    for episode in range(4):
        seen, _ = plant.reset(seed=episode)
        for _ in range(LENGTH):
            action = rule(seen)
            after, reward, *_ = plant.step(action)
            row = {"reward": reward, "episode": episode, "heat": 1}
            for role, value in {"observation": seen, "action": action}.items():
                parts = value.items() if isinstance(value, dict) else [(None, value)]
                for key, part in parts:
                    cells = {f"{key or role}{i}": x for i, x in enumerate(np.ravel(part))}
                    columns[f"{role}.{key}" if key else role] = list(cells)
                    row |= cells
            rows.append(row)
            seen = after
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return columns


class Encoder:
    """One layer on all of the observation."""

    def init(self, key, x):
        import jax

        return 0.1 * jax.random.normal(key, (self._flat(x).shape[1], 4))

    def apply(self, params, x):
        return self._flat(x) @ params

    def _flat(self, x):
        import jax

        return jax.numpy.hstack([part.reshape(len(part), -1) for part in jax.tree.leaves(x)])
