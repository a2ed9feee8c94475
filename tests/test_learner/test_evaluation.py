"""One honest score, and the ways to stop."""

import json
import random
import statistics
from pathlib import Path

import numpy as np
import pytest

import paramserver
from paramserver.core.seeds import episodes as episode_seeds

import toys
from helpers.commands import COMMAND, run, script
from helpers.run_files import contents, latest, records
from helpers.short_runs import COLLECT, SHORT


@pytest.fixture(scope="module")
def trained(cluster, tmp_path_factory):
    return cluster.train(toys.Walk, out=tmp_path_factory.mktemp("trained"), **SHORT)


def play(policy, env, seed):
    np.random.seed(seed)
    random.seed(seed)
    (seen, _), total, over = env.reset(seed=seed), 0.0, False
    while not over:
        seen, reward, terminated, truncated, _ = env.step(policy.act(seen))
        total, over = total + reward, terminated or truncated
    return total


@pytest.mark.parametrize("episodes", [2, 10])
def test_returns_equal_those_of_serial_play_on_any_number_of_explorers(
    cluster, solo, trained, episodes
):
    three, one = (
        c.evaluate(trained.policy, toys.Uneven, episodes=episodes) for c in (cluster, solo)
    )
    assert three == one and len(three.returns) == episodes
    assert three.returns == [play(trained.policy, toys.Uneven(), seed) for seed in three.seeds]
    assert episodes == 2 or set(three.lengths) == {5, 500}


def test_the_interval_is_students_and_other_seeds_give_other_episodes(cluster, trained):
    score = cluster.evaluate(trained.out, episodes=10)
    radius = 2.262157 * statistics.stdev(score.returns) / 10**0.5  # From a table of t.
    assert score.confidence_interval == pytest.approx(
        (score.mean_return - radius, score.mean_return + radius)
    )
    assert score.success_rate is None
    assert not set(score.seeds) & set(cluster.evaluate(trained.out, episodes=10, seed=1).seeds)


def test_the_command_scores_a_run_and_changes_nothing(cluster, trained):
    before = contents(trained.out)
    options = ["--episodes", "2", "--explorers", "5", "--json", "--env", "toys:Uneven"]
    printed = json.loads(run([*COMMAND, "eval", trained.out, *options]).out)
    assert printed["returns"] == cluster.evaluate(trained.out, toys.Uneven, episodes=2).returns
    assert contents(trained.out) == before


def test_a_policy_is_refused_on_an_env_of_another_shape(cluster, trained):
    with pytest.raises(paramserver.InputError, match=r"observation is .*\(27,\).* not .*\(3,\)"):
        cluster.evaluate(trained.policy, lambda: toys.Spaced(toys.box(27), toys.box(1)))


