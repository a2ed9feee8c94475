"""Scores, values and tables as text."""

from collections.abc import Sequence
from typing import Any

from paramserver.core.readable import figure

_MOST_AGENTS = 8


def outcome(mean_return: float, success_rate: float | None) -> str:
    success = "" if success_rate is None else f", success {success_rate:.0%}"
    return f"return {figure(mean_return)}{success}"


def costs(record: dict[str, Any]) -> str:
    """Each of a `train` record's costs beside its limit."""
    keys = (name.removeprefix("cost/") for name in record if name.startswith("cost/"))
    found = ((key, record[f"cost/{key}"], record[f"limit/{key}"]) for key in keys)
    return "".join(
        f", {k} {cost:.3g} of {figure(most)}" for k, cost, most in found if cost is not None
    )


def score_line(result: dict[str, Any], kind: str = "") -> str:
    """`result` is a `score.digest`."""
    line = f"{outcome(result['mean_return'], result['success_rate'])} over {result['episodes']}"
    line += f" {kind}episode" + ("s" if result["episodes"] > 1 else "")
    if interval := result["confidence_interval"]:
        line += f" (95% interval of the return: {span(interval)})"
    if result["capped"]:
        line += f"; {cut_off(result['capped'])}"
    info = (f"; {name} {figure(value)}" for name, value in result.get("info", {}).items())
    return line + by_agent(result.get("agent_returns", {})) + "".join(info)


def cut_off(episodes: int) -> str:
    return f"{episodes} did not end and were capped (see max_episode_steps)"


def by_agent(returns: dict[str, float]) -> str:
    shown = [f"{name} {figure(value)}" for name, value in returns.items()]
    more = ", ..." if len(shown) > _MOST_AGENTS else ""
    return f"; by agent: {', '.join(shown[:_MOST_AGENTS])}{more}" if shown else ""


def table(rows: list[list[str]]) -> str:
    """The first row has the heads. A column with nothing below its head is left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[text.ljust(max(map(len, column))) for text in column] for column in columns]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def as_typed(value: Any) -> str:
    """A setting's value, briefly."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_typed, value))}]"
    if isinstance(value, bool) or value is None:
        return str(value).lower()
    return f"{value:.4g}" if isinstance(value, float) else str(value)[:60]


def span(interval: Sequence[float] | None) -> str:
    return "" if interval is None else " to ".join(map(figure, interval))
