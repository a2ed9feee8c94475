"""Checkpoints, resuming, exact runs, and starting from another run."""

import os
import resource
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import paramserver
from paramserver.core.formats import run_folder

import toys
from helpers.commands import ROOT, Job, mpiexec, run, train_command, until
from helpers.run_files import checkpoint, contents, records, replay, summary
from helpers.short_runs import COLLECT, SHORT, SHORT_PPO

pytestmark = pytest.mark.ranks


def assert_log_is_one_story(out):
    for kind in ("train", "eval"):
        for name in ("env_steps", "updates", "seconds"):
            values = [record[name] for record in records(out, kind)]
            assert values == sorted(values)
    lines = Path(out, "metrics.jsonl").read_text().splitlines()
    assert len(set(lines)) == len(lines)


def test_resume_starts_continues_and_leaves_a_finished_run_alone(cluster, solo):
    first = cluster.train(toys.Walk, out="run", resume=True, prioritized=True, **SHORT)
    before, rows, saved = contents("run"), replay("run"), checkpoint("run").manifest
    assert cluster.train(out="run", resume=True).summary == first.summary
    assert contents("run") == before

    Path("run").rename("moved")
    second = solo.train(out="moved", resume=True, steps=600)
    after, now = replay("moved"), checkpoint("moved").manifest
    assert second.summary["env_steps"] == second.summary["replay_size"] == 600
    assert sum(explorer["env_steps"] for explorer in second.summary["explorers"]) == 600
    assert all(np.array_equal(after[name][:300], rows[name]) for name in rows)
    assert len(set(zip(after["env"], after["episode"], after["step"], strict=True))) == 600
    assert now.states[0]["algorithm/critic/optimizer/count"] == second.summary["updates"] == 50
    assert now.states[0]["algorithm/temperature/optimizer/count"] == 25
    priorities = saved.parts.replay.samplers[0].priorities
    assert len(priorities) == 300 and len(set(priorities)) > 50
    assert second.summary["best_eval"]["mean_return"] >= first.summary["best_eval"]["mean_return"]
    assert Path("moved/metrics.jsonl").read_bytes().startswith(before[Path("run/metrics.jsonl")])
    assert_log_is_one_story("moved")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"net_arch": [32]}, "has net_arch"),
        ({"algo": "td3"}, "has algo = sac"),
        ({"frame_stack": 2}, "has frame_stack"),
        ({"env": lambda: toys.Spaced(toys.box(27), toys.box(1))}, r"observation is .*\(27,\)"),
        ({"resume": False, "env": toys.Walk}, "already holds a run"),
    ],
)
def test_a_change_that_cannot_work_leaves_the_folder_untouched(cluster, change, message):
    cluster.train(toys.Walk, out="run", **COLLECT)
    before = contents("run")
    with pytest.raises(paramserver.InputError, match=message):
        cluster.train(**{"out": "run", "resume": True, "steps": 900, **change})
    assert contents("run") == before


def curriculum(stop_at=None):
    def callback(event):
        if event.kind == "episode" and event.env == 0:
            event.run.call_envs("raise_level")
        if stop_at and event.kind == "episode" and event.env_steps >= stop_at and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGINT))

    sent = []
    return callback


EXACT = {**SHORT, "steps": 3000, "updates_per_step": 0.5}


@pytest.mark.parametrize(
    "settings",
    [
        {**EXACT, "algo": "td3", "action_noise": "ornstein-uhlenbeck", "prioritized": True},
        {**EXACT, "action_noise": "parameter", "frame_stack": 2, "buffer_size": 500},
        {**SHORT_PPO, "steps": 3000, "frame_stack": 2},
        {**SHORT_PPO, "steps": 3000, "frame_stack": 2, "overlap_rounds": True},
    ],
    ids=["td3", "sac", "ppo", "overlap"],
)
def test_an_exact_run_is_the_same_however_it_is_spread_or_interrupted(cluster, solo, settings):
    common = {"env": toys.Noisy, "env_kwargs": {"length": 37}, "deterministic": True, **settings}
    common["eval_every"] = 1000
    cluster.train(out="whole", envs_per_explorer=2, callback=curriculum(), **common)
    with pytest.raises(paramserver.Stopped):
        solo.train(out="cut", envs_per_explorer=6, callback=curriculum(700), **common)
    assert 700 <= summary("cut")["env_steps"] < 3000
    cluster.train(out="cut", resume=True, callback=curriculum())
    for name in ("policy.msgpack", "best.msgpack"):
        assert Path("cut", name).read_bytes() == Path("whole", name).read_bytes()
    assert [r["returns"] for r in records("cut", "eval")] == [
        r["returns"] for r in records("whole", "eval")
    ]


