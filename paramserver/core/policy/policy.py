"""A trained policy. It needs NumPy and msgpack, and nothing else."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from paramserver.core.errors import InputError
from paramserver.core.formats import files, from_dict
from paramserver.core.formats.codec import Array
from paramserver.core.policy.actor import HEADS, MAX_FRAME_STACK, Actor, PolicySpec
from paramserver.core.policy.networks import Params
from paramserver.core.spaces.observations import Columns, push

_MAX_CHANNELS = 1024


class Policy:
    """Maps observations to actions. `paramserver.load` and `paramserver.train` make one."""

    def __init__(self, spec: PolicySpec, weights: Params) -> None:
        self._actor = Actor(spec)
        self._weights = weights
        self._rng = np.random.default_rng()

    def act(self, observation: Any, *, action_masks: Any = None) -> Any:
        """The policy's best action for one observation, or its actions for a batch."""
        if self._actor.spec.frame_stack > 1:
            raise InputError(
                "this policy looks at several frames, so it needs a state between steps. Use "
                "action, state = policy.predict(observation, state), with state=None at a reset."
            )
        return self.predict(observation, action_masks=action_masks)[0]

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        *,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """The action and the next state, as in Stable-Baselines3.

        `state` carries the frame stack, if there is one. `episode_start` says, for each
        observation, whether it is the first of its episode.
        """
        actor = self._actor
        frame, batched = self._convert(observation)
        count = len(frame["vector"])
        stack = self._stack(frame, state, episode_start)
        mask = None
        if action_masks is not None:
            mask = self._mask(action_masks, (count,) if batched else ())
        outputs = actor.outputs(self._weights, stack)
        if deterministic:
            chosen = actor.best(outputs, mask)
        else:
            chosen = actor.sample(self._weights, outputs, mask, self._rng)
        actions = actor.actions.to_env(chosen)
        state = tuple(stack.values()) if actor.spec.frame_stack > 1 else None
        return actions if batched else actor.actions.single(actions, 0), state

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

    def _stack(self, frame: Columns, state: Any, episode_start: Any) -> Columns:
        frames = self._actor.spec.frame_stack
        fresh = {name: value[:, None].repeat(frames, axis=1) for name, value in frame.items()}
        if frames == 1 or state is None:
            return fresh
        if [np.shape(part) for part in state] != [part.shape for part in fresh.values()]:
            raise InputError("state does not fit. Pass what predict() last returned, or None.")
        stack = push(dict(zip(fresh, state, strict=True)), frame)
        if episode_start is not None:
            starts = np.broadcast_to(np.asarray(episode_start, bool), len(frame["vector"]))
            for name, value in fresh.items():
                stack[name][starts] = value[starts]
        return stack

    def _mask(self, value: Any, batch: tuple[int, ...]) -> Array:
        actions = self._actor.actions
        if actions.continuous:
            raise InputError(f"action_masks needs discrete actions, not {actions.space}.")
        try:
            mask = actions.mask(value, batch)
        except ValueError as error:
            raise InputError(f"{error}.") from None
        if not actions.playable(mask):
            raise InputError("the action mask allows no action. Allow at least one.")
        return mask


def parts(policy: Policy) -> tuple[Actor, Params]:
    return policy._actor, policy._weights


def to_bytes(policy: Policy) -> bytes:
    actor, weights = parts(policy)
    return files.seal("policy", {"blueprint": actor.spec, "weights": weights})


def from_bytes(data: bytes, source: object = "the policy") -> Policy:
    content = files.unseal("policy", data, source)
    with files.reading(source, "policy"):
        spec = from_dict.build(PolicySpec, content["blueprint"])
        if spec.head not in HEADS or not 1 <= spec.frame_stack <= MAX_FRAME_STACK:
            raise ValueError("its head or its frame stack is unknown")
        policy = Policy(spec, content["weights"])
        _check_shapes(policy)
        actor, weights = parts(policy)
        # One trial step proves that the weights fit the spaces.
        with np.errstate(all="ignore"):
            outputs = actor.outputs(weights, actor.layout.empty(1, spec.frame_stack))
            width = actor.actions.outputs * (2 if spec.head == "squashed" else 1)
            if outputs.shape != (1, width) or not np.isfinite(outputs).all():
                raise ValueError("its weights do not fit its spaces")
            actor.actions.to_env(actor.sample(weights, outputs, None, np.random.default_rng(0)))
    return policy


def _check_shapes(policy: Policy) -> None:
    """Odd shapes could broadcast a small file's arrays into huge ones."""
    actor, weights = parts(policy)
    network = weights["network"]
    convolutions = [layer for encoder in network["encoders"] for layer in encoder]
    vectors = [(x, actor.layout.width) for x in (weights["normalizer"] or {}).values()]
    vectors += [(network["log_std"], actor.actions.size)] if "log_std" in network else []
    for layer in (*convolutions, *network["layers"]):
        vectors += [(x, layer["w"].shape[-1]) for name, x in layer.items() if name != "w"]
    if (
        any(x.shape != (size,) for x, size in vectors)
        or any(layer["w"].ndim != 2 or not layer["w"].size for layer in network["layers"])
        or any(
            not 0 < min(c["w"].shape) <= max(c["w"].shape) <= _MAX_CHANNELS for c in convolutions
        )
    ):
        raise ValueError("its weights have impossible shapes")


def load(path: str | os.PathLike[str], best: bool = False) -> Policy:
    """The last policy of a run folder, its best one with `best=True`, or a policy file."""
    file = Path(path).expanduser()
    if file.is_dir():
        if best and (file / files.POLICY).exists() and not (file / files.BEST).exists():
            raise InputError(f"{file} has had no evaluation yet. Wait for one, or leave best out.")
        file /= files.BEST if best else files.POLICY
    elif best and file.exists():
        raise InputError(f"best=True needs a run folder, but {file} is a file. Leave it out.")
    return from_bytes(files.read_bytes(file, files.MAX_FILE_BYTES), file)
