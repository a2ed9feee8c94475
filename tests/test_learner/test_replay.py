"""The replay against a plain list of episodes."""

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from learner.replay import capacity, ring
from learner.replay.goals import Batched, Goals
from learner.replay.prioritized import Priorities
from learner.replay.replay_sampler import ReplaySampler
from learner.replay.rollout_sampler import RolloutSampler
from learner.replay.sampler import SavedSampler
from learner.replay.transitions import recorded, transitions
from paramserver.core.config.declarations import Settings
from paramserver.core.config.run_plan import PolicyPlan
from paramserver.core.formats import codec
from paramserver.core.spaces.env_description import EnvDescription
from paramserver.core.spaces.observations import ObservationLayout
from paramserver.core.spaces.space import Space
from workers.envs.describe import describe
from workers.envs.layers import attribute

import toys

NUMBER = Space("Box", np.zeros(1), np.ones(1))
IMAGE = Space("Box", np.zeros((8, 8), np.uint8), np.full((8, 8), 255, np.uint8))


def run_with(**values):
    return Settings.of({"frame_stack": 1, **values})


def schema_of(env, **values):
    return capacity.columns(run_with(**values), PolicyPlan(run_with(), env), masked=False)


SCHEMA = schema_of(
    EnvDescription("", Space("Dict", keys=("a", "b"), parts=(NUMBER, IMAGE)), NUMBER)
)

# Each step is an env, and how its episode ends there. "cut" is a restart, which sets no flag.
STEPS = st.lists(
    st.tuples(st.integers(0, 2), st.sampled_from([*"......", "terminated", "truncated", "cut"])),
    min_size=1,
    max_size=60,
)


def history(steps):
    """Rows in which every observation is a number that no other has."""
    fresh, rows = iter(range(1, 256)), []
    envs = {env: (0, 0, next(fresh)) for env in range(3)}
    for env, ending in steps:
        episode, step, seen = envs[env]
        after = next(fresh)
        row = {"env": env, "episode": episode, "step": step, "action": 0, "reward": after}
        row |= {"vector": seen, "image0": seen, "next_vector": after, "next_image0": after}
        rows.append(
            {**row, "terminated": ending == "terminated", "truncated": ending == "truncated"}
        )
        envs[env] = (episode, step + 1, after) if ending == "." else (episode + 1, 0, next(fresh))
    return rows


def columns(rows, schema=SCHEMA):
    return {
        name: np.array([np.full(shape, row[name]) for row in rows], dtype)
        for name, (shape, dtype) in schema.items()
    }


def replay_sampler(schema, capacity, goals=None, **settings):
    """It makes one batch at a time."""
    usual = {"gamma": 0.5, "batch_size": 1, "updates_per_step": (1, 1), "steps": 1}
    run = run_with(**{**usual, **settings}, buffer_size=capacity)
    return ReplaySampler(run, schema, lambda rows: 1, goals)


def filled(rows, capacity, chunk):
    sampler = replay_sampler(SCHEMA, capacity)
    for first in range(0, len(rows), chunk):
        sampler.add(columns(rows[first : first + chunk]))
    return sampler.buffer


def sample_all(held, n_step, frames):
    return transitions(held, held.slots(held.start, held.end), recorded(held), 0.5, n_step, frames)


@given(STEPS, st.integers(1, 40), st.integers(1, 50), st.integers(1, 4), st.integers(1, 4))
def test_returns_and_stacks_never_leave_their_episode(steps, capacity, chunk, n_step, frames):
    rows = history(steps)
    kept, sample = rows[-capacity:], sample_all(filled(rows, capacity, chunk), n_step, frames)
    assert len(sample["reward"]) == len(kept)
    for i, row in enumerate(kept):
        episode = [r for r in kept if (r["env"], r["episode"]) == (row["env"], row["episode"])]
        at = episode.index(row)
        used = episode[at : at + n_step]
        assert sample["reward"][i] == sum(0.5**k * r["reward"] for k, r in enumerate(used))
        assert sample["discount"][i] == (0 if used[-1]["terminated"] else 0.5 ** len(used))
        seen = [episode[0]["vector"]] * frames + [r["next_vector"] for r in episode]
        for name, end in (("obs", at), ("next_obs", at + len(used))):
            assert sample[name]["vector"][i, :, 0].tolist() == seen[end : end + frames]
            assert sample[name]["image0"][i, :, 3, 3, 0].tolist() == seen[end : end + frames]


@given(STEPS, st.integers(1, 40), st.integers(1, 20))
def test_a_ring_comes_back_whole_from_its_segments(steps, capacity, size):
    held = filled(history(steps), capacity, 7)
    again = ring.Ring(SCHEMA, capacity)
    again.start = again.end = held.start
    for start in range(held.start, held.end, size):
        segment = codec.encode(held.export(start, min(start + size, held.end)))
        again.add(ring.expand(codec.decode(segment)))
    np.testing.assert_equal(sample_all(again, 3, 3), sample_all(held, 3, 3))


