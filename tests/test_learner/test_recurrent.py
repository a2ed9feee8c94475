"""Policies with a memory: their mathematics, and that no state goes where it should not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import paramserver
from learner.replay import ring, sequences
from learner.updates import batches
from paramserver.core.policy import policy as policies
from paramserver.core.policy import recurrent

import toys
from helpers import run_files
from helpers.plans import set_up
from helpers.policies import exported, onnx_outputs, samples, shaken
from helpers.short_runs import SHORT, SHORT_PPO
from toys import box

SMALL = {"recurrent_size": 8, "sequence_length": 4, "burn_in": 3}


def close(value, expected):
    np.testing.assert_allclose(value, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_the_cells_equal_those_of_flax(kind):
    rng, order = np.random.default_rng(0), {"gru": "zrn", "lstm": "fiog"}[kind]
    x, output, cell = rng.normal(size=(3, 5, 4)).astype(np.float32)
    (w, u), theirs = rng.normal(size=(2, len(order), 4, 4)), {}
    b = rng.normal(size=(len(order), 4))
    for i, gate in enumerate(order):
        theirs |= {f"i{gate}": {"kernel": w[i]}, f"h{gate}": {"kernel": u[i]}}
        theirs[f"{'i' if kind == 'gru' else 'h'}{gate}"]["bias"] = b[i]
    ours = {"w": np.hstack(w), "u": np.hstack(u), "b": b.ravel()}
    if kind == "gru":
        theirs["hn"]["bias"] = np.zeros(4)
        state, expected = output, nn.GRUCell(4).apply({"params": theirs}, output, x)[0]
    else:
        state = np.hstack([output, cell])
        expected = np.hstack(nn.LSTMCell(4).apply({"params": theirs}, (cell, output), x)[0][::-1])
    # The last of its inputs stands for the action, which the carry holds.
    found = recurrent.advance(np, kind, ours, [x[:, :3]], np.hstack([state, x[:, 3:]]))
    close(found[1], expected)
    close(found[0], expected[:, :4])


def played(actor, weights, lengths, steps):
    """Rows of each env in turn, with the outputs that the NumPy actor had before and after them."""
    rng, rows = np.random.default_rng(0), []
    for env, length in enumerate(lengths):
        for t in range(steps):
            if t % length == 0:
                state, seen = actor.initial_state(1), rng.normal(size=(1, 2)).astype(np.float32)
            first = np.array([t % length == 0])
            row = {"vector": seen, **actor.carry(state, first)}
            before, state = actor.step(weights, state, {"vector": seen}, first)
            action, seen = rng.integers(3, size=(1, 1)), rng.normal(size=(1, 2)).astype(np.float32)
            state = actor.acted(state, action)
            after, _ = actor.step(weights, state, {"vector": seen}, np.array([False]))
            row |= {"action": action, "next_vector": seen, "before": before.outputs}
            numbers = {"env": env, "episode": t // length, "step": t % length, "reward": 0}
            numbers |= {"terminated": False, "truncated": t % length == length - 1}
            rows.append(row | {"after": after.outputs} | {k: [v] for k, v in numbers.items()})
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


@pytest.mark.parametrize(
    "options",
    [
        {"algo": "ppo", "recurrent": "lstm", "rollout_steps": 24},
        {"algo": "sac", "recurrent": "gru", "n_step": 3, "frame_stack": 2, "updates_per_step": 1},
        {"algo": "sac", "recurrent": "lstm", "n_step": 1, "prioritized": True},
    ],
)
def test_the_learner_sees_each_row_as_its_explorer_did(options):
    given = {**SMALL, "envs_per_explorer": 3, "net_arch": [8], "batch_size": 16, **options}
    (spec,) = set_up(lambda: toys.Spaced(box(2), spaces.Discrete(3)), **given).policies
    network = spec.run.algorithm(spec.settings, spec.shapes).policy_network(last_gain=1)
    params = jax.tree.map(np.array, jax.jit(network.init)(jax.random.key(0)))
    rows = played(spec.actor, {"network": params, "normalizer": None}, (2, 7, 50), 24)
    sampler = spec.sampler(False, None)
    sampler.add(ring.complete(rows, sampler.buffer.schema))
    sample, slots = sampler.next(0.0)
    assert jax.tree.map(jax.typeof, sample) == jax.tree.map(jax.typeof, sampler.example())

    @jax.jit
    @jax.vmap
    def outputs(rows):
        batch = batches.batch(spec, rows, None, None, None, 0.0)
        return [network.apply(params, x) for x in (batch.obs, batch.next_obs, batch.critic_obs)]

    now, later, from_zeros = outputs(sample)
    last = sequences.later(sampler.buffer, slots.ravel(), options.get("n_step", 1))[:, -1]
    close(now, rows["before"][slots])
    close(later, rows["after"][last.reshape(slots.shape)])
    # A critic has no stored carry, so only the burn-in takes it back to an episode's start.
    step = rows["step"][slots]
    assert (sample["history"]["elapsed"].ravel() == step.ravel()).all()
    assert (sample["history"]["next_elapsed"].ravel() == rows["step"][last] + 1).all()
    close(from_zeros[step < 4], now[step < 4])
    assert (jnp.abs(from_zeros - now)[step > 8].max(axis=-1) > 1e-5).all()


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.integers(1, 5), st.integers(1, 40))
def test_sequences_stay_in_their_episode_and_favour_no_row(lengths, length, capacity):
    rows = ring.Ring(dict.fromkeys(("env", "episode", "step", "reward"), ((), int)), capacity)
    for episode, steps in enumerate(lengths):
        for step in range(steps):
            numbers = {"env": episode % 2, "episode": episode, "step": step, "reward": 0}
            rows.add({name: np.array([value]) for name, value in numbers.items()})
    anchors = rows.slots(rows.start, rows.end)
    slots = sequences.around(rows, anchors, length)
    assert (rows.take("episode", slots) == rows.take("episode", anchors)[:, None]).all()
    assert (np.bincount(slots.ravel()) == length).all()


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ({}, {"algo": "ppo", "recurrent": "gru", "steps": 12_000}),
        ({"image": True}, {"algo": "dqn", "recurrent": "lstm", "steps": 3000}),
        ({"continuous": True}, {"algo": "sac", "recurrent": "gru", "steps": 3000}),
        (
            {"continuous": True},
            {"algo": "td3", "recurrent": "gru", "steps": 3000, "network": "encoders:Dense"},
        ),
    ],
)
def test_a_cue_is_remembered(solo, env, options):
    sizes = {
        **SMALL,
        "burn_in": 5,
        "net_arch": [32],
        "batch_size": 32,
        "eval_episodes": 30,
        "eval_every": 10**6,
    }
    result = solo.train(toys.Cue, env_kwargs=env, deterministic=True, **sizes, **options)
    assert result.summary["eval"]["mean_return"] == 1


def test_no_state_crosses_an_episodes_end_a_restart_or_from_one_env_to_another(solo):
    # With no updates, the saved policy is the one that acted all along.
    options = {**SHORT, **SMALL, "updates_per_step": 0, "learning_starts": 0, "eval_every": 0}
    del options["eval_episodes"]
    options |= {"algo": "dqn", "recurrent": "lstm", "max_env_restarts": 1000, "out": "a"}
    result = solo.train(toys.Cue, env_kwargs={"crash": 0.05}, **options)
    assert result.summary["env_restarts"] > 5
    rows, (actor, weights) = run_files.replay("a"), policies.of_agent(result.policy, None)
    for env, episode in set(zip(rows["env"], rows["episode"], strict=True)):
        state = actor.initial_state(1)
        for i in np.flatnonzero((rows["env"] == env) & (rows["episode"] == episode)):
            close(rows["carry"][i], state["carry"][0])
            _, state = actor.step(
                weights, state, {"vector": rows["vector"][[i]]}, np.zeros(1, bool)
            )
            state = actor.acted(state, rows["action"][[i]])
    assert rows["carry"][:, :16].any()


@pytest.mark.parametrize(
    "options",
    [{**SHORT_PPO, "recurrent": "lstm"}, {**SHORT, "algo": "dqn", "recurrent": "gru"}],
)
def test_a_deterministic_run_resumes_exactly_on_other_explorers(solo, cluster, options):
    options = {**options, **SMALL, "env": toys.Cue, "env_kwargs": {"length": 70}, "steps": 600}
    options |= {"deterministic": True, "eval_every": 10**6}
    whole = solo.train(**options, envs_per_explorer=3).policy

    def stop(event):
        if event.env_steps >= 250:
            event.run.stop()

    assert (
        solo.train(**options, envs_per_explorer=3, out="a", callback=stop).summary["env_steps"]
        < 600
    )
    resumed = cluster.train(
        **options, envs_per_explorer=1, out="a", resume=True, unset=["callback"]
    ).policy
    assert policies.to_bytes(resumed) == policies.to_bytes(whole)


@pytest.mark.parametrize(
    ("action", "options"),
    [
        (toys.Tools.action_space, {**SHORT_PPO, "recurrent": "lstm", "network": "encoders:Dense"}),
        (box(2), {**SHORT, "recurrent": "gru", "action_noise": "parameter"}),
    ],
)
def test_predict_and_onnx_carry_the_same_state(solo, action, options):
    policy = shaken(solo.train(lambda: toys.Spaced(box(3), action), **SMALL, **options).policy)
    with pytest.raises(paramserver.InputError, match=r"has a memory.*policy\.predict"):
        policy.act(np.zeros(3))
    session, state, alone = exported(policy), None, None
    theirs = np.zeros((4, session.get_inputs()[-1].shape[1]), np.float32)
    for t, seen in enumerate(samples(box((4, 3)), 6)):
        starts = np.array([False, t == 3, True, False])
        _, state = policy.predict(seen, state, starts)
        _, alone = policy.predict(seen[1], None if t == 3 else alone)
        theirs[starts] = 0
        theirs = onnx_outputs(session, [seen], state=theirs)["next_state"]
        close(theirs, state[0])
        close(alone[0][0], state[0][1])
    assert not np.allclose(policy.predict(seen)[1][0][0], state[0][0])


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (toys.Reach, {"recurrent": "gru"}, "does not work with hindsight.*--no-her"),
        (toys.Cue, {"recurrent": "gru", "batch_size": 100}, "batch_size is 100.*multiple of 16"),
        (toys.Cue, {"recurrent": "gru", "rollout_steps": 20}, "rollout_steps is 20"),
        (toys.Cue, {"burn_in": 5}, "burn_in would be ignored, since recurrent is off"),
    ],
)
def test_settings_that_cannot_work_are_refused(solo, env, options, message):
    with pytest.raises(paramserver.InputError, match=message):
        solo.train(env, **options)
