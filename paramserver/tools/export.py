"""A policy as an ONNX file, from the env's observation to the env's action."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from paramserver.core.arrays import Params
from paramserver.core.errors import InputError
from paramserver.core.formats import files
from paramserver.core.policy.actor import Actor
from paramserver.core.policy.policy import Policy, load, of_agent, parts, separate
from paramserver.core.spaces.observations import Leaf
from paramserver.core.spaces.space import CATEGORICAL
from paramserver.core.system import extras
from paramserver.keywords import StrPath

if TYPE_CHECKING:
    from paramserver.tools.onnx_graph import OnnxGraph


def export(
    policy: Policy | StrPath,
    onnx: StrPath,
    best: bool = False,
    action_masks: bool = False,
    agent: str | None = None,
) -> str:
    """Writes a policy, a policy file or a run as the file `onnx`. Returns a text on its ports."""
    path = Path(onnx).expanduser()
    if path.suffix.lower() != ".onnx":
        raise InputError(f"the file to write must end in .onnx, and {onnx} does not. Rename it.")
    whole = policy if isinstance(policy, Policy) else load(policy, best)
    whole = whole if agent is None else of_agent(whole, agent)
    each = {f"{name}/": parts(one) for name, one in separate(whole).items()} or {"": parts(whole)}
    layouts = [actor.actions for actor, _ in each.values()]
    if action_masks and all(actions.continuous for actions in layouts):
        raise InputError(f"--action-masks needs discrete actions, not {layouts[0].space}.")
    library = extras.require("onnx", "onnx", "export")
    from paramserver.tools.onnx_graph import OnnxGraph

    graph = OnnxGraph()
    results: dict[str, Any] = {}
    for prefix, (actor, weights) in each.items():
        graph.prefix = prefix
        outputs = _outputs(graph, actor, weights, action_masks and not actor.actions.continuous)
        results |= {prefix + name: value for name, value in outputs.items()}
    model = graph.model(results)
    library.checker.check_model(model, full_check=True)
    files.save(path, model.SerializeToString())

    lines = [f"Wrote {path}."]
    for role, ports in (("Input ", model.graph.input), ("Output", model.graph.output)):
        for port in ports:
            tensor = port.type.tensor_type
            shape = ", ".join(size.dim_param or str(size.dim_value) for size in tensor.shape.dim)
            dtype = library.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            lines.append(f"  {role}  {port.name}: {dtype} ({shape})")
    return "\n".join(lines)


def _outputs(graph: "OnnxGraph", actor: Actor, weights: Params, masked: bool) -> dict[str, Any]:
    """Adds one policy and its inputs to the graph."""
    ports = _ports(graph, actor)
    stack = _columns(graph, actor, ports)
    mask: Any = None
    if masked:
        mask = graph.input("action_masks", (actor.actions.choices,), np.bool_)
    elif (key := actor.spec.mask_key) is not None:
        if (key,) not in ports:  # The network does not read it.
            ports[(key,)] = _port(graph, actor, (key,), (actor.actions.choices,), np.int64)
        mask = ports[(key,)][:, -1:].reshape(1, -1).astype(np.float32) > 0
    carry: Any = None
    if actor.carry_width:
        carry = graph.input("state", (actor.carry_width,), np.float32)
    with np.errstate(all="ignore"):  # The largest float64 stands for "no bound".
        distribution, carry = actor.forward(weights, stack, mask, carry)
        chosen = distribution.mode()
        results: dict[str, Any] = {
            _name("action", part.path): part.to_env(chosen[:, part.span])
            for part in actor.actions.parts
        }
    if actor.carry_width:
        results["next_state"] = actor.acted({"carry": carry}, chosen)["carry"]
    return results


def _name(whole: str, path: Any) -> str:
    return "/".join([whole, *map(str, path)])


def _port(graph: "OnnxGraph", actor: Actor, path: Any, shape: tuple[int, ...], dtype: type) -> Any:
    """A new input, as (batch, frames, *shape)."""
    frames, name = actor.spec.frame_stack, _name("observation", path)
    return graph.input(name, (frames,) * (frames > 1) + shape, dtype).reshape(1, frames, *shape)


def _ports(graph: "OnnxGraph", actor: Actor) -> dict[Any, Any]:
    leaves = actor.layout.leaves
    return {leaf.path: _port(graph, actor, leaf.path, leaf.shape, _dtype(leaf)) for leaf in leaves}


def _columns(graph: "OnnxGraph", actor: Actor, ports: dict[Any, Any]) -> dict[str, Any]:
    """The inputs, laid out as the columns that the actor reads."""
    frames = actor.spec.frame_stack
    stack: dict[str, Any] = {}
    # An observation of images alone has a vector too, of no numbers.
    vectors: list[Any] = [graph.add("Empty", np.zeros((1, frames, 0), np.float32))]
    for leaf in actor.layout.leaves:
        if leaf.column == "vector":
            vectors.append(ports[leaf.path].astype(np.float32).reshape(1, frames, -1))
        else:
            stack[leaf.column] = leaf.as_stored(ports[leaf.path], (1, frames))
    return {**stack, "vector": np.concatenate(vectors, axis=2)}


def _dtype(leaf: Leaf) -> type:
    if leaf.space.is_image and leaf.space.dtype == np.uint8:
        return np.uint8
    return np.int64 if leaf.space.kind in (*CATEGORICAL, "MultiBinary") else np.float32
