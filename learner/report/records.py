"""The content of `metrics.jsonl` and `summary.json`."""

from typing import Any

from learner.evaluation.evaluator import EvalResult
from learner.state import RunState
from paramserver.core.formats import files


def _stamp(kind: str, run: RunState) -> dict[str, Any]:
    counts = {"env_steps": run.server.steps, "updates": run.server.updates}
    return {"kind": kind, **counts, "seconds": round(run.seconds, 3)}


def _replay_size(run: RunState) -> int:
    return 0 if run.plan.on_policy else len(run.memory.ring)


def train(run: RunState) -> dict[str, Any]:
    return {**_stamp("train", run), "replay_size": _replay_size(run), **run.tally.take()}


def evaluation(run: RunState, verdict: EvalResult) -> dict[str, Any]:
    """Its steps and updates are those of the policy that was frozen for it."""
    frozen = {**verdict.digest, "updates": verdict.updates}
    return {**_stamp("eval", run), **frozen, "returns": verdict.score.returns}


def summary(
    run: RunState, status: str, closing: EvalResult | None, seconds_here: float, error: str | None
) -> dict[str, Any]:
    """`seconds_here` is how long this job, which may have resumed the run, has been training."""
    server, settings, tally = run.server, run.settings, run.tally
    learnt_from = server.steps - settings.learning_starts
    shares = zip(tally.hosts, tally.steps.tolist(), strict=True)
    return {
        "format_version": files.VERSIONS["summary"],
        "status": status,
        "error": error,
        "env": run.plan.env.name,
        "algo": settings.algo,
        "env_steps": server.steps,
        "updates": server.updates,
        "updates_per_step": server.updates / learnt_from if learnt_from > 0 else None,
        "episodes": tally.episodes,
        "env_restarts": tally.restarts,
        "seconds": round(run.seconds, 3),
        "replay_size": _replay_size(run),
        "busy": {
            "learner": round(tally.learner_seconds / seconds_here, 3),
            "explorers": round(tally.explorer_seconds / settings.explorers / seconds_here, 3),
        },
        "explorers": [
            {"rank": rank, "host": host, "env_steps": steps}
            for rank, (host, steps) in enumerate(shares, settings.learners)
        ],
        "eval": closing and closing.digest,
        "best_eval": run.referee.best,
    }
