"""Real SLURM, two hosts over TCP, and Open MPI."""

import json
import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from helpers import testbeds
from helpers.commands import COMMAND, ROOT, Job, flags, mpiexec, run, script, train_command, until
from helpers.run_files import checkpoint, records, summary
from helpers.short_runs import COLLECT, SHORT

pytestmark = pytest.mark.ranks

SLOW = {**COLLECT, "steps": 1e9, "env_kwargs": {"sleep": 0.01}}
OPEN_MPI = [
    "mpiexec.openmpi",
    "--allow-run-as-root",
    "--oversubscribe",
    "--mca",
    "btl",
    "self,vader",
]


@pytest.fixture(scope="module")
def slurm():
    with testbeds.slurm() as on_cluster:
        yield on_cluster


def state(slurm, job):
    return slurm("squeue", "-h", "-j", job, "-t", "all", "-o", "%T").split()


def completed(slurm, job):
    until(lambda: not {"PENDING", "RUNNING", "COMPLETING"} & set(state(slurm, job)), 150)
    logs = "".join(path.read_text() for path in Path().glob("*.out"))
    assert set(state(slurm, job)) == {"COMPLETED"}, logs
    return logs


def signal_and_requeue(slurm, job, out="run"):
    """Gives the signal that comes before the time limit, and skips the wait after the requeue."""
    until(lambda: len(records(out)) > 1)
    slurm("scancel", "--signal=USR1", job)
    until(lambda: set(state(slurm, job)) == {"PENDING"})
    assert summary(out)["status"] == "stopped"
    Path("hurry").touch()
    # Nodes refuse a job's new credential while they still take it for the one just revoked.
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now+5")


def test_the_shipped_script_checkpoints_requeues_and_finishes_into_one_log(slurm):
    settings = flags({**SHORT, "env": "toys:Dawdler", "out": "run", "steps": 3000})
    job = slurm("sbatch", "--parsable", "-N2", "-n4", ROOT / "deploy/train.sbatch", *settings)
    signal_and_requeue(slurm, job)
    log = completed(slurm, job)
    assert [log.count(word) for word in ("Training", "Stopped", "Resuming", "Finished")] == [1] * 4
    assert summary("run")["env_steps"] == summary("run")["replay_size"] >= 3000
    assert len(summary("run")["explorers"]) == 3


def test_a_users_own_script_requeues_just_the_same_and_leaves_its_array_alone(slurm):
    settings = {**COLLECT, "steps": 3000, "resume": True}
    script(f"""
        import sys, paramserver
        paramserver.train("toys:Dawdler", out=sys.argv[-1], **{settings})
        print(sys.argv)
    """)
    options = ["--tasks", 2, "--seeds", 7, 8, "--script", "script.py", "--a_b", "$x y"]
    job = slurm(*COMMAND, "slurm", "--submit", *options).split()[-1]
    until(lambda: len(records("7")) > 1)
    signal_and_requeue(slurm, f"{job}_1", "8")
    logs = completed(slurm, job)
    assert logs.count("'--a_b', '$x y', '--seed', '8']") == 1 == logs.count("Resuming")


def test_a_search_goes_through_a_requeue_and_past_a_trial_that_diverges(slurm):
    settings = {**SHORT, "env": "toys:Dawdler", "out": "search", "steps": 3000, "trials": 5}
    Path("space.toml").write_text("learning_rate = { low = 1e-4, high = 1e-2 }")
    # The first trial has this rate.
    settings |= {"learning_rate": 1e30, "space": "space.toml", "finalists": 1, "final_seeds": 2}
    job = slurm(*COMMAND, "slurm", "--submit", "--parallel", 2, *flags(settings)).split()[-1]
    until(lambda: len(records("search/trial-2")) > 1, 150)
    before = json.loads(Path("search/study.json").read_text())["trials"]
    signal_and_requeue(slurm, job, "search/trial-2")
    log = completed(slurm, job)
    after = json.loads(Path("search/study.json").read_text())["trials"]
    assert [trial["settings"] for trial in after[:3]] == [trial["settings"] for trial in before]
    assert "training diverged" in after[0]["error"] and Path("search/best.toml").exists()
    assert len(after) == 5 and {trial["status"] for trial in after[1:]} <= {"finished", "pruned"}
    for number in range(5):
        assert len(re.findall(rf"Training .* into search/trial-{number}\n", log)) == 1
    assert "Resuming" in log


