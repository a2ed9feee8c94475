"""No verdict, winner or interval rests on cut episodes, mixed envs, a full disk or luck."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paramserver
from learner.evaluation.task import EvalSetup, EvalTask
from paramserver.core import score
from paramserver.core.comm.messages import LONG_CAP, SHORT_CAP, EvalEpisodeResult
from paramserver.core.formats.run_folder import RunFolder
from paramserver.core.policy.matchup import RANDOM
from paramserver.experiments import comparison, search_space, strategy, study_file
from paramserver.experiments.comparison_table import report
from paramserver.experiments.difference import difference, interval
from paramserver.experiments.study_file import Trial

import quizzes
import toys
from helpers.commands import COMMAND, TESTS, run
from helpers.short_runs import SCORED

QUICK = {**SCORED, "finalists": 1, "final_seeds": 1, "parallel": 1, "out": "search"}


@pytest.mark.parametrize("seeds", [2, 3, 10])
@pytest.mark.parametrize("spreads", [(1, 0.1, 0.1), (1, 3, 1), (1, 30, 1), (0.1, 1, 10)], ids=str)
def test_every_interval_holds_the_truth_in_about_19_cases_of_20(seeds, spreads):
    rng, (of_seeds, of_episodes, of_both) = np.random.default_rng(seeds), spreads

    def returns(episodes):
        own = rng.normal(0, of_seeds, (seeds, 1)) + rng.normal(0, of_both, (seeds, 30))
        return own + of_episodes * episodes

    held = []
    for _ in range(1000):
        shared, apart = rng.normal(size=30), rng.normal(size=(seeds, 30))
        intervals = [
            interval(returns(shared)),  # A row of compare.
            difference(returns(shared), returns(shared))[1],
            difference(returns(shared), 0.5 * of_episodes * shared[None])[1],  # Against a rule.
            score.interval(returns(apart).mean(axis=1).tolist()),  # Seeds' and finalists' scores.
            score.interval((of_episodes * shared).tolist()),  # One policy's.
        ]
        held.append([low <= 0 <= high for low, high in intervals])
    assert all(0.915 < share < 0.99 for share in np.mean(held, axis=0)), np.mean(held, axis=0)


def test_an_episode_that_ends_late_is_played_to_its_end(solo, capsys):
    always = solo.evaluate(lambda seen: 1, quizzes.Season, episodes=1)
    assert (always.returns, always.lengths, always.capped) == ([-6000], [12_000], 0)
    assert "has not ended after 10,000 steps, and is played on" in capsys.readouterr().err


@settings(max_examples=60)
@given(st.lists(st.sampled_from([5, 20_000, np.inf]), min_size=1, max_size=7), st.randoms())
def test_cut_episodes_do_not_depend_on_who_played_them(lengths, random):
    width = random.choice([1, 3])
    task = EvalTask(1, RANDOM, list(range(len(lengths))), range(3), EvalSetup(width))
    at_work = []
    while not task.done:
        at_work += task.hand_out()
        explorer, order = at_work.pop(random.randrange(len(at_work)))
        for index in range(order.index, order.index + order.count):
            length = int(min(lengths[index], order.cap))
            result = EvalEpisodeResult(1, index, length, length, None, lengths[index] > length, 0)
            task.record(explorer, result)
    cap = SHORT_CAP if np.inf in lengths else LONG_CAP
    assert task.score().lengths == [min(length, cap) for length in lengths]


def test_cut_episodes_give_no_verdict():
    def entry(name, value, capped):
        played = paramserver.Score([value, value + 0.1], [9, 9], [0, 1], None, capped)
        return comparison._Entry(name, ["random"], scores=[played])

    base = entry("base", 0, 0)
    rows = [comparison._row(e, base, [], {}) for e in (base, entry("a", 5, 0), entry("b", 5, 1))]
    assert [row["verdict"] for row in rows] == ["baseline", "better", "cannot tell"]
    assert "were cut off (1 of b), so they give no verdict" in report(rows)


@pytest.mark.ranks
def test_a_reader_that_leaves_early_gets_no_traceback():
    line = f"{COMMAND[0]} compare random --env toys:Paid --explorers 1 --episodes 2 | true"
    assert run(["bash", "-o", "pipefail", "-c", line]).err == ""


def plant(pay, comment=""):
    text = f"import toys\n\ndef make():{comment}\n    return toys.Paid(pay={pay})\n"
    Path("plant.py").write_text(text)


@pytest.mark.ranks
def test_seeds_of_an_edited_env_are_not_mixed_with_earlier_ones(capsys, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def train(*seeds, **more):
        each = [{"seed": seed, **more} for seed in seeds]
        results = paramserver.train_many(each, env="plant:make", out="runs", parallel=1, **SCORED)
        return [result.summary for result in results]

    plant(1)
    train(0)
    plant(1, "  # The same env.")
    assert train(0)[0]["status"] == "finished" and "is reused" in capsys.readouterr().out
    plant(2)
    old, new = train(0, 1)
    assert "another version of the env's code" in old["error"] and old["eval"] is None
    assert new["eval"]["mean_return"] == 10 and "Over 2 seeds" not in capsys.readouterr().out
    with pytest.raises(paramserver.InputError, match="differ in the code of their env"):
        paramserver.compare("runs")
    assert train(0, unset=["env_code"])[0]["eval"]["mean_return"] == 5


@pytest.mark.ranks
def test_a_search_tries_no_point_twice_and_goes_on_only_in_the_same_env(capsys, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    search = {**QUICK, "space": {"gamma": [0.5, 0.9, 0.99]}, "gamma": 0.9, "algo": "dqn"}
    plant(1)
    assert paramserver.tune("plant:make", trials=2, **search).trials[0]["settings"] == {
        "gamma": 0.9
    }
    study = paramserver.tune("plant:make", trials=9, **search)
    assert sorted(trial["settings"]["gamma"] for trial in study.trials) == [0.5, 0.9, 0.99]
    assert "an earlier job ended are reused: 0, 1." in capsys.readouterr().out
    plant(2)
    with pytest.raises(paramserver.InputError, match="the env's code has changed since the search"):
        paramserver.tune("plant:make", trials=9, **search)


@pytest.mark.ranks
def test_a_stored_search_goes_on_and_says_that_it_cannot_check_its_env(capsys):
    shutil.copytree(TESTS / "stored/search-2", "search")
    study = paramserver.tune(out="search", trials=3, finalists=1, final_seeds=1, parallel=1)
    assert sorted(str(trial["settings"]["gamma"]) for trial in study.trials) == [
        "0.5",
        "0.9",
        "auto",
    ]
    assert "cannot be checked whether the env's code has changed" in capsys.readouterr().err


@pytest.mark.ranks
def test_a_full_disk_among_the_finalists_ends_the_search_and_an_envs_words_do_not():
    def make(trouble=False):
        if trouble:
            raise ValueError("cannot write the mesh, which is in use by the solver")
        if Path("search/finalist-0").exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        return toys.Paid()

    search = {**QUICK, "space": {"env_kwargs.trouble": [False, True]}, "final_seeds": 2}
    with pytest.raises(paramserver.InputError, match="whose env pays most would win"):
        paramserver.tune(make, **search)
    with pytest.raises(paramserver.RunError, match="No space left on device"):
        paramserver.tune(make, env_kwargs={"trouble": False}, eval_env_kwargs={}, **search)
    trials = study_file.read(RunFolder("search")).trials
    assert [trial.status for trial in trials] == ["finished", "failed"]
    assert not Path("search/best.toml").exists()


@pytest.mark.parametrize(
    "edit",
    [
        lambda study: study["trials"].pop(0),
        lambda study: study["trials"][1].update(settings={"gamma": 0.123}),
        lambda study: study["trials"][1].update(settings={"tau": 0.5}),
        lambda study: study["trials"][1].update(status="pruned", mean_return=None),
        lambda study: study["trials"][0].update(status="done"),
        lambda study: study["trials"].append(3),
        lambda study: study.update(space={"gamma": {"low": 1}}),
        lambda study: study.update(space=[]),
        lambda study: study["settings"].update(steps="many"),
        lambda study: study.pop("trials") and study.pop("space"),
    ],
)
def test_an_edited_study_gets_one_message(edit):
    study = json.loads((TESTS / "stored/search-2/study.json").read_text())
    edit(study)
    Path("study.json").write_text(json.dumps(study))
    with pytest.raises(paramserver.InputError, match=r"study\.json is cut off, damaged or not"):
        study_file.read(RunFolder("."))


@pytest.mark.parametrize("seed", range(3))
def test_no_point_is_proposed_twice_while_others_are_left(seed):
    raw = {
        "recurrent": ["none", "gru"],
        "recurrent_size": [8, 16],
        "n_epochs": {"low": 1, "high": 4},
    }
    space, trials = search_space.parse(raw), []
    while (point := strategy.propose(space, trials, seed)) is not None:
        trials.append(Trial(len(trials), point, "finished", [], point["n_epochs"]))
    found = {repr(search_space.applied({}, trial.settings)) for trial in trials}
    assert len(found) == len(trials) == 3 * 4  # Without a memory, its size is no choice.


def test_a_space_can_leave_a_setting_off_that_was_given():
    given = {"recurrent": "lstm", "burn_in": 4, "target_kl": 0.1, "seed": 1}
    space = search_space.parse({"recurrent": ["None", "gru"], "target_kl": ["none", 0.2]})
    assert search_space.applied(given, search_space.first_point(space)) == {"seed": 1}


def test_the_first_trial_reaches_optuna_with_all_its_values(monkeypatch):
    import optuna

    resolved = {"algo": "sac", "learning_rate": [2e-3, 2e-4], "gamma": "auto", "tau": 0.3}
    space = search_space.default(resolved)
    first = Trial(0, search_space.point_of(space, resolved), "finished", [], 1.0)
    told = []
    monkeypatch.setattr(optuna.Study, "add_trials", lambda self, trials: told.extend(trials))
    strategy.propose(space, [first], 0)
    assert (
        told[0].params.keys() == {"learning_rate", "gamma", "tau"} and told[0].params["tau"] == 0.3
    )
