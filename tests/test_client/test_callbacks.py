"""What a callback sees, and what it can do."""

import os
from pathlib import Path

import numpy as np
import pytest

import paramserver
from paramserver.core.comm import env_calls
from paramserver.core.comm.messages import Call

import toys
from helpers.run_files import checkpoint, latest, records, replay
from helpers.short_runs import COLLECT


def test_a_callback_sees_every_event_once_and_can_steer_the_run(cluster):
    class Telling(toys.Walk):
        def step(self, action):
            return *super().step(action)[:4], {"level": self.level}

    events, reached = [], set()

    def callback(event):
        events.append(event)
        if event.kind == "episode" and event.info["level/last"] == 7:
            reached.add(event.env)
        if event.kind == "evaluation" and event.env_steps < 400:
            event.run.log(difficulty=np.float32(3))
            event.run.call_envs("set_level", level=7)
            event.run.policy().save("seen.msgpack")
        elif event.env_steps > 1500 and len(reached) == 6:
            event.run.stop()

    settings = {**COLLECT, "steps": 1e9, "eval_every": 200, "envs_per_explorer": 2}
    result = cluster.train(Telling, out="run", callback=callback, log_info=["level"], **settings)
    assert result.summary["status"] == "stopped"
    episodes = [event for event in events if isinstance(event, paramserver.Episode)]
    assert len(episodes) == result.summary["episodes"] and {e.length for e in episodes} == {10}
    assert sum(event.kind == "evaluation" for event in events) == len(records("run", "eval"))
    assert latest("run", "user/difficulty") == 3
    rows = replay("run")
    assert set(rows["next_vector"][rows["next_vector"][:, 2] == 7][:, 2]) == {7}
    assert rows["next_vector"][[0, -1], 2].tolist() == [0, 7]
    assert paramserver.load("seen.msgpack").act(np.zeros(3)).shape == (1,)
    with pytest.raises(paramserver.InputError, match="only inside the callback"):
        events[0].run.stop()


def test_a_policy_can_be_handed_to_the_envs_for_self_play(cluster):
    class Duel(toys.Walk):
        def face(self, opponent, options):
            assert options == {1: (2, [3.0])}
            self.level = 5 + len(opponent.act(np.zeros(3)))

    def callback(event):
        if event.env_steps == 0:
            event.run.call_envs("face", event.run.policy(), {1: (2, [3.0])})

    cluster.train(Duel, out="run", callback=callback, **COLLECT)
    assert set(replay("run")["next_vector"][:, 2]) == {6}


def test_a_named_callback_runs_in_the_callers_process(cluster):
    result = cluster.train(toys.Walk, callback="toys:stop_at_once", **{**COLLECT, "steps": 1e9})
    assert result.summary["status"] == "stopped"
    assert set(Path("callback-pids").read_text().split()) == {str(os.getpid())}


def test_calling_a_method_that_envs_lack_names_it(cluster):
    with pytest.raises(paramserver.RunError, match="has no method set_levle"):
        cluster.train(toys.Walk, callback=lambda event: event.run.call_envs("set_levle"), **COLLECT)


def test_the_stored_calls_are_the_latest_of_each_method(solo, capsys):
    def callback(event):
        if event.env_steps == 0 and not Path("called").exists():
            Path("called").touch()
            event.run.call_envs("observe")
        if event.kind == "episode":
            levels.append(len(levels))
            event.run.call_envs("set_level", levels[-1])

    levels, settings = [], {**COLLECT, "steps": 1500, "env_kwargs": {"length": 1}}
    solo.train(toys.Walk, out="run", callback=callback, **settings)
    first, *kept = env_calls.unpack_all(checkpoint("run").manifest.parts.server.calls)
    assert first.method == "observe"
    assert [env_calls.unpack(call.arguments)[0][0] for call in kept] == levels[-1000:]
    assert capsys.readouterr().err.count("only the latest calls of set_level") == 1


def test_large_calls_are_bounded_by_their_bytes():
    history = env_calls.CallHistory(Call("face", bytes(5 * 2**20), at) for at in range(9))
    assert [call.at for call in history] == [6, 7, 8]
