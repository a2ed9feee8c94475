"""The checkpoint is the truth about a run, and no file of the user's is replaced."""

import errno
import json
import os
import random
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import paramserver
from paramserver.core.config import stored_run
from paramserver.core.formats import files
from paramserver.core.formats.run_folder import RunFolder

import toys
from helpers.commands import TESTS, Job, mpiexec, run, script, train_command, until
from helpers.run_files import contents, records, replay, summary
from helpers.short_runs import COLLECT, SCORED, SHORT, SHORT_PPO

KWARGS = {"env_kwargs": {"length": 20, "pay": 5}}


def stored(name):
    return stored_run.read(Path("run")).get(name)


def write_demos():
    table = {"observations": np.zeros((3, 2)), "next_observations": np.ones((3, 2))}
    flags = {"terminations": [1] * 3, "truncations": [0] * 3}
    np.savez("demos.npz", **table, **flags, actions=[0, 1, 2], rewards=[1, 2, 3])


@pytest.mark.parametrize("name", ["metrics.jsonl", "best.msgpack", "config.toml", "policies/1"])
def test_resume_replaces_no_file_without_a_checkpoint(solo, name):
    Path("run", name).parent.mkdir(parents=True)
    Path("run", name).write_text("seed = 1")
    with pytest.raises(paramserver.InputError, match="but no checkpoint"):
        solo.train(toys.Paid, out="run", resume=True, **COLLECT)
    assert contents("run") == {Path("run", name): b"seed = 1"}


def test_a_run_leaves_the_other_files_of_its_folder_alone(solo):
    Path("run/checkpoints").mkdir(parents=True)
    for name in (".notes.1.tmp", "checkpoints/model.pt"):
        Path("run", name).write_text("mine")
    before = contents("run")
    solo.train(toys.Paid, out="run", resume=True, **COLLECT)
    assert before.items() <= contents("run").items()


@pytest.mark.parametrize("name", ["config.toml", "policy.msgpack", "best.msgpack"])
def test_a_lost_copy_is_rebuilt_even_if_the_run_has_ended(solo, capsys, name):
    solo.train(toys.Paid, out="run", **KWARGS, **SCORED)
    before = contents("run")
    for damage in (Path.unlink, lambda path: path.write_bytes(b"")):
        damage(Path("run", name))
        solo.train(out="run", resume=True)
        assert contents("run") == before
        assert f"{name} was missing or damaged, and is rebuilt" in capsys.readouterr().err


def test_without_its_config_a_run_keeps_its_env_kwargs(solo):
    solo.train(toys.Paid, out="run", **KWARGS, **SCORED)
    Path("run/config.toml").unlink()
    assert solo.evaluate("run", episodes=1).returns == [100]
    assert (
        solo.train(toys.Paid, out="run", resume=True, steps=400).summary["eval"]["mean_return"]
        == 100
    )


def test_an_edited_config_is_kept_and_the_notice_shows_how_to_use_it(solo, capsys):
    solo.train(toys.Paid, out="run", **COLLECT)
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace("steps = 300", "steps = 400"))
    assert solo.train(out="run", resume=True).summary["env_steps"] < 400
    assert "--config run/config.edited.toml" in capsys.readouterr().err
    result = solo.train(out="run", resume=True, config="run/config.edited.toml")
    assert result.summary["env_steps"] == 400


def test_edited_configs_with_a_typo_are_all_kept_and_the_typo_is_named(solo, capsys):
    solo.train(toys.Paid, out="run", **COLLECT)
    for line, kept in (("gama = 0.5", "config.edited.toml"), ("= 3", "config.edited-2.toml")):
        text = Path("run/config.toml").read_text() + line
        Path("run/config.toml").write_text(text)
        solo.train(out="run", resume=True)
        assert Path("run", kept).read_text() == text
    said = capsys.readouterr().err
    assert "unknown setting gama" in said and "is not valid TOML" in said


