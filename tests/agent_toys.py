"""PettingZoo envs whose transitions and best policies are known."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from toys import box


class Shifts(ParallelEnv):
    """Over 8 steps, `b` is present for the steps 2, 3, 6 and 7, and `c` never comes.

    An agent sees its number and the time, and earns 10 times that number plus the time.
    """

    metadata: ClassVar = {"name": "shifts"}
    possible_agents: ClassVar = ["a", "b", "c"]

    def observation_space(self, agent):
        return box(2, 0, 100)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def seen(self, agents):
        return {agent: np.array(["abc".index(agent), self.t], np.float32) for agent in agents}

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["a"]
        return self.seen("a"), {"a": {}}

    def step(self, actions):
        assert sorted(actions) == self.agents
        rewards = {agent: 10 * "abc".index(agent) + self.t for agent in actions}
        self.t += 1
        self.agents = {2: ["a", "b"], 4: ["a"], 6: ["a", "b"], 8: []}.get(self.t, self.agents)
        everyone = {*actions, *self.agents}
        left = {agent: agent == "b" and self.t == 4 for agent in everyone}
        infos = {agent: {"time": self.t, "is_success": self.t == 8} for agent in everyone}
        return self.seen(everyone), rewards, left, dict.fromkeys(everyone, self.t == 8), infos


class Turns(AECEnv):
    """`a` and `b` take 5 moves in turn. Move t pays the other agent 2**t. Move t must be t % 3."""

    metadata: ClassVar = {"name": "turns"}
    possible_agents: ClassVar = ["a", "b"]

    def observation_space(self, agent):
        return box(2, 0, 100)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        return np.array(["ab".index(agent), self.t], np.float32)

    def reset(self, seed=None, options=None):
        self.t, self.agents, self.agent_selection = 0, ["a", "b"], "a"
        self.rewards, self._cumulative_rewards = (dict.fromkeys("ab", 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys("ab", False) for _ in range(2))
        self.infos = {"a": {"action_mask": np.array([1, 0, 0])}, "b": {}}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            self._was_dead_step(action)
            return
        assert action == self.t % 3
        other = self.agent_selection = "b" if agent == "a" else "a"
        self._cumulative_rewards[agent], self.rewards = 0, {agent: 0, other: 2**self.t}
        self._accumulate_rewards()
        self.t += 1
        self.infos = {agent: {}, other: {"action_mask": np.arange(3) == self.t % 3}}
        self.terminations = dict.fromkeys("ab", self.t == 5)


class Copying(ParallelEnv):
    """Each agent sees -1 or 1, and earns 1 for copying it, 4 times. `kinds` are their actions."""

    metadata: ClassVar = {"name": "copying"}

    def __init__(self, kinds=("choice", "choice"), render_mode=None):
        self.kinds = {f"agent_{i}": kind for i, kind in enumerate(kinds)}
        self.possible_agents = list(self.kinds)

    def observation_space(self, agent):
        return box(3 if self.kinds[agent] == "wide" else 1)

    def action_space(self, agent):
        choices = {"choice": 2, "wide": 5}.get(self.kinds[agent])
        return spaces.Discrete(choices) if choices else box(1)

    def seen(self):
        self.signs = {agent: self.rng.choice([-1.0, 1.0]) for agent in self.possible_agents}
        return {a: np.full(self.observation_space(a).shape, s) for a, s in self.signs.items()}

    def reset(self, seed=None, options=None):
        self.t, self.agents, self.rng = 0, list(self.kinds), np.random.default_rng(seed)
        return self.seen(), {}

    def earned(self, agent, action):
        assert action in self.action_space(agent)
        sign = np.sign(action[0]) if self.kinds[agent] == "number" else {0: -1, 1: 1}.get(action)
        return float(sign == self.signs[agent])

    def step(self, actions):
        rewards = {agent: self.earned(agent, action) for agent, action in actions.items()}
        self.t += 1
        self.agents = self.agents if self.t < 4 else []
        return self.seen(), rewards, dict.fromkeys(actions, self.t == 4), {}, {}

    def render(self):
        return np.full((16, 16, 3), 60 * self.t, np.uint8)


class Delayed(Copying):
    """The sign shows only at the first step."""

    def seen(self):
        if self.t:
            return {a: np.zeros(self.observation_space(a).shape) for a in self.signs}
        return super().seen()


class Secret(Copying):
    """Both agents earn a secret, which only `state` shows."""

    def reset(self, seed=None, options=None):
        self.secret = float(np.random.default_rng(seed + 1).integers(2))
        return super().reset(seed)

    def earned(self, agent, action):
        return self.secret

    def state(self):
        return np.array([self.secret, self.t])


class Nim(AECEnv):
    """Take 1 to 3 of up to 11 sticks. The last one wins, so leaving a multiple of 4 is best."""

    metadata: ClassVar = {"name": "nim"}
    possible_agents: ClassVar = ["first", "second"]

    def observation_space(self, agent):
        return spaces.Dict(sticks=spaces.Discrete(12), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        return {"sticks": self.sticks, "action_mask": np.arange(3) < self.sticks}

    def reset(self, seed=None, options=None):
        self.sticks = int(np.random.default_rng(seed).choice([5, 6, 7, 9, 10, 11]))
        self.agents, self.agent_selection = list(self.possible_agents), "first"
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            self._was_dead_step(action)
            return
        assert action < self.sticks
        self.sticks -= action + 1
        other = self.agent_selection = "second" if agent == "first" else "first"
        if not self.sticks:
            self.rewards, self.terminations = {agent: 1, other: -1}, {agent: True, other: True}
            self._accumulate_rewards()
            self.infos = {agent: {"is_success": True}, other: {"is_success": False}}
