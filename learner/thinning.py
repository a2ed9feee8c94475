"""Keeps a bounded list spread over a whole run."""

import numpy as np


def most_crowded(steps: list[int]) -> int:
    """The place of the entry whose two neighbours are closest. It is never the first or last."""
    marks = np.array(steps)
    return 1 + int((marks[2:] - marks[:-2]).argmin())
