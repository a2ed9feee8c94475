"""Algorithms of the user's own, written on `paramserver.extend`."""

import ast
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramserver
from paramserver import extend
from paramserver.core.policy import policy as policies

import toys
from helpers import run_files
from helpers.commands import COMMAND, ROOT, mpiexec, run
from helpers.policies import exported, onnx_outputs
from helpers.short_runs import TINY

ROUNDS = {**TINY, "steps": 256, "rollout_steps": 8, "deterministic": True, "eval_every": 10**6}


def reinforce(**changes):
    """A class with no name to import it by, as in a notebook."""

    class Reinforce(extend.Algorithm):
        sampler, defaults = extend.RolloutSampler, extend.ON_POLICY

        @dataclass(frozen=True)
        class Options:
            noise: float = 0.1
            sizes: tuple[int, ...] = (2, 3)
            kind: Literal["a", "b"] | None = None

        @classmethod
        def head(cls, actions):
            return "categorical"

        def init(self, key):
            odd = {"rng": jax.random.key(1, impl="threefry2x32"), "count": 0}
            odd["mean"] = jnp.full(self.options.sizes, self.settings.learning_rate[0], jnp.bfloat16)
            return {"actor": self.optimizer.init(self.policy_network().init(key)), "odd": odd}

        def loss(self, params, batch, noise):
            policy = self.distribution(
                self.policy_network().apply(params, batch.obs), params, batch.mask
            )
            return -(
                policy.log_prob_and_entropy(batch.action)[0] * (batch.reward + noise)
            ).mean(), None

        def update(self, state, batch):
            odd = state["odd"]
            rng, key = jax.random.split(odd["rng"])
            mean = odd["mean"] + jax.random.normal(key, self.options.sizes, jnp.bfloat16)
            noise = self.options.noise * mean.sum().astype(jnp.float32)
            actor, _, _ = self.optimizer.step(
                state["actor"], batch.progress, self.loss, batch, noise
            )
            odd = {"rng": rng, "count": odd["count"] + 1, "mean": mean}
            return {"actor": actor, "odd": odd}, {"count": odd["count"]}

        def policy(self, state):
            return state["actor"].params

    return type("Mine", (Reinforce,), changes)


def test_the_built_in_algorithms_use_nothing_that_it_lacks():
    algorithms = {path.stem: path for path in (ROOT / "learner/algorithms").glob("*.py")}
    for name in ("__init__", "base", "cloning", "common", "soap"):  # These are the kit itself.
        del algorithms[name]
    for path in algorithms.values():
        nodes = list(ast.walk(ast.parse(path.read_text())))
        ours = [n for n in nodes if getattr(n, "module", "").startswith(("learner", "paramserver"))]
        used = {a.name for n in ours if n.module.split(".")[-1] not in algorithms for a in n.names}
        assert used <= set(extend.__all__), path
        private = {n.attr for n in nodes if isinstance(n, ast.Attribute) and n.attr[0] == "_"}
        assert private <= {"__init__", "_replace"}, path


def test_any_state_survives_a_resume_and_the_options_are_kept(solo):
    options = {**ROUNDS, "env": toys.Masked, "algo": reinforce()}
    whole = solo.train(**options, algo_kwargs={"noise": 2})
    assert whole.summary["algo"] == "Mine" and "Masked-Mine-1" in str(whole.out)

    def stop(event):
        if event.env_steps >= 100:
            event.run.stop()

    stopped = solo.train(**options, algo_kwargs={"noise": 2}, out="a", callback=stop)
    assert stopped.summary["env_steps"] < 256
    with pytest.raises(paramserver.InputError, match="Give algo again"):
        solo.train(out="a", resume=True, unset=["callback"])
    resumed = solo.train(algo=reinforce(), out="a", resume=True, unset=["callback"])
    assert policies.to_bytes(resumed.policy) == policies.to_bytes(whole.policy)
    assert run_files.checkpoint("a").manifest.states[0]["algorithm/odd/count"] == 4
    assert run_files.latest("a", "count") > 2


