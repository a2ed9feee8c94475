"""Several trainings in one job, locally and under a launcher."""

import json
import signal
import sys
import threading
from pathlib import Path

import pytest

import paramserver
from paramserver.client.requests import with_config
from paramserver.experiments.trainings import submission
from paramserver.launch.groups import partition

from helpers import testbeds
from helpers.commands import COMMAND, Job, flags, mpiexec, run, script, train_command, until
from helpers.run_files import checkpoint, contents, records, summary
from helpers.short_runs import COLLECT, SCORED, SHORT

pytestmark = pytest.mark.ranks


def seeds_command(env, seeds, launcher=(), **settings):
    return [*train_command(env, launcher, **settings), "--seeds", *seeds]


@pytest.mark.parametrize(
    ("hosts", "count", "groups"),
    [
        ("aaaa", 2, [[0, 1], [2, 3]]),
        ("abab", 2, [[0, 2], [1, 3]]),
        ("aaabbb", 3, [[0, 1], [2, 5], [3, 4]]),
        ("abbbb", 2, [[0, 3], [1, 2]]),
        ("aaaaaaa", 3, [[0, 1], [2, 3], [4, 5]]),
    ],
)
def test_groups_are_equal_and_on_one_host_where_they_fit(hosts, count, groups):
    assert partition(list(hosts), count) == groups


def test_each_deterministic_seed_equals_that_seed_alone_and_a_freed_group_goes_on(solo):
    exact = {**SHORT, "deterministic": True}
    said = run(seeds_command("toys:Walk", [0, 1, 2], mpiexec(5), **exact, parallel=2))
    assert said.out.count("Algorithm") == 1 and "Over 3 seeds" in said.out
    assert said.err.count("1 of 5 ranks stay idle") == 1
    for seed in range(3):
        solo.train("toys:Walk", **exact, seed=seed, out=f"alone{seed}")
        alone = Path(f"alone{seed}/policy.msgpack").read_bytes()
        assert Path(f"run/seed-{seed}/policy.msgpack").read_bytes() == alone
    row = json.loads(run([*COMMAND, "eval", "run", "--episodes", 2, "--json"]).out)
    assert row["seeds"] == len(set(row["seed_returns"])) == 3


def test_one_that_fails_is_reported_and_callbacks_run_on_the_callers_thread(capsys):
    threads = set()

    def callback(event):
        threads.add(threading.current_thread())
        if event.kind == "episode":
            event.run.policy().save("early.msgpack")
            event.run.stop()

    trainings = [{"callback": callback, "steps": 10**9}, {"env": "Nowhere-v0"}, {}]
    results = paramserver.train_many(trainings, parallel=2, env="toys:Walk", **COLLECT, out="all")
    assert [result.summary["status"] for result in results] == ["stopped", "failed", "finished"]
    assert [result.out.name for result in results] == ["run-0", "run-1", "run-2"]
    assert "unknown env Nowhere-v0" in results[1].summary["error"] and results[1].policy is None
    assert "run-1 failed: unknown env" in capsys.readouterr().err
    assert threads == {threading.current_thread()} and paramserver.load("early.msgpack")


@pytest.mark.parametrize("launcher", [(), mpiexec(4)], ids=["local", "mpiexec"])
def test_a_signal_checkpoints_all_and_the_same_command_continues(launcher):
    settings = {**COLLECT, "steps": 3000, "parallel": 2}
    command = seeds_command("toys:Dawdler", [0, 1, 2], launcher, **settings)
    with Job(command) as job:
        until(lambda: all(any(r["env_steps"] for r in records(f"run/seed-{s}")) for s in (0, 1)))
        (job.rank(3) if launcher else job.process).send_signal(signal.SIGUSR1)
        assert "The same command goes on" in job.end(75).err
    for seed in (0, 1):
        assert 0 < checkpoint(f"run/seed-{seed}").manifest.steps < 3000
    assert not Path("run/seed-2").exists()
    Path("hurry").touch()
    assert run(command).out.count("Resuming") == 2
    assert all(summary(f"run/seed-{seed}")["replay_size"] >= 3000 for seed in range(3))
    before = contents("run")
    run(command)
    assert contents("run") == before


