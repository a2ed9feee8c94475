"""The user's own encoder: JAX, NumPy and ONNX agree, and whatever cannot work is refused."""

import dataclasses
import inspect
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import paramserver
from learner.networks.encoder import Encoder
from learner.networks.libraries import instantiate
from paramserver.core.formats import files
from paramserver.core.policy import policy as policies
from paramserver.core.policy.graph import ELEMENTWISE, STRUCTURAL, Graph, Interpreter, Operation
from paramserver.core.policy.inputs import PartPreprocessor
from paramserver.core.spaces.observations import ObservationLayout
from paramserver.core.spaces.space import Space
from paramserver.tools.onnx_graph import OnnxGraph
from workers.envs.describe import describe

import encoders
import toys
from helpers import run_files
from helpers.commands import COMMAND, run
from helpers.policies import samples
from helpers.short_runs import SHORT, SHORT_PPO
from toys import box

TOKENS = spaces.Dict(
    kind=spaces.MultiDiscrete([5] * 3, start=[2] * 3),
    place=box((3, 2)),
    present=spaces.MultiBinary(3),
)


def parts_of(observation_space, observations):
    space = describe(toys.Spaced(observation_space, box(1)), None).observation_space
    layout = ObservationLayout(space)
    stack = {name: x[:, None] for name, x in layout.convert(observations)[0].items()}
    return space, PartPreprocessor(layout, space)(np, stack, None).parts


def encoder_for(network, observation_space=None):
    observation_space = observation_space or box(3)
    space, example = parts_of(observation_space, samples(observation_space, 1))
    return Encoder(instantiate(network), space, example)


@pytest.mark.parametrize(
    ("network", "space"),
    [
        (encoders.Dense(), toys.NESTED),
        (encoders.Activations, box(3)),
        (encoders.Norms, box((5, 3))),
        (encoders.Convolutions, box((10, 9, 3), 0, 255, np.uint8)),
        (encoders.Transformer, TOKENS),
        (encoders.Equinox, TOKENS),
        (encoders.equinox_module, box(3)),
        (encoders.Nnx, box(3)),
        (encoders.Plain(), box(3)),
    ],
    ids=lambda value: getattr(value, "__name__", type(value).__name__),
)
def test_numpy_and_onnx_give_the_features_that_jax_does(network, space):
    encoder, rng = encoder_for(network, space), np.random.default_rng(0)
    params = jax.jit(encoder.init)(jax.random.key(1))
    params = {name: x + rng.normal(0, 0.1, x.shape).astype(x.dtype) for name, x in params.items()}
    weights = [np.asarray(weight) for weight in jax.jit(encoder.weights)(params)]
    _, parts = parts_of(space, samples(space, 9))
    interpreter, exported = Interpreter(encoder.graph), OnnxGraph()
    ports = [exported.input(str(i), part.shape[1:], np.float32) for i, part in enumerate(parts)]
    model = exported.model({"features": interpreter(weights, ports)}).SerializeToString()
    (by_onnx,) = onnxruntime.InferenceSession(model).run(
        None, {str(i): x for i, x in enumerate(parts)}
    )
    expected = jax.jit(encoder.apply)(params, parts)
    for found in (interpreter(weights, parts), by_onnx):
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5)


def test_an_encoder_gets_each_part_in_the_shape_of_its_space():
    space = spaces.Dict({**toys.NESTED, "frames": box((2, 3, 9, 8), 0, 255, np.uint8)})
    seen = samples(space, 4)
    ours, parts = parts_of(space, seen)
    x = Encoder(encoders.Dense(), ours, [part[:1] for part in parts])._observation(parts)
    assert x["b"][0].dtype == x["a"].dtype == np.int32
    np.testing.assert_array_equal(x["b"][0], seen["b"][0] + 1)
    np.testing.assert_array_equal(x["c"]["bits"], seen["c"]["bits"])
    for image in ("picture", "frames"):
        np.testing.assert_allclose(x[image], seen[image] / 255, atol=1e-6)


