"""Devices, and several learners."""

import numpy as np
import pytest

import paramserver

import toys
from helpers.commands import Job, mpiexec, run, train_command, until
from helpers.run_files import checkpoint, records, summary
from helpers.short_runs import COLLECT, SHORT, SHORT_PPO

pytestmark = pytest.mark.ranks


def test_a_gpu_that_is_not_there_is_named(solo):
    with pytest.raises(paramserver.InputError, match=r"no GPU cuda:99.*--device cpu"):
        solo.train(toys.Walk, device="cuda:99")
    assert solo.train(toys.Walk, device="cpu", **COLLECT).summary["status"] == "finished"


@pytest.mark.parametrize(
    "settings",
    [{**SHORT, "steps": 420, "prioritized": True}, {**SHORT_PPO, "steps": 128}],
    ids=["sac", "ppo"],
)
def test_one_call_on_two_learners_equals_that_on_one(settings):
    settings = {**settings, "deterministic": True, "eval_every": 0}
    with paramserver.LocalCluster(1) as cluster:
        for learners in (1, 2):
            result = cluster.train(toys.Walk, out=str(learners), learners=learners, **settings)
            assert result.summary["updates"] in (16, 32)
        assert cluster.train(out="2", resume=True, steps=1000).summary["updates"] > 32
        cluster.train(toys.Walk, out="again", learners=2, **settings)
    one, two = (checkpoint(out).manifest.state for out in ("1", "again"))
    for name, array in one.items():
        np.testing.assert_allclose(two[name], array, rtol=1e-3, atol=1e-5, err_msg=name)


def test_a_signal_stops_a_job_of_two_learners_with_a_checkpoint():
    with Job(train_command("toys:Walk", **{**SHORT, "steps": 1e9, "learners": 2})) as job:
        until(lambda: any(record["updates"] for record in records("run")))
        job.process.terminate()
        job.end(75)
    assert checkpoint("run").manifest.updates == summary("run")["updates"] > 0


def test_a_failing_env_ends_a_job_of_two_learners():
    # The pace lets no env get this far before some updates have ended.
    settings = {**SHORT, "steps": 1e9, "learners": 2, "env_kwargs": {"fault": "raise", "at": 600}}
    job = run(train_command("toys:Faulty", mpiexec(4), **settings), 1)
    assert "error: rank 3 on" in job.err and summary("run")["updates"] > 0
