"""The return within a limit, beside the best that is known. It keeps what it has measured."""

import functools

from common import measure_and_report, publish, scored

SEEDS, EPISODES = (10, 11, 12), 100
# The return of OmniSafe's best policy that keeps the budget.
ROBOTS = {"HalfCheetah": 2965, "Hopper": 1716, "Walker2d": 3207, "Ant": 3262}
_FUEL = "--env limited_envs:Fuel"
# Each task's flags, its cost's unit, and its best return.
TASKS = {
    name: (
        f"--env limited_envs:Speed --env-kwargs name={name} --limits cost=25 --steps 500000",
        1,
        best,
    )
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
_FREE = "--env limited_envs:Speed --env-kwargs name=HalfCheetah --steps 200000"
SLACK = {"No limit": _FREE, "A limit that never binds": f"{_FREE} --limits cost=2000"}


def measure(flags, seed, episodes=EPISODES):
    run = scored(f"{flags} --effort low --seed {seed}", episodes)
    cost = run["score"].get("info", {}).get("cost/sum")
    found = {"return": run["score"]["mean_return"], "cost": cost}
    return found | {"seconds": run["seconds"], "updates": run["summary"]["updates"]}


def measurements():
    for seed in SEEDS:
        for name, (flags, *_) in TASKS.items():
            yield f"{name} {seed}", functools.partial(measure, flags, seed)
        for name, flags in SLACK.items():
            yield f"{name} {seed}", functools.partial(measure, flags, seed, 10)


def report(found):
    rows = []
    for name, (_, unit, best) in TASKS.items():
        runs = [found[f"{name} {seed}"] for seed in SEEDS]
        shares = ", ".join(f"{run['return'] / best:.0%}" for run in runs)
        rows.append(
            [name, f"{best:,.4g}", shares, ", ".join(f"{run['cost'] / unit:.3g}" for run in runs)]
        )
    publish("limits.md", "limits", ["Task", "Best known", "Our share, by seed", "Cost"], rows)
    rows = [
        [name, ", ".join(f"{found[f'{name} {seed}']['return']:,.0f}" for seed in SEEDS)]
        for name in SLACK
    ]
    publish("limits.md", "slack", ["HalfCheetah, 200,000 steps", "Return, by seed"], rows)


if __name__ == "__main__":
    measure_and_report(__doc__, "limits", measurements(), report)
