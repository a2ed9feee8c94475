"""The first lines of a run: what was understood of the env, and how it will be learnt."""

import math
from typing import Any

from learner.demos.reader import Demos
from learner.evaluation.budget import FEWEST_CLOSING, SHARE
from learner.evaluation.task import EvalSetup
from learner.setup import cost
from learner.setup.run_setup import PolicySetup, RunSetup
from paramserver.core.config.declarations import Settings
from paramserver.core.config.phases import handover_until
from paramserver.core.config.run_plan import RunPlan, Timing
from paramserver.core.policy.matchup import RANDOM
from paramserver.core.readable import duration, figure
from paramserver.core.spaces.env_description import CENTRAL
from paramserver.core.spaces.observations import Leaf
from paramserver.core.spaces.space import CATEGORICAL, label

_MOST_PARTS = 12
_NEW_LINE = f"\n{'':15}"


def headline(setup: RunSetup, device: Any, out: str, resumed_at: int | None) -> str:
    verb = "Training" if resumed_at is None else f"Resuming at step {resumed_at:,}:"
    size = f"{setup.settings.explorers} x {setup.settings.envs_per_explorer} envs"
    size = "from its demos alone" if setup.settings.is_offline else size
    size += f", {setup.learners} learners" if setup.learners > 1 else ""
    size += f", on {device}" if device.platform != "cpu" else ""
    return f"{verb} {setup.algorithm_name} on {setup.env.name}, {size}, into {out}"


def lines(
    setup: RunSetup, mask_source: str | None, preset: str | None, eval_setup: EvalSetup, done: int
) -> list[str]:
    """`done` are the steps that earlier jobs took."""
    settings, env = setup.settings, setup.env
    rows = _agents(setup, eval_setup) if env.agents else {}
    if env.vector_size:
        rows["Vector env"] = f"{env.vector_size:,} envs, with the autoreset mode {env.autoreset}"
    each = {
        f"{one.agent}: " if one.agent else "": _spaces(one, mask_source) for one in setup.policies
    }
    for row in ("Observation", "Action"):
        rows[row] = _listed([whose + own[row] for whose, own in each.items()], "agents")
    if env.has_goals or "desired_goal" in env.observation_space.keys:
        cause = "her is off" if env.has_goals else "it needs achieved_goal and compute_reward"
        cause = "there are several agents" if env.agents else cause
        rows["Goals"] = "hindsight, by compute_reward" if settings.her else f"no hindsight: {cause}"
    if (encoder := setup.policies[0].encoder) is not None:
        rows["Network"] = f"yours, with {encoder.size:,} parameters and {encoder.width:,} features"
    if settings.recurrent is not None:
        rows["Memory"] = f"{settings.recurrent}, of {settings.recurrent_size} units"
    choice = setup.algorithm_name + ("" if "algo" in setup.plan.stated else " by default")
    rows["Algorithm"] = choice + (f", with the preset {preset}" if preset else ", with no preset")
    reasons = setup.plan.reasons
    rows["Effort"] = settings.effort + (f". {reasons['effort']}." if reasons.get("effort") else "")
    if "explorers" in reasons:
        rows["Explorers"] = f"{settings.explorers}. {reasons['explorers']}."
    if (timing := setup.plan.timing) and (timing.is_slow or settings.effort != "low"):
        rows |= _time(setup.plan, timing, done)
    return aligned(rows)


def start(settings: Settings, demos: Demos | None) -> list[str]:
    """What the policy starts from."""
    rows = {}
    if demos is not None:
        counts = demos.counts
        rows["Demos"] = (
            f"{counts.steps:,} steps in {counts.episodes:,} episode(s), with a mean reward of "
            f"{figure(counts.rewards / counts.steps)} a step"
        )
        if counts.columns:
            named = (f"{role}: {_few(names)}" for role, names in counts.columns.items() if names)
            rows["Columns"] = "; ".join(named)
        if dropped := [f"{count:,} {why}" for why, count in counts.dropped.items() if count]:
            rows["Dropped"] = _listed(dropped, "causes")
    if settings.controller is not None:
        share = handover_until(bool(settings.held_actions))
        rows["Controller"] = f"the policy takes over from it in the first {share:.0%} of the run"
    return aligned(rows)


def aligned(rows: dict[str, str]) -> list[str]:
    return [f"  {name:<12} {text}" for name, text in rows.items()]


def _few(names: list[str]) -> str:
    return ", ".join(names[:_MOST_PARTS]) + ", ..." * (len(names) > _MOST_PARTS)


