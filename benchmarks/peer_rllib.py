"""RLlib's steps a second on the equal work, in the peers' own venv. All of it is in one process."""

import json
import os
import sys
import time

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray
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


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    print(json.dumps(globals()[arguments.pop("measure")](**arguments)))
