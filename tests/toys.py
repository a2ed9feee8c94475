"""Small envs, each with a quirk or a known optimum."""

import ctypes
import json
import os
import random
import sys
import time
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

import paramserver


def box(size, low=-1.0, high=1.0, dtype=np.float32):
    return spaces.Box(low, high, size if isinstance(size, tuple) else (size,), dtype)


LOPSIDED = spaces.Box(np.array([0, -3], np.float32), np.array([10, -1], np.float32))
NESTED = spaces.Dict(
    {
        "b": spaces.Tuple((spaces.Discrete(3, start=-1), box((), 0, 1))),
        "a": spaces.MultiDiscrete([[2, 3], [4, 2]]),
        "c": spaces.Dict(bits=spaces.MultiBinary([2, 2]), flag=box(2, 0, 1, np.bool_)),
        "picture": box((3, 8, 9), 0, 255, np.uint8),
    }
)


class Walk(gymnasium.Env):
    """Steer a point to 0. It sees its place, its step and its level."""

    observation_space, action_space = box(3, -np.inf, np.inf), box(1)

    def __init__(self, length=10, sleep=0.0, level=0.0, note=None):
        self.slot = paramserver.env_slot()
        self.length, self.sleep, self.level = length, sleep, level
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.np_random.uniform(-1, 1), 0
        return self.observe(), {}

    def observe(self):
        return np.array([self.x, self.t, self.level], np.float32)

    def step(self, action):
        time.sleep(self.sleep) if self.sleep else None
        self.x, self.t, self.steps = self.x + 0.2 * float(action[0]), self.t + 1, self.steps + 1
        return self.observe(), -abs(self.x), False, self.t >= self.length, {}

    def set_level(self, level):
        self.level = level

    def raise_level(self):
        self.level += 1 + 0 * self.t  # Like many a real method, it needs a reset before it.


gymnasium.register("ToyWalk-v0", Walk, max_episode_steps=7)


class Counted(Walk):
    """Leaves a file with what it saw when it is closed."""

    def close(self):
        facts = {"steps": self.steps, "jax": "jax" in sys.modules, "pid": os.getpid()}
        facts |= {"evaluation": self.slot.evaluation, "blas": _blas_threads()}
        Path(f"env-{self.slot.number}.json").write_text(json.dumps(facts))


def _blas_threads():
    import threadpoolctl

    return max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())


def counted():
    return [json.loads(path.read_text()) for path in Path().glob("env-*.json")]


class Faulty(Walk):
    """Training env 1, or env `number`, goes wrong at its step `at`. Step 0 is the reset."""

    def __init__(self, fault, at=20, number=1):
        super().__init__()
        self.fault, self.at = fault, at if self.slot == (number, False) else None
        if self.at == -1:
            self.misbehave([])

    def reset(self, *, seed=None, options=None):
        result = list(super().reset(seed=seed))
        return tuple(self.misbehave(result) if self.at == 0 else result)

    def step(self, action):
        result = list(super().step(action))
        return tuple(self.misbehave(result) if self.steps == self.at else result)

    def misbehave(self, result):
        Path("fault-time").write_text(str(time.time()))
        match self.fault:
            case "raise":
                raise KeyError("the simulator broke")
            case "exit":
                sys.exit(3)
            case "hang":
                time.sleep(1e4)
            case "hold-gil":
                ctypes.PyDLL(None).sleep(10_000)
            case "segfault":
                ctypes.string_at(0)
            case "nan" | "inf":
                result[0][1] = float(self.fault)
            case "nan-reward" | "inf-reward":
                result[1] = float(self.fault[:3])
            case "long-reward":
                result[1] = np.zeros(2)
            case "shape":
                result[0] = result[0][:1]
            case "none":
                result[0] = None
            case "short":
                result.pop()
        return result


class Spaced(gymnasium.Env):
    """Shows samples of any observation space, and insists on actions that are exactly right."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.t = 0
        return self.observe(), {}

    def observe(self):
        seen = self.observation_space.sample()
        return (
            dict(random.sample(list(seen.items()), len(seen))) if isinstance(seen, dict) else seen
        )

    def step(self, action):
        total = sum(float(np.sum(leaf)) for leaf in _leaves(self.action_space, action))
        assert self.action_space.contains(action), action
        self.t += 1
        return self.observe(), total / 100, False, self.t == 5, {}


def _leaves(space, action):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        assert type(action) is (dict if isinstance(space, spaces.Dict) else tuple), action
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        return [leaf for key in keys for leaf in _leaves(space[key], action[key])]
    if not isinstance(space, spaces.Discrete):
        assert (action.dtype, action.shape) == (space.dtype, space.shape), action
    return [action]


class Forever(Walk):
    """Reward 1 at every step, and nothing to see. Episodes end as `ending` says."""

    def __init__(self, ending="truncated", reward=1.0):
        super().__init__(length=5)
        self.ending, self.reward = ending, reward

    def observe(self):
        return np.zeros(3, np.float32)

    def step(self, action):
        seen, _, _, over, _ = super().step(action)
        flags = (over and self.ending in (name, "both") for name in ("terminated", "truncated"))
        return seen, self.reward, *flags, {}


class Uneven(Walk):
    """Episodes of 5 or 500 steps, with rewards from every generator that an env might use."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = int(self.np_random.choice([5, 500]))
        return result

    def step(self, action):
        seen, reward, *rest = super().step(action)
        return seen, reward + np.random.rand() + random.random(), *rest


