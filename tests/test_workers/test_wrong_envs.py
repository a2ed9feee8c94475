"""Envs that would give a wrong score: each is read rightly, or refused with its fix."""

import argparse
import errno
import shutil
from collections import deque
from pathlib import Path

import cloudpickle
import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

import paramserver
from paramserver.core.comm.messages import Recipe
from paramserver.core.errors import DiskError
from workers.envs.factory import Factory

import quizzes
import toys
from helpers.commands import TESTS
from helpers.run_files import replay
from helpers.short_runs import COLLECT


def vector(make=toys.Walk):
    return gymnasium.vector.SyncVectorEnv([make] * 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: wrappers.NormalizeObservation(toys.Walk()),
        lambda: wrappers.TimeLimit(wrappers.NormalizeReward(toys.Walk()), 5),
        lambda: wrappers.vector.NormalizeObservation(vector()),
        lambda: wrappers.vector.RecordEpisodeStatistics(wrappers.vector.NormalizeReward(vector())),
        lambda: vector(lambda: wrappers.NormalizeObservation(toys.Walk())),
    ],
)
def test_a_wrapper_with_running_statistics_is_refused(solo, make):
    with pytest.raises(paramserver.InputError, match=r"Normalize.*Remove that wrapper"):
        solo.train(make, **COLLECT)


def test_a_wrapper_whose_statistics_are_frozen_is_part_of_the_env(solo):
    def make():
        env = wrappers.NormalizeObservation(toys.Walk())
        env.update_running_mean = False
        return wrappers.TimeLimit(env, 5)

    assert solo.evaluate("random", make, episodes=1).lengths == [5]


def test_a_stored_run_whose_env_is_now_refused_loads_and_resumes_as_the_refusal_says(solo):
    shutil.copytree(TESTS / "stored/2/sac", "run")
    with pytest.raises(paramserver.InputError, match="add --resume, and --env with a factory"):
        solo.train(lambda: wrappers.NormalizeObservation(toys.Walk()), out="run", resume=True)
    assert paramserver.load("run").act([0.5, 1, 0]).shape == (1,)
    assert solo.train("toys:Walk", out="run", resume=True, steps=400).summary["env_steps"] >= 400


@pytest.mark.parametrize("key", ["final_obs", "final_observation", "terminal_observation", None])
def test_a_vector_env_that_resets_within_the_step_must_say_so(solo, key):
    with pytest.raises(paramserver.RunError, match=r"autoreset_mode.*SAME_STEP"):
        solo.train(lambda: quizzes.Undeclared(key), **COLLECT)

    def declared():
        env = quizzes.Undeclared(key)
        env.metadata = {"autoreset_mode": "SameStep"}
        return env

    if key:
        solo.train(declared, out="run", **COLLECT)
        rows = replay("run")
        assert (rows["next_vector"][:, 0] == rows["step"] + 1).all() and rows["step"].max() == 2


@pytest.mark.parametrize("returns", [False, True])
def test_a_reward_for_an_agent_that_has_left_counts_and_is_learnt_from(solo, returns):
    env = {"env": quizzes.Relay, "env_kwargs": {"returns": returns}}
    assert solo.evaluate("random", **env, episodes=2).agent_returns == {"runner": 10, "anchor": 10}
    solo.train(**env, algo="dqn", out="run", **COLLECT)
    rows = replay("run")
    first = (rows["env"] % 2 == 0) & (rows["vector"][:, 0] == 0)
    assert first.sum() > 50 and (rows["reward"][first] == 10).all()
    assert rows["terminated"][first].all() and (rows["next_vector"][first] == 1).all()


def test_a_reward_for_an_unknown_agent_is_refused(solo):
    class Misnamed(quizzes.Relay):
        def step(self, actions):
            seen, rewards, *rest = super().step(actions)
            return seen, dict(enumerate(rewards.values())), *rest

    with pytest.raises(paramserver.RunError, match="pays 0, which is not among"):
        solo.evaluate("random", Misnamed, episodes=1)


def test_supersuits_vector_envs_are_refused_with_the_way_out(solo):
    def make():
        import supersuit

        agents = supersuit.pettingzoo_env_to_vec_env_v1(quizzes.GatesForTwo("info"))
        return supersuit.concat_vec_envs_v1(agents, 2)

    with pytest.raises(paramserver.InputError, match="Return the PettingZoo env itself"):
        solo.train(make)


def test_ales_vector_env_gives_the_games_own_scores(solo):
    game = {"game": "space_invaders", "num_envs": 2, "max_num_frames_per_episode": 1200}
    own = solo.evaluate("random", "ale_py:AtariVectorEnv", env_kwargs=game, episodes=2).returns
    game["reward_clipping"] = True
    hits = solo.evaluate("random", "ale_py:AtariVectorEnv", env_kwargs=game, episodes=2).returns
    assert sum(own) >= 5 * sum(hits) > 0  # The lowest alien is worth 5.


