"""What a search tries next, and which trials it gives up. Both follow from the trials so far."""

import itertools
import math
import random
from typing import Any

from paramserver.core import seeds
from paramserver.core.system import extras
from paramserver.experiments import search_space
from paramserver.experiments.search_space import Space
from paramserver.experiments.study_file import Trial

EVALUATIONS = 8
# After these evaluations, only about the best quarter go on (Li et al., 2020).
RUNGS = (1, 3)
_REDUCTION = 4
_RANDOM_TRIALS = 8
# A space of at most this many points is listed whole, to find one that has not been tried.
_MOST_LISTED = 100_000


def require_optuna() -> Any:
    return extras.require("optuna", "tune", "tune")


def propose(space: Space, trials: list[Trial], seed: int) -> dict[str, Any] | None:
    """A point that has not been tried, since all trials share a seed. None if none is left."""
    tried = {_key(trial.settings) for trial in trials}
    point = _by_optuna(space, trials, seed)
    if _key(point) not in tried:
        return point
    # The nearest point that is new: it differs from the proposal in the fewest settings.
    axes = [_axis(values, point[name]) for name, values in space.items()]
    rng = random.Random(seeds.derive(seed, "untried", len(trials)))
    others: Any = itertools.product(*axes)
    if math.prod(map(len, axes)) > _MOST_LISTED:
        others = (map(rng.choice, axes) for _ in range(_MOST_LISTED))
    points = [dict(zip(space, values, strict=True)) for values in others]
    points.sort(key=lambda other: (sum(other[k] != v for k, v in point.items()), rng.random()))
    return next((other for other in points if _key(other) not in tried), None)


def _axis(values: Any, proposed: Any) -> Any:
    """The values that one setting can take. Of a range of floats, its ends and some between."""
    if isinstance(values, list):
        return values
    low, high = values["low"], values["high"]
    if type(low) is int:
        return range(low, high + 1)
    return [
        proposed,
        *(proposed + (end - proposed) / n for end in (low, high) for n in range(2, 50)),
    ]


def _key(point: dict[str, Any]) -> str:
    """Equal for points that stand for the same settings."""
    applied = search_space.applied({}, point)
    return repr(
        sorted((k, sorted(v.items()) if isinstance(v, dict) else v) for k, v in applied.items())
    )


def _by_optuna(space: Space, trials: list[Trial], seed: int) -> dict[str, Any]:
    """Optuna's TPE. It gets a new study each time, so a resumed search needs none of its state."""
    optuna = require_optuna()
    kinds, states = optuna.distributions, optuna.trial.TrialState
    distributions = {}
    for name, values in space.items():
        if isinstance(values, list):
            distributions[name] = kinds.CategoricalDistribution(range(len(values)))
        else:
            kind = kinds.IntDistribution if type(values["low"]) is int else kinds.FloatDistribution
            distributions[name] = kind(**values)

    returns = [x for trial in trials for x in (*trial.checks, trial.mean_return or 0)]
    lowest = min(returns, default=0)

    def value(standing: tuple[float, float]) -> float:
        """Only the order counts. A trial that breaks a limit lies below all that keep them."""
        return lowest + standing[0] * (1 + abs(lowest)) if standing[0] else standing[1]

    def recorded(trial: Trial) -> Any:
        """One that failed counts as pruned before its first check, which ranks it last."""
        state = {"running": states.RUNNING, "finished": states.COMPLETE}.get(trial.status)
        point = trial.settings.items()
        checks = {i: value(trial.standing(i)) for i in range(len(trial.checks))}
        return optuna.trial.create_trial(
            state=states.PRUNED if state is None else state,
            value=value(trial.standing()) if trial.status == "finished" else None,
            params={k: space[k].index(v) if isinstance(space[k], list) else v for k, v in point},
            distributions={name: distributions[name] for name in trial.settings},
            intermediate_values={} if trial.status == "failed" else checks,
        )

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        own_seed = seeds.derive(seed, "trial", len(trials))
        sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=own_seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        # The first trial's values may lie outside the space. With some of them left out, TPE would
        # no longer model the settings together.
        inside = [trial for trial in trials if search_space.contains(space, trial.settings)]
        study.add_trials([recorded(trial) for trial in inside])
        params = study.ask(distributions).params
    finally:
        optuna.logging.set_verbosity(verbosity)
    return {k: space[k][v] if isinstance(space[k], list) else v for k, v in params.items()}


def should_prune(trial: Trial, trials: list[Trial]) -> bool:
    """At its latest check. The first trial runs to its end, as the mark to beat."""
    rung = len(trial.checks) - 1

    def standing(one: Trial) -> tuple[float, float, int]:
        """Chance decides a tie, or a task that many trials solve would let all of them go on."""
        return *one.standing(rung), seeds.derive(one.number, "tie", rung)

    rivals = [standing(other) for other in trials if other.checks[rung:]]
    better = sum(rival > standing(trial) for rival in rivals)
    return trial.number > 0 and better >= max(len(rivals) // _REDUCTION, 1)
