"""A job that only scores a policy."""

from learner.evaluation.task import Match
from learner.ranks import Crew
from paramserver.core import seeds
from paramserver.core.comm.client_protocol import ScoreRequest
from paramserver.core.errors import Stopped
from paramserver.core.policy import policy
from paramserver.core.score import Score


def score(crew: Crew, request: ScoreRequest) -> Score:
    blueprint = policy.parts(policy.from_bytes(request.policy))[0].blueprint
    crew.env().require_fit(blueprint)
    starts = seeds.episodes(request.job.seed, "score", request.episodes)
    match = Match(0, request.policy, starts, range(crew.size))
    while True:
        for explorer, played in crew.receive():
            match.record(explorer, played)
        if match.done:
            return match.score()
        if crew.interrupted:
            raise Stopped("Stopped by a signal before the evaluation had ended.")
        for explorer, order in match.hand_out():
            crew.send(explorer, order)
        crew.rest()
