"""Episodes in a window or a video, in this process."""

from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from paramserver.client import display, requests, text
from paramserver.core import seeds
from paramserver.core.comm.client_protocol import ScoreRequest
from paramserver.core.config.declarations import Code
from paramserver.core.readable import figure
from paramserver.keywords import PolicyLike, StrPath
from paramserver.launch import packages


def play(
    policy: PolicyLike,
    env: Code | None = None,
    *,
    video: StrPath | None = None,
    episodes: int | None = None,
    **options: Any,
) -> list[float]:
    """Shows a policy or a rule in a window, or writes a `video`. Returns the episodes' returns.

    The options are those of `evaluate`, and but for a vector env, so are the episodes.
    """
    request = requests.scoring(
        policy, episodes=episodes or (1 if video else 5), env=env, **options
    ).request
    assert isinstance(request, ScoreRequest)
    packages.load("workers")
    request.job.enter(0)
    from workers.render import screens
    from workers.render.playback import Playback

    returns, output = [], display.Display()
    with ExitStack() as cleanup:
        film = screens.Video(Path(video).expanduser()) if video else None
        screen = film or screens.Window(
            policy if isinstance(policy, str) else "paramserver",
            "Write a video with --video out.mp4.",
        )
        cleanup.enter_context(closing(screen))
        show = cleanup.enter_context(closing(Playback(request, 0, screen)))
        with suppress(screens.Closed):
            starts = seeds.episodes(request.job.seed, request.purpose, request.episodes)
            for index, seed in enumerate(starts):
                played = show.episode(index, seed, lambda: None)
                returns.append(played.total)
                success = {None: "", True: ", a success", False: ", no success"}[played.success]
                result = f"return {figure(played.total)} in {played.length} steps{success}"
                result += text.by_agent(played.agent_returns)
                result += "; it was cut off (see max_episode_steps)" if played.capped else ""
                output.write(f"episode {index + 1}: {result}")
        if film is not None:
            film.save()
            output.write(f"Wrote {video}.")
    return returns