def test_after_damage_to_any_one_file_a_run_goes_on_whole_or_is_left_alone(solo, capsys):
    write_demos()
    settings = {**SHORT, **KWARGS, "algo": "dqn", "demos": "demos.npz", "deterministic": True}
    solo.train("toys:Paid", out="whole", **{**settings, "learning_rate": 1e-3, "steps": 420})
    Path("whole/.owner").touch()
    os.utime("whole/.owner", (0, 0))
    rng, names = random.Random(0), sorted(p.relative_to("whole") for p in contents("whole"))
    assert len(names) >= 11
    for name in names:
        size = Path("whole", name).stat().st_size
        for kept in (None, 0, rng.randrange(size + 1), rng.randrange(size + 1)):
            shutil.rmtree("run", ignore_errors=True)
            shutil.copytree("whole", "run")
            Path("run", name).unlink() if kept is None else os.truncate(Path("run", name), kept)
            if name.name == ".owner" and kept is not None:
                os.utime("run/.owner", (0, 0))
            before, case = contents("run"), f"{name} cut to {kept}"
            try:
                result = solo.train(out="run", resume=True, steps=800).summary
            except paramserver.InputError:
                assert contents("run") == before, case
                continue
            assert result["replay_size"] == result["env_steps"] >= 800, case
            assert result["eval"]["mean_return"] == 100 and stored("demos") == "demos.npz", case
            assert paramserver.load("run", best=True) and records("run", "eval"), case
            assert stored_run.compare_config(Path("run"), stored_run.read(Path("run")))[1], case


def test_damaged_demonstrations_are_read_again_from_their_source(solo, capsys):
    write_demos()
    solo.train(toys.Paid, out="run", demos="demos.npz", **COLLECT)
    kept = Path("run/checkpoints/demos.msgpack")
    whole = kept.read_bytes()
    kept.write_bytes(whole[:-1])
    solo.train(out="run", resume=True, steps=400)
    assert kept.read_bytes() == whole and "read again from demos.npz" in capsys.readouterr().err
    kept.unlink()
    Path("demos.npz").unlink()
    with pytest.raises(paramserver.InputError, match=r"damaged or missing.*--unset demos"):
        solo.train(out="run", resume=True, steps=500)
    assert solo.train(out="run", resume=True, steps=500, unset="demos").summary["env_steps"] >= 500


@pytest.mark.ranks
def test_demonstrations_too_large_for_one_file_are_kept_in_several():
    table = {"observations": np.zeros((9000, 2)), "next_observations": np.ones((9000, 2))}
    columns = dict.fromkeys(("actions", "rewards", "terminations", "truncations"), np.ones(9000))
    np.savez("demos.npz", **table, **columns)
    command = script(f"""
        import os
        import paramserver
        from learner.storage import demo_copy

        demo_copy._FILE_BYTES = 100_000
        paramserver.train("toys:Paid", out="run", demos="demos.npz", **{COLLECT})
        os.remove("demos.npz")
        paramserver.train(out="run", resume=True, steps=400)
    """)
    assert run([*mpiexec(2), *command]).out.count("9,000 steps in 9,000 episode(s)") == 2
    assert summary("run")["env_steps"] == 400 and Path("run/checkpoints/demos-1.msgpack").exists()


@pytest.mark.parametrize(
    "place", [[], ["plan", "values"], ["parts", "stats"], ["plan", "env", "action_space"]]
)
def test_a_checkpoint_with_an_unknown_field_is_refused_as_newer(solo, place):
    solo.train(toys.Paid, out="run", **COLLECT)
    newest = files.manifests(Path("run"))[0][1]
    part = content = files.read("checkpoint", newest)
    for key in place:
        part = part[key]
    part["from_the_future"] = 1
    newest.write_bytes(files.seal("checkpoint", content))
    before = contents("run")
    with pytest.raises(paramserver.InputError, match=r"newer paramserver.*from_the_future"):
        solo.train(out="run", resume=True, steps=400)
    assert contents("run") == before


