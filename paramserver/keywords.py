"""The keywords of `train` and `evaluate` as editors see them. A test ties them to the settings."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

from paramserver.core.config.settings import Code
from paramserver.core.policy.policy import Policy

StrPath = str | os.PathLike[str]
# One number, or the two ends of a range.
Ends = float | Sequence[float]
# One number, values at even distances over the run, or (progress, value) points.
Schedule = Ends | Sequence[tuple[float, float]] | Mapping[float, float]
# A policy, its file or its run, a rule from an observation to an action, or "random".
Player = Policy | StrPath | Callable[..., Any]
F = TypeVar("F", bound=Callable[..., Any])


class _Shared(TypedDict, total=False):
    env_kwargs: Mapping[str, Any] | None
    max_episode_steps: int | None
    seed: int | None
    explorers: int | None
    isolate_envs: bool | None
    env_timeout: float | None
    log_info: Sequence[str] | None
    unset: Sequence[str] | None


class Scoring(_Shared, total=False):
    episodes: int
    best: bool
    last: bool
    opponent: Player | None


class Training(_Shared, total=False):
    algo: str | type | None
    algo_kwargs: Mapping[str, Any] | None
    presets: bool | None
    out: StrPath | None
    envs_per_explorer: int | None
    learners: int | None
    device: str | None
    callback: Code | Sequence[Code] | None
    quiet: bool | None
    render: bool | None
    steps: float | None
    stop_at_return: float | None
    stop_at_success: float | None
    max_seconds: float | None
    observation_keys: Sequence[str] | None
    frame_stack: int | None
    image_size: int | None
    normalize_observations: bool | None
    network: object
    recurrent: str | None
    recurrent_size: int | None
    sequence_length: int | None
    burn_in: int | None
    policies: str | None
    self_play: bool | None
    learning_rate: Schedule | None
    batch_size: int | None
    gamma: float | str | None
    normalize_rewards: bool | None
    tau: float | None
    net_arch: Sequence[int] | None
    critic_net_arch: Sequence[int] | None
    activation_fn: str | None
    layer_norm: bool | None
    layer_norm_depth: int | None
    n_critics: int | None
    max_grad_norm: float | None
    precision: str | None
    critic_observation_keys: Sequence[str] | None
    buffer_size: float | None
    learning_starts: int | None
    updates_per_step: Ends | None
    n_step: int | str | None
    policy_delay: int | None
    action_l2: float | None
    ent_coef: Schedule | str | None
    target_entropy: float | str | None
    entropy_annealing: float | None
    action_noise: str | None
    noise_scale: Ends | None
    held_actions: float | None
    prioritized: bool | None
    her: bool | None
    demos: StrPath | None
    replay_from: StrPath | None
    rollout_steps: int | None
    overlap_rounds: bool | None
    n_epochs: int | None
    gae_lambda: float | None
    clip_range: Schedule | None
    vf_coef: float | None
    target_kl: float | None
    log_std_init: float | None
    share_network: bool | None
    central_critic: bool | None
    eval_every: int | str | None
    eval_episodes: int | None
    eval_env: Code | None
    eval_env_kwargs: Mapping[str, Any] | None
    eval_opponent: StrPath | None
    save_every: int | None
    checkpoint_seconds: float | None
    resume: bool | None
    max_relaunches: int | None
    init_from: StrPath | None
    deterministic: bool | None
    max_env_restarts: int | None


def spelt_out(keywords: type) -> Callable[[F], F]:
    """Puts `keywords` in a function's signature, where notebooks and `help` look for them."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *named, _ = signature.parameters.values()
        named += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=...)
            for name in keywords.__annotations__
        ]
        function.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
        return function

    return decorate
