"""Which of a table's columns hold the observation, the action, the reward and so on."""

import re

from paramserver.core.errors import InputError
from paramserver.core.spaces.space import Path, Space, label

# Columns by their role. Those of one part of a Dict are under `role.key`.
Roles = dict[str, list[str]]

# The names that a role has unless the user says otherwise, as `plain` writes them.
_USUAL = {
    "observation": r"(observations?|obs)(\d+|_.*)?",
    "action": r"(actions?|act)(\d+|_(?!masks?).*)?",
    "reward": r"rewards?",
    "episode": r"episodes?(_id|_index)?",
    "time": r"time(stamp)?",
    "terminated": r"terminated|terminations?|terminals?",
    "truncated": r"truncated|truncations?|timeouts?",
    "info": r"infos?_.+",
}
_NEEDED, _SEVERAL = (
    ("observation", "action", "reward"),
    ("observation", "action", "episode", "info"),
)
_MOST_LISTED = 30


def plain(name: str) -> str:
    """In lower case, with one underscore for whatever stands between its words."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def find(names: list[str], given: Roles) -> Roles:
    """An error's text follows the file's name."""
    found = {
        role: [column for name in wanted for column in _named(name, names)]
        for role, wanted in given.items()
    }
    taken = {name for own in found.values() for name in own}
    stated = {role.partition(".")[0] for role in given}
    for role in (role for role in _USUAL if role not in stated):
        usual = [name for name in names if re.fullmatch(_USUAL[role], plain(name))]
        found[role] = _in_order([name for name in usual if name not in taken])
    if many := [role for role in found if role.startswith("info.") and len(found[role]) > 1]:
        raise InputError(f"has {' and '.join(found[many[0]])} for {many[0]}. Name one column.")
    for role in _USUAL:
        own = [name for key in found if key.partition(".")[0] == role for name in found[key]]
        if not own and role in _NEEDED:
            raise InputError(
                f"has no column for the {role}. Name the columns, as in --demo-columns "
                f"observation=level,inflow action=valve reward=profit. {_listed(names)}"
            )
        if len(own) > 1 and role not in _SEVERAL:
            raise InputError(f"has {' and '.join(own)} for {role}. Name one in demo_columns.")
        if twice := [name for name in own if names.count(name) > 1]:
            raise InputError(f"has several columns named {twice[0]}. Rename the others.")
    done = [name for name in names if plain(name) in ("done", "dones") and name not in taken]
    if done and "terminated" not in given and not (found.get("terminated") or found["truncated"]):
        raise InputError(
            f"has a column {done[0]}, which may mean two things. Add to demo_columns: "
            f"terminated={done[0]} if nothing could follow such a step, or truncated={done[0]} if "
            "the episode was only cut off."
        )
    return {role: own for role, own in found.items() if own}


def _named(wanted: str, names: list[str]) -> list[str]:
    """The column of this name, in any letter case, or the entries of a column of lists."""
    spelling = " ".join(wanted.casefold().split())
    exact = [name for name in names if name == wanted]
    alike = exact or [name for name in names if " ".join(name.casefold().split()) == spelling]
    if len(alike) > 1:
        raise InputError(f"has several columns named {wanted}. Rename the others.")
    pattern = rf"{re.escape(spelling)}\[\d+\]"
    if found := alike or [name for name in names if re.fullmatch(pattern, name.casefold())]:
        return found
    raise InputError(f"has no column {wanted}. Check demo_columns. {_listed(names)}")


def _in_order(names: list[str]) -> list[str]:
    """Names that differ only in a number are sorted by it, so that obs_2 comes before obs_10."""
    stems = [plain(name).rstrip("0123456789") for name in names]

    def place(name: str) -> tuple[int, int]:
        stem = stems[names.index(name)]
        return stems.index(stem), int(plain(name)[len(stem) :] or -1)

    return sorted(names, key=place)


def _listed(names: list[str]) -> str:
    shown = ", ".join(name[:60] for name in names[:_MOST_LISTED] if name)
    more = ", ..." * (len(names) > _MOST_LISTED)
    return f"Its header is: {shown}{more}. If that is a title or data, make the header come first."


def by_part(role: str, columns: Roles, parts: list[tuple[Path, Space]]) -> dict[Path, list[str]]:
    """The columns of each leaf of a space. A Dict has no order, so its parts go by their names."""
    left, found = list(columns.get(role, [])), {}
    for path, _ in parts:
        key = ".".join(map(str, path))
        pattern = rf"((observations?|obs|actions?|act)_)?{re.escape(plain(key))}(_?\d+)*"
        is_named = any(isinstance(step, str) for step in path)
        alike = [name for name in left if is_named and re.fullmatch(pattern, plain(name))]
        found[path] = columns.get(f"{role}.{key}", alike)
        left = [name for name in left if name not in found[path]]
    open_parts = [(path, space) for path, space in parts if not found[path]]
    is_ordered = all(isinstance(step, int) for path, _ in open_parts for step in path)
    for place, (path, space) in enumerate(open_parts if is_ordered or len(open_parts) == 1 else ()):
        count = len(left) if place == len(open_parts) - 1 else space.size
        found[path], left = left[:count], left[count:]
    for path, space in parts:
        if len(found[path]) != space.size:
            key = ".".join(map(str, (role, *path)))
            raise InputError(
                f"has {len(found[path])} column(s) for {label(f'the {role}', path)}, and the env "
                f"has {space}. Name {space.size} in demo_columns, as {key}=FIRST,SECOND and so on."
            )
    return found
