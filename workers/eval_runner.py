"""Plays evaluation episodes whole, so that only the seed decides each."""

import dataclasses
import random
import time
from collections.abc import Callable

import numpy as np

from paramserver.core.arrays import Array, Columns, Params, Rows
from paramserver.core.comm.messages import SHORT_CAP, EnvSetup, EvalEpisode, EvalEpisodeResult
from paramserver.core.errors import Diverged
from paramserver.core.policy import policy
from paramserver.core.policy.actor import Actor, ActorState
from paramserver.core.policy.matchup import Matchup
from paramserver.core.score import present
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.space import Space
from workers.envs.batch import EnvBatch, Episode
from workers.envs.batches import batch_of
from workers.envs.supervised import SupervisedEnv
from workers.episode_info import EpisodeInfo
from workers.players import Choose, Player, Players, RandomPlayer


class EvalRunner:
    def __init__(self, env: SupervisedEnv, say: Callable[[str], None] | None = None) -> None:
        """`say` is told once of an episode that may never end."""
        self._env, self._say = env, say
        # The simulator's steps, until whoever counts them sets this back.
        self.steps = 0

    def use(self, matchup: Matchup) -> None:
        self._matchup = matchup
        files = {who.policy for who in (matchup.ours, matchup.opponent) if who and who.policy}
        self._policies = {file: policy.from_bytes(file) for file in files}

    def play(self, task: EvalEpisode, on_step: Callable[[], None]) -> list[EvalEpisodeResult]:
        """`on_step` is called after the reset and after each step."""
        if task.matchup is not None:
            self.use(task.matchup)
        # The training envs of this process go on from where their global generators were.
        numpy_state, python_state = np.random.get_state(), random.getstate()
        try:
            # The part of an episode before a crash is no score. Its seed might crash again.
            while (played := self._episodes(task, on_step)) is None:
                task = dataclasses.replace(task, seed=task.seed + 1)
            return played
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)

    def _episodes(
        self, task: EvalEpisode, on_step: Callable[[], None]
    ) -> list[EvalEpisodeResult] | None:
        """Of a vector env, the first episode of each of its first envs, so none is favoured."""
        began, env = time.monotonic(), self._env.description
        ours = np.ones(env.streams_per_env, bool)
        if self._matchup.opponent is not None:
            ours = np.array(env.sides) == task.index % 2
        envs, players = self.set_up(task.seed, ours)
        envs.start([task.seed])
        on_step()
        info = EpisodeInfo(envs, self._matchup.log_info)
        done: dict[int, tuple[Episode, dict[str, float]]] = {}
        for steps in range(max(env.time_limit or 0, task.cap)):
            if steps == SHORT_CAP and env.time_limit is None and self._say is not None:
                self._say(
                    f"an episode has not ended after {steps:,} steps, and is played on for up to "
                    f"{task.cap:,}. If episodes never end, set max_episode_steps."
                )
                self._say = None
            result = envs.step(players.act()["action"])
            self.steps += result.steps
            if result.failed:
                return None
            on_step()
            info.add(result)
            if result.ended:
                wanted = (i for i in result.ended if i < task.count)
                done = {i: (envs.episode(i), info.pop(i, ours)) for i in wanted} | done
                if len(done) == task.count:
                    break
                envs.reset(result.ended, [])
        seconds, results = (time.monotonic() - began) / task.count, []
        for i in range(task.count):
            episode, totals = done.get(i) or (envs.episode(i), info.pop(i, ours))
            episode = episode.of(ours)
            agents = present(env.names, episode.returns)
            figures = episode.total, episode.length, episode.success, i not in done, seconds
            results.append(
                EvalEpisodeResult(task.evaluation, task.index + i, *figures, agents, totals)
            )
        return results

    def set_up(self, seed: int, ours: Array) -> tuple[EnvBatch, Players]:
        """The opponent plays the agents that are not `ours`."""
        env, matchup = self._env.description, self._matchup
        rng, streams = np.random.default_rng(seed + 1), (env.vector_size or 1) * len(ours)
        # Agents that have the same policy share a player, and so a forward pass.
        players: dict[object, Player] = {}
        setups, mapping = [], []
        for name, view, is_ours in zip(env.names or [""], env.by_agent, ours, strict=True):
            who = matchup.ours if is_ours else matchup.opponent or matchup.ours
            if who.policy is None:  # The env itself asks a rule, and passes these actions over.
                key: object = name
                players[key] = RandomPlayer(ActionLayout(view.action_space), rng)
                space, mask_key = Space("Dict"), view.mask_key
            else:
                actor, weights = policy.of_agent(self._policies[who.policy], name)
                key = actor
                players[key] = players.get(key) or _greedy(
                    actor, weights, streams, view.action_space
                )
                space, mask_key = actor.spec.observation_space, actor.spec.mask_key
            setups.append(EnvSetup((space,), mask_key, log_info=matchup.log_info, rule=who.rule))
            mapping.append(list(players).index(key))
        envs = batch_of([self._env], setups if len(players) > 1 else setups[:1])
        return envs, Players(envs, list(players.values()), np.tile(mapping, envs.size))


def _greedy(actor: Actor, weights: Params, streams: int, space: Space) -> Player:
    """`space` is that of the env's actions."""
    if actor.spec.spaces_from_logs:
        return _Converting(actor, _best_action(actor, weights), streams, ActionLayout(space))
    return Player(actor, _best_action(actor, weights), streams)


class _Converting(Player):
    """For a policy that has only the range of actions that its logs had."""

    def __init__(self, actor: Actor, choose: Choose, streams: int, actions: ActionLayout) -> None:
        super().__init__(actor, choose, streams)
        self._actions = actions
        self.writes["action"] = self.writes["action"].astype(actions.dtype)

    def act(self, rows: Rows, seen: Columns, is_first: Array, forced: Array | None) -> Columns:
        chosen = super().act(rows, seen, is_first, forced)
        return chosen | {"action": self._actor.actions.converted(chosen["action"], self._actions)}


def _best_action(actor: Actor, weights: Params) -> Choose:
    def choose(_: Rows, state: ActorState, seen: Columns, first: Array) -> tuple[Array, ActorState]:
        choice, state = actor.step(weights, state, seen, first)
        if not np.isfinite(choice.outputs).all():
            raise Diverged("training diverged: the policy's outputs are not finite.")
        return choice.mode(), state

    return choose
