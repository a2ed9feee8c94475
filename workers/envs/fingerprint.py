"""A fingerprint of an env's code, so that results from before and after an edit are not mixed.

Code in a module counts by its source: the definitions that the env's own reach, in that module and
in the user's modules that it imports. Comments, docstrings and other definitions do not count.
Code of a script or a notebook has come by value, and counts by its bytecode and the values it uses.
"""

import argparse
import ast
import collections
import contextlib
import dataclasses
import functools
import hashlib
import importlib.machinery
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import gymnasium
import numpy as np

from paramserver.core.system import imports

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_DEEPEST = 50


class Fingerprint:
    def __init__(self) -> None:
        self._pieces: set[bytes] = set()
        self._followed: set[tuple[str, str | None]] = set()
        self._walked: dict[int, Any] = {}
        # Of a script's arguments and their like, only the attributes that the code names count.
        self._namespaces: list[dict[str, Any]] = []
        self._attributes: set[str] = set()

    def __str__(self) -> str:
        return hashlib.blake2b(b"\0".join(sorted(self._pieces)), digest_size=8).hexdigest()

    def add(self, value: Any) -> None:
        """A factory, a class or an argument, with all that it uses."""
        if text := self._describe(value, _DEEPEST):
            self._pieces.add(text.encode(errors="backslashreplace"))
        while self._namespaces:
            for name, item in self._namespaces.pop().items():
                if name in self._attributes:
                    self.add([name, item])

    def add_class(self, cls: type, is_simulator: bool) -> None:
        """That of a built env. A simulator's counts even if it was installed as a package."""
        if is_importable(cls):
            self.add_source(cls.__module__, _top_name(cls), only_users=not is_simulator)

    def add_source(self, module: str, name: str | None, only_users: bool = True) -> None:
        """The statements that define `name` in a module, or all if it is None."""
        if (module, name) in self._followed or module.partition(".")[0] == "paramserver":
            return
        if only_users and not _is_users(_find(module.partition(".")[0])):
            return
        spec = _find(module)
        if spec is None or not spec.has_location:
            return
        self._followed.add((module, name))
        statements = _read(str(spec.origin))
        if isinstance(statements, bytes):
            self._pieces.add(statements)
            return
        for index, (defined, statement) in enumerate(statements):
            is_wanted = name is None or not defined or name in defined
            if is_wanted and (module, f"line {index}") not in self._followed:
                self._followed.add((module, f"line {index}"))
                if not isinstance(statement, ast.Import | ast.ImportFrom):
                    self._pieces.add(ast.unparse(statement).encode(errors="backslashreplace"))
                self._follow(statement, module, spec.parent)

    def _follow(self, statement: ast.stmt, module: str, package: str | None) -> None:
        for node in ast.walk(statement):
            if isinstance(node, ast.Name):
                self.add_source(module, node.id, only_users=False)
            elif isinstance(node, ast.Attribute):
                self._attributes.add(node.attr)
            elif isinstance(node, ast.Import):
                for alias in node.names:
                    self.add_source(alias.name, None)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                with contextlib.suppress(ImportError):
                    home = importlib.util.resolve_name(
                        "." * node.level + (node.module or ""), package
                    )
                    for alias in node.names:
                        self.add_source(home, None if alias.name == "*" else alias.name)
                        self.add_source(f"{home}.{alias.name}", None)

    def _describe(self, value: Any, depth: int) -> str:
        if value is None or isinstance(value, int | float | complex | bytes | np.generic):
            return repr(value)
        if isinstance(value, str):
            # A path may differ from job to job, as that of a scratch folder does.
            return "a path" if value.startswith("/") else value
        if isinstance(value, np.ndarray) and value.dtype != object:
            return hashlib.blake2b(value.tobytes()).hexdigest()
        if isinstance(value, ModuleType):
            self.add_source(value.__name__, None)
            return value.__name__
        if isinstance(value, type | FunctionType) and is_importable(value):
            self.add_source(value.__module__, _top_name(value))
            return ""
        if id(value) in self._walked or not depth:
            return ""
        self._walked[id(value)] = value  # Kept, so that no other object gets its id.
        return repr([self._describe(part, depth - 1) for part in self._parts(value)])

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, dict):
            yield from (part for key in sorted(value, key=str) for part in (key, value[key]))
        elif isinstance(value, list | tuple | collections.deque):
            yield from value
        elif isinstance(value, argparse.Namespace | SimpleNamespace):
            self._namespaces.append(vars(value))
        elif isinstance(value, gymnasium.envs.registration.EnvSpec):
            yield from (value.entry_point, value.kwargs, value.max_episode_steps)
        elif isinstance(value, frozenset | set):
            yield from sorted(x for x in map(repr, value) if " at 0x" not in x)
        elif isinstance(value, gymnasium.Space):
            yield repr(value)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, MethodType | staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, CodeType):
            self._attributes.update(value.co_names)
            yield from (value.co_code, value.co_names, value.co_consts)
        elif isinstance(value, FunctionType):
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # It is empty.
                    yield cell.cell_contents
            yield from (value.__globals__.get(name) for name in _names(value.__code__))
        elif isinstance(value, type):
            members = vars(value).items()
            yield value.__bases__
            yield sorted((k, v) for k, v in members if k[:2] != "__" or isinstance(v, FunctionType))
        else:
            yield type(value)
            is_own = not is_importable(type(value)) or _is_users(_find(type(value).__module__))
            if is_own or dataclasses.is_dataclass(value):
                yield getattr(value, "__dict__", None)


