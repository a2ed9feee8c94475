"""Reads what is useful from an env's `info`, which may hold anything at all."""

import contextlib
import math
from typing import Any

import numpy as np

from paramserver.core.arrays import Array
from paramserver.core.formats.codec import MAX_CONTAINER
from paramserver.core.spaces import convert

SUCCESS_KEYS = ("is_success", "success")
_DEPTH = 10
_PLAIN = (int, float, np.generic, type(None))


def readable(info: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    """`info`, with plain numbers under `keys` in place of tensors and their like."""
    for key in keys:
        if not isinstance(value := info.get(key), _PLAIN):
            with contextlib.suppress(convert.NotNumbersError):
                info = {**info, key: convert.scalar(f"info[{key!r}]", value)}
    return info


def number(value: Any) -> float | None:
    """Of a value that has been through `readable`. Whatever is no finite number is passed over."""
    value = value.item() if isinstance(value, np.generic) else value
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def success(info: dict[str, Any], before: bool | None) -> bool | None:
    """The episode's latest word on success."""
    if "is_success" not in info and "success" not in info:
        return before
    value = number(info.get("is_success", info.get("success")))
    return before if value is None else bool(value)


def plain(value: Any, depth: int = _DEPTH) -> Any:
    """`value` as msgpack can hold it, with None in place of whatever it cannot."""
    if isinstance(value, np.generic):
        value = value.item()
    if hasattr(value, "__array__") and not isinstance(value, np.ndarray):
        with contextlib.suppress(ValueError):
            value = convert.numbers("a tensor", value)
    if isinstance(value, np.ndarray):
        return value if value.dtype.kind in "biuf" else plain(value.tolist(), depth)
    if isinstance(value, dict | list | tuple) and len(value) > MAX_CONTAINER:
        return None
    if isinstance(value, dict) and depth:
        return {k: plain(item, depth - 1) for k, item in value.items() if isinstance(k, str)}
    if isinstance(value, list | tuple) and depth:
        return [plain(item, depth - 1) for item in value]
    if isinstance(value, int):
        return value if abs(value) < 2**63 else None
    return value if isinstance(value, float | str | bytes) else None


def successes(info: dict[str, Any], envs: int) -> Array:
    """What each env of a vector env says of success: 1, 0, or -1 for nothing."""
    for key in SUCCESS_KEYS:
        if key in info and np.shape(values := info[key])[:1] == (envs,):
            values = np.asarray(values)
            if values.dtype.kind not in "biuf" or values.ndim > 1:
                each = (number(readable({key: value}, (key,))[key]) for value in values)
                values = np.array(list(each), float)
            said = np.isfinite(values) & info.get(f"_{key}", True)
            return np.where(said, values != 0, -1)
    return np.full(envs, -1)


def of_env(info: Any, index: int) -> dict[str, Any]:
    """One env's part of a vector env's info, where `_key` marks the envs that gave `key`."""
    if not isinstance(info, dict):  # A list of one for each env.
        return info[index] or {}
    marks = {f"_{key}" for key in info}
    return {
        key: of_env(value, index) if isinstance(value, dict) else entry(value, index)
        for key, value in info.items()
        if key not in marks and entry(info.get(f"_{key}", True), index)
    }


def entry(batch: Any, index: int) -> Any:
    """One env's entry of an array, or of a dict or tuple of them. Other values are for all."""
    if isinstance(batch, dict):
        return {key: entry(value, index) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(entry(value, index) for value in batch)
    is_batch = isinstance(batch, list) or getattr(batch, "ndim", 0) > 0
    return batch[index] if is_batch and index < len(batch) else batch
