"""Who plays in an env: a policy, and in a two-sided game maybe an opponent."""

from paramserver.core.errors import InputError
from paramserver.core.policy import policy
from paramserver.core.policy.policy import Policy
from paramserver.core.spaces.env_description import EnvDescription

# In place of an opponent's policy file: one that moves at random.
RANDOM = b""


def misfit(candidate: Policy, env: EnvDescription) -> str | None:
    """Why the policy cannot act for every agent of the env."""
    known = policy.separate(candidate)
    if known and not (env.agents and known.keys() >= set(env.names)):
        return f"the agents are {env.names or 'not named'}, not {list(known)}"
    for name, view in zip(env.names or [""], env.by_agent, strict=True):
        spec = policy.parts(policy.of_agent(candidate, name))[0].spec
        if problem := view.mismatch(spec.observation_space, spec.action_space):
            return f"for {name} {problem}" if name else problem
    return None


def require_fit(policy_file: bytes, env: EnvDescription, role: str = "policy") -> None:
    if problem := misfit(policy.from_bytes(policy_file), env):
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


def opponent_in(env: EnvDescription, named: bytes | None, self_play: bool) -> bytes | None:
    """The user's opponent. After self-play it is otherwise random moves, if the env has a side."""
    if named is None:
        return RANDOM if self_play and env.sides else None
    require_two_sides(env, "an opponent")
    if named != RANDOM:
        require_fit(named, env, "opponent")
    return named
