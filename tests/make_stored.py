"""Writes the sample runs of a new format version: `python make_stored.py stored/N`, in this folder.

Once a release has written them, they must never change. Nor may the code of their envs, whose
fingerprint they hold.
"""

import json
import sys
from pathlib import Path

import numpy as np

import paramserver

import plant_forms
from helpers.short_runs import SHORT, SHORT_PPO

SAC = {**SHORT, "net_arch": [4], "steps": 160, "deterministic": True}
PPO = {**SHORT_PPO, "net_arch": [4], "steps": 64, "rollout_steps": 8, "envs_per_explorer": 2}
COPYING = {"env": "agent_toys:Copying", "env_kwargs": {"kinds": ["number", "wide"]}}
_SHELL = """
exec 3>"$PARAMSERVER_OBSERVATIONS" 4<"$PARAMSERVER_ACTIONS"
for step in 1 2 3 4; do echo 0 $step $step 1 >&3; read action <&4; done; echo 2 0 5 1 >&3
"""
PROGRAM = {"command": ["sh", "-c", _SHELL], "observation_space": [0, 9], "action_space": [-1, 1]}
LOGS = {"demos": "logs.csv", "demo_updates": 8}
# Each sample's settings, and the arguments of a call of `predict`.
SAMPLES = {
    "sac": ({**SAC, "env": "toys:Walk"}, {"observation": [0.5, 1, 0]}),
    "high-effort": (
        {**SAC, "env": "toys:Walk", "effort": "high"},
        {"observation": [0.5, 1, 0]},
    ),
    "controller-logs-limits": (
        {
            **SAC,
            **LOGS,
            "env": "plant_forms:make",
            "controller": "plant_forms:box_rule",
            "limits": {"heat": 4},
        },
        {"observation": [0, 1, 0]},
    ),
    "logs-alone": (
        {**LOGS, "steps": 0, "net_arch": [4], "batch_size": 16},
        {"observation": [0, 1, 0]},
    ),
    "program": (
        {**PPO, "env": "paramserver:ProgramEnv", "env_kwargs": PROGRAM | {"info": ["heat"]}}
        | {"limits": {"heat": 2}},
        {"observation": [2]},
    ),
    "masks": (
        {**PPO, "env": "toys:Masked"},
        {"observation": [0], "action_masks": [1, 0, 1, 0, 0, 0, 1, 0]},
    ),
    "mixed-actions": (
        {**SAC, "env": "toys:Tools"},
        {"observation": [0.1, 0.9, 0.2], "action_masks": [1, 1, 0]},
    ),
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
    columns = {"demo_columns": plant_forms.write_table(LOGS["demos"])}
    with paramserver.LocalCluster(1) as cluster:
        for name, (settings, arguments) in SAMPLES.items():
            settings |= columns if "demos" in settings else {}
            action, _ = cluster.train(out=folder / name, **settings).policy.predict(**arguments)
            expected = json.dumps({**arguments, "action": action}, default=np.ndarray.tolist)
            (folder / name / "expected.json").write_text(expected + "\n")
    Path(LOGS["demos"]).unlink()
    search = {"space": {"gamma": [0.5, 0.9]}, "trials": 2, "finalists": 1, "final_seeds": 1}
    paramserver.tune("toys:Walk", **search, **PPO, out=folder.with_name(f"search-{folder.name}"))
    for events in folder.parent.glob(f"*{folder.name}/**/events.out.*"):
        events.unlink()
