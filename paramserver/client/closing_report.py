"""The report with which a training ends."""

from typing import Any

from paramserver.client.text import cut_off, outcome, score_line, span
from paramserver.core.comm.client_protocol import Trained
from paramserver.core.readable import figure

_BUSY = 0.25
_TRENDS = {
    "rising": "still rising",
    "levelled_off": "levelled off",
    "fell_back": "fell back from its highest",
    "never_moved": "never moved",
}
# For a bad curve whose cause the run's numbers do not show.
_ADVICE = {
    "fell_back": "a lower --learning-rate.",
    "never_moved": "more --steps. If an action's effect is over in a few steps, --gamma 0.85; if "
    "it comes much later, 0.995.",
}
_UNSCORED = (
    "none was measured, since the policy has not acted in an env. Before you rely on it, try it "
    "with paramserver eval."
)


def closing_report(trained: Trained) -> str:
    summary = trained.summary
    if trained.untouched:
        head = (
            f"This run ended at step {summary['env_steps']:,}. Raise its limit, such as --steps, "
            "to go on."
        )
    else:
        status = summary["status"].replace("_", " ").capitalize()
        head = (
            f"{status}: {summary['env_steps']:,} steps, {summary['updates']:,} updates and "
            f"{summary['episodes']:,} episodes in {summary['seconds']:.1f} s."
        )
    rows = {}
    if last := summary["eval"]:
        rows["Score"] = score_line(last, "fresh ")
    elif not summary["env_steps"]:
        rows["Score"] = _UNSCORED
    if last and "limits" in last:
        rows["Limits"] = _limits(summary)
    if controller := summary["controller"]:
        rows["Versus"] = _versus(controller)
    if (best := summary["best_eval"]) and summary["policy"] == "best":
        why = "did clearly worse" + " or did not show that it keeps the limits" * ("limits" in best)
        rows["Policy"] = (
            f"that of step {best['env_steps']:,}, since on the same {best['episodes']} episodes "
            f"the last one {why}. With --last, eval scores that one and export takes it."
        )
    elif best and not (last and best["env_steps"] == last["env_steps"]):
        result = outcome(best["mean_return"], best["success_rate"])
        rows["Best"] = f"step {best['env_steps']:,}, with {result} on the episodes that picked it"
        rows["Best"] += f"; {cut_off(best['capped'])}" if best["capped"] else ""
        rows["Best"] += ". --best takes it in place of the last policy."
    if learning := summary["learning"]:
        rows |= _learning(learning, summary["status"])
    if summary["env_steps"] and not summary["episodes"]:
        rows["Note"] = f"no training episode has ended. {_why_none_ended(summary)}"
    if summary["eval_steps"] is not None and summary["env_steps"] + summary["eval_steps"]:
        rows["Steps"] = _bill(summary)
    if summary["env_restarts"]:
        rows["Envs"] = f"{summary['env_restarts']} restarts"
    if summary["relaunches"]:
        rows["Ranks"] = f"{summary['relaunches']} relaunch(es) after a lost rank"
    if summary["updates"] and summary["env_steps"] and not trained.untouched:
        rows["Pace"] = _pace(summary, trained.on_policy)
    rows["Folder"] = trained.out
    return "\n".join([head, *(f"  {name:<7} {text}" for name, text in rows.items())])


def _limits(summary: dict[str, Any]) -> str:
    lines = []
    for key, found in summary["eval"]["limits"].items():
        mean, limit, bounds = found["mean"], found["limit"], found["interval"]
        is_sure = bounds and (bounds[1] <= limit or bounds[0] > limit)
        verdict = "probably " * (not is_sure) + ("kept" if mean <= limit else "NOT kept")
        text = f"{key} is {figure(mean)} an episode"
        text += f" (95% interval: {span(bounds)})" if bounds else ""
        text += f", so its limit of {figure(limit)} is {verdict}."
        if price := summary["multipliers"].get(key):
            text += f" One more unit is worth about {price:.2g} in return."
        lines.append(text)
    if (summary["best_eval"] or {}).get("excess") and summary["eval"]["excess"]:
        lines.append("No evaluated policy met the limits. You get the one that came nearest.")
    return f"\n{'':10}".join(lines)


def _versus(controller: dict[str, Any]) -> str:
    lead = controller["lead"]
    text = (
        f"the controller has {outcome(controller['mean_return'], controller['success_rate'])} on "
        f"the same episodes, so the policy is {figure(abs(lead))} "
        + ("ahead" if lead >= 0 else "behind")
    )
    bounds = controller["lead_interval"]
    return text + (f" (95% interval of its lead: {span(bounds)})" if bounds else "")


def _why_none_ended(summary: dict[str, Any]) -> str:
    if not (length := summary["longest_episode"]) or not (envs := summary["envs"]):
        return "If none ever does, set max_episode_steps."
    fewer = ", or fewer explorers or envs" if envs > 1 else ""
    return (
        f"One takes up to {length:,} steps, and each env had {summary['env_steps'] // envs:,}. "
        f"Use more --steps{fewer}."
    )


def _bill(summary: dict[str, Any]) -> str:
    training, others = summary["env_steps"], summary["eval_steps"]
    text = f"{training + others:,} in the simulator: {training:,} to train, {others:,} to measure"
    if left_out := summary["left_out"]:
        text += (
            f"\n{'':10}Left out to save steps: {'; '.join(left_out)}."
            f"\n{'':10}With --eval-episodes, nothing is left out."
        )
    return text


def _learning(learning: dict[str, Any], status: str) -> dict[str, str]:
    rows, trend, causes = {}, learning["trend"], learning["causes"].values()
    if learning["random_return"] is not None:
        rows["Random"] = f"{outcome(learning['random_return'], None)} with random actions"
    rows["Curve"] = _TRENDS.get(trend, "cannot tell from so few episodes")
    if trend == "rising" and status == "finished":
        rows["Curve"] += ": continue with --resume and more --steps."
    if causes:
        rows["Cause"] = f"\n{'':10}".join(causes)
    elif trend in _ADVICE:
        rows["Try"] = _ADVICE[trend]
    return rows


def _pace(summary: dict[str, Any], on_policy: bool) -> str:
    busy, ratio = summary["busy"], f"{summary['updates_per_step'] or 0:.3g}"
    pin = "" if on_policy else f" (--updates-per-step {ratio} keeps this ratio)"
    shares = "the learner was busy {learner:.0%} of the time, the explorers {explorers:.0%}"
    shares = shares.format(**busy)
    # With PPO they take turns, so it is their sum that fills the time.
    if busy["learner"] + busy["explorers"] < _BUSY:
        advice = "Neither set the pace: the time went to starting up, evaluations or a callback."
    elif busy["learner"] > busy["explorers"]:
        fewer = "--n-epochs" if on_policy else "--updates-per-step"
        advice = f"The learner set the pace: a lower {fewer} or a smaller --net-arch is quicker."
    else:
        advice = "The explorers set the pace: more of them (--explorers, or ranks) would help."
    return f"{ratio} updates per step{pin};\n{'':10}{shares}.\n{'':10}{advice}"
