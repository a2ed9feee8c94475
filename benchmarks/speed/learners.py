"""What a second learner gives, where each learner has one core."""

from benchmarks.runs import ONE_THREAD, in_turns, train, update_rate
from benchmarks.speed.equal_work import OURS
from benchmarks.tables import median_ratio, publish

NAME = "SAC, 2 x 512, batch 1,024"
FLAGS = f"{OURS} --net-arch 512 512 --batch-size 1024 --policy-delay 1 --precision float32"
FLAGS += " --updates-per-step 1 --max-seconds 12"


def rate(learners):
    return update_rate(train(f"{FLAGS} --learners {learners}", env=ONE_THREAD)["train"])


def measurements(found):
    yield NAME, lambda: in_turns({"one": lambda: rate(1), "two": lambda: rate(2)})


def report(found):
    one, two = found[NAME].values()
    shown = ("; ".join(f"{rate:.1f}" for rate in rates) for rates in (one, two))
    heads = ["Updates a second", "1 learner", "2 learners", "Ratio"]
    publish("performance.md", "learners", heads, [[NAME, *shown, median_ratio(two, one)]])
