"""What the user sees: a live bar on a terminal or in a notebook, and plain lines anywhere else."""

import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TextIO

from paramserver.core import events
from paramserver.core.comm.client_protocol import Began, News, Notice, Trained
from paramserver.core.score import figure

LINE_SECONDS = 10.0
_MOST_AGENTS = 8
# The bar takes what the figures leave, so that all of them fit in 80 columns.
_BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}]{postfix}"
_TRENDS = {
    "rising": "still rising",
    "levelled_off": "levelled off",
    "fell_back": "fell back from its highest",
    "never_moved": "never moved",
}
# For a bad curve whose cause the run's numbers do not show.
_ADVICE = {
    "fell_back": "a lower --learning-rate.",
    "never_moved": "more --steps. If rewards come long after their cause, a higher --gamma.",
}


class Display:
    def __init__(self) -> None:
        self.quiet = False
        self._bar: Any = None
        self._lock = threading.RLock()
        self._steps: int | None = None
        self._line: tuple[float, int] | None = None
        self._latest = ""

    def write(self, text: str, stream: TextIO | None = None) -> None:
        """Prints whole lines above the bar. What the stream cannot encode is escaped."""
        stream = stream or sys.stdout
        encoding = getattr(stream, "encoding", None) or "utf-8"
        escaped = text.encode(encoding, "backslashreplace").decode(encoding)
        with self._lock, suppress(OSError):  # A closed pipe must not cost the run.
            if self._bar is not None:
                self._bar.clear()
            print(escaped, file=stream, flush=True)
            if self._bar is not None:
                self._bar.refresh()

    def tell(self, news: News) -> None:
        if isinstance(news, Notice):
            self.write(f"notice: {news.text}", sys.stderr)
        if isinstance(news, Began) and not self.quiet:
            self.end()
            self.write(news.text)
            self._steps, self._line, self._latest = news.steps, None, ""
            self.open_bar(news.steps, news.env_steps)

    def report(self, text: str) -> None:
        if not self.quiet:
            self.write(text)

    def open_bar(self, total: int | None, initial: int = 0, form: str = _BAR) -> bool:
        """Returns whether this output can have one."""
        if not self.quiet and (sys.stdout.isatty() or "ipykernel" in sys.modules):
            from tqdm import tqdm

            self._bar = tqdm(
                total=total,
                initial=initial,
                file=sys.stdout,
                unit=" steps",
                unit_scale=True,
                dynamic_ncols=sys.stdout.isatty()
                and os.get_terminal_size(sys.stdout.fileno()).columns > 0,
                ncols=110,
                nrows=24,
                bar_format=form if total else None,
            )
        return self._bar is not None

    def move_bar(self, position: float, text: str, resumed: float | None = None) -> None:
        """`resumed` is the part that an earlier job did, which says nothing of the time left."""
        with self._lock:
            if self._bar is not None:
                self._bar.n = position
                self._bar.initial = self._bar.initial if resumed is None else resumed
                self._bar.set_postfix_str(text)

    def show(self, event: events.Event) -> None:
        # The closing report gives the closing score, which is on other episodes.
        if isinstance(event, events.Evaluation) and not event.closing:
            result = outcome(event.mean_return, event.success_rate)
            self._latest = f", eval {figure(event.mean_return)}"
            if self._bar is None:
                best = " (best so far)" if event.best else ""
                self.report(f"evaluation at step {event.env_steps:,}: {result}{best}")
        elif isinstance(event, events.Progress):
            self._progress(event)

    def _progress(self, event: events.Progress) -> None:
        recent = event.metrics["episode_return"]
        state = "no episode has ended yet"
        if recent is not None:
            state = outcome(recent, event.metrics["success_rate"])
        if self._bar is not None:
            self.move_bar(
                min(event.env_steps, self._steps or event.env_steps), state + self._latest
            )
        elif self._line is None:
            self._line = event.seconds, event.env_steps
        elif (passed := event.seconds - self._line[0]) >= LINE_SECONDS:
            rate = (event.env_steps - self._line[1]) / passed
            total = f" of {self._steps:,}" if self._steps else ""
            counts = f"step {event.env_steps:,}{total}, {rate:,.0f}/s, {event.updates:,} updates"
            self.report(f"{event.seconds:.0f} s: {counts}, {state}")
            self._line = event.seconds, event.env_steps

    def end(self) -> None:
        with self._lock:
            bar, self._bar = self._bar, None
            if bar is not None:
                bar.close()


