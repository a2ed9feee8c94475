"""Reads a PettingZoo env, parallel or turn-based. Neither needs PettingZoo itself."""

from typing import Any

from paramserver.core.arrays import Columns
from paramserver.core.comm.messages import EnvSetup
from paramserver.core.env_slot import EnvSlot
from paramserver.core.spaces import convert, padding
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.observations import ObservationLayout
from workers.envs import infos
from workers.envs.central_state import CentralState
from workers.envs.checked import CheckedEnv, finite_reward, flag, from_reset, from_step, user_call
from workers.envs.describe import describe_agents
from workers.envs.masks import Masks

# An agent that has a new observation: its place among the env's, the reward since its last one,
# terminated, truncated and its info. It acts next, unless it has ended.
Report = tuple[int, float, bool, bool, dict[str, Any]]


class _Reader:
    """Copies the observations of the agents that one policy acts for."""

    def __init__(self, setup: EnvSetup, actions: ActionLayout) -> None:
        self.layout, self.masks = ObservationLayout(*setup.spaces), Masks(actions, setup.mask_key)
        self.columns = self.layout.empty(0) | actions.empty_mask(0)


class MultiAgentEnv(CheckedEnv):
    """`step` takes the action of each agent that acts, by its place, and returns `Report`s."""

    def __init__(self, env: Any, slot: EnvSlot, time_limit: int | None) -> None:
        super().__init__(env, slot, time_limit)
        self.description = user_call("its constructor", describe_agents, env, time_limit)
        self._agents = list(env.possible_agents)
        self._observations: dict[int, Any] = {}
        self._places = {agent: place for place, agent in enumerate(self._agents)}

    def configure(self, setups: list[EnvSetup]) -> None:
        super().configure(setups)
        agents = zip(setups, self.description.agents, strict=False)
        readers = [_Reader(setup, ActionLayout(agent.action_space)) for setup, agent in agents]
        self._readers = readers * (len(self._agents) // len(readers))
        self._central = None
        if setups[0].central:
            self._central = CentralState(setups)

    def _find_masks(self, info_of: dict[Any, Any]) -> None:
        each = (info_of.get(agent) for agent in self._agents)
        pairs = zip(self._readers, each, strict=True)
        sources = [r.masks.source(info if isinstance(info, dict) else {}) for r, info in pairs]
        self.mask_source = next(filter(None, sources), None)

    def _report(self, agent: Any, result: tuple[Any, ...], into: Columns, row: int) -> Report:
        """`result` is as a single env's `step` gives it. An agent that ends may show nothing."""
        if (place := self._places.get(agent)) is None:
            raise ValueError(f"the agent {agent!r} is not among its possible_agents")
        observation, reward, terminated, truncated, info = result
        self._observations[place] = observation
        try:
            reward, terminated = finite_reward(reward), flag("terminated", terminated)
            truncated = flag("truncated", truncated) or self._steps >= self._time_limit
            info = infos.readable(info, self._info_keys) if isinstance(info, dict) else {}
            last, reader = terminated or truncated, self._readers[place]
            if observation is not None or not last:
                own = padding.crop(into, reader.columns)
                reader.layout.write(observation, own, row + place)
                if "mask" in own:
                    own["mask"][row + place] = reader.masks.one(observation, info, last)
                if not self.mask_source and reader.masks.source(info):
                    raise ValueError(
                        "info has an action mask, but had none at reset. Add it there too"
                    )
        except ValueError as error:
            raise ValueError(f"for {agent}, {error}") from None
        return place, reward, terminated, truncated, info

    def _move(self, agent: Any, given: Any) -> Any:
        place = self._places[agent]
        return self._ask_rule(place, self._observations[place]) if place in self._rules else given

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

    def _reset(self, seed: int, into: Columns, row: int) -> list[Report]:
        observations, info_of = from_reset(user_call("reset", self._env.reset, seed=seed))
        self._find_masks(info_of)
        self._acted = {}
        if not (reports := self._read((observations, {}, {}, {}, info_of), into, row)):
            raise ValueError("its list `agents` is empty")
        return reports

    def _read(self, result: Any, into: Columns, row: int) -> list[Report]:
        *values, info_of = from_step(result)
        for name, value in zip(("observation", "reward", "terminated", "truncated"), values):  # noqa: B905
            if not isinstance(value, dict):
                raise ValueError(f"{name} must be a dict by agent, not {convert.brief(value)}")
        observations, rewards, terminations, truncations = values
        if not hasattr(self._env, "agents"):
            raise ValueError("it has no list `agents` of those that are present")
        info_of, reports = info_of if isinstance(info_of, dict) else {}, []
        present = dict.fromkeys(self._env.agents)
        for agent in self._acted | present:
            terminated = terminations.get(agent, False)
            truncated = truncations.get(agent, False) or (agent not in present and not terminated)
            own = observations.get(agent), rewards.get(agent, 0.0), terminated, truncated
            reports.append(self._report(agent, (*own, info_of.get(agent)), into, row))
        if self._central is not None:
            self._read_state(observations)
            self._central.write([report[0] for report in reports], into, row)
        return reports


class TurnBasedEnv(MultiAgentEnv):
    """PettingZoo's AEC form. The steps that only remove an agent are taken here."""

    def step(self, action: dict[int, Any], into: Columns, row: int) -> Any:
        (move,) = action.values()
        return super().step(move, into, row)

    def _by_rules(self, action: Any) -> Any:
        return self._move(self._env.agent_selection, action)

    def _reset(self, seed: int, into: Columns, row: int) -> list[Report]:
        user_call("reset", self._env.reset, seed=seed)
        self._find_masks(getattr(self._env, "infos", {}))
        reports = self._read(None, into, row)
        if not reports or reports[-1][2] or reports[-1][3]:
            raise ValueError("no agent can act")
        return reports

    def _read(self, result: Any, into: Columns, row: int) -> list[Report]:
        env, reports = self._env, {}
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
        return list(reports.values())

    def _last(self, agent: Any) -> tuple[Any, ...]:
        """As the env's `last`, for an agent whose turn it is not."""
        env = self._env
        flags = env.terminations[agent], env.truncations[agent]
        return env.observe(agent), env._cumulative_rewards[agent], *flags, env.infos[agent]
