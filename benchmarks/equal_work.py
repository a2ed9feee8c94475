"""Times us beside Stable-Baselines3 and SBX on equal TD3 work, in turns.

HalfCheetah-v5, networks of 2 x 256, batches of 256, one update a step and 32 to a call. Start-up
and compiling are left out for all three.
"""

import argparse
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import COMMAND, HERE, records, table, timed

PEERS = ["stable-baselines3", "sbx-rl", "gymnasium[mujoco]"]
WARM_UP = 256
OURS = shlex.split(
    "train --env HalfCheetah-v5 --algo td3 --net-arch 256 256 --batch-size 256 --n-step 1 "
    "--updates-per-step 1 --policy-delay 2 --learning-starts 1024 --no-layer-norm "
    "--no-normalize-observations --eval-every 0 --learning-rate 1e-3 --tau 0.005"
)


def ours(steps):
    with tempfile.TemporaryDirectory() as out:
        timed([*COMMAND, *OURS, "--steps", 1024 + WARM_UP + steps, "--out", out])
        first, *_, last = (r for r in records(out, "train") if r["updates"] >= WARM_UP)
    return (last["updates"] - first["updates"]) / (last["seconds"] - first["seconds"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=HERE.parent / ".venv-peers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1536)
    options = parser.parse_args()
    python = options.peers / "bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", options.peers], check=True)
        subprocess.run([python, "-m", "pip", "install", *PEERS], check=True)

    rates = {"paramserver": [], "sbx": [], "stable_baselines3": []}
    for _ in range(options.rounds):
        rates["paramserver"].append(ours(options.steps))
        for peer in ("sbx", "stable_baselines3"):
            _, out = timed([python, HERE / "peer_td3.py", peer, WARM_UP, options.steps])
            rates[peer].append(float(out.split()[-1]))
    rows = []
    for name, values in rates.items():
        ratios = [mine / theirs for mine, theirs in zip(rates["paramserver"], values, strict=True)]
        rows.append(
            [name, ", ".join(f"{v:.0f}" for v in values), f"{statistics.median(ratios):.2f}"]
        )
    table(["Trainer", "Steps a second", "Ours over theirs, median"], rows)


if __name__ == "__main__":
    main()
