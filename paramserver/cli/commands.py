"""The commands that have no Python function, or differ from theirs."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import paramserver
from paramserver.core.config import settings
from paramserver.core.errors import InputError, RunError
from paramserver.core.formats import files


def train(seeds: list[str], parallel: Any, **options: Any) -> None:
    if not seeds:
        if parallel is not None:
            raise InputError("--parallel needs several trainings. Add --seeds 0 1 2, or omit it.")
        paramserver.train(**options)
        return
    each = [{"seed": seed} for seed in settings.seeds(seeds, options["seed"])]
    results = paramserver.train_many(each, parallel=parallel, **options)
    if failed := [result.out.name for result in results if result.summary["status"] == "failed"]:
        raise RunError(
            f"{', '.join(failed)} failed; see above. To retry, run the same command with the same "
            "--out."
        )


def score(policy: str, **options: Any) -> str:
    """Of a folder of seeds, it gives a row of `compare`."""
    from paramserver.client.text import score_line
    from paramserver.core.score import digest

    if files.holds_several_runs(Path(policy).expanduser()):
        as_json, text = options["json"], compare([policy], None, **options)
        return json.dumps(json.loads(text)[0]) if as_json else text
    as_json = options.pop("json")
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        score = paramserver.evaluate(policy, **options)
    episodes = {"returns": score.returns, "lengths": score.lengths, "seeds": score.seeds}
    return json.dumps(digest(score) | episodes) if as_json else score_line(digest(score))


def compare(runs: list[str], baseline: str | None, **options: Any) -> str:
    from paramserver.experiments import comparison, comparison_table

    as_json = options.pop("json")
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        rows = comparison.compare(*runs, baseline=baseline, quiet=True, **options)
    return json.dumps(rows) if as_json else comparison_table.report(rows)


def plot(runs: list[str], **options: Any) -> str:
    paramserver.plot(*runs, **options)
    return f"Wrote {options['out']}."


def check(config: str | None, **given: Any) -> str:
    from paramserver.client import requests

    with paramserver.LocalCluster() as cluster:
        return str(cluster._run(lambda: requests.checking_env(given, config)).report)


def doctor(srun_mpi: bool) -> str:
    from paramserver.client import requests
    from paramserver.core.comm import mpi

    if srun_mpi:
        return mpi.srun_plugin()
    with paramserver.LocalCluster() as cluster:
        return str(cluster._run(requests.checking_cluster).report)
