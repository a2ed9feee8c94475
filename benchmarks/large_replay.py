"""What a large replay costs: checkpoints, resuming, memory over time, and sampling."""

import argparse
import dataclasses
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from common import COMMAND, ranks, records, start, table, timed

TRAIN = [*COMMAND, "train", "--env", "bench_envs:Synthetic", "--eval-every", "0"]
RESUME = [*COMMAND, "train", "--resume", "--steps", "1e12", "--updates-per-step", "0.25"]


def fill(out):
    """A run whose replay of a million transitions is full."""
    timed(
        [
            *TRAIN,
            "--steps",
            "1e6",
            "--updates-per-step",
            "0",
            "--envs-per-explorer",
            32,
            "--out",
            out,
        ]
    )


def until_training(command):
    began, job = time.monotonic(), start(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    job.stdout.readline()
    seconds = time.monotonic() - began
    job.terminate()
    job.communicate()
    return seconds


def resuming(folder, _):
    fill(out := Path(folder, "full"))
    fresh, resumed = [], []
    for i in range(3):
        fresh.append(
            until_training([*TRAIN, "--envs-per-explorer", 32, "--out", Path(folder, str(i))])
        )
        resumed.append(until_training([*RESUME, "--out", out]))
    yield (
        "Starting; resuming with 1e6 rows",
        "{:.1f} s; {:.1f} s".format(*map(statistics.median, (fresh, resumed))),
    )


def saving(folder, _):
    """A save at the default interval costs less than the noise, so it is made 30 times as often."""
    fill(full := Path(folder, "full"))
    rates = {1: [], 1e9: []}
    for _ in range(3):
        for interval, measured in rates.items():
            shutil.copytree(full, out := Path(folder, "copy"))
            limit = records(out, "train")[-1]["seconds"] + 12
            timed([*RESUME, "--out", out, "--checkpoint-seconds", interval, "--max-seconds", limit])
            first, *_, last = (r for r in records(out, "train") if r["updates"] > 500)
            measured.append(
                (last["updates"] - first["updates"]) / (last["seconds"] - first["seconds"])
            )
            shutil.rmtree(out)
    loss = 1 - statistics.median(a / b for a, b in zip(*rates.values(), strict=True))
    yield "Updates lost to a checkpoint every second", f"{loss:.1%}"


def soak(folder, minutes):
    fill(out := Path(folder, "full"))
    # Few updates let the whole replay be overwritten several times.
    command = [*RESUME, "--out", out, "--updates-per-step", "0.02"]
    job, sizes = start(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), []
    for _ in range(minutes):
        time.sleep(60)
        sizes.append([ranks(job)[rank].memory_info().rss / 1e6 for rank in (0, 1)])
    job.terminate()
    job.wait()
    yield "Steps in the long run", f"{records(out, 'train')[-1]['env_steps']:,}"
    for name, column in zip(("Learner", "Explorer"), zip(*sizes, strict=True), strict=True):
        yield f"{name}, resident MB each minute", " ".join(f"{size:.0f}" for size in column)


def sampling(*_):
    from learner.replay import capacity, replay_sampler
    from paramserver.core.config.declarations import Settings
    from paramserver.core.config.run_plan import PolicyPlan
    from paramserver.core.spaces import space
    from paramserver.core.spaces.env_description import EnvDescription

    def box(size):
        return space.Space("Box", -np.ones(size), np.ones(size))

    given = {"batch_size": 128, "gamma": 0.99, "n_step": 3, "updates_per_step": (1, 1)}
    run = Settings.of({**given, "frame_stack": 1})
    policy = PolicyPlan(run, EnvDescription("", box(17), box(6)))
    schema = capacity.columns(run, policy, masked=False)
    rows = {name: np.zeros((16_000, *shape), dtype) for name, (shape, dtype) in schema.items()}
    rows["step"], rows["env"] = np.divmod(np.arange(16_000), 16)
    stores, grown = {}, {}
    for size in (10**6, 10**7):
        before = psutil.Process().memory_info().rss
        run = dataclasses.replace(run, buffer_size=size)
        stores[size] = replay_sampler.ReplaySampler(run, schema, lambda rows: 1)
        for episode in range(size // 16_000 + 1):
            stores[size].add({**rows, "episode": np.full(16_000, episode)})
        grown[size] = psutil.Process().memory_info().rss - before
    times = {size: [] for size in stores}
    for _ in range(300):
        for size, store in stores.items():
            began = time.perf_counter()
            store.next(0)
            times[size].append(time.perf_counter() - began)
    for size in stores:
        figures = f"{grown[size] / 1e6:,.0f} MB, {statistics.median(times[size]) * 1e3:.2f} ms"
        yield f"{size:,} rows: memory, and 32 batches of 128", figures


PARTS = {part.__name__: part for part in (resuming, saving, sampling, soak)}


def rows(names, minutes):
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            yield from PARTS[name](folder, minutes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--minutes", type=int, default=20, help="the length of the soak")
    options = parser.parse_args()
    table(["Measure", "Figure"], rows(options.parts or PARTS, options.minutes))
