"""Turns a JAX function of parameters and an observation into a `Graph` and its weights."""

import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.extend.core as jex

from learner.networks.graph_builder import GraphBuilder, Node, shape_of
from learner.networks.primitives import RULES
from paramserver.core.arrays import Params
from paramserver.core.errors import InputError
from paramserver.core.policy.graph import Graph

# These primitives call a function, which is the parameter of this name.
_CALLS = {
    **dict.fromkeys(("jit", "remat2", "checkpoint"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}
_LIBRARIES = {"jax", "flax", "equinox", "haiku", "einops", "jaxtyping"}


class Trace:
    """`function(params, parts)`, traced for `parts` that are a batch of one."""

    def __init__(self, function: Callable[..., Any], params: Params, parts: Sequence[Any]) -> None:
        self._jaxpr, self._parts = jax.make_jaxpr(function)(params, parts), parts

    @property
    def uses_half_precision(self) -> bool:
        return "f16[" in str(self._jaxpr)

    @property
    def draws_random_numbers(self) -> bool:
        return "random_bits" in str(self._jaxpr)

    def graph(self, params: Params) -> tuple[Graph, list[Any]]:
        """The graph is the same for any `params`, which may be traced themselves."""
        builder = GraphBuilder(len(self._parts))
        nodes = [Node(i, part.shape[1:], part.shape) for i, part in enumerate(self._parts)]
        with jax.ensure_compile_time_eval():
            (result,) = _run(builder, self._jaxpr, [*jax.tree.leaves(params), *nodes], ())
            result = builder.for_each_row(result, nodes[0])
        output = builder.place(result, shape_of(result)[1:])
        return Graph(builder.operations, output), builder.weights


def _run(builder: GraphBuilder, function: Any, arguments: list[Any], callers: Any) -> list[Any]:
    jaxpr, constants = getattr(function, "jaxpr", function), getattr(function, "consts", ())
    names = [*jaxpr.constvars, *jaxpr.invars]
    values = dict(zip(names, [*constants, *arguments], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, jex.Literal) else values[variable]

    for eqn in _needed(jaxpr):
        primitive, operands = eqn.primitive, [read(variable) for variable in eqn.invars]
        if primitive.name in _CALLS:
            results = _run(builder, eqn.params[_CALLS[primitive.name]], operands, (eqn, *callers))
        elif not any(isinstance(x, Node) for x in operands):
            results = primitive.bind(*operands, **primitive.get_bind_params(eqn.params))
        elif primitive.name not in RULES:
            raise _refusal(primitive.name, (eqn, *callers))
        else:
            try:
                results = RULES[primitive.name](builder, eqn, *operands)
            except NotImplementedError as form:
                raise _refusal(f"{primitive.name} {form}", (eqn, *callers)) from None
        several = primitive.multiple_results
        values.update(zip(eqn.outvars, results if several else [results], strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _needed(jaxpr: Any) -> list[Any]:
    """The equations that the result depends on, which leaves out prints and checks."""
    wanted, needed = set(map(id, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if wanted.intersection(map(id, eqn.outvars)):
            wanted.update(map(id, eqn.invars))
            needed.append(eqn)
    return needed[::-1]


def _refusal(operation: str, equations: Sequence[Any]) -> InputError:
    traces = [eqn.source_info.traceback for eqn in equations]
    frames = [frame for trace in traces if trace for frame in trace.frames]
    own = next((frame for frame in frames if _is_users(Path(frame.file_name))), None)
    where = f", at line {own.line_num} of {own.file_name}" if own else ""
    return InputError(
        f"network uses the operation {operation}{where}. Explorers act without JAX, and cannot "
        "run it. Write that step with dense layers, convolutions, pooling, embeddings, norms, "
        "attention, sums or activations, or move it into the env."
    )


def _is_users(file: Path) -> bool:
    is_pythons = file.parent == Path(sysconfig.get_path("stdlib")) or file.name == "<string>"
    is_ours = file.parent == Path(__file__).parent
    return not (is_pythons or is_ours or _LIBRARIES.intersection(file.parts[-6:-1]))
