"""What a row of the replay holds, and how many rows fit in RAM."""

import numpy as np

from learner.replay import ring
from paramserver.core.comm.messages import ROW
from paramserver.core.config.declarations import Settings
from paramserver.core.config.run_plan import PolicyPlan
from paramserver.core.errors import InputError
from paramserver.core.policy.recurrent import carry_width
from paramserver.core.system import resources

# What rank 0 needs beside the rows.
_BASE_BYTES = 500 * 2**20
# For each row: the sum tree at its sparsest, and hindsight's indices with a small info.
_PRIORITY_BYTES, _HINDSIGHT_BYTES = 32, 100


def columns(settings: Settings, policy: PolicyPlan, masked: bool) -> ring.Schema:
    """The shape and dtype of each column of a row."""
    layout, actions = policy.layout, policy.actions
    seen: ring.Schema = layout.columns | {"vector": ((layout.width,), np.float32)}
    if masked and not actions.continuous:
        seen["mask"] = ((actions.choices,), np.bool_)
    schema = seen | {f"next_{name}": column for name, column in seen.items()}
    schema["action"] = ((actions.size,), actions.dtype)
    schema |= {name: ((), dtype) for name, dtype in ROW.items()}
    if settings.controller is not None:
        schema["shown"] = ((actions.size,), np.float32)
        if settings.rollout_steps:  # A policy gradient needs the action from before the leash.
            schema["drawn"] = schema["action"]
    schema |= {f"cost/{key}": ((), np.float32) for key in settings.limits or ()}
    if settings.her:
        schema["info"] = ((), object)
    if settings.recurrent:
        width = carry_width(settings.recurrent, settings.recurrent_size, actions.width)
        schema["carry"] = ((width,), np.float32)
    return schema


def row_bytes(settings: Settings, schema: ring.Schema) -> int:
    indices = settings.prioritized * _PRIORITY_BYTES + settings.her * _HINDSIGHT_BYTES
    return ring.row_bytes(schema) + indices


def rows_that_fit(size: int, ram: int) -> int:
    """`size` is a row's, in bytes."""
    room = max(ram * 0.9 - _BASE_BYTES, ram * 0.1)
    return min(int(room // size), ring.MAX_CAPACITY)


def require_room(
    settings: Settings, schema: ring.Schema, rows: int, name: str, rows_per_unit: int = 1
) -> None:
    """`name` is the setting that asks for these `rows`."""
    size, ram = row_bytes(settings, schema), resources.ram()
    if rows > (fitting := rows_that_fit(size, ram)):
        raise InputError(
            f"{rows:,} transitions need {rows * size / 2**30:,.1f} GiB, and this job may use "
            f"{ram / 2**30:.1f} GiB. A {name} of {rounded_down(fitting // rows_per_unit)} fits."
        )


def rounded_down(number: int) -> int:
    """To two significant digits."""
    digits = str(max(number, 1))
    return int(digits[:2].ljust(len(digits), "0"))
