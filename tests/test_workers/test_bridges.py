"""Simulators that own their loop: callbacks in Python, and programs."""

import contextlib
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces

import paramserver
from paramserver.core import env_slot
from paramserver.core.bridges import spaces as written

import bridged
from helpers.commands import COMMAND, Job, mpiexec, run, train_command, until
from helpers.run_files import replay
from helpers.short_runs import COLLECT, SHORT, SHORT_PPO

BRIDGES = [bridged.callback, bridged.program, bridged.persistent]
NUDGE = np.array([0.5], np.float32)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


def play(env, steps=6):
    with env:
        env.reset(seed=1)
        return [env.step(NUDGE) for _ in range(steps)]


def with_timeout(make, *arguments, seconds):
    with env_slot.building(env_slot.EnvSlot(0, False), seconds):
        return make(*arguments)


@pytest.mark.parametrize("env", BRIDGES)
def test_a_bridge_trains_and_resumes_exactly_as_the_same_model_in_gymnasium(solo, env, scratch):
    given = {**SHORT, "steps": 120, "learning_starts": 20, "updates_per_step": 1}
    given |= {"deterministic": True, "envs_per_explorer": 2, "controller": bridged.rule}
    given |= {"eval_every": 0, "eval_episodes": None}
    solo.train(bridged.Plain, out="plain", log_info="far", **given)

    def stop(event):
        if event.kind == "episode":
            event.run.stop()

    stopped = solo.train(env, out="run", log_info="far", callback=stop, **given).summary
    resumed = solo.train(out="run", resume=True, unset=["callback"]).summary
    assert stopped["env_steps"] % 12 and stopped["env_steps"] < 120 <= resumed["env_steps"]
    np.testing.assert_equal(replay("run"), replay("plain"))
    assert Path("run/policy.msgpack").read_bytes() == Path("plain/policy.msgpack").read_bytes()
    ours, theirs = (solo.evaluate(run, episodes=3) for run in ("run", "plain"))
    assert ours == theirs and "far/sum" in ours.info


@pytest.mark.parametrize("env", BRIDGES)
@pytest.mark.parametrize("given", [{"controller": bridged.rule}, {"isolate_envs": True}])
def test_envs_that_step_at_the_same_time_give_true_transitions(solo, env, given):
    given = {**COLLECT, **given, "steps": 100, "envs_per_explorer": 3, "max_episode_steps": 5}
    rows = replay(solo.train(env, **given).out)
    (x, t), after = rows["vector"].T, rows["next_vector"].T
    assert len(x) in (100, 101, 102) and set(rows["env"]) == {0, 1, 2}
    assert after[0] == pytest.approx(x + 0.2 * rows["action"][:, 0], abs=1e-6)
    assert rows["reward"] == pytest.approx(-abs(after[0]), abs=1e-6)
    assert (rows["step"] == t).all() and (rows["truncated"] == (t == 4)).all()


@pytest.mark.parametrize("given", [COLLECT, {**SHORT_PPO, "rollout_steps": 50}])
def test_a_slow_env_does_not_hold_up_the_others(solo, given):
    given = {**given, "steps": 150, "envs_per_explorer": 3, "env_kwargs": {"sleeps": [1, 0, 0]}}
    result = solo.train(bridged.callback, **given | {"eval_every": 0, "eval_episodes": None})
    steps = np.bincount(replay(result.out)["env"])
    assert steps.sum() == result.summary["env_steps"] == 150 and 1 <= steps[0] < 25


def test_an_abandoned_episode_is_unwound_and_leaves_no_thread():
    unwound, threads = [], threading.active_count()

    def simulate(decide, seed):
        try:
            while True:
                try:
                    decide([0, 0], 0)
                except Exception:
                    unwound.append("swallowed")
        finally:
            unwound.append(seed)

    with paramserver.CallbackEnv(simulate, *bridged.SPACES) as env:
        for seed in (1, 2):
            env.reset(seed=seed)
            env.step(NUDGE)
        assert unwound == [1]
    assert unwound == [1, 2] and threading.active_count() <= threads


def explodes(decide, seed):
    decide([0, 0], 0)
    raise ArithmeticError("the boiler burst")


def explodes_late(decide, seed):
    decide([0, 0], 0)
    decide([0, 0], 0, terminated=True)
    raise ArithmeticError("the boiler burst")


@pytest.mark.parametrize("simulate", [explodes, explodes_late])
def test_a_callbacks_exception_keeps_its_traceback(simulate):
    with pytest.raises(ArithmeticError, match="boiler") as caught:
        play(paramserver.CallbackEnv(simulate, *bridged.SPACES), steps=1)
    assert traceback.extract_tb(caught.tb)[-1].name == simulate.__name__


