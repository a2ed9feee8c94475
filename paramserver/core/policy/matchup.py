"""Who plays in an evaluation: a policy or a rule, and in a two-sided game maybe an opponent."""

from dataclasses import dataclass

from paramserver.core.errors import InputError
from paramserver.core.policy import policy
from paramserver.core.policy.policy import Policy
from paramserver.core.spaces.env_description import EnvDescription
from paramserver.core.spaces.space import takes_logged


@dataclass(frozen=True)
class Contestant:
    """A policy file, or the cloudpickle of the user's rule. With neither, it acts at random."""

    policy: bytes | None = None
    rule: bytes | None = None


@dataclass(frozen=True)
class Matchup:
    """`log_info` names the keys of the env's info that are added up."""

    ours: Contestant
    opponent: Contestant | None = None
    log_info: tuple[str, ...] = ()


RANDOM = Contestant()


def misfit(candidate: Policy, env: EnvDescription) -> str | None:
    """Why the policy cannot act for every agent of the env."""
    known = list(filter(None, policy.by_agent(candidate)))
    if known and not (env.agents and set(known) >= set(env.names)):
        return f"the agents are {env.names or 'not named'}, not {known}"
    for name, view in zip(env.names or [""], env.by_agent, strict=True):
        spec = policy.of_agent(candidate, name)[0].spec
        takes = spec.spaces_from_logs and takes_logged(view.action_space, spec.action_space)
        action_space = view.action_space if takes else spec.action_space
        if problem := view.mismatch(spec.observation_space, action_space):
            return f"for {name} {problem}" if name else problem
    return None


def require_fit(who: Contestant, env: EnvDescription, role: str = "policy") -> None:
    if who.policy is not None and (problem := misfit(policy.from_bytes(who.policy), env)):
        raise InputError(
            f"the {role} does not fit {env.name}, where {problem}. "
            "Use the env and the env_kwargs that it was trained with."
        )


def require_two_sides(env: EnvDescription, needed_by: str) -> None:
    if env.sides is None:
        has = f"the agents {', '.join(env.names)}" if env.agents else "one agent"
        raise InputError(
            f"{needed_by} needs a game of two sides, but {env.name} has {has}. Use a PettingZoo "
            "env with two agents, or with two teams that are named as in red_0 and blue_0."
        )


def opponent_in(
    env: EnvDescription, named: Contestant | None, self_play: bool
) -> Contestant | None:
    """The user's opponent. After self-play it is otherwise random moves, if the env has a side."""
    if named is None:
        return RANDOM if self_play and env.sides else None
    require_two_sides(env, "an opponent")
    require_fit(named, env, "opponent")
    return named
