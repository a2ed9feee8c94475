"""Each of JAX's primitives that an encoder may use, in terms of a graph's few operations.

A rule gets the builder, the equation and its operands, of which at least one is a `Node`. It
raises NotImplementedError for a form that it lacks, with words that follow the primitive's name.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from learner.networks.graph_builder import FILL, GraphBuilder, Node, shape_of
from paramserver.core.arrays import Array
from paramserver.core.policy.graph import ELEMENTWISE

Rule = Callable[..., Any]
_REDUCTIONS = {"sum": "sum", "max": "max", "min": "min", "or": "max", "and": "min"}
_NEUTRAL = {"sum": 0.0, "max": -np.inf, "min": np.inf}


_MAY_WRAP = ("add", "sub", "mul", "neg", "square", "integer_pow")


def _is_narrow(variable: Any) -> bool:
    """Whole numbers that overflow before float32 would round them."""
    return _kind(variable) == "i" and variable.aval.dtype not in (np.int32, np.int64)


def _kind(variable: Any) -> str:
    """b for booleans, i for whole numbers and f for any float."""
    return {"b": "b", "i": "i", "u": "i"}.get(variable.aval.dtype.kind, "f")


def _elementwise(graph: GraphBuilder, eqn: Any, *operands: Any) -> Any:
    if len(operands) > 3:
        raise NotImplementedError("among more than two cases")
    if eqn.primitive.name in _MAY_WRAP and _is_narrow(eqn.outvars[0]):
        raise NotImplementedError(f"on {eqn.outvars[0].aval.dtype}, whose values may wrap around")
    result = graph.elementwise(eqn.primitive.name, *operands)
    divides_whole_numbers = eqn.primitive.name == "div" and _kind(eqn.outvars[0]) == "i"
    return graph.elementwise("trunc", result) if divides_whole_numbers else result


def _logical(graph: GraphBuilder, eqn: Any, *operands: Any) -> Any:
    if _kind(eqn.outvars[0]) != "b":
        raise NotImplementedError("on the bits of whole numbers")
    name = {"and": "min", "or": "max", "xor": "ne", "not": "eq"}[eqn.primitive.name]
    return graph.elementwise(name, *operands, *[0.0][len(operands) - 1 :])


def _convert(graph: GraphBuilder, eqn: Any, x: Node) -> Any:
    before, after = _kind(eqn.invars[0]), _kind(eqn.outvars[0])
    if after == "b" != before:
        return graph.elementwise("ne", x, 0.0)
    if (before, after) == ("f", "i"):
        whole, limits = graph.elementwise("trunc", x), np.iinfo(eqn.outvars[0].aval.dtype)
        return _clamp(graph, eqn, float(limits.min), whole, float(limits.max))
    types = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
    if before == after == "i" and _is_narrow(eqn.outvars[0]) and not np.can_cast(*types):
        span, lowest = 2.0 ** (8 * types[1].itemsize), float(np.iinfo(types[1]).min)
        turns = graph.elementwise("div", graph.elementwise("sub", x, lowest), span)
        return graph.elementwise(
            "sub", x, graph.elementwise("mul", graph.elementwise("floor", turns), span)
        )
    return x


def _clamp(graph: GraphBuilder, eqn: Any, low: Any, x: Any, high: Any) -> Any:
    return graph.elementwise("min", graph.elementwise("max", x, low), high)


def _round(graph: GraphBuilder, eqn: Any, x: Node) -> Any:
    if eqn.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return graph.elementwise("rint", x)
    # Halves go away from zero.
    whole = graph.elementwise("trunc", x)
    rest = graph.elementwise("mul", graph.elementwise("sub", x, whole), 2.0)
    return graph.elementwise("add", whole, graph.elementwise("trunc", rest))


def _integer_pow(graph: GraphBuilder, eqn: Any, x: Node) -> Any:
    """By multiplying, since NumPy's power is many times slower."""
    exponent, result = eqn.params["y"], x
    if not 1 <= exponent <= 4:
        return graph.elementwise("pow", x, float(exponent))
    for _ in range(exponent - 1):
        result = graph.elementwise("mul", result, x)
    return result


def _reduce(graph: GraphBuilder, eqn: Any, x: Node) -> Any:
    name = _REDUCTIONS[eqn.primitive.name.removeprefix("reduce_")]
    return graph.reduce(f"reduce_{name}", x, eqn.params["axes"])


