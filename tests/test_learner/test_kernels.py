"""The fused kernels against plain JAX and optax, on each instruction set of this processor."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

from learner.kernels import build, dense, library, optimizer, xla_forms
from learner.updates import threads
from paramserver.core.errors import InputError
from paramserver.core.policy import networks

from helpers.testbeds import require

SANITIZED = "PARAMSERVER_TEST_SANITIZED"
# Around the sizes of a vector, a tile, a panel and a block.
SIZES = [1, 2, 5, 7, 8, 15, 16, 17, 33, 64, 65, 128, 129, 257, 290]


@pytest.fixture(params=library.supported())
def instructions(request, monkeypatch):
    monkeypatch.setenv(library.VARIABLE, request.param)
    if folder := os.environ.get(SANITIZED):
        monkeypatch.setattr(library, "library_path", lambda name: Path(folder, f"{name}.so"))
    assert library.choice() == library.Choice(request.param)
    yield request.param
    library.set_threads(request.param, 1)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def layers(rng, sizes, norms):
    made = []
    for i, (inputs, width) in enumerate(itertools.pairwise(sizes)):
        layer = {"w": normal(rng, inputs, width) / max(inputs, 1) ** 0.5, "b": normal(rng, width)}
        is_normalised = i < norms and i < len(sizes) - 2 and width > 2
        made.append(layer | ({"gain": 1 + normal(rng, width) / 4} if is_normalised else {}))
    return made


def random_case(seed):
    """Each member's layers, their inputs, an activation, and a slope for their outputs."""
    rng = np.random.default_rng(seed)
    rows, *sizes = map(int, rng.choice(SIZES, rng.integers(3, 6)))
    count, norms = rng.integers(1, 4), rng.integers(3)
    members = [layers(rng, sizes, norms) for _ in range(count)]
    x = normal(rng, rng.choice([1, count]), rows, sizes[0])
    return members, x, list(networks.ACTIVATIONS)[seed % 4], normal(rng, count, rows, sizes[-1])


def plain(members, x, activation, precision):
    xp = xla_forms.Namespace(precision)
    each = zip(members, jnp.broadcast_to(x, (len(members), *x.shape[1:])), strict=True)
    return jnp.stack([networks.mlp(xp, one, own, activation) for one, own in each])


def with_gradients(form, members, x, activation, slope, precision="float32"):
    def both(members, x):
        outputs, pull = jax.vjp(lambda *args: form(*args, activation, precision), members, x)
        return outputs, pull(slope)

    return jax.jit(both, compiler_options={"xla_backend_optimization_level": 0})(members, x)


def close(found, expected, tolerance=2e-5):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * (1 + np.abs(b).max(initial=0)))


@pytest.fixture(scope="module", params=range(16))
def case(request):
    made = random_case(request.param)
    return made, with_gradients(plain, *made)


def test_values_and_gradients_agree_at_odd_sizes(case, instructions):
    close(with_gradients(dense.outputs, *case[0]), case[1])


@pytest.mark.parametrize("rows, sizes", [(7, [129, 131]), (291, [257, 128]), (1, [128, 290])])
def test_bfloat16_agrees_with_products_of_rounded_numbers(instructions, rows, sizes):
    rng = np.random.default_rng(rows)
    made = [layers(rng, sizes, 0)], normal(rng, 1, rows, sizes[0]), "relu"
    made += (normal(rng, 1, rows, sizes[1]),)
    found = with_gradients(dense.outputs, *made, "bfloat16")
    close(found, with_gradients(plain, *made, "bfloat16"))
    assert np.abs(found[0] - with_gradients(plain, *made)[0]).max() > 1e-3


@pytest.mark.parametrize("activation", networks.ACTIVATIONS)
def test_activations_are_exact_from_tiny_to_huge_inputs_and_keep_nan(instructions, activation):
    x = np.float32([0, np.nan, *np.geomspace(1e-6, 1e6, 200), *-np.geomspace(1e-6, 1e6, 200)])
    same = [{"w": np.ones((1, 1), np.float32), "b": np.zeros(1, np.float32)}] * 2
    made = [same], x[None, :, None], activation, np.ones((1, len(x), 1), np.float32)
    (found, (_, slopes)), (_, (_, expected)) = (
        with_gradients(form, *made) for form in (dense.outputs, plain)
    )
    exact = networks.ACTIVATIONS[activation](np, x.astype(np.float64))
    np.testing.assert_allclose(found.ravel(), exact, rtol=1e-6, atol=2e-6 * (activation == "silu"))
    np.testing.assert_allclose(slopes[x[None] == x], expected[x[None] == x], atol=1e-5)