def outcome(mean_return: float, success_rate: float | None) -> str:
    success = "" if success_rate is None else f", success {success_rate:.0%}"
    return f"return {figure(mean_return)}{success}"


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


def closing_report(trained: Trained) -> str:
    summary = trained.summary
    if trained.untouched:
        head = (
            f"This run ended at step {summary['env_steps']:,}. Raise its limit, such as --steps, "
            "to go on."
        )
    else:
        status = summary["status"].replace("_", " ").capitalize()
        head = (
            f"{status}: {summary['env_steps']:,} steps, {summary['updates']:,} updates and "
            f"{summary['episodes']:,} episodes in {summary['seconds']:.1f} s."
        )
    rows = {}
    if last := summary["eval"]:
        rows["Score"] = score_line(last, "fresh ")
    if (best := summary["best_eval"]) and summary["policy"] == "best":
        rows["Policy"] = (
            f"that of step {best['env_steps']:,}, since the last one did clearly worse on the same "
            "episodes. --last takes that one."
        )
    elif best and not (last and best["env_steps"] == last["env_steps"]):
        result = outcome(best["mean_return"], best["success_rate"])
        rows["Best"] = f"step {best['env_steps']:,}, with {result} on the episodes that picked it"
        rows["Best"] += f"; {cut_off(best['capped'])}" if best["capped"] else ""
    if learning := summary["learning"]:
        rows |= _learning(learning, summary["status"])
    if not summary["episodes"]:
        rows["Note"] = "no training episode has ended. If none ever does, set max_episode_steps."
    if summary["env_restarts"]:
        rows["Envs"] = f"{summary['env_restarts']} restarts"
    if summary["relaunches"]:
        rows["Ranks"] = f"{summary['relaunches']} relaunch(es) after a lost rank"
    if summary["updates"] and not trained.untouched:
        rows["Pace"] = _pace(summary, trained.has_band)
    rows["Folder"] = trained.out
    return "\n".join([head, *(f"  {name:<7} {text}" for name, text in rows.items())])


def _learning(learning: dict[str, Any], status: str) -> dict[str, str]:
    rows, trend, causes = {}, learning["trend"], learning["causes"].values()
    if learning["random_return"] is not None:
        rows["Random"] = f"{outcome(learning['random_return'], None)} with random actions"
    rows["Curve"] = _TRENDS.get(trend, "cannot tell from so few episodes")
    if trend == "rising" and status == "finished":
        rows["Curve"] += ": continue with --resume and more --steps."
    if causes:
        rows["Cause"] = f"\n{'':10}".join(causes)
    elif trend in _ADVICE:
        rows["Try"] = _ADVICE[trend]
    return rows


def _pace(summary: dict[str, Any], has_band: bool) -> str:
    busy, ratio = summary["busy"], f"{summary['updates_per_step'] or 0:.3g}"
    pin = f" (--updates-per-step {ratio} keeps this ratio)" if has_band else ""
    shares = "the learner was busy {learner:.0%} of the time, the explorers {explorers:.0%}"
    shares = shares.format(**busy)
    if busy["learner"] > busy["explorers"]:
        fewer = "--updates-per-step" if has_band else "--n-epochs"
        advice = f"The learner set the pace: a lower {fewer} or a smaller --net-arch is quicker."
    else:
        advice = "The explorers set the pace: more of them (--explorers, or ranks) would help."
    return f"{ratio} updates per step{pin};\n{'':10}{shares}.\n{'':10}{advice}"
