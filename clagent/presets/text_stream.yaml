# A stream of label tables, for a CPU: clagent run text_stream 'tasks=[a.csv,b.csv]'. Tuned on validation problems.
defaults: [conflict]
es_manager:
  train: {env_groups: 6, group_size: 48}
  test: {env_groups: 48}
actor_rollout_ref:
  actor:
    optim: {lr: 7.0e-4}
    entropy_coeff: 0.3
  rollout: {temperature: 1.5}
continual_learning:
  steps_per_task: 15
trainer: {test_freq: 0}