def test_a_network_without_inputs_gives_its_biases(instructions):
    rng = np.random.default_rng(0)
    made = [layers(rng, [0, 5, 3], 1)], normal(rng, 1, 4, 0), "tanh", normal(rng, 1, 4, 3)
    close(with_gradients(dense.outputs, *made), with_gradients(plain, *made))


def test_other_shapes_never_reach_a_kernel_and_are_broadcast_or_refused_as_in_plain_jax():
    rng = np.random.default_rng(0)
    one, wider = layers(rng, [10, 8, 2], 1), layers(rng, [10, 9, 2], 1)
    with pytest.raises(TypeError, match="contracting dimensions"):
        dense.outputs([one], jnp.ones((1, 4, 7)), "relu", "float32")
    for members, shape in [([one], (1, 10)), ([one], (1, 3, 4, 10)), ([one, wider], (1, 4, 10))]:
        made = jax.device_put([members, normal(rng, *shape)])
        close(dense.outputs(*made, "relu", "float32"), plain(*made, "relu", "float32"))


def test_jvp_works_at_bfloat16(instructions):
    rng = np.random.default_rng(0)
    members, x = [layers(rng, [128, 128], 0)], normal(rng, 1, 2, 128)
    _, moved = jax.jvp(lambda x: dense.outputs(members, x, "relu", "bfloat16"), (x,), (x,))
    close(moved, x @ members[0][0]["w"])


def test_any_number_of_threads_gives_the_same_bits(instructions):
    rng = np.random.default_rng(0)
    members = [layers(rng, [23, 257, 129, 1], 1) for _ in range(2)]
    made = members, normal(rng, 1, 131, 23), "relu", normal(rng, 2, 131, 1), "bfloat16"
    arrays = [moving(rng, (129, 65), rotated=(True, True)) for _ in range(3)]
    found = []
    for count in (1, 2, 3, 5):
        library.set_threads(instructions, count)
        stepped = optimizer.step(arrays, jnp.int32(3), 0.1, 1e-8, 0.5)
        found.append(jax.device_get([with_gradients(dense.outputs, *made), stepped]))
    for other in found[1:]:
        close(other, found[0], tolerance=0)


def moving(rng, shape, rotated=(False, False)):
    values, means, squares, gradient = (normal(rng, *shape) for _ in range(4))
    bases = [
        np.linalg.qr(normal(rng, shape[side], shape[side]))[0] if is_rotated else None
        for side, is_rotated in enumerate(rotated)
    ]
    return optimizer.Moving(values, means, 0.1 + squares**2, gradient, *bases)


