"""Every setting, defined once for flags, TOML keys and keyword arguments."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from paramserver.core.config import parsers as v
from paramserver.core.config.hints import hint
from paramserver.core.errors import InputError

Code = str | Callable[..., Any]
Pair = tuple[float, float]
# Values at even distances over the run, or (progress, value) points.
Schedule = tuple[Any, ...]
Names = tuple[str, ...]
Keywords = dict[str, Any]

# Stands for code or objects that a file cannot hold. Whoever repeats the run gives them again.
UNSAVED = "<not saved>"

_NAMES = v.several(v.text, "position velocity", 1000)
_NOISES = ("none", "normal", "ornstein-uhlenbeck", "parameter", "epsilon")
_POSITIVE = v.number(0, above=True)


def _group(title: str) -> Callable[..., Any]:
    def setting(parse: v.Parser, about: str, default: Any = None) -> Any:
        metadata = {"group": title, "parse": parse, "about": about}
        return dataclasses.field(default=default, metadata=metadata)

    return setting


_job, _stop, _inputs, _nets = map(_group, ("Job", "Stopping", "Observations", "Networks"))
_learn, _ppo, _eval, _safety = map(_group, ("Learning", "PPO", "Evaluation", "Safety"))
_agents = _group("Several agents")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A run's settings. One that the run's algorithm does not read keeps the neutral value here."""

    env: Code = _job(v.code, "a Gymnasium id, module:Id-v0 or module:factory")
    env_kwargs: Keywords | None = _job(v.keywords, "arguments for the env, as key=value or JSON")
    max_episode_steps: int | None = _job(v.integer(1), "truncate episodes after this many steps")
    algo: str = _job(
        v.algorithm, "sac, td3, ppo and so on, or module:Class (default: chosen from the spaces)"
    )
    algo_kwargs: Keywords | None = _job(
        v.keywords, "the algorithm's own options, as key=value or JSON"
    )
    presets: bool = _job(v.boolean, "use the built-in settings for well-known env ids", True)
    seed: int = _job(v.integer(0), "the seed of the whole run", 0)
    out: str | None = _job(v.path, "the run folder (default: a new one under runs/)")
    explorers: int = _job(
        v.integer(1, 100_000),
        "worker processes that step the envs (default: one per core, up to 32; training leaves a "
        "core to each learner, unless you set algo to ppo)",
    )
    envs_per_explorer: int = _job(
        v.integer(1, 65_536),
        "envs in each explorer (default: about 8 in the whole job, or a vector env's size)",
    )
    learners: int = _job(
        v.integer(1, 1024), "learner processes, which split each batch between them", 1
    )
    device: str = _job(v.device, "where the learner computes: auto, cpu or cuda:N", "auto")
    callback: Any = _job(
        v.callbacks, "one or more functions, as module:function, called with each training event"
    )
    quiet: bool = _job(v.boolean, "print only notices and errors", False)
    render: bool = _job(v.boolean, "watch the newest policy in a window", False)
    log_info: Names = _job(
        _NAMES, "keys of the env's info dict to log in training and evaluation", ()
    )

    steps: int | None = _stop(
        v.integer(1), "env steps of all explorers together (default: the preset's, or 1e5)"
    )
    stop_at_return: float | None = _stop(v.number(), "stop at an evaluation with this mean return")
    stop_at_success: float | None = _stop(v.number(0, 1), "stop at this evaluated success rate")
    max_seconds: float | None = _stop(
        _POSITIVE, "stop after this many seconds; the default limit on steps is then off"
    )

    observation_keys: Names | None = _inputs(
        _NAMES, "the keys of a Dict observation that the policy reads"
    )
    frame_stack: int = _inputs(v.integer(1, 64), "how many recent observations networks see", 1)
    image_size: int = _inputs(
        v.image_size,
        "downscale images by the largest whole factor that leaves this many pixels on the shorter "
        "side; 0 keeps their size (default: 40)",
        0,
    )
    normalize_observations: bool = _inputs(
        v.boolean, "normalise observations by their running mean and standard deviation", True
    )

    network: Code | None = _nets(
        v.network, "your own feature extractor, in Flax or Equinox, as module:name"
    )
    recurrent: str | None = _nets(
        v.word("gru", "lstm"), "add a recurrent layer to the networks: gru or lstm"
    )
    recurrent_size: int = _nets(
        v.integer(1, 4096), "the recurrent layer's hidden size (default: 64)"
    )
    sequence_length: int = _nets(
        v.integer(1, 4096),
        "steps in each training sequence, with recurrent (default: 8; 16 for ppo)",
        1,
    )
    burn_in: int = _nets(
        v.integer(0, 4096),
        "steps before each sequence that only warm up the hidden state (default: 16; 8 for ppo)",
        0,
    )

    policies: str | None = _agents(
        v.word("shared", "separate"),
        "shared: one policy for all agents; separate: one for each (default: shared if their "
        "spaces match)",
    )
    self_play: bool = _agents(
        v.boolean, "one side of a game learns against its own earlier policies", False
    )

    learning_rate: Schedule = _learn(
        v.schedule, "Adam's learning rate, or a linear schedule such as 1e-3 1e-4"
    )
    batch_size: int = _learn(v.integer(1, 2**20), "the minibatch size of each gradient update")
    gamma: float | str = _learn(
        v.auto(v.number(0, 1)),
        "the discount factor; auto raises it during the run, higher for long episodes",
    )
    normalize_rewards: bool = _learn(
        v.boolean, "normalise rewards for learning; logged returns stay in the env's units", False
    )
    tau: float = _learn(
        v.number(0, 1, above=True), "the soft (Polyak) update coefficient of the target networks"
    )
    net_arch: tuple[int, ...] = _learn(
        v.several(v.integer(1, 8192), "256 256", 16), "hidden layer sizes"
    )
    critic_net_arch: tuple[int, ...] | None = _learn(
        v.several(v.integer(1, 8192), "256 256", 16),
        "the critic's hidden layer sizes (default: net_arch)",
    )
    activation_fn: str = _learn(v.word("relu", "tanh", "elu", "silu"), "relu, tanh, elu or silu")
    layer_norm: bool = _learn(v.boolean, "layer normalisation in the critics", False)
    layer_norm_depth: int | None = _learn(
        v.integer(1, 16),
        "apply layer_norm to this many hidden layers, from the first (default with one critic: "
        "all)",
    )
    n_critics: int | None = _learn(
        v.integer(1, 16),
        "the number of critic networks (default: 2; 1 for ddpg, and for sac with up to 4 action "
        "dimensions)",
    )
    max_grad_norm: float = _learn(v.number(0), "clip gradients to this norm; 0 does not clip", 0.0)
    precision: str = _learn(
        v.word("auto", "float32", "bfloat16"),
        "the dtype of wide layers' matrix products: float32 or bfloat16; auto picks bfloat16 for a "
        "single learner on a CPU where it is faster",
        "float32",
    )
    critic_observation_keys: Names | None = _learn(
        _NAMES, "the keys of a Dict observation that the critic reads (default: the policy's)"
    )
    buffer_size: int = _learn(
        v.integer(1), "replay buffer size (default: 1e6, or what fits in memory)"
    )
    learning_starts: int = _learn(v.integer(0), "random steps before the first update", 0)
    updates_per_step: Pair = _learn(
        v.pair(v.number(0, 1000), "[low, high]", ordered=True),
        "gradient updates per env step: a number, or a range such as 0.25 1; the learner or the "
        "explorers pause to keep the ratio within it",
    )
    n_step: int | str = _learn(
        v.auto(v.integer(1, 100)),
        "the n of n-step returns; auto picks 1 to 5, more for a higher gamma",
        1,
    )
    policy_delay: int = _learn(
        v.integer(1, 100), "critic updates for each update of the actor and the targets", 1
    )
    action_l2: float = _learn(v.number(0), "the actor's penalty on its mean squared action", 0.0)
    ent_coef: float | str | Schedule = _learn(
        v.entropy_weight,
        "the entropy coefficient: a number or a schedule; sac and tqc learn it with auto, and "
        "auto_0.1 starts it at 0.1",
    )
    target_entropy: float | str = _learn(
        v.auto(v.number()),
        "the entropy that a learnt ent_coef aims for; auto starts at -0.5 for each continuous "
        "action dimension",
    )
    entropy_annealing: float = _learn(
        v.number(0, 4),
        "how far an auto target_entropy falls over the run, per continuous action dimension",
        0.0,
    )
    action_noise: str = _learn(v.word(*_NOISES), f"one of {', '.join(_NOISES)}", "none")
    noise_scale: Pair = _learn(
        v.pair(v.number(0, 10), "[low, high]", ordered=True),
        "the scale of action_noise: a number, or a range so that each env gets its own",
        (0.0, 0.0),
    )
    held_actions: float = _learn(
        v.number(0, 1),
        "the fraction of early episodes that explore with random actions, each repeated for up to "
        "100 steps (default: 0.5 with 1 or 2 action dimensions)",
        0.0,
    )
    prioritized: bool = _learn(v.boolean, "prioritised experience replay, by TD error", False)
    her: bool = _learn(v.boolean, "hindsight experience replay (default: on for goal envs)", False)
    demos: str | None = _learn(v.path, "demonstrations: an .npz file or a Minari id")
    replay_from: str | None = _learn(v.path, "start with the replay buffer of this run folder")

    rollout_steps: int = _ppo(
        v.integer(1, 10**6),
        "steps per env in each round (rollout), as SB3's n_steps (default: 2048 over all envs; 512 "
        "if recurrent with discrete actions)",
    )
    overlap_rounds: bool = _ppo(
        v.boolean, "collect the next rollout during the update, with weights one round old", False
    )
    n_epochs: int = _ppo(v.integer(1, 1000), "passes over each rollout")
    gae_lambda: float = _ppo(v.number(0, 1), "the lambda of generalised advantage estimation (GAE)")
    clip_range: Schedule = _ppo(v.schedule, "PPO's clipping parameter (epsilon), or a schedule")
    vf_coef: float = _ppo(v.number(0), "the weight of the value loss")
    target_kl: float | None = _ppo(
        _POSITIVE, "stop a rollout's updates once the KL divergence exceeds 1.5 times this"
    )
    log_std_init: float = _ppo(
        v.number(-20, 5), "the initial log standard deviation of Box actions"
    )
    share_network: bool = _ppo(
        v.boolean,
        "the policy and the value function share one network (default: on with images)",
        False,
    )
    central_critic: bool = _ppo(
        v.boolean, "the critic also reads the env's state(), or every agent's observation", False
    )

    eval_every: int | str = _eval(
        v.auto(v.integer(0)),
        "env steps between evaluations; auto spends about a tenth of the explorers' time on them; "
        "0 turns evaluation off",
        "auto",
    )
    eval_episodes: int = _eval(
        v.integer(1, 100_000), "episodes in one evaluation; 50 with self_play", 10
    )
    eval_env: Code | None = _eval(v.code, "evaluate on this env instead")
    eval_env_kwargs: Keywords | None = _eval(
        v.keywords, "overrides of env_kwargs for evaluation, or the arguments of eval_env"
    )
    eval_opponent: str | None = _eval(
        v.path,
        "the opponent in evaluations: a run folder, a policy file or random (default with "
        "self_play: random)",
    )
    save_every: int = _eval(
        v.integer(0), "save policies/<steps>.msgpack every this many env steps", 0
    )

    checkpoint_seconds: float = _safety(_POSITIVE, "time between checkpoints", 30.0)
    resume: bool = _safety(
        v.boolean, "resume the run in the out folder, or start it if there is none", False
    )
    unset: Names = _safety(
        _NAMES,
        "stored settings of the run to drop, by name or as a key such as env_kwargs.size",
        (),
    )
    init_from: str | None = _safety(v.path, "start with the networks of this run")
    deterministic: bool = _safety(
        v.boolean, "make training reproducible bit for bit, whatever the processes' timing", False
    )
    isolate_envs: bool = _safety(v.boolean, "give each env a process of its own", False)
    max_env_restarts: int = _safety(v.integer(0), "how often a failed env may be rebuilt", 0)
    max_relaunches: int = _safety(
        v.integer(0), "how many times to restart from the checkpoint after a process crashes", 3
    )
    env_timeout: float = _safety(
        v.number(0), "seconds that one call of an env may take; 0 waits for ever", 300.0
    )

    @property
    def has_opponent(self) -> bool:
        """Whether the run is a game, whose evaluations have a fixed opponent."""
        return self.self_play or self.eval_opponent is not None

    @property
    def envs(self) -> int:
        """The training envs of the whole job."""
        return self.explorers * self.envs_per_explorer


