"""The ways to start a job, as whole commands."""

import json
import os
import re
import shlex
import signal
import sys
import time
from pathlib import Path

import pytest

import toys
from helpers.commands import COMMAND, Job, flags, mpiexec, run, script, train_command, until
from helpers.run_files import records, summary
from helpers.short_runs import COLLECT, SHORT, SHORT_PPO

pytestmark = pytest.mark.ranks


def test_the_command_sizes_its_cluster_to_the_cores_it_may_use():
    one_core = ["taskset", "-c", min(os.sched_getaffinity(0))]
    job = run(train_command("toys:Walk", one_core, **{**COLLECT, "eval_every": 1000}))
    assert len(summary("run")["explorers"]) == 1
    assert "Score" in job.out and "Folder  run" in job.out
    assert "\r" not in job.out and job.err == ""


def test_ppo_gets_an_explorer_for_the_learners_core_too():
    cores = sorted(os.sched_getaffinity(0))[:2]
    run(train_command("toys:Walk", ["taskset", "-c", ",".join(map(str, cores))], **SHORT_PPO))
    assert len(summary("run")["explorers"]) == len(cores)


def test_under_mpiexec_there_is_one_run_and_no_jax_in_the_explorers():
    job = run(train_command("toys:Counted", mpiexec(4), explorers=7, **SHORT))
    assert [explorer["rank"] for explorer in summary("run")["explorers"]] == [1, 2, 3]
    assert job.out.count("Finished") == job.err.count("explorers=7 is ignored") == 1
    assert {(env["jax"], env["blas"]) for env in toys.counted()} == {(False, 1)}
    scored = run([*mpiexec(3), *COMMAND, "eval", "run", "--episodes", "3", "--json"])
    assert len(json.loads(scored.out)["returns"]) == 3


def test_a_world_of_one_rank_explores_in_process():
    run(train_command("toys:Walk", mpiexec(1), **SHORT))
    assert summary("run")["replay_size"] >= 300


def test_a_script_under_mpiexec_runs_what_follows_once():
    command = script(f"""
        import gymnasium, paramserver, toys

        class Mine(toys.Walk): ...
        gymnasium.register("Mine-v0", "__main__:Mine")
        print("before", "main" if paramserver.is_main() else "other", flush=True)
        try:
            first = paramserver.train("Mine-v0", **{COLLECT})
            paramserver.train(Mine, **{COLLECT})
            print("after", len(paramserver.evaluate(first.policy, Mine, episodes=4).returns))
        finally:
            print("finally")
    """)
    out = run([*mpiexec(3), *command]).out
    assert [out.count(word) for word in ("main", "other", "after 4", "finally")] == [1, 2, 1, 1]


def test_train_works_twice_after_the_caller_has_imported_mpi_and_jax():
    command = script(f"""
        from mpi4py import MPI
        import gymnasium, jax, paramserver, toys

        class Mine(toys.Walk): ...
        gymnasium.register("Mine-v0", Mine)
        jax.numpy.ones(2)
        for env in ("Mine-v0", lambda: gymnasium.make("Mine-v0")):
            paramserver.train(env, explorers=1, **{COLLECT})
    """)
    assert run(command).out.count("Finished") == 2


@pytest.mark.parametrize("guard", ["paramserver.is_main()", "mpi_rank() == 0"])
def test_ranks_that_never_join_get_the_right_form(guard):
    command = script(f"""
        import paramserver

        def mpi_rank():
            from mpi4py import MPI
            return MPI.COMM_WORLD.rank

        if {guard}:
            paramserver.train("Pendulum-v1", out="run")
    """)
    job = run([*mpiexec(3), *command], None)
    assert job.status != 0 and job.err.count("on every rank") == 1
    assert not Path("run").exists()


def test_separate_worlds_of_one_are_refused():
    # This is what srun leaves behind when it is not told which PMI to speak.
    alone = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4"}
    job = run(train_command("Pendulum-v1"), 2, env=alone)
    assert "--mpi=pmi2" in job.err and not Path("run").exists()


