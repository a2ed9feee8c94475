"""Whatever settings a run accepts, its files give back unchanged."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paramserver
from paramserver.core.config import settings as definitions
from paramserver.core.config import stored_run, toml_file
from paramserver.core.config.declarations import FIELDS
from paramserver.core.config.settings import UNSAVED
from paramserver.core.formats import codec, files

import toys
from helpers.commands import COMMAND, run, train_command
from helpers.run_files import checkpoint, summary
from helpers.short_runs import SCORED

# With the surrogates that stand for the bytes of a file name that is not UTF-8.
TEXT = st.text(st.characters() | st.sampled_from("\udcff\r\n\"'\\"), max_size=8)
NUMBERS = st.integers() | st.integers(0, 9) | st.floats(allow_nan=False) | st.floats(0, 1)
LEAVES = st.none() | st.booleans() | NUMBERS | TEXT | st.binary(max_size=3) | st.just(2**100)
KEYS = TEXT | st.sampled_from(["__array__", "__blobs__", "a.b"])
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS | st.integers(), inner, max_size=3)
    ),
    max_leaves=6,
)
WORDS = st.sampled_from(["auto", "auto_0.5", "relu", "cpu", "normal", "a:b", "1e3", "0.1 0.2"])


def saved_and_loaded(given):
    """From the checkpoint, and from config.toml."""
    described = toml_file.describe(given)
    Path("config.toml").write_bytes(toml_file.dumps(described).encode())
    sealed = files.seal("checkpoint", {"settings": described})
    stored = stored_run.parse(files.unseal("checkpoint", sealed, "")["settings"])
    return stored, toml_file.read(Path("config.toml"))


def assert_survives(name, value):
    try:
        given = definitions.parse({name: value})
    except paramserver.InputError as refusal:
        assert name in str(refusal)
        return
    stored, config = saved_and_loaded(given)
    if definitions.unsaved(stored):  # The start of the run says so. A literal has no infinity.
        assert "inf" in repr(value)
    else:
        assert not definitions.differing(given, stored) and stored.keys() <= given.keys()
    assert config == stored or config[name] == UNSAVED


@settings(max_examples=300)
@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_env_kwargs_survive(kwargs):
    assert_survives("env_kwargs", kwargs)


@settings(max_examples=600)
@given(st.sampled_from(sorted(FIELDS)), NUMBERS | WORDS | VALUES | st.lists(NUMBERS | TEXT))
def test_any_setting_is_refused_by_name_or_survives(name, value):
    assert_survives(name, value)


def test_nothing_is_sealed_that_could_not_be_read(monkeypatch):
    with pytest.raises(paramserver.InputError, match="too large to store"):
        files.seal("checkpoint", [0] * (codec.MAX_CONTAINER + 1))
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1000)
    with pytest.raises(paramserver.InputError, match="too large to store"):
        files.seal("segment", bytes(1000))


class Checking(toys.Paid):
    def __init__(self, table, expected):
        super().__init__(pay=float(table == TABLES[expected]))


TABLES = [[i / 7 for i in range(60_000)], list(range(120_000)), 2**100, "caf\udce9.csv"]


@pytest.mark.parametrize("which", range(len(TABLES)))
def test_a_large_or_odd_argument_trains_resumes_and_is_scored(solo, which):
    kwargs = {"table": TABLES[which], "expected": which}
    solo.train(Checking, env_kwargs=kwargs, out="run", **SCORED)
    assert solo.train(out="run", resume=True, steps=400).summary["eval"]["mean_return"] == 5
    assert solo.evaluate("run", episodes=1).returns == [5]
    assert toml_file.read(Path("run/config.toml"))["env_kwargs"] in (kwargs, UNSAVED)


def test_an_argument_that_cannot_be_stored_gets_a_notice(solo, capsys):
    solo.train(toys.Paid, env_kwargs={"table": range(3)}, **SCORED)
    assert "env_kwargs.table has a value that cannot be stored" in capsys.readouterr().err


@pytest.mark.ranks
def test_folders_whose_names_are_not_utf_8_work():
    (here := Path("d\udce9j\udce0")).mkdir()
    run(train_command("toys:Paid", out="\udcff", **SCORED), cwd=here)
    run(train_command("toys:Paid", init_from="\udcff", **SCORED), cwd=here)
    run([*COMMAND, "train", "--out", "run", "--resume", "--steps", 400], cwd=here)
    assert summary(here / "run")["env_steps"] == 400
    assert checkpoint(here / "run").manifest.plan.values["init_from"] == "\udcff"
