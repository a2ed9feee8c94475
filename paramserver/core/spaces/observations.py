"""An observation's two forms: the env's own, and the columns that the wire and the replay hold.

Every number lands in one float64 column, `vector`. Each image has a column of its own, of
shape (height, width, channels): whole numbers if its space has bytes, and else float32.
"""

import functools
import math
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paramserver.core.arrays import ALL, Array, Columns
from paramserver.core.errors import InputError
from paramserver.core.spaces import convert
from paramserver.core.spaces.images import ImageSpec
from paramserver.core.spaces.space import CATEGORICAL, Path, Space, label, pick

MAX_FEATURES = 1_000_000
_MOST_NAMED = 5
_LARGEST_SQUARE = convert.FLOAT32_MAX**2


@dataclass(frozen=True)
class Leaf:
    path: Path
    shape: tuple[int, ...]
    space: Space
    column: str
    span: slice

    def pick(self, observation: Any) -> Array:
        """This leaf's numbers, in whatever shape and dtype they came."""
        value = pick("observation", observation, self.path)
        if value is None:
            raise InputError(f"{self.name} is None, but its space has shape {self.shape}")
        return convert.numbers(self.name, value)

    def write(self, observation: Any, into: Columns, row: Any, batch: tuple[int, ...] = ()) -> None:
        """With a `batch`, `row` is a slice of that many."""
        value = self.pick(observation)
        if value.shape != (*batch, *self.shape):
            each = f" for each of {batch[0]}" if batch else ""
            raise InputError(
                f"{self.name} has shape {value.shape}, but its space has shape {self.shape}{each}"
            )
        _store(self, value, into[self.column], row, batch)

    @functools.cached_property
    def name(self) -> str:
        return label("observation", self.path)

    def as_stored(self, image: Any, batch: tuple[int, ...]) -> Any:
        """(*batch, *shape) as (*batch, *image_shape)."""
        first, axis, factor = len(batch), self.space.height_axis, self.reading.shrink
        for i in (0, 1) if axis else ():
            image = np.moveaxis(image, first + axis + i, first + i)
        image = image.reshape(*batch, *self.space.sides, self.image_shape[2])
        image = fitted(image, first, self.reading.height * factor, self.reading.width * factor)
        if factor == 1:
            return image
        image = image.astype(np.float32)
        for i in (first, first + 1):
            lines = (slice(start, None, factor) for start in range(factor))
            image = functools.reduce(np.add, (image[(*[ALL] * i, some)] for some in lines))
        if self.image_dtype is np.float32:
            return image / factor**2
        return image if self.levels == factor**2 else np.rint(image * self.levels / factor**2)

    def as_in_space(self, xp: Any, images: Any) -> Any:
        """The inverse of `as_stored`, for (batch, frames, ...) that are not shrunk."""
        shape, axis = self.shape, self.space.height_axis
        images = fitted(images, 2, *self.space.sides)
        others = shape[:axis] + shape[axis + 2 :]
        images = images.reshape(*images.shape[:4], *others)
        for i in (1, 0) if axis else ():
            images = xp.moveaxis(images, 2 + i, 2 + axis + i)
        return images

    @functools.cached_property
    def reading(self) -> ImageSpec:
        """Where no run has chosen one, the image stays as it is."""
        return self.space.reading or ImageSpec(1, *self.space.sides, levels=1, convolutions=())

    @functools.cached_property
    def image_shape(self) -> tuple[int, ...]:
        """Height, width and channels."""
        channels = math.prod(self.shape) // math.prod(self.space.sides)
        return self.reading.height, self.reading.width, channels

    @functools.cached_property
    def image_dtype(self) -> type:
        """The smallest that holds the means of the squares."""
        has_bytes = self.space.dtype in (np.uint8, np.bool_)
        if has_bytes and (self.reading.shrink == 1 or self.space.bounds[1].min() == 255):
            for dtype in (np.uint8, np.uint16):
                if 255 * self.reading.levels <= np.iinfo(dtype).max:
                    return dtype
        return np.float32

    @property
    def pixel_bounds(self) -> tuple[float, float]:
        """The lowest and the highest value that an image's column may hold."""
        low, high = (float(b.flat[0]) for b in self.space.bounds) if self.space.image else (0, 255)
        return low * self.levels, high * self.levels

    @property
    def levels(self) -> int:
        """An image's column holds its pixels times this."""
        return 1 if self.image_dtype is np.float32 else self.reading.levels


def fitted(images: Any, axis: int, height: int, width: int) -> Any:
    """Cut to this size, or filled up to it with the last row and column. `axis` is the height's."""
    for i, size in enumerate((height, width), axis):
        if images.shape[i] != size:
            images = images.take(np.minimum(np.arange(size), images.shape[i] - 1), axis=i)
    return images