@pytest.mark.ranks
def test_the_example_trains_resumes_and_exports_from_the_users_folder_on_two_learners():
    shutil.copy(ROOT / "examples/munchausen.py", "My_Algo.py")
    flags = [
        "--env",
        "CartPole-v1",
        "--algo",
        "My_Algo:MunchausenDQN",
        "--algo-kwargs",
        "alpha=0.5",
    ]
    flags += ["--learners", "2", "--recurrent", "gru", "--network", "encoders:Dense"]
    flags += ["--net-arch", "256", "256", "--steps", "300", "--out", "a"]
    assert "2 learners, into" in run([*mpiexec(3), *COMMAND, "train", *flags]).out
    run([*COMMAND, "train", "--resume", "--out", "a", "--steps", "600", "--learners", "1"])
    assert "alpha = 0.5" in Path("a/config.toml").read_text()
    assert run_files.summary("a")["env_steps"] == 600 and run_files.latest("a", "bonus") < 0
    Path("My_Algo.py").unlink()
    policy, seen = paramserver.load("a"), np.ones((2, 4))
    found = onnx_outputs(exported(policy), [seen], state=np.zeros((2, 66), np.float32))
    assert found["action"].tolist() == policy.predict(seen)[0].tolist()


@pytest.mark.parametrize(
    ("algo", "options", "message"),
    [
        ("toys:Walk", {}, "must be a subclass of paramserver.extend.Algorithm"),
        ("nowhere:Mine", {}, "needs the module nowhere"),
        ("Mine", {}, "unknown algo mine.*Name your own as module:Class"),
        (extend.Algorithm, {}, "lacks the methods head, init, policy, update"),
        ({"defaults": {"batch_size": 8}}, {}, r"no default for .*ON_POLICY \|"),
        ({"defaults": extend.ON_POLICY | {"rate": 1}}, {}, "rate, which is not a setting"),
        ({"Options": type("Options", (), {"rate": 1})}, {}, "Put @dataclass before it"),
        ({"head": classmethod(lambda *_: "softmax")}, {}, "the head 'softmax'. Use one of"),
        ({"head": classmethod(lambda *_: "tanh")}, {}, "Mine cannot act in Discrete"),
        ({"policy": lambda _, state: state["actor"]}, {}, "not a TrainState"),
        ({"update": lambda _, state, batch: (state, {"a": batch.reward})}, {}, "metric a of Mine"),
        ({}, {"algo_kwargs": {"nois": 1}}, r"Its options are: noise \(float\), sizes"),
        ({}, {"algo_kwargs": {"kind": "c"}}, "do not fit Mine"),
        ({"update": lambda _, state, batch: (state, {"updates": 1})}, {}, "the log has too"),
        ({}, {"tau": 0.1}, "Mine would ignore tau"),
    ],
)
def test_an_algorithm_that_cannot_work_is_refused(solo, algo, options, message):
    with pytest.raises(paramserver.InputError, match=message):
        solo.train(
            toys.Masked, algo=reinforce(**algo) if type(algo) is dict else algo, **ROUNDS, **options
        )


def test_an_error_in_the_users_update_shows_the_users_line(solo):
    with pytest.raises(paramserver.RunError, match=r"(?s)test_extend.py.*KeyError: 'nothing'"):
        solo.train(
            toys.Masked, algo=reinforce(update=lambda _, state, batch: state["nothing"]), **ROUNDS
        )


def test_an_algorithm_without_metrics_that_diverges_gets_the_usual_message(solo):
    class Silent(reinforce()):
        def update(self, state, batch):
            return state | {
                "actor": jax.tree.map(lambda x: (x / 0).astype(x.dtype), state["actor"])
            }, {}

    with pytest.raises(paramserver.RunError, match="training diverged at update 1:"):
        solo.train(toys.Paid, algo=Silent, **ROUNDS)
