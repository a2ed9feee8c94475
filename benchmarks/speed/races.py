"""The time from the command to a score, for us and for the peers."""

import functools
import statistics
from dataclasses import dataclass, field

from benchmarks.peers import launch
from benchmarks.peers.launch import RLTOOLS, SB3, SBX
from benchmarks.runs import SEEDS, train
from benchmarks.tables import DOCS, publish
from learner.replay.discount import summed_steps

US, RECIPE = "paramserver", "SBX with our settings"


@dataclass
class Race:
    """A peer is stopped once it has taken a little more than `lead` times our time."""

    env: str
    target: float
    lead: float
    rivals: dict = field(default_factory=dict)
    flags: str = ""

    @property
    def command(self):
        return f"--env {self.env} --no-presets {self.flags}"


_DEFAULTS = {SBX: {"algo": "SAC", "train_freq": 32, "gradient_steps": 32, "steps": 10**7}}
# The settings of RL Baselines3 Zoo.
_PENDULUM = {"algo": "SAC", "learning_rate": 1e-3, "steps": 20_000}
_CARTPOLE = {"algo": "PPO", "envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20}
_CARTPOLE |= {"gae_lambda": 0.8, "gamma": 0.98, "learning_rate": [1e-3, 0], "clip_range": [0.2, 0]}
_CARTPOLE |= {"steps": 100_000, "threads": 1}
RACES = [
    Race("Pendulum-v1", -200, 10, dict.fromkeys((SBX, SB3), _PENDULUM) | {RLTOOLS: {}}),
    Race("CartPole-v1", 475, 10, dict.fromkeys((SBX, SB3), _CARTPOLE)),
    Race("HalfCheetah-v5", 5000, 15, _DEFAULTS, flags="--steps 1e6"),
]


def ours(race, seed):
    run = train(f"{race.command} --stop-at-return {race.target} --seed {seed}")
    start_up = run["seconds"] - run["summary"]["seconds"]
    curve = []
    for record in run["eval"]:
        curve.append([round(record["seconds"] + start_up, 2), round(record["mean_return"], 2)])
        if record["mean_return"] >= race.target:
            break
    reached = run["summary"]["status"] == "target_reached"
    return {
        "seconds": run["seconds"],
        "reached": reached,
        "curve": curve,
        "settings": run["settings"],
        "gamma": statistics.median(record["gamma"] for record in run["train"] if "gamma" in record),
    }


def theirs(race, peer, settings, seed, limit):
    arguments = {"env": race.env, "target": race.target, "seed": seed, "limit": limit, **settings}
    seconds, curve = launch.run(peer, measure="race", **arguments)
    curve = [[at, round(score, 2)] for at, score in curve]
    return {"seconds": round(seconds, 2), "reached": curve[-1][1] >= race.target, "curve": curve}


def recipe(runs):
    """Our settings in SBX's words. Its discount cannot grow, so it gets the median of ours."""
    settings, gamma = runs[0]["settings"], statistics.median(run["gamma"] for run in runs)
    envs = settings["envs_per_explorer"] * settings["explorers"]
    shared = {name: settings[name] for name in ("batch_size", "learning_rate", "steps")}
    shared |= {"gamma": gamma, "envs": envs, "normalize": True}
    network = {"net_arch": settings["net_arch"]}
    if settings["algo"] == "ppo":
        same = {name: settings[name] for name in ("n_epochs", "gae_lambda", "clip_range")}
        return (
            shared
            | same
            | {"algo": "PPO", "n_steps": settings["rollout_steps"], "policy_kwargs": network}
        )
    delay, ratio = settings["policy_delay"], settings["updates_per_step"][0]
    turns = max(round(32 / ratio / envs), 1)
    network |= {name: settings.get(name) for name in ("layer_norm", "layer_norm_depth")}
    return shared | {
        "algo": "SAC",
        "policy_kwargs": network | {"n_critics": settings.get("n_critics", 2)},
        "train_freq": turns,
        "gradient_steps": round(turns * envs * ratio),
        "policy_delay": delay,
        # It moves its targets at every update.
        "tau": settings["tau"] / delay,
        "n_steps": summed_steps(settings["n_step"], gamma),
        "learning_starts": settings["learning_starts"],
        "ent_coef": {"auto": "auto_0.1"}.get(settings["ent_coef"], settings["ent_coef"]),
        "half_entropy": True,
    }


def median(runs):
    """Where a run was stopped short of the target, the true median may be larger."""
    middle = sorted(runs, key=lambda run: (not run["reached"], run["seconds"]))[
        (len(runs) - 1) // 2
    ]
    return middle["seconds"], middle["reached"]


def warm_up(race):
    """Fills the caches of compiled code, and returns our first run's seconds."""
    if RLTOOLS in race.rivals:
        launch.run(RLTOOLS, measure="rate", seconds=0.1)
    return train(f"{race.command} --max-seconds 3 --eval-every 0")["seconds"]


def runs_of(found, race, name):
    return [found[f"{race.env} {name} {seed}"] for seed in SEEDS]


def measurements(found):
    def rival(race, name, seed):
        runs = runs_of(found, race, US)
        peer, settings = (SBX, recipe(runs)) if name == RECIPE else (name, race.rivals[name])
        lead = max(race.lead, 4) if name == RECIPE else race.lead
        return theirs(race, peer, settings, seed, 1.02 * lead * median(runs)[0])

    for race in RACES:
        yield f"{race.env} warm-up", functools.partial(warm_up, race)
        for seed in SEEDS:
            yield f"{race.env} {US} {seed}", functools.partial(ours, race, seed)
        for name in (*race.rivals, RECIPE):
            for seed in SEEDS:
                yield f"{race.env} {name} {seed}", functools.partial(rival, race, name, seed)


def draw(results):
    from matplotlib import pyplot

    figure, grid = pyplot.subplots(1, 3, figsize=(11, 3.8), dpi=90, layout="constrained")
    colours, lines = {US: "C0", SBX: "C1", SB3: "C2", RLTOOLS: "C3", RECIPE: "C7"}, {}
    for axes, (race, runs) in zip(grid.flat, results, strict=True):
        for name, seeds in runs.items():
            for run in seeds:
                style = {"color": colours[name], "marker": "o", "markevery": [-1] * run["reached"]}
                (lines[name],) = axes.plot(*zip(*run["curve"], strict=True), linewidth=1.2, **style)
        axes.axhline(race.target, color="black", linestyle=":", linewidth=1)
        axes.set(title=race.env, xscale="log", xlabel="seconds since the command")
        axes.set_ylabel("return")
        axes.xaxis.set_major_locator(pyplot.LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    style = {"loc": "outside lower center", "ncols": 5, "frameon": False}
    figure.legend(lines.values(), lines, title="One line for each seed", **style)
    figure.savefig(DOCS / "speed.png")


def report(found):
    results, rows = [], []
    for race in RACES:
        results.append((race, {n: runs_of(found, race, n) for n in (US, *race.rivals, RECIPE)}))
    for race, runs in results:
        for name, seeds in runs.items():
            times = "; ".join(f"{'' if r['reached'] else 'over '}{r['seconds']:.1f}" for r in seeds)
            seconds, exact = median(seeds)
            lead = f"{'' if exact else 'at least '}{seconds / median(runs[US])[0]:.1f}x"
            rows.append(
                [f"{race.env} to {race.target:,}", name, times, ""]
                if name == US
                else ["", name, times, lead]
            )
    publish("performance.md", "races", ["Task", "Trainer", "Seconds, by seed", "Our lead"], rows)
    draw(results)
