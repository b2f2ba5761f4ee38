# A stream of label tables, for a CPU: clagent run text_stream 'tasks=[a.csv,b.csv]'. Tuned on validation problems.
defaults: [conflict]
es_manager:
  test: {env_groups: 48}
continual_learning:
  steps_per_task: 15
trainer: {test_freq: 0}
