# Two tasks with opposite answers, told apart by one word of the prompt, for a CPU. Tuned on validation problems.
defaults: [quickstart]
tasks: [ConflictA, ConflictB]
lora: {alpha: 32}
es_manager:
  train: {env_groups: 12}
  test: {env_groups: 64}
actor_rollout_ref:
  actor:
    optim: {lr: 1.0e-3}
    entropy_coeff: 0.1
  rollout: {state_filter_share: 1}
continual_learning:
  method: {name: baseline, lambda_ewc: 30}
  steps_per_task: {ConflictA: 20, ConflictB: 60, default: 30}
trainer: {test_freq: 20, val_tasks: all}
