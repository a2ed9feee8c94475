"""A job that loses a rank goes on from its checkpoint, and no other failure is tried again."""

import os
import re
import signal
from pathlib import Path

import pytest

import paramserver

import toys
from helpers.commands import BIN, COMMAND, ROOT, Job, flags, mpiexec, run, train_command, until
from helpers.run_files import records, summary
from helpers.short_runs import COLLECT, SHORT

pytestmark = pytest.mark.ranks
CRASHING = {**COLLECT, "steps": 600, "envs_per_explorer": 1, "checkpoint_seconds": 0.05}


def crash_at(*steps):
    """Each job counts its steps from 0, so each of these ends one job."""
    for step in steps:
        Path(f"crash-{step}").touch()


def test_the_same_call_goes_on_with_its_callback_and_ends_on_the_same_policy(solo, capsys):
    settings = {**SHORT, **CRASHING, "deterministic": True, "updates_per_step": 0.5}
    whole, events = solo.train(toys.Crashing, **settings), []
    crash_at(300)
    result = solo.train(toys.Crashing, callback=events.append, **settings)
    assert (result.summary["status"], result.summary["relaunches"]) == ("finished", 1)
    assert (result.out / "policy.msgpack").read_bytes() == (
        whole.out / "policy.msgpack"
    ).read_bytes()
    assert events[0].env_steps == 0 and events[-1].env_steps == result.summary["env_steps"]
    assert len(list(Path("runs").iterdir())) == 2
    assert re.search("Relaunch 1 of 3 starts from step [1-9]", capsys.readouterr().err)


def test_relaunches_run_out(solo):
    crash_at(100, 150)
    with pytest.raises(paramserver.RunError, match=r"max_relaunches \(1\) is used up.*--resume"):
        solo.train(toys.Crashing, max_relaunches=1, **CRASHING)


FAILS_ONCE = """
import os, signal, time

if (rank := os.environ.get("PMI_RANK")) and not os.path.exists(f"failed-{rank}"):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    open(f"failed-{rank}", "w").close()
    while not (os.path.exists("failed-0") and os.path.exists("failed-1")):
        time.sleep(0.01)
    if rank == os.environ["KILLED_RANK"]:
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(1)
"""


@pytest.mark.parametrize(
    ("killed", "status", "message"),
    [("0", 0, "Relaunch 1 of 3"), ("none", 1, "the local cluster did not start")],
)
def test_a_failed_start_is_tried_again_only_if_a_rank_was_killed(killed, status, message):
    """Inside MPI_Init, the ranks that are left exit with 1, as if MPI could not start."""
    Path("sitecustomize.py").write_text(FAILS_ONCE)
    env = {"PYTHONPATH": os.getcwd(), "KILLED_RANK": killed}
    command = train_command("Pendulum-v1", **{**COLLECT, "explorers": 1})
    assert message in run(command, status, env=env).err


def loop_from_the_manual(*words):
    """The manual's loop around mpiexec, with these settings."""
    text = (ROOT / "docs/resuming.md").read_text()
    (code,) = [block for block in re.findall(r"```sh\n(.*?)```", text, re.S) if "while" in block]
    code = re.sub(r"--env .* --out \S+", '--out run "$@"', code)
    return ["env", f"PATH={BIN}:{os.environ['PATH']}", "bash", "-c", code, "loop", *words]


# A second crash is followed by a relaunch only if a checkpoint has come further since the first.
CRASHES_ONCE_SAVED = """
from pathlib import Path

import toys
from helpers.commands import until
from paramserver.core.config.stored_run import newest_checkpoint

def saved_steps():
    return until(lambda: newest_checkpoint(Path("run")))[1]

class Env(toys.Crashing):
    def step(self, action):
        if self.steps == 0:
            self.began_at = saved_steps()
        if self.slot.number == 0 and Path(f"crash-{self.steps}").exists():
            until(lambda: saved_steps() > self.began_at)
        return super().step(action)
"""


def test_the_manuals_loop_relaunches_under_mpiexec():
    crash_at(100, 150)
    Path("mine.py").write_text(CRASHES_ONCE_SAVED)
    job = run(loop_from_the_manual("--env", "mine:Env", *flags(CRASHING | {"steps": 1500})))
    assert (summary("run")["status"], summary("run")["relaunches"]) == ("finished", 2)
    assert "2 relaunch(es)" in job.out and not list(Path().glob("*relaunch*"))


@pytest.mark.parametrize(
    ("words", "starts", "message"),
    [
        (["--env", "toys:Faulty", "--env-kwargs", "fault=raise"], 1, "simulator broke"),
        (["--env", "toys:Wakl"], 0, "Did you mean"),
        (["--env", "toys:Faulty", "--env-kwargs", "fault=segfault"], 2, "no checkpoint has come"),
    ],
)
def test_the_loop_does_not_repeat_what_would_fail_again(words, starts, message):
    job = run(loop_from_the_manual(*words, *flags(COLLECT | {"steps": 1e9})), None)
    assert job.status != 0 and job.out.count("envs, into") == starts
    assert job.err.count("Relaunch") == max(starts - 1, 0) and message in job.err


def test_a_rank_that_is_lost_after_a_signal_is_not_relaunched():
    settings = {**COLLECT, "steps": 1e9, "env_kwargs": {"sleep": 0.01}}
    with Job(train_command("toys:Walk", **settings)) as job:
        until(lambda: records("run"))
        learner = job.rank(0)
        learner.suspend()
        job.process.send_signal(signal.SIGTERM)
        learner.kill()
        assert "Relaunch" not in job.end(75).err


def test_max_relaunches_gets_a_notice_where_nothing_would_relaunch():
    job = run(train_command("toys:Walk", mpiexec(2), max_relaunches=5, **COLLECT))
    assert "max_relaunches has no effect" in job.err


def test_after_sigterm_only_the_status_of_a_crash_starts_the_job_again():
    env = {"PARAMSERVER_RELAUNCH_FILE": "file"}
    slow = {**COLLECT, "steps": 1e9, "env_kwargs": {"sleep": 0.002}, "resume": True}
    with Job(train_command("toys:Walk", mpiexec(2), **slow), env=env) as job:
        until(lambda: records("run"))
        job.rank(0).terminate()
        job.end(75)
    noted = Path("file").read_bytes()
    for status, answer in ((137, 0), (139, 0), (75, 1), (143, 1), (1, 1)):
        Path("file").write_bytes(noted)
        said = run([*COMMAND, "should-relaunch", status], answer, env=env).err
        assert ("Relaunch 1 of 3" in said) == (answer == 0)
