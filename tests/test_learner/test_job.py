"""Many explorers, one learner, one replay."""

import itertools
import time
import tomllib
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import paramserver
from learner.algorithms import ALGORITHMS

import toys
from helpers.run_files import checkpoint, latest, records, replay, summary
from helpers.short_runs import COLLECT, SHORT, SHORT_PPO, TINY


@pytest.mark.ranks
def test_every_step_of_three_explorers_lands_in_one_replay():
    # The shared cluster will not do: an earlier test's env, such as EnvPool, may have imported JAX.
    result = paramserver.train(toys.Counted, explorers=3, out="run", **{**SHORT, "steps": 1001})
    envs = [env for env in toys.counted() if not env["evaluation"]]
    stepped = sum(env["steps"] for env in envs)
    assert stepped == result.summary["replay_size"] == len(replay("run")["reward"])
    assert stepped == result.summary["env_steps"]
    assert 1001 <= stepped < 1001 + len(envs)
    assert len({env["pid"] for env in envs if env["steps"]}) == 3
    shares = [explorer["env_steps"] for explorer in result.summary["explorers"]]
    assert sum(shares) == stepped and min(shares) > 0
    assert not any(env["jax"] for env in toys.counted())
    assert {env["blas"] for env in toys.counted()} == {1}


def test_the_run_folder_has_one_of_everything(cluster):
    result = cluster.train("toys:Walk", out="run", **SHORT)
    assert sorted(path.name for path in Path("run").iterdir()) == [
        "best.msgpack",
        "checkpoints",
        "config.toml",
        "events.out.tfevents.paramserver",
        "metrics.jsonl",
        "policy.msgpack",
        "summary.json",
    ]
    assert result.summary == summary("run")
    assert (result.summary["status"], result.summary["algo"]) == ("finished", "sac")
    assert result.summary["updates"] == 20
    assert records("run", "eval")[-1]["mean_return"] == result.summary["eval"]["mean_return"]
    board = EventAccumulator("run").Reload()
    assert board.Scalars("eval/mean_return")[-1].value == pytest.approx(
        result.summary["eval"]["mean_return"]
    )
    seen = np.array([0.5, 1, 0], np.float32)
    assert paramserver.load("run").act(seen) == result.policy.act(seen)


def test_runs_without_out_get_folders_of_their_own(cluster):
    outs = [cluster.train("toys:ToyWalk-v0", **COLLECT).out for _ in range(2)]
    assert outs == [Path("runs/ToyWalk-v0-sac-1"), Path("runs/ToyWalk-v0-sac-2")]


def test_a_slow_learner_holds_the_explorers_back(cluster):
    cluster.train(toys.Walk, out="run", algo="td3", steps=2500, updates_per_step=1, eval_every=0)
    train = records("run", "train")
    assert max(record["policy_lag"] or 0 for record in train) <= 16 * 32
    # Steps that are collected but not yet learnt from are all that could pile up.
    assert max(record["env_steps"] - 250 - record["updates"] for record in train) <= 6 * 32
    assert 2250 - 32 < train[-1]["updates"] <= 2252


def test_with_a_slow_env_the_learner_trains_above_the_bottom_of_the_band(cluster):
    settings = {**SHORT, "steps": 600, "updates_per_step": [0.05, 0.2], "envs_per_explorer": 1}
    cluster.train(toys.Walk, **settings)  # Compiling must not use up the run's time.
    result = cluster.train(lambda: toys.Walk(sleep=0.02), out="run", **settings)
    assert 0.1 < result.summary["updates_per_step"] <= 0.2
    seconds = [record["seconds"] for record in records("run", "train")]
    assert len(seconds) >= seconds[-1] // 2
    assert all(a <= b for a, b in itertools.pairwise(seconds))


def test_training_does_not_wait_for_a_slow_explorer(cluster):
    def env():
        return toys.Walk(sleep=0.2 if paramserver.env_slot().number == 0 else 0.002)

    result = cluster.train(env, **{**SHORT, "steps": 1500, "envs_per_explorer": 1})
    slow, *fast = (explorer["env_steps"] for explorer in result.summary["explorers"])
    assert result.summary["status"] == "finished"
    assert 0 < 5 * slow < min(fast)


@pytest.mark.parametrize(
    ("algo", "ending", "value"),
    [
        ("td3", "truncated", 10),
        # Blind to its step, the critic solves v = 1 + 0.9 * (4 / 5) * v.
        ("td3", "terminated", 1 / 0.28),
        ("td3", "both", 1 / 0.28),
        ("ppo", "truncated", 10),
    ],
)
def test_value_bootstraps_through_a_time_limit_and_not_through_a_termination(
    cluster, algo, ending, value
):
    # Reward 1 for ever at gamma 0.9 is worth 10, however short the time limit.
    settings = {"steps": 6000, "learning_rate": [0.01, 0.001], "gamma": 0.9, "eval_every": 0}
    if algo == "ppo":
        settings = {**SHORT_PPO, **settings}
    else:
        settings = {**TINY, **settings, "updates_per_step": 1, "n_step": 1, "tau": 0.1}
    cluster.train(lambda: toys.Forever(ending), out="run", **{**settings, "algo": algo})
    more = {"steps": 6600, "learning_rate": settings["learning_rate"]}
    cluster.train(lambda: toys.Forever(ending), out="run", resume=True, **more)
    assert latest("run", "value") == pytest.approx(value, rel=0.1)