def test_a_job_whose_rank_is_killed_starts_again_and_finishes(slurm):
    settings = {**COLLECT, "env": "toys:Crashing", "out": "run", "steps": 3000}
    settings |= {"checkpoint_seconds": 0.1, "envs_per_explorer": 1}
    Path("crash-200").touch()
    job = slurm(
        "sbatch", "--parsable", "-N2", "-n4", ROOT / "deploy/train.sbatch", *flags(settings)
    )
    log = completed(slurm, job)
    assert Path("crashed-200").exists() and log.count("Relaunch 1 of 3") == 1
    assert (summary("run")["status"], summary("run")["relaunches"]) == ("finished", 1)
    assert not list(Path().glob(".paramserver-*"))


def test_a_cancelled_job_writes_a_checkpoint_and_is_not_requeued(slurm):
    settings = flags({**SLOW, "env": "toys:Walk", "out": "run"})
    job = slurm("sbatch", "--parsable", "-n2", ROOT / "deploy/train.sbatch", *settings)
    until(lambda: any(record["env_steps"] for record in records("run")))
    slurm("scancel", job)
    until(lambda: state(slurm, job) == ["CANCELLED"])
    assert summary("run")["status"] == "stopped"
    assert checkpoint("run").manifest.steps == summary("run")["env_steps"] > 0


def test_seeds_become_an_array_in_which_text_stays_text_under_open_mpi(slurm):
    testbeds.require("mpiexec.openmpi")
    text = "a \"b\" 'c' $(touch bad) `touch bad` ; \\ #"
    site = "export MPI4PY_MPIABI=openmpi OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp"
    site += " OMPI_MCA_btl_tcp_if_include=lo"
    options = ["--nodes", 2, "--tasks", 2, "--time", 10, "--seeds", 3, 5000, "--setup", site]
    settings = flags({**COLLECT, "env": "toys:Walk", "out": text, "env_kwargs": {"note": text}})
    said = slurm(*COMMAND, "slurm", "--submit", *options, "--sbatch", f"comment={text}", *settings)
    completed(slurm, job := said.split()[-1])
    assert set(slurm("squeue", "-h", "-j", job, "-t", "all", "-o", "%k").splitlines()) == {text}
    for seed in (3, 5000):
        config = tomllib.loads(Path(text, f"seed-{seed}", "config.toml").read_text())
        assert (config["seed"], config["env_kwargs"]) == (seed, {"note": text})
    assert not Path("bad").exists()


def test_a_solver_with_ranks_of_another_mpi_beats_its_rule_on_its_explorers_node(slurm):
    testbeds.require("mpicc.openmpi", "mpiexec.openmpi")
    shutil.copytree(ROOT / "examples/rod", "case")
    run(["mpicc.openmpi", "-O2", "case/rod.c", "-o", "case/rod", "-lm"])
    # Each rank notes its cores, and any sign of the job that it could spread over.
    note = 'echo $(grep Cpus_allowed_list /proc/self/status) $SLURM_JOB_ID >> "$0"; exec ./rod'
    launcher = [*OPEN_MPI[:2], *OPEN_MPI[3:], "--mca", "oob_tcp_if_include", "lo"]
    solver = [*launcher, "-n", "2", "sh", "-c", note, str(Path.cwd() / "cores")]
    kwargs = json.dumps({"command": solver, "folder": "case"})
    words = ["--config", "case/rod.toml", "--env-kwargs", kwargs, "--controller", "rod_rule:rule"]
    words += ["--effort", "low", "--cores-per-explorer", 2, "--out", "run", "--submit"]
    job = slurm(*COMMAND, "slurm", *words, PYTHONPATH=str(Path.cwd() / "case")).split()[-1]
    assert "CPUs/Task=2" in slurm("scontrol", "show", "job", job)
    completed(slurm, job)
    assert summary("run")["controller"]["lead_interval"][0] > 0
    (ours,) = re.findall(r"Cpus_allowed_list.*", Path("/proc/self/status").read_text())
    assert set(Path("cores").read_text().splitlines()) == {" ".join(ours.split())}


