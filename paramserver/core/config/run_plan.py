"""All that a run will do, as data. Its checkpoints store it, so field names are keys of files."""

from dataclasses import dataclass, field
from functools import cached_property

from paramserver.core.config.declarations import Settings, Values
from paramserver.core.config.settings import parse
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.env_description import EnvDescription
from paramserver.core.spaces.observations import ObservationLayout

# Several updates fit into such a step, on any processor.
_SLOW_STEP_SECONDS = 0.003


@dataclass(frozen=True)
class NetworkSpec:
    """A network behind its encoder. `layer_norm` applies to its first `norm_depth` layers.

    How each image is encoded is part of the image's own space.
    """

    hidden: tuple[int, ...]
    activation: str
    layer_norm: bool
    norm_depth: int
    recurrent: str | None = None
    recurrent_size: int | None = None


@dataclass(frozen=True)
class Timing:
    """Measured at the run's start: one env's step, and the learner's multiplications a second."""

    step_seconds: float
    learner_speed: float

    @property
    def is_slow(self) -> bool:
        return self.step_seconds >= _SLOW_STEP_SECONDS


class PolicyPlan:
    """What one policy and its critic read of an env. With no `agent`, it serves all."""

    def __init__(self, settings: Settings, env: EnvDescription, agent: str | None = None) -> None:
        self.agent, self.env = agent, env
        whole = env.observation_space
        self.seen = whole.only(settings.observation_keys)
        critic_keys = settings.critic_observation_keys
        self.critic_sees = self.seen if critic_keys is None else whole.only(critic_keys)
        goals = (whole.only(("achieved_goal", "desired_goal")),) if settings.her else ()
        self.observed = (self.seen, self.critic_sees, *goals)
        self.central = (env.central_space(),) if settings.central_critic else ()
        self.layout = ObservationLayout(*self.observed, *self.central)
        self.actions = ActionLayout(env.action_space)


@dataclass(frozen=True)
class RunPlan:
    """`values` has every setting that the run reads, as `toml_file.describe` writes it.

    `stated` names those that the user chose. `reasons` says why a rule or a preset chose another.
    """

    values: Values
    env: EnvDescription
    actor: NetworkSpec
    critic: NetworkSpec
    # Whether it learns from each round of steps once, and not from a replay.
    on_policy: bool
    stated: list[str] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    timing: Timing | None = None
    # Whether the effort was chosen to use the time that a slow simulator leaves.
    fills_time: bool = False

    @cached_property
    def settings(self) -> Settings:
        return Settings.of(parse(self.values))

    @property
    def steps_at_once(self) -> int:
        """How many of the job's envs can be in a step at the same time."""
        overlap = self.env.is_bridge and not self.settings.deterministic
        return self.settings.envs if overlap else self.settings.explorers

    @cached_property
    def policies(self) -> list[PolicyPlan]:
        views = env_by_policy(self.env, self.settings.policies)
        return [PolicyPlan(self.settings, view, agent) for agent, view in views.items()]


def env_by_policy(env: EnvDescription, policies: str | None) -> dict[str | None, EnvDescription]:
    """The env as each policy meets it, under its agent's name."""
    if policies == "separate" and env.agents:
        return dict(zip(env.names, env.by_agent, strict=True))
    return {None: env}