def test_a_plain_network_takes_as_few_operations_as_the_built_in_one():
    names = [step.name for step in encoder_for(encoders.Dense).graph.operations]
    assert names == ["dense", "add", "max"]


def test_an_unknown_operation_is_refused_by_its_name_and_the_users_line():
    line = inspect.currentframe().f_lineno + 1
    network = encoders.Plain(lambda x: jnp.sort(x, axis=1))
    with pytest.raises(
        paramserver.InputError, match=f"operation sort, at line {line} of {__file__}"
    ):
        _ = encoder_for(network).graph


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (
            encoders.Plain(lambda x: x - x.mean(axis=0)),
            "Rows of a batch must not affect each other",
        ),
        (encoders.Plain(lambda x: x[:, :, None]), r"it returned shape \(7, 4, 1\)"),
        (encoders.Plain(lambda x: (x, x)), "it returned a tuple"),
        (encoders.Plain(lambda x: x @ x), r"(?s)x = float32\[7, 3\].*test_encoders.py"),
        (encoders.Plain(lambda x: jnp.take_along_axis(x, x.argmax(1)[:, None], 1)), "gather at"),
        (encoders.HiddenBatchNorm, "Rows of a batch must not affect each other"),
        (encoders.EquinoxParts, "cannot be called so: missing a required argument: 'key'"),
        (lambda: 3, "This is a int"),
    ],
)
def test_a_network_that_cannot_work_is_refused(network, message):
    with pytest.raises(paramserver.InputError, match=message):
        _ = encoder_for(network).graph


@pytest.mark.parametrize("algo", ["sac", "td3", "dqn", "ppo"])
def test_every_algorithm_trains_the_encoder(solo, algo):
    actions = spaces.Discrete(3) if algo == "dqn" else box(2)
    options = {**(SHORT_PPO if algo == "ppo" else SHORT), "algo": algo, "frame_stack": 2}
    options |= {
        "env": lambda: toys.Spaced(TOKENS, actions),
        "network": encoders.Dense(8),
        "out": "a",
    }
    if algo != "dqn":
        options |= {"critic_net_arch": [5], "critic_observation_keys": ["place"]}
    solo.train(**options)
    state = run_files.checkpoint("a").manifest.states[0]
    moved = [
        x for name, x in state.items() if "optimizer" not in name and name.endswith("key/bias")
    ]
    assert len(moved) == {"td3": 6}.get(algo, 2) + (algo == "sac") and all(x.any() for x in moved)
    if algo != "dqn":
        critic = {x.shape for name, x in state.items() if "critic" in name}
        assert {(2 * 6, 8), (5, 1)} <= critic and (2 * 12, 8) not in critic


@pytest.mark.ranks
def test_a_run_resumes_by_name_and_its_policy_needs_neither_jax_nor_the_module():
    Path("mine.py").write_text(Path(encoders.__file__).read_text())
    flags = [*COMMAND, "train", "--out", "a", "--resume", "--explorers", "1", "--steps"]
    said = run([*flags, "300", "--env", "Pendulum-v1", "--network", "mine:equinox_module"]).out
    assert "yours, with 68 parameters and 5 features" in said
    run([*flags, "400"])
    Path("mine.py").unlink()
    assert run_files.summary("a")["env_steps"] == 400
    script = (
        "import sys; sys.modules['jax'] = None; import paramserver; "
        "print(paramserver.load('a').act([1, 0, 0]).shape)"
    )
    assert run([sys.executable, "-c", script]).out == "(1,)\n"


def test_init_from_takes_every_parameter_whatever_its_name_and_type(solo):
    options = {**SHORT, "env": toys.Walk, "network": encoders.Dense(dtype=jnp.bfloat16)}
    first = solo.train(**options, out="a").policy
    with pytest.raises(paramserver.InputError, match="Give network again"):
        solo.train(toys.Walk, init_from="a")
    second = solo.train(**options | {"updates_per_step": 0}, init_from="a", seed=1).policy
    ours, theirs = (
        jax.tree.leaves(policies.of_agent(policy, None)[1]) for policy in (first, second)
    )
    assert all(map(np.array_equal, ours, theirs))


