"""Vector envs, cooperating agents and self-play. It can be stopped and continued."""

import argparse
import functools
import os
import statistics
import sys
import time

import numpy as np
import peers
from common import HERE, Kept, publish, scored, steady_rate, train
from scaling import ONLY_COLLECT

import paramserver

sys.path.append(str(HERE.parent / "examples"))
SEEDS, SECONDS, POOL_SIZE = (10, 11, 12), 8, 128
CARTPOLE = "--env gymnasium:make_vec --env-kwargs id=CartPole-v1 num_envs=256 --eval-every 0"
CARTPOLE += " --rollout-steps 32 --batch-size 1024 --n-epochs 4 --steps 1e6"
SPREAD = "mpe2.simple_spread_v4:parallel_env"
SPREAD_TARGET, SPREAD_EPISODES = -20, 100
ONE_CORE = ("taskset", "-c", min(os.sched_getaffinity(0)))


def pool_share():
    """The bare loop's actions are drawn beforehand, with the spread of an untrained policy's."""
    import envpool

    flags = f"--env envpool:make_gymnasium --env-kwargs task_id=HalfCheetah-v4 num_envs={POOL_SIZE}"
    ours = steady_rate(train(f"{flags} --max-seconds {SECONDS} {ONLY_COLLECT}")["train"], 1)
    pool = envpool.make_gymnasium("HalfCheetah-v4", num_envs=POOL_SIZE)
    actions = np.tanh(np.random.default_rng(0).normal(0, 0.22, (1000, POOL_SIZE, 6)))
    pool.reset()
    began, steps = time.monotonic(), 0
    while (passed := time.monotonic() - began) < SECONDS:
        pool.step(actions[steps % 1000])
        steps += 1
    return ours / (steps * POOL_SIZE / passed)


def cartpole(seed):
    run = train(f"{CARTPOLE} --seed {seed}")
    return [steady_rate(run["train"], 50_000), run["train"][-1]["episode_return"]]


def vector_rows(kept):
    shares = [kept(f"pool {seed}", pool_share) for seed in SEEDS]
    yield ["Collecting alone on EnvPool's HalfCheetah, against a bare loop", _each(shares, ".0%")]
    runs = [kept(f"cartpole {seed}", functools.partial(cartpole, seed)) for seed in SEEDS]
    rates, returns = zip(*runs, strict=True)
    yield ["PPO on the vectorised CartPole, steps a second", _each(rates, ",.0f")]
    yield ["Its last training episodes' return, after 1,000,000 steps", _each(returns, ".0f")]


def mean_return(flags, episodes, launcher=ONE_CORE):
    run = scored(flags, episodes, launcher)
    return run, run["score"]["mean_return"]


def win_rate(flags):
    run = scored(flags, 1000, ONE_CORE)
    return run, statistics.fmean(value > 0 for value in run["score"]["returns"])


def lost_games(flags):
    import self_play

    run = train(flags, ONE_CORE, lambda out: {"lost": self_play.lost_games(paramserver.load(out))})
    return run, run["lost"]


# Each task's flags, what is measured, and the seeds.
TASKS = {
    "simple_spread to -20: return": (
        f"--env {SPREAD} --central-critic --explorers 2 --steps 1e6 --eval-every 50000 "
        f"--eval-episodes {SPREAD_EPISODES} --stop-at-return {SPREAD_TARGET}",
        functools.partial(mean_return, episodes=500, launcher=()),
        SEEDS,
    ),
    "Speaker and listener: return": (
        "--env mpe2.simple_speaker_listener_v4:parallel_env --central-critic --steps 150000",
        functools.partial(mean_return, episodes=500),
        SEEDS,
    ),
    "Tic-tac-toe: games lost to perfect play": (
        "--env pettingzoo.classic.tictactoe_v3:env --self-play --steps 500000",
        lost_games,
        SEEDS,
    ),
    "Connect Four: share won against random moves": (
        "--env pettingzoo.classic.connect_four_v3:env --self-play --steps 2e6",
        win_rate,
        SEEDS,
    ),
    "SlimeVolley: return against the built-in player": (
        "--env SlimeVolley-v0 --self-play --no-presets --envs-per-explorer 16 "
        "--steps 2e7 --net-arch 128 128 --activation-fn relu --learning-rate 2e-3 0 --gamma 0.99 "
        "--rollout-steps 256 --batch-size 512 --n-epochs 5 --ent-coef 0.01 0 --eval-every 2000000",
        functools.partial(mean_return, episodes=200),
        SEEDS[:1],
    ),
}


def measure(flags, score, seed):
    run, value = score(f"{flags} --seed {seed}")
    return [value, run["summary"]["env_steps"], run["seconds"]]


def rllib(seed):
    goal = {"target": SPREAD_TARGET, "episodes": SPREAD_EPISODES, "seed": seed}
    seconds, (value, steps) = peers.run(peers.RLLIB, measure="spread", **goal)
    return [value, steps, seconds]


def agent_rows(kept):
    for name, (flags, score, seeds) in TASKS.items():
        one = functools.partial(measure, flags, score)
        yield _row(name, [kept(f"{name} {seed}", functools.partial(one, seed)) for seed in seeds])
        if SPREAD in flags:
            theirs = kept("RLlib", functools.partial(rllib, SEEDS[0]))
            yield _row("The same with RLlib's PPO", [theirs])


def _row(name, runs):
    values, steps, seconds = zip(*runs, strict=True)
    return [name, _each(values, ".3g"), _each(steps, ",.0f"), _each(seconds, ",.0f")]


def _each(values, form):
    return "; ".join(format(value, form) for value in values)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--afresh", action="store_true", help="drop what has been measured")
    kept = Kept("agents", parser.parse_args().afresh)
    publish("performance.md", "vector envs", ["Measure", "By run"], list(vector_rows(kept)))
    heads = ["Task", "Result, by seed", "Steps", "Seconds"]
    publish("scores.md", "agents", heads, list(agent_rows(kept)))
