"""A trained policy. It needs NumPy and msgpack, and nothing else."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paramserver.core.arrays import Array, Columns, Params
from paramserver.core.errors import InputError
from paramserver.core.formats import files, from_dict
from paramserver.core.policy.actor import Actor, ActorState, PolicySpec
from paramserver.core.policy.validation import require_sound
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.space import Space

# A network with its weights.
Trained = tuple[Actor, Params]


@dataclass(frozen=True)
class Provenance:
    """Where a policy comes from, as far as is known. Its file holds only the steps."""

    env_steps: int | None = None
    run: str | None = None


class Policy:
    """Maps observations to actions. `paramserver.load` and `paramserver.train` make one."""

    def __init__(
        self, by_agent: dict[str | None, Trained], provenance: Provenance | None = None
    ) -> None:
        """The network under None serves every agent."""
        self._provenance = provenance or Provenance()
        self._by_agent = by_agent
        self._rng = np.random.default_rng()

    @property
    def observation_space(self) -> Any:
        """The Gymnasium space of what it reads, or a Dict of each agent's. This needs Gymnasium."""
        return self._space("observation_space").to_gymnasium()

    @property
    def action_space(self) -> Any:
        """The same for its actions."""
        return self._space("action_space").to_gymnasium()

    def _space(self, name: str) -> Space:
        spaces = tuple(getattr(actor.spec, name) for actor, _ in self._by_agent.values())
        agents = tuple(filter(None, self._by_agent))
        return Space("Dict", keys=agents, parts=spaces) if agents else spaces[0]

    def act(self, observation: Any, *, action_masks: Any = None, agent: Any = None) -> Any:
        """The policy's best action for one observation, or its actions for a batch.

        `agent` is needed only where each agent has a policy of its own.
        """
        if (spec := of_agent(self, agent)[0].spec).frame_stack > 1 or spec.recurrent:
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
        actor, weights = of_agent(self, agent)
        frame, batched = _convert(actor, observation)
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
            mask = _mask(actor.actions, action_masks, (count,) if batched else ())
            frame["mask"] = mask.reshape(count, -1)
        memory = _state(actor, state, count)
        is_first = np.full(count, episode_start if memory and state is not None else True, bool)
        distribution, memory = actor.step(weights, memory, frame, is_first)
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
        return f"Policy({self._space('observation_space')} -> {self._space('action_space')})"


def _convert(actor: Actor, observation: Any) -> tuple[Columns, bool]:
    try:
        return actor.layout.convert(observation)
    except InputError as error:
        if isinstance(observation, tuple) and observation and isinstance(observation[-1], dict):
            raise InputError(
                "this is all that env.reset() or env.step() returned, not an observation. "
                "Write: observation, info = env.reset(); action = policy.act(observation)"
            ) from None
        raise InputError(
            f"{error}. Pass one observation of {actor.spec.observation_space}, or a batch with one "
            "more axis in front."
        ) from None


def _state(actor: Actor, state: Any, count: int) -> ActorState:
    initial = actor.initial_state(count)
    if state is None or not initial:
        return initial
    if [np.shape(part) for part in state] != [part.shape for part in initial.values()]:
        raise InputError("state does not fit. Pass what predict() last returned, or None.")
    pairs = zip(initial.items(), state, strict=True)
    return {name: np.asarray(part, like.dtype) for (name, like), part in pairs}


def _mask(actions: ActionLayout, value: Any, batch: tuple[int, ...]) -> Array:
    if actions.continuous:
        raise InputError(f"action_masks needs discrete actions, not {actions.space}.")
    try:
        mask = actions.mask(value, batch)
    except ValueError as error:
        raise InputError(f"{error}.") from None
    if not actions.playable(mask).all():
        raise InputError("the action mask allows no action. Allow at least one.")
    return mask


def by_agent(policy: Policy) -> dict[str | None, Trained]:
    return policy._by_agent


def provenance(policy: Policy) -> Provenance:
    return policy._provenance


def of_agent(policy: Policy, agent: Any) -> Trained:
    each = by_agent(policy)
    if found := each.get(None) or each.get(str(agent)):
        return found
    problem = "each agent has its own policy" if agent is None else f"{agent} has no policy"
    raise InputError(f"{problem}. As the agent, name one of: {', '.join(map(str, each))}.")


def to_bytes(policy: Policy) -> bytes:
    each = by_agent(policy).items()
    policies = [{"agent": name, "spec": actor.spec, "weights": w} for name, (actor, w) in each]
    return files.seal("policy", {"policies": policies, "env_steps": provenance(policy).env_steps})


def from_bytes(data: bytes, source: object = "the policy", run: str | None = None) -> Policy:
    content, each = files.unseal("policy", data, source), {}
    with files.reading(source, "policy"):
        for one in content["policies"]:
            spec = from_dict.build(PolicySpec, one["spec"])
            require_sound(spec, one["weights"])
            each[one["agent"] and str(one["agent"])] = Actor(spec), one["weights"]
        if not each:
            raise ValueError("it holds no network")
        steps = content.get("env_steps")
        return Policy(each, Provenance(None if steps is None else int(steps), run))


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
    runs = (folder for folder in file.resolve().parents[:2] if (folder / files.CONFIG).exists())
    run = next(runs, file).name
    try:
        return from_bytes(files.read_bytes(file, files.MAX_FILE_BYTES), file, run)
    except files.DamagedFileError as error:
        if file.name not in files.POLICIES or not files.manifests(file.parent):
            raise
        command = shlex.join(["paramserver", "train", "--resume", "--out", str(file.parent)])
        raise InputError(f"{error} Or rebuild it from the run's checkpoint: {command}") from None
