"""The manual's examples, run page by page in one folder, as a reader would.

A block is left out if a comment that starts with "not run" stands above it. A block whose first
line names a file is saved as that file.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from helpers.commands import BIN, COMMAND, ROOT, Job, run
from helpers.run_files import summary

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("optimising")]

BLOCK = re.compile(r"(<!-- not run.*?-->\s*)?^```(sh|python|toml)\n(.*?)^```", re.S | re.M)
PAGES = re.findall(r"\S+\.md", (ROOT / "mkdocs.yml").read_text())
PATH = f"{BIN}{os.pathsep}{os.environ['PATH']}"
# These have tests of their own.
ALONE = ("index.md", "extending.md", "experiments.md", "controllers.md")


def blocks(page, heading=""):
    text = (ROOT / "docs" / page).read_text()
    text = text[text.index(heading) :]
    return [(kind, code) for shown_only, kind, code in BLOCK.findall(text) if not shown_only]


def follow(page):
    for kind, code in blocks(page):
        if named := re.match(r"# ([\w/]+\.(py|toml))\n", code):
            Path(named[1]).write_text(code)
        else:
            run(
                ["bash", "-ec", code] if kind == "sh" else [sys.executable, "-c", code],
                env={"PATH": PATH},
            )


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.delenv("XLA_FLAGS")
        follow("index.md")
    return folder


def test_the_quick_start_solves_its_task(desk):
    assert summary(desk / "runs/a")["eval"]["mean_return"] > -400


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and page not in ALONE])
def test_every_example_of_the_page_succeeds(desk, page, monkeypatch):
    monkeypatch.chdir(desk)
    follow(page)  # Each command's exit status is asserted.


def test_the_readmes_env_learns_to_hold_its_temperature():
    (code,) = (code for kind, code in blocks("../README.md") if kind == "python")
    last = run([sys.executable, "-c", code]).out.splitlines()[-1]
    assert float(last.strip("[]")) == pytest.approx(2, abs=0.5)


@pytest.mark.timeout(400)
def test_the_readme_leads_from_a_program_to_a_policy_that_beats_its_controller_within_a_limit():
    shutil.copytree(ROOT / "examples/kiln", ".", dirs_exist_ok=True)
    (_, config), (_, commands) = blocks("../README.md", "## A compiled simulator")
    assert config == "# kiln.toml\n" + Path("kiln.toml").read_text()
    Path("kiln.toml").write_text("deterministic = true\n" + config)
    with Job(["bash", "-ec", commands], env={"PATH": PATH}) as job:
        job.end(0, seconds=300)
    words = [*COMMAND, "compare", "runs/kiln", "--baseline", "thermostat:rule", "--json"]
    ours, theirs = json.loads(run(words).out)
    assert ours["mean_return"] > 1.1 * theirs["mean_return"]
    # It aims just under the limit, so the mean of 100 episodes may lie a little over it.
    assert ours["info_intervals"]["wear/sum"][0] < 25
    seen = {"observation": np.array([[950, 10], [950, 250]], np.float32)}
    at_low_price, at_high_price = onnxruntime.InferenceSession("kiln.onnx").run(None, seen)[0]
    assert at_low_price + 10 < at_high_price


def test_the_manuals_encoder_and_algorithm_work_from_the_users_folder():
    follow("extending.md")
    assert summary("runs/q")["algo"] == "QLearning"
    assert "delta = 5.0" in Path("runs/q/config.toml").read_text()
    assert summary("runs/q")["best_eval"]["mean_return"] > 100


@pytest.mark.timeout(400)
def test_the_walk_through_ends_with_a_policy_that_beats_the_rule():
    follow("experiments.md")
    words = [*COMMAND, "compare", "runs/tuned", "--baseline", "tank:rule", "--json"]
    tuned, _ = json.loads(run(words).out)
    assert (tuned["seeds"], tuned["verdict"]) == (3, "better") and "pumped/sum" in tuned["info"]
    seen = {"observation": np.array([[50, 4], [50, 16]], np.float32)}
    low, high = onnxruntime.InferenceSession("tank.onnx").run(None, seen)[0]
    assert low < 10 < high


def test_logs_and_a_controller_lead_to_an_exported_policy_that_beats_the_controller():
    follow("controllers.md")
    assert summary("runs/oven-logs")["eval"] is None
    assert summary("runs/oven")["controller"]["lead_interval"][0] > 0
    seen = {"observation": np.array([[200, 30], [200, 70]], np.float32)}
    light, heavy = onnxruntime.InferenceSession("oven.onnx").run(None, seen)[0]
    assert light < 40 and heavy > 60  # Unlike the controller, it answers the load at once.


def test_the_contents_name_every_page_and_the_api_page_every_public_name():
    import paramserver.extend

    assert set(PAGES) == {page.name for page in (ROOT / "docs").glob("*.md")}
    assert all(f"(docs/{page})" in (ROOT / "README.md").read_text() for page in PAGES)
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in paramserver.__all__ if f"`{name}" not in text] == []
    text = (ROOT / "docs/extending.md").read_text()
    assert [
        name for name in paramserver.extend.__all__ if not re.search(rf"[`.]{name}\b", text)
    ] == []


def test_every_source_file_that_the_manual_names_exists():
    text = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    named = re.findall(r"`((?:paramserver|learner|workers)/[\w/]+\.(?:py|toml))`", text)
    assert len(named) > 20 and [name for name in named if not (ROOT / name).exists()] == []
