"""A policy as an ONNX file, from the env's observation to the env's action."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from paramserver.core.arrays import Params
from paramserver.core.config import parsers, settings
from paramserver.core.errors import InputError
from paramserver.core.formats import files
from paramserver.core.policy.actor import Actor
from paramserver.core.policy.policy import Policy, by_agent, load, of_agent, provenance
from paramserver.core.spaces.observations import Leaf
from paramserver.core.spaces.space import CATEGORICAL, Space
from paramserver.core.system import extras
from paramserver.keywords import StrPath

if TYPE_CHECKING:
    from paramserver.tools.onnx_graph import OnnxGraph


# An input is float64 if its mean is this many standard deviations from 0. Rounding it to float32
# would move it by about a hundredth of one.
_TOO_FINE = 2**17


def export(
    policy: Policy | StrPath,
    onnx: StrPath,
    best: bool = False,
    action_masks: bool = False,
    agent: str | None = None,
    last: bool = False,
    batch_size: int | None = None,
) -> str:
    """Writes a policy, a policy file or a run as the file `onnx`. Returns a text on its ports."""
    path = Path(onnx).expanduser()
    if path.suffix.lower() != ".onnx":
        raise InputError(f"the file to write must end in .onnx, and {onnx} does not. Rename it.")
    if batch_size is not None:
        batch_size = settings.checked("batch_size", parsers.integer(1, 2**20), batch_size)
    whole = policy if isinstance(policy, Policy) else load(policy, best, last)
    each = by_agent(whole) if agent is None else {None: of_agent(whole, agent)}
    layouts = [actor.actions for actor, _ in each.values()]
    if action_masks and all(actions.continuous for actions in layouts):
        raise InputError(f"--action-masks needs discrete actions, not {layouts[0].space}.")
    library = extras.require("onnx", "onnx", "export")
    from paramserver.tools.onnx_graph import OnnxGraph

    graph = OnnxGraph()
    results: dict[str, Any] = {}
    for whose, (actor, weights) in each.items():
        graph.prefix = prefix = f"{whose}/" if whose else ""
        masked = (action_masks or actor.spec.needs_masks) and not actor.actions.continuous
        outputs = _outputs(graph, actor, weights, masked)
        results |= {prefix + name: value for name, value in outputs.items()}
    model = graph.model(results, batch_size)
    named = {
        key: str(value) for key, value in asdict(provenance(whole)).items() if value is not None
    }
    library.helper.set_model_props(model, named)
    model.doc_string = "; ".join(f"{key}: {value}" for key, value in named.items())
    library.checker.check_model(model, full_check=True)
    files.save(path, model.SerializeToString())

    lines = [f"Wrote {path}" + (f" ({model.doc_string})." if named else ".")]
    for role, ports in (("Input ", model.graph.input), ("Output", model.graph.output)):
        for port in ports:
            tensor = port.type.tensor_type
            shape = ", ".join(size.dim_param or str(size.dim_value) for size in tensor.shape.dim)
            dtype = library.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            lines.append(f"  {role}  {port.name}: {dtype} ({shape})")
    return "\n".join(lines)


def _outputs(graph: "OnnxGraph", actor: Actor, weights: Params, masked: bool) -> dict[str, Any]:
    """Adds one policy and its inputs to the graph."""
    normalizer, ports = weights["normalizer"], {}
    for leaf in actor.layout.leaves:
        ports[leaf.path] = _port(graph, actor, leaf.path, leaf.shape, _dtype(leaf, normalizer))
    dtype = np.float64 if any(port.dtype == np.float64 for port in ports.values()) else np.float32
    if normalizer is not None:
        weights = weights | {"normalizer": normalizer | {"mean": normalizer["mean"].astype(dtype)}}
    stack = _columns(graph, actor, ports, dtype)
    mask: Any = None
    if masked:
        mask = graph.input("action_masks", (actor.actions.choices,), np.bool_)
    elif actor.spec.mask_key is not None:
        mask = _mask_in_observation(graph, actor, ports)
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


def _mask_in_observation(graph: "OnnxGraph", actor: Actor, ports: dict[Any, Any]) -> Any:
    """Of the newest frame. A part that the network does not read gets an input of its own."""
    flat = np.zeros(actor.actions.choices)
    key, space = actor.spec.mask_key, actor.spec.mask_space or Space("MultiBinary", flat, flat)
    is_by_part = space.kind == actor.actions.space.kind  # A Box's part then has no say.
    discrete = [part.path for part in actor.actions.parts if not part.continuous]
    parts = []
    for path, leaf in space.leaves():
        if path and is_by_part and not any(path[: len(own)] == own for own in discrete):
            continue
        if (key, *path) not in ports:
            ports[(key, *path)] = _port(graph, actor, (key, *path), leaf.shape, np.int64)
        parts.append(ports[(key, *path)][:, -1:].reshape(1, -1).astype(np.float32))
    return np.abs(np.concatenate(parts, axis=1)) > 0


def _columns(
    graph: "OnnxGraph", actor: Actor, ports: dict[Any, Any], dtype: type
) -> dict[str, Any]:
    """The inputs, laid out as the columns that the actor reads."""
    frames = actor.spec.frame_stack
    stack: dict[str, Any] = {}
    # An observation of images alone has a vector too, of no numbers.
    vectors: list[Any] = [graph.add("Empty", np.zeros((1, frames, 0), dtype))]
    for leaf in actor.layout.leaves:
        if leaf.column == "vector":
            vectors.append(ports[leaf.path].astype(dtype).reshape(1, frames, -1))
        else:
            stack[leaf.column] = leaf.as_stored(ports[leaf.path], (1, frames))
    return {**stack, "vector": np.concatenate(vectors, axis=2)}


def _dtype(leaf: Leaf, normalizer: Params) -> type:
    if leaf.column == "vector" and leaf.space.kind == "Box" and normalizer is not None:
        mean, scale = normalizer["mean"][leaf.span], normalizer["scale"][leaf.span]
        # The mean of what the env gave as float32 is one too.
        if ((abs(mean * scale) > _TOO_FINE) & (mean != mean.astype(np.float32))).any():
            return np.float64
    if leaf.space.is_image and leaf.space.dtype == np.uint8:
        return np.uint8
    return np.int64 if leaf.space.kind in (*CATEGORICAL, "MultiBinary") else np.float32
