"""The choice of cards, on a stand-in for the CUDA driver. No test here needs a GPU."""

import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

import paramserver
from learner.algorithms import tqc
from learner.kernels import xla_forms
from learner.updates import cards, devices

from helpers.commands import run, train_command
from helpers.short_runs import COLLECT, SHORT
from helpers.testbeds import require

# It shows the cards of CUDA_VISIBLE_DEVICES, or else four.
DRIVER = r"""
#include <stdlib.h>
#include <string.h>
static const char *shown(void) { return getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2,3"; }
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = (strlen(shown()) + 1) / 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = shown()[2 * index]; return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, device, 16); return 0; }
"""
# Each learner notes the card that JAX was told to use.
SPY = """
import os

def initialize():
    import jax
    with open("cards", "a") as file:
        print(jax.config.values["jax_cuda_visible_devices"], file=file)
"""


@pytest.fixture
def driver():
    """The environment of a host with the driver, and with a plugin for JAX."""
    require("cc")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-x", "c", "-o", "libcuda.so.1", "-"],
        input=DRIVER.encode(),
        check=True,
    )
    Path("plugins/jax_plugins").mkdir(parents=True)
    Path("plugins/jax_plugins/spy.py").write_text(SPY)
    paths = f"{Path('plugins').absolute()}:{Path(__file__).parents[1]}"
    return {"LD_LIBRARY_PATH": str(Path.cwd()), "PYTHONPATH": paths}


@pytest.mark.ranks
def test_seeds_spread_over_the_cards(driver):
    run([*train_command("toys:Walk", **COLLECT, parallel=3), "--seeds", 0, 1, 2], env=driver)
    assert sorted(Path("cards").read_text().split()) == ["0", "1", "2"]


@pytest.mark.ranks
def test_two_learners_on_one_card_are_refused(driver):
    large = {**SHORT, "net_arch": [256, 256], "batch_size": 128, "learners": 2, "explorers": 1}
    job = run(train_command("toys:Walk", **large), 2, env=driver | {"CUDA_VISIBLE_DEVICES": "3"})
    assert "the learners 0 and 1 would share one GPU" in job.err


def test_learners_that_were_each_given_their_own_card_are_not():
    assert cards.require_distinct(["a", "b", None, None], ["host"] * 4) is None


@pytest.mark.parametrize(
    ("count", "device", "before", "expected"),
    [
        (1, "auto", 0, [0, 0]),
        (2, "auto", 0, [0, 1]),
        (4, "cuda", 2, [2, 3]),
        (4, "auto", 6, [2, 3]),
        (3, "cuda:1", 2, [1, 2]),
        (2, "cuda:5", 0, [5, 6]),
    ],
)
def test_each_learner_of_a_host_takes_the_next_card(monkeypatch, count, device, before, expected):
    monkeypatch.setattr(cards, "visible", lambda: tuple("abcd"[:count]))
    assert [cards.choose(device, before, neighbours) for neighbours in (0, 1)] == expected


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_card_that_is_out_of_memory_is_not_said_to_be_missing(monkeypatch, device):
    def fail(*_, **__):
        raise RuntimeError("Unable to initialize backend 'cuda': CUDA_ERROR_OUT_OF_MEMORY")

    monkeypatch.setattr(cards, "visible", lambda: ("a",))
    monkeypatch.setattr(jax, "default_backend", fail)
    monkeypatch.setattr(jax, "local_devices", fail)
    with pytest.raises(paramserver.RunError, match="CUDA_ERROR_OUT_OF_MEMORY") as caught:
        devices.local(device, 0)
    assert "finds no GPU" not in str(caught.value)


def test_the_forms_for_a_gpu_agree_with_those_for_a_cpu_and_have_no_loop(monkeypatch):
    rng = np.random.default_rng(0)
    shapes = (2, 5, 6, 8), (2, 2, 8, 3), (2, 4, 25), (37,)
    arrays = [rng.uniform(size=shape).astype(np.float32) for shape in shapes]

    def total(cells, w, quantiles, terms):
        atoms = jax.lax.stop_gradient(tqc.truncated(quantiles, 4))
        parts = [xla_forms.correlate(jax.numpy, cells, w), xla_forms.elementwise(abs, terms)]
        parts += [tqc.quantile_huber_loss(quantiles, atoms, 1.0)]
        parts += [xla_forms.discounted_sums(terms, terms[::-1])]
        return sum((part**2).sum() for part in parts), parts

    found = []
    for is_cpu in (True, False):
        monkeypatch.setattr(xla_forms, "is_cpu", lambda is_cpu=is_cpu: is_cpu)
        function = jax.jit(jax.grad(total, range(4), has_aux=True))
        assert ("stablehlo.while" in function.lower(*arrays).as_text()) == is_cpu
        found.append(jax.tree.leaves(function(*arrays)))
    for on_cpu, on_gpu in zip(*found, strict=True):
        np.testing.assert_allclose(on_gpu, on_cpu, rtol=1e-4)


def test_no_learner_waits_for_anothers_compiler_and_a_deterministic_run_has_such_kernels():
    assert devices.compiler_options("gpu", False) == {"xla_gpu_shard_autotuning": False}
    options = devices.compiler_options("gpu", deterministic=True)
    assert options["xla_gpu_deterministic_ops"] and not options["xla_gpu_shard_autotuning"]
    # XLA checks the names of all options, whichever device it compiles for.
    assert jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2
    with pytest.raises(jax.errors.JaxRuntimeError):
        jax.jit(lambda x: x + 1, compiler_options={"xla_gpu_misspelt": True})(1)
