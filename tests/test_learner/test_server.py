"""The rules of credit and evaluation, through thousands of seeded message orders, without MPI."""

import random
from collections import deque
from fractions import Fraction

import numpy as np
import pytest

from learner.evaluation.schedule import EvalSchedule
from learner.evaluation.task import EvalSetup, EvalTask
from learner.server.credit import AsyncCredit, RoundCredit
from learner.server.parameter_server import ParameterServer, SavedServer
from learner.server.update_ratio import UpdateRatio
from paramserver.core.comm.messages import Call, Chunk, EvalEpisodeResult
from paramserver.core.policy.matchup import RANDOM


class Explorer:
    """Follows the explorer's rules. Its rows carry its own count, so that each can be traced."""

    def __init__(self, number, width, rng):
        self.number, self.width, self.speed = number, width, 10 ** rng.uniform(-2, 0)
        self.inbox, self.wire, self.rows, self.calls = deque(), deque(), [], []
        self.limit = self.taken = 0
        self.version = -1

    def read(self):
        grant = self.inbox.popleft()
        assert grant.limit > self.limit
        self.limit = grant.limit
        self.calls += grant.calls
        self.version = grant.version if grant.weights else self.version

    def step(self, flush):
        self.rows += [(self.number, self.taken + i, self.version) for i in range(self.width)]
        self.taken += self.width
        if flush or self.taken == self.limit:
            env, reward, version = np.array(self.rows).T
            rows, seconds = (
                {"env": env, "reward": reward, "used": version},
                len(env) * 0.005 / self.speed,
            )
            self.wire.append(Chunk(rows, {}, len(env), self.version, self.version, seconds))
            self.rows = []


def simulate(seed):
    rng = random.Random(seed)
    count, width, budget = rng.randint(1, 5), rng.randint(1, 3), rng.randint(1, 150)
    low = Fraction(rng.choice([0, 1, 2, 8]), 4)
    quota = rng.choice([None, None, 1, 5])
    high = low if quota else low + rng.choice([0, 1])
    starts = rng.choice([0, 20, 500])
    ratio = UpdateRatio(low, high, rng.choice([1, 4, 16]), starts)
    rule = (
        RoundCredit(count, width, quota)
        if quota
        else AsyncCredit(count, width, rng.choice([4, 1e9]))
    )
    server = ParameterServer(rule, ratio, {}, budget, starts, SavedServer())
    explorers, stored = [Explorer(n, width, rng) for n in range(count)], []
    stop_at, learner_speed = rng.choice([None, None, rng.randint(0, 150)]), 10 ** rng.uniform(-2, 0)

    def deliver(explorer):
        if (ready := server.accept(explorer.number, explorer.wire.popleft())) is not None:
            stored.extend(
                zip(ready.rows["env"].tolist(), ready.rows["reward"].tolist(), strict=True)
            )
            if quota:
                assert len(ready) == quota * width * count and len(set(ready.rows["used"])) == 1
                assert (np.diff(ready.rows["env"]) >= 0).all()
                assert ready.rows["used"][0] in (-1, server.updates) and not server.running

    while not (server.collected and server.idle):
        server.closed |= stop_at is not None and server.steps >= stop_at
        if rng.random() < 0.02:
            server.call_envs(Call(str(len(list(server.calls))), b""))
        for number, grant in server.grants(0.0):
            explorers[number].inbox.append(grant)
            assert sum(bool(g.weights) for g in explorers[number].inbox) <= 1
        while server.update_is_due:
            server.start_update()
        assert server.started <= max(high * (server.steps - starts), 0)
        if low and not quota:  # However slow the learner is, the explorers stay near it.
            ahead = rule.granted - starts - server.started / low
            assert ahead <= (count + 3) * (ratio.call / low + 3 * width) + held_by_slow(rule)

        moves = [(learner_speed, lambda: server.finish_update({}))] if server.running else []
        for e in explorers:
            moves += [(0.3, e.read)] if e.inbox else []
            moves += [(0.3, lambda e=e: deliver(e))] if e.wire else []
            moves += (
                [(e.speed, lambda e=e: e.step(rng.random() < 0.3))] if e.taken < e.limit else []
            )
        assert moves or (server.collected and server.idle), "deadlock"
        if moves:
            rng.choices([move for _, move in moves], [weight for weight, _ in moves])[0]()

    assert sorted(stored) == [(e.number, i) for e in explorers for i in range(e.taken)]
    assert server.steps == len(stored) < budget + (quota * width * count if quota else width)
    assert all(e.calls == list(server.calls)[: len(e.calls)] for e in explorers)
    if not server.closed:
        assert server.steps >= budget
        assert server.updates > low * (server.steps - starts) - ratio.call


