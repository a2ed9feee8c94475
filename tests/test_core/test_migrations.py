"""A reader applies one function for each version that a file is behind."""

from pathlib import Path

import numpy as np
import pytest

from paramserver.core.config import toml_file
from paramserver.core.formats import files, from_dict, migrations, old_spaces
from paramserver.core.spaces.observations import ObservationLayout
from paramserver.core.spaces.space import Space


def raise_version(monkeypatch, kind, step):
    monkeypatch.setitem(migrations.MIGRATIONS, (kind, migrations.VERSIONS[kind]), step)
    monkeypatch.setitem(migrations.VERSIONS, kind, migrations.VERSIONS[kind] + 1)


def test_a_sealed_file_goes_through_each_later_step_in_order(monkeypatch):
    sealed = [files.seal("segment", [])]
    for name in "ab":
        raise_version(monkeypatch, "segment", lambda content, name=name: [*content, name])
        sealed.append(files.seal("segment", []))
    assert [files.unseal("segment", data, "") for data in sealed] == [["a", "b"], ["b"], []]


def test_an_old_config_is_migrated_before_its_settings_are_checked(monkeypatch):
    Path("old.toml").write_text(toml_file.dumps({"old_name": 5}))
    raise_version(monkeypatch, "config", lambda old: {"steps": old["old_name"]})
    assert toml_file.read(Path("old.toml")) == {"steps": 5}


@pytest.mark.parametrize("kind", migrations.VERSIONS)
def test_every_earlier_version_has_its_step(kind):
    steps = sorted(version for name, version in migrations.MIGRATIONS if name == kind)
    assert steps == list(range(1, migrations.VERSIONS[kind]))


@pytest.mark.parametrize(
    ("text", "depth"),
    [
        ("format_version = 1\nlayer_norm = true", "all"),
        ("format_version = 2\nLayer-Norm = true", "all"),
        ("format_version = 2\nlayer_norm = true\nlayer-norm-depth = 1", 1),
        ("format_version = 2\nsteps = 5", None),
        ("layer_norm = true", None),
    ],
)
def test_an_old_config_keeps_the_depth_of_its_norms(text, depth):
    Path("old.toml").write_text(text)
    assert toml_file.read(Path("old.toml")).get("layer_norm_depth") == depth


def old_space(shape, shrink=1):
    bounds = {"low": np.zeros(shape, np.uint8), "high": np.full(shape, 255, np.uint8)}
    return {"kind": "Box", **bounds, "keys": [], "parts": [], "image": False, "shrink": shrink}


@pytest.mark.parametrize(
    ("shape", "image_size", "expected"),
    [
        ((64, 64), 0, (1, 64, 64, 3)),
        ((64, 64), 40, (1, 64, 64, 2)),
        ((3, 85, 131), 40, (2, 42, 65, 2)),
        ((224, 224, 3), 40, (5, 44, 44, 2)),
    ],
)
def test_a_stored_run_reads_its_images_as_it_did(shape, image_size, expected):
    space = from_dict.build(Space, old_spaces.with_readings(old_space(shape), image_size))
    reading = space.with_readings(image_size).reading
    assert (reading.shrink, reading.height, reading.width, len(reading.convolutions)) == expected
    assert (reading.levels, reading.stretches) == (1, False)


def test_a_stored_policy_rounds_its_means_and_leaves_out_what_its_squares_left_over():
    space = from_dict.build(Space, old_spaces.with_readings(old_space((17, 17), 2), None))
    image = np.random.default_rng(0).integers(0, 256, (17, 17), np.uint8)
    stored = ObservationLayout(space).convert(image)[0]["image0"][0, ..., 0]
    assert (stored == np.rint(image[:16, :16].reshape(8, 2, 8, 2).mean(axis=(1, 3)))).all()
