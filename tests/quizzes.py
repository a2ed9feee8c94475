"""Envs whose right answer is known, and in which a careless reader loses it."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from toys import box


class Quiz(gymnasium.Env):
    """`show` draws one of two answers. Naming it pays 1, on top of `wage`."""

    action_space = spaces.Discrete(2)

    def __init__(self, observation_space, show, wage=0.0, ends=True):
        self.observation_space, self.show, self.wage, self.ends = (
            observation_space,
            show,
            wage,
            ends,
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        self.shown = self.show(self.side, self.np_random)
        return self.shown, {}

    def step(self, action):
        return self.shown, self.wage + (action == self.side), self.ends, not self.ends, {}


def gauge(scale=1.0, offset=0.0, dtype=np.float64, **options):
    def show(side, rng):
        return np.array([offset + scale * rng.uniform(0.1, 1) * (1 if side else -1)])

    return Quiz(box(1, -np.inf, np.inf, dtype), show, **options)


def marked(size, row, value):
    """One half of a row, beside a bright corner that never changes."""

    def show(side, _):
        image = np.zeros((size, size), np.uint8)
        image[row, slice(size // 2, None) if side else slice(size // 2)] = value
        image[:2, :2] = 255
        return image

    return Quiz(box((size, size), 0, 255, np.uint8), show)


MASK_FORMS = ("info", "step", "late", "method", "attribute", "singular", "observation", "parts")


class Gates(gymnasium.Env):
    """Over 6 steps, one of three gates is open, and it raises at any other. It pays 1 a step."""

    def __init__(self, form):
        self.form, self.observation_space, self.action_space = form, box(1), spaces.Discrete(3)
        if form == "method":
            self.action_masks = lambda: self.open
        elif form == "observation":
            self.observation_space = spaces.Dict(x=box(1), action_mask=spaces.MultiBinary(3))
        elif form == "parts":
            self.action_space = spaces.Dict(gate=spaces.Discrete(3))
            masks = spaces.Dict(gate=spaces.MultiBinary(3))
            self.observation_space = spaces.Dict(x=box(1), action_mask=masks)

    def show(self):
        seen, self.open = np.zeros(1, np.float32), np.ones(3, np.int8)
        if self.t < {"step": 1, "late": 3}.get(self.form, 0):
            return seen, {}
        self.open = np.int8(np.arange(3) == self.np_random.integers(3))
        if self.form in ("attribute", "singular"):
            setattr(self, "action_mask" + "s" * (self.form == "attribute"), self.open)
        if self.form in ("observation", "parts"):
            mask = {"gate": self.open} if self.form == "parts" else self.open
            return {"x": seen, "action_mask": mask}, {}
        return seen, {"action_mask": self.open} if self.form in ("info", "step", "late") else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show()

    def step(self, action):
        assert self.open[action["gate"] if self.form == "parts" else action], "a closed gate"
        self.t += 1
        seen, info = self.show()
        return seen, 1.0, self.t == 6, False, info


class GatesForTwo(ParallelEnv):
    metadata: ClassVar = {"name": "gates"}
    possible_agents: ClassVar = ["a", "b"]

    render_mode = None

    def __init__(self, form):
        self.form, self.own = form, {agent: Gates(form) for agent in self.possible_agents}
        if form == "method":
            self.action_masks = lambda agent: self.own[agent].open

    def observation_space(self, agent):
        return self.own[agent].observation_space

    def action_space(self, agent):
        return self.own[agent].action_space

    def by_agent(self, results):
        if self.form == "attribute":
            self.action_masks = {agent: env.open for agent, env in self.own.items()}
        if self.form == "singular":
            self.action_mask = np.stack([env.open for env in self.own.values()])
        return tuple(dict(zip(self.own, x, strict=True)) for x in zip(*results, strict=True))

    def reset(self, seed=None, options=None):
        self.agents = list(self.own)
        return self.by_agent([env.reset(seed=seed + i) for i, env in enumerate(self.own.values())])

    def step(self, actions):
        result = self.by_agent([env.step(actions[agent]) for agent, env in self.own.items()])
        self.agents = [] if result[2]["a"] else self.agents
        return result


class GatesInTurn(AECEnv):
    """Two agents take the steps of one `Gates` in turn."""

    metadata: ClassVar = {"name": "gates"}
    possible_agents: ClassVar = ["a", "b"]

    def __init__(self, form):
        self.gates = Gates(form)

    def __getattr__(self, name):
        return (
            getattr(self.gates, name)
            if "action_mask" in name
            else object.__getattribute__(self, name)
        )

    def observation_space(self, agent):
        return self.gates.observation_space

    def action_space(self, agent):
        return self.gates.action_space

    def observe(self, agent):
        return self.seen

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = ["a", "b"], "a"
        self.rewards, self._cumulative_rewards = dict.fromkeys("ab", 0), dict.fromkeys("ab", 0)
        self.terminations, self.truncations = (dict.fromkeys("ab", False) for _ in range(2))
        self.seen, info = self.gates.reset(seed=seed)
        self.infos = dict.fromkeys("ab", info)

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            return self._was_dead_step(action)
        self.seen, _, over, _, info = self.gates.step(action)
        self._cumulative_rewards[agent], self.agent_selection = 2, "b" if agent == "a" else "a"
        self.infos, self.terminations = dict.fromkeys("ab", info), dict.fromkeys("ab", over)


def gates(kind, form):
    """Every kind of env returns 6, if no closed gate is tried."""
    if kind in ("parallel", "turns"):
        return (GatesForTwo if kind == "parallel" else GatesInTurn)(form)
    if kind == "single":
        return gymnasium.wrappers.RecordEpisodeStatistics(Gates(form))
    return gymnasium.vector.SyncVectorEnv([lambda: Gates(form)] * 3, autoreset_mode=kind)


class Season(gymnasium.Env):
    """Action 1 pays 1 up to step 6,000 and then costs 2, until the episode ends at `length`."""

    observation_space, action_space = box(1), spaces.Discrete(2)

    def __init__(self, length=12_000):
        self.length, self.seen = length, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.seen, {}

    def step(self, action):
        self.t += 1
        return (
            self.seen,
            action * (1.0 if self.t <= 6000 else -2.0),
            False,
            self.t == self.length,
            {},
        )


class Relay(ParallelEnv):
    """The runner leaves after a step. After three, both get 10. With `returns`, it then runs on."""

    metadata: ClassVar = {"name": "relay"}
    possible_agents: ClassVar = ["runner", "anchor"]

    def __init__(self, returns=False):
        self.length = 4 if returns else 3

    def observation_space(self, agent):
        return box(1, 0, 9)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, list(self.possible_agents)
        return {agent: np.zeros(1) for agent in self.agents}, {}

    def step(self, actions):
        self.t += 1
        self.agents = ["anchor"] if self.t < 3 else list(self.possible_agents)
        self.agents = self.agents if self.t < self.length else []
        seen = {agent: np.array([self.t]) for agent in {*actions, *self.agents}}
        left = {agent: agent not in self.agents for agent in seen}
        return seen, dict.fromkeys(self.possible_agents, 10.0 * (self.t == 3)), left, {}, {}


class Undeclared(gymnasium.vector.VectorEnv):
    """It pays 1 a step, and resets within its third without saying so."""

    num_envs, single_observation_space, single_action_space = 2, box(1, 0, 3), spaces.Discrete(2)

    def __init__(self, key=None):
        self.key = key

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros((2, 1)), {}

    def step(self, actions):
        self.t = (self.t + 1) % 3
        info = {self.key: np.full((2, 1), 3.0)} if self.key and not self.t else {}
        return np.full((2, 1), self.t), np.ones(2), np.zeros(2, bool), np.full(2, not self.t), info