def test_keyword_arguments_are_merged_and_can_be_unset(solo, capsys):
    solo.train(toys.Paid, out="run", stop_at_return=1e9, **KWARGS, **SCORED)
    solo.train(out="run", resume=True, steps=400, env_kwargs={"length": 30})
    assert stored("env_kwargs") == {"length": 30, "pay": 5}
    assert solo.evaluate("run", episodes=1, unset=["env_kwargs.pay"]).returns == [30]
    solo.train(out="run", resume=True, steps=500, unset=["env_kwargs.pay", "stop-at-return"])
    assert (stored("env_kwargs"), stored("stop_at_return")) == ({"length": 30}, None)
    capsys.readouterr()
    solo.train(out="run", resume=True, unset=["env_kwargs.pay"])
    assert "env_kwargs.pay, which was not set" in capsys.readouterr().err
    with pytest.raises(paramserver.InputError, match="Did you mean gamma"):
        solo.train(out="run", resume=True, unset=["gama"])

    Path("a.toml").write_text('env = "toys:Paid"\nenv_kwargs = {length = 2, pay = 3}')
    result = solo.train(config="a.toml", env_kwargs={"length": 4}, **SCORED)
    assert result.summary["eval"]["mean_return"] == 12


def test_in_a_changed_env_the_best_policy_is_scored_again(solo, capsys):
    solo.train(toys.Paid, out="run", **KWARGS, **SCORED)
    result = solo.train(out="run", resume=True, steps=400, env_kwargs={"pay": -5})
    assert result.summary["best_eval"]["mean_return"] == -100
    said = capsys.readouterr().err
    assert "from new steps alone" in said and "scored again: its return is -100" in said
    assert [record["mean_return"] for record in records("run", "eval")] == [100, 100, -100, -100]


def test_an_argument_that_cannot_be_stored_is_asked_for_and_its_change_is_allowed_for(solo):
    solo.train(toys.Paid, out="run", env_kwargs={"length": 20, "pay": np.float32(5)}, **SCORED)
    with pytest.raises(paramserver.InputError, match=r"Give env_kwargs\.pay again"):
        solo.train(out="run", resume=True, steps=400, env_kwargs={"length": 30})
    with pytest.raises(paramserver.InputError, match=r"Give env_kwargs\.pay again"):
        solo.evaluate("run", env_kwargs={"length": 30})
    result = solo.train(out="run", resume=True, steps=400, env_kwargs={"pay": np.float32(-5)})
    assert result.summary["best_eval"]["mean_return"] == -100


@pytest.mark.parametrize(
    ("given", "expected"),
    [({"env_kwargs": {}}, 5), ({"env": "toys:Forever", "env_kwargs": {"reward": 2}}, 10)],
)
def test_keyword_arguments_that_are_empty_or_for_another_env_replace_the_old(solo, given, expected):
    Path("a.toml").write_text('env = "toys:Paid"\nenv_kwargs = {length = 2, pay = 3}')
    assert solo.train(config="a.toml", **given, **SCORED).summary["eval"]["mean_return"] == expected


@pytest.mark.parametrize("text", ["length=30,pay=5", "length=30 pay=5", "on=True; pay=5"])
def test_several_arguments_in_one_word_are_refused(text):
    with pytest.raises(paramserver.InputError, match="a word of its own for each"):
        paramserver.train("toys:Paid", env_kwargs=text)


@pytest.mark.parametrize(
    "change", [{"learning_starts": 50}, {"held_actions": 1}, {"ent_coef": "auto_5"}]
)
def test_a_setting_for_steps_that_are_past_gets_a_notice(solo, capsys, change):
    solo.train(toys.Walk, out="run", **COLLECT)
    solo.train(out="run", resume=True, steps=400, **change)
    assert f"the new {next(iter(change))} has no effect" in capsys.readouterr().err


