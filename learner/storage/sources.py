"""The stored runs that a job builds on, and what its plan takes over from them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from learner.setup import effort, planner, rules
from learner.storage import checkpoints
from learner.storage.checkpoints import Checkpoint, Say
from paramserver.core.comm.client_protocol import TrainRequest
from paramserver.core.config import settings
from paramserver.core.config.declarations import FIELDS, Values, having
from paramserver.core.config.run_plan import RunPlan
from paramserver.core.config.traits import Trait
from paramserver.core.errors import InputError
from paramserver.core.spaces.env_description import EnvDescription


@dataclass(frozen=True)
class Sources:
    """The run's own `last` checkpoint, and those that the two settings point to."""

    last: Checkpoint | None = None
    init_from: Checkpoint | None = None
    replay_from: Checkpoint | None = None

    @classmethod
    def find(cls, given: Values, last: Checkpoint | None, say: Say) -> Self:
        """A run that has begun takes only a replay that it has not taken before, or its own."""
        if last is None:
            return cls(None, _other(given, "init_from", say), _other(given, "replay_from", say))
        paths = given.get("replay_from"), last.manifest.plan.values.get("replay_from")
        named, taken = (path and Path(path).resolve() for path in paths)
        if named == last.folder.parent.resolve():
            return cls(last, None, last)
        return cls(last, None, None if named == taken else _other(given, "replay_from", say))

    def plan(self, request: TrainRequest, env: EnvDescription, machine: planner.Machine) -> RunPlan:
        if self.last is not None:
            return _resumed_plan(request, env, machine, self.last)
        inherited: Values = {}
        if self.init_from is not None:
            old = self.init_from.manifest.plan
            inherited = {k: old.values[k] for k in having(Trait.NETWORKS) if k in old.values}
            if old.settings.is_offline and "demos" not in request.given:
                inherited |= _of_offline_run(old, request.given)
            env = env.read_as(old.env, readings=True)
        if self.replay_from is not None:
            old = self.replay_from.manifest.plan
            if "network" not in request.given:
                inherited["image_size"] = old.settings.image_size
            env = env.read_as(old.env, readings=False)
        new = effort.plan(replace(request, stored=inherited | request.stored), env, machine)
        borrowed = inherited.keys() & new.values.keys() - request.given.keys()
        return replace(new, reasons=new.reasons | dict.fromkeys(borrowed, "As in the other run"))


def _of_offline_run(old: RunPlan, given: Values) -> Values:
    """Its critics know only what the logs show, so the policy must start near those again."""
    names = ("algo", "demos", "demo_columns")
    values = {name: old.values[name] for name in names if name in old.values}
    return values | ({} if planner.is_offline(given) else {"demo_updates": rules.DEMO_UPDATES})


def _other(given: Values, name: str, say: Say) -> Checkpoint | None:
    if name not in given:
        return None
    checkpoint = checkpoints.find(Path(given[name]), say, need_rows=name == "replay_from")
    if checkpoint is None:
        raise InputError(
            f"{name} needs a run with a checkpoint, and {given[name]} has none. Give the folder "
            "that an earlier training had as its --out."
        )
    return checkpoint


def _resumed_plan(
    request: TrainRequest, env: EnvDescription, machine: planner.Machine, last: Checkpoint
) -> RunPlan:
    """The run keeps its values, but for the defaults that follow a setting which this job changes.

    Its networks, and how they read the env, stay as they are stored, whatever a new run would get.
    """
    old = last.manifest.plan
    stored, given = request.stored or old.values, settings.parse(request.given)
    unset = set(map(settings.proper_name, given.get("unset", ())))
    stated = set(old.stated) - unset
    changed = unset | set(settings.changed(stored, given, given))
    explorers = machine.explorers_for((stored | given).get("explorers"), old.on_policy)
    usual = planner.kept_envs_per_explorer(old.settings.envs, explorers)
    if given.get("envs_per_explorer") == usual:
        changed.discard("envs_per_explorer")  # It would have had this value anyway.
    stale = {name for name in stored.keys() - stated if changed.intersection(FIELDS[name].follows)}
    if last.manifest.steps >= old.settings.learning_starts:
        stale.discard("learning_starts")
    kept = {name: value for name, value in stored.items() if name not in stale}
    request, machine = replace(request, stored=kept), machine._replace(timing=old.timing)
    env = env.read_as(old.env, readings=True)
    new = planner.plan(request, env, machine, effort.resumed(old, given.get("effort", "auto")))
    reasons = {name: old.reasons[name] for name in old.reasons.keys() & kept.keys() - given.keys()}
    stated = stated.union(new.stated)
    return replace(
        new,
        actor=old.actor,
        critic=old.critic,
        stated=sorted(stated),
        reasons=new.reasons | reasons,
    )
