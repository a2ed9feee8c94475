"""A job that only scores a policy."""

from learner.evaluation.task import EvalSetup, EvalTask
from learner.ranks import RemoteRanks
from paramserver.core import seeds
from paramserver.core.comm.client_protocol import ScoreRequest
from paramserver.core.errors import InputError, Stopped
from paramserver.core.policy import matchup
from paramserver.core.score import Score


def score(ranks: RemoteRanks, request: ScoreRequest) -> Score:
    env, who = ranks.env(), request.matchup
    matchup.require_fit(who.ours, env)
    setup = EvalSetup.of(env, who.opponent, request.self_play, who.log_info)
    starts = seeds.episodes(request.job.seed, request.purpose, request.episodes)
    match = EvalTask(0, who.ours, starts, range(ranks.size), setup)
    while True:
        for explorer, played in ranks.receive():
            match.record(explorer, played)
        if match.done:
            return _with_costs(match.score(), request)
        if reason := ranks.stop_reason:
            raise Stopped("Stopped by a signal before the evaluation had ended.", reason)
        for explorer, order in match.hand_out():
            ranks.send(explorer, order)
        ranks.rest()


def _with_costs(played: Score, request: ScoreRequest) -> Score:
    for key in request.limits:
        if f"{key}/sum" not in played.info:
            raise InputError(
                f"limits has {key}, but no step's info had a number under that key. Check the "
                "name, or add --unset limits."
            )
    return played
