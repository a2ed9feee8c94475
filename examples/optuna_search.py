"""Searches settings with Optuna, on one warm cluster, and gives hopeless trials up early.

It needs `pip install optuna`. The trials differ only in numbers, so they share one compilation.
"""

import optuna

import paramserver


def objective(trial):
    def report(event):
        if event.kind == "evaluation":
            checks.append(event.mean_return)
            trial.report(event.mean_return, len(checks))
            if trial.should_prune():
                event.run.stop()

    checks = []
    result = cluster.train(
        "Pendulum-v1",
        learning_rate=trial.suggest_float("learning_rate", 1e-5, 1e-2, log=True),
        gamma=trial.suggest_float("gamma", 0.9, 0.99),
        steps=10_000,
        eval_every=2500,
        eval_episodes=5,
        callback=report,
    )
    trial.set_user_attr("out", str(result.out))
    if result.summary["status"] == "stopped":
        raise optuna.TrialPruned
    return result.summary["eval"]["mean_return"]


with paramserver.LocalCluster() as cluster:
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=2),
    )
    study.optimize(objective, n_trials=6)

pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
print(f"Pruned {len(pruned)} of {len(study.trials)} trials.")
print(f"The best is {study.best_trial.user_attrs['out']}, with {study.best_params}.")
