"""Finds the code that a user names as `module:name`."""

import difflib
import importlib
import os
import socket
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from paramserver.core.errors import InputError

OWN_PACKAGES = ("workers", "learner")
HOME = Path(__file__).resolve().parents[3]
_last_folder: Path | None = None


def enter(folder: str, import_path: list[str], rank: int) -> None:
    """Makes files and modules look as they do to the caller."""
    if rank:
        forget_namesakes(Path(folder))
    try:
        os.chdir(folder)
    except OSError as error:
        raise InputError(
            f"rank {rank} on {socket.gethostname()} cannot enter {folder}: {error.strerror}. "
            "Start from a folder that every host has."
        ) from None
    sys.path[:] = dict.fromkeys([*import_path, *sys.path])
    importlib.invalidate_caches()


def forget_namesakes(folder: Path) -> None:
    """A warm rank drops an earlier job's module if this job's folder has one of the same name."""
    global _last_folder
    earlier, _last_folder = _last_folder, folder
    if earlier is None or earlier == folder or HOME in (earlier, folder):
        return
    for name, loaded in list(sys.modules.items()):
        file = str(vars(loaded).get("__file__")) if isinstance(loaded, ModuleType) else ""
        if file.startswith(f"{earlier}/"):
            top = Path(file).relative_to(earlier).parts[0]
            if top.removesuffix(".py") == name.partition(".")[0] and (folder / top).exists():
                del sys.modules[name]


def command(module: str, argument: str) -> list[str]:
    """Runs `main` of one of our modules in a new Python, whatever the current folder holds."""
    boot = f"import sys; sys.path.append(sys.argv[1]); from {module} import main; main()"
    return [sys.executable, "-P", "-c", boot, str(HOME), argument]


def clash(name: str, file: object) -> InputError:
    return InputError(
        f"{file} clashes with paramserver's own package {name}, and this job needs both. "
        f"Rename it, for instance to my_{name}."
    )


def hidden_module(name: str) -> Path | None:
    """The user's module of this name, if one of our packages has taken the name."""
    if name not in OWN_PACKAGES or not is_ours(sys.modules.get(name)):
        return None
    folders = [Path(entry).resolve() for entry in sys.path]
    candidates = [f / end for f in folders if f != HOME for end in (f"{name}.py", name)]
    return next((path for path in candidates if path.exists()), None)


def is_ours(module: ModuleType | None) -> bool:
    file = getattr(module, "__file__", None)
    return file is not None and Path(file).resolve().parents[1] == HOME


def module(name: str, wanted: str) -> ModuleType:
    """Imports `name`, which is the first half of the user's text `wanted`."""
    if (file := hidden_module(name.partition(".")[0])) is not None:
        raise clash(name, file)
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise InputError(
            f"{wanted} does not start with a module's name. Write my_env:name for the file "
            "my_env.py, or folder.my_env:name."
        )
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{wanted} needs the module {error.name}, which is not in the current folder and not "
            "installed. Check its name, or install it."
        ) from None


def function(wanted: str) -> Any:
    if ":" not in wanted:
        raise InputError(f"{wanted} does not name a function. Write module:function.")
    if not callable(found := attribute(wanted)):
        raise InputError(f"{wanted} is a {type(found).__name__}. Name a function or a class.")
    return found


def callers_function(named: Any) -> Any:
    """A callable as it is, or the one of that name, which may lie in the current folder."""
    if isinstance(named, str) and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return function(named) if isinstance(named, str) else named


def attribute(wanted: str) -> Any:
    where, _, name = wanted.partition(":")
    if (found := getattr(module(where, wanted), name, None)) is None:
        near = difflib.get_close_matches(name, dir(sys.modules[where]), n=1)
        fix = f"Did you mean {where}:{near[0]}?" if near else f"Check the name in {wanted}."
        raise InputError(f"the module {where} has no function or class {name}. {fix}")
    return found
