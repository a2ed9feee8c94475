"""Finds who plays in an evaluation, from any of the ways in which users name that."""

import os
import re
from pathlib import Path
from typing import Any

from paramserver.core.config import parsers, settings
from paramserver.core.errors import InputError
from paramserver.core.policy import policy
from paramserver.core.policy.matchup import RANDOM, Contestant
from paramserver.core.system import imports, pickling


def contestant(name: str, source: Any, best: bool = False, last: bool = False) -> Contestant:
    """From a policy, its file or its run, a rule or its module:name, or the word random."""
    if isinstance(source, policy.Policy):
        if best or last:
            which = "best" if best else "last"
            raise InputError(
                f"{which}=True needs a run folder, not a policy that is already loaded."
            )
        return Contestant(policy.to_bytes(source))
    if not is_rule(source):
        path = Path(settings.checked(name, parsers.path, source))
        if isinstance(source, str) and source.isidentifier() and not path.exists():
            raise InputError(
                f"there is no run or file {source}. Check the path, or name a rule as "
                f"module:{source}."
            )
        return Contestant(policy.to_bytes(policy.load(path, best, last)))
    if source == "random":
        return RANDOM
    try:
        return Contestant(rule=pickling.dumps(imports.callers_function(source)))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"the rule cannot be sent to the explorers: {error}. Put it in a module, and name it "
            "as module:function."
        ) from None


def is_rule(source: Any) -> bool:
    """Random actions count as one."""
    if not isinstance(source, str):
        return callable(source)
    is_name = source == "random" or re.fullmatch(r"[\w.]+:\w+", source)
    return bool(is_name) and not os.path.exists(source)


def controller(source: Any) -> Contestant | None:
    if source is None:
        return None
    if (found := contestant("controller", source)) == RANDOM:
        raise InputError("a run without a controller starts at random. Leave controller out.")
    return found


def opponent(name: str, source: Any) -> Contestant | None:
    try:
        return None if source is None else contestant(name, source)
    except InputError as error:
        raise InputError(
            f"{name} must be a run, a policy, a rule or random, but {error} Or name another."
        ) from None
