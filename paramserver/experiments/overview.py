"""One display for all the trainings of a job."""

import time

from paramserver.client.display import LINE_SECONDS, Display
from paramserver.client.text import outcome
from paramserver.core import events
from paramserver.core.comm.client_protocol import Began, News, Notice, Trained
from paramserver.core.readable import figure

_BAR = "{percentage:3.0f}%|{bar:12}| [{elapsed}<{remaining}]{postfix}"
_MOST_SHOWN = 8


class Overview:
    def __init__(self, display: Display) -> None:
        self.display, self._running = display, dict[str, Line]()
        self._began = self._printed = time.monotonic()
        self._total = self._ended = 0
        self._resumed = 0.0
        self._described = self._has_bar = False
        self._said: set[str] = set()

    def expect(self, trainings: int) -> None:
        self.display.end()
        self._total, self._ended, self._resumed = trainings, 0, 0.0
        self._has_bar = self.display.open_bar(trainings, form=_BAR)

    def add(self, name: str) -> "Line":
        line = self._running[name] = Line(self, name)
        return line

    def remove(self, name: str) -> None:
        self._resumed += self._running.pop(name).resumed
        self._ended += 1
        self.refresh()

    def tell(self, name: str, news: News) -> None:
        """What all trainings would say alike is said once."""
        if isinstance(news, Notice) and news.text not in self._said:
            self._said.add(news.text)
            self.display.tell(Notice(f"{name}: {news.text}") if name else news)
        elif isinstance(news, Began):
            self.display.report(news.text.partition("\n")[0] if self._described else news.text)
            self._described = True

    def ended(self, name: str, ending: object) -> None:
        """`ending` is a `Trained`, or an error."""
        if isinstance(ending, Trained):
            summary, scored = ending.summary, ending.summary["eval"]
            result = f", {outcome(scored['mean_return'], scored['success_rate'])}" if scored else ""
            status = summary["status"].replace("_", " ")
            result += (
                "; that was an earlier job's result, and is reused" if ending.untouched else ""
            )
            self.display.report(f"{name}: {status} at step {summary['env_steps']:,}{result}")
        else:
            cause = " in the same way." if str(ending) in self._said else f": {ending}"
            self._said.add(str(ending))
            self.display.tell(Notice(f"{name} failed{cause}"))

    def refresh(self) -> None:
        lines, now = list(self._running.values()), time.monotonic()
        text = f"{self._ended} of {self._total} done"
        if self._has_bar:
            if returns := sorted(line.recent for line in lines if line.recent is not None):
                ends = dict.fromkeys(map(figure, (returns[0], returns[-1])))
                text += f", return {' to '.join(ends)}"
            resumed = self._resumed + sum(line.resumed for line in lines if line.share)
            self.display.move_bar(self._ended + sum(line.share for line in lines), text, resumed)
        elif lines and now >= self._printed + LINE_SECONDS:
            each = list(map(str, lines))
            more = [f"and {len(each) - _MOST_SHOWN} more"] if len(each) > _MOST_SHOWN else []
            parts = [text, *each[:_MOST_SHOWN], *more]
            self.display.report(f"{now - self._began:.0f} s: {'; '.join(parts)}")
            self._printed = now


class Line:
    """One running training's part of it."""

    def __init__(self, overview: Overview, name: str) -> None:
        self._overview, self.name = overview, name
        self.steps, self.share = 0, 0.0
        # The share that an earlier job did. A run that never begins had already ended.
        self.resumed = 1.0
        self.recent: float | None = None
        self._budget: int | None = None
        self._counts_updates = False

    def __str__(self) -> str:
        recent = "none yet" if self.recent is None else figure(self.recent)
        return f"{self.name} step {self.steps:,}, return {recent}"

    def tell(self, news: News) -> None:
        if isinstance(news, Began):
            self._budget, self._counts_updates = news.total, news.counts_updates
            self.share = self.resumed = self._share(news.done)
        self._overview.tell(self.name, news)

    def show(self, event: events.Event) -> None:
        if isinstance(event, events.Progress):
            self.steps, self.recent = event.env_steps, event.metrics["episode_return"]
            self.share = self._share(event.updates if self._counts_updates else self.steps)
            self._overview.refresh()

    def _share(self, steps: int) -> float:
        return min(steps / self._budget, 1) if self._budget else 0
