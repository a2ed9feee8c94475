"""A custom env with a curriculum: trained, evaluated and used.

Run it with `python examples/curriculum.py`, or with `mpiexec -n 4` in front.
"""

import gymnasium
import numpy as np

import paramserver


class Docking(gymnasium.Env):
    """Fly to the origin. Only arriving is rewarded, which is hard to find from far away."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def __init__(self, distance=3.0):
        self.distance = distance

    def set_distance(self, distance):
        self.distance = distance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        angle = self.np_random.uniform(0, 2 * np.pi)
        self.place = self.distance * np.array([np.cos(angle), np.sin(angle)])
        return self.place, {}

    def step(self, action):
        self.place = self.place + 0.3 * action
        docked = np.linalg.norm(self.place) < 0.3
        return self.place, float(docked), docked, False, {"is_success": docked}


class Curriculum:
    """Moves the start further out after every 20 successes."""

    def __init__(self):
        self.successes = 0

    def __call__(self, event):
        if event.kind == "episode" and event.success:
            self.successes += 1
            if self.successes % 20 == 0:
                distance = min(0.5 + self.successes / 80, 3.0)
                event.run.call_envs("set_distance", distance)
                event.run.log(distance=distance)


result = paramserver.train(
    env=Docking,
    env_kwargs={"distance": 0.5},
    eval_env_kwargs={"distance": 3.0},  # The score is always that of the full task.
    max_episode_steps=30,
    callback=Curriculum(),
    net_arch=[64, 64],
    gamma=0.9,
    steps=40_000,
    eval_every=2000,
    eval_episodes=20,
    stop_at_success=1.0,
)

score = paramserver.evaluate(result.policy, env=Docking, max_episode_steps=30, episodes=100)
print(f"Success in {score.success_rate:.0%} of 100 fresh episodes.")

env = Docking()
for seed in range(3):
    observation, _ = env.reset(seed=seed)
    for step in range(1, 31):
        observation, _, docked, _, _ = env.step(result.policy.act(observation))
        if docked:
            print(f"The policy reached the goal in {step} steps.")
            break
