"""Runs the other trainers. They are installed into .venv-peers, or where PEERS_VENV says."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.runs import ENVIRONMENT, ROOT, timed

SB3, SBX, RLTOOLS, D3RLPY = "Stable-Baselines3", "SBX", "RLtools", "d3rlpy"
_MODULES = {SB3: "sb3", SBX: "sb3", RLTOOLS: "rltools", D3RLPY: "d3rlpy"}
_LIBRARIES = {SB3: "stable_baselines3", SBX: "sbx"}
_PACKAGES = ["sbx-rl", "mujoco<3.12", "rltools[mkl]", "ml-dtypes!=0.7.0"]
_VENV = Path(os.environ.get("PEERS_VENV", ROOT / ".venv-peers"))
# SBX gets what we give ourselves: compiled code that is kept.
_CACHE = {
    "JAX_COMPILATION_CACHE_DIR": str(_VENV / "xla"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}


def run(peer, measure, **arguments):
    """The whole command's seconds, and what the function `measure` of the peer's module returns."""
    # d3rlpy pins an older Gymnasium than the others use.
    venv = _VENV / "d3rlpy" if peer == D3RLPY else _VENV
    packages = ["d3rlpy", "mujoco<3.12", "imageio"] if peer == D3RLPY else _PACKAGES
    python = venv / "bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([python, "-m", "pip", "install", *packages], check=True)
    if measure == "race":
        arguments["launched"] = time.time()
    if measure != "subprocesses" and peer in _LIBRARIES:
        arguments["library"] = _LIBRARIES[peer]
    command = [python, "-m", "benchmarks.peers", f"{_MODULES[peer]}:{measure}"]
    seconds, out = timed([*command, json.dumps(arguments)], env=ENVIRONMENT | _CACHE)
    return seconds, json.loads(out.splitlines()[-1])