@pytest.fixture(scope="module")
def stored(solo, tmp_path_factory):
    options = {**SHORT, "updates_per_step": 0, "out": tmp_path_factory.mktemp("run") / "a"}
    actor, weights = policies.of_agent(
        solo.train(toys.Walk, network=encoders.Plain, **options).policy, None
    )
    return actor.spec, weights


def load(stored, operations):
    spec, weights = stored
    spec = dataclasses.replace(spec, encoder=Graph(operations, len(operations)))
    content = {"policies": [{"agent": None, "spec": spec, "weights": weights}]}
    return policies.from_bytes(files.seal("policy", content))


def numbers(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize(
    ("operations", "message"),
    [
        ([Operation("concatenate", [i, i], numbers(1)) for i in range(60)], "takes over"),
        ([Operation("neg", [0])] * 10_001, "more than 10,000 operations"),
        ([Operation("system", [0])], "system"),
        ([Operation("take", [0], numbers())], "empty result"),
        ([Operation("reshape", [0], numbers(3, 1))], r"not \(batch, features\)"),
        ([Operation("neg", [0, 0])], "has 2 operands"),
        (
            [
                Operation("reduce_sum", [0], numbers(1)),
                Operation("reshape", [1], numbers(1)),
                Operation("add", [1, 2]),
            ],
            "mixes the rows",
        ),
    ],
)
def test_a_graph_past_the_limits_is_refused(stored, operations, message):
    with pytest.raises(files.DamagedFileError, match=message):
        load(stored, operations)


def test_a_policy_with_more_choices_than_outputs_is_refused(stored):
    huge = Space("Discrete", np.array(0), np.array(2**40))
    spec = dataclasses.replace(stored[0], action_space=huge)
    with pytest.raises(files.DamagedFileError, match="do not fit its spaces"):
        load((spec, stored[1]), spec.encoder.operations)


SMALL = st.integers(-3, 5)
OPERATIONS = st.builds(
    Operation,
    st.sampled_from([*ELEMENTWISE, *STRUCTURAL, "dense", "matmul", "lookup"]),
    st.lists(SMALL, max_size=3),
    st.none() | st.lists(SMALL | st.just(2**30), max_size=3).map(lambda x: numbers(*x)),
)


@settings(max_examples=300)
@given(change=OPERATIONS, place=st.integers(0, 2))
def test_a_damaged_graph_is_refused_or_still_acts(stored, change, place):
    operations = list(stored[0].encoder.operations)
    operations[place] = change
    try:
        policy = load(stored, operations)
    except files.DamagedFileError:
        return
    assert len(policy.act(np.zeros((5, 3)))) == 5


TABLE = np.arange(12.0).reshape(4, 3)


@pytest.mark.parametrize(
    "function",
    [
        jax.lax.round,
        jnp.round,
        lambda x: jnp.take(TABLE, x.astype(int), axis=0, mode="fill", fill_value=-7).sum(axis=2),
        lambda x: jnp.take(TABLE, x.astype(int), axis=0, mode="clip").sum(axis=2),
        lambda x: jnp.log(jax.nn.sigmoid(x)),
        lambda x: jnp.log(jax.nn.softplus(x)),
        lambda x: jnp.log(jax.scipy.special.erfc(x / 4)),
        lambda x: jax.scipy.special.erf(x * 1e-6) * 1e6 + jnp.expm1(x * 1e-8) * 1e8,
        lambda x: (x * 1e5) % 0.7,
        lambda x: (x * 20).astype(jnp.uint8) + 0.0,
        lambda x: (x * 20).astype(int).astype(jnp.int8) + 0.0,
    ],
)
def test_explorers_and_exports_equal_jax_at_the_edges_of_an_operation(function):
    encoder = encoder_for(SimpleNamespace(init=lambda *_: {}, apply=lambda _, x: function(x)))
    x = np.float32([[2.5, -2.5, 0.5], [-20, 20, 0], [0.49999997, -1.5, 4], [-5, 3.5, -0.2]])
    weights, expected = [np.asarray(w) for w in encoder.weights({})], function(jnp.asarray(x))
    interpreter, graph = Interpreter(encoder.graph), OnnxGraph()
    model = graph.model({"y": interpreter(weights, [graph.input("x", (3,), np.float32)])})
    exported = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]
    for found in (interpreter(weights, [x]), exported):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def frozen_norm(rngs):
    from flax import nnx

    norm = nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
    return nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), norm)


