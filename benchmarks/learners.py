"""What a second learner gives, where each learner has one core."""

import functools
import statistics

from common import ENVIRONMENT, publish, train, update_rate
from equal_work import ENV, OURS, ROUNDS

_LARGE = "--net-arch 512 512 --batch-size 1024 --policy-delay 1 --precision float32"
WORK = {
    "SAC, 2 x 512, batch 1,024": f"{OURS} {_LARGE} --updates-per-step 1 --max-seconds 25",
    "PPO on its defaults": f"--env {ENV} --no-presets --algo ppo --eval-every 0 --max-seconds 10",
}


def rates(flags):
    env = {**ENVIRONMENT, "PJRT_NPROC": "1"}
    runs = (train(f"{flags} --learners {count}", env=env) for count in (1, 2))
    return [update_rate(run["train"]) for run in runs]


def report(kept):
    rows = []
    for name, flags in WORK.items():
        pairs = [kept(f"{name} {i}", functools.partial(rates, flags)) for i in range(ROUNDS)]
        shown = (", ".join(f"{rate:,.1f}" for rate in each) for each in zip(*pairs, strict=True))
        rows.append([name, *shown, f"{statistics.median(two / one for one, two in pairs):.2f}x"])
    heads = ["Updates a second", "1 learner", "2 learners", "Ratio"]
    publish("performance.md", "learners", heads, rows)