def test_a_callback_that_breaks_the_protocol_is_named():
    release = threading.Event()

    def stuck(decide, seed):
        release.wait()

    for simulate, message in {
        stuck: r"(?s)did not call decide within env_timeout \(2 s\).*in stuck",
        lambda decide, seed: decide([0, 0], 0): "returned in the middle of its episode",
        lambda decide, seed: decide([0, 0], 0, terminated=True): "before the first action",
    }.items():
        seconds = 2 if simulate is stuck else 60
        env = with_timeout(paramserver.CallbackEnv, simulate, *bridged.SPACES, seconds=seconds)
        with pytest.raises(paramserver.RunError, match=message):
            play(env)
    release.set()


@pytest.mark.parametrize(
    ("quirk", "message"),
    [
        ("exit", "exited with 3 before it ended its episode"),
        ("crash", "died of Killed"),
        ("short", "wrote a wrong line, '0 1 2': it has 3 numbers, and needs the status"),
        ("text", "it may hold only numbers"),
        ("status", "its status must be 0"),
        ("nan", "must be finite"),
        ("twice", "several lines for one action"),
        ("unended", r"did not end its line within env_timeout \(2 s\)"),
        ("hang", "wrote no next line"),
        ("silent", "never connected"),
    ],
)
def test_a_faulty_program_is_named_with_the_end_of_its_log(quirk, message):
    before = set(psutil.Process().children(recursive=True))
    seconds = 2 if quirk in ("unended", "hang", "silent") else 60
    with pytest.raises(paramserver.RunError, match=message) as caught:
        play(with_timeout(bridged.program, quirk, seconds=seconds))
    text = str(caught.value)
    assert quirk == "silent" or text.endswith(f"the solver's last words, on {quirk}")
    assert Path(re.search(r"Its log (\S+)", text)[1]).exists()
    assert set(psutil.Process().children(recursive=True)) <= before


def test_two_ranks_that_both_take_themselves_for_the_first_are_found():
    one = '{ echo 0 0 0 0; while read action <&3; do echo 0 0 0 0; done; } > "$O" 3< "$A"'
    both = f"O=$PARAMSERVER_OBSERVATIONS A=$PARAMSERVER_ACTIONS; {one} & {one} & wait"
    with pytest.raises(paramserver.RunError, match="Let one rank alone open the pipes"):
        play(paramserver.ProgramEnv(["sh", "-c", both], *bridged.SPACES), steps=10_000)


def test_a_program_may_finish_its_work_and_leaves_no_scratch_files():
    script = """
        echo "$TMPDIR" > "$0.tmp"; touch "$TMPDIR/junk"
        exec > "$PARAMSERVER_OBSERVATIONS" < "$PARAMSERVER_ACTIONS"
        echo 0 0 0 0; read action; echo 1 0 0 0; sleep 1.5; touch "$0"
    """
    play(paramserver.ProgramEnv(["sh", "-c", script, Path("done").absolute()], *bridged.SPACES), 1)
    assert Path("done").exists() and not Path(Path("done.tmp").read_text().strip()).exists()


def test_training_goes_on_while_its_explorer_plays_an_evaluations_episode(solo):
    def make():
        def simulate(decide, seed):
            deadline = time.monotonic() + 60
            while paramserver.env_slot().evaluation and time.monotonic() < deadline:
                decide([0, 0], 0)
                time.sleep(0.005)
                deadline = -1 if Path("trained").exists() else deadline
            decide([0, 0], 0)
            decide([0, 0], float(deadline == -1), terminated=True)

        return paramserver.CallbackEnv(simulate, *bridged.SPACES)

    def note(event):
        if event.env_steps >= 50:
            Path("trained").touch()

    given = {**COLLECT, "steps": 60, "envs_per_explorer": 2, "eval_every": 10**6}
    summary = solo.train(
        make, callback=note, **given | {"updates_per_step": 1, "learning_starts": 10}
    ).summary
    assert summary["learning"]["random_return"] == 1  # They play first, and saw the training.


def test_no_shell_reads_the_command_and_each_copy_has_its_own_folder(scratch):
    Path("case").mkdir()
    Path("mesh").write_text("7")
    Path("case/mesh").symlink_to("../mesh")
    Path("case/solver").write_text(
        '#!/bin/sh\necho "$1" >> mine\n'
        'echo "0, 0, $(cat mesh).0D0, $(wc -c < mine)" > "$PARAMSERVER_OBSERVATIONS"\nsleep 99'
    )
    Path("case/solver").chmod(0o755)
    command = ["./solver", "$(touch x); `y` *"]
    envs = [paramserver.ProgramEnv(command, *bridged.SPACES, folder="case") for _ in range(2)]
    assert [env.reset()[0].tolist() for env in (*envs, envs[0])] == [[7, 18], [7, 18], [7, 36]]
    for env in envs:
        env.close()
    assert sorted(os.listdir("case")) == ["mesh", "solver"] and not os.listdir(scratch)
    with pytest.raises(paramserver.RunError, match="could not be started: No such file"):
        play(paramserver.ProgramEnv(["./missing"], *bridged.SPACES))