def _arg_best(graph: GraphBuilder, eqn: Any, x: Any) -> Any:
    x = graph.elementwise("neg", x) if eqn.primitive.name == "argmin" else x
    return graph.reduce("argmax", x, eqn.params["axes"])


def _stack(graph: GraphBuilder, eqn: Any, *parts: Any) -> Any:
    axis, shape = eqn.params["axis"], shape_of(parts[0])
    taller = (*shape[:axis], 1, *shape[axis:])
    return graph.concatenate([graph.reshape(part, taller) for part in parts], axis)


def _reshape(graph: GraphBuilder, eqn: Any, x: Node) -> Any:
    if eqn.primitive.name == "reshape" and (order := eqn.params["dimensions"]) is not None:
        x = graph.transpose(x, order)
    return graph.reshape(x, eqn.outvars[0].aval.shape)


def _move(graph: GraphBuilder, eqn: Any, x: Any, *indices: Any, fill: Any = np.nan) -> Any:
    """For a primitive that only moves values about. Running it on their places shows where to."""
    if any(isinstance(index, Node | jax.core.Tracer) for index in indices):
        raise NotImplementedError("at places that depend on the observation or the parameters")
    size, params = math.prod(x.shape), dict(eqn.params)
    if "fill_value" in params:
        fill, params["fill_value"] = params["fill_value"] or 0.0, FILL
    moved = eqn.primitive.bind(np.arange(size, dtype=np.int32).reshape(x.shape), *indices, **params)
    flat = graph.reshape(x, (size,))
    return jax.tree.map(lambda places: graph.take(flat, np.asarray(places), fill), moved)


def _broadcast(graph: GraphBuilder, eqn: Any, x: Node) -> Any:
    only_adds_axes = math.prod(x.shape) == eqn.outvars[0].aval.size
    return (_reshape if only_adds_axes else _move)(graph, eqn, x)


def _pad(graph: GraphBuilder, eqn: Any, x: Any, fill: Any) -> Any:
    return _move(graph, eqn, graph.for_each_row(x, fill), np.int32(FILL), fill=fill)


def _gather(graph: GraphBuilder, eqn: Any, table: Any, rows: Any) -> Any:
    """An embedding, if the table is a parameter and the rows depend on the observation."""
    if isinstance(table, Node):
        return _move(graph, eqn, table, rows)
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    # An index into an axis that is taken whole can only be 0.
    cut = [axis for axis, size in enumerate(sizes) if size != table.shape[axis]]
    axis = cut[0] if cut else numbers.start_index_map[0]
    if len(cut) > 1 or sizes[axis] != 1 or axis not in numbers.start_index_map:
        raise NotImplementedError("of anything but whole rows of a table")
    columns = np.arange(math.prod(rows.shape)).reshape(rows.shape)
    flat = graph.reshape(rows, (columns.size,))
    rows = graph.take(flat, columns[..., numbers.start_index_map.index(axis)])
    found = graph.lookup(jax.numpy.moveaxis(table, axis, 0), rows)
    if eqn.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
        kept = _clamp(graph, eqn, 0.0, rows, table.shape[axis] - 1.0)
        is_inside = graph.elementwise("eq", rows, kept)
        is_inside = graph.reshape(is_inside, (*rows.shape, *[1] * (table.ndim - 1)))
        fill = np.nan if eqn.params["fill_value"] is None else eqn.params["fill_value"]
        found = graph.elementwise("select_n", is_inside, np.float32(fill), found)
    shape, of_row = eqn.outvars[0].aval.shape, list(numbers.offset_dims)
    order = [i for i in range(len(shape)) if i not in of_row] + of_row
    return graph.transpose(
        graph.reshape(found, [shape[i] for i in order]), np.argsort(order).tolist()
    )


def _dot(graph: GraphBuilder, eqn: Any, a: Any, b: Any) -> Any:
    (summed_a, summed_b), (shared_a, shared_b) = eqn.params["dimension_numbers"]
    free_a = [i for i in range(len(shape_of(a))) if i not in (*summed_a, *shared_a)]
    free_b = [i for i in range(len(shape_of(b))) if i not in (*summed_b, *shared_b)]
    a, b = (
        _merged(graph, a, shared_a, free_a, summed_a),
        _merged(graph, b, shared_b, summed_b, free_b),
    )
    return graph.reshape(graph.matmul(a, b), eqn.outvars[0].aval.shape)


