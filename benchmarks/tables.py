"""Writes the manual's tables."""

import re
import statistics
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"


def markdown(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def publish(page, name, heads, rows):
    """Prints a table, and puts it in place of the one that follows `<!-- name -->` in a page."""
    text, path = markdown(heads, rows), DOCS / page
    print(text, flush=True)
    old = rf"(<!-- {name} -->\n)(\n(\|.*\n)+)?"
    changed, count = re.subn(old, lambda found: f"{found[1]}\n{text}\n", path.read_text())
    assert count == 1, f"{page} needs one line <!-- {name} -->"
    path.write_text(changed)


def numbers(values):
    return "; ".join(f"{round(value):,}" for value in values)


def median_ratio(values, others):
    """Of rounds in which both took turns, so that a machine's drift cancels."""
    return f"{statistics.median(a / b for a, b in zip(values, others, strict=True)):.2f}x"
