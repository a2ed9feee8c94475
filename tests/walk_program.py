"""A point that is steered to 0, as a program, as a callback and as a Gymnasium env.

As a program, its first argument names a quirk, which shows at the third step.
"""

import os
import random
import subprocess
import sys
import time

LENGTH = 6


def simulate(decide, seed, sleep=0.0):
    x = random.Random(seed).uniform(-1, 1)
    for t in range(LENGTH):
        action = decide([x, t], -abs(x) * bool(t), info={"far": abs(x)})
        time.sleep(sleep)
        x += 0.2 * float(action[0])
    decide([x, LENGTH], -abs(x), terminated=x > 0, truncated=x <= 0, info={"far": abs(x)})


def misbehave(quirk, out):
    print(f"the solver's last words, on {quirk}", flush=True)
    if quirk == "once":
        quirk = "" if os.path.exists(sys.argv[2]) else "hang"
        open(sys.argv[2], "w").close()
    if quirk == "children":  # One leaves its session, and one its parent too.
        child = [sys.executable, "-c", "import os, time; os.fork(); os.setsid(); time.sleep(999)"]
        subprocess.Popen(child)
        open(sys.argv[2], "w").close()
    lines = {"short": "0 1 2\n", "text": "0 1 nope 2 3\n", "status": "3 0 0 0 0\n"}
    lines |= {"nan": "0 NaN 0 0 0\n", "twice": "0 0 0 0 0\n" * 2, "unended": "0 0 0 0 0"}
    out.write(lines.get(quirk, ""))
    out.flush()
    if quirk == "exit":
        sys.exit(3)
    if quirk == "crash":
        os.kill(os.getpid(), 9)
    if quirk in ("hang", "children", *lines):
        time.sleep(999)


def main(quirk="", *_):
    time.sleep(999 * (quirk == "silent"))
    paths = os.environ["PARAMSERVER_ACTIONS"], os.environ["PARAMSERVER_OBSERVATIONS"]
    with open(paths[0]) as actions, open(paths[1], "w") as out:

        def decide(seen, reward, terminated=False, truncated=False, info=None):
            if seen[1] == 3:
                misbehave(quirk, out)
            status = 1 if terminated else 2 * truncated
            print(status, reward, *seen, info["far"], file=out, flush=True)
            return None if status else actions.readline().split()

        for seed in actions if quirk == "persistent" else [os.environ["PARAMSERVER_SEED"]]:
            simulate(decide, int(seed))


if __name__ == "__main__":
    main(*sys.argv[1:])
