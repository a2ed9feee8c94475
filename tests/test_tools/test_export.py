"""A policy outside paramserver: as ONNX, and with NumPy and msgpack alone."""

import os
import shutil
import sys
import venv
from importlib import metadata
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import paramserver
from paramserver.core.policy import policy as policies
from paramserver.tools.export import export

import toys
from helpers import testbeds
from helpers.commands import BIN, COMMAND, ROOT, TESTS, run
from helpers.policies import exported, onnx_outputs, samples, shaken
from helpers.short_runs import COLLECT, SHORT_PPO
from toys import LOPSIDED, NESTED, box

PPO = {**SHORT_PPO, "steps": 1, "eval_every": 0}
COLLECT = {**COLLECT, "steps": 1, "learning_starts": 0}


def onnx_action(session, frames, **more):
    return onnx_outputs(session, frames, **more)["action"]


@pytest.mark.parametrize(
    ("observation", "action", "settings"),
    [
        (box((2, 3), dtype=np.float64), box((2, 2), dtype=np.float64), {**COLLECT, "algo": "sac"}),
        (box(3, 4990, 5010), LOPSIDED, {**COLLECT, "algo": "tqc", "activation_fn": "elu"}),
        (box((), -5, 5, np.int64), box((), 0, 30, np.int16), {**COLLECT, "algo": "ddpg"}),
        (NESTED, box(2, 0, 1, np.bool_), {**COLLECT, "algo": "td3", "activation_fn": "silu"}),
        (NESTED, LOPSIDED, {**COLLECT, "observation_keys": ["a", "picture"], "frame_stack": 3}),
        (spaces.Discrete(4, start=2), spaces.Discrete(3, start=-1), {**COLLECT, "algo": "dqn"}),
        (box((40, 37), 0, 255, np.uint8), spaces.Discrete(5), {**COLLECT, "frame_stack": 2}),
        (box((2, 3, 9, 8), 0, 255, np.uint8), spaces.Discrete(5), {**COLLECT, "frame_stack": 2}),
        (box((3, 25, 29), 0, 255, np.uint8), spaces.Discrete(5), {**PPO, "image_size": 8}),
        (box((3, 16, 17), -1, 1), spaces.Discrete(5), COLLECT),
        (spaces.Tuple((box(2), spaces.Dict(a=box(1)))), box(2, -np.inf, np.inf), PPO),
        (box(2), spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [0, -5]]), PPO),
        (spaces.MultiBinary(3), spaces.MultiBinary(3), {**PPO, "normalize_observations": False}),
    ],
)
def test_onnx_acts_as_the_policy_does_at_any_batch_size(solo, observation, action, settings):
    policy = shaken(solo.train(lambda: toys.Spaced(observation, action), **settings).policy)
    session = exported(policy)
    for count in (1, 50):
        frames, state = [samples(observation, count)], None
        for i in range(1, settings.get("frame_stack", 1)):
            frames.append(_head(samples(observation, count + i), count))
        for frame in frames:
            expected, state = policy.predict(frame, state)
        got = onnx_action(session, frames)
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(got.astype(float), expected.astype(float), atol=1e-4)


def _head(batch, count):
    import jax

    return jax.tree.map(lambda x: x[:count], batch)


@pytest.mark.parametrize("algo", ["sac", "td3", "dqn", "ppo"])
def test_the_command_exports_stored_runs_and_their_best(algo):
    shutil.copytree(TESTS / "stored/1" / algo, "run")
    said = run([*COMMAND, "export", "run", "--best", "--onnx", "new/p.onnx"]).out
    assert "Output  action" in said
    policy, session = paramserver.load("run", best=True), onnxruntime.InferenceSession("new/p.onnx")
    spec = policies.of_agent(policy, None)[0].spec
    seen = _zeros(spec.observation_space)
    got = onnx_action(session, [seen] * spec.frame_stack)
    np.testing.assert_allclose(got, policy.predict(seen)[0], atol=1e-5)


def _zeros(space):
    if space.low is None:
        parts = [_zeros(part) for part in space.parts]
        return dict(zip(space.keys, parts, strict=True)) if space.kind == "Dict" else tuple(parts)
    return np.zeros((2, *space.shape), space.dtype)


MAIN = """
#include <stdio.h>
#include "policy.c"

int main(void) {
    float observation[1][3];
    ACTION action[1]SHAPE;
    while (scanf("%f %f %f", &observation[0][0], &observation[0][1], &observation[0][2]) == 3) {
        policy(observation, action);
        for (size_t i = 0; i < sizeof action / sizeof(ACTION); i++)
            printf("%.9g ", (double)((ACTION *)action)[i]);
    }
}
"""


