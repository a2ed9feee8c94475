"""d3rlpy's TD3+BC on its defaults and one thread, in a venv of its own."""

import json
import statistics
import sys
import time

import d3rlpy
import gymnasium
import numpy as np
import torch


def episode_return(env, algorithm, seed):
    (seen, _), total, over = env.reset(seed=seed), 0.0, False
    while not over:
        action = algorithm.predict(seen[None].astype(np.float32))[0]
        seen, reward, terminated, truncated, _ = env.step(action)
        total, over = total + reward, terminated or truncated
    return float(total)


def offline(env, logs, seconds):
    """Its return after so many seconds of the processor's time, and its updates."""
    torch.set_num_threads(1)
    d3rlpy.seed(0)
    table = np.load(logs)
    numbers = (table[name].astype(np.float32) for name in ("observations", "actions", "rewards"))
    ended = table["terminations"]
    dataset = d3rlpy.dataset.MDPDataset(*numbers, ended, table["truncations"] & ~ended)
    algorithm = d3rlpy.algos.TD3PlusBCConfig().create()
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    for _ in algorithm.fitter(dataset, n_steps=10**9, n_steps_per_epoch=1000, **quiet):
        if time.process_time() > seconds:
            break
    made = gymnasium.make(env)
    returns = [episode_return(made, algorithm, 1000 + i) for i in range(30)]
    return {"return": statistics.fmean(returns), "updates": algorithm.grad_step}


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    print(json.dumps(globals()[arguments.pop("measure")](**arguments)))
