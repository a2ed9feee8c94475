"""Each loss against values worked out by hand, with SciPy, or in plain loops."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, signal, special, stats

from learner.algorithms import ALGORITHMS, cloning, common, dqn, ppo, sac, tqc
from learner.algorithms.base import Batch, Shapes
from learner.kernels import xla_forms
from learner.networks.network import Reader
from learner.server import parameter_noise
from learner.updates import normalizer
from paramserver.core.config import settings, toml_file
from paramserver.core.config.declarations import Settings
from paramserver.core.config.run_plan import NetworkSpec
from paramserver.core.policy import networks
from paramserver.core.policy.actor import Actor, PolicySpec
from paramserver.core.policy.distributions import Categorical, MixedGaussian
from paramserver.core.policy.inputs import Inputs
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.space import Space

A = jnp.array
KEY = jax.random.PRNGKey(0)
BOX = Space("Box", np.full(1, -1.0), np.full(1, 1.0))
THREE = Space("Discrete", np.array(0), np.array(2))


def close(value, expected, tolerance=1e-5):
    np.testing.assert_allclose(value, expected, rtol=tolerance, atol=tolerance)


def algorithm(name, space=BOX, **changes):
    cls = ALGORITHMS[name]
    values = settings.parse({**cls.defaults, "net_arch": [4], "batch_size": 2, **changes})
    run = Settings.of(values | {"precision": "float32"})
    spec = NetworkSpec(run.net_arch, run.activation_fn, run.layer_norm, 1)
    reader = Reader(spec, Inputs(np.zeros((1, 1), np.float32), ()))
    return cls(run, Shapes(ActionLayout(space), reader, reader))


def linear(w, b):
    return {"encoders": [], "layers": [{"w": A(w, float), "b": A(b, float)}]}


def model(params, target=None):
    return common.TrainState(params, None, target)


def batch(action, **more):
    obs, after = Inputs(A([[1.0], [2.0]]), ()), Inputs(A([[3.0], [0.0]]), ())
    fields = {"reward": A([1.0, -1.0]), "discount": A([0.5, 0.0]), "weight": A([1.0, 3.0])}
    return Batch(obs, after, obs, after, A(action), progress=A(0.0), **fields, **more)


def test_ddpg_losses():
    # Q(s, a) = s + 2a, the target Q is s - a, and the target actor is tanh(0.1 s).
    state = {
        "actor": model(linear([[0.2]], [0]), linear([[0.1]], [0])),
        "critic": model([linear([[1], [2]], [0])], [linear([[1], [-1]], [0])]),
    }
    ddpg, rows = algorithm("ddpg"), batch([[0.5], [-0.5]])
    loss, metrics = ddpg.critic_loss(state["critic"].params, state, rows, KEY)
    errors = np.array([2 - (1 + 0.5 * (3 - np.tanh(0.3))), 1 - -1])
    close(metrics["td_error"], errors)
    close(loss, (errors[0] ** 2 + 3 * errors[1] ** 2) / 2)
    value = np.mean([1 + 2 * np.tanh(0.2), 2 + 2 * np.tanh(0.4)])
    close(ddpg.actor_loss(state["actor"].params, state, rows)[0], -value)
    cost = 3 * (np.tanh(0.2) ** 2 + np.tanh(0.4) ** 2) / 2
    thrifty = algorithm("ddpg", action_l2=3)
    close(thrifty.actor_loss(state["actor"].params, state, rows)[0], cost - value)


@pytest.mark.parametrize(("reward", "next_value"), [(0.0, 0), (1.0, 2), (5.0, 3)])
def test_with_a_cap_no_value_exceeds_the_largest_reward_for_ever(reward, next_value):
    critics = [linear([[1], [0]], [0])]
    actor = linear([[0]], [0])
    state = {"actor": model(actor, actor), "critic": model(critics, critics)}
    state["max_reward"], rows = A(reward), batch([[0.0], [0.0]])._replace(reward=A([-1.0, 0]))
    _, metrics = algorithm("ddpg", cap_values=True, gamma=0.5).critic_loss(
        critics, state, rows, KEY
    )
    close(metrics["td_error"], [1 - (-1 + 0.5 * next_value), 2])


def test_the_largest_reward_is_remembered_through_batches_without_one():
    agent = algorithm("td3", cap_values=True)
    state, update, seen = agent.init(KEY), jax.jit(agent.update), []
    for reward in (-1.0, 1.0, 0.0):
        state, _ = update(state, batch([[0.0], [0.0]])._replace(reward=A([-1.0, reward])))
        seen.append(float(state["max_reward"]))
    assert seen == [0, 1, 1]


def test_ppo_takes_old_probabilities_from_what_the_acting_policy_saw():
    actor = {**linear([[1]], [0]), "log_std": A([0.0])}
    rows = batch([[0.0], [0.0]], continues=A([False] * 2), acting_obs=Inputs(A([[3.0], [4]]), ()))
    prepared = algorithm("ppo").prepare({"actor": actor, "critic": actor}, rows, A(1.0))
    close(prepared["log_prob"], stats.norm.logpdf(0, [3, 4]))


def test_ppo_weighs_rows_by_how_much_likelier_they_have_become_since_they_were_collected():
    actor, earlier = ({**linear([[w]], [0]), "log_std": A([0.0])} for w in (0, 1))
    rows = batch([[1.0], [-1.0]], continues=A([False] * 2), acting_policy=earlier)
    params, agent = {"actor": actor, "critic": actor}, algorithm("ppo", vf_coef=0)
    prepared = agent.prepare(params, rows._replace(acting_obs=rows.obs), A(1.0))
    # The second row has become e**4 times as likely, which counts as twice.
    weights = stats.norm.pdf(1) / stats.norm.pdf(1, 1), 2
    close(prepared["weight"], weights)
    close(agent.loss(params, prepared, A(0.0))[0], -(weights[0] - weights[1]) / 2)


def test_a_shared_network_gives_its_last_output_to_the_critic_alone():
    agent = algorithm("ppo", share_network=True)
    params = {"actor": {**linear([[1, 10]], [0, 5]), "log_std": A([0.0])}, "critic": None}
    obs = Inputs(A([[1.0], [2.0]]), ())
    outputs, values = agent.outputs(params, obs, obs)
    close(values, [15, 25])
    close(outputs, [[1], [2]])
    rows = batch([[0.0], [0.0]], continues=A([False] * 2), acting_obs=Inputs(A([[7.0], [8]]), ()))
    close(agent.prepare(params, rows, A(1.0))["advantage"], [1 + 0.5 * 35 - 15, -1 - 25])
    close(agent.actor.apply(agent.policy({"networks": model(params)}), obs), outputs)


def test_td3_takes_the_lower_critic_at_a_smoothed_action():
    targets = [linear([[1], [1]], [9]), linear([[1], [1]], [0])]
    critics = [linear([[1], [0]], [0]), linear([[0], [0]], [0])]
    state = {"actor": model(None, linear([[0]], [0])), "critic": model(critics, targets)}
    loss, _ = algorithm("td3").critic_loss(critics, state, batch([[0.0], [0.0]]), KEY)
    noise = np.clip(0.2 * xla_forms.normal(KEY, (2,))[0], -0.5, 0.5)
    y = 1 + 0.5 * (3 + noise)
    close(loss, ((1 - y) ** 2 + 3 * (2 + 1) ** 2) / 2 + (y**2 + 3 * 1) / 2)


def squashed_density(action, mean, std):
    return stats.norm.logpdf(np.arctanh(action), mean, std) - np.log(1 - action**2)


def test_the_squashed_gaussian_has_the_density_of_a_change_of_variables():
    action, log_prob = sac.squashed_sample(A([[0.3, -1]]), jnp.log(A([[0.5, 2]])), A([[1, 0.25]]))
    close(action, np.tanh([[0.8, -0.5]]))
    close(log_prob, squashed_density(np.tanh([0.8, -0.5]), [0.3, -1], [0.5, 2]).sum())


def test_sac_losses():
    # The actor's mean is 0.1 s. An output of 0 is the middle of the log spread's range, -1.5.
    critics = [linear([[1], [2]], [0]), linear([[1], [2]], [-1])]
    state = {"actor": model(linear([[0.1, 0]], [0, 0])), "critic": model(critics, critics)}
    agent, rows = algorithm("sac", ent_coef=0.3), batch([[0.5], [-0.5]])
    noise, std = np.array(xla_forms.normal(KEY, (2, 1)))[:, 0], np.exp(-1.5)

    def soft_value(s):
        action = np.tanh(0.1 * s + std * noise)
        return s + 2 * action - 1 - 0.3 * squashed_density(action, 0.1 * s, std)

    y = np.array([1, -1]) + np.array([0.5, 0]) * soft_value(np.array([3, 0]))
    expected = sum(np.mean([1, 3] * (q - y) ** 2) for q in (np.array([2, 1]), np.array([1, 0])))
    close(agent.critic_loss(critics, state, rows, KEY)[0], expected)
    actor_loss, _ = agent.actor_loss(state["actor"].params, state, rows, KEY)
    close(actor_loss, -soft_value(np.array([1, 2])).mean())
    # Too little entropy must raise the temperature.
    assert jax.grad(sac.temperature_loss, has_aux=True)(A(0.0), A(-3.0 - -1.0))[0] == -2


def test_sacs_gradient_for_choices_is_that_of_the_exact_expectation():
    # Q is 1, 3 and 9 for the three choices, and the mask forbids the last.
    critics, logits = [linear([[0], [1], [3], [9]], [0])], np.array([0.5, -0.5, 2])
    agent, count = algorithm("sac", THREE, ent_coef=0.3), 20_000
    obs, mask = Inputs(jnp.zeros((count, 1)), ()), jnp.tile(A([True, True, False]), (count, 1))
    rows = batch([[0]], mask=mask)._replace(obs=obs, critic_obs=obs)
    state, actor = {"critic": model(critics)}, linear([[0, 0, 0]], logits)
    (loss, entropy), slope = jax.value_and_grad(agent.actor_loss, has_aux=True)(
        actor, state, rows, KEY
    )

    def exact(logits):
        chances = special.softmax(logits[:2])
        return -(chances @ [1, 3] + 0.3 * stats.entropy(chances))

    close(loss, exact(logits), 0.01)
    close(entropy, stats.entropy(special.softmax(logits[:2])))
    close(slope["layers"][0]["b"], optimize.approx_fprime(logits, exact), 0.01)
    close(agent.target_entropy(rows), 0.5 * np.log(2))


def test_the_numbers_of_a_mixed_action_follow_its_choice():
    actions = ActionLayout(Space("Tuple", keys=(0, 1), parts=(THREE, BOX)))
    # Three logits, the mean, and what each choice adds to it.
    outputs = np.array([[0, np.log(3), -50, 0.1, -1, 0.5, 7]], np.float32)
    policy = MixedGaussian(actions, outputs, {"log_std": np.log([0.2])})
    close(policy.mode(), [[0.6, 1]])
    log_prob, entropy = policy.log_prob_and_entropy(np.array([[-0.8, 0]]))
    close(log_prob, np.log(0.25) + stats.norm.logpdf(-0.8, -0.9, 0.2))
    close(entropy, stats.entropy([1, 3]) + stats.norm.entropy(scale=0.2))
    policy.outputs = outputs.repeat(4000, axis=0)
    number, choice = policy.sample(np.random.default_rng(0)).T
    close([choice.mean(), *(number[choice == i].mean() for i in (0, 1))], [0.75, -0.9, 0.6], 0.02)


@pytest.mark.parametrize(
    ("changes", "target"), [({}, -1), ({"entropy_annealing": 0}, -0.5), ({"target_entropy": 3}, 3)]
)
def test_only_an_automatic_target_entropy_falls(changes, target):
    halfway = batch([[0.0], [0.0]])._replace(progress=A(0.5))
    close(algorithm("sac", **changes).target_entropy(halfway), [target])


def test_a_learnt_temperature_starts_where_it_is_told_to():
    for ent_coef, first in (("auto", 0.1), ("AUTO_2.0", 2)):
        agent = algorithm("sac", ent_coef=ent_coef)
        close(agent.temperature(agent.init(KEY)), first)


def test_tqc_drops_the_highest_atoms_of_the_pool():
    quantiles = A([[[1.0, 9, 3]], [[8.0, 2, 3]]])
    assert sorted(tqc.truncated(quantiles, 2)[0].tolist()) == [1, 2, 3, 3]


def test_the_quantile_huber_loss_and_its_gradient():
    rng = np.random.default_rng(0)
    quantiles, atoms, weight = rng.normal(size=(2, 3, 4)), 2 * rng.normal(size=(3, 5)), [1, 2, 0.5]

    def by_loops(q):
        terms = []
        for critic, row, i, j in np.ndindex(2, 3, 4, 5):
            u = atoms[row, j] - q[critic, row, i]
            huber = u * u / 2 if abs(u) <= 1 else abs(u) - 0.5
            terms.append(weight[row] * abs((2 * i + 1) / 8 - (u < 0)) * huber)
        return np.mean(terms)

    loss, slope = jax.value_and_grad(tqc.quantile_huber_loss)(A(quantiles), A(atoms), A(weight))
    close(loss, by_loops(quantiles))
    nudges = 1e-6 * np.eye(24).reshape(24, 2, 3, 4)
    close(
        slope.ravel(), [(by_loops(quantiles + d) - by_loops(quantiles - d)) / 2e-6 for d in nudges]
    )


def test_dqn_is_double_dueling_and_masked():
    # Online: advantages s * (1, 2, 3) and value 0. Target: advantages (6, 3, 0) and value 10.
    online, target = linear([[1, 2, 3, 0]], [0] * 4), linear([[0] * 4], [6, 3, 0, 10])
    state, agent = {"q": model(online, target)}, algorithm("dqn", THREE)
    for mask, next_value in ((None, 7), (A([[True, True, False]] * 2), 10)):
        loss, metrics = agent.loss(online, state, batch([[0], [2]], next_mask=mask))
        errors = [-1 - (1 + 0.5 * next_value), 2 - -1]
        close(metrics["td_error"], errors)
        close(loss, (errors[0] ** 2 + 3 * errors[1] ** 2) / 2)
    close(agent.policy(state)["layers"][0]["w"], [[1, 2, 3]])


def test_cloning_copies_only_what_the_critic_prefers():
    action, shown = A([[0.0, 0], [0, 0]]), A([[1.0, 2], [3, 3]])
    close(cloning.cloning_loss(action, shown, A([0.0, 1]), A([0.5, 0.5])), 5 / 2)
    close(dqn.margin_loss(A([[1.0, 5], [3, 2.8]]), A([1, 0]), A(0.5)), (0 + 0.3) / 2)


def test_gae_stops_at_the_end_of_each_episode():
    # Row 1 is truncated, so it bootstraps. Row 3 is terminated. Errors are 2, 3, 1 and -3.
    advantage = ppo.gae(
        reward=A([1.0, 1, 1, 1]),
        discount=A([0.5, 0.5, 0.5, 0]),
        continues=A([True, False, True, False]),
        value=A([0.0, 2, 2, 4]),
        next_value=A([2.0, 8, 4, 100]),
        lam=0.8,
    )
    close(advantage, [2 + 0.4 * 3, 3, 1 + 0.4 * -3, -3])


def test_ppo_loss():
    close(
        ppo.clipped_objective(jnp.log(A([2, 2, 0.5, 0.5])), A([1.0, -1, 1, -1]), A(0.2)), -1.1 / 4
    )
    actor = {**linear([[1]], [0]), "log_std": jnp.log(A([2.0]))}
    obs = Inputs(A([[1.0], [2.0]]), ())
    density = stats.norm.logpdf([0, 5], [1, 2], 2)
    rows = {"obs": obs, "critic_obs": obs, "action": A([[0.0], [5]]), "mask": None}
    rows |= {
        "log_prob": A(density - np.log([2, 1.1])),
        "advantage": A([7.0, 3]),
        "spread": A([2.0, 2]),
        "target": A([0.0, 0]),
    }
    params = {"actor": actor, "critic": linear([[2]], [0])}
    loss, _ = algorithm("ppo", ent_coef=(0.2, 0.0)).loss(params, rows, A(0.5))
    # The advantages normalise to 1 and -1.
    close(loss, -(1.2 - 1.1) / 2 + 0.5 * (4 + 16) / 2 - 0.1 * stats.norm.entropy(scale=2))


def test_masked_choices_have_no_probability_and_no_entropy():
    logits, mask = jnp.log(A([[1.0, 3, 50, 1, 1]])), A([[True, True, False, True, True]])
    actions = ActionLayout(Space("MultiDiscrete", np.zeros(2, int), np.array([2, 1])))
    policy = Categorical(actions, logits, mask=mask, xp=xla_forms.Namespace())
    log_prob, entropy = policy.log_prob_and_entropy(A([[1, 0]]))
    close(log_prob, np.log(0.75 * 0.5))
    close(entropy, stats.entropy([1, 3]) + np.log(2))


def test_adam_clips_and_follows_its_schedule():
    optimizer = common.Optimizer(Settings(learning_rate=(1.0, 0.0), max_grad_norm=1.0))
    start = optimizer.init(A([0.0, 0.0]))
    moved, _, _ = optimizer.step(start, A(0.75), lambda x: ((x * A([30, -40])).sum(), None))
    close(moved.params, [-0.25, 0.25])
    close(moved.optimizer.mu, [0.1 * 0.6, 0.1 * -0.8])


def test_two_updates_in_a_row_draw_different_numbers():
    agent = algorithm("sac", learning_rate=0, policy_delay=100)
    update, rows = jax.jit(agent.update), batch([[0.5], [-0.5]])
    state, first = update(jax.jit(agent.init)(KEY), rows)
    assert update(state, rows)[1]["entropy"] != first["entropy"]


def test_the_normalizer_keeps_its_precision_far_from_0():
    values = (5000 + np.random.default_rng(0).normal(size=(900, 2)) * [0.1, 50]).astype(np.float32)
    statistics = normalizer.init(2)
    for part in np.split(values, [100, 700]):
        statistics = normalizer.update(statistics, A(part))
    close(statistics["mean"], values.mean(axis=0, dtype=float), 1e-6)
    close(statistics["spread"] ** 2 / values.var(axis=0, dtype=float), 1, 1e-3)


@pytest.mark.parametrize("xp", [np, jnp])
def test_convolution_and_layer_norm(xp):
    rng = np.random.default_rng(0)
    image, kernel = rng.normal(size=(11, 9)), rng.normal(size=(4, 4))
    w = kernel.reshape(2, 2, 2, 2).swapaxes(1, 2)[..., None, None]
    encoder = {"encoders": [[{"w": xp.asarray(w), "b": 100}]]}
    inputs = Inputs(None, (xp.asarray(255 * image[None, ..., None]),))
    correlate = networks.correlate if xp is np else xla_forms.correlate
    result = networks.features(xp, encoder, inputs, correlate)[1] - 100
    close(result[0], signal.correlate2d(image, kernel, "valid")[::2, ::2].ravel(), 1e-4)

    x, eye = rng.normal(size=(2, 5)), xp.eye(5)
    layers = [
        {"w": eye, "b": xp.arange(5.0), "gain": xp.full(5, 2.0)},
        {"w": eye, "b": xp.zeros(5)},
    ]
    expected = np.tanh(2 * stats.zscore(x + np.arange(5), axis=1))
    close(networks.mlp(xp, layers, xp.asarray(x), "tanh"), expected, 1e-3)


def test_the_hand_written_gradients_of_a_convolution_are_those_of_xla():
    rng = np.random.default_rng(0)
    cells, w, slope = (A(rng.normal(size=s)) for s in ((2, 5, 7, 6), (2, 2, 6, 3), (2, 4, 6, 3)))
    order = "NHWC", "HWIO", "NHWC"
    ours, pull = jax.vjp(lambda x, w: xla_forms.correlate(jnp, x, w), cells, w)
    theirs, expected = jax.vjp(
        lambda x, w: jax.lax.conv_general_dilated(x, w, (1, 1), "VALID", None, None, order),
        cells,
        w,
    )
    jax.tree.map(close, (ours, pull(slope)), (theirs, expected(slope)))


def test_parameter_noise_settles_at_the_distance_that_it_was_given():
    # With an input of 0, only the bias of the one layer moves the action: tanh(gain * scale * n).
    actor, rng = (
        Actor(PolicySpec(BOX, Space("Box", -np.ones(400), np.ones(400)), "tanh", "relu")),
        np.random.default_rng(0),
    )
    network = {"encoders": [], "layers": [{"w": np.zeros((1, 400)), "b": np.zeros(400)}]}
    weights, stack = {"network": network, "normalizer": None}, {"vector": np.zeros((1, 1, 1))}
    noise = parameter_noise.ParameterNoise(actor, 0.05, 30.0)
    for _ in range(200):
        noise.adapt(weights, stack, rng)
    assert noise.gain == pytest.approx(1, abs=0.12)


def test_bfloat16_products_and_their_gradients_are_those_of_rounded_numbers():
    rng = np.random.default_rng(0)
    x, w, slope = (rng.normal(size=s).astype(np.float32) for s in ((5, 128), (128, 130), (5, 130)))
    matmul = xla_forms.Namespace("bfloat16").matmul
    y, backward = jax.vjp(matmul, x, w)
    rx, rw, rslope = (a.astype(jnp.bfloat16).astype(np.float64) for a in (x, w, slope))
    for got, expected in zip(
        (y, *backward(slope)), (rx @ rw, rslope @ rw.T, rx.T @ rslope), strict=True
    ):
        assert got.dtype == np.float32
        close(got, expected, 1e-4)
    close(matmul(x, w[:, :3]), x @ w[:, :3], 1e-4)  # A narrow layer is not rounded.


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("3", [3, 3, 3, 3]),
        ("3 3 3", [3, 3, 3, 3]),
        ("4 0", [4, 3, 2, 0]),
        ("4 4 0", [4, 4, 4, 0]),
        ("0:0 0.5:2 1:1", [0, 1, 2, 1]),
        ("[[0.25, 8], [0.75, 0]]", [8, 8, 4, 0]),
        ({0: 1, 0.5: 3}, [1, 2, 3, 3]),
    ],
)
def test_a_schedule_has_its_values_also_as_an_array_and_from_a_file(typed, values):
    for name in ("learning_rate", "ent_coef"):
        parsed = settings.parse({name: typed})
        Path("a.toml").write_text(toml_file.dumps(toml_file.describe(parsed)))
        assert toml_file.read(Path("a.toml")) == parsed
        for form in (parsed[name], A(parsed[name])):
            close([common.scheduled(form, A(progress)) for progress in (0, 0.25, 0.5, 1)], values)


def test_sac_follows_a_schedule_of_ent_coef_in_the_envs_units():
    agent = algorithm("sac", ent_coef=(4.0, 0.0))
    close(agent.temperature({}, 2.0, 0.25), 1.5)
