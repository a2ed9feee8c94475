"""The return within a limit, beside the best that is known."""

import functools

from benchmarks.runs import SEEDS, scored
from benchmarks.tables import numbers, publish

EPISODES = 100
# The return of OmniSafe's best policy that keeps the budget.
ROBOTS = {"HalfCheetah": 2965, "Hopper": 1716, "Walker2d": 3207, "Ant": 3262}
_FUEL, _SPEED = "--env benchmarks.envs.limited:Fuel", "--env benchmarks.envs.limited:Speed"
# Each task's flags, its cost's unit, and its best return.
TASKS = {
    name: (f"{_SPEED} --env-kwargs name={name} --limits cost=25 --steps 500000", 1, best)
    for name, best in ROBOTS.items()
} | {
    f"Fuel, {algo}, costs times {unit:,}": (
        f"{_FUEL} --algo {algo} --env-kwargs unit={unit} --limits cost={4.2 * unit}",
        unit,
        42 * 0.1**0.5,
    )
    for algo in ("sac", "ppo")
    for unit in (1, 1000)
}
_FREE = f"{_SPEED} --env-kwargs name=HalfCheetah --steps 200000"
SLACK = {"No limit": _FREE, "A limit that never binds": f"{_FREE} --limits cost=2000"}


def measure(flags, seed, episodes=EPISODES):
    run = scored(f"{flags} --effort low --seed {seed}", episodes)
    cost = run["score"].get("info", {}).get("cost/sum")
    found = {"return": run["score"]["mean_return"], "cost": cost}
    return found | {"seconds": run["seconds"], "updates": run["summary"]["updates"]}


def measurements(found):
    for seed in SEEDS:
        for name, (flags, *_) in TASKS.items():
            yield f"{name} {seed}", functools.partial(measure, flags, seed)
        for name, flags in SLACK.items():
            yield f"{name} {seed}", functools.partial(measure, flags, seed, 10)


def report(found):
    rows = []
    for name, (_, unit, best) in TASKS.items():
        runs = [found[f"{name} {seed}"] for seed in SEEDS]
        shares = "; ".join(f"{run['return'] / best:.0%}" for run in runs)
        costs = "; ".join(f"{run['cost'] / unit:.3g}" for run in runs)
        rows.append([name, f"{best:,.4g}", shares, costs])
    publish("scores.md", "limits", ["Task", "Best known", "Our share, by seed", "Cost"], rows)
    rows = [[name, numbers(found[f"{name} {seed}"]["return"] for seed in SEEDS)] for name in SLACK]
    publish("scores.md", "slack", ["HalfCheetah, 200,000 steps", "Return, by seed"], rows)