@pytest.mark.parametrize("controller", [None, "bridged:rule"])
def test_held_actions_are_past_sooner_with_a_controller(solo, capsys, controller):
    solo.train(toys.Walk, out="run", controller=controller, **{**COLLECT, "steps": 400})
    solo.train(out="run", resume=True, steps=1000, held_actions=1)
    assert ("the new held_actions has no effect" in capsys.readouterr().err) == bool(controller)


def test_defaults_follow_a_changed_setting_and_chosen_values_stay(solo):
    quick = {name: COLLECT[name] for name in ("net_arch", "batch_size", "eval_every", "effort")}
    solo.train(toys.Walk, out="run", algo="td3", **quick, steps=100)
    assert (stored("noise_scale"), stored("updates_per_step")) == ((0.05, 0.4), (0.5, 1))
    change = {"out": "run", "resume": True, "callback": "toys:stop_at_once"}
    solo.train(action_noise="parameter", steps=1e6, **change)
    assert (stored("noise_scale"), stored("updates_per_step")) == ((0.1, 0.5), (0.125, 1))
    assert stored("learning_starts") == 10
    solo.train(noise_scale=0.3, **change)
    solo.train(action_noise="normal", **change)
    assert stored("noise_scale") == (0.3, 0.3)


@pytest.mark.parametrize(
    ("change", "notice"),
    [
        ({"gamma": 0.5}, "the new gamma has no effect, since the run has ended"),
        ({"unset": "batch_size"}, "the new batch_size has no effect, since the run has ended"),
        ({"steps": 400, "init_from": "run"}, "init_from has no effect"),
        ({"steps": 400, "eval_episodes": 3}, "eval_episodes has no effect, since eval_every is 0"),
        ({"steps": 400, "save_every": 1000}, "save_every has no effect"),
    ],
)
def test_a_setting_without_effect_gets_a_notice(solo, capsys, change, notice):
    solo.train(toys.Paid, out="run", **COLLECT)
    solo.train(out="run", resume=True, **COLLECT)
    assert capsys.readouterr().err == ""
    solo.train(out="run", resume=True, **change)
    assert notice in capsys.readouterr().err


@pytest.mark.parametrize("text", ["", "12"])
def test_an_old_owner_file_that_names_nobody_is_taken_over(text):
    Path("run").mkdir()
    Path("run/.owner").write_text(text)
    os.utime("run/.owner", (time.time() - 3600,) * 2)
    folder = RunFolder("run")
    folder.claim(print, bool)
    folder.write("policy.msgpack", b"mine")
    folder.release()
    assert contents("run") == {Path("run/policy.msgpack"): b"mine"}


def test_an_open_tensorboard_follows_a_killed_run_as_it_resumes(solo):
    settings = {**COLLECT, "steps": 1e9, "env_kwargs": {"sleep": 0.002}, "max_relaunches": 0}
    with Job(train_command("toys:Walk", **settings)) as job:
        until(lambda: sum(record["env_steps"] > 48 for record in records("run")) > 1)
        board = EventAccumulator("run").Reload()
        job.rank(0).kill()
        job.end(1)
    assert board.Tensors("train/episodes")[-1].step > 48
    solo.train(out="run", resume=True, steps=48)
    steps = [point.step for point in board.Reload().Tensors("train/episodes")]
    assert steps[-1] == 48 and steps == sorted(steps)


def test_a_borrowed_ppo_replay_has_the_actions_that_the_env_got(solo):
    solo.train(toys.Walk, out="old", **{**SHORT_PPO, "log_std_init": 1})
    solo.train(toys.Walk, out="new", replay_from="old", **COLLECT)
    drawn = replay("old")["action"]
    assert abs(drawn).max() > 1
    assert np.array_equal(replay("new")["action"][: len(drawn)], drawn.clip(-1, 1))


def test_a_replay_without_masks_is_not_borrowed_for_an_env_with_them(solo):
    solo.train(lambda: toys.Spaced(toys.box(1), toys.Masked.action_space), out="old", **COLLECT)
    with pytest.raises(paramserver.InputError, match="replay in old has none"):
        solo.train(toys.Masked, replay_from="old", **COLLECT)


