"""A trained policy. It needs NumPy and msgpack, and nothing else."""

import os
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from paramserver.core.arrays import Array, Columns, Params
from paramserver.core.errors import InputError
from paramserver.core.formats import files, from_dict
from paramserver.core.policy.actor import Actor, ActorState, PolicySpec
from paramserver.core.policy.validation import require_sound


class Policy:
    """Maps observations to actions. `paramserver.load` and `paramserver.train` make one."""

    def __init__(self, spec: PolicySpec, weights: Params) -> None:
        self._actor = Actor(spec)
        self._weights = weights
        self._rng = np.random.default_rng()

    @property
    def observation_space(self) -> Any:
        """The Gymnasium space of what the policy reads. This needs Gymnasium."""
        return self._actor.spec.observation_space.to_gymnasium()

    @property
    def action_space(self) -> Any:
        """The Gymnasium space of its actions. This needs Gymnasium."""
        return self._actor.spec.action_space.to_gymnasium()

    def act(self, observation: Any, *, action_masks: Any = None, agent: Any = None) -> Any:
        """The policy's best action for one observation, or its actions for a batch.

        `agent` is needed only where each agent has a policy of its own.
        """
        if (spec := of_agent(self, agent)._actor.spec).frame_stack > 1 or spec.recurrent:
            why = "has a memory" if spec.recurrent else "looks at several frames"
            raise InputError(
                f"this policy {why}, so it needs a state between steps. Use "
                "action, state = policy.predict(observation, state), with state=None at a reset."
            )
        return self.predict(observation, action_masks=action_masks, agent=agent)[0]

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        *,
        action_masks: Any = None,
        agent: Any = None,
    ) -> tuple[Any, Any]:
        """The action and the next state, as in Stable-Baselines3.

        `state` carries the frame stack and the memory, if any. `episode_start` says, for each
        observation, whether it is the first of its episode.
        """
        actor = self._actor
        frame, batched = self._convert(observation)
        count = len(frame["vector"])
        if action_masks is None and (key := actor.spec.mask_key) is not None:
            if key not in observation:
                raise InputError(f"observation[{key!r}] is missing. Add it, or pass action_masks.")
            action_masks = observation[key]
        if action_masks is None and actor.spec.needs_masks:
            raise InputError(
                "this policy was trained with action masks, and would play forbidden actions "
                "without them. Pass the env's, as in policy.act(observation, action_masks=mask). "
                "Where the env gives none, pass a mask that allows everything."
            )
        if action_masks is not None:
            frame["mask"] = self._mask(action_masks, (count,) if batched else ()).reshape(count, -1)
        memory = self._state(state, count)
        is_first = np.full(count, episode_start if memory and state is not None else True, bool)
        distribution, memory = actor.step(self._weights, memory, frame, is_first)
        chosen = distribution.mode() if deterministic else distribution.sample(self._rng)
        actions = actor.actions.to_env(chosen)
        state = tuple(actor.acted(memory, chosen).values()) or None
        return actions if batched else actor.actions.single(actions, 0), state

    def set_random_seed(self, seed: int | None = None) -> None:
        """Makes the draws of `predict(deterministic=False)` repeatable."""
        self._rng = np.random.default_rng(seed)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which `paramserver.load` reads."""
        files.save(Path(path).expanduser(), to_bytes(self))

    def __repr__(self) -> str:
        spec = self._actor.spec
        return f"Policy({spec.observation_space} -> {spec.action_space})"

    def _convert(self, observation: Any) -> tuple[Columns, bool]:
        space = self._actor.spec.observation_space
        try:
            return self._actor.layout.convert(observation)
        except InputError as error:
            if isinstance(observation, tuple) and observation and isinstance(observation[-1], dict):
                raise InputError(
                    "this is all that env.reset() or env.step() returned, not an observation. "
                    "Write: observation, info = env.reset(); action = policy.act(observation)"
                ) from None
            raise InputError(
                f"{error}. Pass one observation of {space}, or a batch with one more axis in front."
            ) from None

    def _state(self, state: Any, count: int) -> ActorState:
        initial = self._actor.initial_state(count)
        if state is None or not initial:
            return initial
        if [np.shape(part) for part in state] != [part.shape for part in initial.values()]:
            raise InputError("state does not fit. Pass what predict() last returned, or None.")
        pairs = zip(initial.items(), state, strict=True)
        return {name: np.asarray(part, like.dtype) for (name, like), part in pairs}

    def _mask(self, value: Any, batch: tuple[int, ...]) -> Array:
        actions = self._actor.actions
        if actions.continuous:
            raise InputError(f"action_masks needs discrete actions, not {actions.space}.")
        try:
            mask = actions.mask(value, batch)
        except ValueError as error:
            raise InputError(f"{error}.") from None
        if not actions.playable(mask).all():
            raise InputError("the action mask allows no action. Allow at least one.")
        return mask


class SeparatePolicies(Policy):
    """A policy for each agent. Its spaces are Dicts of theirs."""

    def __init__(self, policies: dict[str, Policy]) -> None:
        self._policies = policies

    @property
    def observation_space(self) -> Any:
        return self._by_agent("observation_space")

    @property
    def action_space(self) -> Any:
        return self._by_agent("action_space")

    def _by_agent(self, space: str) -> Any:
        from gymnasium import spaces

        return spaces.Dict([(name, getattr(p, space)) for name, p in self._policies.items()])

    def predict(self, *arguments: Any, agent: Any = None, **options: Any) -> tuple[Any, Any]:
        return of_agent(self, agent).predict(*arguments, **options)

    def set_random_seed(self, seed: int | None = None) -> None:
        rng = np.random.default_rng(seed)
        for policy in self._policies.values():
            policy._rng = rng

    def __repr__(self) -> str:
        return f"Policy({self._policies})"


def separate(policy: Policy) -> dict[str, Policy]:
    """Each agent's own policy. It is empty where one serves all."""
    return policy._policies if isinstance(policy, SeparatePolicies) else {}