FIELDS = {field.name: field for field in dataclasses.fields(Settings)}
# These apply only to the algorithms that list them among their defaults.
PER_ALGORITHM = {name for name, f in FIELDS.items() if f.metadata["group"] in ("Learning", "PPO")}
OF_THE_INPUTS = {name for name, f in FIELDS.items() if f.metadata["group"] == "Observations"}
OF_THE_MEMORY = {"recurrent", "recurrent_size", "sequence_length", "burn_in"}
# These give the critic a network of its own.
OF_THE_CRITIC = ("critic_net_arch", "critic_observation_keys", "central_critic", "layer_norm")
# The user's code that runs on the learner.
OF_THE_CODE = ("algo", "network")
# What scoring and playing take over from a run's config.toml, or from their caller.
OF_THE_ENV = ("env", "env_kwargs", "max_episode_steps", "isolate_envs", "env_timeout", "log_info")
# These belong to one command, so a run does not store them.
OF_THE_COMMAND = ("out", "resume", "render", "quiet", "unset")
# These say where and how a job runs, or how it copes with a failure, and not what it learns.
OF_THE_JOB = (*OF_THE_COMMAND, "explorers", "device", "callback", "checkpoint_seconds")
REMEDIES = ("isolate_envs", "max_env_restarts", "max_relaunches", "env_timeout")
# The seeds of one configuration may differ in these. The last three follow the machine.
OF_ONE_SEED = {*OF_THE_JOB, *REMEDIES, "log_info", "save_every", "learners", "init_from"}
OF_ONE_SEED |= {"replay_from", "envs_per_explorer", "rollout_steps", "buffer_size"}
# `held_actions` falls to 0 over this share of the run.
HELD_UNTIL = 0.5
# These hold keyword arguments. A later source changes single keys, and keeps the others.
KEYWORDS = ("env_kwargs", "eval_env_kwargs", "algo_kwargs")


