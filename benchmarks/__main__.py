"""Measures a figure of the manual, and rewrites its table there. Without a name, it lists them.

A module of `speed` or `scores` has `measurements(found)`, which yields pairs of a name and a
function, and `report(found)`. Each result is kept in `results/`, so a benchmark can be stopped and
continued. A module of `checks` has a `main` with options of its own.
"""

import argparse
import ast
import importlib
import os
import sys
from pathlib import Path

from benchmarks.kept import Kept

HERE = Path(__file__).parent
KINDS = "speed", "scores", "checks"
MODULES = {path.stem: path for kind in KINDS for path in sorted((HERE / kind).glob("[!_]*.py"))}


def summary(path):
    return ast.get_docstring(ast.parse(path.read_text())).splitlines()[0]


def listing():
    for kind in KINDS:
        yield summary(HERE / kind / "__init__.py")
        for name, path in MODULES.items():
            if path.parent.name == kind:
                yield f"  {name:16}{summary(path)}"


def measure(name, module, parser, words):
    parser.add_argument("--only", metavar="TEXT", help="the measurements whose name has this")
    parser.add_argument("--afresh", action="store_true", help="drop what has been measured")
    options, kept = parser.parse_args(words), Kept(name)
    if options.afresh:
        kept.drop(options.only or "")
    for key, measurement in module.measurements(kept.found):
        if (options.only or "") in key:
            kept.add(key, measurement)
    if options.only is None:
        module.report(kept.found)


def main(name=None, *words):
    if name not in MODULES:
        print("usage: python -m benchmarks NAME [--help]", *listing(), sep="\n")
        sys.exit(name not in (None, "-h", "--help"))
    os.environ.setdefault("MUJOCO_GL", "disable")
    kind = MODULES[name].parent.name
    module = importlib.import_module(f"benchmarks.{kind}.{name}")
    parser = argparse.ArgumentParser(f"python -m benchmarks {name}", description=module.__doc__)
    if kind == "checks":
        sys.exit(not module.main(parser, words))
    measure(name, module, parser, words)


if __name__ == "__main__":
    main(*sys.argv[1:])
