"""Recurrent policies and mixed actions, with no presets, beside sb3-contrib's RecurrentPPO.

It keeps each finished run, so it can be stopped and continued. It needs popgym and minigrid.
"""

import argparse
import functools
import statistics

import peers
from common import Kept, publish, scored

SEEDS, EPISODES = (0, 1, 2), 100
CARTPOLE, PENDULUM = "memory_envs:cartpole", "memory_envs:pendulum"
POPGYM, GRU = "popgym:popgym-{}-v0", "--recurrent gru"
DOOR_KEY = "minigrid:MiniGrid-DoorKey-5x5-v0"
# The env, its flags, and the return or the success rate at which it stops.
TASKS = [
    (CARTPOLE, f"{GRU} --algo ppo", "return 475"),
    (CARTPOLE, f"{GRU} --algo dqn --steps 200000", "return 475"),
    (PENDULUM, f"{GRU} --algo ppo --steps 200000", "return -250"),
    (PENDULUM, f"{GRU} --algo sac", "return -250"),
    (POPGYM.format("RepeatFirstEasy"), f"{GRU} --steps 500000", "return 0.95"),
    (POPGYM.format("RepeatPreviousEasy"), f"{GRU} --steps 500000", "return 0.95"),
    (DOOR_KEY, f"{GRU} --observation-keys image direction --steps 300000", "return 0.9"),
    ("memory_envs:Courier", "--algo ppo --steps 500000", "success 0.95"),
    ("memory_envs:Courier", "--algo sac", "success 0.95"),
]
# The settings of RL Baselines3 Zoo.
_NETWORKS = {"ortho_init": False, "activation_fn": "ReLU", "lstm_hidden_size": 64, "net_arch": [64]}
_ZOO = {"algo": "RecurrentPPO", "policy_kwargs": _NETWORKS, "normalize": True, "threads": 1}
_CARTPOLE = {"envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20, "gae_lambda": 0.8}
_CARTPOLE |= {"gamma": 0.98, "learning_rate": [1e-3, 0], "clip_range": [0.2, 0], "target": 475}
_PENDULUM = {"envs": 4, "n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "target": -250}
_PENDULUM |= {"use_sde": True, "sde_sample_freq": 4}
RIVAL = {CARTPOLE: _ZOO | _CARTPOLE, PENDULUM: _ZOO | _PENDULUM}


def ours(env, flags, target, seed):
    stop = f"--stop-at-{target} --eval-episodes {20 if env in RIVAL else 50}"
    run = scored(f"--env {env} --no-presets {flags} {stop} --seed {seed}", EPISODES)
    score = run["score"]["success_rate" if "success" in target else "mean_return"]
    reached = run["summary"]["status"] == "target_reached"
    return {"seconds": run["seconds"], "reached": reached, "score": round(score, 3)}


def theirs(env, seed, limit):
    race = {"measure": "race", "steps": 100_000, "judges": 10, "by_success": False}
    seconds, curve = peers.run(peers.CONTRIB, env=env, seed=seed, limit=limit, **race, **RIVAL[env])
    return {"seconds": round(seconds, 2), "reached": curve[-1][1] >= RIVAL[env]["target"]}


def times(runs):
    return "; ".join(f"{'' if run['reached'] else 'over '}{run['seconds']:.0f}" for run in runs)


def rows(kept, only):
    for env, flags, target in (task for task in TASKS if only in task[0]):
        runs = [
            kept(f"{env} {flags} {seed}", functools.partial(ours, env, flags, target, seed))
            for seed in SEEDS
        ]
        scores = "; ".join(f"{run['score']:.3g}" for run in runs)
        yield [f"`{env}` to {target}", f"`{flags}`", times(runs), scores]
        if env in RIVAL and "ppo" in flags:
            limit, runs = 5.5 * statistics.median(run["seconds"] for run in runs), []
            for seed in SEEDS:
                if sum(not run["reached"] for run in runs) < 2:  # Two settle the median of three.
                    measure = functools.partial(theirs, env, seed, limit)
                    runs.append(kept(f"{env} rival {seed}", measure))
            yield ["", "RecurrentPPO", times(runs), ""]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--afresh", action="store_true", help="drop what has been measured")
    parser.add_argument("--only", default="", metavar="TEXT", help="the envs whose name has this")
    options = parser.parse_args()
    found = list(rows(Kept("memory", options.afresh), options.only))
    if not options.only:
        heads = ["Task", "Trainer", "Seconds, by seed", "On fresh episodes"]
        publish("scores.md", "memory", heads, found)
