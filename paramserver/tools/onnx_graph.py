"""An array that writes down what NumPy does to it, as ONNX nodes.

So the exported graph is the very code that `act` runs. Each `Traced` carries a real array for a
batch of one, from which shapes and types follow. The batch stays free, since it is always in the
first axis.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import helper, numpy_helper

from paramserver.core.arrays import Array

_OPSET, _IR_VERSION = 17, 8
_NEAR_ZERO = 0.02
_OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "absolute": "Abs",
    "power": "Pow",
    "matmul": "MatMul",
    "maximum": "Max",
    "minimum": "Min",
    **{name: name.title() for name in ["cos", "exp", "floor", "log", "sign", "sin", "sqrt"]},
    "tanh": "Tanh",
    "rint": "Round",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "equal": "Equal",
}


class OnnxGraph:
    def __init__(self) -> None:
        # It goes before the name of each new input.
        self.prefix = ""
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []

    def input(self, name: str, shape: tuple[int, ...], dtype: Any) -> "Traced":
        traced = Traced(self, self.prefix + name, np.zeros((1, *shape), dtype))
        self._inputs.append(_port(traced.name, traced.example))
        return traced

    def add(self, operator: str, example: Array, *operands: Any, **attributes: Any) -> "Traced":
        """An array with no numbers needs no node, and `concatenate` leaves it out."""
        name = f"{operator}_{len(self._nodes)}"
        if example.size:
            names = [x.name if isinstance(x, Traced) else self._constant(x) for x in operands]
            self._nodes.append(helper.make_node(operator, names, [name], **attributes))
        return Traced(self, name, example)

    def _constant(self, value: Any) -> str:
        name = f"constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def model(self, results: dict[str, "Traced"], batch_size: int | None = None) -> onnx.ModelProto:
        """With a `batch_size`, every value in the graph has a stated shape."""
        named = [helper.make_node("Identity", [x.name], [name]) for name, x in results.items()]
        outputs = [_port(name, result.example) for name, result in results.items()]
        nodes = [*self._nodes, *named]
        graph = helper.make_graph(nodes, "policy", self._inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="paramserver"
        )
        if batch_size is None:
            return model
        for port in (*model.graph.input, *model.graph.output):
            port.type.tensor_type.shape.dim[0].dim_value = batch_size
        return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def _port(name: str, example: Array) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(example.dtype)
    return helper.make_tensor_value_info(name, kind, ["batch", *example.shape[1:]])


def _examples(values: Sequence[Any]) -> list[Any]:
    return [value.example if isinstance(value, Traced) else value for value in values]


def _alike(values: Sequence[Any]) -> list[Any]:
    """Constants take the other operands' type, so that the graph never widens to float64."""
    dtype = next((x.example.dtype for x in values if isinstance(x, Traced)), np.float32)
    return [x if isinstance(x, Traced) else np.asarray(x, dtype) for x in values]


class Traced(NDArrayOperatorsMixin):
    def __init__(self, graph: OnnxGraph, name: str, example: Array) -> None:
        self._add, self.name, self.example = graph.add, name, example
        self.shape: tuple[int, ...] = example.shape
        self.dtype = example.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __array_ufunc__(self, ufunc: Any, method: str, *values: Any) -> Any:
        # ONNX lacks these two. Near 0 their series keep the digits that adding 1 would lose.
        if ufunc is np.expm1:
            series = self * (1 + self * (1 / 2 + self / 6))
            return np.where(np.abs(self) < _NEAR_ZERO, series, np.exp(self) - 1)
        if ufunc is np.log1p:
            series = self * (1 - self * (1 / 2 - self / 3))
            return np.where(np.abs(self) < _NEAR_ZERO, series, np.log(self + 1))
        operands = _alike(values)
        if ufunc is np.fmod:
            return self._add("Mod", ufunc(*_examples(operands)), *operands, fmod=1)
        return self._add(_OPERATORS[ufunc.__name__], ufunc(*_examples(operands)), *operands)

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        if function is np.concatenate:
            example = np.concatenate(_examples(arguments[0]), **options)
            parts = [part for part in arguments[0] if part.example.size]
            return self._add("Concat", example, *parts, axis=options["axis"])
        if function is np.where:
            operands = [arguments[0], *_alike(arguments[1:])]
            return self._add("Where", np.where(*_examples(operands)), *operands)
        if function is np.moveaxis:
            order = list(range(len(self.shape)))
            order.insert(arguments[2], order.pop(arguments[1]))
            return self.transpose(*order)
        return NotImplemented

    def rows_of(self, table: Array) -> "Traced":
        """`table[self]`, which NumPy would not hand over to us."""
        return self._add("Gather", table[self.example], table, self, axis=0)

    def transpose(self, *order: int) -> "Traced":
        return self._add("Transpose", self.example.transpose(order), self, perm=order)

    def swapaxes(self, first: int, second: int) -> "Traced":
        order = list(range(len(self.shape)))
        order[first], order[second] = second, first
        return self.transpose(*order)

    def reshape(self, *shape: int) -> "Traced":
        example = self.example.reshape(shape)
        return self._add("Reshape", example, self, np.array([-1, *example.shape[1:]], np.int64))

    def astype(self, dtype: Any) -> "Traced":
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self._add("Cast", self.example.astype(dtype), self, to=kind)

    def mean(self, axis: int, keepdims: bool) -> "Traced":
        example = self.example.mean(axis, keepdims=keepdims)
        return self._add("ReduceMean", example, self, axes=[axis], keepdims=int(keepdims))

    def sum(self, axis: tuple[int, ...]) -> "Traced":
        return self._add("ReduceSum", self.example.sum(axis), self, np.array(axis), keepdims=0)

    def max(self, axis: tuple[int, ...]) -> "Traced":
        return self._add("ReduceMax", self.example.max(axis), self, axes=axis, keepdims=0)

    def min(self, axis: tuple[int, ...]) -> "Traced":
        return self._add("ReduceMin", self.example.min(axis), self, axes=axis, keepdims=0)

    def take(self, places: Array, axis: int) -> "Traced":
        example = self.example.take(places, axis)
        return self._add("Gather", example, self, places.astype(np.int64), axis=axis)

    def argmax(self, axis: int, keepdims: bool) -> "Traced":
        example = np.argmax(self.example, axis, keepdims=keepdims)
        return self._add("ArgMax", example, self, axis=axis, keepdims=int(keepdims))

    def __getitem__(self, index: tuple[Any, ...]) -> "Traced":
        """Slices and lists of places, on any axis but the batch's."""
        result, last = self, len(self.shape) - 1
        for axis, part in [(last, index[1])] if index[0] is ... else list(enumerate(index))[1:]:
            result = result.take(np.arange(result.shape[axis])[part], axis)
        return result
