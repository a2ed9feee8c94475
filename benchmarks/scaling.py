"""How collecting scales with explorers, and what each explorer costs rank 0."""

import argparse
import subprocess
import tempfile
import time

import numpy as np
from bench_envs import Synthetic
from common import COMMAND, mpiexec, ranks, records, start, summary, table

import paramserver

STEP_SECONDS = 0.01
SETTLE, MEASURE = 3, 8
# The explorers run the policy, and no update is made.
FLAGS = {"updates-per-step": 0, "learning-starts": 0, "eval-every": 0}


def sleeper():
    return Synthetic(sleep=STEP_SECONDS)


def one_straggler():
    return Synthetic(sleep=STEP_SECONDS * (100 if paramserver.env_slot().number == 0 else 1))


def collect(env, explorers, envs=1):
    """Steps a second, and the share of a core that rank 0 used meanwhile."""
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--{name}={value}" for name, value in FLAGS.items()]
        flags.append(f"--envs-per-explorer={envs}")
        train = [*COMMAND, "train", "--env", env, "--steps", 1e9, "--out", out, *flags]
        job = start(
            [*mpiexec(explorers + 1), *train], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        while len(records(out, "train")) <= SETTLE:
            assert job.poll() is None, summary(out)["error"]
            time.sleep(0.2)
        learner = ranks(job)[0]
        skipped, before = len(records(out, "train")), sum(learner.cpu_times()[:2])
        time.sleep(MEASURE)
        share = (sum(learner.cpu_times()[:2]) - before) / MEASURE
        first, *_, last = records(out, "train")[skipped - 1 :]
        job.terminate()
        job.wait()
    return (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"]), share


def rows(counts):
    rates = {}
    for explorers in counts:
        rates[explorers], share = collect("scaling:sleeper", explorers)
        gain = f"{rates[explorers] / rates[counts[0]]:.1f}x"
        yield [explorers, f"{rates[explorers]:,.0f}", gain, f"{share:.1%}"]
    rate, share = collect("scaling:one_straggler", counts[1])
    others = (rate - 0.01 / STEP_SECONDS) / (counts[1] - 1) / (rates[counts[1]] / counts[1])
    yield [
        f"{counts[1]}, one 100x slower",
        f"{rate:,.0f}",
        f"the others keep {others:.0%}",
        f"{share:.1%}",
    ]


def costs():
    """Rank 0's own code and a real MPI link, with this one process at both ends of it."""
    from learner.evaluation.task import EvalSetup
    from learner.server.open_episodes import OpenEpisodes
    from learner.setup import resolve_settings
    from learner.setup.run_spec import RunSpec
    from learner.setup.user_code import UserCode
    from learner.state import RunState
    from learner.updates import devices
    from learner.updates.updater import Updater
    from paramserver.core.comm import client_protocol, messages, mpi, transport
    from workers.envs.describe import describe

    env, explorers, steps = describe(Synthetic(), None), 1000, 100
    given = {"envs_per_explorer": 1, "updates_per_step": 0, "learning_starts": 0, "steps": 1e9}
    request = client_protocol.TrainRequest(None, {"env": "synthetic", **given}, {}, {}, False)
    spec = RunSpec(resolve_settings.resolve(request, env, explorers, UserCode()), env, UserCode())
    episodes = OpenEpisodes(explorers, spec.layout, False, [])
    run = RunState(
        spec,
        episodes,
        Updater(spec, devices.local("cpu", 0)),
        spec.sampler(False, None),
        {},
        EvalSetup(),
    )
    link = mpi.MpiLink()
    channel, schema = transport.Channel(link), run.sampler.buffer.schema
    blank = {name: np.zeros((steps, *shape), dtype) for name, (shape, dtype) in schema.items()}

    spent, counts = {"chunk": 0.0, "grant": 0.0}, {"chunk": 0, "grant": 0}
    for turn in range(8):
        run.server.start_update()
        run.server.finish_update(run.server.weights)
        began, grants = time.process_time(), run.server.grants(0)
        for _, grant in grants:
            channel.send(0, grant)
            link.receive()
        assert all(grant.weights for _, grant in grants)
        spent["grant"] += time.process_time() - began
        counts["grant"] += len(grants)
        for explorer, grant in grants:
            place = {"env": np.full(steps, explorer), "step": np.arange(steps) + turn * steps}
            run.server.rule.accounts[explorer].limit = (
                run.server.rule.accounts[explorer].received + steps
            )
            link.send(
                0,
                messages.WIRE.pack(
                    0, messages.Chunk({**blank, **place}, {}, steps, grant.version, 0, 1.0)
                ),
            )
            began = time.process_time()
            while not (arrived := channel.receive()):
                pass
            run.accept(explorer, arrived[0][1])
            spent["chunk"] += time.process_time() - began
            counts["chunk"] += 1
    link.close()
    size = len(grant.weights) / 1e3
    yield [
        f"A chunk of {steps} steps: received, decoded and stored",
        f"{spent['chunk'] / counts['chunk'] * 1e6:.0f} µs",
    ]
    yield [
        f"A grant with {size:.0f} kB of weights: made and sent",
        f"{spent['grant'] / counts['grant'] * 1e6:.0f} µs",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("explorers", nargs="*", type=int, default=[1, 32, 64, 128])
    options = parser.parse_args()
    table(
        ["Explorers", "Steps a second", "Against the first row", "Rank 0's CPU"],
        rows(options.explorers),
    )
    table(["Rank 0's work", "CPU time"], costs())
