"""Steps a second beside the peers, with the same networks, batches and updates per step."""

import functools

from benchmarks.peers import launch
from benchmarks.peers.launch import RLTOOLS, SB3, SBX
from benchmarks.runs import in_turns, steady_rate, train
from benchmarks.tables import median_ratio, numbers, publish

ENV, SECONDS, US = "HalfCheetah-v5", 6, "paramserver"
OURS = f"--env {ENV} --no-presets --no-layer-norm --no-normalize-observations --eval-every 0"
_REPLAY = "--n-step 1 --updates-per-step 1 --learning-starts 256"
_TD3 = "--algo td3 --net-arch 256 256 --batch-size 256 --policy-delay 2"
_SAC = "--env Pendulum-v1 --net-arch 64 64 --batch-size 128 --n-critics 2 --policy-delay 1"
_PPO = "--algo ppo --net-arch 64 64 --rollout-steps 256 --n-epochs 10 --batch-size 64"
_THEIR_TD3 = {"algo": "TD3", "train_freq": 4, "gradient_steps": 32, "learning_starts": 256}
_THEIR_TD3 |= {"batch_size": 256, "policy_kwargs": {"net_arch": [256, 256]}}
_THEIR_TD3 |= {"env": ENV, "envs": 8, "warm_up": 384, "steps": 1024}
_THEIR_PPO = {"algo": "PPO", "n_steps": 256, "batch_size": 64, "threads": 1}
_THEIR_PPO |= {"env": ENV, "envs": 8, "warm_up": 2048, "steps": 10240}
# Our flags, and each peer's arguments. Records come once a second, so whole rounds need longer.
WORK = {
    "TD3, 2 x 256": (f"{_TD3} {_REPLAY}", SECONDS, dict.fromkeys((SBX, SB3), _THEIR_TD3)),
    "SAC, 2 x 64": (f"{_SAC} {_REPLAY}", SECONDS, {RLTOOLS: {"seconds": SECONDS}}),
    "PPO, 2 x 64": (_PPO, 2 * SECONDS, dict.fromkeys((SBX, SB3), _THEIR_PPO)),
}


def ours(flags, seconds):
    logged = train(f"{OURS} {flags} --steps 1e6 --max-seconds {seconds}")["train"]
    return steady_rate(logged, next(r["env_steps"] for r in logged if r["updates"]))


def theirs(peer, arguments):
    return launch.run(peer, measure="rate", **arguments)[1]


def measure(flags, seconds, rivals):
    train(f"{OURS} {flags} --steps 1e6 --max-seconds 1.5")  # Fills the compile cache.
    others = {peer: functools.partial(theirs, peer, given) for peer, given in rivals.items()}
    return in_turns({US: functools.partial(ours, flags, seconds)} | others)


def measurements(found):
    for name, work in WORK.items():
        yield name, functools.partial(measure, *work)


def report(found):
    rows = []
    for name in WORK:
        for trainer, rates in found[name].items():
            lead = "" if trainer == US else median_ratio(found[name][US], rates)
            rows.append([name if trainer == US else "", trainer, numbers(rates), lead])
    publish("performance.md", "equal work", ["Work", "Trainer", "Steps a second", "Our lead"], rows)
