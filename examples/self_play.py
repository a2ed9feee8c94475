"""Learns PettingZoo's tic-tac-toe by self-play, and plays it against every perfect opponent."""

import functools
import sys

import numpy as np

import paramserver

CELLS = np.arange(9).reshape(3, 3)
LINES = [*CELLS, *CELLS.T, CELLS.diagonal(), CELLS[::-1].diagonal()]


# A board has 1 for the player who is to move, and -1 for the other.
def after(board, cell):
    return tuple(-1 if i == cell else -mark for i, mark in enumerate(board))


def free(board):
    lost = any(all(board[i] == -1 for i in line) for line in LINES)
    return None if lost else [cell for cell in range(9) if not board[cell]]


@functools.cache
def value(board):
    """1, 0 or -1, if both play perfectly from here."""
    if (cells := free(board)) is None:
        return -1
    return max((-value(after(board, cell)) for cell in cells), default=0)


def losses(policy, board, policy_moves):
    """How many games the policy loses, of all that a perfect opponent can play."""
    if not (cells := free(board)):
        return int(cells is None and policy_moves)
    if policy_moves:
        marks = np.reshape(board, (3, 3))
        planes = np.stack([marks == 1, marks == -1], axis=-1)
        cells = [policy.act({"observation": planes, "action_mask": marks.ravel() == 0})]
    else:
        cells = [cell for cell in cells if -value(after(board, cell)) == value(board)]
    return sum(losses(policy, after(board, cell), not policy_moves) for cell in cells)


def lost_games(policy):
    return sum(losses(policy, (0,) * 9, begins) for begins in (True, False))


if __name__ == "__main__":
    steps = sys.argv[1] if sys.argv[1:] else 500_000
    result = paramserver.train("pettingzoo.classic.tictactoe_v3:env", self_play=True, steps=steps)
    print(f"Against random moves: {result.summary['eval']['mean_return']:.2f} a game.")
    print(f"Games lost to perfect play: {lost_games(result.policy)}.")
