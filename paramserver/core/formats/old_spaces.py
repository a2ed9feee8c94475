"""How the releases with format version 2 read images, as today's stored data.

These rules must never change, whatever new runs do. The spaces here are decoded maps.
"""

from typing import Any


def with_readings(space: Any, image_size: int | None) -> Any:
    """`image_size` is a run's. A policy has none: its spaces say how far they were shrunk."""
    if space is None:
        return None
    new = {name: value for name, value in space.items() if name != "shrink"}
    new["parts"] = [with_readings(part, image_size) for part in space["parts"]]
    if space.get("image") or _is_byte_image(space):
        shape = space["low"].shape
        frames = max(len(shape) - 3, 0)
        axis = frames + (len(shape) - frames == 3 and shape[frames] < min(shape[frames + 1 :]))
        sides = shape[axis : axis + 2]
        shrink = max(min(sides) // image_size, 1) if image_size else space.get("shrink", 1)
        # What a square or a stride left over was dropped, and means were rounded to whole numbers.
        height, width = (side // shrink for side in sides)
        layers = [] if image_size is None else _convolutions(min(height, width), image_size)
        sizes = {"shrink": shrink, "height": height, "width": width}
        new["reading"] = {**sizes, "levels": 1, "convolutions": layers}
    return new


def env_with_readings(env: Any, image_size: int) -> Any:
    def converted(owner: Any) -> Any:
        return {**owner, "observation_space": with_readings(owner["observation_space"], image_size)}

    agents = [converted(agent) for agent in env.get("agents", ())]
    state = with_readings(env.get("state_space"), image_size)
    return without_shrink({**converted(env), "agents": agents, "state_space": state})


def without_shrink(value: Any) -> Any:
    """Spaces that are no observations had the field too."""
    if isinstance(value, list):
        return [without_shrink(item) for item in value]
    if not isinstance(value, dict):
        return value
    is_space = "kind" in value and "parts" in value
    return {k: without_shrink(v) for k, v in value.items() if not (is_space and k == "shrink")}


def _is_byte_image(space: Any) -> bool:
    high = space["high"]
    if space["kind"] != "Box" or high.dtype != "uint8" or high.ndim not in (2, 3):
        return False
    return bool(sorted(high.shape)[-2] >= 8 and high.min() == 255)


def _convolutions(side: int, image_size: int) -> list[list[int]]:
    if side < 36:
        return [[2, 2, 16], [3, 1, 32]]
    if image_size and side < 80:
        return [[2, 2, 16], [2, 2, 32]]
    return [[2, 4, 32], [2, 2, 64], [3, 1, 64]]
