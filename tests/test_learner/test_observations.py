"""Nothing that an env shows is lost on its way to the networks."""

import jax
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st

import paramserver
from learner.algorithms import ALGORITHMS
from learner.updates import normalizer
from paramserver.core.policy import networks
from paramserver.core.spaces.observations import ObservationLayout
from workers.envs.describe import describe

import quizzes
import toys
from helpers.plans import set_up
from helpers.run_files import replay
from helpers.short_runs import COLLECT, SHORT, TINY

QUICK_PPO = {**TINY, "algo": "ppo", "steps": 768, "rollout_steps": 16, "deterministic": True}
QUICK_PPO |= {"eval_episodes": 40, "eval_every": 10**6, "learning_rate": 0.01}


@settings(max_examples=25)
@given(st.integers(8, 130), st.integers(8, 130), st.sampled_from([0, 8, 40]), st.integers(0, 99))
@example(64, 64, 40, 0)
@example(80, 80, 0, 0)
@example(224, 224, 40, 0)
def test_each_pixel_of_any_image_can_change_the_outputs(height, width, image_size, seed):
    space = toys.box((height, width), 0, 255, np.uint8)
    given = {"algo": "td3", "net_arch": (4,), "image_size": image_size}
    (spec,) = set_up(lambda: toys.Spaced(space, toys.box(1)), **given).policies
    shapes = jax.eval_shape(
        ALGORITHMS["td3"](spec.settings, spec.shapes).actor.init, jax.random.key(0)
    )
    # With weights above 0, no ReLU hides a pixel, and each adds to the outputs.
    params = jax.tree.map(lambda x: np.full(x.shape, 0.1 * (len(x.shape) > 1), np.float32), shapes)
    rng = np.random.default_rng(seed)
    corners = [(y, x) for y in (0, height - 1) for x in (0, width - 1)]
    places = corners + [(rng.integers(height), rng.integers(width)) for _ in range(4)]
    images = np.zeros((len(places) + 1, height, width), np.uint8)
    for image, place in zip(images, places, strict=False):
        image[place] = 1
    stack = {name: x[:, None] for name, x in spec.layout.convert(images)[0].items()}
    features = networks.features(np, params, spec.preprocessors[0](np, stack, None))
    *marked, blank = networks.outputs(np, params, features, "relu")[:, 0]
    assert blank == 0 and min(marked) > 0


@settings(max_examples=25)
@given(st.integers(2, 20), st.integers(0, 99))
def test_shrinking_keeps_the_exact_mean_of_each_square(shrink, seed):
    side = 8 * shrink
    env = describe(toys.Spaced(toys.box((side, side), 0, 255, np.uint8), toys.box(1)), None)
    layout = ObservationLayout(env.observation_space.with_readings(8))
    image = np.random.default_rng(seed).integers(0, 256, (side, side), np.uint8)
    stored = layout.convert(image)[0]["image0"][0, ..., 0] / layout.leaves[0].levels
    np.testing.assert_allclose(stored, image.reshape(8, shrink, 8, shrink).mean((1, 3)), 1e-6)


@pytest.mark.parametrize(("size", "row", "value"), [(64, slice(-2, None), 255), (80, 10, 1)])
def test_a_mark_at_the_edge_or_a_faint_one_is_learnt(solo, size, row, value):
    run = {**QUICK_PPO, "learning_rate": 1e-3, "net_arch": [64], "batch_size": 32}
    result = solo.train(lambda: quizzes.marked(size, row, value), **run)
    assert result.summary["eval"]["mean_return"] == 1


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_the_scale_and_the_offset_of_an_observation_leave_learning_as_good(solo, algo):
    run = QUICK_PPO
    if algo == "dqn":
        run = {**SHORT, "algo": "dqn", "steps": 600, "updates_per_step": 1, "deterministic": True}
        run |= {"eval_episodes": 40, "eval_every": 10**6}
    rng = np.random.default_rng(0)
    scales = 10.0 ** rng.uniform(-25, 20, 3)
    cases = [(1, 0), (1e-9, 0), (30, 1.7e9), *((s, s * 10 ** rng.uniform(0, 11)) for s in scales)]
    for scale, offset in cases:
        arguments = {"scale": float(scale), "offset": float(offset)}
        result = solo.train(quizzes.gauge, env_kwargs=arguments, **run)
        assert result.summary["eval"]["mean_return"] == 1, arguments


