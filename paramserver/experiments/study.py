"""The result of a search, and the table that it ends with."""

import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paramserver.client.text import as_typed, cut_off, span, table
from paramserver.core.readable import figure

_MOST_LISTED = 10


@dataclass(frozen=True)
class Study:
    """A search that has ended. `config` is its `best.toml`, and `best` the values that it found.

    `trials` and `finalists` have a dict for each, and the finalists are in order of their return.
    """

    best: dict[str, Any]
    config: Path
    trials: list[dict[str, Any]]
    finalists: list[dict[str, Any]]
    out: Path


def report(study: Study, steps: int) -> str:
    """`steps` are those of one whole trial."""
    finals = {row["number"]: row for row in study.finalists}
    names = list(dict.fromkeys(name for trial in study.trials for name in trial["settings"]))
    others = [trial for trial in study.trials if trial["number"] not in finals]
    others.sort(
        key=lambda t: (
            t["status"] != "finished",
            t["status"] == "failed",
            -len(t["checks"]),
            t["excess"],
            -(t["mean_return"] or 0),
        )
    )
    listed = [
        *finals,
        *(trial["number"] for trial in others[: max(_MOST_LISTED - len(finals), 0)]),
        0,
    ]
    rows = [["Trial", "Status", "Return", "On new seeds", "95% interval", *names]]
    for number in dict.fromkeys(listed):
        trial, final = study.trials[number], finals.get(number, {})
        again = _number(final.get("mean_return"))
        again += f" ({final['failed']} failed)" if final.get("failed") else ""
        again += " (over a limit)" if final.get("excess") else ""
        status = trial["status"] + (", over a limit" if trial["excess"] else "")
        figures = _number(trial["mean_return"]), again, span(final.get("confidence_interval"))
        values = (as_typed(trial["settings"].get(name, "as given")) for name in names)
        rows.append([str(number), status, *figures, *values])
    counts = ", ".join(
        f"{n} {status}" for status, n in Counter(t["status"] for t in study.trials).items()
    )
    share = sum(trial["env_steps"] for trial in study.trials) / (steps * len(study.trials))
    winner, *rest = study.finalists
    lines = [
        table(rows),
        f"{len(study.trials)} trials: {counts}. They took {share:.0%} of their full steps.",
    ]
    command = shlex.join(["paramserver", "train", "--config", str(study.config)])
    which = f"trial {winner['number']}" + ("" if winner["number"] else ", the settings as given")
    lines.append(f"The best is {which}: {command}")
    if capped := sum(row["capped"] for row in study.finalists):
        lines.append(f"That is in doubt: of the finalists' episodes, {cut_off(capped)}.")
    if rest:
        command = shlex.join(["paramserver", "compare", *(row["out"] for row in study.finalists)])
        lines.append(f"To see whether it really beats the others: {command}")
    return "\n".join(lines)


def _number(value: float | None) -> str:
    return "" if value is None else figure(value)
