"""Gymnasium spaces as plain data, so that a policy loads without Gymnasium."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from paramserver.core.arrays import Array
from paramserver.core.errors import InputError
from paramserver.core.spaces import images

CATEGORICAL = ("Discrete", "MultiDiscrete")
SUPPORTED = "Box, Discrete, MultiDiscrete or MultiBinary"
Path = tuple[Any, ...]
# A user's action is outside its Box once it passes a bound by this share of the Box's half width.
OUTSIDE = 0.02


@dataclass(frozen=True, eq=False)
class Space:
    """A leaf has inclusive bounds of its own shape and dtype. A Dict or a Tuple has parts.

    A kind that we cannot read, such as Text, has neither. `image` marks a Box that is read as an
    image although it is not one frame of bytes. `reading` is how a run reads an image.
    """

    kind: str
    low: Array | None = None
    high: Array | None = None
    keys: tuple[Any, ...] = ()
    parts: tuple["Space", ...] = ()
    image: bool = False
    reading: images.ImageSpec | None = None

    @property
    def bounds(self) -> tuple[Array, Array]:
        if self.low is None or self.high is None:
            raise ValueError(f"a {self.kind} space has no bounds")
        return self.low, self.high

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.bounds[0].shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.bounds[0].dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def counts(self) -> list[int]:
        """How many values each entry of a discrete space can take."""
        low, high = (bound.ravel().tolist() for bound in self.bounds)
        return [top - bottom + 1 for bottom, top in zip(low, high, strict=True)]

    @property
    def is_image(self) -> bool:
        return self.image or self.is_byte_image

    @property
    def height_axis(self) -> int:
        """Of an image. Its width comes next, and the other axes hold its channels or frames."""
        frames = max(len(self.shape) - 3, 0)
        frame = self.shape[frames:]
        return frames + (len(frame) == 3 and frame[0] < min(frame[1:]))

    @property
    def sides(self) -> tuple[int, int]:
        """An image's height and width."""
        return self.shape[self.height_axis], self.shape[self.height_axis + 1]

    @property
    def is_byte_image(self) -> bool:
        """Bytes from 0 to 255, with a height and a width of at least 8, and maybe channels."""
        if self.kind != "Box" or self.dtype != np.uint8 or len(self.shape) not in (2, 3):
            return False
        return bool(sorted(self.shape)[-2] >= 8 and self.bounds[1].min() == 255)

    def leaves(self, path: Path = ()) -> list[tuple[Path, "Space"]]:
        if self.low is not None:
            return [(path, self)]
        parts = zip(self.keys, self.parts, strict=True)
        return [leaf for key, part in parts for leaf in part.leaves((*path, key))]

    def assemble(self, leaves: Mapping[Path, Any], path: Path = ()) -> Any:
        """Dicts and tuples in this space's form, with the value of each leaf at its path."""
        if self.low is not None:
            return leaves[path]
        pairs = zip(self.keys, self.parts, strict=True)
        parts = {key: part.assemble(leaves, (*path, key)) for key, part in pairs}
        return parts if self.kind == "Dict" else tuple(parts.values())

    def to_gymnasium(self) -> Any:
        from gymnasium import spaces

        if self.low is None:
            parts = [part.to_gymnasium() for part in self.parts]
            named = list(zip(self.keys, parts, strict=True))
            return spaces.Dict(named) if self.kind == "Dict" else spaces.Tuple(parts)
        (low, high), dtype = self.bounds, self.dtype.type
        match self.kind:
            case "Box":
                return spaces.Box(low, high, dtype=dtype)
            case "Discrete":
                return spaces.Discrete(self.counts[0], start=int(low))
            case "MultiDiscrete":
                return spaces.MultiDiscrete(high - low + 1, dtype, start=low)
        return spaces.MultiBinary(self.size if len(self.shape) == 1 else self.shape)

    def unsupported(self, path: Path = ()) -> list[tuple[Path, str]]:
        """The place and the kind of each part that cannot be read."""
        if self.low is None and self.kind not in ("Dict", "Tuple"):
            return [(path, self.kind)]
        parts = zip(self.keys, self.parts, strict=True)
        return [found for key, part in parts for found in part.unsupported((*path, key))]

    def with_readings(self, image_size: int) -> "Space":
        """With a reading for each image. One that it has stays, if it shrinks the image as far."""
        if not self.is_image:
            return replace(self, parts=tuple(part.with_readings(image_size) for part in self.parts))
        reading = images.choose(*self.sides, image_size)
        is_kept = self.reading is not None and self.reading.shrink == reading.shrink
        return self if is_kept else replace(self, reading=reading)

    def read_as(self, stored: "Space", readings: bool) -> "Space":
        """With only those images that a stored run took for such, and maybe with its `readings`."""
        if self.low is not None and stored.low is not None and self.shape == stored.shape:
            reading = stored.reading if readings else self.reading
            return replace(self, image=self.image and stored.image, reading=reading)
        theirs = dict(zip(stored.keys, stored.parts, strict=True))
        pairs = zip(self.keys, self.parts, strict=True)
        return replace(self, parts=tuple(p.read_as(theirs.get(k, p), readings) for k, p in pairs))

    def part(self, key: Any) -> "Space":
        return self.parts[self.keys.index(key)]

    def only(self, keys: tuple[str, ...] | None) -> "Space":
        """A Dict cut down to `keys`. None keeps everything."""
        if keys is None:
            return self
        kept = [i for i, key in enumerate(self.keys) if str(key) in keys]
        names, parts = tuple(self.keys[i] for i in kept), tuple(self.parts[i] for i in kept)
        return Space(self.kind, keys=names, parts=parts)

    def __str__(self) -> str:
        if self.low is None:
            inner = (f"{key!r}: {part}" for key, part in zip(self.keys, self.parts, strict=True))
            return f"{self.kind}({', '.join(inner)})"
        low, high = self.bounds
        if self.kind == "Discrete":
            return f"Discrete({self.counts[0]}{f', start={low}' if low else ''})"
        if self.kind == "MultiBinary":
            return f"MultiBinary({self.shape})"
        if self.kind == "MultiDiscrete":
            return f"MultiDiscrete({self.counts}{f', start={low.tolist()}' if low.any() else ''})"
        return f"Box({_brief(low)}, {_brief(high)}, {self.shape}, {self.dtype})"


