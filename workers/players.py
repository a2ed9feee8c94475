"""Who chooses the action of each stream of a batch."""

from collections.abc import Callable

import numpy as np

from paramserver.core.arrays import ALL, Array, Columns, Rows, copy, take
from paramserver.core.policy.actor import Actor, ActorState
from paramserver.core.spaces import padding
from paramserver.core.spaces.actions import ActionLayout
from workers.envs.batch import EnvBatch
from workers.leash import Leash

# From some streams' states and observations, and which of those begin an episode, to their
# actions and new states.
Choose = Callable[[Rows, ActorState, Columns, Array], tuple[Array, ActorState]]


class Player:
    """One policy, and what it remembers of each of a batch's streams."""

    def __init__(
        self, actor: Actor, choose: Choose, streams: int, leash: Leash | None = None
    ) -> None:
        self._actor, self._choose, self._leash = actor, choose, leash
        self.state = actor.initial_state(streams)
        self.reads = actor.layout.empty(0) | actor.actions.empty_mask(0)
        self.writes = {"action": np.zeros((0, actor.actions.size), actor.actions.dtype)}
        if leash is not None:
            action = self.writes["action"]
            self.writes |= {"drawn": action, "shown": action.astype(np.float32)}
        if actor.carry_width:
            self.writes |= dict.fromkeys(("carry", "next_carry"), self.state["carry"][:0])

    def act(self, rows: Rows, seen: Columns, is_first: Array, forced: Array | None) -> Columns:
        """The actions, with a recurrent policy's carry before and after them."""
        actor, before = self._actor, take(self.state, rows)
        actions, state = self._choose(rows, before, seen, is_first)
        chosen = {"action": actions if forced is None else forced}
        if self._leash is not None:
            chosen = self._leash.apply(chosen["action"], is_replayed=forced is not None)
        if not state:
            return chosen
        state = actor.acted(state, chosen["action"])
        if actor.carry_width:
            chosen |= actor.carry(before, is_first) | {"next_carry": state["carry"]}
        if rows is ALL:
            self.state = state
        else:
            self.state = copy(self.state)
            for name, column in state.items():
                self.state[name][rows] = column
        return chosen


class RandomPlayer(Player):
    """It reads only masks."""

    def __init__(self, actions: ActionLayout, rng: np.random.Generator) -> None:
        self._actions, self._rng = actions, rng
        self.state, self.reads = {}, actions.empty_mask(0)
        self.writes = {"action": np.zeros((0, actions.size), actions.dtype)}

    def act(self, rows: Rows, seen: Columns, is_first: Array, forced: Array | None) -> Columns:
        return {"action": self._actions.uniform(self._rng, len(is_first), seen.get("mask"))}


class Players:
    """`mapping` has, for each stream, the index of its player in `each`."""

    def __init__(self, envs: EnvBatch, each: list[Player], mapping: Array) -> None:
        self._envs, self.each, self.mapping = envs, each, mapping
        self._latest = padding.widest([player.writes for player in each], len(mapping))
        self._remembers = any(player.state for player in each)
        self._unread = np.zeros(len(mapping), bool)

    def act(self, forced: Array | None = None) -> Columns:
        """Every stream's latest choice, which is new for those that act now."""
        envs = self._envs
        is_first = envs.is_first() if self._remembers else self._unread
        if envs.acting is ALL and len(self.each) == 1:
            self._latest = self.each[0].act(ALL, envs.seen, is_first, forced)
            return self._latest
        self._latest, acting = copy(self._latest), np.arange(len(self.mapping))[envs.acting]
        indices = self.mapping[acting]
        for index in sorted(set(indices.tolist())):
            player, rows = self.each[index], acting[indices == index]
            seen = take(padding.crop(envs.seen, player.reads), rows)
            for name, column in player.act(rows, seen, is_first[rows], None).items():
                self._latest[name][rows, : column.shape[1]] = column
        return self._latest