def test_a_users_own_learner_and_workers_do_not_break_the_command():
    for name in ("learner.py", "workers.py"):
        Path(name).write_text("from toys import Walk")
    Path("my_env.py").write_text("from toys import Walk as make")
    module = [sys.executable, "-m", "paramserver", "train", *flags(COLLECT), "--env"]
    run([*mpiexec(2), *module, "my_env:make"])
    run([*module, "learner:Walk"])
    assert "workers.py clashes" in run([*module, "workers:Walk"], 2).err


def test_a_script_that_really_clashes_is_told_so():
    Path("workers.py").write_text("")
    command = script("import workers, paramserver; paramserver.train('Pendulum-v1')")
    assert run([*mpiexec(3), *command], None).err.count("workers.py clashes") == 1


def test_it_trains_without_a_home_on_an_ascii_terminal():
    bare = {"HOME": "/proc/none", "XDG_CACHE_HOME": "", "PYTHONIOENCODING": "ascii", "LC_ALL": "C"}
    run(train_command("toys:Walk", out="día 1", env_kwargs="note=ñ ü", **COLLECT), env=bare)
    assert 'note = "ñ ü"' in Path("día 1/config.toml").read_text("utf-8")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--env", "Pendulm-v1"], "Did you mean Pendulum-v1?"),
        (["--env", "Pendulum-v1", "--batch-sise", "3"], "Did you mean batch_size?"),
        (["--env", "Pendulum-v1", "--steps", "2.5"], "steps must be a whole number"),
    ],
)
@pytest.mark.parametrize("launcher", [[], mpiexec(3)], ids=["alone", "mpiexec"])
def test_bad_input_gets_one_message_and_exit_2(launcher, words, message):
    job = run([*launcher, *COMMAND, "train", "--out", "run", *words], 2)
    assert message in job.err and len(job.err.splitlines()) == 1
    assert job.out == "" and not Path("run").exists()


@pytest.mark.parametrize(
    ("launcher", "stop"),
    [
        ([], signal.SIGINT),
        ([], signal.SIGTERM),
        ([], signal.SIGHUP),
        (mpiexec(3), signal.SIGUSR1),
        (mpiexec(3), signal.SIGINT),
    ],
)
def test_a_signal_writes_a_checkpoint_and_exits_75(launcher, stop):
    settings = {**COLLECT, "steps": 1e9, "env_kwargs": {"sleep": 0.001}}
    launcher = ["env", "--default-signal", *launcher]  # The tests may run under nohup.
    with Job(train_command("toys:Walk", launcher, **settings)) as job:
        until(lambda: len(records("run")) > 1)
        os.killpg(job.process.pid, stop)
        job.end(75)
    assert (summary("run")["status"], summary("run")["stop_reason"]) == ("stopped", stop.name)
    assert f"at step {summary('run')['env_steps']:,}, with a checkpoint" in job.err


def test_a_stopped_script_can_go_on_and_exits_75_if_it_does_not():
    command = script(f"""
        import os, signal, paramserver

        def interrupt(event):
            if event.kind == "progress" and event.metrics["episodes"] > seen:
                os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        seen, settings = 0, dict({COLLECT}, out="run", steps=1e9, callback=interrupt)
        with paramserver.LocalCluster(1) as cluster:
            try:
                cluster.train("toys:Walk", **settings)
            except paramserver.Stopped:
                print("caught", signal.getsignal(signal.SIGINT) is signal.default_int_handler)
            cluster.train(resume=True, **settings)
        print("never")
    """)
    out = run(command, 75).out
    assert "caught True" in out and "Resuming" in out and "never" not in out


@pytest.mark.parametrize("launcher", [[], mpiexec(2)], ids=["alone", "mpiexec"])
def test_after_a_schedulers_signal_a_script_that_swallows_it_starts_no_other_job(launcher):
    command = script(f"""
        import paramserver

        for out in ("run", "next"):
            try:
                paramserver.train("toys:Walk", out=out, **dict({COLLECT}, steps=1e9))
            except Exception as error:
                print("caught", type(error).__name__)
    """)
    with Job([*launcher, *command]) as job:
        until(lambda: records("run"))
        job.process.send_signal(signal.SIGUSR1)
        assert job.end(0).out.count("caught Stopped") == 2
    assert summary("run")["stop_reason"] == "SIGUSR1" and not Path("next").exists()


