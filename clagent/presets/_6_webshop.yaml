# WebShop, on a generated catalogue. For a file, set custom_envs.WebShop.env_config.path.
defaults: [base]
tasks: [WebShop]
model_path: Qwen/Qwen2.5-3B-Instruct
ppo_mini_batch_size: 32
actor_rollout_ref:
  rollout: {max_model_len: 15000}