def test_a_wrapped_pool_plays_the_episodes_of_its_seeds(solo):
    def make(wrapped):
        import envpool

        pool = envpool.make_gymnasium("Pendulum-v1", num_envs=2)
        return gymnasium.vector.VectorWrapper(pool) if wrapped else pool

    def returns(wrapped, seed):
        still = lambda observation: np.zeros(1)  # noqa: E731
        return solo.evaluate(still, lambda: make(wrapped), episodes=2, seed=seed).returns

    assert returns(True, 0) == returns(False, 0) != returns(True, 1)


@pytest.mark.parametrize("isolate", [False, True])
def test_an_envs_error_is_known_by_its_kind_and_not_by_its_words(solo, isolate):
    def failing(error):
        class Failing(toys.Walk):
            def step(self, action):
                raise error

        with pytest.raises(paramserver.RunError) as caught:
            solo.evaluate("random", Failing, episodes=1, isolate_envs=isolate)
        return type(caught.value)

    assert failing(OSError(errno.ENOSPC, "full")) is DiskError
    assert failing(ValueError("cannot write the mesh: training diverged")) is paramserver.RunError


SOURCE = '''
"""A plant."""
import toys
from prices import PRICE

BONUS = 1


class Plant(toys.Paid):
    def __init__(self):
        super().__init__(pay=PRICE + BONUS)


def rule(observation):
    return 0
'''


@pytest.mark.parametrize(
    ("file", "old", "new", "is_same"),
    [
        ("plant", "A plant.", 'Ours."""\n# A comment.\n"""', True),
        ("plant", "return 0", "return 1", True),
        ("prices", "OTHER = 5", "OTHER = 6", True),
        ("plant", "BONUS = 1", "BONUS = 2", False),
        ("plant", "PRICE + BONUS", "PRICE - BONUS", False),
        ("prices", "PRICE = 3", "PRICE = 4", False),
    ],
)
def test_an_envs_fingerprint_follows_the_code_that_it_reaches(monkeypatch, file, old, new, is_same):
    from workers.envs.fingerprint import Fingerprint

    def fingerprint(folder, edit):
        sources = {"plant": SOURCE, "prices": "PRICE = 3\nOTHER = 5\n"}
        sources[file] = sources[file].replace(*edit).replace('\n""""""', "")
        Path(folder).mkdir()
        for name, text in sources.items():
            Path(folder, f"{name}.py").write_text(text)
        monkeypatch.syspath_prepend(Path(folder).absolute())
        code = Fingerprint()
        code.add_source("plant", "Plant")
        return str(code)

    assert (fingerprint("a", ("", "")) == fingerprint("b", (old, new))) == is_same


def test_the_fingerprint_of_a_notebooks_env_follows_its_code_and_its_values():
    from workers.envs.fingerprint import Fingerprint

    def fingerprint(price, sign="+", padding=""):
        cell = f"class Plant:\n{padding}    def step(self, action): return PRICE {sign} action"
        exec(cell, names := {"__name__": "__main__", "PRICE": price})
        code = Fingerprint()
        code.add(names["Plant"])
        return str(code)

    assert fingerprint(1) == fingerprint(1, padding="    # A comment.\n")
    assert len({fingerprint(1), fingerprint(2), fingerprint(1, "-"), fingerprint(np.ones(2))}) == 4


def test_the_fingerprint_follows_registered_classes_and_the_arguments_that_the_env_reads():
    def fingerprint(bonus=0, price=1, trials=1, table=(1,)):
        cell = f"class Plant(Paid):\n    def step(self, action): return args.price + {bonus}"
        names = {"__name__": "__main__", "Paid": toys.Paid}
        exec(cell, names := names | {"args": argparse.Namespace(price=price, trials=trials)})
        spec = gymnasium.envs.registration.EnvSpec("Plant-v0", names["Plant"])
        make = lambda table: gymnasium.make("Plant-v0")  # noqa: E731
        recipe = Recipe(make, {"table": deque(table)}, specs=[cloudpickle.dumps(spec)])
        factory = Factory(cloudpickle.dumps(recipe))
        try:
            return factory.fingerprint(factory())
        finally:
            del gymnasium.registry["Plant-v0"]

    assert fingerprint() == fingerprint(trials=2)
    edits = [{}, {"bonus": 1}, {"price": 2}, {"table": (2,)}]
    assert len({fingerprint(**edit) for edit in edits}) == len(edits)