def test_an_exact_run_with_hindsight_survives_a_resume(solo):
    settings = {**SHORT, "env": toys.Reach, "deterministic": True, "buffer_size": 700, "n_step": 2}
    # A schedule would differ between the two budgets.
    settings |= {"learning_rate": 1e-3, "held_actions": 0}
    solo.train(out="whole", **{**settings, "steps": 2000})
    solo.train(out="cut", **{**settings, "steps": 900})
    solo.train(out="cut", resume=True, steps=2000)
    assert Path("cut/policy.msgpack").read_bytes() == Path("whole/policy.msgpack").read_bytes()


def test_rounds_that_overlap_stay_one_update_behind_through_a_resume(solo):
    settings = {**SHORT_PPO, "env": toys.Walk, "deterministic": True, "overlap_rounds": True}
    settings |= {"learning_rate": 1e-3, "gamma": 0.9}
    solo.train(out="whole", **{**settings, "steps": 1280})
    solo.train(out="cut", **{**settings, "steps": 640})
    solo.train(out="cut", resume=True, steps=1280)
    assert Path("cut/policy.msgpack").read_bytes() == Path("whole/policy.msgpack").read_bytes()
    for overlap, steps in ((False, 1536), (True, 1792)):
        ended = solo.train(out="cut", resume=True, steps=steps, overlap_rounds=overlap).summary
        assert ended["updates"] == steps // 8


def test_an_env_that_does_not_replay_has_its_episodes_closed(solo, capsys):
    settings = {**COLLECT, "deterministic": True, "envs_per_explorer": 1, "steps": 1000}
    solo.train(toys.Unrepeatable, env_kwargs={"length": 5000}, out="run", **settings)
    solo.train(out="run", resume=True, steps=2000)
    assert "closed as truncated" in capsys.readouterr().err
    assert np.bincount(replay("run")["episode"]).tolist() == [1000, 1000]
    solo.train(out="run", resume=True, steps=3000, envs_per_explorer=2)
    assert "number of envs has changed" in capsys.readouterr().err


def test_calls_on_the_envs_hold_after_a_resume(cluster):
    def callback(event):
        if event.env_steps == 0:
            event.run.call_envs("set_level", 3)
            event.run.call_envs("raise_level")

    cluster.train(toys.Walk, out="run", callback=callback, **COLLECT)
    cluster.train(out="run", resume=True, steps=600, callback=lambda event: None)
    assert set(replay("run")["vector"][300:, 2]) == {4}


def test_a_target_that_was_reached_stays_reached_across_a_signal(solo):
    def callback(event):
        if event.kind == "evaluation":
            os.kill(os.getpid(), signal.SIGINT)

    settings = {**COLLECT, "steps": 1e6, "eval_every": 100, "stop_at_return": -100}
    with pytest.raises(paramserver.Stopped):
        solo.train(
            toys.Walk, out="run", callback=callback, eval_env_kwargs={"sleep": 0.1}, **settings
        )
    stopped_at = summary("run")["env_steps"]
    result = solo.train(out="run", resume=True, callback=lambda event: None)
    assert (result.summary["status"], result.summary["env_steps"]) == ("target_reached", stopped_at)


def test_raising_one_limit_when_the_other_is_used_up_is_refused(cluster):
    cluster.train(toys.Walk, out="run", max_seconds=0.01, **COLLECT)
    with pytest.raises(paramserver.InputError, match="used up its max_seconds"):
        cluster.train(out="run", resume=True, steps=900)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize("damage", [flip, cut])
