"""The codec, and the readers of messages and files on good, old and hostile input."""

import contextlib
import copy
import json
import pickle
import shutil
import tracemalloc
import zlib
from pathlib import Path

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import paramserver
from learner.storage import checkpoints
from paramserver.core.comm import messages
from paramserver.core.formats import codec, files
from paramserver.core.policy import policy

from helpers.commands import TESTS
from helpers.run_files import records, replay, summary

# Never regenerate these. A new format version gets a new folder beside the old ones.
STORED = sorted(TESTS.glob("stored/[0-9]*/*/"))
SAMPLE = TESTS / "stored/1/sac"

ARRAYS = arrays.arrays(
    st.sampled_from([np.bool_, np.uint8, np.int32, np.int64, np.float32, np.float64]),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
)
LEAVES = (
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text(max_size=5)
)
VALUES = st.recursive(
    LEAVES | st.binary(max_size=5) | ARRAYS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(VALUES)
def test_values_survive_the_codec(value):
    np.testing.assert_equal(codec.decode(codec.encode(value)), value)


@given(ARRAYS, st.lists(st.binary(max_size=4), max_size=4))
def test_arrays_keep_their_dtype_and_shape_in_any_memory_order(array, items):
    for original in (array, array.T, codec.blobs(items)):
        np.testing.assert_array_equal(codec.decode(codec.encode(original)), original, strict=True)


def mutated(data, value):
    """`value` with one place, anywhere inside it, replaced or removed."""
    holder = root = [copy.deepcopy(value)]
    key = 0
    while isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 5)):
        holder = holder[key]
        key = data.draw(
            st.sampled_from(list(holder if isinstance(holder, dict) else range(len(holder))))
        )
    if holder is not root and data.draw(st.booleans()):
        del holder[key]
    else:
        holder[key] = data.draw(VALUES)
    return root[0]


def damaged(data, raw):
    at = data.draw(st.integers(0, len(raw) - 1))
    flipped = raw[:at] + bytes([raw[at] ^ data.draw(st.integers(1, 255))]) + raw[at + 1 :]
    return data.draw(st.sampled_from([raw[:at], flipped]))


MESSAGES = [
    messages.Grant(5, 0.5, 3, b"weights", [messages.Call("a", b"")]),
    messages.Chunk({"reward": np.ones(2), "info": codec.blobs([b"a", b""])}, {}, 2, 1, 1, 0.1),
    messages.EvalEpisodeResult(1, 2, 3.0, 4, None, False, 0.1),
]


@settings(max_examples=500)
@given(st.sampled_from(MESSAGES), st.data())
def test_a_bad_message_is_an_error_and_never_a_crash(message, data):
    raw = messages.WIRE.pack(9, message)
    assert messages.WIRE.pack(*messages.WIRE.unpack(raw)) == raw
    for bad in (damaged(data, raw), codec.encode(mutated(data, msgpack.unpackb(raw)))):
        with contextlib.suppress(codec.DecodeError):
            assert type(messages.WIRE.unpack(bad)[1]).__module__ == messages.__name__


@settings(max_examples=500)
@given(st.data())
def test_a_bad_policy_is_refused_or_still_acts(data):
    raw = (SAMPLE / "policy.msgpack").read_bytes()
    with pytest.raises(paramserver.InputError, match="the policy"):
        policy.from_bytes(damaged(data, raw))
    forged = files.seal("policy", mutated(data, files.unseal("policy", raw, "")))
    with contextlib.suppress(paramserver.InputError), np.errstate(all="ignore"):
        loaded = policy.from_bytes(forged)
        assert len(policy.of_agent(loaded, None)[0].layout.leaves) > 0


@settings(max_examples=300)
@given(st.data())
def test_a_bad_checkpoint_is_refused_or_read_with_its_loss_stated(tmp_path_factory, data):
    run = tmp_path_factory.mktemp("fuzz")
    shutil.copytree(SAMPLE / "checkpoints", run / "checkpoints")
    older, manifest = sorted(run.glob("checkpoints/state-*"))
    older.unlink()
    segment = manifest.with_name(checkpoints.find(run, print).manifest.segments[-1].name)
    kind, path = data.draw(st.sampled_from([("checkpoint", manifest), ("segment", segment)]))
    forge = data.draw(st.booleans())
    raw = path.read_bytes()
    path.write_bytes(
        files.seal(kind, mutated(data, files.read(kind, path))) if forge else damaged(data, raw)
    )
    said = []
    with contextlib.suppress(paramserver.InputError):
        saved = checkpoints.find(run, said.append)
        list(saved.rows())
        assert forge or "lost" in said[0]


