"""Learning from logs, alone or before the first step."""

from pathlib import Path

import numpy as np
import pytest

import paramserver

import toys
from helpers.commands import COMMAND, flags, mpiexec, run
from helpers.plans import planned
from helpers.run_files import summary
from helpers.short_runs import TINY

SMALL = {"net_arch": [32, 32], "deterministic": True}
BRIEF = {"net_arch": [16], "batch_size": 16, "steps": 0, "demo_updates": 256}


def write_log(noise=0.0, episodes=300, name="log.csv"):
    """Of a timid rule on toys.Walk, where the best policy earns -0.9. Returns its mean return."""
    env, rng, total = toys.Walk(), np.random.default_rng(0), 0.0
    lines = ["episode,obs_0,obs_1,obs_2,action,reward"]
    for episode in range(episodes):
        seen, _ = env.reset(seed=episode)
        for _ in range(10):
            action = np.clip(-0.8 * seen[:1] + rng.normal(0, noise), -1, 1)
            after, reward, *_ = env.step(action)
            lines.append(",".join(map(str, [episode, *seen, *action, reward])))
            seen, total = after, total + reward
    Path(name).write_text("\n".join(lines))
    return total / episodes


def test_noisy_logs_alone_give_a_better_policy_than_the_one_that_wrote_them(trainer):
    logged, given = write_log(noise=0.3), {"demo_updates": 3000, "eval_episodes": 100, **SMALL}
    result = trainer.train(toys.Walk, demos="log.csv", steps=0, **given).summary
    assert logged < -2 and result["eval"]["mean_return"] > -1.7
    assert (result["env_steps"], result["eval_steps"], result["status"]) == (0, 2000, "finished")


def test_an_exact_rule_is_copied_without_an_env_and_then_beaten_in_one(trainer, capsys):
    logged = write_log()
    offline = trainer.train(demos="log.csv", steps=0, demo_updates=3000, **SMALL)
    said = capsys.readouterr().out
    assert "none was measured" in said and "300 last row(s)" in said and "Box(-0.79" in said
    for x in (-0.6, 0.1, 0.5):
        assert offline.policy.act([x, 0, 0]) == pytest.approx([-0.8 * x], abs=0.06)
    theirs, ours = (
        trainer.evaluate(player, toys.Walk, episodes=30).mean_return
        for player in (lambda seen: -0.8 * seen[:1], offline.out)
    )
    assert ours == pytest.approx(theirs, rel=0.08)

    Path("log.csv").unlink()
    events, given = [], {"steps": 5000, "eval_episodes": 30, "deterministic": True}
    online = trainer.train(toys.Walk, init_from=offline.out, callback=events.append, **given)
    returns = [event.episode_return for event in events if event.kind == "episode"]
    assert np.convolve(returns, np.ones(40) / 40, "valid").min() > logged - 0.8
    assert online.summary["eval"]["mean_return"] > -1.4


@pytest.mark.parametrize("given", [{}, {"algo": "td3", "recurrent": "gru", "prioritized": True}])
def test_a_stopped_run_on_logs_resumes_exactly_and_exports(solo, given):
    write_log(episodes=20)
    given = {**BRIEF, **given, "demos": "log.csv", "deterministic": True}
    assert solo.train(out="whole", **given).summary["updates"] == 256
    stopped = solo.train(out="parts", callback=lambda event: event.run.stop(), **given).summary
    assert stopped["status"] == "stopped" and stopped["updates"] < 256
    Path("log.csv").unlink()
    solo.train(out="parts", resume=True, unset=["callback"])
    assert Path("parts/policy.msgpack").read_bytes() == Path("whole/policy.msgpack").read_bytes()
    assert solo.train(out="parts", resume=True, demo_updates=320).summary["updates"] == 320
    paramserver.export("parts", "policy.onnx")
    with pytest.raises(paramserver.InputError, match="--init-from parts"):
        solo.train(toys.Walk, out="parts", resume=True, steps=100)


def test_a_run_on_logs_with_its_env_goes_on_with_more_steps(solo):
    write_log(episodes=20)
    solo.train(toys.Walk, demos="log.csv", out="run", **BRIEF)
    result = solo.train(out="run", resume=True, steps=200, updates_per_step=0.5).summary
    assert result["env_steps"] >= 200 and result["updates"] == pytest.approx(356, abs=10)


def test_logs_that_lack_some_choices_are_learnt_again_in_the_env(solo):
    Path("log.csv").write_text("obs,action,reward\n" + "0,1,1\n0,2,0\n" * 20)
    env = {"env": lambda: toys.Spaced(toys.box(1), toys.spaces.Discrete(4)), **TINY}
    offline = solo.train(demos="log.csv", **BRIEF)
    assert offline.policy.act([0]) in (1, 2)
    assert len(solo.evaluate(offline.out, env["env"], episodes=2).returns) == 2
    online = solo.train(init_from=offline.out, steps=40, demo_updates=64, **env)
    assert online.policy.action_space.n == 4 and online.summary["updates"] >= 64
    with pytest.raises(paramserver.InputError, match="does not fit"):
        solo.evaluate(offline.out, lambda: toys.Spaced(toys.box(1), toys.spaces.Discrete(2)))


@pytest.mark.ranks
def test_several_seeds_learn_from_two_files_under_mpiexec():
    for name in ("day 1.csv", "day 2.csv"):
        write_log(episodes=5, name=name)
    words = ["train", "--demos", "day 1.csv", "day 2.csv", *flags(BRIEF), "--seeds", 0, 1]
    run([*mpiexec(2), *COMMAND, *words, "--out", "runs"])
    assert [summary(f"runs/seed-{seed}")["updates"] for seed in (0, 1)] == [256, 256]


@pytest.mark.parametrize(
    ("env", "given", "message"),
    [
        (None, {"demos": "log.csv"}, "add --steps 0"),
        (None, {"demos": "log.csv", "steps": 0, "controller": abs}, "controller needs an env"),
        (toys.Walk, {"steps": 0}, "Raise steps, or give demos"),
        (toys.Walk, {"steps": 0, "demos": "log.csv", "demo_updates": 0}, "this one has none"),
        (toys.Walk, {"demo_columns": "action=valve"}, "demos is off"),
    ],
)
def test_what_could_not_learn_is_refused(env, given, message):
    with pytest.raises(paramserver.InputError, match=message):
        planned(env, **given)


def test_demos_leave_no_random_warm_up():
    settings = planned(toys.Walk, demos="log.csv").settings
    assert (settings.learning_starts, settings.held_actions, settings.demo_updates) == (0, 0, 5000)
    assert planned(toys.Walk, demos="log.csv", init_from="run").settings.demo_updates == 0