class ObservationLayout:
    """Where each leaf of an observation lives. The leaves of earlier spaces come first."""

    def __init__(self, *spaces: Space) -> None:
        self.leaves: list[Leaf] = []
        self.columns: dict[str, tuple[tuple[int, ...], type]] = {}
        width = features = 0
        for path, part in {path: part for s in spaces for path, part in s.leaves()}.items():
            if part.is_image:
                name = f"image{len(self.columns)}"
                self.leaves.append(Leaf(path, part.shape, part, name, slice(None)))
                self.columns[name] = self.leaves[-1].image_shape, self.leaves[-1].image_dtype
            else:
                span = slice(width, width + part.size)
                self.leaves.append(Leaf(path, part.shape, part, "vector", span))
                width += part.size
                features += sum(part.counts) if part.kind in CATEGORICAL else part.size
        if features > MAX_FEATURES:
            raise InputError(
                f"the observation has {features:,} inputs, and the limit is {MAX_FEATURES:,}. "
                "Leave parts out with observation_keys, or describe a large Discrete as a Box."
            )
        self.width = width
        self.columns["vector"] = ((width,), np.float64)
        # Most envs give one vector of floats, which `write` need not take apart.
        plain = [leaf for leaf in self.leaves if not leaf.path and leaf.space.dtype.kind == "f"]
        self.plain_shape = (width,) if plain and plain[0].shape == (width,) else None

    def empty(self, *batch: int) -> Columns:
        columns = self.columns.items()
        return {name: np.zeros((*batch, *shape), dtype) for name, (shape, dtype) in columns}

    def write(self, observation: Any, into: Columns, row: int) -> None:
        """Copies one observation, which must be finite."""
        is_floats = type(observation) is np.ndarray and observation.dtype.kind == "f"
        if is_floats and observation.shape == self.plain_shape:
            into["vector"][row] = observation
        else:
            for leaf in self.leaves:
                leaf.write(observation, into, row)
        vector = into["vector"][row]
        if not np.vdot(vector, vector) <= _LARGEST_SQUARE:  # Quicker than a look at each number.
            self.check(vector)

    def convert(self, observation: Any) -> tuple[Columns, bool]:
        """One observation or a batch as a batch of columns, and whether it was a batch."""
        first = self.leaves[0].pick(observation)
        batch = first.shape[:1] if first.ndim > len(self.leaves[0].shape) else ()
        columns = self.empty(*(batch or (1,)))
        for leaf in self.leaves:
            leaf.write(observation, columns, ALL, batch)
        self.check(columns["vector"])
        return columns, bool(batch)

    def check(self, vector: Array) -> None:
        if np.vdot(vector, vector) <= _LARGEST_SQUARE:
            return
        for leaf in self.leaves:
            if leaf.column == "vector":
                convert.require_finite(leaf.name, vector[..., leaf.span])

    def entry_names(self, places: Sequence[int]) -> str:
        """The first of these places in the column `vector`, and how many more there are."""
        names = ", ".join(
            label(leaf.name, tuple(map(int, np.unravel_index(place - leaf.span.start, leaf.shape))))
            for place in places[:_MOST_NAMED]
            for leaf in self.leaves
            if leaf.column == "vector" and leaf.span.start <= place < leaf.span.stop
        )
        more = len(places) - _MOST_NAMED
        return f"{names} and {more} more" if more > 0 else names

    def under(self, keys: Collection[Any]) -> list[Leaf]:
        """The leaves below these top-level keys."""
        return [leaf for leaf in self.leaves if leaf.path[:1] and leaf.path[0] in keys]


def _store(leaf: Leaf, value: Array, column: Array, row: Any, batch: tuple[int, ...]) -> None:
    space = leaf.space
    if space.dtype.kind != "f" and value.dtype != space.dtype:
        convert.require_finite(leaf.name, value)
        value = convert.exactly(leaf.name, value, space.dtype)
    if space.kind in CATEGORICAL and ((value < space.low) | (value > space.high)).any():
        raise InputError(f"{leaf.name} is {value}, which is outside {space}")
    if leaf.column == "vector":
        column[row, leaf.span] = value.reshape(*batch, leaf.span.stop - leaf.span.start)
        return
    column[row] = leaf.as_stored(value, batch)
    if column.dtype == np.float32:
        convert.require_finite(leaf.name, column[row])


def checksum(layout: ObservationLayout, columns: Columns, row: int, prefix: str = "") -> int:
    """Checkpoints store it. It is over the vector as float32."""
    *images, vector = (columns[prefix + name][row] for name in layout.columns)
    return zlib.crc32(b"".join(part.tobytes() for part in (*images, vector.astype(np.float32))))
