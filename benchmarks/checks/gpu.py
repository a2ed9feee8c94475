"""Checks a GPU learner against the CPU's, and how explorers and seeds use this host's cores.

It needs the extra `cuda`, and takes under ten minutes. It exits with 1 if a check fails.
"""

import shlex
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.runs import COMMAND, ENVIRONMENT, summary, timed, train, update_rate
from benchmarks.speed import explorers
from benchmarks.tables import markdown
from learner.storage import checkpoints
from paramserver.core.system import resources

_BASE = "--no-presets --effort low --eval-every 0 --explorers 1"
_VECTORS = "--env benchmarks.envs.synthetic:Synthetic"
_IMAGES = "--env benchmarks.envs.synthetic:Screen"
_FEW = "--deterministic --precision float32 --learning-starts 200 --updates-per-step 1 --steps 216"
AGREEING = {
    "SAC": f"{_VECTORS} {_FEW}",
    "TQC": f"{_VECTORS} {_FEW} --algo tqc",
    "SAC on images": f"{_IMAGES} {_FEW} --buffer-size 1000",
    "PPO": f"{_VECTORS} --algo ppo --deterministic --rollout-steps 32 --steps 256",
}
RATES = {
    "2 x 128, batch 128": _VECTORS,
    "2 x 1,024, batch 1,024": f"{_VECTORS} --net-arch 1024 1024 --batch-size 1024",
    "Images of 64 x 64 x 3, batch 32": f"{_IMAGES} --buffer-size 20000",
}
# Of the parameters' length. A few updates move them by several hundredths of it.
_TOLERANCE = 2e-3


def parameters(out):
    state = checkpoints.find(Path(out), print).manifest.states[0]
    return {"parameters": np.hstack([x.ravel() for name, x in state.items() if "/params" in name])}


def difference(flags, device):
    """In full float32, since a GPU would otherwise round its products to TF32."""
    env = ENVIRONMENT | {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    ours, theirs = (
        train(f"{_BASE} {flags} --device {one}", then=parameters, env=env)["parameters"]
        for one in ("cpu", device)
    )
    return np.linalg.norm(theirs - ours) / np.linalg.norm(ours)


def resumes(device):
    """Whether a run goes on after a stop, on the device and then on the CPU."""
    with tempfile.TemporaryDirectory() as out:
        start, counts = [*COMMAND, "train", "--out", out], []
        for flags in (f"{_BASE} {_VECTORS} --steps 2000", "--resume --steps 4000"):
            timed([*start, *shlex.split(flags), "--device", device])
            counts.append(summary(out)["updates"])
        timed([*start, "--resume", "--steps", 6000, "--device", "cpu"])
        return 0 < counts[0] < counts[1] < summary(out)["updates"]


def rate(flags, device):
    busy = "--updates-per-step 4 --learning-starts 100"
    return update_rate(train(f"{_BASE} {flags} {busy} --max-seconds 15 --device {device}")["train"])


def seeds_seconds(count, device):
    with tempfile.TemporaryDirectory() as out:
        flags = (
            f"--env Pendulum-v1 --no-presets --updates-per-step 1 --steps 20000 --device {device}"
        )
        many = ["--seeds", *range(count), "--parallel", count]
        return timed([*COMMAND, "train", *flags.split(), *many, "--out", out])[0]


def table(heads, rows):
    print(markdown(heads, rows), end="\n\n", flush=True)


def main(parser, words):
    parser.add_argument("--device", default="cuda", help="cpu tries the check without a GPU")
    device = parser.parse_args(words).device
    differences = {name: difference(flags, device) for name, flags in AGREEING.items()}
    table(
        ["After a few updates", "Distance from the CPU's parameters"],
        [[name, f"{x:.1e}"] for name, x in differences.items()],
    )
    print(f"Resumes: {(has_resumed := resumes(device))}")
    rates = (
        [name, *(f"{rate(flags, one):,.0f}" for one in ("cpu", device))]
        for name, flags in RATES.items()
    )
    table(["Updates a second", "cpu", device], rates)
    cores = resources.cores()
    collecting = f"--env Pendulum-v1 {explorers.ONLY_COLLECT} --envs-per-explorer 8"
    counts = sorted({1, max(cores // 4, 1), max(cores - 1, 1)})
    table(
        ["Explorers", "Steps a second"],
        ([n, f"{explorers.observe(collecting, n, 5)[0]:,.0f}"] for n in counts),
    )
    counts = sorted({2, max(cores // 2, 2)})
    table(["Seeds at once", "Seconds"], ([n, f"{seeds_seconds(n, device):.0f}"] for n in counts))
    return has_resumed and max(differences.values()) < _TOLERANCE