def test_a_changed_env_learns_from_its_own_steps_and_the_old_ones_are_kept(solo, capsys):
    def rewards(**change):
        solo.train(out="run", resume=True, **change)
        return dict(zip(*np.unique(replay("run")["reward"], return_counts=True), strict=True))

    solo.train(toys.Paid, out="run", **COLLECT | {"steps": 320})
    assert rewards(steps=400, max_episode_steps=4) == {1: 400}
    assert rewards(steps=480, env_kwargs={"pay": 2}) == {2: 80}
    kept = re.search(r"--replay-from (\S+)", capsys.readouterr().err)[1]
    assert rewards(steps=560, replay_from=kept) == {1: 400, 2: 160}
    assert rewards(steps=640, replay_from=kept) == {1: 400, 2: 240}
    assert rewards(steps=720, env_kwargs={"pay": 3}, replay_from="run") == {1: 400, 2: 240, 3: 80}


def test_an_edit_of_the_env_sets_the_replay_aside_unless_it_mends_a_failure(solo):
    def env(pay, fails_at=None):
        class Edited(toys.Paid):
            steps = 0

            def step(self, action):
                self.steps, self.pay = self.steps + 1, pay
                assert self.steps != fails_at
                return super().step(action)

        return Edited

    with pytest.raises(paramserver.RunError):
        solo.train(env(1, fails_at=200), out="run", envs_per_explorer=1, **COLLECT)
    assert solo.train(env(1), out="run", resume=True).summary["replay_size"] == 300
    solo.train(env(2), out="run", resume=True, steps=400)
    assert replay("run")["reward"].tolist() == [2] * 100


def test_a_run_of_version_1_keeps_its_shapes_and_goes_on_with_its_masks_obeyed(solo):
    # Its image was flattened, and the mask in its observation was only an input.
    shutil.copytree(TESTS / "stored/misread-1", "run")
    expected = json.loads(Path("run/expected.json").read_text())
    seen = {"picture": np.full((1, 16, 16), 0.5), "action_mask": expected["mask"]}
    assert not expected["mask"][expected["action"]]
    assert paramserver.load("run").act(seen) == expected["action"]
    assert solo.evaluate("run", episodes=2).returns == expected["returns"]
    assert solo.train("toys:Misread", init_from="run", **COLLECT | {"net_arch": [4]}).summary
    solo.train("toys:Misread", out="new", replay_from="run", **COLLECT)
    assert (replay("new")["mask"][:32] == replay("run")["vector"][:, :4]).all()
    assert solo.train(out="run", resume=True).summary["relaunches"] == 0
    solo.train(out="run", resume=True, steps=128, action_noise="parameter")
    rows = replay("run")
    assert rows["vector"].shape == (128, 260) and (rows["mask"] == rows["vector"][:, :4]).all()
    assert (stored("normalize_rewards"), stored("max_relaunches")) == (False, 3)


def test_a_live_folder_outlasts_a_copy_by_hard_links_and_a_stale_handle(monkeypatch):
    folder = RunFolder("run")
    folder.claim(print, lambda: None)
    shutil.copytree("run", "backup", copy_function=os.link)
    folder.write("first", b"")
    failures, read = [OSError(errno.ESTALE, "Stale file handle")], Path.read_bytes

    def read_bytes(path):
        if failures:
            raise failures.pop()
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    folder.write("second", b"")
    folder.release()
    assert not failures and sorted(os.listdir("run")) == ["first", "second"]


def test_resuming_a_copy_by_hard_links_leaves_its_original_alone(solo):
    solo.train(toys.Paid, out="run", **SCORED)
    shutil.copytree("run", "copy", copy_function=os.link)
    before = contents("run")
    solo.train(out="copy", resume=True, steps=400)
    assert contents("run") == before
