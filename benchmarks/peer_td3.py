"""One timed TD3 run of Stable-Baselines3 or SBX. `equal_work.py` runs it in the peers' own venv."""

import importlib
import sys
import time

library, warm_up, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
model = importlib.import_module(library).TD3(
    "MlpPolicy",
    "HalfCheetah-v5",
    policy_kwargs={"net_arch": [256, 256]},
    batch_size=256,
    learning_starts=1024,
    train_freq=32,
    gradient_steps=32,
    policy_delay=2,
    device="cpu",
    seed=0,
)
model.learn(1024 + warm_up)
began = time.monotonic()
model.learn(steps, reset_num_timesteps=False)
print(steps / (time.monotonic() - began))
