"""The table with which a comparison ends."""

from typing import Any

from paramserver.client.text import as_typed, span, table
from paramserver.core.readable import figure

# What `compare` returns for a run, a folder of seeds or a rule.
Row = dict[str, Any]
_KEPT = {None: "", True: "kept", False: "NOT kept"}


def report(rows: list[Row]) -> str:
    heads = ["Name", "Seeds", "Return", "95% interval", "Success", "Limits"]
    cells = [[*heads, "Difference", "Its 95% interval", "Verdict"]]
    for row in rows:
        success = "" if row["success_rate"] is None else f"{row['success_rate']:.0%}"
        own = str(row["seeds"] or ""), figure(row["mean_return"]), span(row["confidence_interval"])
        gap = "" if row["difference"] is None else figure(row["difference"], "+")
        against = gap, span(row["difference_interval"]), row["verdict"] if rows[1:] else ""
        cells.append([row["name"], *own, success, _KEPT[row["limits_kept"]], *against])
    lines = [table(cells), f"All played the same {rows[0]['episodes']} episodes."]
    if capped := [f"{row['capped']} of {row['name']}" for row in rows if row["capped"]]:
        lines.append(
            f"Episodes did not end and were cut off ({', '.join(capped)}), so they give no "
            "verdict. Set --max-episode-steps to the length that matters."
        )
    if rows[1:] and any(row["limits_kept"] is False for row in rows):
        lines.append(
            "A mean cost is over its limit, so the limits decide the verdict before the return "
            "does. Where a cost's interval below includes its limit, raise --episodes."
        )
    if single := [row["name"] for row in rows if row["seeds"] == 1]:
        lines.append(
            f"With one seed, the interval of {', '.join(single)} is over episodes. Another seed "
            "may lie far outside it: train several with --seeds."
        )
    if keys := dict.fromkeys(name for row in rows for name in row["info"]):
        heads = ["Info", "Name", "Mean", "95% interval", "Difference", "Its 95% interval"]
        found = [_info_cells(key, row) for key in keys for row in rows if key in row["info"]]
        lines += ["", table([heads, *found])]
    if names := next((list(row["settings"]) for row in rows if row["settings"]), None):
        runs = [row for row in rows if row["settings"]]
        values = [[name, *(as_typed(row["settings"][name]) for row in runs)] for name in names]
        lines += ["", table([["Setting", *(row["name"] for row in runs)], *values])]
    return "\n".join(lines)


def _info_cells(key: str, row: Row) -> list[str]:
    own = figure(row["info"][key]), span(row["info_intervals"].get(key))
    gap = figure(row["info_differences"][key], "+") if key in row["info_differences"] else ""
    return [key, row["name"], *own, gap, span(row["info_difference_intervals"].get(key))]
