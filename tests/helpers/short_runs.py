"""Settings for runs that end within a second."""

# Tests that share these, and an env's shapes, also share their compiled code.
TINY = {"net_arch": [16], "batch_size": 16, "eval_episodes": 2, "effort": "low"}
SHORT = {**TINY, "steps": 300, "learning_starts": 100, "updates_per_step": 0.1}
SHORT_PPO = {**TINY, "algo": "ppo", "steps": 200, "rollout_steps": 16, "n_epochs": 2}
COLLECT = {**TINY, "steps": 300, "learning_starts": 100, "updates_per_step": 0, "eval_every": 0}
del COLLECT["eval_episodes"]
# As COLLECT, with a closing evaluation.
SCORED = {**COLLECT, "eval_every": 10**6, "eval_episodes": 2}
