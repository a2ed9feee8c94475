"""Learning curves."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import paramserver
from paramserver.core.config import toml_file

from helpers.commands import COMMAND, Job, run, train_command, until
from helpers.run_files import records
from helpers.short_runs import COLLECT


def logged(folder, points, **settings):
    Path(folder).mkdir(parents=True)
    Path(folder, "config.toml").write_text(
        toml_file.dumps({"env": "E-v0", "algo": "sac", **settings})
    )
    lines = [
        {
            "kind": "train",
            "env_steps": x,
            "seconds": x / 10,
            "episode_return": y,
            "format_version": 1,
        }
        for x, y in points
    ]
    Path(folder, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def legend(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


def test_seeds_of_one_setting_become_their_mean_and_their_range():
    logged("runs/a", [(0, None), (10, 0), (30, 4)], seed=0, gamma=0.9)
    logged("runs/b", [(10, 2), (20, 6)], seed=1, gamma=0.9)
    logged("runs/c", [(10, 1)], seed=0, gamma=0.5)
    figure = paramserver.plot("runs", "runs/a", x="seconds")
    assert legend(figure) == ["sac, gamma=0.9 (2 seeds)", "sac, gamma=0.5"]
    (axes,) = figure.axes
    np.testing.assert_allclose(axes.lines[0].get_xydata(), [[1, 1], [2, 4], [3, 4]])
    corners = set(map(tuple, axes.collections[0].get_paths()[0].vertices.tolist()))
    assert corners == {(1, 0), (1, 2), (2, 2), (2, 6), (3, 4)}


def test_runs_of_one_seed_stay_apart_and_arrays_are_found_below_a_folder():
    for folder in ("runs/small", "runs/large/seed-0"):
        logged(folder, [(10, 1)], seed=0)
    assert legend(paramserver.plot("runs")) == ["sac, runs/large/seed-0", "sac, runs/small"]


def test_a_users_text_stays_text_in_the_picture():
    note = r"$\frac{<b>&$"
    runs = [
        logged(str(i), [(1, 1)], env="_$x$", env_kwargs={"a": a}) for i, a in enumerate([note, 1])
    ]
    run([*COMMAND, "plot", *runs, "--out", "p.svg"])
    texts = list(ElementTree.parse("p.svg").getroot().itertext())
    assert "_$x$" in texts and f"sac, env_kwargs={ {'a': note} }" in texts


@pytest.mark.ranks
def test_a_run_in_progress_is_drawn_and_left_alone():
    settings = {**COLLECT, "steps": 1e9, "eval_every": 200, "env_kwargs": {"radius": 0.5}}
    with Job(train_command("toys:Reach", **settings)) as job:
        until(lambda: any(record["success_rate"] is not None for record in records("run", "train")))
        until(lambda: len(records("run", "eval")) > 1)
        run([*COMMAND, "plot", "run", "--y", "success"])
        assert len(paramserver.plot("run", evaluations=True).axes[0].lines[0].get_xdata()) > 1
        job.process.terminate()
        job.end(75)
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_half_written_line_and_a_run_without_points_are_passed_over(capsys):
    with Path(logged("a", [(1, 5)]), "metrics.jsonl").open("a") as file:
        file.write('{"kind": "tra')
    figure = paramserver.plot("a", logged("b", [], algo="ppo"))
    assert legend(figure) == ["sac"] and "logged in b" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        (["nowhere"], {}, "nowhere is no run folder"),
        (["a"], {"y": "success"}, "no success has been logged in a.*is_success"),
        (["a"], {"y": "episode_retrun"}, "Did you mean episode_return"),
        (["a"], {"x": "time"}, "steps or seconds"),
        (["a"], {"out": "a/config.toml"}, r"\.png or \.svg"),
        ([["a"]], {}, "takes run folders"),
    ],
)
def test_what_cannot_be_drawn_gets_a_message(runs, options, message):
    logged("a", [(1, 5)])
    with pytest.raises(paramserver.InputError, match=message):
        paramserver.plot(*runs, **options)
