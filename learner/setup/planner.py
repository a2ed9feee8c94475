"""Decides a run, once. It needs no MPI, no clock and none of the run's files."""

import dataclasses
from typing import NamedTuple

from learner.algorithms import ALGORITHMS
from learner.algorithms.base import Algorithm
from learner.setup import algorithm_choice, setting_checks
from learner.setup.rules import RULES, Draft, Effort
from learner.setup.user_code import UserCode, title
from paramserver.core.comm.client_protocol import TrainRequest
from paramserver.core.config import settings, toml_file
from paramserver.core.config.declarations import FIELDS, Settings, Values, defaults_of, having
from paramserver.core.config.run_plan import NetworkSpec, RunPlan, Timing, env_by_policy
from paramserver.core.config.traits import Trait
from paramserver.core.errors import InputError
from paramserver.core.formats import from_dict
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.env_description import EnvDescription


class Machine(NamedTuple):
    """`spare` ranks share the learners' cores. `ram` is the bytes that rank 0 may use."""

    explorers: int
    ram: int
    spare: int = 0
    timing: Timing | None = None

    def explorers_for(self, wanted: int | None, on_policy: bool) -> int:
        """Learners wait while each round is collected, so explorers can then use their cores."""
        if wanted is not None and self.explorers <= wanted <= self.explorers + self.spare:
            return wanted
        return self.explorers + self.spare if on_policy else self.explorers


def plan(request: TrainRequest, env: EnvDescription, machine: Machine, effort: Effort) -> RunPlan:
    """A setting is the user's, or else the stored run's, the preset's, a rule's or the default."""
    given, stored = settings.parse(request.given), settings.parse(request.stored)
    code, named = UserCode(request.code), (request.preset | stored | given).get("algo")
    algo = algorithm_choice.choose(
        given, named, env, code, effort.saves_steps or "demos" in stored | given
    )
    algorithm = code.algorithm(algo)
    reads = _read_by(algo, algorithm, given)

    preset = _preset(request.preset, algo)
    if effort.level != "low":  # A preset's recipe is one for a quick simulator.
        preset = {name: preset[name] for name in preset.keys() - set(having(Trait.PER_ALGORITHM))}
    wanted = (stored | given).get("explorers")
    explorers = machine.explorers_for(wanted, algorithm.sampler.on_policy)
    chosen: Values = preset | stored | given | {"algo": algo, "effort": effort.level}
    is_cut = False
    if effort.saves_steps and "explorers" not in given and not is_offline(chosen):
        most = _explorers_that_end_episodes(chosen, env) or explorers
        explorers, is_cut = min(explorers, most), most < explorers
    chosen |= {"explorers": explorers} | _of_the_env(env, explorers, given, stored)
    if "max_seconds" in chosen:
        chosen["steps"] = (stored | given).get("steps")
    of_preset = (name for name in preset.keys() - stored.keys() if chosen[name] == preset[name])
    reasons = dict.fromkeys(of_preset, f"The preset {request.preset_name}")
    reasons["effort"] = effort.reason
    if is_cut:
        reasons["explorers"] = "With more, no episode would end within the steps"

    values = defaults_of(*reads) | {name: chosen[name] for name in reads if name in chosen}
    views = env_by_policy(env, values["policies"]).values()
    actions = max((ActionLayout(view.action_space) for view in views), key=lambda a: a.numbers)
    run = Draft(_settings(values), env, actions, algorithm, machine.ram, effort)
    if effort.level != "low" and not run.effort_defaults:
        raise InputError(
            f"{title(algo, algorithm)} has no settings for the effort {effort.level}. Leave effort "
            "out, or give the algorithm effort_defaults."
        )
    setting_checks.check_spaces(run.settings, env)
    for rule in RULES:
        if rule.applies(run):
            named = rule.values(run)  # None stands for the declared default.
            found = defaults_of(*named.keys() & FIELDS.keys()) | settings.parse(named)
            for name, value in found.items():
                if name in reads and name not in chosen and value != values[name]:
                    values[name], reasons[name] = value, rule.reason
            run = dataclasses.replace(run, settings=_settings(values))
    values["algo_kwargs"] = _options(algo, algorithm, values["algo_kwargs"] or {})

    unread = _needs_unmet(values) | algorithm.check(_settings(values), actions)
    if given.get("image_size") and not run.reads_image:
        unread["image_size"] = "no image is read"
    for name, reason in unread.items():
        if name in given and given[name] != FIELDS[name].off:
            raise InputError(f"{name} would be ignored, since {reason}. Leave it out.")
    kept = values.keys() - unread.keys() - set(having(Trait.COMMAND))
    values = toml_file.describe({name: values[name] for name in values if name in kept})
    final = Settings.of(settings.parse(values))
    setting_checks.check(final, env, algorithm)
    for view in views:
        algorithm_choice.require_able(algo, view, code)
    stated = given.keys() - ({"effort"} if given.get("effort") == "auto" else set())
    left_open = values.keys() - stated
    return RunPlan(
        values,
        env.with_readings(final.image_size),
        actor=_network(final, final.net_arch, layer_norm=False),
        critic=_network(final, final.critic_net_arch or final.net_arch, final.layer_norm),
        on_policy=algorithm.sampler.on_policy,
        stated=sorted(stated - set(having(Trait.COMMAND))),
        reasons={name: why for name, why in reasons.items() if why and name in left_open},
        timing=machine.timing,
        fills_time=effort.fills_time,
    )