def _merged(graph: GraphBuilder, x: Any, *groups: Sequence[int]) -> Any:
    """With one axis for each group of axes."""
    sizes = [math.prod(shape_of(x)[i] for i in group) for group in groups]
    return graph.reshape(graph.transpose(x, [i for group in groups for i in group]), sizes)


def _windows(
    shape: Sequence[int], sizes: Any, strides: Any, padding: Any, spacing: Any, dilation: Any
) -> Array:
    """The places that each window covers in an array of `shape`, as (*windows, places)."""
    places = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    for axis, ((before, after), gap) in enumerate(zip(padding, spacing, strict=True)):
        at = np.arange(-before, (shape[axis] - 1) * gap + 1 + after)
        inside = (at >= 0) & (at % gap == 0) & (at // gap < shape[axis])
        places = places.take(at // gap, axis, mode="clip")
        np.moveaxis(places, axis, 0)[~inside] = FILL
    spans = [(size - 1) * gap + 1 for size, gap in zip(sizes, dilation, strict=True)]
    steps = tuple(slice(None, None, step) for step in (*strides, *dilation))
    windows: Array = sliding_window_view(places, tuple(spans))[steps]
    return windows.reshape(*windows.shape[: len(shape)], -1)


def _pool(graph: GraphBuilder, eqn: Any, x: Node) -> Any:
    names = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
    places = _windows(x.shape, *(eqn.params[name] for name in names))
    kind, flat = eqn.primitive.name.rpartition("_")[2], graph.reshape(x, (math.prod(x.shape),))
    # NumPy reduces over a leading axis far sooner than over a short last one.
    windows = graph.take(flat, np.moveaxis(places, -1, 0), _NEUTRAL[kind])
    return graph.reduce(f"reduce_{kind}", windows, (0,))


def _convolve(graph: GraphBuilder, eqn: Any, x: Any, kernel: Any) -> Any:
    """As a matrix product of patches, for each group of channels."""
    params, groups = eqn.params, eqn.params["feature_group_count"]
    if params["batch_group_count"] != 1 or not isinstance(x, Node):
        raise NotImplementedError("of anything but the observation's features")
    (rows, channels, *sides), (outputs, inputs, *taps), result = params["dimension_numbers"]
    places = _windows(
        [x.shape[i] for i in (rows, *sides)],
        (1, *(shape_of(kernel)[i] for i in taps)),
        (1, *params["window_strides"]),
        ((0, 0), *params["padding"]),
        (1, *params["lhs_dilation"]),
        (1, *params["rhs_dilation"]),
    )
    (*where, covered), width = places.shape, x.shape[channels] // groups
    patches = graph.take(_merged(graph, x, [rows, *sides], [channels]), places)
    patches = graph.reshape(patches, (math.prod(where), covered, groups, width))
    count = shape_of(kernel)[outputs]
    kernel = _merged(graph, kernel, [*taps, inputs], [outputs])
    kernel = graph.reshape(kernel, (covered * width, groups, count // groups))
    y = graph.matmul(_merged(graph, patches, [2], [0], [1, 3]), graph.transpose(kernel, (1, 0, 2)))
    y = graph.reshape(graph.transpose(y, (1, 0, 2)), (*where, count))
    return graph.transpose(y, np.argsort([result[0], *result[2:], result[1]]).tolist())


RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(("and", "or", "xor", "not"), _logical),
    **dict.fromkeys((f"reduce_{name}" for name in _REDUCTIONS), _reduce),
    **dict.fromkeys((f"reduce_window_{name}" for name in _NEUTRAL), _pool),
    **dict.fromkeys(("argmax", "argmin"), _arg_best),
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    **dict.fromkeys(("dynamic_slice", "rev", "slice"), _move),
    **dict.fromkeys(("split", "tile", "unstack"), _move),
    **dict.fromkeys(("copy", "name", "stage", "stop_gradient"), lambda graph, eqn, x: x),
    "add_any": lambda graph, eqn, x, y: graph.elementwise("add", x, y),
    "broadcast_in_dim": _broadcast,
    "clamp": _clamp,
    "concatenate": lambda graph, eqn, *parts: graph.concatenate(parts, eqn.params["dimension"]),
    "conv_general_dilated": _convolve,
    "convert_element_type": _convert,
    "dot_general": _dot,
    "gather": _gather,
    "integer_pow": _integer_pow,
    "pad": _pad,
    "round": _round,
    "stack": _stack,
    "transpose": lambda graph, eqn, x: graph.transpose(x, eqn.params["permutation"]),
}