@pytest.mark.parametrize(
    ("action", "kind", "shape"), [(LOPSIDED, "float", "[2]"), (spaces.Discrete(5), "int64_t", "")]
)
def test_an_export_with_fixed_shapes_compiles_as_c_and_acts_as_the_policy(
    solo, action, kind, shape
):
    testbeds.require("cc", module="emx_onnx_cgen")
    given = {**COLLECT, "steps": 200, "updates_per_step": 1, "learning_rate": 1e-5}
    result = solo.train(lambda: toys.Spaced(box(3, 10, 20), action), out="my run", **given)
    run([*COMMAND, "export", "my run", "--onnx", "policy.onnx", "--batch-size", 1])
    named = onnxruntime.InferenceSession("policy.onnx").get_modelmeta().custom_metadata_map
    assert named == {"run": "my run", "env_steps": str(result.summary["env_steps"])}

    run([BIN / "emx-onnx-cgen", "compile", "--model-name", "policy", "policy.onnx", "policy.c"])
    Path("main.c").write_text(MAIN.replace("ACTION", kind).replace("SHAPE", shape))
    run(["cc", "-std=c99", "main.c", "-o", "main", "-lm"])
    seen = np.random.default_rng(0).uniform(0, 30, (50, 3)).astype(np.float32)
    said = testbeds.call("./main", input=" ".join(map(str, seen.ravel())))
    wanted = result.policy.act(seen)
    assert np.array(said.split(), float) == pytest.approx(wanted.ravel(), abs=1e-4)
    assert len(np.unique(wanted)) > 1


def test_onnx_obeys_a_mask(solo):
    policy = solo.train(toys.Masked, out="run", **{**COLLECT, "algo": "dqn"}).policy
    export("run", "p.onnx", best=False, action_masks=True)
    seen, masks = np.zeros((8, 1), np.float32), np.eye(8, dtype=bool)
    got = onnx_action(onnxruntime.InferenceSession("p.onnx"), [seen], action_masks=masks)
    assert got.tolist() == policy.act(seen, action_masks=masks).tolist() == list(range(8))


def test_an_export_never_takes_the_place_of_a_policy():
    shutil.copytree(TESTS / "stored/1/sac", "run")
    refused = run([*COMMAND, "export", "run", "--onnx", "run/policy.msgpack"], 2)
    assert "must end in .onnx" in refused.err and paramserver.load("run")


def python_with(*packages):
    """A new venv that has paramserver and these packages, and nothing else."""
    venv.create("bare")
    (site,) = Path("bare").glob("lib/*/site-packages")
    (site / "paramserver").symlink_to(ROOT / "paramserver")
    (site / "workers").symlink_to(ROOT / "workers")
    for package in map(metadata.distribution, packages):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (site / top).symlink_to(package.locate_file(top))
    return Path("bare/bin/python").absolute()


def test_a_policy_acts_with_only_numpy_and_msgpack_installed(solo):
    policy = solo.train(toys.Walk, out="run", **COLLECT).policy
    code = "import paramserver; print(paramserver.load('run').act([0.5, 1, 0])[0])"
    printed = run([python_with("numpy", "msgpack"), "-I", "-c", code]).out
    assert float(printed) == pytest.approx(policy.act([0.5, 1, 0])[0])


def test_export_needs_only_onnx_beside_them():
    python = python_with("numpy", "msgpack", "onnx", "protobuf", "ml_dtypes", "typing_extensions")
    run([python, "-I", "-m", "paramserver", "export", TESTS / "stored/1/sac", "--onnx", "p.onnx"])
    assert onnxruntime.InferenceSession("p.onnx").get_outputs()[0].name == "action"


@pytest.mark.parametrize(
    ("module", "words", "packages"),
    [
        ("onnx", ["export", "--onnx", "p.onnx"], "onnx"),
        ("matplotlib", ["plot", "--evaluations"], "matplotlib"),
        ("imageio_ffmpeg", ["play", "--video", "v.mp4"], "imageio-ffmpeg pygame-ce"),
    ],
)
def test_a_missing_extra_gets_its_install_line(module, words, packages):
    code = f"import sys; sys.modules['{module}'] = None; import paramserver.__main__"
    refused = run([sys.executable, "-c", code, *words, TESTS / "stored/1/sac"], 2)
    assert refused.err.endswith(f"{sys.executable} -m pip install {packages}{os.linesep}")