def wrapped_linen():
    import flax.linen as nn

    model = nn.Sequential([nn.Dense(4), nn.BatchNorm(use_running_average=True)])
    return SimpleNamespace(init=model.init, apply=model.apply)


def nnx_instance():
    from flax import nnx

    return frozen_norm(nnx.Rngs(0))


@pytest.mark.parametrize("network", [frozen_norm, nnx_instance, wrapped_linen])
def test_only_parameters_get_a_gradient_and_statistics_do_not(network):
    encoder = encoder_for(network)
    params, x = encoder.init(jax.random.PRNGKey(0)), [jnp.arange(6.0).reshape(2, 3)]
    slopes = jax.grad(lambda params: (encoder.apply(params, x) ** 2).sum())(params)
    fixed = [name for name, slope in slopes.items() if not slope.any()]
    assert len(slopes) == 6 and [re.search("mean|var", name)[0] for name in fixed] == [
        "mean",
        "var",
    ]
    assert encoder.size == 12 + 4 + 4 + 4 and encoder.graph.operations


class Centred(encoders.nnx.Module):
    def __init__(self, rngs):
        self.mean, self.layer = jnp.ones(3), encoders.nnx.Linear(3, 4, rngs=rngs)

    def __call__(self, x):
        return self.layer(x - self.mean)


@pytest.mark.parametrize("network", [lambda: Centred(encoders.nnx.Rngs(0)), Centred])
def test_a_plain_array_in_a_module_of_nnx_is_a_constant(network):
    encoder = encoder_for(network)
    params, x = encoder.init(jax.random.PRNGKey(0)), [jnp.arange(6.0).reshape(2, 3)]
    slopes = jax.grad(lambda params: (encoder.apply(params, x) ** 2).sum())(params)
    assert [name for name, slope in slopes.items() if not slope.any()] == ["mean"]
    assert encoder.size == 12 + 4 and encoder.graph.operations


def test_a_class_of_flax_nnx_trains_and_its_statistics_stay(solo):
    class Model(encoders.nnx.Module):
        def __init__(self, rngs):
            self.layers = frozen_norm(rngs)

        def __call__(self, x):
            return self.layers(x)

    assert solo.train(toys.Walk, network=Model, out="run", **SHORT_PPO).summary["updates"]
    state = run_files.checkpoint("run").manifest.states[0]
    actor = {name: x for name, x in state.items() if "/params/actor/encoder" in name}
    (variance,), (gain,) = ([x for k, x in actor.items() if f"/{n}" in k] for n in ("var", "scale"))
    assert (variance == 1).all() and (gain != 1).any()


def dropouts():
    import equinox as eqx
    import flax.linen as nn
    from flax import nnx

    def plain(function):
        return SimpleNamespace(init=lambda *_: {}, apply=lambda _, x: function(x))

    return {
        "linen": nn.Sequential([nn.Dense(8), nn.Dropout(0.5, deterministic=False)]),
        "nnx": nnx.Dropout(0.5, rngs=nnx.Rngs(0)),
        "equinox": eqx.nn.Dropout(0.5),
        "jax": plain(lambda x: x + jax.random.normal(jax.random.key(0), x.shape)),
        "numpy": plain(lambda x: x + np.random.normal(size=x.shape)),
    }


@pytest.mark.parametrize("library", ["linen", "nnx", "equinox", "jax", "numpy"])
def test_an_encoders_random_numbers_are_named(library):
    with pytest.raises(paramserver.InputError, match="gets no random numbers") as caught:
        assert encoder_for(dropouts()[library]).graph
    assert "batch norm" not in str(caught.value)
