"""One run of Stable-Baselines3 or SBX."""

import functools
import importlib
import time

import gymnasium
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

EPISODES = 10


def factory(env):
    module, _, name = env.rpartition(":")
    if module and name.isidentifier():
        return getattr(importlib.import_module(module), name)
    return functools.partial(gymnasium.make, env)


def falling(ends):
    return lambda left: ends[1] + (ends[0] - ends[1]) * left


def build(library, algo, env, seed=0, envs=1, normalize=False, threads=0, **settings):
    """A list of two numbers is a linear schedule. `threads` are PyTorch's."""
    if threads:
        importlib.import_module("torch").set_num_threads(threads)
    vector = make_vec_env(factory(env), envs, seed)
    vector = VecNormalize(vector, norm_reward=False) if normalize else vector
    settings = {k: falling(v) if isinstance(v, list) else v for k, v in settings.items()}
    if settings.pop("half_entropy", False):
        settings["target_entropy"] = -0.5 * vector.action_space.shape[0]
    trainer = getattr(importlib.import_module(library), algo)
    networks = settings.get("policy_kwargs", {})
    if (depth := networks.pop("layer_norm_depth", "all")) != "all":
        critics = importlib.import_module("benchmarks.peers.critics")
        networks["vector_critic_class"] = critics.normalised_to(depth)
    return trainer("MlpPolicy", vector, seed=seed, device="cpu", **settings)


def rate(warm_up, steps, **settings):
    """Steps a second, once start-up and compiling are over."""
    model = build(**settings).learn(warm_up)
    began, before = time.monotonic(), model.num_timesteps
    model.learn(steps, reset_num_timesteps=False)
    return (model.num_timesteps - before) / (time.monotonic() - began)


class Judge(BaseCallback):
    """Evaluates at the rate that finds the target soonest, which is our rule too."""

    def __init__(self, env, target, limit, launched):
        super().__init__()
        self.env, self.target = make_vec_env(factory(env), EPISODES), target
        self.limit, self.launched = limit, launched
        self.curve, self.due = [], 0.0

    def _on_step(self):
        began = time.time()
        if self.num_timesteps > getattr(self.model, "learning_starts", 0) and began >= self.due:
            score, now = self.score(), time.time()
            self.curve.append([round(now - self.launched, 2), score])
            # The first one also compiles, and so says nothing of what the next will cost.
            cost = (now - began) * (len(self.curve) > 1)
            self.due = began + (2 * cost * (now - self.launched)) ** 0.5
            if score >= self.target:
                return False
        return time.time() - self.launched < self.limit

    def predict(self, observation, **options):
        scaler = self.model.get_vec_normalize_env()
        observation = scaler.normalize_obs(observation) if scaler else observation
        return self.model.predict(observation, **options)

    def score(self):
        self.env.seed(1000)
        return float(evaluate_policy(self, self.env, EPISODES)[0])


def race(steps, target, limit, launched, **settings):
    """The seconds and the score of each evaluation, until one reaches `target`."""
    judge = Judge(settings["env"], target, limit, launched)
    build(**settings).learn(steps, judge)
    return judge.curve


def subprocesses(env, envs, seconds):
    """Steps a second of a `SubprocVecEnv` alone, with no policy to run."""
    vector = make_vec_env(factory(env), envs, 0, vec_env_cls=SubprocVecEnv)
    actions = np.stack([vector.action_space.sample() for _ in range(envs)])
    vector.reset()
    began, steps = time.monotonic(), 0
    while (passed := time.monotonic() - began) < seconds:
        vector.step(actions)
        steps += envs
    vector.close()
    return steps / passed
