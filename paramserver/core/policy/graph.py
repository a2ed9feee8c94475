"""A user's encoder as data: a list of operations from a fixed set, which NumPy runs.

Every value is float32, with the batch in its first axis. Booleans are 0 and 1, and whole numbers
are exact up to 2**24. Whatever follows from the parameters alone has been worked out by the
learner, and comes as a list of weights.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paramserver.core.arrays import Array

MAX_OPERATIONS = 10_000
# For one observation, over all operations.
MAX_VALUES, MAX_PRODUCTS = 2**25, 2**32
# A least-squares fit of log(erfc(x) / t) + x**2 over t = 1 / (1 + x / 2), the highest power first.
_ERFC_TERMS = (
    0.066877227,
    -0.498208173,
    1.35813484,
    -1.64954208,
    0.762499996,
    -0.198719521,
    0.430000271,
    0.994218094,
    -1.26526087,
)


@dataclass(frozen=True)
class Operation:
    """Values are numbered from 0: the inputs, then each result. Weights count down from -1."""

    name: str
    operands: list[int]
    argument: Array | None = None


@dataclass(frozen=True)
class Graph:
    operations: list[Operation]
    output: int


def _erfc(x: Any) -> Any:
    """By a polynomial that was fitted to log(erfc), so that it is precise far into the tail too."""
    t = 1 / (1 + 0.5 * np.abs(x))
    series = functools.reduce(lambda total, term: total * t + term, _ERFC_TERMS)
    tail = t * np.exp(series - x * x)
    return np.where(x < 0, 2 - tail, tail)


def _erf(x: Any) -> Any:
    """Near 0 by its Taylor series, where 1 - erfc would lose its digits."""
    square = x * x
    series = x * (1 - square * (1 / 3 - square * (1 / 10 - square / 42))) * (2 / math.pi**0.5)
    return np.where(square < 0.04, series, 1 - _erfc(x))


def _trunc(x: Any) -> Any:
    return np.sign(x) * np.floor(np.abs(x))


def _test(compare: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: compare(*operands).astype(np.float32)


# Policy files store the names of these two tables. Most are those of JAX's primitives.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ["abs", "add", "cos", "exp", "expm1", "floor"]},
    **{name: getattr(np, name) for name in ["log", "log1p", "sign", "sin", "sqrt", "tanh"]},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "neg": np.negative,
    "pow": np.power,
    "rint": np.rint,
    "trunc": _trunc,
    "ceil": lambda x: -np.floor(-x),
    "rem": np.fmod,
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": _erf,
    "erfc": _erfc,
    "eq": _test(np.equal),
    "ne": lambda x, y: 1 - np.equal(x, y).astype(np.float32),
    "lt": _test(np.less),
    "le": _test(np.less_equal),
    "gt": _test(np.greater),
    "ge": _test(np.greater_equal),
    "is_finite": _test(lambda x: np.abs(x) < np.inf),
    "select_n": lambda which, first, second: np.where(which > 0, second, first),
}


def _dense(x: Any, w: Array) -> Any:
    """One product for the whole batch."""
    if len(x.shape) == 2:
        return x @ w
    batch, rows, width = x.shape
    return (x.reshape(batch * rows, width) @ w).reshape(batch, rows, w.shape[1])


def _lookup(rows: Any, table: Array) -> Any:
    rows = np.minimum(np.maximum(rows, 0), len(table) - 1).astype(np.int64)
    return (
        table.take(rows, axis=0, mode="clip") if type(rows) is np.ndarray else rows.rows_of(table)
    )


# Each takes the operation's argument first: a shape, axes or places. Axis 0 is the batch.
STRUCTURAL: dict[str, Callable[..., Any]] = {
    "reshape": lambda shape, x: x.reshape(len(x), *shape),
    "transpose": lambda axes, x: x.transpose(0, *axes),
    "take": lambda places, x: x.take(places, axis=1),
    "concatenate": lambda axes, *parts: np.concatenate(parts, axis=axes[0]),
    "reduce_sum": lambda axes, x: x.sum(axis=axes),
    "reduce_max": lambda axes, x: x.max(axis=axes),
    "reduce_min": lambda axes, x: x.min(axis=axes),
    "argmax": lambda axes, x: x.argmax(axis=axes[0], keepdims=False).astype(np.float32),
}
_PLAIN: dict[str, Any] = ELEMENTWISE | {"dense": _dense, "matmul": np.matmul, "lookup": _lookup}


def _function(operation: Operation) -> Any:
    if operation.argument is None:
        return _PLAIN[operation.name]
    function, numbers = STRUCTURAL[operation.name], operation.argument
    if numbers.ndim != 1 or numbers.dtype.kind != "i":
        raise ValueError("an operation's argument is not a list of whole numbers")
    argument = numbers.astype(np.intp) if operation.name == "take" else (*numbers[:65].tolist(),)
    return lambda *operands: function(argument, *operands)


class Interpreter:
    def __init__(self, graph: Graph) -> None:
        if len(graph.operations) > MAX_OPERATIONS:
            raise ValueError(f"it has more than {MAX_OPERATIONS:,} operations")
        self._graph = graph
        self._steps = [(_function(step), step.operands) for step in graph.operations]

    @np.errstate(all="ignore")  # As in JAX, a branch that is not taken may overflow.
    def __call__(self, weights: Sequence[Array], inputs: Sequence[Any]) -> Any:
        values = list(inputs)
        for function, operands in self._steps:
            values.append(function(*[values[i] if i >= 0 else weights[~i] for i in operands]))
        return values[self._graph.output]

    @np.errstate(all="ignore")
    def check(self, weights: Sequence[Array], inputs: Sequence[Array]) -> None:
        """Raises ValueError before any operation that is past a limit. `inputs` have one row.

        It also runs on two rows, since a value that grew with the square of the batch would pass.
        """
        if any(weight.dtype != np.float32 or not weight.size for weight in weights):
            raise ValueError("its weights are empty, or not float32")
        if not all(x.size for x in inputs):
            raise ValueError("a part of its observation is empty")
        one, two = list(inputs), [np.concatenate([x, x]) for x in inputs]
        size = products = 0
        for operation, (function, places) in zip(self._graph.operations, self._steps, strict=True):
            for values in (one, two):
                operands = [values[i] if i >= 0 else weights[~i] for i in places]
                count, depth = _result_size(operation, operands)
                size, products = size + count, products + count * depth
                if size > 3 * MAX_VALUES or products > 3 * MAX_PRODUCTS:
                    raise ValueError(
                        f"one observation takes over {MAX_VALUES:,} values or {MAX_PRODUCTS:,} "
                        "multiplications"
                    )
                values.append(function(*operands))
            if len(one[-1]) != 1 or two[-1].shape != (2, *one[-1].shape[1:]):
                raise ValueError("an operation mixes the rows of a batch")
            if not one[-1].size:  # Its other axes could be of any length.
                raise ValueError("an operation has an empty result")
        if one[self._graph.output].ndim != 2:
            raise ValueError("its result is not (batch, features)")


def _result_size(operation: Operation, operands: list[Array]) -> tuple[int, int]:
    """At most how many values an operation gives, and how many it reads for each."""
    first, last = operands[0], operands[-1]
    match operation.name:
        case "dense" | "matmul" if len(operands) == 2:
            outer = np.broadcast_shapes(first.shape[:-2], last.shape[:-2])
            return math.prod((*outer, first.shape[-2], last.shape[-1])), first.shape[-1]
        case "lookup":
            return first.size * math.prod(last.shape[1:]), 1
        case "take":
            return len(first) * np.size(operation.argument) * math.prod(first.shape[2:]), 1  # type: ignore[arg-type]
        case name if name in _PLAIN:
            # NumPy would write the result into an operand too many.
            if len(operands) != getattr(_PLAIN[name], "nin", len(operands)):
                raise ValueError(f"{name} has {len(operands)} operands")
            return math.prod(np.broadcast_shapes(*(x.shape for x in operands))), 1
    return sum(x.size for x in operands), 1
