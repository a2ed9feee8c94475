"""GRU and LSTM cells, over an array namespace: `numpy` or `jax.numpy`.

A cell reads the observation's features and the last action. Its parameters are `w` and `b` for
those, and `u` for its own output. A carry is the cell's state, followed by the last action.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from paramserver.core.arrays import Params

MAX_SIZE = 4096


def sigmoid(xp: Any, x: Any) -> Any:
    return 0.5 + 0.5 * xp.tanh(0.5 * x)


def project(xp: Any, params: Params, features: list[Any], action: Any) -> Any:
    """The part of a step that does not depend on the step before."""
    return xp.matmul(xp.concatenate([*features, action], axis=-1), params["w"]) + params["b"]


def gru(xp: Any, params: Params, projected: Any, state: Any) -> Any:
    """Cho et al. (2014). The gates are in the order keep, reset, candidate."""
    size = state.shape[-1]
    own = xp.matmul(state, params["u"])
    gates = sigmoid(xp, projected[:, : 2 * size] + own[:, : 2 * size])
    candidate = xp.tanh(projected[:, 2 * size :] + gates[:, size:] * own[:, 2 * size :])
    return candidate + gates[:, :size] * (state - candidate)


def lstm(xp: Any, params: Params, projected: Any, state: Any) -> Any:
    """Gers et al. (2000). The gates are in the order keep, input, output, candidate.

    The state is the output, and then the cell.
    """
    size = state.shape[-1] // 2
    total = projected + xp.matmul(state[:, :size], params["u"])
    gates, candidate = sigmoid(xp, total[:, : 3 * size]), xp.tanh(total[:, 3 * size :])
    cell = gates[:, :size] * state[:, size:] + gates[:, size : 2 * size] * candidate
    return xp.concatenate([gates[:, 2 * size :] * xp.tanh(cell), cell], axis=-1)


class Cell(NamedTuple):
    """`gates` and `states` are the widths of `u` and of the state, in units of the cell's size."""

    step: Callable[[Any, Params, Any, Any], Any]
    gates: int
    states: int


# Policy files store these names.
CELLS = {"gru": Cell(gru, 3, 1), "lstm": Cell(lstm, 4, 2)}


def carry_width(kind: str, size: int, action_width: int) -> int:
    return CELLS[kind].states * size + action_width


def advance(xp: Any, kind: str, params: Params, features: list[Any], carry: Any) -> tuple[Any, Any]:
    """The cell's output and its new state."""
    size = len(params["u"])
    width = CELLS[kind].states * size
    projected = project(xp, params, features, carry[:, width:])
    state = CELLS[kind].step(xp, params, projected, carry[:, :width])
    return state[:, :size], state
