"""A SimPy model of a call centre decides each hour how many agents to staff."""

import random

import gymnasium
import numpy as np
import simpy

import paramserver

HOURS, WAGE, LOST_CALL = 12, 20.0, 8.0
# An agent takes about 10 minutes for a call.
CALLS_PER_HOUR = (6, 12, 24, 36, 30, 18, 12, 18, 30, 24, 12, 6)


def simulate(decide, seed):
    clock, chance = simpy.Environment(), random.Random(seed)
    centre = {"agents": 0, "busy": 0, "cost": 0.0}

    def call():
        if centre["busy"] >= centre["agents"]:
            centre["cost"] += LOST_CALL
            return
        centre["busy"] += 1
        yield clock.timeout(chance.expovariate(6))
        centre["busy"] -= 1

    def callers():
        while True:
            yield clock.timeout(chance.expovariate(CALLS_PER_HOUR[int(clock.now) % HOURS]))
            clock.process(call())

    def manager():
        for hour in range(HOURS):
            forecast = [CALLS_PER_HOUR[hour], centre["busy"]]
            centre["agents"] = decide(np.array(forecast), -centre["cost"])
            centre["cost"] = WAGE * centre["agents"]
            yield clock.timeout(1)
        decide(np.array([0, centre["busy"]]), -centre["cost"], terminated=True)

    clock.process(callers())
    clock.run(clock.process(manager()))


def make():
    observations = gymnasium.spaces.Box(0, 40, (2,))
    return paramserver.CallbackEnv(simulate, observations, gymnasium.spaces.Discrete(10))


def rule(observation):
    """Today's rota: a small team in quiet hours, and everybody in the others."""
    return 3 if observation[0] < 15 else 8


if __name__ == "__main__":
    summary = paramserver.train(make, steps=30_000, controller=rule, eval_episodes=100).summary
    print(f"The policy saves {summary['controller']['lead']:.0f} euros a day.")
