"""Searches, their spaces and their pruning."""

import json
import signal
from pathlib import Path

import pytest

import paramserver
from paramserver.experiments import search_space, strategy
from paramserver.experiments.study_file import Trial

from helpers.commands import COMMAND, Job, flags, run, until
from helpers.run_files import contents, summary
from helpers.short_runs import SCORED, SHORT

QUICK = {"finalists": 1, "final_seeds": 1}


def trials(out="search"):
    path = Path(out, "study.json")
    return json.loads(path.read_text())["trials"] if path.exists() else []


@pytest.mark.ranks
def test_from_settings_that_fail_it_finds_some_that_solve_the_task_in_half_the_steps(solo, capsys):
    space = {"learning_rate": {"low": 1e-6, "high": 1e-2}, "gamma": {"low": 0.3, "high": 0.999}}
    failing = {"learning_rate": 1e-6, "gamma": 0.3, "steps": 16_384, "rollout_steps": 64}
    more = {"max_episode_steps": 200, "eval_episodes": 4, "finalists": 2, "final_seeds": 2}
    more |= {"deterministic": True, "parallel": 1}
    study = paramserver.tune("CartPole-v1", trials=20, space=space, **failing, **more, out="search")
    assert study.trials[0]["settings"] == {"learning_rate": 1e-6, "gamma": 0.3}
    assert study.trials[0]["mean_return"] < 100
    steps = [summary(trial["out"])["env_steps"] for trial in study.trials]
    assert steps == [trial["env_steps"] for trial in study.trials] and sum(steps) <= 10 * 16_384
    pruned = [trial for trial in study.trials if trial["status"] == "pruned"]
    assert {summary(trial["out"])["stop_reason"] for trial in pruned} == {"pruned"}

    winner, second = study.finalists
    assert winner["mean_return"] >= second["mean_return"] and study.best == winner["settings"]
    returns = [summary(f"{winner['out']}/seed-{seed}")["eval"]["mean_return"] for seed in (1, 2)]
    assert winner["seed_returns"] == returns
    assert f"The best is trial {winner['number']}" in capsys.readouterr().out
    assert solo.train(config=study.config, seed=9).summary["eval"]["mean_return"] > 150


