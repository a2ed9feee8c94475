"""Imports `workers` and `learner` by their place, since users often have modules of those names."""

import importlib.machinery
import importlib.util
import sys

from paramserver.core.system import imports


def load(name: str) -> None:
    if (loaded := sys.modules.get(name)) is not None:
        if not imports.is_ours(loaded):
            raise imports.clash(name, getattr(loaded, "__file__", None) or f"the module {name}")
        return
    spec = importlib.machinery.PathFinder.find_spec(name, [str(imports.HOME)])
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
