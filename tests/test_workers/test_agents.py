"""PettingZoo envs: their rows, their scores, and their policies."""

import functools
import json
import signal
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import paramserver
from paramserver.tools.export import export

from agent_toys import Copying, Delayed, Nim, Secret, Shifts, Turns
from helpers.commands import COMMAND, Job, mpiexec, run, train_command, until
from helpers.run_files import checkpoint, latest, records, replay, summary
from helpers.short_runs import COLLECT, SCORED, SHORT_PPO, TINY
from toys import box

UNLIKE = {"kinds": ["choice", "number", "wide"]}
PPO = {**TINY, "batch_size": 64, "rollout_steps": 16, "learning_rate": 0.01, "eval_episodes": 20}


def at_the_end(cluster, result, name):
    """A record is a mean over up to a second, which can be a whole run. So one more round runs."""
    cluster.train(out=result.out, resume=True, steps=result.summary["env_steps"] + 1)
    return latest(result.out, name)


def first_episode(rows, stream):
    """As (time seen, reward, time seen next, terminated, truncated, step)."""
    own = (rows["env"] == stream) & (rows["episode"] == 0)
    columns = rows["vector"][:, 1], rows["reward"], rows["next_vector"][:, 1]
    columns += rows["terminated"], rows["truncated"], rows["step"]
    return np.column_stack(columns)[own].tolist()


@pytest.mark.parametrize("isolated", [False, True])
def test_agents_that_join_and_leave_have_episodes_of_their_own(solo, isolated):
    events, more = [], {"isolate_envs": isolated, "envs_per_explorer": 2, "log_info": ["time"]}
    result = solo.train(Shifts, **SCORED, **more, callback=events.append, out="run")
    rows = replay("run")
    assert first_episode(rows, 3) == [[t, t, t + 1, 0, t == 7, t] for t in range(8)]
    assert first_episode(rows, 4) == [
        [2, 12, 3, 0, 0, 0],
        [3, 13, 4, 1, 0, 1],
        [6, 16, 7, 0, 0, 0],
        [7, 17, 8, 0, 1, 1],
    ]
    assert set(rows["env"]) == {0, 1, 3, 4}
    # 150 steps of each env are 18 episodes and 6 steps, in which b acts twice.
    assert (result.summary["env_steps"], len(rows["env"])) == (300, 300 + 2 * (18 * 4 + 2))

    returns = {"a": 28, "b": 58}
    assert result.summary["eval"]["agent_returns"] == returns
    assert (result.summary["eval"]["mean_return"], result.summary["eval"]["success_rate"]) == (
        43,
        1,
    )
    assert [latest("run", f"episode_return{end}") for end in ("", "/a", "/b")] == [43, 28, 58]
    assert records("run", "eval")[-1]["mean_return/b"] == 58
    episodes = [event for event in events if event.kind == "episode"]
    assert len(episodes) == 36 and {event.env for event in episodes} == {0, 1}
    assert all((e.episode_return, e.length, e.agent_returns) == (43, 8, returns) for e in episodes)


@pytest.mark.parametrize("isolated", [False, True])
def test_a_reward_on_anothers_turn_belongs_to_the_agents_last_move(solo, isolated):
    more = {"isolate_envs": isolated, "envs_per_explorer": 1}
    result = solo.train(Turns, **SCORED, **more, out="run")
    rows = replay("run")
    assert first_episode(rows, 0) == [[0, 2, 2, 0, 0, 0], [2, 8, 4, 0, 0, 1], [4, 0, 5, 1, 0, 2]]
    assert first_episode(rows, 1) == [[1, 4, 3, 0, 0, 0], [3, 16, 5, 1, 0, 1]]
    # The 1 that b gets before its first move counts in its return.
    assert result.summary["eval"]["agent_returns"] == {"a": 10, "b": 21}
    assert (result.summary["env_steps"], result.summary["episodes"]) == (300, 60)


def test_a_time_limit_truncates_the_agents_that_wait_too(solo):
    result = solo.train(Turns, **SCORED, max_episode_steps=3, envs_per_explorer=1, out="run")
    assert first_episode(replay("run"), 0) == [[0, 2, 2, 0, 0, 0], [2, 0, 3, 0, 1, 1]]
    assert first_episode(replay("run"), 1) == [[1, 4, 3, 0, 1, 0]]
    assert result.summary["eval"]["agent_returns"] == {"a": 2, "b": 5}


def test_no_update_comes_before_the_first_transition(solo):
    quick = {"learning_starts": 0, "updates_per_step": 1, "steps": 40}
    assert solo.train(Turns, **TINY, **quick, out="run").summary["updates"] == 40


@pytest.mark.parametrize("algo", ["ppo", "dqn", "sac", "td3", "ddpg", "tqc"])
def test_one_shared_policy_learns_with_every_algorithm(solo, algo):
    kinds = ["choice" if algo in ("ppo", "dqn") else "number"] * 2
    settings = {**TINY, "eval_episodes": 20, "updates_per_step": 0.5, "learning_rate": 0.01}
    settings = {**(PPO if algo == "ppo" else settings), "algo": algo, "steps": 1500}
    result = solo.train(Copying, env_kwargs={"kinds": kinds}, deterministic=True, **settings)
    assert result.summary["eval"]["agent_returns"] == {"agent_0": 4, "agent_1": 4}
    assert np.all(result.policy.act([1.0]) == result.policy.act([1.0], agent="agent_1"))


