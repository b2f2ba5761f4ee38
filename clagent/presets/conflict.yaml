# Two tasks with opposite answers, told apart by one word of the prompt, for a CPU.
defaults: [quickstart]
tasks: [ConflictA, ConflictB]
es_manager:
  test: {env_groups: 64}
continual_learning:
  method: {name: baseline}
  steps_per_task: 60
trainer: {test_freq: 20, val_tasks: all}
