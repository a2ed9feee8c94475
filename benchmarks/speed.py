"""Measures us beside the peers, and writes the tables and the plot of docs/performance.md.

It takes about three hours, with nothing else running. The peers are installed into .venv-peers, or
into the folder that PEERS_VENV names.
"""

import argparse

import equal_work
import kernels
import learners
import overheads
import pixels
import races
import scaling
import slow_simulator
from common import Kept

_PARTS = kernels, equal_work, learners, scaling, overheads, slow_simulator, races, pixels
PARTS = {part.__name__: part for part in _PARTS}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--resume", action="store_true", help="keep what has been measured")
    options = parser.parse_args()
    for name in options.parts or PARTS:
        PARTS[name].report(Kept(name, afresh=not options.resume))
