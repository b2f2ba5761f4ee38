# What the full-size presets share. Every other value is the schema's default, and every budget is the environment's own.
sampler: auto
ppo_mini_batch_size: 16
actor_rollout_ref:
  actor: {use_ref: true}
  rollout: {rollout_filter_ratio: 0.25}
