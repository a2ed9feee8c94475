"""Learns tic-tac-toe against a pool of its own earlier policies.

Evaluation envs get no opponents, so the score is always that against random moves.
"""

import gymnasium
import numpy as np

import paramserver

CELLS = np.arange(9).reshape(3, 3)
LINES = np.array([*CELLS, *CELLS.T, CELLS.diagonal(), CELLS[::-1].diagonal()])


class TicTacToe(gymnasium.Env):
    """The player's marks are 1, and the opponent's -1."""

    observation_space = gymnasium.spaces.MultiDiscrete([3] * 9, start=[-1] * 9)
    action_space = gymnasium.spaces.Discrete(9)

    def __init__(self):
        self.pool = [None]  # None moves at random.

    def add_opponent(self, policy):
        self.pool.append(policy)

    def action_masks(self):
        return self.board == 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.board = np.zeros(9, np.int64)
        self.opponent = self.pool[self.np_random.integers(len(self.pool))]
        if self.np_random.random() < 0.5:
            self.answer()
        return self.board, {}

    def answer(self):
        free = self.action_masks()
        if self.opponent is None:
            move = self.np_random.choice(np.flatnonzero(free))
        else:
            move, _ = self.opponent.predict(-self.board, deterministic=False, action_masks=free)
        self.board[move] = -1

    def winner(self):
        sums = self.board[LINES].sum(axis=1)
        return int(3 in sums) - int(-3 in sums)

    def step(self, action):
        self.board[action] = 1
        if not self.winner() and not self.board.all():
            self.answer()
        winner = self.winner()
        return self.board, winner, bool(winner or self.board.all()), False, {}


def add_to_pool(event):
    if event.kind == "evaluation":
        event.run.call_envs("add_opponent", event.run.policy())


result = paramserver.train(
    TicTacToe, steps=40_000, eval_every=8000, eval_episodes=200, callback=add_to_pool
)
print(f"Wins less losses against random moves: {result.summary['eval']['mean_return']:.2f} a game.")