def test_ppo_scales_its_rewards_alike_in_long_and_short_rounds(solo):
    squares = []
    for steps in (256, 16):
        settings = {**SHORT_PPO, "rollout_steps": steps, "steps": 1024, "eval_every": 0}
        settings["gamma"] = 0.99
        result = solo.train(lambda: toys.Forever("never"), envs_per_explorer=1, **settings)
        squares.append(checkpoint(result.out).manifest.states[0]["algorithm/returns/square"])
    returns = (1 - 0.99 ** np.arange(1, 1025)) / 0.01
    assert squares == pytest.approx([(returns**2).mean()] * 2, rel=1e-3)


def test_the_saved_config_repeats_the_run_with_any_text_in_it(cluster):
    kwargs = {"note": {"año": 'a "b"\n$(c)', "none": None, "pair": (1, 2)}, "length": 4}
    settings = {**SHORT, "deterministic": True, "env_kwargs": kwargs}
    cluster.train(toys.Walk, out="día uno", **settings)
    config = tomllib.loads(Path("día uno/config.toml").read_text("utf-8"))
    assert (config["env"], config["gamma"], "out" in config) == ("toys:Walk", "auto", False)
    cluster.train(config="día uno/config.toml", out="again")
    assert tomllib.loads(Path("again/config.toml").read_text("utf-8")) == config
    assert Path("again/policy.msgpack").read_bytes() == Path("día uno/policy.msgpack").read_bytes()


def test_a_run_from_a_lambda_asks_for_its_env_again(cluster):
    cluster.train(lambda: toys.Walk(), out="run", **COLLECT)
    for again in ({"config": "run/config.toml"}, {"out": "run", "resume": True}):
        with pytest.raises(paramserver.InputError, match="Give env again"):
            cluster.train(**again)
    with pytest.raises(paramserver.InputError, match="Give env again"):
        cluster.evaluate("run")


def test_keywords_override_the_file_which_overrides_the_preset(cluster):
    Path("a.toml").write_text('env = "Hopper-v5"\nsteps = 100\ngamma = 0.5\nrollout_steps = 16')
    for presets, log_std in ((True, 0), (False, ALGORITHMS["ppo"].defaults["log_std_init"])):
        given = {"algo": "ppo", "gamma": 0.7, "presets": presets, "eval_every": 0, "effort": "low"}
        out = cluster.train(config="a.toml", **given).out
        config = tomllib.loads(Path(out, "config.toml").read_text())
        assert (config["gamma"], config["steps"], config["log_std_init"]) == (0.7, 100, log_std)


def test_every_rank_follows_the_caller_to_another_folder(cluster, monkeypatch, tmp_path):
    for level in (3, 4):
        (tmp_path / str(level)).mkdir()
        monkeypatch.chdir(tmp_path / str(level))
        Path("data.csv").write_text(str(level))
        Path("mine.py").write_text(
            f"import toys\nmake = lambda: toys.Walk({level}, level=int(open('data.csv').read()))"
        )
        cluster.train("mine:make", out="r", **COLLECT)
        assert latest("r", "episode_length") == level
        assert set(replay("r")["vector"][:, 2]) == {level}


def test_a_full_replay_keeps_the_newest_rows(cluster):
    result = cluster.train(toys.Walk, out="run", **{**SHORT, "buffer_size": 50})
    assert result.summary["replay_size"] == len(replay("run")["reward"]) == 50


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [
        (lambda: toys.Forever(reward=1e30), {}, "Rewards reach"),
        (toys.Walk, {"learning_rate": 1e30}, "learning_rate"),
    ],
)
def test_divergence_stops_the_run_and_saves_nothing_bad(cluster, env, settings, cause):
    with pytest.raises(paramserver.RunError, match=rf"diverged at update \d+.*{cause}"):
        cluster.train(env, out="run", **SHORT, **settings)
    assert summary("run")["status"] == "failed"
    assert np.isfinite(paramserver.load("run").act(np.zeros(3)))
    assert all(np.isfinite(array).all() for array in checkpoint("run").manifest.states[0].values())


@pytest.mark.parametrize(
    ("sleep", "ratio", "side"), [(0.005, 0.1, "The explorers"), (0, 50, "The learner")]
)
def test_the_closing_report_says_who_set_the_pace(solo, capsys, sleep, ratio, side):
    settings = {**SHORT, "steps": 1000 if sleep else 400, "updates_per_step": ratio}
    solo.train(toys.Walk, **{**settings, "steps": 110})  # Compiling keeps neither side busy.
    capsys.readouterr()
    solo.train(toys.Walk, env_kwargs={"sleep": sleep}, **settings)
    assert f"{side} set the pace" in capsys.readouterr().out


def test_nobody_set_the_pace_of_a_run_that_waited_for_its_callback(solo, capsys):
    def dawdle(event):
        time.sleep(0.5 * (event.kind == "episode"))

    solo.train(toys.Walk, callback=dawdle, **{**SHORT, "steps": 150, "envs_per_explorer": 1})
    assert "Neither set the pace" in capsys.readouterr().out


def test_a_warm_cluster_gives_each_job_its_own_settings(solo):
    def weights(**changes):
        out = solo.train(toys.Walk, **{**SHORT, "steps": 420, "deterministic": True, **changes}).out
        return (out / "policy.msgpack").read_bytes()

    changes = [{}, {"learning_rate": 0.01}, {"tau": 0.5}, {"ent_coef": 0.3}, {}]
    first, *others, again = (weights(**change) for change in changes)
    assert first == again and len({first, *others}) == 4