@pytest.mark.ranks
def test_a_killed_search_loses_no_trial_has_one_writer_and_keeps_its_settings():
    Path("space.toml").write_text("[env_kwargs]\nsleep = { low = 0.0, high = 0.001 }\n")
    settings = {**SCORED, **QUICK, "steps": 1600, "out": "search", "space": "space.toml"}
    del settings["eval_every"]
    settings["eval_env_kwargs"] = {}
    command = [*COMMAND, "tune", "--env", "toys:Walk", *flags(settings), "--trials", 5]
    with Job(command) as job:
        until(lambda: len(now := trials()) >= 3 and all(t["status"] != "running" for t in now[:2]))
        job.process.send_signal(signal.SIGSTOP)
        assert "is in use by process" in run(command, 2).err
        job.process.kill()
        job.end()
    before = trials()
    assert "an earlier job ended are reused: 0, 1" in run(command).out
    after = trials()
    assert [t["settings"] for t in after[: len(before)]] == [t["settings"] for t in before]
    assert [t["number"] for t in after] == list(range(5)) and after[:2] == before[:2]
    assert "running" not in {trial["status"] for trial in after}
    sleep = after[1]["settings"]["env_kwargs.sleep"]
    assert f"sleep = {sleep}" in Path("search/trial-1/config.toml").read_text()

    files = contents("search")
    assert "began with another gamma" in run([*command, "--gamma", 0.5], 2).err
    assert contents("search") == files
    Path("search/summary.json").write_text("mine")
    run([*COMMAND, "tune", "--out", "search", "--trials", 6, "--env-timeout", 900, *flags(QUICK)])
    assert Path("search/summary.json").read_text() == "mine"
    assert trials()[:5] == after and len(trials()) == 6


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"space": {"tau": [0.1, 0.2]}}, "ppo would ignore tau"),
        ({"eval_every": 0}, "leave eval_every out"),
        ({"env": "Nowhere-v0"}, "unknown env"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_it_writes(settings, message):
    with pytest.raises(paramserver.InputError, match=message):
        paramserver.tune(**{"env": "CartPole-v1", **settings}, out="search")
    assert not Path("search").exists()


@pytest.mark.ranks
def test_a_fault_that_every_trial_has_ends_the_search_and_those_are_tried_again():
    def make():
        import toys

        env = toys.Walk()
        if not Path("mended").exists():
            env.step = None
        return env

    settings = {**SHORT, **QUICK, "space": {"tau": [0.1, 0.2, 0.3]}, "trials": 4, "out": "search"}
    with pytest.raises(paramserver.RunError, match=r"(?s)the first 3 trials all failed.*NoneType"):
        paramserver.tune(make, **settings, parallel=1)
    Path("mended").touch()
    assert "failed" not in {t["status"] for t in paramserver.tune(make, **settings).trials}


def test_a_space_as_users_type_it_equals_a_clean_one():
    Path("a.toml").write_bytes(
        "\ufeffLearning-Rate = { Low = 1e-5, High = 1e-2 }\r\ngamma = { low = 0, high = 1 }\r\n"
        'batch_size = { low = 32.0, high = 64 }\r\n"algo_kwargs.k" = ["a", 2]\r\n'
        "[env_kwargs.size]\r\nlow = 1\r\nhigh = 5\r\n".encode()
    )
    assert repr(search_space.read("a.toml")) == repr(
        {
            "learning_rate": {"low": 1e-5, "high": 1e-2, "log": True},
            "gamma": {"low": 0.0, "high": 1.0, "log": False},
            "batch_size": {"low": 32, "high": 64, "log": False},
            "algo_kwargs.k": ["a", 2],
            "env_kwargs.size": {"low": 1, "high": 5, "log": False},
        }
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "at least one setting"),
        ("gama = [0.9]", "unknown setting gama.*gamma"),
        ("gamma = 0.9", "list of choices.*plain setting"),
        ("gamma = [0.9, 2]", "gamma in space.toml must be"),
        ("gamma = { low = 0.9, high = 0.5 }", "low below high"),
        ("gamma = { min = 0.5, max = 0.9 }", "low below high"),
        ("gamma = { low = 0, high = 0.9, log = true }", "needs a low above 0"),
        ("net_arch = [64, 64]", r"a choice twice.*\[\[64, 64\]"),
        ("seed = [1, 2]", "seed in space.toml cannot be searched"),
        ("gamma = [0.9,", "not valid TOML"),
    ],
)
def test_a_bad_space_is_named(text, message):
    Path("space.toml").write_text(text)
    with pytest.raises(paramserver.InputError, match=message):
        search_space.read("space.toml")


def test_each_algorithm_has_a_default_space_of_what_it_reads():
    ppo = search_space.default({"algo": "ppo", "gamma": 1, "ent_coef": 0, "gae_lambda": 1})
    assert set(ppo) == {"gamma", "ent_coef", "gae_lambda"}
    assert set(search_space.default({"algo": "sac", "ent_coef": "auto", "tau": 1})) == {"tau"}


def test_proposals_close_in_on_the_best_and_keep_away_from_failures():
    space, done = {"gamma": {"low": 0.0, "high": 1.0, "log": False}, "net_arch": [[1], [2]]}, []
    for number in range(60):
        point = strategy.propose(space, done, 0)
        value = -abs(point["gamma"] - 0.7) - (point["net_arch"] == [1])
        failed = point["gamma"] < 0.3
        done.append(Trial(number, point, "failed" if failed else "finished", [], value))
    late = [trial.settings for trial in done[30:]]
    assert sum(abs(x["gamma"] - 0.7) < 0.15 and x["net_arch"] == [2] for x in late) > 15


def test_only_the_best_quarter_and_the_first_trial_pass_a_check():
    done = [Trial(n, {}, checks=[value]) for n, value in enumerate([1, 2, 3, 4, 7, 8, 5, 6])]
    assert [t.number for t in done if not strategy.should_prune(t, done)] == [0, 4, 5]
    done[6].checks.append(-1)  # It is the first to come so far.
    assert not strategy.should_prune(done[6], done)
    tied = [Trial(number, {}, checks=[500]) for number in range(1, 21)]
    assert sum(not strategy.should_prune(trial, tied) for trial in tied) == 5
