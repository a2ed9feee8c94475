"""d3rlpy's TD3+BC on its defaults and one thread, in a venv of its own."""

import time

import d3rlpy
import gymnasium
import numpy as np
import torch

from benchmarks.envs.episodes import mean_return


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

    def act(seen):
        return algorithm.predict(seen[None].astype(np.float32))[0]

    return {"return": mean_return(gymnasium.make(env), act), "updates": algorithm.grad_step}
