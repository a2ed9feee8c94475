"""A job that only scores a policy."""

from learner.crew import Crew
from learner.evaluation import Match, episode_seeds
from paramserver.core import policy
from paramserver.core.caller import ScoreRequest
from paramserver.core.errors import InputError, Stopped
from paramserver.core.score import Score


def score(crew: Crew, request: ScoreRequest) -> Score:
    blueprint = policy.parts(policy.from_bytes(request.policy))[0].blueprint
    env = crew.env()
    if problem := env.mismatch(blueprint.observation_space, blueprint.action_space):
        raise InputError(
            f"the policy does not fit {env.name}, where {problem}. "
            "Use the env and the env_kwargs that it was trained with."
        )
    seeds = episode_seeds(request.job.seed, "score", request.episodes)
    match = Match(0, request.policy, seeds, range(crew.size))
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
