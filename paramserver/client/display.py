"""What the user sees: a live bar on a terminal or in a notebook, and plain lines anywhere else."""

import os
import sys
import threading
from contextlib import suppress
from typing import Any, TextIO

from paramserver.client.text import costs, outcome
from paramserver.core import events
from paramserver.core.comm.client_protocol import Began, News, Notice
from paramserver.core.readable import duration, figure

LINE_SECONDS = 10.0
# The bar takes what the figures leave, so that all of them fit in 80 columns.
_BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}]{postfix}"


class Display:
    def __init__(self) -> None:
        self.quiet = False
        self._bar: Any = None
        self._lock = threading.RLock()
        self._total: int | None = None
        self._counts_updates = False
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
            self._total, self._counts_updates = news.total, news.counts_updates
            self._line, self._latest = None, ""
            self.open_bar(news.total, news.done)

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
                result += f" over {len(event.returns)} episodes"
                result += ", not shown to keep the limits" if event.excess else ""
                best = " (best so far)" if event.best else ""
                self.report(f"evaluation at step {event.env_steps:,}: {result}{best}")
        elif isinstance(event, events.Progress):
            self._progress(event)

    def _progress(self, event: events.Progress) -> None:
        recent = event.metrics["episode_return"]
        done = event.updates if self._counts_updates else event.env_steps
        state = "no episode has ended yet" if event.env_steps else "before the first step"
        state = "from the logs alone" if self._counts_updates else state
        if recent is not None:
            state = outcome(recent, event.metrics["success_rate"]) + costs(event.metrics)
        if self._bar is not None:
            self.move_bar(min(done, self._total or done), state + self._latest)
        elif self._line is None:
            self._line = event.seconds, done
        elif (passed := event.seconds - self._line[0]) >= LINE_SECONDS:
            rate = (done - self._line[1]) / passed
            counts = f"{done:,}{f' of {self._total:,}' if self._total else ''}, {rate:,.0f}/s"
            if self._counts_updates:
                counts = f"update {counts}"
            else:
                counts = f"step {counts}, {event.updates:,} updates"
            left = (self._total or 0) - done
            state += f", about {duration(left / rate)} left" if rate and left > 0 else ""
            self.report(f"{event.seconds:.0f} s: {counts}, {state}")
            self._line = event.seconds, done

    def end(self) -> None:
        with self._lock:
            bar, self._bar = self._bar, None
            if bar is not None:
                bar.close()
