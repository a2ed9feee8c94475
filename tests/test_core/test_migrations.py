"""A reader applies one function for each version that a file is behind."""

from pathlib import Path

import pytest

from paramserver.core.config import toml_file
from paramserver.core.formats import files, migrations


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