def test_the_bar_does_not_count_interrupted_runs_as_done():
    Path("mine.py").write_text(
        "import os, signal\n"
        "def interrupt(event):\n"
        "    if event.kind == 'episode':\n"
        "        os.kill(os.getpid(), signal.SIGUSR1)\n"
    )
    settings = {**COLLECT, "steps": 3000, "parallel": 2, "callback": "mine:interrupt"}
    command = [str(word) for word in seeds_command("toys:Dawdler", [0, 1], (), **settings)]
    shown = run([sys.executable, "-c", f"import pty; pty.spawn({command})"]).out
    assert "The same command goes on" in shown and "0 of 2 done" in shown
    assert "1 of 2 done" not in shown and "100%" not in shown


def test_a_script_goes_on_with_one_world_afterwards():
    source = f"""
        import os, paramserver
        def callback(event):
            if event.kind == "episode":
                event.run.log(seen=1)
                event.run.policy()
        def broken():
            raise ValueError("no licence")
        settings = {SCORED}
        each = [dict(seed=0), dict(seed=1, callback=callback), dict(seed=2, env=broken)]
        for out in ("a", "b"):
            results = paramserver.train_many(each, env="toys:Walk", out=out, **settings)
            print([r.summary["status"] for r in results])
        print(len(paramserver.train("toys:Walk", **settings).summary["explorers"]), "explorers")
    """
    said = run([*mpiexec(4), *script(source)])
    assert said.out.count("['finished', 'finished', 'failed']") == 2 and "3 explorers" in said.out
    assert said.err.count("ValueError: no licence") == 2
    assert any("user/seen" in record for record in records("a/seed-1"))


def test_a_crashed_rank_costs_only_its_own_training_a_relaunch():
    Path("crash-200").touch()
    settings = {**COLLECT, "steps": 1000, "checkpoint_seconds": 0.1, "envs_per_explorer": 1}
    run(seeds_command("toys:Crashing", [0, 1], **settings, parallel=1))
    assert [summary(f"run/seed-{seed}")["relaunches"] for seed in (0, 1)] == [1, 0]


def test_groups_keep_to_their_hosts_and_a_cut_link_ends_the_job():
    Path("hosts").write_text("10.77.0.1:1\n10.77.0.2:1\n")
    settings = {**COLLECT, "steps": 3000, "env_timeout": 3, "parallel": 2}
    with testbeds.two_hosts("hosts") as (launcher, cut):
        command = seeds_command("toys:Dawdler", [0, 1], [*launcher, "-n", 4], **settings)
        with Job(command) as job:
            until(lambda: all(len(records(f"run/seed-{seed}")) > 1 for seed in (0, 1)))
            cut()
            Path("hurry").touch()
            until(lambda: "nothing was heard from rank 1" in job.err)
            until(lambda: Path("run/seed-1/summary.json").exists() and "Folder" in job.out)
    hosts = [summary(f"run/seed-{seed}")["explorers"][0]["host"] for seed in (0, 1)]
    assert hosts[0] != hosts[1] == "host2"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--seeds", 1, 1], "each seed once"),
        (["--seeds", 1, 2, "--seed", 3], "each seed once"),
        (["--parallel", 2], "--parallel needs several trainings"),
        (["--seeds", 1, 2, "--parallel", 0], "parallel must be a whole number"),
        (["--seeds", "1,2", "--render"], "render shows one training"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(words, message):
    assert message in run([*train_command("toys:Walk"), *words], 2).err
    assert not Path("run").exists()


def test_too_few_ranks_and_an_error_that_all_share_are_said_once():
    said = run(seeds_command("toys:Walk", [0, 1], mpiexec(3), parallel=2), 2).err
    assert said.count("3 ranks are too few for 2 trainings") == 1
    said = run([*COMMAND, "train", *flags({"env": "Nowhere-v0"}), "--seeds", 0, 1, 2], 2).err
    assert "error: unknown env Nowhere-v0" in said
    with pytest.raises(paramserver.InputError, match="list of 1 to 10,000 dicts"):
        paramserver.train_many({"env": "toys:Walk"})
    with pytest.raises(paramserver.InputError, match="two trainings have the out a"):
        paramserver.train_many([{"out": "a"}, {"out": "a"}], env="toys:Walk")


def test_a_config_is_overridden_as_for_one_training():
    Path("a.toml").write_text('env = "A-v0"\ngamma = 0.5\nenv_kwargs = { a = 1 }')
    given = with_config({"env": "B-v0", "env_kwargs": {"b": 2}, "unset": ["gamma"]}, "a.toml")
    task = submission({**given, "out": "run"})
    assert (task.request.given["env_kwargs"], task.notices) == ({"b": 2}, ())
    assert "gamma" not in task.request.given
