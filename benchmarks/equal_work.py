"""Steps a second on HalfCheetah-v5 with the same networks, batches and updates per step."""

import functools
import statistics
import time

import numpy as np
import peers
from common import publish, steady_rate, train
from peers import RLLIB, SB3, SBX

from paramserver.core.system import resources

ENV, ROUNDS, SECONDS = "HalfCheetah-v5", 3, 6
_OURS = f"--env {ENV} --no-presets --no-layer-norm --no-normalize-observations --eval-every 0"
_REPLAY = (
    "--net-arch 256 256 --batch-size 256 --n-step 1 --updates-per-step 1 --learning-starts 256"
)
# The learner waits while a round is collected, so its core gets an explorer too.
PPO = "--algo ppo --explorers 2 --net-arch 64 64 --rollout-steps 256 --n-epochs 10 --batch-size 64"
_LARGE = f"{PPO} --net-arch 512 512 --batch-size 2048 --precision float32"
_FUSED = {"train_freq": 4, "gradient_steps": 32, "learning_starts": 256, "batch_size": 256}
_FUSED |= {"policy_kwargs": {"net_arch": [256, 256]}, "warm_up": 384, "steps": 1024}
# Our flags, and the peers' arguments.
WORK = {
    "TD3": (f"--algo td3 {_REPLAY} --policy-delay 2", _FUSED),
    "SAC": (f"--algo sac {_REPLAY} --policy-delay 1", _FUSED),
    "PPO": (PPO, {"n_steps": 256, "batch_size": 64, "threads": 1, "warm_up": 2048, "steps": 10240}),
}


def ours(flags, seconds=SECONDS):
    """A short first run leaves the compiled code in the cache."""
    _compile(flags)
    logged = train(f"{_OURS} {flags} --max-seconds {seconds}")["train"]
    return steady_rate(logged, next(r["env_steps"] for r in logged if r["updates"]))


@functools.cache
def _compile(flags):
    train(f"{_OURS} {flags} --max-seconds 1.5")


def by_rounds(flags, learners):
    """Steps a second from the end of the first round, which compiles, to the end of the last."""
    rounds = 24 if learners == 1 else 4
    logged = train(f"{_OURS} {flags} --learners {learners} --steps {rounds * 2048}")["train"]
    first, last = next(r for r in logged if r["updates"]), logged[-1]
    left = 1 - first["updates"] / last["updates"]
    return left * last["env_steps"] / (last["seconds"] - first["seconds"])


def theirs(peer, algo):
    arguments = {"seconds": SECONDS} if peer == RLLIB else {**WORK[algo][1], "envs": 8}
    return peers.run(peer, measure="rate", algo=algo, env=ENV, **arguments)[1]


def in_turns(algo):
    flags = WORK[algo][0]
    # Records come once a second, so a rate of whole rounds needs longer.
    trainers = {"paramserver": lambda: ours(flags, 3 * SECONDS if algo == "PPO" else SECONDS)}
    if algo != "PPO" and resources.quick_bfloat16():
        trainers["paramserver in float32"] = lambda: ours(f"{flags} --precision float32")
    trainers |= {peer: functools.partial(theirs, peer, algo) for peer in (SBX, SB3)}
    rates = {name: [] for name in trainers}
    for _ in range(ROUNDS):
        for name, measure in trainers.items():
            rates[name].append(round(measure(), 1))
    # It is so far behind that one round says enough.
    return rates | ({} if algo == "TD3" else {RLLIB: [round(theirs(RLLIB, algo), 1)]})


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
    publish("performance.md", "limit", ["Products", "GFLOP/s", "Of the limit"], rows)

    rows = []
    for name, flags in {"as above": PPO, "2 x 512, batch 2048": _LARGE}.items():
        one, two = kept(f"learners, {name}", lambda f=flags: [by_rounds(f, n) for n in (1, 2)])
        rows.append([name, f"{one:,.0f}", f"{two:,.0f}"])
    publish("performance.md", "learners", ["PPO, steps a second", "1 learner", "2 learners"], rows)
