import os

import pytest
from hypothesis import settings

import paramserver

from helpers.commands import TESTS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["PYTHONPATH"] = str(TESTS)
os.environ.setdefault("PJRT_NPROC", "1")
# Each of the tests' many processes would otherwise compile every module that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Most tests make few updates. These flags compile four times sooner, into slower code.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"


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


@pytest.fixture
def optimising(monkeypatch):
    """Processes that start in this test compile as they do for users."""
    monkeypatch.delenv("XLA_FLAGS")


@pytest.fixture(scope="session")
def optimised_cluster():
    with paramserver.LocalCluster(explorers=1) as warm:
        yield warm


@pytest.fixture
def trainer(optimising, optimised_cluster):
    """As `solo`, for tests that make many updates."""
    return optimised_cluster


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"cluster", "solo", "trainer"} & set(item.fixturenames):
            item.add_marker(pytest.mark.ranks)