def test_the_gpu_script_joins_its_two_parts_into_one_world(slurm):
    # The testbed has no GPU to ask for, and fewer cores.
    text = (ROOT / "deploy/train-gpu.sbatch").read_text().replace("#SBATCH --gpus=1\n", "")
    Path("job.sbatch").write_text(text.replace("--ntasks=8", "--ntasks=2"))
    settings = flags({**COLLECT, "env": "toys:Walk", "out": "run"})
    completed(slurm, slurm("sbatch", "--parsable", "job.sbatch", *settings))
    assert len(summary("run")["explorers"]) == 2


def test_srun_without_its_mpi_flag_is_refused(slurm):
    with pytest.raises(AssertionError, match=r"would train alone\. Add --mpi=pmi2") as refusal:
        slurm("srun", "-n3", *train_command("toys:Walk"))
    assert "exit code 2" in str(refusal.value) and not Path("run").exists()


def test_two_hosts_train_over_tcp_and_a_cut_link_ends_the_job_with_a_checkpoint():
    with testbeds.two_hosts(ROOT / "deploy/hosts.example") as (launcher, cut_link):
        report = run([*launcher, *COMMAND, "doctor"]).out
        assert "4 ranks on 2 host(s)" in report and "Host host2: 2 explorer(s)" in report

        run(train_command("toys:Walk", launcher, out="whole", **SHORT))
        shares = [(e["host"], e["env_steps"] > 0) for e in summary("whole")["explorers"]]
        assert shares[1:] == [("host2", True)] * 2

        with Job(train_command("toys:Walk", launcher, env_timeout=3, **SLOW)) as job:
            until(lambda: any(record["env_steps"] for record in records("run")))
            cut_link()
            job.end()
    assert job.status != 0 and "nothing was heard from rank 2 on host2, rank 3 on host2" in job.err
    assert checkpoint("run").manifest.steps == summary("run")["env_steps"] > 0


def test_open_mpi_is_chosen_by_its_launcher():
    testbeds.require("mpiexec.openmpi")
    job = run(train_command("toys:Walk", [*OPEN_MPI, "-n", 2, "--bind-to", "core"], **SHORT))
    assert summary("run")["updates"] == 20 and "--bind-to none" in job.err
    assert "Open MPI" in run([*OPEN_MPI, "-n", 3, *COMMAND, "doctor"]).out


def test_under_open_mpi_a_run_outlives_its_reader_and_its_envs_start_mpi_programs():
    testbeds.require("mpiexec.openmpi")
    Path("mine.py").write_text(
        "import subprocess, sys, toys\n"
        "def make():\n"
        "    subprocess.check_call([sys.executable, '-c', 'from mpi4py import MPI'])\n"
        "    return toys.Walk()\n"
    )
    settings = {**SHORT, "steps": 2000, "eval_every": 500, "envs_per_explorer": 1}
    command = shlex.join(train_command("mine:make", [*OPEN_MPI, "-n", "2"], **settings))
    run(["bash", "-c", f"{command} | head -1"])
    assert summary("run")["status"] == "finished"


def test_mpichs_launcher_with_open_mpis_library_is_refused():
    testbeds.require("mpiexec.openmpi")
    job = run(train_command("toys:Walk", mpiexec(2)), 2, env={"MPI4PY_MPIABI": "openmpi"})
    assert job.err.count("each would train alone") == 1 and not Path("run").exists()


def test_a_rank_of_another_version_is_refused_by_rank_and_host():
    other = "import paramserver.core as c; c.VERSION = '0.0.1'; import paramserver.__main__"
    job = run(
        [*train_command("toys:Walk", mpiexec(2)), ":", "-n", 1, sys.executable, "-c", other], 2
    )
    assert "rank 2 on " in job.err and "has paramserver 0.0.1" in job.err


def test_doctor_works_alone():
    report = run([*COMMAND, "doctor"]).out
    assert all(word in report for word in ("MPICH", "device cpu", "round trip", "MB/s"))
