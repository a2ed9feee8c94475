"""Every setting, declared once for flags, TOML keys, keyword arguments and the manual."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

from paramserver.core.config import parsers as v
from paramserver.core.config.traits import Declaration, Setting, Trait, declared, group

Code = str | Callable[..., Any]
Pair = tuple[float, float]
# Values at even distances over the run, or (progress, value) points.
Schedule = tuple[Any, ...]
Names = tuple[str, ...]
Keywords = dict[str, Any]
# Settings by name.
Values = dict[str, Any]

# The usual share of `held_actions`.
HELD_SHARE = 0.5

# The recipes of the higher efforts were chosen for runs of this many steps.
FEW_STEPS = 50_000

EPISODES = v.integer(1, 100_000)

_NAMES = v.several(v.text, "position velocity", 1000)
_WIDTHS = v.several(v.integer(1, 8192), "256 256", 16)
_NOISES = ("none", "normal", "ornstein-uhlenbeck", "parameter", "epsilon")
_POSITIVE = v.number(0, above=True)
_ALL = Trait.REPLAY | Trait.ROLLOUTS
_BUDGET = ("steps", "max_seconds")

_job = group("Job")
_stopping = group("Stopping", Trait.LIMIT)
_observations = group("Observations", Trait.SEARCHED | Trait.COMPILED | Trait.INPUTS)
_networks = group("Networks", Trait.SEARCHED | Trait.COMPILED)
_agents = group("Several agents")
_start = group("Controller and logs")
_learning = group("Learning", Trait.SEARCHED | Trait.COMPILED)
_replay = group("Replay and exploration", Trait.SEARCHED | Trait.REPLAY)
_ppo = group("PPO", Trait.SEARCHED | Trait.COMPILED | Trait.LISTED)
_evaluation = group("Evaluation")
_safety = group("Safety")


@declared
class Settings:
    """A run's settings. Algorithms and `learner/setup/rules.py` refine the defaults."""

    env: Setting[Code] = _job(
        v.code,
        "a Gymnasium id, module:Id-v0 or module:factory",
        traits=Trait.TRANSITIONS | Trait.PLAYED,
    )
    _: dataclasses.KW_ONLY
    env_kwargs: Setting[Keywords | None] = _job(
        v.keywords,
        "arguments for the env, as key=value or JSON",
        traits=Trait.TRANSITIONS | Trait.PLAYED,
    )
    max_episode_steps: Setting[int | None] = _job(
        v.integer(1), "truncate episodes after this many steps", None, Trait.EPISODES | Trait.PLAYED
    )
    algo: Setting[str] = _job(
        v.algorithm,
        "sac, td3, ppo and so on, or module:Class (default: chosen from the spaces)",
        traits=Trait.CODE | Trait.INPUTS | Trait.SEARCHED,
    )
    algo_kwargs: Setting[Keywords | None] = _job(
        v.keywords, "the algorithm's own options, as key=value or JSON", None, Trait.COMPILED
    )
    effort: Setting[str] = _job(
        v.word("auto", "low", "medium", "high"),
        "how much the learner computes for each env step: low for the fewest seconds with a quick "
        "simulator, medium, or high for the fewest steps; auto takes what the simulator leaves "
        "time for",
        "auto",
        Trait.INPUTS | Trait.SEARCHED,
        off="low",
    )
    presets: Setting[bool] = _job(
        v.boolean, "use the built-in settings for well-known env ids", True, Trait.FIRST_JOB
    )
    seed: Setting[int] = _job(v.integer(0), "the seed of the whole run", 0, Trait.SCORES)
    out: Setting[str | None] = _job(
        v.path, "the run folder (default: a new one under runs/)", None, Trait.COMMAND
    )
    explorers: Setting[int] = _job(
        v.integer(1, 100_000),
        "worker processes that step the envs; under mpiexec or srun, the ranks decide (default: "
        "one per core, up to 32; with a replay, each learner keeps a core)",
        traits=Trait.JOB,
    )
    envs_per_explorer: Setting[int] = _job(
        v.integer(1, 65_536),
        "envs in each explorer (default: about 8 in the whole job; 1 with an expensive simulator "
        "or a controller; a vector env's size)",
        traits=Trait.SEARCHED | Trait.PER_SEED,
    )
    learners: Setting[int] = _job(
        v.integer(1, 1024), "learner processes, which split each batch", 1, Trait.PER_SEED
    )
    device: Setting[str] = _job(
        v.device, "where the learner computes: auto, cpu or cuda:N", "auto", Trait.JOB
    )
    callback: Setting[Any] = _job(
        v.callbacks, "functions, as module:function, to call with each event", None, Trait.JOB
    )
    quiet: Setting[bool] = _job(v.boolean, "print only notices and errors", False, Trait.COMMAND)
    render: Setting[bool] = _job(v.boolean, "watch the policy in a window", False, Trait.COMMAND)
    log_info: Setting[Names] = _job(
        _NAMES, "keys of the env's info dict to log", (), Trait.PLAYED | Trait.PER_SEED
    )
    limits: Setting[dict[str, float] | None] = _job(
        v.limits,
        "for keys of info, the most that an episode's sum may be on average, as in too_hot=5",
        traits=Trait.PLAYED | Trait.SCORES,
    )

    steps: Setting[int | None] = _stopping(
        v.integer(0),
        "training steps of all envs together, not counting evaluations; presets have their own; 0 "
        "learns from demos alone",
        100_000,
        follows=("max_seconds",),
    )
    stop_at_return: Setting[float | None] = _stopping(
        v.number(), "stop at an evaluation with this mean return", needs="eval_every"
    )
    stop_at_success: Setting[float | None] = _stopping(
        v.number(0, 1), "stop at this evaluated success rate", needs="eval_every"
    )
    max_seconds: Setting[float | None] = _stopping(
        _POSITIVE, "stop after this many seconds; the default limit on steps is then off"
    )

    controller: Setting[Any] = _start(
        v.controller,
        "a rule as module:name, or a policy, that training starts from and then improves on",
        traits=Trait.LISTED | Trait.COMPILED,
    )
    demos: Setting[str | Names | None] = _start(
        v.paths,
        "demonstrations or logs: CSV or Parquet tables, .npz files or a Minari id",
        traits=Trait.REPLAY | Trait.COMPILED | Trait.SEARCHED,
    )
    demo_columns: Setting[dict[str, list[str]] | None] = _start(
        v.columns,
        "a table's columns, as in observation=level,inflow action=valve reward=profit, and maybe "
        "those of episode, time, terminated, truncated and info (default: from their names)",
        traits=Trait.REPLAY,
        needs="demos",
    )
    demo_updates: Setting[int | None] = _start(
        v.integer(0),
        "updates on demos before the first env step (default: 5,000; if steps is 0, "
        "150,000, or 50,000 with discrete actions)",
        traits=Trait.LISTED | Trait.SEARCHED,
        needs="demos",
    )

    observation_keys: Setting[Names | None] = _observations(
        _NAMES, "the keys of a Dict observation that the policy reads"
    )
    frame_stack: Setting[int] = _observations(
        v.integer(1, 64), "how many recent observations networks see", 1
    )
    image_size: Setting[int] = _observations(
        v.image_size,
        "downscale images by the largest whole factor that leaves this many pixels on the shorter "
        "side; 0 keeps their size",
        40,
        Trait.NETWORKS,
        off=0,
    )
    normalize_observations: Setting[bool] = _observations(
        v.boolean, "normalise observations by their running mean and standard deviation", True
    )

    network: Setting[Code | None] = _networks(
        v.network,
        "your own feature extractor, in Flax or Equinox, as module:name",
        traits=Trait.CODE | Trait.NETWORKS,
    )
    recurrent: Setting[str | None] = _networks(
        v.word("gru", "lstm"), "add a recurrent layer: gru or lstm", None, Trait.NETWORKS
    )
    recurrent_size: Setting[int] = _networks(
        v.integer(1, 4096), "the recurrent layer's size", 64, Trait.NETWORKS, needs="recurrent"
    )
    sequence_length: Setting[int] = _networks(
        v.integer(1, 4096), "steps in each training sequence", 8, off=1, needs="recurrent"
    )
    burn_in: Setting[int] = _networks(
        v.integer(0, 4096),
        "steps before each sequence that only warm up the hidden state",
        16,
        off=0,
        needs="recurrent",
    )

    policies: Setting[str | None] = _agents(
        v.word("shared", "separate"),
        "shared: one policy for all agents; separate: one for each (default: shared if their "
        "spaces match)",
        traits=Trait.SEARCHED | Trait.NETWORKS,
    )
    self_play: Setting[bool] = _agents(
        v.boolean, "one side of a game learns against its own earlier policies", False, Trait.SCORES
    )

    learning_rate: Setting[Schedule] = _learning(
        v.schedule,
        "Adam's learning rate, or a linear schedule such as 1e-3 1e-4",
        (2e-3, 2e-4),
        _ALL | Trait.TRACED,
    )
    optimizer: Setting[str] = _learning(
        v.word("adam", "soap"),
        "how critics learn: adam, or soap, whose updates cost more and achieve more",
        "adam",
        _ALL | Trait.INPUTS,
        off="adam",
    )
    batch_size: Setting[int] = _learning(
        v.integer(1, 2**20), "the minibatch size of each gradient update", 128, _ALL
    )
    gamma: Setting[float | str] = group("Learning", Trait.SEARCHED | _ALL)(
        v.or_word("auto", v.number(0, 1)),
        "the discount factor; auto raises it during the run, higher for long episodes",
        "auto",
    )
    normalize_rewards: Setting[bool] = _learning(
        v.boolean,
        "normalise rewards for learning; logged returns stay in the env's units",
        True,
        _ALL | Trait.NETWORKS,
    )
    tau: Setting[float] = _learning(
        v.number(0, 1, above=True),
        "the soft (Polyak) update coefficient of the target networks",
        0.05,
        Trait.REPLAY | Trait.TRACED,
    )
    net_arch: Setting[tuple[int, ...]] = _learning(
        _WIDTHS, "hidden layer sizes", (128, 128), _ALL | Trait.NETWORKS
    )
    critic_net_arch: Setting[tuple[int, ...] | None] = _learning(
        _WIDTHS,
        "the critic's hidden layer sizes (default: net_arch)",
        traits=Trait.LISTED | Trait.NETWORKS | Trait.CRITIC,
    )
    activation_fn: Setting[str] = _learning(
        v.word("relu", "tanh", "elu", "silu"),
        "relu, tanh, elu or silu",
        "relu",
        _ALL | Trait.NETWORKS,
    )
    layer_norm: Setting[bool] = _learning(
        v.boolean, "layer normalisation in the critics", True, _ALL | Trait.NETWORKS | Trait.CRITIC
    )
    layer_norm_depth: Setting[int | str] = _learning(
        v.or_word("all", v.integer(1, 16)),
        "apply layer_norm to this many hidden layers, from the first (default: all; 1 with several "
        "critics)",
        traits=Trait.NETWORKS,
    )
    n_critics: Setting[int] = _learning(
        v.integer(1, 16),
        "the number of critic networks; at low effort, sac has 1 with up to 4 action dimensions",
        2,
        Trait.LISTED | Trait.NETWORKS,
        off=2,
    )
    max_grad_norm: Setting[float] = _learning(
        v.number(0), "clip gradients to this norm; 0 does not clip", 0.0, _ALL
    )
    precision: Setting[str] = _learning(
        v.word("auto", "float32", "bfloat16"),
        "the dtype of wide layers' matrix products: float32 or bfloat16; auto picks bfloat16 for a "
        "single learner on a CPU where it is faster",
        "auto",
        _ALL,
    )
    critic_observation_keys: Setting[Names | None] = _learning(
        _NAMES,
        "the keys of a Dict observation that the critic reads (default: the policy's)",
        traits=Trait.LISTED | Trait.INPUTS | Trait.CRITIC,
    )
    policy_delay: Setting[int] = _learning(
        v.integer(1, 100),
        "critic updates for each update of the actor and the targets",
        2,
        Trait.LISTED,
        off=1,
    )
    actor_learning_share: Setting[float] = _learning(
        _POSITIVE,
        "the actor's learning rate, as a share of learning_rate",
        1.0,
        Trait.LISTED | Trait.TRACED,
        off=1.0,
    )
    clipped_double_q: Setting[str] = _learning(
        v.word("always", "auto"),
        "always: the lowest of the critics' values counts; auto: their mean does until an episode "
        "has terminated, and then the lower of two, averaged over all pairs",
        "always",
        Trait.LISTED | Trait.INPUTS,
        off="always",
    )
    cap_values: Setting[bool] = _learning(
        v.boolean,
        "let no next state be worth more than the largest reward so far, earned for ever; on with "
        "hindsight",
        False,
        Trait.LISTED | Trait.INPUTS,
    )
    action_l2: Setting[float] = _learning(
        v.number(0), "the actor's penalty on its mean squared action", 0.0, Trait.LISTED
    )
    ent_coef: Setting[float | str | Schedule] = _learning(
        v.entropy_weight,
        "the entropy coefficient: a number or a schedule; sac and tqc learn it with auto, and "
        "auto_0.1 starts it at 0.1",
        "auto",
        Trait.LISTED | Trait.TRACED,
    )
    target_entropy: Setting[float | str] = _learning(
        v.or_word("auto", v.number()),
        "the entropy that a learnt ent_coef aims for; auto starts at -0.5 for each continuous "
        "action dimension",
        "auto",
        Trait.LISTED,
    )
    entropy_annealing: Setting[float] = _learning(
        v.number(0, 4),
        "how far an auto target_entropy falls over the run, per continuous action dimension",
        2.0,
        Trait.LISTED,
        off=0.0,
    )

    buffer_size: Setting[int] = _replay(
        v.integer(1), "replay buffer size (default: 1e6, or what fits in RAM)", None, Trait.PER_SEED
    )
    learning_starts: Setting[int] = _replay(
        v.integer(0),
        "steps before the first update (default: a tenth of steps, up to 1000; 0 after "
        "demo_updates or with replay_from)",
        off=0,
        follows=_BUDGET,
    )
    updates_per_step: Setting[Pair] = _replay(
        v.number_range(v.number(0, 1000)),
        "gradient updates per env step: a number, or a range such as 0.25 1; the learner or the "
        "explorers pause to keep the ratio within it",
        (0.125, 1.0),
        follows=_BUDGET,
    )
    n_step: Setting[int | str] = _replay(
        v.or_word("auto", v.integer(1, 100)),
        "the n of n-step returns; auto picks 1 to 5, more for a higher gamma",
        "auto",
        off=1,
    )
    action_noise: Setting[str] = _replay(
        v.word(*_NOISES), f"one of {', '.join(_NOISES)}", "none", off="none"
    )
    noise_scale: Setting[Pair] = _replay(
        v.number_range(v.number(0, 10)),
        "the scale of action_noise: a number, or a range so that each env gets its own",
        off=(0.0, 0.0),
        needs="action_noise",
        follows=("action_noise",),
    )
    held_actions: Setting[float | str] = _replay(
        v.or_word("auto", v.number(0, 1)),
        "the fraction of early episodes that explore with random actions, each repeated for up to "
        "100 steps; auto is 0.5 unless the reward is dense; on with 1 or 2 action dimensions",
        0.0,
    )
    recency: Setting[float] = _replay(
        v.number(0, 10),
        "how much batches favour recent steps: a step's chance grows as this power of its place "
        "in the replay",
        0.0,
    )
    prioritized: Setting[bool] = _replay(
        v.boolean, "prioritised experience replay, by TD error", False, Trait.COMPILED
    )
    her: Setting[bool] = _replay(
        v.boolean,
        "hindsight experience replay; on for goal envs",
        False,
        Trait.COMPILED | Trait.INPUTS,
    )
    replay_from: Setting[str | None] = _replay(
        v.path, "start with the replay buffer of this run folder", None, Trait.PER_SEED
    )

    rollout_steps: Setting[int] = group("PPO", Trait.SEARCHED | Trait.ROLLOUTS | Trait.PER_SEED)(
        v.integer(1, 10**6),
        "steps per env in each round (rollout), as SB3's n_steps (default: 2048 over all envs; 512 "
        "with a controller, above low effort, or if recurrent with discrete actions)",
        follows=("envs_per_explorer", "sequence_length"),
    )
    overlap_rounds: Setting[bool] = _ppo(
        v.boolean, "collect the next rollout during the update, with weights one round old", False
    )
    n_epochs: Setting[int] = _ppo(v.integer(1, 1000), "passes over each rollout", 10)
    gae_lambda: Setting[float] = _ppo(
        v.number(0, 1), "the lambda of generalised advantage estimation (GAE)", 0.95, Trait.TRACED
    )
    clip_range: Setting[Schedule] = _ppo(
        v.schedule, "PPO's clipping parameter (epsilon), or a schedule", (0.2, 0.2), Trait.TRACED
    )
    vf_coef: Setting[float] = _ppo(v.number(0), "the weight of the value loss", 0.5, Trait.TRACED)
    target_kl: Setting[float | None] = _ppo(
        _POSITIVE, "stop a rollout's updates once the KL divergence exceeds 1.5 times this"
    )
    log_std_init: Setting[float] = _ppo(
        v.number(-20, 5), "the initial log standard deviation of Box actions", -0.5, Trait.FIRST_JOB
    )
    share_network: Setting[bool] = _ppo(
        v.boolean,
        "the policy and the critic share a network; on with images",
        False,
        Trait.NETWORKS,
    )
    central_critic: Setting[bool] = _ppo(
        v.boolean,
        "the critic also reads the env's state(), or every agent's observation",
        False,
        Trait.NETWORKS | Trait.CRITIC,
    )

    eval_every: Setting[int | str] = _evaluation(
        v.or_word("auto", v.integer(0)),
        "env steps between evaluations; auto spends about a tenth of the explorers' time on them; "
        "0 turns evaluation off",
        "auto",
    )
    eval_episodes: Setting[int | str] = _evaluation(
        v.or_word("auto", EPISODES),
        "episodes in one evaluation; auto plays 10, 20 with limits or 50 with self_play, and "
        "fewer where all evaluations would take over a quarter as many steps as training",
        "auto",
        Trait.SCORES,
    )
    eval_env: Setting[Code | None] = _evaluation(
        v.code, "evaluate on this env instead", None, Trait.EVAL_ENV
    )
    eval_env_kwargs: Setting[Keywords | None] = _evaluation(
        v.keywords,
        "overrides of env_kwargs for evaluation, or the arguments of eval_env",
        traits=Trait.EVAL_ENV,
    )
    eval_opponent: Setting[str | None] = _evaluation(
        v.path,
        "the opponent in evaluations: a run folder, a policy file or random (default with "
        "self_play: random)",
        traits=Trait.SCORES,
    )
    save_every: Setting[int] = _evaluation(
        v.integer(0), "save policies/<steps>.msgpack every this many env steps", 0, Trait.PER_SEED
    )

    checkpoint_seconds: Setting[float] = _safety(
        _POSITIVE, "seconds between checkpoints", 30.0, Trait.JOB
    )
    resume: Setting[bool] = _safety(
        v.boolean, "resume the run in out, or start it if there is none", False, Trait.COMMAND
    )
    unset: Setting[Names] = _safety(
        _NAMES, "stored settings, or keys such as env_kwargs.size, to drop", (), Trait.COMMAND
    )
    init_from: Setting[str | None] = _safety(
        v.path, "start with the networks of this run", None, Trait.FIRST_JOB | Trait.PER_SEED
    )
    deterministic: Setting[bool] = _safety(
        v.boolean, "make training reproducible bit for bit, whatever the processes' timing", False
    )
    isolate_envs: Setting[bool] = _safety(
        v.boolean,
        "give each env a process of its own, so that its crash or hang kills no rank",
        False,
        Trait.REMEDY | Trait.PLAYED,
    )
    max_env_restarts: Setting[int] = _safety(
        v.integer(0), "how many times each env may be rebuilt after it has failed", 0, Trait.REMEDY
    )
    max_relaunches: Setting[int] = _safety(
        v.integer(0),
        "how many times the job may go on from its checkpoint after a rank has crashed",
        3,
        Trait.REMEDY,
    )
    env_timeout: Setting[float] = _safety(
        v.number(0),
        "seconds that one call of an env, such as a reset or a step, may take; 0 waits for ever",
        300.0,
        Trait.REMEDY | Trait.PLAYED,
    )

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """From the parsed `values` of all that a run reads. The other settings are off."""
        return cls(**{name: values.get(name, field.off) for name, field in FIELDS.items()})

    @property
    def is_offline(self) -> bool:
        """Whether the run learns from its demos alone."""
        return self.steps == 0

    @property
    def has_handover(self) -> bool:
        """Whether the policy starts near a controller or logs, and is let go bit by bit."""
        return self.controller is not None or bool(self.demo_updates)

    @property
    def has_opponent(self) -> bool:
        """Whether the run is a game, whose evaluations have a fixed opponent."""
        return self.self_play or self.eval_opponent is not None

    @property
    def most_eval_episodes(self) -> int:
        if isinstance(self.eval_episodes, int):
            return self.eval_episodes
        # Games are won and lost by chance, and costs may come in rare bursts.
        return 50 if self.self_play else 20 if self.limits else 10

    @property
    def info_keys(self) -> Names:
        """Those that each episode adds up."""
        return tuple(dict.fromkeys((*self.log_info, *(self.limits or ()))))

    @property
    def has_eval_budget(self) -> bool:
        """Whether no setting asks for evaluations, so that their steps are limited."""
        has_target = (self.stop_at_return, self.stop_at_success) != (None, None)
        return self.eval_episodes == self.eval_every == "auto" and not has_target

    @property
    def envs(self) -> int:
        """The training envs of the whole job."""
        return self.explorers * self.envs_per_explorer


FIELDS: dict[str, Declaration] = {
    field.name: field.metadata[Declaration] for field in dataclasses.fields(Settings)
}
# These hold keyword arguments. A later source changes single keys, and keeps the others.
KEYWORDS = [name for name, field in FIELDS.items() if field.parse is v.keywords]


def having(traits: Trait) -> list[str]:
    """The settings with any of these traits."""
    return [name for name, field in FIELDS.items() if field.traits & traits]


def defaults_of(*names: str) -> Values:
    return {name: FIELDS[name].default for name in names}
