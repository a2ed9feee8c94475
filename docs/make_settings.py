"""Prints settings.md: `python docs/make_settings.py > docs/settings.md`."""

import itertools

from learner.algorithms import ALGORITHMS
from paramserver.core.config.declarations import FIELDS
from paramserver.core.config.traits import Trait

print("""# Settings

Each setting is a flag (`--batch-size 64`), a TOML key and a keyword (`batch_size=64`). A switch is
turned off by `--no-NAME`. [Rules and presets](algorithms.md#how-a-setting-gets-its-value) override
these defaults. `make_settings.py` writes this page from the code.""")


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


for group, fields in itertools.groupby(FIELDS.items(), lambda item: item[1].group):
    print(f"\n## {group}\n\n| Setting | Meaning | Default, and who reads it |\n|---|---|---|")
    for name, field in fields:
        print(f"| `{name}` | {field.about.replace('<steps>', 'STEPS')} | {default(name, field)} |")
