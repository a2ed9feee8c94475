"""Which algorithm a run gets, and whether that can act in its env."""

import itertools

from learner.algorithms import ALGORITHMS
from learner.setup.user_code import UserCode, is_users, title
from paramserver.core.config.declarations import FIELDS, Values, having
from paramserver.core.config.traits import Trait
from paramserver.core.errors import InputError
from paramserver.core.policy.distributions import HEADS
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.env_description import EnvDescription

_PREFERENCE_FOR_FEW_STEPS = ("sac", "dqn", "td3", "ppo", "ddpg", "tqc")


def choose(
    given: Values, named: str | None, env: EnvDescription, code: UserCode, saves_steps: bool
) -> str:
    """`named` may be a preset's, which gives way if it cannot act here."""
    actions = ActionLayout(env.action_space)
    able, wanted = _able(actions), given.keys() & set(having(Trait.PER_ALGORITHM))
    if not is_users(named):
        _require_one_reader(wanted, given)
    if named is not None and ("algo" in given or named in able or is_users(named)):
        require_able(named, env, code)
        return named
    # For purely discrete actions, the actor-critics have to be asked for.
    usual = [name for name in able if actions.numbers or name in ("ppo", "dqn")]
    if saves_steps and not env.agents:
        usual = sorted(able, key=_PREFERENCE_FOR_FEW_STEPS.index)
    if env.agents:  # A replay goes stale as the other agents learn.
        usual.sort(key=lambda name: not ALGORITHMS[name].sampler.on_policy)
    suited = [name for name in usual if wanted <= ALGORITHMS[name].defaults.keys()] or usual
    with_goals = [name for name in suited if env.has_goals and "her" in ALGORITHMS[name].defaults]
    return (with_goals or suited)[0]


def readers(name: str) -> list[str]:
    return [algo for algo, algorithm in ALGORITHMS.items() if name in algorithm.defaults]


def _require_one_reader(wanted: set[str], given: Values) -> None:
    """Otherwise the fix for one setting would be an algorithm that refuses the other."""
    needs = {name: readers(name) for name in FIELDS if name in wanted}
    if given.get("policies") == "separate":
        needs["separate policies"] = [x for x, one in ALGORITHMS.items() if one.sampler.on_policy]
    for (first, some), (second, others) in itertools.combinations(needs.items(), 2):
        if not set(some) & set(others):
            raise InputError(
                f"no algorithm has both {first} ({', '.join(some)}) and {second} "
                f"({', '.join(others)}). Leave one of them out."
            )


def require_able(algo: str, env: EnvDescription, code: UserCode) -> None:
    actions, algorithm = ActionLayout(env.action_space), code.algorithm(algo)
    head, name = algorithm.head(actions), title(algo, algorithm)
    if head is not None and head not in HEADS:
        raise InputError(f"{name} has the head {head!r}. Use one of: {', '.join(HEADS)}.")
    if head is not None and HEADS[head].fits(actions):
        return
    others = " or ".join(f"--algo {other}" for other in _able(actions))
    if not actions.bounded and algo != "dqn" and not is_users(algo):
        raise InputError(
            f"{name} needs finite action bounds, but {env.name} has {actions.space}.\n"
            f"Give the Box real bounds, or use {others}."
        )
    raise InputError(f"{name} cannot act in {actions.space}, which {env.name} has. Use {others}.")


def _able(actions: ActionLayout) -> list[str]:
    return [name for name, algorithm in ALGORITHMS.items() if algorithm.head(actions)]
