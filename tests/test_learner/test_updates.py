"""Devices, and several learners."""

import os
from pathlib import Path

import numpy as np
import pytest

import paramserver
from learner.kernels import library
from learner.updates import compile_cache

import toys
from helpers.commands import Job, mpiexec, run, script, train_command, until
from helpers.run_files import checkpoint, records, summary
from helpers.short_runs import COLLECT, SHORT, SHORT_PPO

# Large enough for learners to share.
SHARED = {"net_arch": [256, 256], "batch_size": 128}


def test_a_gpu_that_is_not_there_is_named(solo):
    with pytest.raises(paramserver.InputError, match=r"no GPU cuda:99.*--device cpu"):
        solo.train(toys.Walk, device="cuda:99")
    assert solo.train(toys.Walk, device="cpu", **COLLECT).summary["status"] == "finished"


@pytest.mark.parametrize(
    "settings",
    [{**SHORT, "steps": 420, "prioritized": True}, {**SHORT_PPO, "steps": 128, "n_epochs": 16}],
    ids=["sac", "ppo"],
)
@pytest.mark.ranks
def test_one_call_on_two_learners_equals_that_on_one(settings, capsys):
    settings = {**settings, **SHARED, "deterministic": True, "eval_every": 0}
    settings["precision"] = "float32"  # On some processors, auto gives a single learner bfloat16.
    with paramserver.LocalCluster(1) as cluster:
        for learners in (1, 2):
            result = cluster.train(toys.Walk, out=str(learners), learners=learners, **settings)
            assert result.summary["updates"] in (16, 32)
        assert cluster.train(out="2", resume=True, steps=1000).summary["updates"] > 32
        cluster.train(toys.Walk, out="again", learners=2, **settings)
    assert "2 learners, into" in capsys.readouterr().out
    one, two = (checkpoint(out).manifest.states[0] for out in ("1", "again"))
    for name, array in one.items():
        np.testing.assert_allclose(two[name], array, rtol=1e-3, atol=1e-5, err_msg=name)


@pytest.mark.ranks
def test_a_deterministic_run_has_the_same_bits_on_any_threads_and_nearly_so_in_plain_jax():
    settings = {**SHORT, **SHARED, "steps": 420, "deterministic": True, "precision": "float32"}
    command = train_command("toys:Walk", **settings, eval_every=0)
    ways = {"one": {"PJRT_NPROC": "1"}, "three": {"PJRT_NPROC": "3"}}
    ways["plain"] = {library.VARIABLE: library.PLAIN}
    said = {out: run([*command, "--out", out], env=env).out for out, env in ways.items()}
    assert str(library.choice()) in said["one"] and "plain JAX, since" in said["plain"]
    one, three, plain = (checkpoint(out).manifest.states[0] for out in ways)
    assert one.keys() == plain.keys() and summary("one")["updates"]
    for name, array in one.items():
        np.testing.assert_array_equal(three[name], array, err_msg=name)
        np.testing.assert_allclose(plain[name], array, rtol=1e-3, atol=1e-4, err_msg=name)


@pytest.mark.ranks
@pytest.mark.skipif(not library.supported(), reason="this processor has no kernels")
def test_learners_with_and_without_the_kernels_are_refused():
    on_rank_1 = f'[ "$PMI_RANK" = 1 ] && export {library.VARIABLE}=plain; exec "$@"'
    command = train_command("toys:Walk", **SHORT | SHARED, learners=2)
    job = run([*mpiexec(3), "sh", "-c", on_rank_1, "sh", *command], 2)
    assert "only some learners have the fused kernels" in job.err


@pytest.mark.ranks
def test_two_learners_find_new_bases_for_soap_together():
    settings = {**SHORT, **SHARED, "optimizer": "soap", "steps": 900, "eval_every": 0}
    paramserver.train(toys.Walk, out="run", learners=2, explorers=1, **settings)
    state = checkpoint("run").manifest.states[0]
    bases = [array for name, array in state.items() if "/bases/" in name]
    assert bases and summary("run")["updates"] > 32
    for basis in bases:
        identity = np.eye(len(basis))
        np.testing.assert_allclose(basis.T @ basis, identity, atol=1e-4)
        assert not np.allclose(basis, identity)


