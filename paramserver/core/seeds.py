"""Seeds that depend on what they are for, never on which rank asks."""

import hashlib

# The purpose of the episodes that a run's evaluations share.
SHARED = "check"


def derive(seed: int, purpose: str, *numbers: int) -> int:
    """A seed of 31 bits, since many simulators hand it to a C `int`."""
    text = " ".join(map(str, (seed, purpose, *numbers)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=4).digest()) >> 1


def episodes(seed: int, purpose: str, count: int) -> list[int]:
    return [derive(seed, purpose, index) for index in range(count)]