def hollow_policy():
    """Arrays of no bytes, whose product would be huge."""
    content = files.read("policy", SAMPLE / "policy.msgpack")
    layers = [
        {"w": np.zeros(shape, np.float32), "b": np.zeros(1)} for shape in ((3, 0), (0, 10**9))
    ]
    content["policies"][0]["weights"]["network"]["layers"] = layers
    return codec.encode(content)


class Bomb:
    def __reduce__(self):
        return Path.touch, (Path("exploded"),)


@pytest.mark.parametrize(
    "body",
    [
        pickle.dumps(Bomb()),
        b"\xdd\xff\xff\xff\xff",
        b"\x91" * 100_000,
        b"\xdd\x00\x01\x86\xa0" * 1000 + b"\xc0" * 100_000,
        b"\xdc\x00\x64" + (b"\xdd\x00\x01\x86\xa0" + b"\x80" * 100_000) * 100,
        msgpack.packb({"__array__": ["<f4", [2**40, 2**40], b""]}),
        msgpack.packb({"__array__": ["|O", [1], b"12345678"]}),
        hollow_policy(),
    ],
    ids=[
        "pickle",
        "huge list",
        "deep",
        "deep and wide",
        "many maps",
        "huge array",
        "objects",
        "hollow",
    ],
)
def test_hostile_input_runs_no_code_and_takes_bounded_memory(body):
    header = {"format": "paramserver-policy", "format_version": 1, "crc32": zlib.crc32(body, 1)}
    for raw in (body, msgpack.packb({**header, "body": body})):
        Path("bad.msgpack").write_bytes(raw)
        tracemalloc.start()
        with pytest.raises(paramserver.InputError, match=r"bad\.msgpack is cut off, damaged"):
            paramserver.load("bad.msgpack")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 200 * 2**20 and not Path("exploded").exists()


def test_files_that_are_too_big_too_new_or_missing_are_named():
    with open("big.msgpack", "wb") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)
    sealed = msgpack.unpackb((SAMPLE / "policy.msgpack").read_bytes())
    Path("new.msgpack").write_bytes(
        msgpack.packb({**sealed, "format_version": 99, "crc32": zlib.crc32(sealed["body"], 99)})
    )
    for name, message in (("big", "over the limit"), ("new", "Upgrade"), ("no", "No such file")):
        with pytest.raises(paramserver.InputError, match=rf"{name}\.msgpack.*{message}"):
            paramserver.load(f"{name}.msgpack")


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_run_stored_by_any_release_acts_alike_and_resumes_whole(solo, stored, capsys):
    expected = json.loads((stored / "expected.json").read_text())
    wanted = expected.pop("action")
    action, _ = paramserver.load(stored).predict(**expected)
    for key in wanted if isinstance(wanted, dict) else ():
        np.testing.assert_allclose(action[key], wanted[key], atol=1e-4)
    if not isinstance(wanted, dict):
        np.testing.assert_allclose(action, wanted, atol=1e-5)

    shutil.copytree(stored, "run")
    before = summary("run")
    more = {"steps": before["env_steps"] + 64} if before["env_steps"] else {"demo_updates": 64}
    result = solo.train(out="run", resume=True, **more)
    assert result.summary["updates"] > before["updates"]
    assert "config" not in capsys.readouterr().err
    assert records("run")[: len(records(stored))] == records(stored)
    if before["replay_size"]:
        old, new = replay(stored), replay("run")
        assert all(np.array_equal(new[name][: len(column)], column) for name, column in old.items())


@pytest.mark.ranks
@pytest.mark.parametrize(
    "stored", sorted(TESTS.glob("stored/search-*")), ids=lambda path: path.name
)
def test_a_search_stored_by_any_release_keeps_its_trials_and_goes_on(stored):
    shutil.copytree(stored, "search")
    before = json.loads((stored / "study.json").read_text())
    options = {"space": before["space"], "trials": 3, "finalists": 1, "final_seeds": 1}
    study = paramserver.tune(**before["settings"], **options, out="search")
    returns = [trial["mean_return"] for trial in study.trials]
    assert len(returns) == 3 and returns[:2] == [trial["mean_return"] for trial in before["trials"]]