def test_a_rollout_continues_only_within_one_episode_of_one_env():
    run = run_with(gamma=0.5, rollout_steps=3, explorers=1, envs_per_explorer=2, frame_stack=2)
    sampler = RolloutSampler(run, SCHEMA, lambda rows: 1)
    steps = [(0, "."), (0, "truncated"), (0, "."), (1, "cut"), (1, "."), (1, "terminated")]
    rows = history(steps * 2)
    for one_round in (rows[:6], rows[6:]):
        sampler.add(columns(one_round))
        sample, _ = sampler.next(0)
        assert sample["continues"].tolist() == [[True, False, False, False, True, False]]
        assert sample["discount"].tolist() == [[0.5] * 5 + [0]]


@given(st.integers(1, 12), st.integers(0, 9))
def test_the_size_of_the_returns_does_not_depend_on_the_length_of_a_round(length, seed):
    rng = np.random.default_rng(seed)
    endings = rng.choice([".", "terminated", "cut"], (3, 2, length), p=[0.9, 0.05, 0.05])
    rows = history([(env, end) for (_, env, _), end in np.ndenumerate(endings)])
    rows = [{**row, "reward": rng.normal()} for row in rows]
    run = run_with(gamma=0.9, rollout_steps=length, explorers=1, envs_per_explorer=2)
    total, saved = 0, SavedSampler()
    for first in range(0, len(rows), 2 * length):
        sampler = RolloutSampler(run, SCHEMA, lambda rows: 1)  # Resumed at every round.
        sampler.restore(saved)
        sampler.add(columns(rows[first : first + 2 * length]))
        total += sampler.next(0)[0]["return_square"].sum()
        saved = sampler.save()

    def discounted_return(row):
        later = [r for r in rows if (r["env"], r["episode"]) == (row["env"], row["episode"])]
        return sum(0.9**k * r["reward"] for k, r in enumerate(later[row["step"] :]))

    assert total == pytest.approx(sum(discounted_return(row) ** 2 for row in rows), rel=1e-3)


def test_each_frame_is_stored_once_as_bytes():
    held = filled(history([(0, ".")] * 50), 50, 8)
    assert [name for name in held.columns if "image" in name] == ["image0"]
    exported = held.export(0, 50)
    assert exported["image0"].dtype == np.uint8 and len(exported["next_image0"]) == 1
    assert ring.row_bytes(SCHEMA) < 2 * 64


def test_priorities_set_how_often_a_row_is_drawn_and_what_it_weighs():
    priorities = Priorities(5)
    priorities.learn(np.array([0, 2, 4]), np.array([1, -(2 ** (1 / 0.6)), 5 ** (1 / 0.6)]))
    slots = priorities.draw(np.random.default_rng(0), (1, 80_000))
    weights = priorities.weights(priorities.get(slots), progress=1.0)
    np.testing.assert_allclose(np.bincount(slots[0]) / 10_000, [1, 0, 2, 0, 5], atol=0.05)
    # At the end of a run, the weights undo the bias fully.
    np.testing.assert_allclose(np.bincount(slots[0], weights[0])[::2] / 80_000, 1 / 3, atol=0.01)
    assert priorities.highest == pytest.approx(5)


def goal_sampler(env, capacity, **settings):
    facts = describe(env, None)
    layout = ObservationLayout(facts.observation_space)
    goals = Goals(layout, attribute(env, "compute_reward"), attribute(env, "compute_terminated"))
    schema = schema_of(facts, her=True)
    return replay_sampler(schema, capacity, goals, **settings), layout, schema


def goal_sample(env, n_step=1):
    """Batches from 30 random episodes, as (achieved next, desired, reward, discount)."""
    sampler, layout, schema = goal_sampler(env, 1000, batch_size=4000, n_step=n_step)
    rng, visited = np.random.default_rng(0), {}
    for episode in range(30):
        seen, _ = env.reset(seed=episode)
        for step in range(20):
            action = rng.uniform(-1, 1, 1).astype(np.float32)
            after, reward, terminated, truncated, info = env.step(action)
            row = {"env": 0, "episode": episode, "step": step, "action": action, "reward": reward}
            row |= {"vector": layout.convert(seen)[0]["vector"][0], "info": None}
            row |= {"next_vector": layout.convert(after)[0]["vector"][0]}
            rows = columns([{**row, "terminated": terminated, "truncated": truncated}], schema)
            sampler.add({**rows, "info": codec.blobs([codec.encode(info)])})
            visited.setdefault(float(after["achieved_goal"][0]), []).append((episode, step))
            seen = after
            if terminated:
                break
    assert not any(
        b"unread" in info for info in sampler.buffer.columns["info"][: len(sampler.buffer)]
    )
    sample, slots = sampler.next(0)
    achieved, desired = sample["next_obs"]["vector"][0, :, 0, :2].T
    assert np.array_equal(desired, sample["obs"]["vector"][0, :, 0, 1])
    places = (sampler.buffer.take(name, slots[0]) for name in ("episode", "step"))
    relabelled = [
        (visited[g], p) for g, *p in zip(desired.tolist(), *places, strict=True) if g in visited
    ]
    assert len(relabelled) / 4000 == pytest.approx(0.8, abs=0.03)
    assert all(any(e == row[0] and s >= row[1] for e, s in seen) for seen, row in relabelled)
    return abs(achieved - desired) < 0.1, sample["reward"][0], sample["discount"][0]


