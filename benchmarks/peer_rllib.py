"""RLlib on the equal work and on simple_spread, in the peers' own venv."""

import json
import os
import sys
import time

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import numpy as np
import ray
import ray.tune
import torch
from ray.rllib.algorithms import ppo, sac
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig


def configure(algo):
    if algo == "PPO":
        torch.set_num_threads(1)
        config = ppo.PPOConfig().training(
            train_batch_size_per_learner=2048, minibatch_size=64, num_epochs=10, use_kl_loss=False
        )
        model = DefaultModelConfig(fcnet_hiddens=[64, 64], vf_share_layers=False)
        return config.rl_module(model_config=model)
    config = sac.SACConfig().training(
        train_batch_size_per_learner=256,
        training_intensity=256,
        num_steps_sampled_before_learning_starts=256,
        replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": 10**6},
    )
    model = DefaultModelConfig(fcnet_hiddens=[256, 256], fcnet_activation="relu")
    return config.rl_module(model_config=model).env_runners(rollout_fragment_length=4)


def rate(algo, env, seconds):
    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    config = configure(algo).environment(env).reporting(min_time_s_per_iteration=2)
    trainer = config.env_runners(num_env_runners=0, num_envs_per_env_runner=8).build_algo()

    def train():
        return trainer.train()["env_runners"]["num_env_steps_sampled_lifetime"]

    steps = before = train()
    began = time.monotonic()
    while (passed := time.monotonic() - began) < seconds:
        steps = train()
    ray.shutdown()
    return (steps - before) / passed


def spread(target, episodes, seed):
    """One shared policy with our sizes, until it reaches `target`. Returns its score and steps.

    As ours does, it evaluates its best actions at every 50,000 steps.
    """
    from mpe2.simple_spread_v4 import parallel_env
    from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv

    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    ray.tune.register_env("spread", lambda _: ParallelPettingZooEnv(parallel_env()))
    config = configure("PPO").environment("spread").debugging(seed=seed)
    config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    config.training(lr=7e-4, minibatch_size=256, lambda_=0.95, gamma=0.98, vf_clip_param=1e6)
    trainer = config.env_runners(num_env_runners=2, num_cpus_per_env_runner=0.5).build_algo()

    def score():
        env, module, total = parallel_env(), trainer.get_module("shared"), 0.0
        for episode in range(episodes):
            seen, _ = env.reset(seed=episode)
            while env.agents:
                batch = {"obs": torch.tensor(np.array([seen[agent] for agent in env.agents]))}
                moves = module.forward_inference(batch)["action_dist_inputs"].argmax(1).tolist()
                seen, rewards, *_ = env.step(dict(zip(env.agents, moves, strict=True)))
                total += np.mean(list(rewards.values()))
        return float(total / episodes)

    steps, value = 0, -np.inf
    while value < target and steps < 10**6:
        before = steps
        steps = int(trainer.train()["env_runners"]["num_env_steps_sampled_lifetime"])
        value = score() if steps // 50_000 > before // 50_000 else value
    ray.shutdown()
    return value, steps


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    print(json.dumps(globals()[arguments.pop("measure")](**arguments)))
