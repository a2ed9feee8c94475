"""Plays a policy in an env that draws itself."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from paramserver.core.comm.client_protocol import ScoreRequest
from paramserver.core.comm.messages import EvalEpisode, EvalEpisodeResult
from paramserver.core.env_slot import EnvSlot
from paramserver.core.errors import InputError
from paramserver.core.policy import matchup
from workers.envs.checked import EnvFault
from workers.envs.factory import Factory
from workers.envs.supervised import EnvContext, SupervisedEnv
from workers.eval_runner import EvalRunner
from workers.render import screens

_FPS = 30
_FIX = (
    'Let it take render_mode="rgb_array", and return an array of (height, width, 3) bytes from '
    "render(). For an env that opens a window of its own, add --env-kwargs render_mode=human."
)


class Playback:
    def __init__(self, request: ScoreRequest, number: int, screen: screens.Screen) -> None:
        """`number` is that of the env's slot."""
        job = request.job
        assert job.eval_recipe is not None
        screens.prepare_drawing()
        self._screen = screen
        context = EnvContext(dataclasses.replace(job, isolate=False, max_restarts=0), print)
        factory = Factory(job.eval_recipe)
        self._own_window = factory.opens_window and isinstance(screen, screens.Window)
        if not self._own_window:
            factory.ask_for_frames()
        self._env = SupervisedEnv(factory, EnvSlot(number, True), context)
        env, who = self._env.description, request.matchup
        matchup.require_fit(who.ours, env)
        self._opponent = matchup.opponent_in(env, who.opponent, request.self_play)
        self._eval_runner = EvalRunner(self._env)
        self.use(who.ours)

    def use(self, ours: matchup.Contestant) -> None:
        self._eval_runner.use(matchup.Matchup(ours, self._opponent))

    def episode(
        self, index: int, seed: int, between_steps: Callable[[], None]
    ) -> EvalEpisodeResult:
        def draw() -> None:
            if not self._own_window:
                self._screen.show(*self._frame())
            between_steps()

        return self._eval_runner.play(EvalEpisode(0, index, seed, None), draw)[0]

    def _frame(self) -> tuple[Any, float]:
        frame, fps = self._env.render()
        frame = np.asarray(frame)
        if frame.dtype.kind not in "iu" or frame.shape[2:] not in ((3,), (4,)):
            raise InputError(f"{self._env.description.name} draws no image of bytes. {_FIX}")
        return frame[..., :3].astype(np.uint8, copy=False), fps or _FPS

    def close(self) -> None:
        try:
            self._env.close()
        except EnvFault as fault:
            print(f"notice: {self._env.name} {fault}", file=sys.stderr)
