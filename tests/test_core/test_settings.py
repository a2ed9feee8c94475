"""Settings as people really type and save them."""

import os
import re
import runpy
import shlex
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import paramserver
from learner.algorithms import ALGORITHMS
from paramserver import presets
from paramserver.api import explorers_for, with_spare_ranks
from paramserver.cli import flags
from paramserver.client import requests
from paramserver.core.config import hints, settings, toml_file
from paramserver.core.config.declarations import FIELDS, having
from paramserver.core.config.traits import Trait
from paramserver.core.system import resources

import toys
from helpers.commands import COMMAND, ROOT, run
from helpers.short_runs import COLLECT

CLEAN = 'env = "Pendulum-v1"\nalgo = "td3"\nsteps = 1000000\nbatch_size = 64\nnet_arch = [8, 8]\n'
PARSED = {"env": "Pendulum-v1", "algo": "td3", "steps": 10**6, "batch_size": 64, "net_arch": (8, 8)}


def read(data):
    Path("run.toml").write_bytes(data)
    return toml_file.read(Path("run.toml"))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace("1000000", "1e6"),
        CLEAN.replace("1000000", '"1e6"'),
        CLEAN.replace("batch_size", "batch-size"),
        CLEAN.replace("td3", "TD3").replace("steps", "Steps"),
        CLEAN.replace("[8, 8]", '"8, 8"').replace("v1", "v1 "),
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(text):
    assert read(text.encode()) == PARSED


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        (b"env = Pendulum-v1", "line 1.*quotes"),
        (b"steps = 2.5", "steps in run.toml must be a whole number"),
        (b"steps = true", "steps in run.toml must be"),
        (b"gama = 0.9", "Did you mean gamma"),
        (b"batch_size = 1\nbatch-size = 2", "given twice"),
        (b"[train]\nsteps = 5", "settings are flat"),
        (b"n_steps = 5", "n_step for n-step returns, or rollout_steps"),
        (b'learning_rate = "0,001"', "decimal point"),
        (b"updates_per_step = [2, 1]", r"\[low, high\]"),
        (b"gamma = nan", "gamma in run.toml must be auto, or a number"),
        (b"format_version = 4", "Upgrade"),
        (b'format_version = "3"', "Write a whole number"),
        (b"#" * (toml_file.MAX_BYTES + 1), "over the limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_gets_its_cause(data, message):
    with pytest.raises(paramserver.InputError, match=message):
        read(data)


def from_flags(*words):
    options = flags.parse(["train", *words])
    return settings.parse({name: options[name] for name in FIELDS})


def test_flags_and_keywords_mean_the_same():
    words = shlex.split("--env Pendulum-v1 --algo TD3 --steps 1e6 --batch_size=64 --net-arch 8 8")
    assert from_flags(*words) == PARSED
    assert (
        settings.parse({**PARSED, "steps": np.int64(1e6), "net_arch": np.array([8, 8])}) == PARSED
    )
    assert from_flags(
        "--stop-at-return", "-1e3", "--her", "--no-layer-norm", "--resume", "false"
    ) == {
        "stop_at_return": -1000,
        "her": True,
        "layer_norm": False,
        "resume": False,
    }
    assert from_flags("--net-arch", "4", "--net-arch", "8", "8") == {"net_arch": (8, 8)}
    kwargs = {"env_kwargs": {"size": 5, "name": "a b", "on": True}}
    assert from_flags("--env-kwargs", "size=5", "name=a b", "on=True") == kwargs
    assert from_flags("--env-kwargs", '{"size": 5, "name": "a b", "on": true}') == kwargs


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"algo": "sac", "n_epochs": 3}, "sac would ignore n_epochs.*ppo"),
        ({"buffer_size": 1e12}, r"need [\d,.]+ GiB.*A buffer_size of \d+ fits"),
        ({"out": "/proc/none/run"}, "cannot write to /proc/none/run"),
        ({"init_from": "nowhere"}, "nowhere has none"),
    ],
)
def test_a_job_that_is_refused_writes_nothing(cluster, given, message):
    with pytest.raises(paramserver.InputError, match=message):
        cluster.train(toys.Walk, **given)
    assert not Path("runs").exists()


