"""Reads a PettingZoo env, parallel or turn-based. Neither needs PettingZoo itself."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from paramserver.core.arrays import Columns
from paramserver.core.comm.messages import EnvSetup
from paramserver.core.env_slot import EnvSlot
from paramserver.core.spaces import convert, padding
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.observations import ObservationLayout
from workers.envs import infos, masks
from workers.envs.central_state import CentralState
from workers.envs.checked import CheckedEnv, finite_reward, flag, from_reset, from_step, user_call
from workers.envs.describe import MASK_KEYS, describe_agents

# An agent that has a new observation: its place among the env's, the reward since its last one,
# terminated, truncated and its info. It acts next, unless it has ended.
Report = tuple[int, float, bool, bool, dict[str, Any]]


# The reports, and the place and the reward of each agent that is paid although it is absent.
Outcome = tuple[list[Report], list[tuple[int, float]]]


class MultiAgentEnv(CheckedEnv):
    """`step` takes the action of each agent that acts, by its place, and returns an `Outcome`."""

    def __init__(self, env: Any, slot: EnvSlot, time_limit: int | None) -> None:
        super().__init__(env, slot, time_limit)
        self.description = user_call("its constructor", describe_agents, env, time_limit)
        self._agents = list(env.possible_agents)
        self._places = {agent: place for place, agent in enumerate(self._agents)}
        views = self.description.by_agent
        self._choices = [ActionLayout(view.action_space).choices for view in views]
        self._most_choices = max(self._choices)
        self._masks = [
            masks.MaskReader(view, env, functools.partial(self._mask_of, place))
            for place, view in enumerate(views)
        ]

    @property
    def mask_source(self) -> str | None:
        return next(filter(None, (reader.source for reader in self._masks)), None)

    def configure(self, setups: list[EnvSetup]) -> None:
        super().configure(setups)
        copies = len(self._agents) // len(setups)
        layouts = [ObservationLayout(*setup.spaces) for setup in setups]
        self._layouts = [(layout, layout.empty(0)) for layout in layouts] * copies
        for reader, setup in zip(self._masks, setups * copies, strict=True):
            reader.key = setup.mask_key
        self._central = None
        if setups[0].central:
            self._central = CentralState(setups)

    def _seek_masks(self) -> None:
        if not self._steps:
            first, *others = self._masks
            first.seek_attributes(*others)

    def _mask_of(self, place: int, given: Any) -> Any:
        """An agent's mask, from a method of the env or from its masks by agent, or for all."""
        agent = self._agents[place]
        if callable(given):
            if agent not in self._env.agents:  # It has left, and the method may no longer know it.
                return None
            given = given(agent) if inspect.signature(given).parameters else given()
        if isinstance(given, Mapping) and (not given or not given.keys().isdisjoint(self._agents)):
            return given.get(agent)
        is_listed = isinstance(given, list | tuple | np.ndarray) and len(given) == len(self._agents)
        if is_listed and np.shape(given[place]) == (self._choices[place],):
            return given[place]
        return given

    def _of_absent(self, rewards: Mapping[Any, Any], present: Any) -> list[tuple[int, float]]:
        paid = []
        for agent in (agent for agent in rewards if agent not in present):
            try:
                reward = finite_reward(rewards[agent])
            except ValueError as error:
                raise ValueError(f"for {agent}, {error}") from None
            if reward and agent not in self._places:
                raise ValueError(f"it pays {agent!r}, which is not among its possible_agents")
            if reward:
                paid.append((self._places[agent], reward))
        return paid

    def _report(self, agent: Any, result: tuple[Any, ...], into: Columns, row: int) -> Report:
        """`result` is as a single env's `step` gives it. An agent that ends may show nothing."""
        if (place := self._places.get(agent)) is None:
            raise ValueError(f"the agent {agent!r} is not among its possible_agents")
        observation, reward, terminated, truncated, info = result
        try:
            reward, terminated = finite_reward(reward), flag("terminated", terminated)
            truncated = flag("truncated", truncated) or self._steps >= self._time_limit
            info = infos.readable(info, self._info_keys) if isinstance(info, dict) else {}
            last, (layout, example) = terminated or truncated, self._layouts[place]
            if observation is not None or not last:
                layout.write(observation, padding.crop(into, example), row + place)
                mask = self._masks[place].one(observation, info, last)
                masks.write(mask, into, row + place, self._most_choices)
                self._shown[place] = observation, mask
        except ValueError as error:
            raise ValueError(f"for {agent}, {error}") from None
        return place, reward, terminated, truncated, info

    def _move(self, agent: Any, given: Any) -> Any:
        place = self._places[agent]
        return self._ask_rule(place) if place in self._rules else given

    def _read_state(self, observations: dict[Any, Any]) -> None:
        assert self._central is not None
        if self.description.state_space is not None:
            self._central.read_state(user_call("state", self._env.state))
        else:
            self._central.read_observations([observations.get(agent) for agent in self._agents])