def test_a_timestamp_keeps_its_seconds_in_the_policy_its_export_and_later_runs(solo):
    def clock():  # It declares float32, as a Box does by default.
        return quizzes.gauge(30, 1.7e9, np.float32)

    policy = solo.train(clock, out="first", **QUICK_PPO).policy
    times = 1.7e9 + np.array([[-10.0], [10.0]])
    assert policy.act(times).tolist() == [0, 1]
    assert "observation: float64" in paramserver.export(policy, "p.onnx")
    session = onnxruntime.InferenceSession("p.onnx")
    assert session.run(None, {"observation": times})[0].tolist() == [0, 1]
    later = solo.train(clock, init_from="first", **{**QUICK_PPO, "steps": 128}).policy
    assert later.act(times).tolist() == [0, 1]

    solo.train(clock, algo="dqn", replay_from="first", seed=1, out="second", **COLLECT)
    solo.train(clock, out="second", resume=True, steps=400)
    rows = replay("second", np.float64)
    seen = rows["vector"][:, 0] - 1.7e9
    assert len(seen) > 500 and (((seen > 0) == rows["action"][:, 0]) == rows["reward"]).all()


def test_hindsight_gets_far_away_goals_as_the_env_gave_them(solo):
    class FarAway(toys.Reach):
        def observe(self):
            return {name: 1e9 + x.astype(float) for name, x in super().observe().items()}

        def __init__(self):
            super().__init__()
            place = toys.box(2, -np.inf, np.inf, np.float64)
            self.observation_space = spaces.Dict(dict.fromkeys(self.observation_space, place))

        def compute_reward(self, achieved, desired, info):
            if achieved is not self.x:
                assert abs(np.array([achieved, desired]) - 1e9).max() < 2.001
            return super().compute_reward(achieved, desired, info)

    assert solo.train(FarAway, out="run", **SHORT).summary["updates"]
    assert len(np.unique(replay("run", np.float64)["vector"])) > 500


def test_a_reward_keeps_its_last_digits_beside_a_large_constant(solo):
    paid = {"wage": 1e9, "ends": False}
    result = solo.train(quizzes.gauge, env_kwargs=paid, **QUICK_PPO)
    assert result.summary["eval"]["mean_return"] == 1e9 + 1


@settings(max_examples=15)
@given(st.floats(-30, 30), st.integers(0, 99))
def test_the_normaliser_finds_the_spread_of_numbers_of_any_size(exponent, seed):
    rows = np.random.default_rng(seed).normal(3, 1, (3, 50, 2)) * [10**exponent, 0]
    statistics = normalizer.init(2)
    for part in rows.astype(np.float32):
        statistics = normalizer.update(statistics, part)
    scale = normalizer.scaling(statistics)["scale"]
    assert scale.tolist() == pytest.approx([1 / rows[..., 0].std(), 0], rel=1e-3, abs=0)


def test_discrete_values_that_float32_would_confuse_are_refused():
    dates = spaces.Discrete(31, start=20270101)
    with pytest.raises(paramserver.InputError, match="Let them start at 0"):
        describe(toys.Spaced(dates, toys.box(1)), None)


@pytest.mark.parametrize(("sensors", "size"), [(3, 10 / 3), (40, 0.5)])
def test_many_inputs_that_mostly_rest_do_not_drown_the_others(sensors, size):
    """Each rests at 7, and at a twelfth of the steps is 9. That is 3.3 deviations off."""
    rng = np.random.default_rng(0)
    resting = 7 + 2 * (rng.random((20_000, sensors)) < 1 / 12)
    rows = np.hstack([3 * rng.normal(size=(20_000, 1)), resting]).astype(np.float32)
    scaling = normalizer.scaling(normalizer.update(normalizer.init(1 + sensors, True), rows))
    assert scaling["scale"][0] == pytest.approx(1 / 3, rel=0.03)
    np.testing.assert_allclose(((9 - scaling["mean"]) * scaling["scale"])[1:], size, rtol=0.15)
