"""Reads what is useful from an env's `info`, which may hold anything at all."""

import math
from typing import Any

import numpy as np

_DEPTH = 8


def number(value: Any) -> float | None:
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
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
    if isinstance(value, np.ndarray):
        return value if value.dtype.kind in "biuf" else plain(value.tolist(), depth)
    if isinstance(value, dict) and depth:
        return {k: plain(item, depth - 1) for k, item in value.items() if isinstance(k, str)}
    if isinstance(value, list | tuple) and depth:
        return [plain(item, depth - 1) for item in value]
    if isinstance(value, int):
        return value if abs(value) < 2**63 else None
    return value if isinstance(value, float | str | bytes) else None
