"""Watching a policy: videos without a screen, and windows on SDL's dummy one."""

import re
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence

import toys
from helpers.commands import COMMAND, Job, run, train_command, until
from helpers.run_files import summary
from helpers.short_runs import COLLECT, SHORT

pytestmark = pytest.mark.ranks

NO_SCREEN = dict.fromkeys(("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"), "")
SCREEN = {"SDL_VIDEODRIVER": "dummy"}


def frames(path):
    reader = imageio_ffmpeg.read_frames(path)
    width, height = next(reader)["size"]
    return np.array([np.frombuffer(data, np.uint8).reshape(height, width, 3) for data in reader])


def test_a_video_shows_the_episodes_that_eval_scores(solo):
    solo.train(toys.Drawn, out="run", **COLLECT)
    name = "-a $b; 'c'%d.mp4"
    said = run([*COMMAND, "play", "run", "--episodes", 2, f"--video={name}"], env=NO_SCREEN).out
    returns = [float(number) for number in re.findall(r"return (\S+)", said)]
    assert returns == pytest.approx(solo.evaluate("run", episodes=2).returns, rel=1e-4)
    reds = frames(str(Path(name).absolute()))[:, 5, 5, 0]
    np.testing.assert_allclose(reds, [20 * step for step in range(11)] * 2, atol=8)

    run([*COMMAND, "play", "run", "--video", "a.gif"], env=NO_SCREEN)
    with Image.open("a.gif") as gif:
        reds = [frame.convert("RGB").getpixel((5, 5))[0] for frame in ImageSequence.Iterator(gif)]
    np.testing.assert_allclose(reds, [20 * step for step in range(11)], atol=8)


@pytest.mark.parametrize("env", ["Pendulum-v1", "Reacher-v5"])
def test_pygame_and_mujoco_draw_without_a_screen(solo, env):
    solo.train(env, out="run", max_episode_steps=5, **COLLECT)
    run([*COMMAND, "play", "run", "--best", "--video", "a.mp4"], env=NO_SCREEN)
    film = frames("a.mp4")
    assert len(film) == 6 and film[0].std() > 10


def test_a_window_plays_and_what_cannot_be_shown_gets_a_message(solo):
    solo.train(toys.Drawn, out="run", **COLLECT)
    play = [*COMMAND, "play", "run"]
    assert run([*play, "--episodes", 2], env=SCREEN).out.count("in 10 steps") == 2
    assert "--video out.mp4" in run(play, 2, env=NO_SCREEN).err
    assert "draws no image" in run([*play, "--env", "toys:Walk", "--video", "a.mp4"], 2).err
    assert "does not fit" in run([*play, "--env", "toys:Scaled", "--video", "a.mp4"], 2).err
    assert not Path("a.mp4").exists()
    assert (
        "no screen" in run(train_command("toys:Drawn", out="b", render=True), 2, env=NO_SCREEN).err
    )
    assert not Path("b").exists()


def test_training_never_waits_for_its_window():
    settings = {**SHORT, "steps": 3000, "render": True, "env_kwargs": {"stall": True}}
    with Job(train_command("toys:Drawn", **settings), env=SCREEN) as job:
        until(lambda: Path("stalled").exists())
        Path("hurry").touch()
        job.end(0)
    assert summary("run")["status"] == "finished"
    assert "render" not in Path("run/config.toml").read_text()


def test_training_goes_on_if_its_env_cannot_draw():
    with Job(train_command("toys:Dawdler", render=True, **COLLECT), env=SCREEN) as job:
        until(lambda: "training goes on without a window" in job.err)
        Path("hurry").touch()
        job.end(0)