@pytest.mark.ranks
def test_limits_follow_the_allocation(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2048")
    assert (resources.cores(), resources.ram()) == (1, 2 * 2**30)
    job = run([*COMMAND, "train", "--env", "toys:Blink", "--buffer-size", "2e7"], 2)
    assert "may use 2.0 GiB" in job.err


def test_the_size_of_the_replay_counts_its_masks(solo):
    class Wide(toys.Paid):
        action_space = gymnasium.spaces.Discrete(5000)

        def action_masks(self):
            return np.ones(5000)

    # Two masks of 5,000 bytes, and 54 bytes of all else.
    with pytest.raises(paramserver.InputError, match=r"need 9,363.5 GiB"):
        solo.train(Wide, algo="dqn", buffer_size=1e9, net_arch=[4])


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("policy", "net_arch"),
        ("eval_freq", "Use eval_every"),
        ("target_update_interval", "Use tau"),
        ("noise_type", "Use action_noise"),
        ("reward_scale", "scales rewards"),
        ("normalize", "normalize_observations"),
        ("verbose", "unless quiet is set"),
        ("tensorboard_log", "Use out"),
        ("exploration_fraction", "noise_scale"),
        ("use_sde", "ornstein-uhlenbeck"),
        ("num-envs", "envs_per_explorer"),
        ("total_timestep", "Use steps"),
        ("reward_clip", "--help lists"),
        ("noise_theta", "--help lists"),
    ],
)
def test_another_librarys_keyword_gets_its_counterpart_and_no_unrelated_guess(name, advice):
    with pytest.raises(paramserver.InputError, match=advice) as refusal:
        settings.parse({name: 1})
    assert "Did you mean" not in str(refusal.value)


def test_each_hint_names_only_settings_that_exist():
    named = set(re.findall(r"(?<![/\w])[a-z]+_[a-z_]+", " ".join(hints.ELSEWHERE.values())))
    assert len(named) > 15 and named <= FIELDS.keys()
    assert not hints.ELSEWHERE.keys() & FIELDS.keys()


def test_limits_follow_the_control_group(monkeypatch, tmp_path):
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "cgroup")
    (tmp_path / "job/step").mkdir(parents=True)
    files = {"cgroup": "0::/job/step", "job/step/memory.max": "max", "job/memory.max": "1000"}
    for name, text in {**files, "job/step/cpu.max": "50000 100000"}.items():
        (tmp_path / name).write_text(text)
    assert (resources.cores(), resources.ram()) == (1, 1000)


def test_every_preset_is_valid():
    for patterns in presets.table():
        preset = requests.training({"env": patterns.split()[0].replace("*", "x")}).request.preset
        shared = {name: value for name, value in preset.items() if name not in ALGORITHMS}
        assert preset and settings.parse(shared).keys() == shared.keys()
        for algo in preset.keys() & ALGORITHMS.keys():
            own = settings.parse(preset[algo]).keys() & set(having(Trait.PER_ALGORITHM))
            assert own <= ALGORITHMS[algo].defaults.keys()


def test_the_manuals_page_of_settings_is_current():
    page = runpy.run_path(ROOT / "docs/make_settings.py")["page"]
    assert page() == (ROOT / "docs/settings.md").read_text()


@pytest.mark.parametrize(
    ("cores", "given", "explorers", "spare"),
    [(8, {}, 8, 1), (8, {"learners": 2}, 8, 2), (64, {}, 32, 0), (1, {}, 1, 0)],
)
def test_spare_ranks_share_the_cores_of_the_learners(cores, given, explorers, spare):
    task = requests.training({"env": "Pendulum-v1", **given})
    assert explorers_for(task, cores) == explorers
    assert with_spare_ranks(task, cores).request.job.spare == spare


@pytest.mark.ranks
def test_a_spare_rank_builds_an_env_only_where_learners_wait_for_rounds(monkeypatch):
    def marking():
        Path(f"built-by-{os.getpid()}").touch()
        return toys.Masked()

    monkeypatch.setattr(resources, "cores", lambda: 2)
    with paramserver.LocalCluster() as cluster:
        cluster.train(toys.Masked, out="run", **COLLECT)
        assert len(cluster.train(out="run", resume=True, steps=400).summary["explorers"]) == 1
        assert len(cluster.train(config="run/config.toml").summary["explorers"]) == 1
        for given, count in ((COLLECT, 1), ({"n_epochs": 1, "steps": 64}, 2), (COLLECT, 1)):
            explorers = cluster.train(marking, **given).summary["explorers"]
            assert len([one for one in explorers if one["env_steps"]]) == len(explorers) == count
            assert len([mark.unlink() for mark in Path().glob("built-by-*")]) == count
