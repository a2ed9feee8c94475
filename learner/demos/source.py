"""What each kind of file gives: steps in the env's own form, a piece at a time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paramserver.core.spaces.space import Path

# The arrays of an `.npz` file by their names, with dicts for the parts of a Dict.
Steps = dict[str, Any]
MASKS = ("action_masks", "next_action_masks")


def nested(leaves: dict[Path, Any]) -> Any:
    """Dicts within dicts, with each leaf under its path. An empty path gives the leaf itself."""
    root: dict[Any, Any] = {}
    for path, leaf in leaves.items():
        *parents, last = (None, *path)
        node = root
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = leaf
    return root[None]


class Source(NamedTuple):
    """Its pieces have at most `most` steps in all."""

    most: int
    pieces: Iterator[Steps]


@dataclass
class Counts:
    """Of the pieces that have been read. `dropped` has the words for each cause."""

    steps: int = 0
    episodes: int = 0
    rewards: float = 0.0
    dropped: Counter[str] = field(default_factory=Counter)
    # A table's columns for each role.
    columns: dict[str, list[str]] = field(default_factory=dict)
