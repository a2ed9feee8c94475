"""What a run starts from: its own checkpoint, or another run's networks or replay."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from learner.evaluation.budget import EpisodeLengths
from learner.replay.controller_record import ControllerRecord
from learner.replay.replay import SavedReplay
from learner.replay.sampler import SavedSampler
from learner.report.history import SavedHistory
from learner.server import open_episodes
from learner.storage import changes, stored_rows
from learner.storage.checkpoints import Checkpoint
from learner.storage.manifest import SavedParts
from learner.storage.sources import Sources
from learner.updates.updater import Updater
from paramserver.core.arrays import Columns
from paramserver.core.config.declarations import having
from paramserver.core.config.run_plan import RunPlan
from paramserver.core.config.traits import Trait
from paramserver.core.errors import InputError
from paramserver.core.formats.run_folder import RunFolder


@dataclass(frozen=True)
class Beginning:
    """Its own `rows` are as the replay holds them, and `borrowed` ones as explorers send them.

    `keeps_segments` says that the replay is the checkpoint's, whole and alone. `sets_aside` says
    that the checkpoint's rows are another env's, and must be kept elsewhere.
    """

    parts: SavedParts
    rows: Iterable[Columns] = ()
    borrowed: Iterable[Columns] = ()
    keeps_segments: bool = False
    sets_aside: bool = False


def beginning(plan: RunPlan, sources: Sources) -> Beginning:
    if (last := sources.last) is None:
        return _of_new_run(plan, sources)
    old, parts, source = last.manifest.plan, _with_scores(plan, last), sources.replay_from
    summary = RunFolder(str(last.folder.parent)).summary() or {}
    has_failed = summary.get("stop_reason") in ("error", "rank_lost")
    may_be_stale = bool(last.manifest.segments) and not plan.on_policy and source is not last
    sets_aside = may_be_stale and changes.is_another_env(old, plan, has_failed)
    borrows = source is not None and source is not last
    if last.complete and not (sets_aside or borrows):
        return Beginning(parts, stored_rows.own(last, plan), keeps_segments=True)

    # The priorities and the updates that are owed belong to the rows as they were.
    samplers = [replace(sampler, priorities=None) for sampler in parts.replay.samplers]
    replay = replace(parts.replay, samplers=samplers)
    if sets_aside:
        replay = replace(replay, masked=[], samplers=[replace(s, goals={}) for s in samplers])
    server = replace(parts.server, ratio=None, open_round=(0, 0))
    return Beginning(
        replace(parts, replay=replay, server=server),
        rows=() if sets_aside else stored_rows.own(last, plan),
        borrowed=_borrowed(plan, source) if source and borrows else (),
        sets_aside=sets_aside,
    )


def _with_scores(plan: RunPlan, last: Checkpoint) -> SavedParts:
    """The parts, without the scores that no longer compare."""
    old, parts = last.manifest.plan, last.manifest.parts
    evaluator, stats = replace(parts.evaluator), parts.stats
    if changes.asks_for_more(old.values, plan):
        evaluator.at_target = None
    scoring = Trait.ENVS | Trait.SCORES
    differs = changes.code_changed(old, plan) or changes.changed(old, plan, scoring)
    if differs:
        evaluator.is_endless, evaluator.lengths = False, EpisodeLengths()
        stats = replace(stats, history=replace(stats.history, scores=[]))
    # A placeholder may stand for anything. A target that was reached stays so on that doubt alone.
    if differs or (changes.unknown(plan, scoring) and evaluator.at_target is None):
        evaluator.at_target = None
        evaluator.forget_scores()
    if changes.changed(old, plan, Trait.TRAINING_ENV):
        stats = replace(stats, recent=[], history=SavedHistory(), by_agent=[])
        parts = replace(parts, controller=ControllerRecord())
    return replace(parts, evaluator=evaluator, stats=stats)


def _of_new_run(plan: RunPlan, sources: Sources) -> Beginning:
    replay = SavedReplay()
    if (source := sources.init_from) is not None:
        _require_fit(plan, "init_from", source)
        theirs = source.manifest.parts.replay
        replay = SavedReplay(origin=theirs.origin)
        # Its critics' values are in the units of these statistics. Another env has its own.
        differs = changes.changed(source.manifest.plan, plan, Trait.TRAINING_ENV)
        is_same_env = not (differs or changes.unknown(plan, Trait.TRAINING_ENV))
        if plan.settings.normalize_rewards and is_same_env:
            units = [SavedSampler(rewards=sampler.rewards) for sampler in theirs.samplers]
            replay = replace(replay, samplers=units)
    if (source := sources.replay_from) is None:
        return Beginning(SavedParts(replay=replay))
    # A borrowed replay's episodes keep their numbers, and their seeds are not used again.
    episodes = list(map(open_episodes.closed, source.manifest.parts.episodes))
    replay = replace(replay, first_row=source.manifest.parts.replay.first_row)
    return Beginning(SavedParts(replay=replay, episodes=episodes), borrowed=_borrowed(plan, source))


def _borrowed(plan: RunPlan, source: Checkpoint) -> Iterable[Columns]:
    _require_fit(plan, "replay_from", source)
    if key := changes.uncounted_cost(source.manifest.plan, plan):
        raise InputError(
            f"the replay of replay_from has no costs for {key}, since that run had no limit on it. "
            "Leave replay_from out."
        )
    return stored_rows.borrowed(source, stored_rows.own(source, plan), plan)


def _require_fit(plan: RunPlan, name: str, source: Checkpoint) -> None:
    if problem := changes.misfit(source.manifest.plan, plan):
        raise InputError(
            f"{name} {plan.values[name]} does not fit {plan.env.name}, where {problem}. Name a run "
            f"with the same spaces, or leave {name} out."
        )


def load_networks(updater: Updater, plan: RunPlan, sources: Sources) -> None:
    """A resumed run also takes the optimisers and the counters."""
    if (source := sources.last or sources.init_from) is None:
        return
    old = source.manifest.plan
    theirs, ours = (one.policies[0].actions for one in (old, plan))
    if old.settings.env is None and (theirs.numbers, theirs.counts) != (ours.numbers, ours.counts):
        return  # The logs did not show all choices. New networks learn from them again.
    problem = updater.restore(source.manifest.states, networks_only=sources.last is None)
    if old.actor.activation != plan.actor.activation:
        problem = "activation_fn differs"
    if problem:
        names = ("algo", *having(Trait.NETWORKS))
        named = ", ".join(f"{name} = {old.values[name]}" for name in names if name in old.values)
        raise InputError(
            f"the networks in {source.folder.parent} do not fit this run: {problem}. "
            f"They were made with {named}. Use those settings, and the same code."
        )
