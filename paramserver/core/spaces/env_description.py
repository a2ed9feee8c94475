"""An env as plain data: its spaces, and its agents or its size if it has those."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from paramserver.core.spaces.space import Space, difference

MAX_AGENTS = 2000
MAX_ENVS = 65_536
# What a central critic reads lies under this key, beside the agent's own observation.
CENTRAL = "central_critic"


@dataclass(frozen=True)
class Agent:
    name: str
    observation_space: Space
    action_space: Space
    mask_key: str | None = None


@dataclass(frozen=True)
class EnvDescription:
    """With several agents, the spaces and `mask_key` are those of the first."""

    name: str
    observation_space: Space
    action_space: Space
    has_goals: bool = False
    time_limit: int | None = None
    # The key under which a Dict observation holds the action mask, if it does.
    mask_key: str | None = None
    # Whether the env says that what looks like an action mask is none.
    ignores_masks: bool = False
    # Of a vector env: how many envs it holds, and the name of its autoreset mode.
    vector_size: int | None = None
    autoreset: str | None = None
    # Of a PettingZoo env.
    agents: tuple[Agent, ...] = ()
    turn_based: bool = False
    state_space: Space | None = None
    # A fingerprint of the env's code, and after a space that of the evaluation env's, if that is
    # another. Runs of earlier releases have none.
    code: str | None = None
    # Whether its simulator computes elsewhere, so that an explorer's envs step at the same time.
    is_bridge: bool = False

    @property
    def names(self) -> list[str]:
        return [agent.name for agent in self.agents]

    @property
    def mask_space(self) -> Space | None:
        return None if self.mask_key is None else self.observation_space.part(self.mask_key)

    @property
    def streams_per_env(self) -> int:
        """A stream is one agent in one env."""
        return len(self.agents) or 1

    @property
    def transitions_per_step(self) -> int:
        """While all agents are present."""
        return 1 if self.turn_based else self.streams_per_env

    @cached_property
    def by_agent(self) -> list["EnvDescription"]:
        """With the spaces of each agent in turn. An env of one agent gives itself."""
        fields = ("observation_space", "action_space", "mask_key")
        views = [replace(self, **{f: getattr(agent, f) for f in fields}) for agent in self.agents]
        return views or [self]

    @property
    def sides(self) -> list[int] | None:
        """Each agent's side, if there are two agents, or two teams such as red_N and blue_N."""
        teams = self.names
        if len(teams) > 2:
            teams = [re.sub(r"\d+$", "", name) for name in teams]
        return [int(team != teams[0]) for team in teams] if len(set(teams)) == 2 else None

    def with_readings(self, image_size: int) -> "EnvDescription":
        return self._with_spaces(lambda space, _: space.with_readings(image_size), self)

    def read_as(self, stored: "EnvDescription", readings: bool) -> "EnvDescription":
        """As `Space.read_as`, for all that the env shows."""
        return self._with_spaces(lambda ours, theirs: ours.read_as(theirs, readings), stored)

    def _with_spaces(
        self, change: Callable[[Space, Space], Space], other: "EnvDescription"
    ) -> "EnvDescription":
        """`change` gets each observation space, and its counterpart in `other`."""
        theirs = {agent.name: agent.observation_space for agent in other.agents}
        agents = []
        for agent in self.agents:
            counterpart = theirs.get(agent.name, other.observation_space)
            space = change(agent.observation_space, counterpart)
            agents.append(replace(agent, observation_space=space))
        state = self.state_space and change(self.state_space, other.state_space or self.state_space)
        space = change(self.observation_space, other.observation_space)
        return replace(self, observation_space=space, agents=tuple(agents), state_space=state)

    def central_space(self) -> Space:
        """Which agent is valued, and the env's state or else every agent's observation."""
        state = self.state_space
        if state is None:
            parts = tuple(agent.observation_space for agent in self.agents)
            state = Space("Tuple", keys=tuple(range(len(parts))), parts=parts)
        agent = Space("Discrete", np.array(0), np.array(len(self.agents) - 1))
        both = Space("Dict", keys=("agent", "state"), parts=(agent, state))
        return Space("Dict", keys=(CENTRAL,), parts=(both,))

    def mismatch(self, observation: Space, action: Space) -> str | None:
        """How this env fails to offer these spaces. A Dict may have further keys."""
        keys = tuple(map(str, observation.keys))
        offered = self.observation_space
        if offered.kind == observation.kind == "Dict":
            offered = offered.only(keys)
        problem = difference("observation", observation, offered)
        return problem or difference("action", action, self.action_space)

    def unlike(self, other: "EnvDescription") -> str | None:
        """How this env differs from another of the same job."""
        if self.vector_size != other.vector_size:
            return f"it holds {self.vector_size or 1} env(s), not {other.vector_size or 1}"
        if self.names != other.names:
            return f"its agents are {self.names}, not {other.names}"
        pairs = zip(self.by_agent, other.by_agent, strict=True)
        problems = (a.mismatch(b.observation_space, b.action_space) for a, b in pairs)
        return next(filter(None, problems), None)

    def unlike_agents(self) -> str | None:
        """How the agents differ, if one policy cannot serve them all."""
        for agent in self.agents[1:]:
            problem = difference("observation", self.observation_space, agent.observation_space)
            if problem := problem or difference("action", self.action_space, agent.action_space):
                return f"for {agent.name} {problem} as for {self.agents[0].name}"
        return None
