# Questions of one, two and three hops in turn, for a CPU.
defaults: [quickstart]
tasks: [GraphWalk1, GraphWalk2, GraphWalk3]
es_manager:
  train: {env_groups: 10, group_size: 12}
continual_learning:
  steps_per_task: 25