def test_a_round_of_ppo_is_full_although_agents_are_absent(cluster):
    result = cluster.train(Shifts, **{**SHORT_PPO, "steps": 500}, envs_per_explorer=1, out="run")
    # A round has 16 x 3 envs x 3 agents rows, and a step gives 1.5 of them.
    rounds = result.summary["updates"] / (2 * 144 / 16)
    assert result.summary["env_steps"] / rounds == pytest.approx(96, abs=4)


def test_separate_policies_learn_in_unlike_spaces_and_share_a_file(cluster):
    result = cluster.train(Copying, env_kwargs=UNLIKE, **PPO, steps=3000, out="run")
    assert result.summary["eval"]["agent_returns"] == {f"agent_{i}": 4 for i in range(3)}
    assert at_the_end(cluster, result, "entropy/agent_2") < 1
    policy = paramserver.load("run/policy.msgpack")
    assert policy.action_space["agent_2"].n == 5
    assert [policy.act([sign] * 3, agent="agent_2") for sign in (-1, 1)] == [0, 1]
    with pytest.raises(paramserver.InputError, match="name one of: agent_0, agent_1, agent_2"):
        policy.act([1.0])
    with pytest.raises(paramserver.InputError, match="the agents are not named"):
        cluster.evaluate(policy, "CartPole-v1")

    export("run", "all.onnx", False, False)
    export("run", "one.onnx", False, False, "agent_1")
    seen = {f"agent_{i}": np.full((1, 3 if i == 2 else 1), -1, np.float32) for i in range(3)}
    feed = {f"{name}/observation": value for name, value in seen.items()}
    actions = onnxruntime.InferenceSession("all.onnx").run([f"{k}/action" for k in seen], feed)
    actions += onnxruntime.InferenceSession("one.onnx").run(None, {"observation": seen["agent_1"]})
    for name, action in zip([*seen, "agent_1"], actions, strict=True):
        np.testing.assert_allclose(action, policy.act(seen[name], agent=name), atol=1e-5)
    played = run([*COMMAND, "play", "run", "--video", "a.gif"]).out
    assert "return 4 in 4 steps; by agent: agent_0 4, agent_1 4, agent_2 4" in played


def test_a_policy_whose_agent_never_comes_stays_as_it_was(solo):
    solo.train(Shifts, **{**SHORT_PPO, "steps": 1500}, policies="separate", out="run")
    rounds = [state["algorithm/returns/rounds"] for state in checkpoint("run").manifest.states]
    assert rounds[0] == rounds[1] > 3 and rounds[2] == 0


@pytest.mark.parametrize(
    "memory",
    [{"frame_stack": 4}, {"recurrent": "gru", "recurrent_size": 16, "sequence_length": 4}],
)
@pytest.mark.parametrize("kinds", [["choice"] * 2, ["choice", "wide"]])
def test_each_agent_has_a_memory_of_its_own(solo, memory, kinds):
    settings = {**PPO, **memory, "steps": 30_000, "stop_at_return": 4, "eval_every": 1000}
    result = solo.train(Delayed, env_kwargs={"kinds": kinds}, **settings, out="run")
    assert result.summary["status"] == "target_reached"


def test_a_central_critic_knows_what_only_the_state_shows(solo):
    losses = {}
    for central in (False, True):
        result = solo.train(Secret, **PPO, steps=3000, central_critic=central, out=f"run{central}")
        losses[central] = at_the_end(solo, result, "critic_loss")
        assert result.policy.observation_space.shape == (1,)
    assert losses[True] < losses[False] / 5
    rows = replay("runTrue")
    # The agent's own sign, then its number, the secret and the time.
    expected = np.column_stack([rows["env"] % 2, rows["reward"], rows["step"]])
    np.testing.assert_array_equal(rows["vector"][:, 1:], expected)


def test_without_a_state_it_reads_every_agent_that_is_present(solo):
    solo.train(Shifts, **SHORT_PPO, central_critic=True, out="run")
    vector = replay("run")["vector"]
    for agent, t, *central in vector[vector[:, 1] != 4]:
        b = [1, t] if t in (2, 3, 6, 7) else [0, 0]
        assert central == [agent, 0, t, *b, 0, 0]


def test_a_central_critic_gets_images_as_small_as_the_policy_does(solo):
    class Pictures(Shifts):
        def observation_space(self, agent):
            return box((16, 16), 0, 255, np.uint8)

        def seen(self, agents):
            return dict.fromkeys(agents, np.full((16, 16), self.t, np.uint8))

    solo.train(Pictures, **SHORT_PPO, central_critic=True, image_size=8, out="run")
    rows = replay("run")
    assert rows["image1"].shape[1:] == (8, 8, 1)
    np.testing.assert_array_equal(rows["image0"], rows["image1"])


