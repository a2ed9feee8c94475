"""Optional packages, and the line that installs each."""

import importlib.util
import json
import shlex
import sys
from importlib import metadata
from types import ModuleType

from paramserver.core.errors import InputError


def install_line(*packages: str) -> str:
    installer = [sys.executable, "-m", "pip", "install"]
    if importlib.util.find_spec("pip") is None:  # As in a venv that uv has made.
        installer = ["uv", "pip", "install", "--python", sys.executable]
    return f"Install it with: {shlex.join([*installer, *packages])}"


def install_extra(extra: str) -> str:
    """It names the extra's packages, so it works wherever this copy of paramserver came from."""
    try:
        needs = [need.partition(";") for need in metadata.requires("paramserver") or []]
    except metadata.PackageNotFoundError:  # A checkout that was never installed.
        return install_line(f".[{extra}]")
    return install_line(*(name.strip() for name, _, when in needs if json.dumps(extra) in when))


def require(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"{purpose} needs {error.name}. {install_extra(extra)}") from None
