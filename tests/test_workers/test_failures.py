"""A failure ends the job with its cause, and a simulator that crashes can be restarted."""

import re
import socket
from pathlib import Path

import numpy as np
import pytest

import paramserver

import toys
from helpers.commands import mpiexec, run, train_command
from helpers.run_files import latest, replay, summary
from helpers.short_runs import COLLECT

pytestmark = pytest.mark.ranks

WHO = rf"rank 2 on {socket.gethostname()}: env 1"
LONG = {**COLLECT, "steps": 1e9}


@pytest.mark.parametrize(
    ("fault", "at", "message"),
    [
        ("raise", 500, r"at its step 500, raised in step:\nTraceback.*toys\.py.*simulator broke"),
        ("raise", 0, r"raised in reset:\nTraceback.*simulator broke"),
        ("raise", -1, r"raised in its constructor:\nTraceback.*simulator broke"),
        ("exit", 5, "SystemExit: 3"),
        ("nan", 500, "step 500.*observation holds nan"),
        ("inf", 0, "reset: observation holds inf"),
        ("inf-reward", 500, "step 500.*reward is inf"),
        ("nan-reward", 5, "reward is nan"),
        ("long-reward", 5, r"reward must be one number, not an array of shape \(2,\)"),
        ("shape", 500, r"step: observation has shape \(1,\), but its space has shape \(3,\)"),
        ("shape", 0, r"reset: observation has shape \(1,\)"),
        ("none", 5, r"observation is None, but its space has shape \(3,\)"),
        ("short", 5, "not a tuple of 4"),
        ("hang", 5, r"not returned from step within env_timeout \(3 s\).*time\.sleep"),
    ],
)
def test_a_faulty_env_is_named_and_nothing_bad_is_stored(cluster, capsys, fault, at, message):
    timeout = 3 if fault == "hang" else None
    with pytest.raises(paramserver.RunError, match=f"(?s){WHO}.*{message}"):
        cluster.train(lambda: toys.Faulty(fault, at), out="run", env_timeout=timeout, **LONG)
    if at > 0:
        assert summary("run")["status"] == "failed"
        assert np.isfinite(paramserver.load("run").act(np.zeros(3)))
        assert all(np.isfinite(column).all() for column in replay("run").values())
    if fault == "hang":
        assert re.search(f"notice: {WHO}.*has not returned", capsys.readouterr().err)


@pytest.mark.parametrize("launcher", [[], mpiexec(4)], ids=["alone", "mpiexec"])
def test_the_command_prints_a_failure_once_and_leaves_no_process(launcher):
    settings = {**LONG, "explorers": 3, "env_kwargs": {"fault": "raise"}}
    job = run(train_command("toys:Faulty", launcher, **settings), 1)
    assert job.err.count("Traceback") == job.err.count("KeyError: 'the simulator broke'") == 1
    assert re.match(f"error: {WHO}", job.err) and Path("run/best.msgpack").exists()


@pytest.mark.parametrize("launcher", [[], mpiexec(3)], ids=["alone", "mpiexec"])
def test_an_env_that_holds_the_gil_for_ever_cannot_hang_the_job(launcher):
    # Only its first steps are sure to be taken, since the other explorer can take all the rest.
    settings = {**COLLECT, "steps": 2000, "explorers": 2, "env_timeout": 3}
    settings["env_kwargs"] = {"fault": "hold-gil", "at": 2}
    job = run(train_command("toys:Faulty", launcher, **settings), 1)
    assert "nothing was heard from rank 2" in job.err and summary("run")["status"] == "failed"


def test_a_segfault_ends_the_job_with_advice_and_the_cluster_starts_anew(solo, capsys):
    with pytest.raises(paramserver.RunError, match=r"no checkpoint has come further.*isolate_envs"):
        solo.train(lambda: toys.Faulty("segfault", at=1), **LONG)
    assert "toys.py" in capsys.readouterr().err
    assert solo.train(toys.Walk, **COLLECT).summary["status"] == "finished"


def test_a_callback_that_raises_ends_the_job(cluster):
    def callback(event):
        if event.kind == "episode":
            raise KeyError("my mistake")

    with pytest.raises(paramserver.RunError, match=r"(?s)rank 0 on .*callback.*my mistake"):
        cluster.train(toys.Walk, out="run", callback=callback, **LONG)
    assert summary("run")["status"] == "failed"


@pytest.mark.parametrize(
    ("fault", "isolate"), [("raise", False), ("nan", True), ("segfault", True), ("hold-gil", True)]
)
def test_a_restarted_env_has_its_episode_closed_and_its_calls_repeated(solo, fault, isolate):
    def callback(event):
        if event.env_steps == 0 and not Path("called").exists():
            Path("called").touch()
            event.run.call_envs("raise_level")
            event.run.call_envs("raise_level")

    settings = {**COLLECT, "steps": 60, "envs_per_explorer": 1, "callback": callback}
    settings |= {"isolate_envs": isolate, "max_env_restarts": 2, "env_timeout": 4}
    result = solo.train(lambda: toys.Faulty(fault, 25, 0), out="run", **settings)
    assert result.summary["env_restarts"] == latest("run", "env_restarts") == 2
    rows = replay("run")
    assert np.bincount(rows["episode"]).tolist() == [10, 10, 4, 10, 10, 4, 10, 2]
    assert not rows["terminated"].any() and set(rows["next_vector"][:, 2]) == {2}


def test_an_evaluation_episode_that_crashed_is_played_anew(solo):
    class Flaky(toys.Forever):
        def step(self, action):
            if self.slot.evaluation and self.t == 2 and not Path("crashed").exists():
                Path("crashed").touch()
                raise KeyError("once")
            return super().step(action)

    result = solo.train(Flaky, max_env_restarts=1, **{**COLLECT, "eval_every": 1000})
    assert (result.summary["eval"]["mean_return"], result.summary["env_restarts"]) == (5, 1)


def test_restarts_run_out(solo):
    settings = {**LONG, "envs_per_explorer": 1, "isolate_envs": True, "max_env_restarts": 1}
    with pytest.raises(paramserver.RunError, match=r"(?s)died of SIGSEGV in step.*used up"):
        solo.train(lambda: toys.Faulty("segfault", 5, 0), **settings)


@pytest.mark.parametrize("launcher", [[], mpiexec(2)], ids=["alone", "mpiexec"])
def test_an_env_that_is_slow_to_close_leaves_the_run_finished(launcher):
    Path("slow.py").write_text(
        "import time, toys\nclass Env(toys.Paid):\n  def close(self):\n    time.sleep(20)"
    )
    job = run(train_command("slow:Env", launcher, env_timeout=2, envs_per_explorer=1, **COLLECT))
    assert summary("run")["status"] == "finished" and "took too long to close" in job.err
