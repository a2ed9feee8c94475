import os

import pytest
from hypothesis import settings

import paramserver

from helpers.commands import TESTS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["PYTHONPATH"] = str(TESTS)
os.environ.setdefault("PJRT_NPROC", "1")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def cluster():
    """Three real explorers, warm for all tests."""
    with paramserver.LocalCluster(explorers=3) as warm:
        yield warm


@pytest.fixture(scope="session")
def solo():
    with paramserver.LocalCluster(explorers=1) as warm:
        yield warm


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"cluster", "solo"} & set(item.fixturenames):
            item.add_marker(pytest.mark.ranks)