def test_the_best_policy_is_the_frozen_one_and_the_closing_score_is_fresh(cluster):
    def env():
        return toys.Walk(sleep=0.003 if paramserver.env_slot().evaluation else 0)

    settings = {**SHORT, "steps": 1200, "eval_every": 200, "eval_episodes": 7, "save_every": 400}
    result = cluster.train(env, out="run", **settings)
    *evaluations, last = records("run", "eval")
    assert last["closing"] and not any(record["closing"] for record in evaluations)
    assert [record["env_steps"] // 200 for record in evaluations] == [1, 2, 3, 4, 5, 6]
    best = max(evaluations, key=lambda record: record["mean_return"])
    assert result.summary["best_eval"]["mean_return"] == best["mean_return"]

    periodic, closing = (episode_seeds(0, purpose, 7) for purpose in ("check", "closing"))
    assert not set(periodic) & set(closing)
    policies = {name: paramserver.load("run", **{name: True}) for name in ("best", "last")}
    # Which of the two the run gives depends on the ranks' timing.
    for record, policy, seeds in (
        (best, policies["best"], periodic),
        (evaluations[-1], policies["last"], periodic),
        (last, policies[result.summary["policy"]], closing),
        (last, result.policy, closing),
    ):
        assert record["returns"] == [play(policy, toys.Walk(), seed) for seed in seeds]
    assert {path.name for path in Path("run/policies").iterdir()} == {
        f"{steps}.msgpack" for steps in (400, 800, 1200)
    }


class Lottery(toys.Walk):
    """Its return is the episode's seed, whatever the policy does."""

    def reset(self, *, seed=None, options=None):
        self.prize = float(seed)
        return super().reset(seed=seed)

    def step(self, action):
        return self.observe(), self.prize, True, False, {}


def test_lucky_closing_episodes_neither_pick_the_best_nor_bend_the_curve(solo, capsys):
    shared, closing = (np.mean(episode_seeds(0, purpose, 2)) for purpose in ("check", "closing"))
    assert closing > shared
    settings = {**SHORT, "eval_every": 100, "eval_episodes": 2, "quiet": False}
    summary = solo.train(Lottery, out="run", **settings).summary
    assert summary["eval"]["mean_return"] == pytest.approx(closing)
    assert summary["best_eval"]["mean_return"] == pytest.approx(shared)
    assert f"{summary['eval']['mean_return']:,.0f} over 2 fresh" in capsys.readouterr().out
    figure = paramserver.plot("run", evaluations=True, baseline="random", env=Lottery)
    curve, baseline = figure.axes[0].lines
    assert np.allclose([*curve.get_ydata(), *baseline.get_ydata()], shared)


def test_evaluation_can_use_another_variant(cluster):
    kwargs = {"env_kwargs": {"reward": 2.0}, "eval_env_kwargs": {"ending": "never"}}
    result = cluster.train(toys.Forever, out="a", max_episode_steps=8, **kwargs, **SHORT)
    assert (latest("a", "episode_return"), result.summary["eval"]["mean_return"]) == (10, 16)
    assert cluster.evaluate("a", episodes=1).returns == [16]
    assert cluster.evaluate("a", toys.Forever, episodes=1).returns == [16]
    result = cluster.train(toys.Walk, eval_env=toys.Forever, **SHORT)
    assert result.summary["eval"]["mean_return"] == 5


def test_eval_every_0_turns_all_evaluation_off(cluster):
    result = cluster.train(toys.Counted, out="run", **COLLECT)
    assert result.summary["eval"] is None and not records("run", "eval")
    assert not any(env["evaluation"] for env in toys.counted())
    assert Path("run/best.msgpack").read_bytes() == Path("run/policy.msgpack").read_bytes()


@pytest.mark.parametrize("key", ["is_success", "success"])
def test_a_run_stops_at_its_success_rate(cluster, key):
    settings = {**COLLECT, "steps": 1e9, "eval_every": 100, "her": False}
    result = cluster.train(lambda: toys.Reach(radius=9, key=key), stop_at_success=1, **settings)
    assert (result.summary["status"], result.summary["eval"]["success_rate"]) == (
        "target_reached",
        1,
    )


def test_a_run_stops_at_its_return_with_the_policy_that_reached_it(cluster):
    settings = {**SHORT, "steps": 1e6, "eval_every": 500}
    result = cluster.train(toys.Walk, out="run", stop_at_return=-100, **settings)
    assert result.summary["status"] == "target_reached"
    seeds = episode_seeds(0, "check", 2)
    assert records("run", "eval")[0]["returns"] == [
        play(result.policy, toys.Walk(), s) for s in seeds
    ]


def test_max_seconds_alone_lifts_the_limit_on_steps(cluster):
    result = cluster.train(toys.Counted, out="run", max_seconds=2, **{**COLLECT, "steps": None})
    assert result.summary["status"] == "finished" and result.summary["seconds"] >= 2
    assert result.summary["env_steps"] == sum(env["steps"] for env in toys.counted())
    assert "\nsteps" not in Path("run/config.toml").read_text()


def test_a_policy_acts_alike_in_a_process_with_only_numpy_and_msgpack(cluster):
    policy = cluster.train(toys.Scaled, out="run", **SHORT).policy
    Path("run").rename("moved")
    command = script("""
        import sys

        class Only:
            def find_spec(self, name, path=None, target=None):
                allowed = {"numpy", "msgpack", "paramserver", *sys.stdlib_module_names}
                if name.partition(".")[0] not in allowed:
                    raise ModuleNotFoundError(name)

        sys.meta_path.insert(0, Only())
        import paramserver
        print(paramserver.load("moved").act([5003.0, 4000.0]).tolist())
    """)
    assert json.loads(run(command).out) == policy.act([5003.0, 4000.0]).tolist()


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (toys.Walk().reset(), "observation, info = env.reset"),
        (np.zeros(4), r"has shape \(4,\), but its space has shape \(3,\)"),
        (np.zeros((2, 2, 3)), "one more axis in front"),
        (np.full(3, np.nan), "holds nan"),
        (None, "is None"),
    ],
)
def test_a_wrong_observation_gets_the_right_form(trained, observation, message):
    with pytest.raises(paramserver.InputError, match=message):
        trained.policy.predict(observation)