@pytest.mark.parametrize("pattern", ["state-*", "rows-*"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(cluster, capsys, damage, pattern):
    settings = {**COLLECT, "steps": 1500, "checkpoint_seconds": 0.05}
    cluster.train(toys.Walk, env_kwargs={"sleep": 0.002}, out="run", **settings)
    assert len(list(Path("run/checkpoints").glob("state-*"))) == 2
    assert len(list(Path("run/checkpoints").glob("rows-*"))) <= 2
    saved = checkpoint("run")
    newest = max(saved.folder.glob("state-*"))
    if pattern == "rows-*":
        cluster.train(out="run", resume=True, steps=1800, checkpoint_seconds=1000)
        newest = saved.folder / checkpoint("run").manifest.segments[-1].name
    damage(newest)
    result = cluster.train(out="run", resume=True, steps=2100)
    assert "Using the checkpoint before" in capsys.readouterr().err
    assert result.summary["replay_size"] == result.summary["env_steps"] >= 2100
    assert_log_is_one_story("run")


def test_what_is_lost_for_good_is_said_plainly(cluster, capsys):
    cluster.train(toys.Walk, out="run", **COLLECT)
    cluster.train(out="run", resume=True, steps=600)
    for path in Path("run/checkpoints").glob("rows-*"):
        flip(path)
    assert cluster.train(out="run", resume=True, steps=900).summary["replay_size"] == 300
    assert "600 transitions of the replay are lost" in capsys.readouterr().err

    for path in Path("run/checkpoints").glob("state-*"):
        cut(path)
    before = contents("run")
    with pytest.raises(paramserver.InputError, match="critics and the optimisers are lost"):
        cluster.train(out="run", resume=True, steps=1200)
    assert contents("run") == before


def test_a_full_disk_fails_plainly_and_the_run_resumes(cluster):
    # A limit on the size of files makes writes fail part way, as a full disk does, without root.
    Path("limit.py").write_text(
        "import resource, signal\n"
        "def shrink(event):\n"
        "    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
        f"    resource.setrlimit({resource.RLIMIT_FSIZE}, (100_000, 100_000))\n"
    )
    settings = {**COLLECT, "steps": 6000, "checkpoint_seconds": 0.1, "env_kwargs": {"sleep": 0.001}}
    job = run(train_command("toys:Walk", mpiexec(2), callback="limit:shrink", **settings), 1)
    assert "cannot write" in job.err and "--resume" in job.err and "Traceback" not in job.err
    assert summary("run")["status"] == "failed" and not list(Path("run").rglob("*.tmp"))
    assert 0 < checkpoint("run").manifest.steps < 6000
    result = cluster.train(out="run", resume=True, callback=lambda event: None)
    assert result.summary["replay_size"] == result.summary["env_steps"] >= 6000


def test_a_second_job_on_one_folder_is_refused_and_a_dead_owner_replaced(cluster):
    settings = {**COLLECT, "steps": 1e9, "explorers": 1, "env_kwargs": {"sleep": 0.01}}
    settings["max_relaunches"] = 0
    with Job(train_command("toys:Walk", **settings)) as job:
        until(lambda: records("run"))
        with pytest.raises(paramserver.InputError, match=f"in use by process {job.rank(0).pid}"):
            cluster.train(out="run", resume=True)
        job.rank(0).kill()
        job.end(1)
    assert cluster.train(out="run", resume=True, steps=60).summary["status"] == "finished"


def test_an_owner_on_another_host_is_replaced_when_its_lease_runs_out(monkeypatch):
    monkeypatch.setattr(run_folder, "LEASE_SECONDS", 6.0)
    first, second = run_folder.RunFolder("run"), run_folder.RunFolder("run")
    first.claim(print, bool)
    marker = Path("run/.owner")
    text = marker.read_text().replace(os.uname().nodename, "elsewhere")
    marker.unlink()
    marker.write_text(text)
    said = []
    second.claim(said.append, bool)
    assert "on elsewhere" in said[0]
    with pytest.raises(paramserver.RunError, match="taken it over"):
        first.write("policy.msgpack", b"late")
    second.write("policy.msgpack", b"mine")
    second.release()
    assert contents("run") == {Path("run/policy.msgpack"): b"mine"}


def test_init_from_takes_all_networks_and_no_counters(cluster):
    cluster.train(toys.Walk, out="old", **SHORT)
    inheriting = {name: value for name, value in COLLECT.items() if name != "net_arch"}
    result = cluster.train(toys.Walk, out="new", init_from="old", seed=1, **inheriting)
    old, new = (checkpoint(out).manifest.states[0] for out in ("old", "new"))
    networks = [name for name in old if "/params" in name or "/target" in name]
    assert any("critic" in name for name in networks)
    assert all(np.array_equal(old[name], new[name]) for name in [*networks, "normalizer/mean"])
    assert (new["algorithm/critic/optimizer/count"], result.summary["replay_size"]) == (0, 300)
    with pytest.raises(paramserver.InputError, match=r"made with algo = sac, .*net_arch = \[16\]"):
        cluster.train(toys.Walk, init_from="old", **{**COLLECT, "net_arch": [8]})


def test_replay_from_feeds_another_algorithm_and_outlives_its_source(cluster):
    cluster.train(toys.Walk, out="old", **COLLECT)
    settings = {**SHORT, "algo": "td3", "net_arch": [8]}
    result = cluster.train(toys.Walk, out="new", replay_from="old", **settings)
    assert (result.summary["env_steps"], result.summary["replay_size"]) == (300, 600)
    assert np.array_equal(replay("new")["vector"][:300], replay("old")["vector"])
    with pytest.raises(paramserver.InputError, match="replay_from old does not fit"):
        cluster.train(toys.Scaled, replay_from="old")
    Path("old").rename("gone")
    assert cluster.train(out="new", resume=True, steps=600).summary["replay_size"] == 900


def test_runs_survive_being_killed_at_seeded_random_moments():
    options = ["faults", "--kills", 4, "--kills-per-run", 2, "--seed", 1]
    job = run([sys.executable, "-m", "benchmarks", *options], env={"PYTHONPATH": str(ROOT)})
    assert "4 kills, 0 problems" in job.out
