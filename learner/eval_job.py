"""A job that only scores a policy."""

from learner.evaluation.task import EvalTask
from learner.ranks import RemoteRanks
from paramserver.core import seeds
from paramserver.core.comm.client_protocol import ScoreRequest
from paramserver.core.errors import Stopped
from paramserver.core.policy import policy
from paramserver.core.score import Score


def score(ranks: RemoteRanks, request: ScoreRequest) -> Score:
    policy_spec = policy.parts(policy.from_bytes(request.policy))[0].spec
    ranks.env().require_fit(policy_spec)
    starts = seeds.episodes(request.job.seed, "score", request.episodes)
    match = EvalTask(0, request.policy, starts, range(ranks.size))
    while True:
        for explorer, played in ranks.receive():
            match.record(explorer, played)
        if match.done:
            return match.score()
        if reason := ranks.stop_reason:
            raise Stopped("Stopped by a signal before the evaluation had ended.", reason)
        for explorer, order in match.hand_out():
            ranks.send(explorer, order)
        ranks.rest()
