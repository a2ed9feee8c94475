"""`paramserver play`: episodes in a window or a video, in this process."""

from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from paramserver.client import display, requests
from paramserver.core import seeds
from paramserver.core.comm.client_protocol import ScoreRequest
from paramserver.launch import packages


def play(policy: str, best: bool, episodes: Any, video: str | None, **given: Any) -> None:
    """Episode i is episode i of `paramserver eval` with the same seed."""
    request = requests.scoring(policy, best, episodes or (1 if video else 5), **given).request
    assert isinstance(request, ScoreRequest)
    packages.load("workers")
    request.job.enter(0)
    from workers.render import screens
    from workers.render.playback import Playback

    with ExitStack() as cleanup:
        film = screens.Video(Path(video).expanduser()) if video else None
        screen = film or screens.Window(policy, "Write a video with --video out.mp4.")
        cleanup.enter_context(closing(screen))
        show = cleanup.enter_context(closing(Playback(request, 0, screen)))
        with suppress(screens.Closed):
            for index in range(request.episodes):
                seed = seeds.derive(request.job.seed, "score", index)
                played = show.episode(index, seed, lambda: None)
                success = {None: "", True: ", a success", False: ", no success"}[played.success]
                result = f"return {played.total:.5g} in {played.length} steps{success}"
                print(f"episode {index + 1}: {result}{display.by_agent(played.agent_returns)}")
        if film is not None:
            film.save()
            print(f"Wrote {video}.")