class Noisy(Walk):
    """Draws from the global generators, and takes an uneven time."""

    def step(self, action):
        time.sleep(int.from_bytes(os.urandom(1)) * 1e-6)
        return super().step(action + np.random.normal(0, 0.1) + random.gauss(0, 0.1))


class Unrepeatable(Walk):
    def step(self, action):
        return super().step(action + np.random.default_rng().normal())


class Scaled(gymnasium.Env):
    """Sees a value near 5,000, and should answer with a matching one in [20, 30]. The best is 0."""

    observation_space, action_space = box(2, 0, 10_000, np.float64), box(1, 20, 30)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.value = self.np_random.uniform(-1, 1)
        return np.array([5000 + 10 * self.value, 4000.0]), {}

    def step(self, action):
        return np.array([5000.0, 4000.0]), -abs(action[0] - 25 - 4 * self.value), True, False, {}


class Odd(gymnasium.Env):
    """Repeat the two discrete values that it shows. The best is 2, and chance gives 0.58."""

    observation_space = spaces.Dict(
        pair=spaces.Tuple((spaces.Discrete(3, start=-1), spaces.MultiBinary(2))),
        number=spaces.MultiDiscrete([4]),
    )
    action_space = spaces.MultiDiscrete([3, 4], start=[-1, 0])

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.seen = self.observation_space.sample()
        return self.seen, {}

    def step(self, action):
        right = [self.seen["pair"][0], self.seen["number"][0]]
        return self.seen, int(np.sum(action == right)), True, False, {}