class OnePair(toys.Reach):
    def compute_reward(self, achieved, desired, info):
        return float(np.linalg.norm(achieved - desired) < self.radius) - 1


class OnlyBatches(toys.Reach):
    def step(self, action):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self, "compute_reward", super().compute_reward)
            return super().step(action)

    def more_info(self):
        return {"unread": np.zeros(1000)}

    def compute_reward(self, achieved, desired, info):
        return (np.linalg.norm(achieved - desired, axis=1) < self.radius) - 1.0


class ReadsInfo(toys.Reach):
    def more_info(self):
        return {"bonus": 10, "large": np.zeros(100)}

    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) + info.get("bonus", 0)


class SaysTerminated(toys.Reach):
    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) < self.radius)


@pytest.mark.parametrize(
    ("env", "miss", "ends"),
    [
        (toys.Reach(1), -1, False),
        (OnePair(1), -1, False),
        (OnlyBatches(1), -1, False),
        (gymnasium.wrappers.RecordEpisodeStatistics(ReadsInfo(1)), 9, False),
        (toys.Reach(1, win=1, ends=True), 0, True),
        (SaysTerminated(1, ends=True), -1, True),
    ],
)
def test_hindsight_relabels_reward_and_termination(env, miss, ends):
    reached, reward, discount = goal_sample(env)
    assert np.array_equal(reward, miss + reached) and 0.1 < reached.mean() < 0.9
    assert np.array_equal(discount, np.where(reached & ends, 0, 0.5))


def test_with_dense_rewards_the_episodes_show_how_near_a_goal_ends_them():
    class Dense(toys.Reach):
        def compute_reward(self, achieved, desired, info):
            return -np.linalg.norm(achieved - desired, axis=-1)

    _, reward, discount = goal_sample(Dense(1, ends=True))
    near, far = reward > -0.1, reward < -0.12
    assert min(near.mean(), far.mean()) > 0.1
    assert not discount[near].any() and discount[far].all()


def test_a_relabelled_n_step_return_ends_where_the_new_goal_is_reached():
    reached, reward, discount = goal_sample(toys.Reach(1, win=1, ends=True), n_step=3)
    assert set(reward[reached]) == {1, 0.5, 0.25} and not discount[reached].any()
    assert not reward[~reached].any() and discount[~reached].all()


def test_hindsight_favours_the_steps_that_lead_somewhere():
    sampler, _, schema = goal_sampler(toys.Reach(1), 100, batch_size=1000)
    # Of 10 episodes, only the first moves anything, at its step 1.
    for episode, step in np.ndindex(10, 10):
        row = {"env": 0, "episode": episode, "step": step, "action": 0, "reward": -1, "info": None}
        row |= {"terminated": False, "truncated": step == 9}
        row |= {
            "vector": [episode > 0 or step > 1, 2, 0],
            "next_vector": [episode > 0 or step > 0, 2, 0],
        }
        sampler.add({**columns([row], schema), "info": codec.blobs([codec.encode({})])})
    leading = np.concatenate([sampler.next(0)[1] for _ in range(20)]) < 2
    assert leading[:, :500].mean() == pytest.approx(1 - 0.98**33, abs=0.02)
    assert leading[:, 500:].mean() == pytest.approx(0.02, abs=0.005)


def test_a_function_that_mixes_up_a_batch_is_applied_row_by_row():
    achieved, desired = np.random.default_rng(0).normal(size=(2, 3, 3))
    first_entry = Batched(lambda a, d, info: a[0] - d[0], "compute_reward")
    values = first_entry(achieved, desired, codec.blobs([b""] * 3))
    np.testing.assert_allclose(values, achieved[:, 0] - desired[:, 0], rtol=1e-6)


def test_with_recency_a_rows_chance_grows_with_its_place():
    """The ring has wrapped. With the power 1, its quarters get 1, 3, 5 and 7 sixteenths."""
    rows = ring.Ring({"reward": ((), np.float64)}, 100)
    rows.start, rows.end = 30, 130
    places = (rows.draw(np.random.default_rng(0), 100_000, recency=1) - 30) % 100
    np.testing.assert_allclose(np.bincount(places // 25) / 6250, [1, 3, 5, 7], rtol=0.04)
