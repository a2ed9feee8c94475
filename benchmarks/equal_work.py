"""Steps a second on HalfCheetah-v5 with the same networks, batches and updates per step."""

import functools
import statistics
import time

import numpy as np
import peers
from common import publish, steady_rate, train, update_rate
from peers import RLLIB, RLTOOLS, SB3, SBX

from paramserver.core.system import resources

ENV, ROUNDS, SECONDS = "HalfCheetah-v5", 3, 6
OURS = f"--env {ENV} --no-presets --no-layer-norm --no-normalize-observations --eval-every 0"
_REPLAY = (
    "--net-arch 256 256 --batch-size 256 --n-step 1 --updates-per-step 1 --learning-starts 256"
)
_PPO = "--algo ppo --net-arch 64 64 --rollout-steps 256 --n-epochs 10 --batch-size 64"
_SMALL = f"{_REPLAY} --env Pendulum-v1 --net-arch 64 64 --batch-size 128 --n-critics 2"
_ATARI = "--env PongNoFrameskip-v4 --algo dqn --frame-stack 4 --image-size 0 --net-arch 512"
_ATARI += " --batch-size 32 --updates-per-step 4 --learning-starts 64 --buffer-size 10000"
_FUSED = {"train_freq": 4, "gradient_steps": 32, "learning_starts": 256, "batch_size": 256}
_FUSED |= {"policy_kwargs": {"net_arch": [256, 256]}, "warm_up": 384, "steps": 1024}
# Our flags, and the peers' arguments.
WORK = {
    "TD3": (f"--algo td3 {_REPLAY} --policy-delay 2", _FUSED),
    "SAC": (f"--algo sac {_REPLAY} --policy-delay 1", _FUSED),
    "SAC, 2 x 64": (f"--algo sac {_SMALL} --policy-delay 1", None),
    "PPO": (
        _PPO,
        {"n_steps": 256, "batch_size": 64, "threads": 1, "warm_up": 2048, "steps": 10240},
    ),
}


def ours(flags, seconds=SECONDS):
    """A short first run leaves the compiled code in the cache."""
    _compile(flags)
    logged = train(f"{OURS} {flags} --max-seconds {seconds}")["train"]
    return steady_rate(logged, next(r["env_steps"] for r in logged if r["updates"]))


@functools.cache
def _compile(flags):
    train(f"{OURS} {flags} --max-seconds 1.5")


def theirs(peer, algo):
    if peer == RLTOOLS:
        return peers.run(peer, measure="rate", seconds=SECONDS)[1]
    arguments = {"seconds": SECONDS} if peer == RLLIB else {**WORK[algo][1], "envs": 8}
    return peers.run(peer, measure="rate", algo=algo, env=ENV, **arguments)[1]


def in_turns(algo):
    flags, arguments = WORK[algo]
    # Records come once a second, so a rate of whole rounds needs longer.
    trainers = {"paramserver": lambda: ours(flags, 3 * SECONDS if algo == "PPO" else SECONDS)}
    if algo == "PPO":
        overlapping = functools.partial(ours, f"{flags} --overlap-rounds", 3 * SECONDS)
        trainers["paramserver with `--overlap-rounds`"] = overlapping
    elif arguments and resources.quick_bfloat16():
        trainers["paramserver in float32"] = lambda: ours(f"{flags} --precision float32")
    rivals = (SBX, SB3) if arguments else (RLTOOLS,)
    trainers |= {peer: functools.partial(theirs, peer, algo) for peer in rivals}
    rates = {name: [] for name in trainers}
    for _ in range(ROUNDS):
        for name, measure in trainers.items():
            rates[name].append(round(measure(), 1))
    # It is so far behind that one round says enough.
    return rates | ({RLLIB: [round(theirs(RLLIB, algo), 1)]} if algo in ("SAC", "PPO") else {})


def matrix_limit():
    """GFLOP/s of float32 products of 2048 square in OpenBLAS, on all cores."""
    square, seconds = np.ones((2048, 2048), np.float32), []
    for _ in range(10):
        began = time.perf_counter()
        square @ square
        seconds.append(time.perf_counter() - began)
    return 2 * 2048**3 / statistics.median(seconds) / 1e9


def td3_gflop():
    """Of one update. A backward pass costs one forward pass for weights, and one for inputs."""
    hidden = 256 * 256
    actor, critic = 17 * 256 + hidden + 256 * 6, 23 * 256 + hidden + 256
    critics = actor + 2 * critic + 2 * (3 * critic - 23 * 256)
    policy = 3 * actor - 17 * 256 + 2 * critic
    return 2 * 256 * (critics + policy / 2) / 1e9


def atari_gflop():
    """Of one double DQN update: three forward passes, and a backward one."""
    layers = [20 * 20 * 256 * 32, 9 * 9 * 512 * 64, 7 * 7 * 576 * 64, 3136 * 512, 512 * 7]
    return 2 * 32 * (5 * sum(layers) - layers[0]) / 1e9


def atari_rate():
    return update_rate(train(f"{OURS} {_ATARI} --precision float32 --max-seconds 25")["train"])


def report(kept):
    limit = kept("matrix limit", matrix_limit)
    found = {algo: kept(f"equal work {algo}", functools.partial(in_turns, algo)) for algo in WORK}
    rows = []
    for algo, rates in found.items():
        for name, values in rates.items():
            ratio = statistics.median(
                a / b for a, b in zip(rates["paramserver"], values, strict=False)
            )
            shown = ", ".join(f"{value:,.0f}" for value in values)
            rows.append([algo, name, shown, "" if name == "paramserver" else f"{ratio:.2f}x"])
    publish("performance.md", "equal work", ["Work", "Trainer", "Steps a second", "Our lead"], rows)

    rows = [["float32 products of 2048 square, OpenBLAS on both cores", f"{limit:.0f}", ""]]
    for name in (name for name in found["TD3"] if name.startswith("paramserver")):
        reached = statistics.median(found["TD3"][name]) * td3_gflop()
        rows.append([f"TD3 above, {name}", f"{reached:.0f}", f"{reached / limit:.0%}"])
    reached = kept("Atari", atari_rate) * atari_gflop()
    rows.append(["DQN on 84 x 84 x 4 pixels, batch 32", f"{reached:.0f}", f"{reached / limit:.0%}"])
    publish("performance.md", "limit", ["Products", "GFLOP/s", "Of the limit"], rows)
