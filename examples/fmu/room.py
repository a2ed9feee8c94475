"""Heats a room that is an FMU. FMPy owns the loop, and calls back after each of its steps."""

import random
import tempfile

import fmpy
import gymnasium
import numpy as np

import paramserver

HOURS = 48


class Room:
    def __init__(self, path):
        self.scratch = tempfile.TemporaryDirectory()
        self.folder = fmpy.extract(path, self.scratch.name)
        self.model = fmpy.read_model_description(self.folder)
        self.fmu = fmpy.instantiate_fmu(self.folder, self.model)
        self.named = {one.name: one.valueReference for one in self.model.modelVariables}

    def simulate(self, decide, seed):
        chance, fmu, named = random.Random(seed), self.fmu, self.named

        def step_finished(time, recorder):
            (inside,), outside = fmu.getReal([named["inside"]]), chance.uniform(-5, 15)
            seen, is_last = np.array([inside, outside]), time >= HOURS
            power = decide(seen, -abs(inside - 21), truncated=is_last)
            if not is_last:
                fmu.setReal([named["outside"], named["power"]], [outside, power[0]])
            return not is_last

        fmu.reset()
        fmu.setReal([named["inside"]], [20.0])
        fmpy.simulate_fmu(
            self.folder,
            model_description=self.model,
            fmu_instance=fmu,
            stop_time=HOURS + 1,
            output_interval=1,
            step_finished=step_finished,
        )


def make(path="Room.fmu"):
    spaces = gymnasium.spaces.Box(-50, 50, (2,)), gymnasium.spaces.Box(0, 8, (1,))
    return paramserver.CallbackEnv(Room(path).simulate, *spaces)


def thermostat(observation):
    return np.array([6.0 if observation[0] < 21 else 1.0])


if __name__ == "__main__":
    summary = paramserver.train(make, controller=thermostat, steps=5000, eval_episodes=10).summary
    print(f"The room is {summary['controller']['lead'] / HOURS:.2f} degrees nearer to 21.")