def _brief(bound: Array) -> str:
    if bound.size and bound.min() == bound.max():
        return f"{float(bound.min()):g}"
    return np.array2string(bound.ravel(), threshold=6, edgeitems=2, precision=3, separator=", ")


def label(name: str, path: Path) -> str:
    return name + "".join(f"[{key!r}]" for key in path)


def pick(name: str, value: Any, path: Path) -> Any:
    """What the user's nested `value` has at `path`."""
    try:
        for key in path:
            value = value[key]
    except (LookupError, TypeError):
        raise InputError(f"{label(name, path)} is missing from a {type(value).__name__}") from None
    return value


def takes_logged(space: Space, logged: Space) -> bool:
    """Whether an env with these actions may have written logs whose actions span `logged`."""
    if space.low is None or space.size != logged.size:
        return False
    (low, high), (lowest, highest) = (np.reshape(one.bounds, (2, -1)) for one in (space, logged))
    if space.kind != "Box":
        return logged.kind != "Box" and bool(((lowest >= low) & (highest <= high)).all())
    margin = OUTSIDE * (high.astype(float) - low) / 2
    return bool(((lowest >= low - margin) & (highest <= high + margin)).all())


def difference(name: str, ours: Space, theirs: Space) -> str | None:
    """The first part in which `theirs` differs, in words.

    The bounds of an observation's Box do not matter to a network. Those of an action do.
    """
    left, right = dict(ours.leaves()), dict(theirs.leaves())
    if left.keys() != right.keys():
        return f"the {name} space is {theirs}, not {ours}"
    for path, a in left.items():
        b = right[path]
        same = (a.kind, a.shape, a.is_byte_image) == (b.kind, b.shape, b.is_byte_image)
        if same and (a.kind != "Box" or name == "action"):
            same = all(map(np.array_equal, a.bounds, b.bounds))
        if not same:
            return f"{label(name, path)} is {b}, not {a}"
    return None
