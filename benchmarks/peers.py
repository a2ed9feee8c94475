"""Runs the other trainers, in a venv of their own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from common import ENVIRONMENT, HERE, timed

SB3, SBX, RLLIB, CONTRIB = "Stable-Baselines3", "SBX", "RLlib", "sb3-contrib"
RLTOOLS, D3RLPY = "RLtools", "d3rlpy"
_SCRIPTS = {RLLIB: "peer_rllib.py", RLTOOLS: "peer_rltools.py", D3RLPY: "peer_d3rlpy.py"}
_MODULES = {SB3: "stable_baselines3", SBX: "sbx", CONTRIB: "sb3_contrib"}
_PACKAGES = ["sb3-contrib", "sbx-rl", "ray[rllib]", "gymnasium-robotics", "mujoco<3.12", "mpe2"]
_PACKAGES += ["rltools[mkl]", "ml-dtypes!=0.7.0"]
_VENV = Path(os.environ.get("PEERS_VENV", HERE.parent / ".venv-peers"))
# SBX gets what we give ourselves: compiled code that is kept, and a quick import.
_CACHE = {
    "JAX_COMPILATION_CACHE_DIR": str(_VENV / "xla"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}


def run(peer, **arguments):
    """The whole command's seconds, and its result."""
    # d3rlpy pins an older Gymnasium than the others use.
    venv = _VENV / "d3rlpy" if peer == D3RLPY else _VENV
    packages = ["d3rlpy", "mujoco<3.12", "imageio"] if peer == D3RLPY else _PACKAGES
    python = venv / "bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([python, "-m", "pip", "install", *packages], check=True)
    if arguments["measure"] == "race":
        arguments["launched"] = time.time()
    if arguments["measure"] != "subprocesses" and peer in _MODULES:
        arguments["library"] = _MODULES[peer]
    script = HERE / _SCRIPTS.get(peer, "peer_sb3.py")
    seconds, out = timed([python, script, json.dumps(arguments)], env={**ENVIRONMENT, **_CACHE})
    return seconds, json.loads(out.splitlines()[-1])
