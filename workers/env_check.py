"""Plays a few steps of an env, and says what a training would stumble over."""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from paramserver.core.arrays import Array
from paramserver.core.comm.messages import EnvSetup, Findings
from paramserver.core.spaces import observations
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.observations import ObservationLayout
from workers.envs import infos
from workers.envs.batch import EnvBatch
from workers.envs.batches import batch_of
from workers.envs.supervised import SupervisedEnv
from workers.players import Players, RandomPlayer
from workers.step_timer import timed_steps

# It plays until one of the two is reached, and at least the fewest steps.
_MOST_STEPS, _SECONDS, _FEWEST_STEPS = 2000, 3.0, 3
_REPEATED = 3
_SLOW_RESET = 0.25
# Fewer steps say nothing about what never changes.
_ENOUGH_STEPS = 20


@dataclass
class _Played:
    vectors: list[Array] = field(default_factory=list)
    # Of the first observation and the steps that follow it.
    signs: list[object] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    reset_seconds: float = 0.0
    lengths: list[int] = field(default_factory=list)
    info_keys: set[str] = field(default_factory=set)


class EnvCheck:
    def __init__(self, env: SupervisedEnv, setups: list[EnvSetup], poll: Callable[[], None]):
        self._env, self._setups, self._poll = env, setups, poll
        self._layout = ObservationLayout(*setups[0].spaces)

    def findings(self, seed: int) -> Findings:
        played, again = self._play(seed, _MOST_STEPS), self._play(seed, _REPEATED)
        steps, problems = len(played.step_seconds), self._outside_bounds(played)
        if again.signs != played.signs[: len(again.signs)]:
            problems.append(
                "the same seed and actions gave other steps, so scores will be noisier and no run "
                "can be repeated. Draw all chance from the episode's seed."
            )
        if steps >= _ENOUGH_STEPS:
            problems += self._constant(played)
        if steps == _MOST_STEPS and not played.lengths and not self._env.description.time_limit:
            problems.append("no episode ended. If none ever does, set max_episode_steps.")
        if played.lengths and again.reset_seconds > max(
            _SLOW_RESET, sum(played.step_seconds) / len(played.lengths)
        ):
            problems.append(
                "a reset takes longer than the steps of its episode, and effort=auto times only "
                "steps. Set effort yourself, or give a ProgramEnv persistent=True."
            )
        times = statistics.median(played.step_seconds[1:]), again.reset_seconds
        said = sorted(played.info_keys), self._env.mask_source
        return Findings(steps, played.lengths, *times, *said, problems)

    def _play(self, seed: int, most: int) -> _Played:
        played, envs = _Played(), batch_of([self._env], self._setups)
        players, began = self._players(envs, np.random.default_rng(seed)), time.monotonic()
        envs.start([seed])
        played.reset_seconds, deadline = time.monotonic() - began, time.monotonic() + _SECONDS
        self._note(played, envs)
        for result, seconds in itertools.islice(timed_steps(envs, players, seed), most):
            played.step_seconds.append(seconds)
            self._note(played, envs)
            played.rewards += map(float, result.reward)
            played.signs.append(tuple(result.reward))
            for info in result.info:
                played.info_keys |= {str(k) for k, x in info.items() if infos.number(x) is not None}
            played.lengths += [envs.episode(env).length for env in result.ended]
            self._poll()
            if time.monotonic() > deadline and len(played.step_seconds) >= _FEWEST_STEPS:
                break
        return played

    def _players(self, envs: EnvBatch, rng: np.random.Generator) -> Players:
        views = self._env.description.by_agent[: len(self._setups)]
        each = [RandomPlayer(ActionLayout(view.action_space), rng) for view in views]
        streams = envs.size * self._env.description.streams_per_env
        return Players(envs, list(each), np.arange(streams) % len(each))

    def _note(self, played: _Played, envs: EnvBatch) -> None:
        played.vectors.append(envs.seen["vector"][0, : self._layout.width].copy())
        played.signs.append(observations.checksum(self._layout, envs.seen, 0))

    def _outside_bounds(self, played: _Played) -> list[str]:
        vectors, found = np.array(played.vectors), []
        for leaf in (leaf for leaf in self._layout.leaves if leaf.column == "vector"):
            low, high = (bound.ravel() for bound in leaf.space.bounds)
            values = vectors[:, leaf.span].astype(np.result_type(low, np.float32))
            if (outside := values[(values < low) | (values > high)]).size:
                found.append(
                    f"{leaf.name} held {outside[0]:g}, which is outside {leaf.space}. Training "
                    "does not mind, but check its units and the order of its numbers."
                )
        return found

    def _constant(self, played: _Played) -> list[str]:
        found = []
        if len(set(played.rewards)) == 1 and not (played.rewards[0] and played.lengths):
            found.append(
                f"every reward was {played.rewards[0]:g}. If rewards are that rare, give a "
                "controller or demos, or reward progress too."
            )
        if places := np.flatnonzero(np.ptp(played.vectors, axis=0) == 0).tolist():
            found.append(
                f"{self._layout.entry_names(places)} never changed. Check that this is meant."
            )
        return found