def _names(code: CodeType) -> list[str]:
    inner = (name for x in code.co_consts if isinstance(x, CodeType) for name in _names(x))
    return [*code.co_names, *inner]


def _top_name(value: Any) -> str:
    return str(value.__qualname__.partition(".")[0])


def is_importable(value: Any) -> bool:
    if not hasattr(value, "__qualname__"):
        return False
    module = sys.modules.get(value.__module__)
    return value.__module__ != "__main__" and module is not None and "<" not in value.__qualname__


@functools.cache
def _read(file: str) -> list[tuple[set[str], ast.stmt]] | bytes:
    """Each statement of a module with the names that it defines, or a compiled module's checksum.

    A process reads a file once, as it imports it once, and so does not see a later edit.
    """
    try:
        data = Path(file).read_bytes()
    except OSError:
        return b""
    try:
        tree = ast.parse(data)
    except (SyntaxError, ValueError):
        return hashlib.blake2b(data).digest()
    for node in ast.walk(tree):
        is_scope = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if is_scope and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
    return [(_defined(one), one) for one in tree.body if not _is_main_block(one)]


def _defined(statement: ast.stmt) -> set[str]:
    """Empty for a statement that may affect anything, such as a call."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names} - {"*"}
    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return {n.id for target in targets for n in ast.walk(target) if isinstance(n, ast.Name)}
    return set()


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def _find(module: str) -> importlib.machinery.ModuleSpec | None:
    """Where a module lies. It imports nothing."""
    package, _, _ = module.rpartition(".")
    try:
        if not package or module in sys.modules:
            return importlib.util.find_spec(module)
        places = getattr(_find(package), "submodule_search_locations", None)
        return importlib.machinery.PathFinder.find_spec(module, list(places)) if places else None
    except (ImportError, ValueError, KeyError):
        return None


def _is_users(spec: importlib.machinery.ModuleSpec | None) -> bool:
    if spec is None or spec.name.partition(".")[0] in ("paramserver", *imports.OWN_PACKAGES):
        return False
    folders = list(spec.submodule_search_locations or ())
    if (place := spec.origin if spec.has_location else next(iter(folders), None)) is None:
        return False
    is_pythons = Path(place).is_relative_to(sysconfig.get_path("stdlib"))
    return not is_pythons and _LIBRARY_FOLDERS.isdisjoint(Path(place).parts)
