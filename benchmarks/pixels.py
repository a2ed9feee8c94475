"""Pong from pixels, on the defaults for any image env."""

from common import publish, scored

FLAGS = "--env PongNoFrameskip-v4 --no-presets --frame-stack 4 --explorers 2 --steps 3e6 --seed 10"
TARGETS = (0, 18)


def pong():
    run = scored(f"{FLAGS} --eval-every 100000 --eval-episodes 2", 20)
    curve = [[r["seconds"], r["env_steps"], r["mean_return"]] for r in run["eval"]]
    return {"curve": curve, "last": [run["seconds"], run["summary"]["env_steps"]], **run["score"]}


def report(kept):
    run, rows = kept("pong", pong), []
    for target in TARGETS:
        first = next((point for point in run["curve"] if point[2] > target), None)
        reached = (
            [f"{first[0] / 60:.0f}", f"{first[1]:,}", f"{first[2]:.1f}"] if first else [""] * 3
        )
        rows.append([f"The first evaluation above {target}", *reached])
    seconds, steps = run["last"]
    rows.append(
        ["The last policy", f"{seconds / 60:.0f}", f"{steps:,}", f"{run['mean_return']:.1f}"]
    )
    publish("performance.md", "pong", ["", "Minutes", "Steps", "Return"], rows)
