"""The report of `paramserver check`."""

import statistics

from learner.demos.reader import Demos
from learner.evaluation.task import EvalSetup
from learner.report import opening
from learner.setup.run_setup import RunSetup
from paramserver.core.comm.messages import Findings
from paramserver.core.readable import figure


def report(setup: RunSetup, preset: str | None, found: Findings, demos: Demos | None) -> str:
    rows = {"Step": _time(found.step_seconds), "Reset": _time(found.reset_seconds)}
    rows["Episodes"] = "none ended"
    if found.lengths:
        mean = figure(round(statistics.fmean(found.lengths), 1))
        rows["Episodes"] = f"{len(found.lengths):,} ended, after {mean} steps on average"
    rows["Info"] = ", ".join(found.info_keys) or "no numbers"
    return "\n".join(
        [
            f"Played {found.steps:,} steps of {setup.env.name} with random actions",
            *opening.lines(setup, found.mask_source, preset, EvalSetup(), 0),
            *opening.start(setup.settings, demos),
            *opening.aligned(rows),
            *([f"Worth a look: {text}" for text in found.problems] or ["Nothing is wrong."]),
        ]
    )


def _time(seconds: float) -> str:
    unit, size = next(x for x in (("s", 1), ("ms", 1e-3), ("us", 0)) if seconds >= x[1])
    return f"{seconds / (size or 1e-6):.3g} {unit}"
