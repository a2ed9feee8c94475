"""Reads what a run has written."""

import json
from pathlib import Path

import numpy as np

from paramserver.core.arrays import concatenate


def records(out, kind=None):
    def refuse(constant):
        raise ValueError(f"{constant} is not strict JSON")

    path = Path(out, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    parsed = [json.loads(line, parse_constant=refuse) for line in lines]
    return [record for record in parsed if kind in (None, record["kind"])]


def latest(out, name):
    return [record[name] for record in records(out, "train") if name in record][-1]


def mean_over_updates(out, name):
    """A record has the mean since the last one, whose time varies."""
    having = [record for record in records(out, "train") if name in record]
    counts = np.diff([0, *(record["updates"] for record in having)])
    return np.average([record[name] for record in having], weights=counts)


def summary(out):
    return json.loads(Path(out, "summary.json").read_text())


def checkpoint(out):
    from learner.storage import checkpoints

    return checkpoints.find(Path(out), print)


def replay(out, dtype=np.float32):
    """Vectors are the env's own values, as the float32 that most of the toys give."""
    last = checkpoint(out)
    rows, origin = concatenate(list(last.rows())), last.manifest.parts.replay.origin
    for name in ("vector", "next_vector"):
        rows[name] = (rows[name] + origin[rows["env"] % len(origin)]).astype(dtype)
    return rows


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