@pytest.mark.parametrize("seed", range(20))
def test_a_round_that_overlaps_has_the_weights_from_before_the_last_round(seed):
    rng, rule = random.Random(seed), RoundCredit(3, 1, 2, overlaps=True)
    ratio = UpdateRatio(Fraction(1, 6), Fraction(1, 6), 1, rollout_rows=6)
    server = ParameterServer(rule, ratio, {}, 60, 0, SavedServer())
    explorers, used, overlapped = [Explorer(n, 1, rng) for n in range(3)], [], 0

    def deliver(explorer):
        if (ready := server.accept(explorer.number, explorer.wire.popleft())) is not None:
            used.append(set(ready.rows["used"].tolist()))

    while not (server.collected and server.idle):
        # An evaluation may hold a grant back.
        for number, grant in server.grants(0.0, rng.choice([0, 60])):
            explorers[number].inbox.append(grant)
        if server.update_is_due:
            server.start_update()
            overlapped += not rule.drained
        moves = [lambda: server.finish_update({})] * server.running
        for e in explorers:
            moves += [e.read] * bool(e.inbox) + [lambda e=e: deliver(e)] * bool(e.wire)
            moves += [lambda e=e: e.step(True)] * (e.taken < e.limit)
        rng.choice(moves or [list])()
    assert used == [{0}] + [{version} for version in range(9)]
    assert (server.updates, overlapped) == (10, 9)


def held_by_slow(rule):
    return sum(account.held for account in rule.accounts)


@pytest.mark.parametrize("first", range(0, 3000, 1000))
def test_no_deadlock_no_lost_or_doubled_row_and_no_overspent_budget(first):
    for seed in range(first, first + 1000):
        simulate(seed)


def test_a_stuck_explorer_that_holds_all_the_room_does_not_starve_the_others():
    rule = AsyncCredit(2, 1)
    server = ParameterServer(
        rule, UpdateRatio(Fraction(1), Fraction(1), 4), {}, 1000, 0, SavedServer()
    )

    def report(explorer, steps):
        server.accept(explorer, Chunk({"reward": np.zeros(steps)}, {}, steps, -1, -1, 1e-6))

    server.grants(0)
    report(0, 2)
    server.grants(0)
    stuck = rule.accounts[0].held
    assert stuck >= 8
    while rule.accounts[1].held:
        report(1, rule.accounts[1].held)
        while server.update_is_due:
            server.start_update()
            server.finish_update({})
        server.grants(0)
    assert server.steps == 1000 - stuck


def test_each_episode_is_played_once_in_any_order():
    for seed in range(1000):
        rng = random.Random(seed)
        episodes, playing, policies = rng.randint(1, 12), [], []
        task = EvalTask(
            7, RANDOM, list(range(100, 100 + episodes)), range(rng.randint(1, 6)), EvalSetup()
        )
        task.record(
            0, EvalEpisodeResult(6, 0, -1.0, 1, None, False, 0)
        )  # Of an earlier evaluation.
        while not task.done:
            for explorer, order in task.hand_out():
                assert (order.matchup is None) == (explorer in policies)
                policies.append(explorer)
                playing.append((explorer, order))
            explorer, order = playing.pop(rng.randrange(len(playing)))
            task.record(
                explorer,
                EvalEpisodeResult(7, order.index, order.seed, 1, order.index == 0, False, 0),
            )
        assert task.score().returns == list(range(100, 100 + episodes)) and not playing
        assert task.score().success_rate == 1 / episodes


def test_automatic_evaluation_keeps_to_a_tenth_and_a_stated_one_skips_nothing():
    for eval_every, expected in (("auto", 20), (2000, 50)):
        schedule, count = EvalSchedule.of(eval_every, 100_000), 0
        for steps in range(0, 100_001, 100):
            if schedule.is_due(steps, cost=500, total=steps):
                assert steps % 2000 == 0
                schedule.finish(steps, 500)
                count += 1
        assert count == expected


def test_a_race_to_a_target_evaluates_at_the_rate_that_loses_least():
    schedule, last = EvalSchedule.of("auto", 10**6, has_target=True), 0
    for steps in range(0, 100_001, 100):
        # The best interval is sqrt(2ct), and evaluations lie at multiples of 500.
        is_due = steps > 0 and steps % 500 == 0 and (steps - last) ** 2 >= 2 * 80 * steps
        assert schedule.is_due(steps, cost=80, total=steps) == is_due
        if is_due:
            schedule.finish(last := steps, 80)
    assert last > 95_000


def test_evaluations_go_on_when_episodes_become_short():
    schedule, begun = EvalSchedule.of("auto", 10**6, has_target=True), []
    for steps in range(0, 60_000, 100):
        cost = 5000 if steps < 30_000 else 200
        if schedule.is_due(steps, cost, total=steps):
            schedule.finish(steps, cost)
            begun.append(steps)
    # The best interval is the square root of 2 * 200 * 60,000 at most, which is under 5,000.
    assert max(np.diff([steps for steps in begun if steps >= 30_000])) <= 5000
    assert sum(steps >= 30_000 for steps in begun) >= 6
