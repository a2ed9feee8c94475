"""Writes the sample runs of a new format version: `python make_stored.py stored/N`, in this folder.

Once a release has written them, they must never change.
"""

import json
import sys
from pathlib import Path

import numpy as np

import paramserver

from helpers.short_runs import SHORT, SHORT_PPO

SAC = {**SHORT, "net_arch": [4], "steps": 160, "deterministic": True}
PPO = {**SHORT_PPO, "net_arch": [4], "steps": 64, "rollout_steps": 8, "envs_per_explorer": 2}
COPYING = {"env": "agent_toys:Copying", "env_kwargs": {"kinds": ["number", "wide"]}}
# Each sample's settings, and the arguments of a call of `predict`.
SAMPLES = {
    "sac": ({**SAC, "env": "toys:Walk"}, {"observation": [0.5, 1, 0]}),
    "mixed-actions": ({**SAC, "env": "toys:Tools"}, {"observation": [0.1, 0.9, 0.2]}),
    "recurrent": (
        {**SAC, "env": "toys:Walk", "recurrent": "lstm", "recurrent_size": 4},
        {"observation": [0.5, 1, 0]},
    ),
    "encoder": (
        {**PPO, "env": "toys:Walk", "network": "encoders:Dense"},
        {"observation": [0.5, 1, 0]},
    ),
    "shrunk-images": (
        {**PPO, "env": "toys:Picture", "image_size": 8, "overlap_rounds": True},
        {"observation": np.arange(256).reshape(16, 16).tolist()},
    ),
    "separate-policies": (
        {**PPO, **COPYING, "central_critic": True},
        {"observation": [1], "agent": "agent_0"},
    ),
    "self-play": (
        {**PPO, "env": "agent_toys:Nim", "self_play": True},
        {"observation": {"sticks": 6, "action_mask": [1, 1, 1]}},
    ),
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    with paramserver.LocalCluster(1) as cluster:
        for name, (settings, arguments) in SAMPLES.items():
            action, _ = cluster.train(out=folder / name, **settings).policy.predict(**arguments)
            expected = json.dumps({**arguments, "action": action}, default=np.ndarray.tolist)
            (folder / name / "expected.json").write_text(expected + "\n")
    search = {"space": {"gamma": [0.5, 0.9]}, "trials": 2, "finalists": 1, "final_seeds": 1}
    paramserver.tune("toys:Walk", **search, **PPO, out=folder.with_name(f"search-{folder.name}"))
    for events in folder.parent.glob(f"*{folder.name}/**/events.out.*"):
        events.unlink()
