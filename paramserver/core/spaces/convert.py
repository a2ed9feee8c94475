"""The one place where a user's values become arrays. It refuses what it could only misread.

Each function raises `InputError` with a phrase that begins with `name`.
"""

from typing import Any

import numpy as np

from paramserver.core.arrays import Array
from paramserver.core.errors import InputError

FLOAT32_MAX = float(np.finfo(np.float32).max)


class NotNumbersError(InputError):
    """The value is text, None or some other object."""


def numbers(name: str, value: Any) -> Array:
    """Takes whatever NumPy can: lists, tensors, or a table's row of mixed number types."""
    try:
        array = np.asarray(value)
        if array.dtype == object and not any(isinstance(x, str | bytes) for x in array.flat):
            array = np.array([float(x) for x in array.flat]).reshape(array.shape)
    except Exception as error:  # A tensor raises whatever its library likes.
        if hasattr(value, "__array__") and not isinstance(value, np.ndarray):
            reason = str(error).rstrip(".")
            raise InputError(f"{name} is {brief(value)} that NumPy cannot take: {reason}") from None
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise NotNumbersError(f"{name} is {brief(value)}, and must be all numbers")
    return array


def exactly(name: str, array: Array, dtype: Any) -> Array:
    """`array` in a dtype of whole numbers or booleans, which must hold each of its values."""
    with np.errstate(invalid="ignore"):
        result = array.astype(dtype, copy=False)
    if result is not array and (lost := array[result != array]).size:
        raise InputError(f"{name} holds {lost[0]}, which its dtype {result.dtype} cannot hold")
    return result


def flags(name: str, value: Any) -> Array:
    """Whole numbers count as they do in an `if`. A fraction, NaN or text has no clear meaning."""
    array = numbers(name, value)
    if array.dtype.kind == "f":
        unclear = array[~np.isfinite(array) | (array != array.round())]
        if unclear.size:
            raise InputError(f"{name} holds {unclear[0]}, and must be true or false")
    return array.astype(bool, copy=False)


def scalar(name: str, value: Any) -> float:
    array = numbers(name, value)
    if array.size != 1:
        raise NotNumbersError(f"{name} must be one number, not {brief(value)}")
    return float(array.item())


def require_finite(name: str, array: Array) -> None:
    if (bad := array[~(abs(array) <= np.float64(FLOAT32_MAX))]).size:
        raise InputError(f"{name} holds {bad[0]}, and must be finite as a float32")


def brief(value: Any) -> str:
    if isinstance(value, np.ndarray):
        kind = "text" if value.dtype.kind in "US" else "objects" if value.dtype == object else ""
        return f"an array of {kind or f'shape {value.shape}'}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    if value is None or isinstance(value, str | int | float):
        return repr(value)[:80]
    return f"a {type(value).__name__}"
