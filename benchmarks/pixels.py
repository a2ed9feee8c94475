"""Pong from pixels, on the defaults for any image env."""

import functools

from common import publish, scored

FLAGS = "--env PongNoFrameskip-v4 --no-presets --frame-stack 4 --explorers 2 --steps 3e6"
SEEDS, TARGETS, EPISODES = (10, 11, 12), (0, 18), 30


def pong(seed):
    flags = f"{FLAGS} --eval-every 100000 --stop-at-return {TARGETS[-1]} --seed {seed}"
    run = scored(flags, EPISODES)
    curve = [[r["seconds"], r["env_steps"], r["mean_return"]] for r in run["eval"]]
    return {"curve": curve, "return": run["score"]["mean_return"]}


def first(curve, target):
    for seconds, steps, value in curve:
        if value >= target:
            return f"{seconds / 60:.0f} minutes, {steps / 1e6:.1f}M steps"
    return "not reached"


def report(kept):
    rows = []
    for seed in SEEDS:
        run = kept(f"pong {seed}", functools.partial(pong, seed))
        rows.append([seed, *(first(run["curve"], t) for t in TARGETS), f"{run['return']:.1f}"])
    heads = ["Seed", *(f"To {target}" for target in TARGETS), f"On {EPISODES} fresh episodes"]
    publish("performance.md", "pong", heads, rows)
