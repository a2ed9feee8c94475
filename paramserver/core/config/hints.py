"""What to say about a name that is no setting: a near miss, or its counterpart here."""

import difflib
from collections.abc import Iterable

# Below this likeness, the nearest setting is seldom the one that was meant.
_LIKENESS = 0.8

# The names of Stable-Baselines3, RL Zoo, CleanRL and OpenAI baselines.
_ADVICE = {
    "n_steps": "It means two things in Stable-Baselines3. Use n_step for n-step returns, or "
    "rollout_steps for the length of a PPO round.",
    "num_steps": "Use rollout_steps for the length of a PPO round, or steps for the whole run.",
    "total_timesteps num_timesteps n_timesteps timesteps": "Use steps.",
    "gradient_steps train_freq train_frequency": "Use updates_per_step.",
    "n_envs num_env num_envs workers num_workers vec_env": "Use explorers and envs_per_explorer.",
    "env_id": "Use env.",
    "alg algorithm": "Use algo.",
    "policy": "Leave it out: the network follows from the observation space. net_arch sizes it.",
    "policy_kwargs": "Give net_arch and activation_fn directly.",
    "lr policy_lr q_lr actor_lr critic_lr": "Use learning_rate.",
    "anneal_lr lr_schedule": "Give learning_rate as [start, end].",
    "normalize norm_obs normalize_obs normalize_kwargs": "Use normalize_observations.",
    "norm_reward reward_scale": "Leave it out: normalize_rewards scales rewards by itself.",
    "normalize_advantage norm_adv": "Leave it out: advantages are always normalised.",
    "verbose progress_bar log_interval stats_window_size": "Progress shows unless quiet is set.",
    "tensorboard_log log_path log_folder save_path exp_name tb_log_name": "Use out. The run "
    "folder always has a TensorBoard log.",
    "track wandb_project_name wandb_entity": "Use a callback, as in examples/wandb_logging.py.",
    "eval_freq eval_frequency": "Use eval_every.",
    "n_eval_episodes": "Use eval_episodes.",
    "n_eval_envs": "Leave it out: each explorer has one env for evaluation.",
    "reward_threshold": "Use stop_at_return.",
    "save_freq": "Use save_every for policies, or checkpoint_seconds.",
    "save_model save_replay_buffer": "Leave it out: checkpoints have the policy and the replay.",
    "load_path trained_agent reset_num_timesteps": "Use resume to go on, or init_from.",
    "target_update_interval target_network_frequency": "Use tau: target networks follow softly.",
    "policy_frequency": "Use policy_delay.",
    "noise_type": "Use action_noise.",
    "noise_std exploration_noise": "Use noise_scale.",
    "exploration_final_eps end_e": "Use noise_scale, which is the final epsilon.",
    "exploration_fraction exploration_initial_eps start_e": "Leave it out: epsilon falls from 1 "
    "to noise_scale over the first tenth of the run.",
    "use_sde sde_sample_freq use_sde_at_warmup": "There is no gSDE. For noise that lasts, an "
    "off-policy algorithm takes an action_noise of ornstein-uhlenbeck or parameter.",
    "target_policy_noise policy_noise target_noise_clip noise_clip": "Leave it out: td3 smooths "
    "its target action with noise of 0.2, clipped at 0.5.",
    "alpha autotune": "Use ent_coef: a number, or auto.",
    "top_quantiles_to_drop_per_net n_quantiles": "Leave it out: tqc drops 2 of the 25 quantiles "
    "of each critic.",
    "update_epochs noptepochs": "Use n_epochs.",
    "num_minibatches nminibatches minibatch_size": "Use batch_size, the size of one minibatch.",
    "clip_coef cliprange": "Use clip_range.",
    "clip_range_vf clip_vloss": "Leave it out: values are not clipped.",
    "lam": "Use gae_lambda.",
    "n_stack": "Use frame_stack.",
    "env_wrapper wrapper_class": "Wrap the env in a function, and give that as env.",
    "replay_buffer_class replay_buffer_kwargs n_sampled_goal goal_selection_strategy": "Use her "
    "or prioritized.",
    "prioritized_replay": "Use prioritized.",
    "optimize_memory_usage": "Leave it out: each frame is stored once.",
    "demo_file": "Use demos.",
    "cuda": "Use device.",
    "torch_deterministic": "Use deterministic.",
    "capture_video": "Run paramserver play --video after the training.",
    "hyperparams conf_file": "Give the settings directly, or in a TOML file as config.",
}
ELSEWHERE = {name: advice for names, advice in _ADVICE.items() for name in names.split()}


def hint(name: str, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(name, [*known, *ELSEWHERE], 1, _LIKENESS)
    if not near:
        return "paramserver train --help lists the settings."
    return ELSEWHERE.get(near[0], f"Did you mean {near[0]}?")
