# A stream of label tables, learned from their answers on a CPU: clagent run text_stream 'tasks=[a.csv,b.csv]'.
# With objective=rl it learns from right and wrong alone.
defaults: [conflict]
objective: sft
sft: {env_groups: 16, mini_batch_size: 8, lr: 1.0e-3}
es_manager:
  train: {env_groups: 6, group_size: 48}
  test: {env_groups: 48}
actor_rollout_ref:
  actor:
    optim: {lr: 7.0e-4, lr_scheduler_type: linear}
    entropy_coeff: 0.3
  rollout: {temperature: 1.5}
continual_learning:
  steps_per_task: 15
trainer: {test_freq: 0}