class ParallelEnv(MultiAgentEnv):
    def step(self, action: dict[int, Any], into: Columns, row: int) -> Any:
        self._acted = {self._agents[place]: move for place, move in action.items()}
        return super().step(dict(self._acted), into, row)

    def _by_rules(self, action: dict[Any, Any]) -> Any:
        return {agent: self._move(agent, move) for agent, move in action.items()}

    def _reset(self, seed: int, into: Columns, row: int) -> Outcome:
        observations, info_of = from_reset(user_call("reset", self._env.reset, seed=seed))
        self._acted = {}
        outcome = self._read((observations, {}, {}, {}, info_of), into, row)
        if not outcome[0]:
            raise ValueError("its list `agents` is empty")
        return outcome

    def _read(self, result: Any, into: Columns, row: int) -> Outcome:
        self._seek_masks()
        *values, info_of = from_step(result)
        for name, value in zip(("observation", "reward", "terminated", "truncated"), values):  # noqa: B905
            if not isinstance(value, dict):
                raise ValueError(f"{name} must be a dict by agent, not {convert.brief(value)}")
        observations, rewards, terminations, truncations = values
        if not hasattr(self._env, "agents"):
            raise ValueError("it has no list `agents` of those that are present")
        info_of, reports = info_of if isinstance(info_of, dict) else {}, []
        present = dict.fromkeys(self._env.agents)
        for key in (key for key in MASK_KEYS if key in info_of):  # One entry holds all agents'.
            for agent in present.keys() & self._places.keys():
                mask = self._mask_of(self._places[agent], info_of[key])
                info_of = info_of | {agent: {key: mask, **(info_of.get(agent) or {})}}
        for agent in self._acted | present:
            terminated = terminations.get(agent, False)
            truncated = truncations.get(agent, False) or (agent not in present and not terminated)
            own = observations.get(agent), rewards.get(agent, 0.0), terminated, truncated
            reports.append(self._report(agent, (*own, info_of.get(agent)), into, row))
        if self._central is not None:
            self._read_state(observations)
            self._central.write([report[0] for report in reports], into, row)
        return reports, self._of_absent(rewards, self._acted | present)


class TurnBasedEnv(MultiAgentEnv):
    """PettingZoo's AEC form. The steps that only remove an agent are taken here."""

    def step(self, action: dict[int, Any], into: Columns, row: int) -> Any:
        (move,) = action.values()
        return super().step(move, into, row)

    def _by_rules(self, action: Any) -> Any:
        return self._move(self._env.agent_selection, action)

    def _reset(self, seed: int, into: Columns, row: int) -> Outcome:
        user_call("reset", self._env.reset, seed=seed)
        reports, _ = self._read(None, into, row)
        if not reports or reports[-1][2] or reports[-1][3]:
            raise ValueError("no agent can act")
        return reports, []

    def _read(self, result: Any, into: Columns, row: int) -> Outcome:
        self._seek_masks()
        env, reports = self._env, {}
        of_absent = self._of_absent(getattr(env, "rewards", {}), set(env.agents))
        if self._central is not None and env.agents:
            present = () if self.description.state_space else env.agents
            self._read_state({agent: user_call("observe", env.observe, agent) for agent in present})
        while env.agents:
            if (agent := env.agent_selection) in reports:
                raise ValueError(
                    f"{agent} has ended, but is still selected. For such an agent, step must "
                    "call self._was_dead_step(action)"
                )
            last = user_call("last", env.last)
            reports[agent] = self._report(agent, last, into, row)
            if not (last[2] or last[3]):
                break
            user_call("step", env.step, None)
        if self._steps >= self._time_limit:
            for agent in (agent for agent in env.agents if agent not in reports):
                reports[agent] = self._report(
                    agent, user_call("last", self._last, agent), into, row
                )
        if self._central is not None:
            self._central.write([report[0] for report in reports.values()], into, row)
        return list(reports.values()), of_absent

    def _last(self, agent: Any) -> tuple[Any, ...]:
        """As the env's `last`, for an agent whose turn it is not."""
        env = self._env
        flags = env.terminations[agent], env.truncations[agent]
        return env.observe(agent), env._cumulative_rewards[agent], *flags, env.infos[agent]