def test_a_launcher_that_states_no_size_gives_one_training():
    job = run(train_command("toys:Walk", [*mpiexec(3), "-pmi-port"], **COLLECT))
    assert job.out.count("Training") == 1 and len(summary("run")["explorers"]) == 2


@pytest.mark.parametrize(
    ("variable", "reason"),
    [("PMIX_RANK", "launcher not compatible"), ("PALS_RANKID", "each would train alone")],
)
def test_a_rank_of_such_a_launcher_never_trains_alone(variable, reason):
    job = run(train_command("toys:Walk", **COLLECT), None, env={variable: "1"})
    assert job.status != 0 and reason in job.err and not Path("run").exists()


def test_a_killed_cluster_leaves_no_shared_memory_that_could_hang_a_later_one():
    with Job(train_command("toys:Dawdler", **{**COLLECT, "steps": 1e9})) as job:
        until(lambda: records("run"))
        mapped = Path(f"/proc/{job.rank(1).pid}/maps").read_text()
    files = set(re.findall(r"/dev/shm/mpich_\w+", mapped))
    assert files and not any(map(os.path.exists, files))


def test_a_reader_that_leaves_early_does_not_cost_the_run():
    settings = {**SHORT, "steps": 2000, "eval_every": 500, "resume": True}
    for out, launcher in (("alone", []), ("run", mpiexec(3))):
        command = shlex.join(train_command("toys:Walk", launcher, out=out, **settings))
        run(["bash", "-c", f"{command} | head -1"])
    assert summary("alone")["status"] == "finished"
    # MPICH's launcher kills its ranks at once, so only the checkpoint is left. That may be the
    # run's last, so the resume asks for more steps.
    assert "Resuming" in run(train_command("toys:Walk", **settings | {"steps": 2400})).out


def test_a_second_signal_leaves_a_callback_that_hangs():
    Path("hangs.py").write_text(
        "import time\ndef wait(event):\n  open('in', 'w')\n  time.sleep(999)"
    )
    with Job(train_command("toys:Walk", callback="hangs:wait", **{**COLLECT, "steps": 1e9})) as job:
        until(Path("in").exists)
        job.process.send_signal(signal.SIGINT)
        time.sleep(2)
        job.process.send_signal(signal.SIGINT)
        assert "with a checkpoint" in job.end(75).err


def test_the_job_checkpoints_and_ends_when_its_caller_is_killed():
    settings = {**COLLECT, "steps": 1e9, "env_kwargs": {"sleep": 0.001}}
    with Job(train_command("toys:Walk", **settings)) as job:
        until(lambda: len(records("run")) > 1)
        job.process.kill()
        job.end()
    assert (summary("run")["status"], summary("run")["stop_reason"]) == ("stopped", "caller_gone")


def test_a_terminal_gets_a_live_bar_with_the_envs_lines_above_it():
    Path("chatty.py").write_text("import toys\ndef make():\n  print('hello')\n  return toys.Walk()")
    command = train_command("chatty:make", explorers=1, **COLLECT)
    out = run(
        [sys.executable, "-c", f"import pty; pty.spawn({command})"], env={"COLUMNS": "99"}
    ).out
    assert "hello" in out.splitlines() and "100%|" in out and "Finished" in out


def test_importing_the_package_loads_neither_jax_nor_mpi():
    command = script("""
        import sys, paramserver
        paramserver.train, paramserver.load
        print({"jax", "mpi4py", "gymnasium"} & sys.modules.keys())
    """)
    assert run(command).out == "set()\n"


def test_the_learner_does_not_import_other_frameworks_that_are_installed():
    for name in ("torch", "tensorflow"):
        Path(f"{name}.py").write_text("print(__name__)")
    assert run(script("import learner.train_job; print('done')")).out == "done\n"