class Masked(gymnasium.Env):
    """Take the highest allowed of 8 actions, which it does not show. The best is 1."""

    observation_space, action_space = box(1), spaces.Discrete(8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mask = self.np_random.random(8) < 0.4
        self.mask[self.np_random.integers(8)] = True
        return np.zeros(1, np.float32), {"action_mask": self.mask.astype(np.int8)}

    def step(self, action):
        assert self.mask[action], "a forbidden action"
        reward = float(action == np.flatnonzero(self.mask)[-1])
        return np.zeros(1, np.float32), reward, True, False, {"action_mask": np.zeros(8)}


class MaskedByMethod(Masked):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {}

    def action_masks(self):
        return list(self.mask)


class Blink(gymnasium.Env):
    """A dot shows on the left or the right, and is gone when the answer is due. The best is 1."""

    observation_space, action_space = box((12, 12, 1), 0, 255, np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.t = self.np_random.integers(2), 0
        image = np.zeros((12, 12, 1), np.uint8)
        row, column = self.np_random.integers(10), 6 * self.side + self.np_random.integers(4)
        image[row : row + 2, column : column + 2] = 255
        return image, {}

    def step(self, action):
        self.t += 1
        reward = float(self.t == 2 and action == self.side)
        return np.zeros((12, 12, 1), np.uint8), reward, self.t == 2, False, {}


class Reach(gymnasium.Env):
    """A goal env: bring a point within `radius` of a goal."""

    def __init__(self, size=2, radius=0.1, win=0.0, ends=False, key="is_success"):
        goal = box(size, -2, 2)
        self.observation_space = spaces.Dict(
            observation=goal, achieved_goal=goal, desired_goal=goal
        )
        self.action_space = box(size)
        self.size, self.radius, self.win, self.ends, self.key = size, radius, win, ends, key

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.goal = self.np_random.uniform(-1, 1, (2, self.size)).astype(np.float32)
        self.t = 0
        return self.observe(), {}

    def observe(self):
        return {"observation": self.x, "achieved_goal": self.x, "desired_goal": self.goal}

    def step(self, action):
        self.x, self.t = np.clip(self.x + 0.2 * action, -2, 2), self.t + 1
        success = np.linalg.norm(self.x - self.goal) < self.radius
        info = {self.key: success, **self.more_info()}
        reward = self.compute_reward(self.x, self.goal, info)
        return self.observe(), reward, self.ends and success, self.t == 20, info

    def more_info(self):
        return {}

    def compute_reward(self, achieved, desired, info):
        return (np.linalg.norm(achieved - desired, axis=-1) < self.radius) + self.win - 1.0


def reach_expert(seen):
    return np.clip((seen["desired_goal"] - seen["achieved_goal"]) / 0.2, -1, 1)


def stop_at_once(event):
    with open("callback-pids", "a") as file:
        print(os.getpid(), file=file)
    if event.env_steps:
        event.run.stop()


class Dawdler(Walk):
    """Slow until there is a file named hurry."""

    def step(self, action):
        time.sleep(0 if Path("hurry").exists() else 0.1)
        return super().step(action)


class Drawn(Walk):
    """Its odd-sized picture grows redder. With `stall`, it is slow and its drawing hangs."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 50}

    def __init__(self, render_mode=None, stall=False):
        super().__init__()
        self.render_mode, self.stall = render_mode, stall

    def step(self, action):
        time.sleep(0.1 if self.stall and not Path("hurry").exists() else 0)
        return super().step(action)

    def render(self):
        assert self.render_mode == "rgb_array"
        if self.stall:
            Path("stalled").touch()
            time.sleep(1e4)
        return np.full((31, 45, 3), (20 * self.t, 0, 100), np.uint8)


class Paid(gymnasium.Env):
    """Pays the same at every step. Subclasses change what it shows."""

    observation_space, action_space = box(2, 0, 1), spaces.Discrete(4)

    def __init__(self, length=5, pay=1.0, table=None):
        self.length, self.pay, self.table = length, pay, table

    def observe(self):
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), self.pay, self.t == self.length, False, {}


class MaskInObservation(Masked):
    observation_space = spaces.Dict(board=box(1), action_mask=spaces.MultiBinary(8))

    def reset(self, *, seed=None, options=None):
        board, info = super().reset(seed=seed)
        return {"board": board, **info}, {}

    def step(self, action):
        board, *rest, info = super().step(action)
        return {"board": board, **info}, *rest, {}


class Crashing(Walk):
    """Kills its process at the step that a file named crash-N gives, and removes that file."""

    def step(self, action):
        time.sleep(0.002)
        if self.slot.number == 0 and (order := Path(f"crash-{self.steps}")).exists():
            os.rename(order, f"crashed-{self.steps}")
            os.kill(os.getpid(), 9)
        return super().step(action)


class Misread(Spaced):
    """A float image, and a mask in the observation that it does not insist on."""

    def __init__(self):
        seen = spaces.Dict(picture=box((1, 16, 16), 0, 1), action_mask=spaces.MultiBinary(4))
        super().__init__(seen, spaces.Discrete(4))

    def observe(self):
        return {**super().observe(), "action_mask": np.array([1, 0, 0, 1], np.int8)}


class Picture(Spaced):
    def __init__(self):
        super().__init__(box((16, 16), 0, 255, np.uint8), box(1))


class Tools(gymnasium.Env):
    """Each tool works only near a setting of its own. The best one earns 1 a step, for 10 steps.

    One tool is broken at each step, and the mask forbids it.
    """

    observation_space = box(3, 0, 1)
    action_space = spaces.Dict(tool=spaces.Discrete(3, start=1), setting=box(1, 0, 100))
    SETTINGS = (15, 85, 50)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe()

    def observe(self):
        self.best, self.broken = self.np_random.permutation(3)[:2]
        seen = self.np_random.uniform(0, 0.3, 3) + 0.7 * (np.arange(3) == self.best)
        mask = {"tool": np.arange(3) != self.broken, "setting": None}
        return seen.astype(np.float32), {"action_mask": mask}

    def step(self, action):
        tool = action["tool"] - 1
        assert tool != self.broken
        works = np.exp(-(((action["setting"][0] - self.SETTINGS[tool]) / 15) ** 2))
        reward, self.t = works * (1 if tool == self.best else 0.5), self.t + 1
        seen, info = self.observe()
        return seen, float(reward), False, self.t == 10, info


class Cue(gymnasium.Env):
    """Its first observation shows the action that pays 1 at its last step. Guessing earns 0.5.

    With `crash`, that share of its steps raise.
    """

    def __init__(self, continuous=False, length=6, image=False, crash=0.0):
        self.observation_space = box((8, 8), 0, 255, np.uint8) if image else box(1, 0, 255)
        self.action_space = box(1) if continuous else spaces.Discrete(3)
        self.length, self.crash = length, crash

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, int(self.np_random.integers(2))
        return self.show(200 * self.cue)

    def show(self, value):
        space = self.observation_space
        info = {} if self.action_space.shape else {"action_mask": [1, 1, 0]}
        return np.full(space.shape, value, space.dtype), info

    def step(self, action):
        if self.np_random.random() < self.crash:
            raise RuntimeError("the simulator crashed")
        assert np.max(action) < 2
        self.t += 1
        over, (seen, info) = self.t == self.length, self.show(100)
        return seen, float(over and (np.max(action) > 0) == self.cue), over, False, info