@pytest.mark.ranks
def test_rank_0_updates_alone_where_extra_learners_cannot_pay(solo, capsys):
    settings = {**SHORT_PPO, "deterministic": True}
    solo.train(toys.Walk, out="one", **settings)
    paramserver.train(toys.Walk, out="two", learners=2, explorers=1, **settings)
    assert "rank 0 updates alone. Leave learners out" in capsys.readouterr().err
    assert Path("one/policy.msgpack").read_bytes() == Path("two/policy.msgpack").read_bytes()


@pytest.mark.ranks
def test_a_signal_stops_a_job_of_two_learners_with_a_checkpoint():
    with Job(train_command("toys:Walk", **{**SHORT, **SHARED, "steps": 1e9, "learners": 2})) as job:
        until(lambda: any(record["updates"] for record in records("run")))
        job.process.terminate()
        job.end(75)
    assert checkpoint("run").manifest.parts.server.updates == summary("run")["updates"] > 0


@pytest.mark.ranks
def test_a_failing_env_ends_a_job_of_two_learners():
    # The pace lets no env get this far before some updates have ended.
    settings = {**SHORT, "steps": 1e9, "learners": 2, "env_kwargs": {"fault": "raise", "at": 600}}
    job = run(train_command("toys:Faulty", mpiexec(4), **settings | SHARED), 1)
    assert "error: rank 3 on" in job.err and summary("run")["updates"] > 0


def test_learners_that_could_not_send_each_other_a_rollout_are_refused_at_the_start():
    wide = toys.box(20_000)
    run = {**SHORT_PPO, **SHARED, "net_arch": [4], "batch_size": 256, "rollout_steps": 1024}
    with pytest.raises(paramserver.InputError, match=r"1.2 GiB, and a message holds 1 GiB"):
        paramserver.train(lambda: toys.Spaced(wide, toys.box(1)), learners=2, explorers=1, **run)
    assert not Path("runs").exists()


def test_a_cache_entry_that_was_cut_short_is_replaced_and_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(compile_cache, "MAX_BYTES", 3500)
    cache = compile_cache.CompileCache(Path("cache"))
    for age, key in enumerate("abc"):
        cache.put(key, bytes(1000))
        os.utime(*Path("cache").glob(f"{key}.*"), (age, age))
    assert cache.get("a") == bytes(1000)
    cache.put("d", bytes(1000))
    assert sorted(path.stem for path in Path("cache").iterdir()) == ["a", "c", "d"]
    with monkeypatch.context() as patch:
        patch.setattr("sys.implementation.cache_tag", "another-python")
        assert cache.get("a") is None

    source = """
        import jax
        from learner.updates import compile_cache
        compile_cache.enable()
        assert jax.jit(lambda x: x + 1)(1) == 2
    """
    own = {"XDG_CACHE_HOME": str(Path("own").absolute())}
    run(script(source), env=own)
    (entry,) = Path("own/paramserver/xla").glob("*lambda*")
    entry.write_bytes(entry.read_bytes()[:100])
    assert run(script(source), env=own).err == "" and entry.stat().st_size > 100


@pytest.mark.ranks
def test_networks_too_large_for_the_memory_are_refused_with_their_size():
    limited = ["prlimit", "--as=3300000000"]
    job = run(train_command("toys:Walk", limited, n_critics=2, net_arch=[8192] * 3), 2)
    assert "take 5.5 GiB" in job.err and not Path("run").exists()
    job = run(train_command("toys:Walk", limited, n_critics=2, net_arch=[4096] * 3), 2)
    assert "GiB of RAM is left" in job.err


def compiler_that(fault):
    """A script whose update, as it is being compiled, runs the line `fault`."""
    command = script(f"""
        import pathlib, time, paramserver
        from learner.algorithms import sac

        def update(*_):
            pathlib.Path("compiling").touch()
            {fault}

        sac.SAC.update = update
        paramserver.train("toys:Walk", out="run", **{SHORT})
    """)
    return [*mpiexec(2), *command]


@pytest.mark.ranks
def test_a_compiler_that_fails_ends_the_job_with_its_cause():
    assert "ran out of memory" in run(compiler_that("raise MemoryError"), 1).err
    assert summary("run")["status"] == "failed"


@pytest.mark.ranks
def test_a_compiler_that_hangs_does_not_keep_a_signal_from_ending_the_job():
    with Job(compiler_that("time.sleep(1e4)")) as job:
        until(lambda: Path("compiling").exists() and len(records("run")) > 1)
        job.process.terminate()
        job.end(seconds=60)
    assert summary("run")["stop_reason"] == "SIGTERM" and checkpoint("run")