@pytest.mark.parametrize("seed", range(6))
def test_a_step_is_adams_in_the_bases_and_leaves_its_arguments_alone(instructions, seed):
    rng = np.random.default_rng(seed)
    arrays = [moving(rng, shape) for shape in [(), (0,), (33,), (2, 3, 5)]]
    arrays += [moving(rng, rng.choice(SIZES, 2), rng.random(2) < 0.7) for _ in range(4)]
    count, longest = [1, 7, 10**6][seed % 3], [0, 2.0, 1e6][seed // 2]
    on_device = jax.device_put(arrays)
    found = optimizer.step(on_device, jnp.int32(count), 0.1, 1e-5, longest)
    close(on_device, arrays, tolerance=0)
    shrink = min(1, (longest or np.inf) / optax.tree.norm([one.gradient for one in arrays]))
    for after, (values, means, squares, gradient, left, right) in zip(found, arrays, strict=True):
        gradient = shrink * (gradient if left is None else left.T @ gradient)
        gradient = gradient if right is None else gradient @ right
        means, squares = 0.9 * means + 0.1 * gradient, 0.999 * squares + 0.001 * gradient**2
        move = means / (1 - 0.9**count) / (np.sqrt(squares / (1 - 0.999**count)) + 1e-5)
        move = move if left is None else left @ move
        close(
            after[:3], (values - 0.1 * (move if right is None else move @ right.T), means, squares)
        )


def transformed(form, members, x):
    def apply(members, x):
        return form(members, x, "tanh", "float32")

    def loss(members, x):
        return (apply(members, x) ** 2).sum()

    def penalty(members):
        return (jax.grad(loss, 1)(members, x) ** 2).sum()

    def after_a_step(rate):
        gradients = jax.grad(loss)(members, x)
        leaves, structure = jax.tree.flatten(members)
        each = zip(leaves, jax.tree.leaves(gradients), strict=True)
        arrays = [optimizer.Moving(w, w, w**2, g) for w, g in each]
        moved = optimizer.step(arrays, jnp.int32(2), rate, 1e-3, 1.0)
        return loss(structure.unflatten(one.values for one in moved), x)

    many, stacked = jnp.stack([x, 2 * x]), jax.tree.map(lambda w: jnp.stack([w, -w]), members)
    return {
        "vmap of inputs": jax.vmap(apply, (None, 0))(members, many),
        "vmap of weights": jax.vmap(apply, (0, None))(stacked, x),
        "vmap of grad": jax.vmap(jax.grad(loss), (None, 0))(members, many),
        "grad of vmap": jax.grad(lambda m: jax.vmap(loss, (None, 0))(m, many).sum())(members),
        "pullbacks in turn": jax.lax.map(
            lambda pull: pull(1.0), jax.vmap(lambda x: jax.vjp(loss, members, x)[1])(many)
        ),
        "jvp": jax.jvp(apply, (members, x), (members, x)),
        "jacobian": jax.jacrev(apply, 1)(members, x),
        "hessian": jax.hessian(loss, 1)(members, x),
        "grad of grad": jax.grad(penalty)(members),
        "one array": jax.grad(lambda b: loss([[m[0], m[1] | {"b": b}] for m in members], x))(
            x[0, 0, :2]
        ),
        "checkpoint": jax.grad(jax.checkpoint(loss))(members, x),
        "grad of a step": jax.grad(after_a_step)(0.1),
        "vmap of a step": jax.vmap(after_a_step)(jnp.array([0.1, 0.2])),
    }


def test_jaxs_transformations_pass_through_the_kernels(monkeypatch):
    rng = np.random.default_rng(0)
    made = [layers(rng, [3, 9, 2], 1) for _ in range(2)], normal(rng, 1, 4, 3)
    quick = {"compiler_options": {"xla_backend_optimization_level": 0}}
    fused = jax.jit(lambda *args: transformed(dense.outputs, *args), **quick)
    assert ("dense_backward" in fused.lower(*made).as_text()) == bool(library.supported())
    found = fused(*made)
    monkeypatch.setenv(library.VARIABLE, library.PLAIN)
    close(found, jax.jit(lambda *args: transformed(plain, *args), **quick)(*made))


def test_they_pass_under_address_sanitizer(tmp_path):
    require("gcc")
    for name in library.supported():
        build.build(name, tmp_path / f"{name}.so", ("gcc", "-fsanitize=address"))
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    # It must find the C++ library's functions as it starts.
    env = {
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }
    env |= {SANITIZED: str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-qx", "-s", __file__, "-k", "avx"]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == (0 if library.supported() else 5), done.stdout + done.stderr


def test_without_the_kernels_the_reason_is_given(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "supported", lambda: ["avx2"])
    monkeypatch.setattr(library, "library_path", lambda name: tmp_path / name)
    assert "plain JAX, since the kernels were not built" in str(library.choice())
    monkeypatch.setenv(library.VARIABLE, "avx512")
    with pytest.raises(InputError, match="only avx2, plain"):
        library.choice()


@pytest.mark.parametrize(
    "free, most, expected", [(0.4, 8, 1), (1.6, 8, 1), (1.9, 8, 2), (15.2, 4, 4), (2, -3, 1)]
)
def test_threads_take_only_cores_that_are_nearly_free(free, most, expected):
    assert threads.count(free, most) == expected


@pytest.mark.parametrize("value", ["auto", "2.0", "0"])
def test_a_count_of_threads_that_is_none_is_named(monkeypatch, value):
    monkeypatch.setattr(threads, "_USERS_VALUE", value)
    with pytest.raises(InputError, match=f"PJRT_NPROC is '{value}'. Give a number"):
        threads.users_count()


def test_noise_is_normal_and_independent_between_keys_and_places():
    keys = jax.random.split(jax.random.key(0), 300)
    noise = np.array(jax.vmap(lambda key: xla_forms.normal(key, (500,)))(keys))
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    for table in (noise, noise.T):
        assert np.abs(np.corrcoef(table) - np.eye(len(table))).max() < 5.5 / table.shape[1] ** 0.5


@pytest.mark.parametrize("size", [1, 5, 64])
def test_permutations_put_each_item_everywhere_equally_often(size):
    orders = np.array(xla_forms.permutations(jax.random.key(1), 3000, size))
    assert (np.sort(orders) == np.arange(size)).all()
    counts = (orders[..., None] == np.arange(size)).sum(axis=0)
    assert np.abs(counts - 3000 / size).max() < 5 * (3000 / size) ** 0.5
