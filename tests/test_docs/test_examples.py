"""The examples, the notebook, and other libraries that take our policy or our types."""

import inspect
import json
import re
import shutil
import sys
from pathlib import Path

import gymnasium
import nbformat
import pytest
from nbclient import NotebookClient

import paramserver
from paramserver.core.config.declarations import FIELDS

from helpers import testbeds
from helpers.commands import BIN, COMMAND, ROOT, run
from helpers.short_runs import COLLECT

pytestmark = pytest.mark.ranks


def example(name, **options):
    return run([sys.executable, ROOT / "examples" / name], **options).out


def test_the_curriculum_leads_to_the_full_task():
    said = example("curriculum.py")
    assert int(re.search(r"Success in (\d+)%", said)[1]) > 70 and "reached the goal" in said


def test_demonstrations_get_the_car_up_the_hill(optimising):
    # A car that never arrives earns 0 at best.
    assert float(re.search(r"000 steps: (\S+)", example("demos.py"))[1]) > 50


@pytest.mark.parametrize("name", ["battery:Battery", "heating:House", "stock:Shop"])
def test_the_defaults_come_near_the_rule_of_a_problem_in_natural_units(trainer, monkeypatch, name):
    monkeypatch.syspath_prepend(ROOT / "examples")
    out = trainer.train(name, algo="ppo", steps=60_000, deterministic=True, eval_every=0).out
    rule = name.split(":")[0] + ":rule"
    ours, rule, random = (
        trainer.evaluate(x, name, episodes=5).mean_return for x in (out, rule, "random")
    )
    assert random < rule and (ours - random) / (rule - random) > 0.9


def test_a_simpy_model_learns_to_beat_its_rule(optimising):
    assert float(re.search(r"saves (\S+) euros", example("call_centre.py"))[1]) > 30


def test_an_fmu_learns_to_beat_its_thermostat(optimising):
    run([BIN / "pythonfmu", "build", "-f", ROOT / "examples/fmu/room_model.py"])
    assert float(re.search(r"is (\S+) degrees nearer", example("fmu/room.py"))[1]) > 0.5


def test_a_fortran_program_learns_to_beat_its_rule(optimising):
    testbeds.require("gfortran")
    shutil.copytree(ROOT / "examples/reservoir", ".", dirs_exist_ok=True)
    run(["gfortran", "-O2", "reservoir.f90", "-o", "reservoir"])
    run([*COMMAND, "train", "--config", "reservoir.toml", "--effort", "low", "--out", "run"])
    words = [*COMMAND, "compare", "run", "--baseline", "reservoir_rule:rule", "--json"]
    assert json.loads(run(words).out)[0]["verdict"] == "better"


@pytest.mark.parametrize("name", ["kiln/kiln.c", "rod/rod.c", "reservoir/reservoir.f90"])
def test_few_lines_join_a_solver(name):
    lines = (ROOT / "examples" / name).read_text().splitlines()
    assert 5 < sum(bool(re.search(r"\sbridge( \*/)?$", line)) for line in lines) <= 15


def test_attention_finds_the_most_urgent_entity(optimising):
    # The middle of the open calls misses it by about 2.6 km.
    assert float(re.search(r"call by (\S+) km", example("entities.py"))[1]) < 1.2


def test_munchausen_dqn_balances_the_pole():
    assert float(re.search(r"return is (\d+)", example("munchausen.py"))[1]) > 400


def test_weights_and_biases_gets_the_run_offline():
    folders = dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), ".")
    example("wandb_logging.py", env={**folders, "WANDB_ERROR_REPORTING": "false"})
    (log,) = Path("wandb").glob("offline-run-*/*.wandb")
    assert b"eval/mean_return" in log.read_bytes() and b"episode_return" in log.read_bytes()


def test_self_play_learns_to_beat_random_moves_and_seldom_loses_to_perfect_ones(optimising):
    said = run([sys.executable, ROOT / "examples/self_play.py", 120_000]).out
    assert float(re.search(r"moves: (\S+)", said)[1]) > 0.6
    assert int(re.search(r"perfect play: (\d+)", said)[1]) < 30


def test_a_notebook_defines_an_env_trains_with_a_bar_and_plots(optimising):
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", 4)
    NotebookClient(notebook, timeout=150).execute()
    _, training, plot, acting = (c.outputs for c in notebook.cells if c.cell_type == "code")
    text = "".join(output.get("text", "") for output in training)
    assert "100%|" in text and text.count("Finished") == 2
    assert ["image/png" in output["data"] for output in plot] == [True]
    cold, _, hot = map(float, re.findall(r"\[ ?([\d.e+-]+) *\]", acting[0]["data"]["text/plain"]))
    assert cold > 1 > hot


@pytest.mark.parametrize("frames", [1, 3])
def test_stable_baselines3_scores_our_policy(solo, frames):
    testbeds.require(module="stable_baselines3")
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import DummyVecEnv

    policy = solo.train("Pendulum-v1", frame_stack=frames, **COLLECT).policy
    ours = solo.evaluate(policy, "Pendulum-v1", episodes=1)
    theirs = DummyVecEnv([lambda: Monitor(gymnasium.make("Pendulum-v1"))] * 2)
    theirs.seed(ours.seeds[0])
    returns, _ = evaluate_policy(policy, theirs, 4, return_episode_rewards=True)
    assert len(returns) == 4 and returns[0] == pytest.approx(ours.returns[0], rel=1e-3)


def test_editors_and_notebooks_see_every_setting():
    for train in (paramserver.train, paramserver.LocalCluster().train):
        assert set(inspect.signature(train).parameters) == {"config", *FIELDS}


def test_a_type_checker_finds_a_misspelt_setting():
    testbeds.require(module="mypy")
    Path("mine.py").write_text(
        "import paramserver\n"
        "paramserver.train('a', learning_rate=[1e-3, 0], steps=1e6, net_arch=(8,)).policy.act(0)\n"
        "paramserver.train('a', batchsize=3)\n"
    )
    check = [sys.executable, "-m", "mypy", "--follow-imports=silent", "mine.py"]
    said = run([*check, "--cache-dir", ROOT / ".mypy_cache/user"], 1, env={"MYPYPATH": ROOT}).out
    assert 'did you mean "batch_size"' in said and "Found 1 error" in said
