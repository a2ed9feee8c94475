"""What a search tries next, and which trials it gives up. Both follow from the trials so far."""

from typing import Any

from paramserver.core import seeds
from paramserver.core.system import extras
from paramserver.experiments.search_space import Space
from paramserver.experiments.study_file import Trial

EVALUATIONS = 8
# After these evaluations, only about the best quarter go on (Li et al., 2020).
RUNGS = (1, 3)
_REDUCTION = 4
_RANDOM_TRIALS = 8


def require_optuna() -> Any:
    return extras.require("optuna", "tune", "tune")


def propose(space: Space, trials: list[Trial], seed: int) -> dict[str, Any]:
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

    def recorded(trial: Trial) -> Any:
        """One that failed counts as pruned before its first check, which ranks it last."""
        state = {"running": states.RUNNING, "finished": states.COMPLETE}.get(trial.status)
        point = trial.settings.items()
        return optuna.trial.create_trial(
            state=states.PRUNED if state is None else state,
            value=trial.mean_return if trial.status == "finished" else None,
            params={k: space[k].index(v) if isinstance(space[k], list) else v for k, v in point},
            distributions={name: distributions[name] for name in trial.settings},
            intermediate_values={} if trial.status == "failed" else dict(enumerate(trial.checks)),
        )

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        own_seed = seeds.derive(seed, "trial", len(trials))
        sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=own_seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.add_trials([recorded(trial) for trial in trials])
        params = study.ask(distributions).params
    finally:
        optuna.logging.set_verbosity(verbosity)
    return {k: space[k][v] if isinstance(space[k], list) else v for k, v in params.items()}


def should_prune(trial: Trial, trials: list[Trial]) -> bool:
    """At its latest check. The first trial runs to its end, as the mark to beat."""
    rung = len(trial.checks) - 1

    def standing(one: Trial) -> tuple[float, int]:
        """Chance decides a tie, or a task that many trials solve would let all of them go on."""
        return one.checks[rung], seeds.derive(one.number, "tie", rung)

    rivals = [standing(other) for other in trials if other.checks[rung:]]
    better = sum(rival > standing(trial) for rival in rivals)
    return trial.number > 0 and better >= max(len(rivals) // _REDUCTION, 1)
