"""Rewrites the list of settings in settings.md from the code: `python docs/make_settings.py`."""

import itertools
from pathlib import Path

from learner.algorithms import ALGORITHMS
from paramserver.core.config.declarations import FIELDS
from paramserver.core.config.traits import Trait

PAGE, MARK = Path(__file__).with_name("settings.md"), "<!-- make_settings.py writes the rest -->"


def show(value):
    if value is None or value == ():
        return ""
    return f"`{list(value) if isinstance(value, tuple) else str(value).lower()}`"


def default(name, field):
    if not field.traits & Trait.PER_ALGORITHM:
        return show(field.default)
    readers = {}
    for algo, cls in ALGORITHMS.items():
        if name in cls.defaults:
            readers.setdefault(show(cls.defaults[name]), []).append(algo)
    if list(readers.values()) == [list(ALGORITHMS)]:
        return next(iter(readers))
    return "; ".join(f"{value} {', '.join(algos)}".strip() for value, algos in readers.items())


def lines():
    yield PAGE.read_text().partition(MARK)[0] + MARK
    for group, fields in itertools.groupby(FIELDS.items(), lambda item: item[1].group):
        yield f"\n## {group}\n\n| Setting | Meaning | Default, and who reads it |\n|---|---|---|"
        for name, field in fields:
            about = field.about.replace("<steps>", "STEPS")
            yield f"| `{name}` | {about} | {default(name, field)} |"


def page():
    return "\n".join(lines()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