def _time(plan: RunPlan, timing: Timing, done: int) -> dict[str, str]:
    settings = plan.settings
    if settings.steps is None or settings.steps <= done:
        return {}
    steps = settings.steps - done
    stepping = timing.step_seconds / plan.steps_at_once
    training = steps * max(stepping, cost.learner_seconds(plan, timing.learner_speed))
    text = f"about {duration(training)} for {steps:,} steps"
    if settings.eval_every != 0 and (length := plan.env.time_limit):
        # A controller plays the closing episodes too, out of the same budget.
        episodes, players = settings.most_eval_episodes, 1 if settings.controller is None else 2
        if settings.has_eval_budget:
            affordable = int(SHARE * settings.steps / length) // players
            episodes = min(episodes, max(affordable, FEWEST_CLOSING))
        closing = players * math.ceil(episodes / settings.explorers) * length * timing.step_seconds
        text += f", and up to {duration(closing)} for the closing score" if closing > 1 else ""
    return {"Time": text}


def _listed(texts: list[str], things: str) -> str:
    more = [f"and {len(texts) - _MOST_PARTS} more {things}"] if len(texts) > _MOST_PARTS else []
    return _NEW_LINE.join(texts[:_MOST_PARTS] + more)


def _agents(setup: RunSetup, eval_setup: EvalSetup) -> dict[str, str]:
    env, settings = setup.env, setup.settings
    order = "in turn" if env.turn_based else "together"
    policies = "a policy for each" if settings.policies == "separate" else "one shared policy"
    rows = {"Agents": f"{_few(env.names)}; they act {order}, with {policies}"}
    if settings.central_critic:
        read = "the env's state()" if env.state_space else "every agent's observation"
        rows["Critic"] = f"it also reads {read}"
    if settings.self_play:
        rows["Self-play"] = "against itself and its earlier policies"
    if (opponent := eval_setup.opponent) is not None:
        rows["Evaluation"] = (
            f"against {'random moves' if opponent == RANDOM else settings.eval_opponent}"
        )
    return rows


def _spaces(setup: PolicySetup, mask_source: str | None) -> dict[str, str]:
    settings, actions, space = setup.settings, setup.actions, setup.env.observation_space
    seen = {path for path, _ in setup.seen.leaves()}
    critic_sees = {path for path, _ in setup.critic_sees.leaves()}
    parts = []
    for leaf in (leaf for leaf in setup.layout.leaves if leaf.path[:1] != (CENTRAL,)):
        reader = "" if leaf.path in seen else ", for the critic alone"
        reader = reader if leaf.path in seen | critic_sees else ", for hindsight alone"
        reading = _reading if setup.encoder is None else _for_encoder
        parts.append((leaf.path, reading(leaf, settings.normalize_observations) + reader))
    read, every = dict(parts), (*space.leaves(), *space.unsupported())
    parts += [(path, "not read by the networks") for path, _ in every if path not in read]
    seen_text = _listed(
        [f"{label('', path)}: {text}" if path else text for path, text in parts], "parts"
    )
    if settings.frame_stack > 1:
        seen_text += f"{_NEW_LINE}the last {settings.frame_stack} of each"
    mask = f", masked by {mask_source}" if mask_source else ", with no mask at reset"
    return {
        "Observation": seen_text,
        "Action": f"{actions.space}{'' if actions.continuous else mask}",
    }


def _for_encoder(leaf: Leaf, normalised: bool) -> str:
    space = leaf.space
    if space.kind in CATEGORICAL:
        return f"int32 of shape {space.shape}, from 0"
    if space.is_image or space.kind == "MultiBinary":
        return f"float32 of shape {space.shape}, from 0 to 1"
    return f"float32 of shape {space.shape}{', normalised' * normalised}"


def _reading(leaf: Leaf, normalised: bool) -> str:
    space = leaf.space
    if space.is_image:
        shrink, channels = leaf.reading.shrink, leaf.image_shape[2]
        height, width = (math.ceil(side / shrink) for side in space.sides)
        text = f"an image of {height} x {width} with {channels} channel(s), by convolutions"
        return text + f"; image_size has made it {shrink} times smaller" * (shrink > 1)
    if space.kind in CATEGORICAL:
        return f"{space.size} discrete value(s), one-hot as {sum(space.counts)} inputs"
    flattened = f", flattened from {space.shape}" if len(space.shape) > 1 else ""
    return f"{space.size:,} number(s){flattened}{', normalised' * normalised}"
