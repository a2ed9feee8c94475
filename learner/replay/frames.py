"""Stores each image once: a row's next image is the image of the row that follows it."""

import numpy as np

from paramserver.core.arrays import Array


class SharedFrames:
    """The column of next images. Only rows that nothing follows keep one of their own."""

    def __init__(self, images: Array, following: Array) -> None:
        self._images, self._following = images, following
        self._own: dict[int, Array] = {}

    def take(self, slots: Array) -> Array:
        following = self._following[slots]
        frames = self._images.take(following, axis=0)
        for i in np.flatnonzero(following < 0):
            frames[i] = self._own[slots[i]]
        return frames

    def update(self, slots: Array, frames: Array, continued: Array) -> None:
        """New rows have come to `slots`, and the rows in `continued` now have a successor."""
        self.forget(continued)
        for i in np.flatnonzero(self._following[slots] < 0):
            self._own[int(slots[i])] = frames[i].copy()

    def forget(self, slots: Array) -> None:
        for slot in self._own.keys() & set(slots.tolist()):
            del self._own[slot]