# No setting, but `unset` takes it: the fingerprint of the env's code that a run has stored.
ENV_CODE = "env_code"
HARMLESS_EDIT = f"If the edit changes no result, add --unset {ENV_CODE}."


def trusts_edits(given: Mapping[str, Any]) -> bool:
    return ENV_CODE in map(proper_name, parse({"unset": given.get("unset")}).get("unset", ()))


def highest(schedule: Schedule) -> float:
    return float(max(point[1] if isinstance(point, tuple) else point for point in schedule))


def parse(raw: Mapping[str, Any], where: str = "") -> dict[str, Any]:
    """Checked values under their proper names. None stands for "not given"."""
    given: dict[str, Any] = {}
    for key, value in raw.items():
        name = proper_name(key)
        if name not in FIELDS:
            raise unknown(key, FIELDS, where)
        if name in given:
            raise InputError(f"{name} is given twice{where}. Keep one.")
        if value is not None:
            given[name] = _parse_one(name, value, where)
    return given


def checked(name: str, parse: v.Parser, value: Any) -> Any:
    """For an option that is not a setting."""
    try:
        return parse(value)
    except ValueError as error:
        raise InputError(f"{name} must be {error}, not {value!r}.") from None


def seeds(words: Iterable[str], seed: Any) -> list[int]:
    """Those of `--seeds`, which may have commas between them. `seed` is the value of `--seed`."""
    numbers = [parse({"seed": x})["seed"] for word in words for x in word.replace(",", " ").split()]
    if len(set(numbers)) < len(numbers) or (numbers and seed is not None):
        raise InputError("give each seed once, in --seeds.")
    return numbers