def of_agent(policy: Policy, agent: Any) -> Policy:
    if not (policies := separate(policy)):
        return policy
    if agent is None or str(agent) not in policies:
        problem = "each agent has its own policy" if agent is None else f"{agent} has no policy"
        raise InputError(f"{problem}. As the agent, name one of: {', '.join(policies)}.")
    return policies[str(agent)]


def parts(policy: Policy) -> tuple[Actor, Params]:
    return policy._actor, policy._weights


def to_bytes(policy: Policy) -> bytes:
    def content(one: Policy) -> dict[str, Any]:
        return {"blueprint": one._actor.spec, "weights": one._weights}

    agents = {name: content(one) for name, one in separate(policy).items()}
    return files.seal("policy", {"agents": agents} if agents else content(policy))


def from_bytes(data: bytes, source: object = "the policy") -> Policy:
    def build(content: dict[str, Any]) -> Policy:
        spec = from_dict.build(PolicySpec, content["blueprint"])
        require_sound(spec, content["weights"])
        return Policy(spec, content["weights"])

    content = files.unseal("policy", data, source)
    with files.reading(source, "policy"):
        agents = {str(name): build(one) for name, one in content.get("agents", {}).items()}
        return SeparatePolicies(agents) if agents else build(content)


def load(path: str | os.PathLike[str], best: bool = False, last: bool = False) -> Policy:
    """A policy file, or the policy of a run folder: its last, unless an earlier one proved better.

    `best=True` takes the policy with the run's highest score, and `last=True` its last.
    """
    file = Path(path).expanduser()
    if best and last:
        raise InputError("best and last name two policies. Leave one of them out.")
    if file.is_dir():
        if files.holds_several_runs(file):
            raise InputError(
                f"{file} holds several runs. Name one of them, such as {files.runs_in(file)[0]}. "
                "paramserver compare shows which is best."
            )
        if best and (file / files.POLICY).exists() and not (file / files.BEST).exists():
            raise InputError(f"{file} has had no evaluation yet. Wait for one, or leave best out.")
        if last and (file / files.LAST).exists():
            file /= files.LAST
        else:
            file /= files.BEST if best else files.POLICY
    elif (best or last) and file.exists():
        which = "best" if best else "last"
        raise InputError(f"{which}=True needs a run folder, but {file} is a file. Leave it out.")
    try:
        return from_bytes(files.read_bytes(file, files.MAX_FILE_BYTES), file)
    except files.DamagedFileError as error:
        if file.name not in files.POLICIES or not files.manifests(file.parent):
            raise
        command = shlex.join(["paramserver", "train", "--resume", "--out", str(file.parent)])
        raise InputError(f"{error} Or rebuild it from the run's checkpoint: {command}") from None