def is_offline(values: Values) -> bool:
    """`Settings.is_offline`, for values that are not settled yet."""
    return values.get("steps") == 0


def _explorers_that_end_episodes(chosen: Values, env: EnvDescription) -> int | None:
    """The most with which each env has the steps for an episode. None without a time limit."""
    if not env.time_limit:
        return None
    episodes: int = chosen.get("steps", FIELDS["steps"].default) // env.time_limit
    envs: int = chosen.get("envs_per_explorer") or env.vector_size or 1
    return max(episodes // envs, 1)


def kept_envs_per_explorer(envs: int, explorers: int) -> int:
    """A run that resumes on another number of explorers keeps about as many envs."""
    return max(envs // explorers, 1)


def _read_by(algo: str, algorithm: type[Algorithm], given: Values) -> list[str]:
    ignored = set(having(Trait.PER_ALGORITHM)) - algorithm.defaults.keys()
    if refused := ignored & given.keys():
        name = min(refused, key=list(FIELDS).index)
        readers = ", ".join(algorithm_choice.readers(name))
        raise InputError(
            f"{title(algo, algorithm)} would ignore {name}. Omit it, or set algo to one of: "
            f"{readers}."
        )
    return [name for name in FIELDS if name not in ignored]


def _preset(preset: Values, algo: str) -> Values:
    shared = {name: value for name, value in preset.items() if name not in ALGORITHMS}
    return settings.parse(shared | preset.get(algo, {}))


def _of_the_env(env: EnvDescription, explorers: int, given: Values, stored: Values) -> Values:
    """The settings that must fit the env and the ranks, whatever a stored run had."""
    values = {"policies": given.get("policies")}
    if env.agents:
        usual = "separate" if env.unlike_agents() else "shared"
        values["policies"] = (stored | given).get("policies", usual)
    if "envs_per_explorer" in given:
        return values
    if env.vector_size:
        values["envs_per_explorer"] = env.vector_size
    elif "envs_per_explorer" in stored:
        before = stored["envs_per_explorer"] * stored.get("explorers", 1)
        values["envs_per_explorer"] = kept_envs_per_explorer(before, explorers)
    return values


def _needs_unmet(values: Values) -> dict[str, str]:
    """The settings that need one which is off, each with that reason."""
    unmet = {}
    for name in values:
        if (needed := FIELDS[name].needs) and values[needed] in (None, 0, "none"):
            unmet[name] = f"{needed} is {'off' if values[needed] is None else values[needed]}"
    return unmet


def _settings(values: Values) -> Settings:
    unmet = _needs_unmet(values)
    return Settings.of({name: value for name, value in values.items() if name not in unmet})


def _options(algo: str, algorithm: type[Algorithm], given: Values) -> Values | None:
    """All of the algorithm's options, so that a run keeps them if their defaults change."""
    try:
        options = dataclasses.asdict(from_dict.build(algorithm.Options, given))
    except InputError:
        fields = [
            f"{field.name} ({getattr(field.type, '__name__', field.type)})"
            for field in dataclasses.fields(algorithm.Options)
        ]
        raise InputError(
            f"algo_kwargs {given} do not fit {title(algo, algorithm)}. Its options are: "
            f"{', '.join(fields) or 'none'}."
        ) from None
    if settings.unsaved(settings.parse(toml_file.describe({"algo_kwargs": options}))):
        return given or None  # A default that no file can hold stays with the class.
    return options or None


def _network(run: Settings, hidden: tuple[int, ...], layer_norm: bool) -> NetworkSpec:
    depth = run.layer_norm_depth
    return NetworkSpec(
        hidden=hidden,
        activation=run.activation_fn,
        layer_norm=layer_norm,
        norm_depth=len(hidden) if isinstance(depth, str) else depth,
        recurrent=run.recurrent,
        recurrent_size=run.recurrent_size,
    )
