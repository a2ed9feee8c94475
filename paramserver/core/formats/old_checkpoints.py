"""A checkpoint of format version 2, as today's plan and records. All of them are decoded maps."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from paramserver.core.formats import codec, old_spaces


def from_version_2(old: Any) -> Any:
    memory, stats = old["memory"], old["tally"]
    # How near a goal ends an episode is found again from the replay.
    samplers = [{**sampler, "goals": {}} for sampler in memory.get("policies", [memory])]
    server = {name: old[name] for name in ("steps", "updates", "calls")} | {"ratio": old["pace"]}
    if earlier := old.get("earlier_weights"):
        weights = codec.decode(earlier)
        server["earlier_weights"] = codec.encode(weights.get("policies", [weights]))
    parts = {
        "server": server,
        "replay": {"first_row": old["first_row"], "origin": np.zeros((1, 1)), "samplers": samplers},
        "stats": stats | {"seconds": old["seconds"]},
        "evaluator": _evaluator(old["referee"]),
        "episodes": old["episodes"],
        "opponents": old.get("opponents", []),
        "noise_gain": old["noise_gain"],
    }
    states, log_bytes = _states(old["state"]), old["log"].get("metrics.jsonl", 0)
    if "updates_per_step" in old["settings"] and "normalizer/mean" in states[0]:
        states[0]["normalizer/repeats"] = np.zeros_like(states[0]["normalizer/mean"])
    new = {"plan": _plan(old), "states": states, "parts": parts, "log_bytes": log_bytes}
    return new | {"segments": old["segments"]}


def _plan(old: Any) -> Any:
    values = {"layer_norm_depth": "all", "effort": "low"} | old["settings"]
    critics = {
        name.split("/")[3]
        for name in old["state"]
        if re.match(r"algorithm/critic/params/\d+/", name)
    }
    if critics and "algorithm/actor_loss" in old["state"] and "policy_delay" in values:
        values["n_critics"] = len(critics)
    if "algorithm/max_reward" in old["state"]:
        values["cap_values"] = True
    if "demos" in values:
        values["demo_updates"] = 0

    def network(hidden: list[int], layer_norm: bool) -> Any:
        depth = values["layer_norm_depth"]
        spec = {"hidden": hidden, "activation": values["activation_fn"], "layer_norm": layer_norm}
        spec["norm_depth"] = len(hidden) if depth == "all" else depth
        return spec | {name: values.get(name) for name in ("recurrent", "recurrent_size")}

    return {
        "values": values,
        "env": old_spaces.env_with_readings(old["env"], values.get("image_size", 0)),
        "actor": network(values["net_arch"], False),
        "critic": network(values.get("critic_net_arch", values["net_arch"]), values["layer_norm"]),
        "on_policy": "updates_per_step" not in values,
        "stated": old["stated"],
    }


def _states(state: Any) -> list[Any]:
    each: dict[int, dict[str, Any]] = defaultdict(dict)
    for path, value in state.items():
        policy, name = path.split("/", 2)[1:] if path.startswith("policies/") else (0, path)
        if name == "normalizer/variance":
            # The networks have learnt from inputs that were scaled with this floor.
            name, value = "normalizer/spread", np.sqrt(value + np.float32(1e-8))
        each[int(policy)][name] = value
    return [each[policy] for policy in sorted(each)]


def _evaluator(old: Any) -> Any:
    new = {name: value for name, value in old.items() if name not in ("steps", "seconds", "winner")}
    new["spent"] = {unit: old[unit] for unit in ("steps", "seconds") if unit in old}
    new["at_target"] = old.get("winner")
    if best := old.get("best"):  # Only the mean of its returns was kept.
        new["best_returns"] = [best["mean_return"]] * best["episodes"]
        if best.get("capped"):  # Its episodes may have been cut too early, so it is scored again.
            new |= {"best": None, "unscored": best["env_steps"], "random_returns": None}
    return new