def test_a_persistent_program_starts_again_only_after_an_abandoned_episode():
    def solvers():
        found = psutil.Process().children(recursive=True)
        return {one.pid for one in found if "persistent" in one.cmdline()}

    with bridged.persistent() as env:
        first, before = env.reset(seed=5)[0], solvers()
        for _ in range(6):
            env.step(NUDGE)
        assert (env.reset(seed=5)[0] == first).all() and solvers() == before
        assert (env.reset(seed=5)[0] == first).all() and len(solvers() - before) == 1


@pytest.mark.parametrize("given", [{}, {"envs_per_explorer": 2}, {"isolate_envs": True}])
def test_a_program_that_hangs_is_restarted(solo, capsys, given):
    kwargs = {"quirk": "once", "mark": str(Path("hung").absolute())}
    given = {**COLLECT, **given, "steps": 30, "env_timeout": 3, "max_env_restarts": 1}
    summary = solo.train(bridged.program, env_kwargs=kwargs, **given).summary
    assert summary["status"] == "finished" and summary["env_restarts"] >= 1
    assert "wrote no next line within env_timeout (3 s)" in capsys.readouterr().err


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("launcher", "victim", "envs"),
    [([], "job", 2), ([], "all", 2), (mpiexec(2), "explorer", 1), (mpiexec(2), "learner", 2)],
)
def test_no_process_of_a_program_outlives_the_job(launcher, victim, envs, scratch):
    kwargs = {"quirk": "children", "mark": str(Path("forked").absolute())}
    given = {**COLLECT, "env_kwargs": kwargs, "explorers": 1, "envs_per_explorer": envs}
    with Job(train_command("bridged:program", launcher, **given)) as job:
        until(Path("forked").exists)
        if victim == "job":
            job.process.send_signal(signal.SIGINT)
        elif victim == "all":  # As a scheduler does. The launcher passes no signal on.
            for process in (one for one in job.processes() if "mpiexec" not in one.name()):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.terminate()
        else:
            job.rank(int(victim == "explorer")).kill()
        job.end(None if launcher else 75)
    assert not list(scratch.glob("paramserver-program-*"))


@pytest.mark.ranks
def test_a_config_describes_a_program_for_check_and_for_train():
    shutil.copy(bridged.walk_program.__file__, "walk.py")
    Path("walk.toml").write_text(
        'env = "paramserver:ProgramEnv"\n[env_kwargs]\n'
        f'command = ["{sys.executable}", "-IS", "{Path("walk.py").absolute()}", "persistent"]\n'
        "observation_space = { low = -1, high = 1, shape = 2 }\naction_space = [-1, 1]\n"
        'info = ["far"]\npersistent = true\n'
    )
    said = run([*COMMAND, "check", "--config", "walk.toml"]).out
    assert "after 6 steps on average" in said and "Info         far" in said
    assert "outside Box(-1, 1, (2,), float64)" in said and not Path("runs").exists()
    run([*COMMAND, "train", "--config", "walk.toml", "--steps", 12, "--out", "run"])
    assert "over 3 episodes" in run([*COMMAND, "eval", "run", "--episodes", 3]).out


@pytest.mark.parametrize(
    ("given", "space"),
    [
        (3, spaces.Discrete(3)),
        ([0, 9], spaces.Box(0, 9, (1,), np.float64)),
        ([[0, 1], [0, 2], [0, 3]], spaces.Box(0, np.array([1.0, 2, 3]), dtype=np.float64)),
        ([[0, 0, 0], [1, 2, 3]], spaces.Box(0, np.array([1.0, 2, 3]), dtype=np.float64)),
        ({"low": 0, "high": [1, 2]}, spaces.Box(0, np.array([1.0, 2]), dtype=np.float64)),
        ({"low": 0, "high": 1, "shape": [2, 3]}, spaces.Box(0, 1, (2, 3), np.float64)),
    ],
)
def test_a_space_may_be_written_as_its_bounds_or_its_count(given, space):
    assert written.parse("action_space", given) == space


@pytest.mark.parametrize("given", [[[0, 1], [2, 3]], [1, 0], [1, 2, 3], 0, "two", {"low": 0}, None])
def test_an_unclear_space_is_refused(given):
    with pytest.raises(paramserver.InputError, match=r"action_space is .* no clear space"):
        written.parse("action_space", given)


def test_a_line_holds_the_parts_of_a_space_in_its_own_order():
    parts = [("b", spaces.Discrete(3, start=1)), ("a", gymnasium.spaces.Box(0, 9, (2, 1)))]
    space = spaces.Tuple([spaces.Dict(parts), spaces.MultiBinary(2)])
    value = written.from_numbers(space, [2.0, 0.5, 7.0, 1.0, 0.0])
    assert value in space and value[0]["b"] == 2 and value[0]["a"].tolist() == [[0.5], [7]]
    assert " ".join(map(repr, written.to_numbers(space, value))) == "2 0.5 7.0 1 0"
    with pytest.raises(ValueError, match="takes whole numbers"):
        written.from_numbers(space, [1.5, 0.0, 0.0, 0.0, 0.0])