def merged(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    result = {**earlier, **later}
    for name in KEYWORDS:
        if isinstance(earlier.get(name), dict) and isinstance(later.get(name), dict):
            result[name] = {**earlier[name], **later[name]}
    return result


def without(values: Mapping[str, Any], unset: Iterable[str]) -> dict[str, Any]:
    """Each of `unset` is a setting, or one key of a setting, as in env_kwargs.size."""
    result = dict(values)
    for entry in unset:
        name, dot, key = entry.partition(".")
        if (name := proper_name(name)) not in (*FIELDS, ENV_CODE):
            raise unknown(name, FIELDS, " in unset")
        if dot and name not in KEYWORDS:
            raise InputError(f"unset has {entry}, but {name} has no keys. Unset all of it.")
        if not dot:
            for dropped in OF_THE_MEMORY if name == "recurrent" else (name,):
                result.pop(dropped, None)
        elif isinstance(result.get(name), dict):
            result[name] = {k: value for k, value in result[name].items() if k != key}
    return result


def unsaved(values: Mapping[str, Any]) -> list[str]:
    """The settings, and the keys as in env_kwargs.size, for which a placeholder stands."""
    flat = dict(values)
    for name in KEYWORDS:
        if isinstance(values.get(name), dict):
            flat |= {f"{name}.{key}": value for key, value in values[name].items()}
    return [name for name, value in flat.items() if isinstance(value, str) and value == UNSAVED]


def not_stored(names: str) -> InputError:
    return InputError(
        f"this run's {names} was given in Python, in a form that its files cannot hold. "
        f"Give {names} again."
    )


def differing(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """The names in `ours` whose value `theirs` does not share. Both hold parsed settings."""
    return [name for name in ours if _text(ours[name]) != _text(theirs.get(name))]


def _text(value: Any) -> str:
    """Equal for equal settings, NaN included."""
    if isinstance(value, dict):
        return repr(sorted((repr(key), _text(item)) for key, item in value.items()) or None)
    value = None if isinstance(value, tuple) and not value else value
    return repr([*map(_text, value)] if isinstance(value, list) else value)


def proper_name(key: str) -> str:
    return key.strip().lstrip("-").lower().replace("-", "_")


def unknown(key: str, known: Iterable[str], where: str = "") -> InputError:
    return InputError(f"unknown setting {key}{where}. {hint(proper_name(key), known)}")


def _parse_one(name: str, value: Any, where: str) -> Any:
    if name in ("env", "eval_env") and not isinstance(value, type) and hasattr(value, "step"):
        raise InputError(
            f"{name} is an env instance, but every explorer builds its own. Pass a factory: "
            f"{name}=lambda: {type(getattr(value, 'unwrapped', value)).__name__}(...), or an id."
        )
    if isinstance(value, str) and value == UNSAVED:
        return value
    try:
        return FIELDS[name].metadata["parse"](value)
    except ValueError as error:
        raise InputError(f"{name}{where} must be {error}, not {repr(value)[:200]}.") from None
