"""Logs a run to Weights & Biases. It needs `pip install wandb`.

It works offline, as on a compute node: upload the run later with `wandb sync`.
"""

import wandb

import paramserver

SETTINGS = {"env": "CartPole-v1", "steps": 20_000}


def log(event):
    if event.kind == "progress":
        numbers = {k: v for k, v in event.metrics.items() if isinstance(v, int | float)}
        wandb.log(numbers)
    elif event.kind == "evaluation":
        wandb.log({"env_steps": event.env_steps, "eval/mean_return": event.mean_return})


if paramserver.is_main():  # One W&B run, under mpiexec too.
    wandb.init(project="paramserver", config=SETTINGS, mode="offline")
    # An evaluation ends after training has moved on, so W&B's own step would put it too late.
    wandb.define_metric("*", step_metric="env_steps")
result = paramserver.train(**SETTINGS, callback=log)
wandb.summary["score"] = result.summary["eval"]["mean_return"]
wandb.finish()
