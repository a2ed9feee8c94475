"""What a controller or its logs give a training.

Scores are on the scale where random actions get 0 and the controller 1.
"""

import functools
import statistics
import tempfile
import time

import numpy as np

import paramserver
from benchmarks.envs import examples, teachers
from benchmarks.envs.episodes import episode_return, mean_return, record
from benchmarks.envs.examples import make
from benchmarks.peers import launch
from benchmarks.runs import SEEDS
from benchmarks.tables import publish
from paramserver.core import seeds

RULES = examples.DETUNED
# The steps of a run from nothing. One with a controller gets half of those steps.
BUDGETS = dict.fromkeys(RULES, 100_000)
ROBOTS = "Hopper-v5", "Walker2d-v5"
BUDGETS |= dict.fromkeys(ROBOTS, 300_000)
# A third of a published SAC's return.
LOGGED = {"HalfCheetah-v5": 3279, "Hopper-v5": 962, "Walker2d-v5": 1288}
_RULE_STEPS, _PEER_SECONDS = 6000, 1800
_OWN_EPISODES, _OWN_NOISE = 250, 0.01


def worst_ten(totals, ruled, random):
    ours, theirs = (np.convolve(x, np.ones(10) / 10, "valid") - random for x in (totals, ruled))
    return round(float((ours / theirs).min()), 3)


def trained(name, rule, seed, **settings):
    """The policy's score, and the lowest of ten training episodes in a row, against the rule's."""
    env, episodes = make(name), []
    settings |= {"effort": "low", "eval_every": 0}
    settings |= {"seed": seed, "presets": False, "explorers": 1, "quiet": True}

    def note(event):
        if event.kind == "episode":
            episodes.append((event.env, event.episode_return))

    with tempfile.TemporaryDirectory() as out:
        policy = paramserver.train(name, out=out, callback=note, **settings).policy
    random, ruled, ours = (mean_return(env, act) for act in (None, rule, policy.act))
    found = {"score": round((ours - random) / (ruled - random), 3)}
    if episodes and settings.keys() & {"controller", "init_from"}:
        numbers = [[e for e, _ in episodes[:i]].count(one) for i, (one, _) in enumerate(episodes)]
        starts = (
            seeds.derive(seed, "episode", e, n) for (e, _), n in zip(episodes, numbers, strict=True)
        )
        by_rule = [episode_return(env, rule, start) for start in starts]
        found["worst"] = worst_ten([total for _, total in episodes], by_rule, random)
    return found


def against_itself(name, seed):
    """The worst ten episodes that chance alone gives a robot's controller."""
    env, rng = make(name), np.random.default_rng(seed)
    rule = paramserver.load(teachers.teacher(name, 1500, steady=True)).act

    def shaken(observation):
        return rule(observation) + rng.normal(0, _OWN_NOISE, env.action_space.shape)

    starts = [seeds.derive(seed, "episode", 0, number) for number in range(_OWN_EPISODES)]
    totals, ruled = ([episode_return(env, act, s) for s in starts] for act in (shaken, rule))
    return {"return": np.mean(ruled), "worst": worst_ten(totals, ruled, mean_return(env, None))}


def with_controller(name, seed, is_given):
    controller = RULES.get(name) or teachers.teacher(name, 1500, steady=True)
    rule = controller if name in RULES else paramserver.load(controller).act
    steps = BUDGETS[name]
    given = {"controller": controller, "steps": steps // 2} if is_given else {"steps": steps}
    return trained(name, rule, seed, **given)


def from_rules_logs(name, seed):
    rule = examples.rule(name)
    with tempfile.TemporaryDirectory() as folder:
        record(make(name), rule, _RULE_STEPS, logs := f"{folder}/logs.npz")
        options = {"seed": seed, "explorers": 1, "eval_every": 0, "quiet": True}
        first = paramserver.train(name, demos=logs, steps=0, out=f"{folder}/run", **options)
        players = None, rule, first.policy.act
        random, ruled, ours = (mean_return(make(name), act) for act in players)
        online = trained(name, rule, seed, init_from=first.out, steps=20_000)
    return {"offline": round((ours - random) / (ruled - random), 3), **online}


def from_policys_logs(name, seed):
    (logs, logged), began = teachers.logs(name, LOGGED[name]), time.monotonic()
    with tempfile.TemporaryDirectory() as out:
        options = {"seed": seed, "explorers": 1, "presets": False, "eval_every": 0, "quiet": True}
        policy = paramserver.train(name, demos=logs, steps=0, out=out, **options).policy
    seconds = round(time.monotonic() - began)
    return {"logged": logged, "return": mean_return(make(name), policy.act), "seconds": seconds}


def by_peer(name):
    logs = str(teachers.logs(name, LOGGED[name])[0])
    arguments = {"env": name, "logs": logs, "seconds": _PEER_SECONDS}
    return launch.run(launch.D3RLPY, measure="offline", **arguments)[1]


def measurements(found):
    for seed in SEEDS:
        for name in BUDGETS:
            yield f"nothing {name} {seed}", functools.partial(with_controller, name, seed, False)
            yield f"controller {name} {seed}", functools.partial(with_controller, name, seed, True)
        for name in ROBOTS:
            yield f"itself {name} {seed}", functools.partial(against_itself, name, seed)
        for name in RULES:
            yield f"rule {name} {seed}", functools.partial(from_rules_logs, name, seed)
        for name in LOGGED:
            yield f"logs {name} {seed}", functools.partial(from_policys_logs, name, seed)
    for name in LOGGED:
        yield f"d3rlpy {name}", functools.partial(by_peer, name)


def report(found):
    def shown(kind, name, figure, unit=1):
        return "; ".join(f"{found[f'{kind} {name} {s}'][figure] / unit:.2f}" for s in SEEDS)

    heads = ["Env", "Worst ten episodes", "After half the steps", "From nothing, after all"]
    figures = ("controller", "worst"), ("controller", "score"), ("nothing", "score")
    rows = [[f"`{n}`", *(shown(kind, n, x) for kind, x in figures)] for n in BUDGETS]
    publish("scores.md", "controllers", heads, rows)
    rows = []
    for name in ROBOTS:
        mean = statistics.fmean(found[f"itself {name} {s}"]["return"] for s in SEEDS)
        rows.append([f"`{name}`", f"{mean:,.0f}", shown("itself", name, "worst")])
    publish("scores.md", "itself", ["Controller", "Mean return", "Worst ten episodes"], rows)
    heads = ["Env", "From the logs alone", "Worst ten episodes online", "After those steps"]
    figures = "offline", "worst", "score"
    rows = [[f"`{name}`", *(shown("rule", name, x) for x in figures)] for name in RULES]
    publish("scores.md", "rules", heads, rows)
    rows = []
    for name in LOGGED:
        runs, peer = [found[f"logs {name} {s}"] for s in SEEDS], found[f"d3rlpy {name}"]
        logged, seconds = runs[0]["logged"], statistics.median(run["seconds"] for run in runs)
        ours = shown("logs", name, "return", logged)
        rows.append(
            [f"`{name}`", f"{logged:,.0f}", ours, seconds, f"{peer['return'] / logged:.2f}"]
        )
    heads = ["Env", "Logged return", "Ours, times that", "Seconds", "d3rlpy's TD3+BC"]
    publish("scores.md", "logs", heads, rows)