def test_a_deterministic_run_is_the_same_on_any_number_of_explorers(cluster, solo):
    settings = {**SHORT_PPO, "steps": 5000, "deterministic": True, "self_play": True}
    cluster.train(Nim, **settings, envs_per_explorer=1, out="a")
    solo.train(Nim, **settings, envs_per_explorer=3, out="b")
    assert Path("a/policy.msgpack").read_bytes() == Path("b/policy.msgpack").read_bytes()


@pytest.mark.parametrize(
    ("env", "more"),
    [
        ("agent_toys:Copying", {"env_kwargs": UNLIKE, "central_critic": True}),
        ("agent_toys:Nim", {"self_play": True}),
    ],
)
def test_a_run_under_mpiexec_resumes_after_a_kill(env, more):
    settings = {**PPO, **more, "steps": 10**9, "checkpoint_seconds": 0.2, "resume": True}
    with Job(train_command(env, mpiexec(3), **settings)) as job:
        until(lambda: any(r["env_steps"] > 6000 for r in records("run", "train")[:-1]))
        job.rank(0).send_signal(signal.SIGKILL)
        job.end()
    before = checkpoint("run").manifest
    run(train_command(env, mpiexec(2), **{**settings, "steps": before.steps + 1}))
    after = checkpoint("run").manifest
    assert (
        summary("run")["status"] == "finished"
        and after.parts.server.updates > before.parts.server.updates > 0
    )
    opponents = before.parts.opponents
    assert after.parts.opponents[: len(opponents)] == opponents
    assert (len(opponents) > 2) == ("self_play" in more)
    score = json.loads(run([*COMMAND, "eval", "run", "--json"]).out)
    assert score["mean_return"] > (0.4 if "self_play" in more else 3.5)


def test_mpe2s_speaker_and_listener_are_understood(solo, capsys):
    env = "mpe2.simple_speaker_listener_v4:parallel_env"
    result = solo.train(env, **SHORT_PPO, central_critic=True, out="run")
    assert set(result.summary["eval"]["agent_returns"]) == {"speaker_0", "listener_0"}
    out = capsys.readouterr().out
    assert "a policy for each" in out and "the env's state()" in out and "Discrete(5)" in out


def changed(base, **members):
    return type("Changed", (base,), members)


def stepping(change):
    return changed(Copying, step=lambda self, actions: change(*Copying.step(self, actions)))


unlike = functools.partial(Copying, **UNLIKE)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (unlike, {"policies": "shared"}, "cannot share a policy, since for agent_1 action"),
        (unlike, {"algo": "dqn"}, "only from rollouts.*agent_1.*--algo ppo"),
        (Copying, {"algo": "dqn", "central_critic": True}, "dqn would ignore central_critic"),
        ("CartPole-v1", {"central_critic": True}, "central_critic needs several agents"),
        ("CartPole-v1", {"policies": "separate"}, "policies needs several agents"),
        ("CartPole-v1", {"self_play": True}, "two sides, but CartPole-v1 has one agent"),
        (Shifts, {"self_play": True}, "two sides, but shifts has the agents a, b, c"),
        (Shifts, {"eval_opponent": "random"}, "an opponent needs a game of two sides"),
        (
            Nim,
            {"eval_opponent": "nowhere"},
            "eval_opponent must be a run, a policy, a rule or random",
        ),
        (Nim, {"self_play": True, "policies": "separate"}, "one policy for both sides"),
        (Copying, {"eval_env": Shifts}, "evaluation env.*differs.*for a observation"),
        (changed(Shifts, possible_agents=[]), {}, "must list in possible_agents"),
        (changed(Shifts, possible_agents=["a"]), {}, "'b' is not among its possible_agents"),
        (changed(Turns, _was_dead_step=lambda *_: None), {}, "call self._was_dead_step"),
        (stepping(lambda o, r, *rest: (o, 1.0, *rest)), {}, "reward must be a dict by agent"),
        (stepping(lambda o, *rest: ({}, *rest)), {}, "for agent_0, observation is None"),
        (
            stepping(lambda o, r, *rest: (o, {"agent_1": np.inf}, *rest)),
            {},
            "for agent_1, reward is inf",
        ),
    ],
)
def test_what_cannot_work_is_named(solo, env, settings, message):
    with pytest.raises(paramserver.Error, match=message):
        solo.train(env, steps=100, **settings, out="run")


def test_a_failed_env_is_rebuilt_and_the_others_go_on(solo):
    def step(self, actions):
        self.age = getattr(self, "age", 0) + 1
        assert self.age < 20
        return Shifts.step(self, actions)

    result = solo.train(changed(Shifts, step=step), **COLLECT, max_env_restarts=5, out="run")
    assert result.summary["env_restarts"] >= 8 and latest("run", "episode_return") == 43
    rows = replay("run")
    np.testing.assert_array_equal(rows["next_vector"][:, 1], rows["vector"][:, 1] + 1)
