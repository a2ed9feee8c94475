"""The problems of `examples/`, and their rules as a hurried engineer would set them."""

import pkgutil
import sys

import gymnasium
import numpy as np

from benchmarks.runs import ROOT

sys.path.append(str(ROOT / "examples"))


def make(name):
    return pkgutil.resolve_name(name)() if ":" in name else gymnasium.make(name)


def rule(name):
    """The example's own."""
    return pkgutil.resolve_name(name.partition(":")[0] + ":rule")


def house(observation):
    inside, outside = observation
    watts = 200 * (292.5 - outside) + 500 * (292.5 - inside)
    return np.array([np.clip(watts, 0, 9000)], np.float32)


def battery(observation):
    price = observation[1]
    return np.array([-5 if price < 100 else 5 if price > 300 else 0], np.float32)


def shop(observation):
    return int(np.clip(round((70 - observation["items"].sum()) / 10), 0, 8))


DETUNED = {"heating:House": house, "battery:Battery": battery, "stock:Shop": shop}
