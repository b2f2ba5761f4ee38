# Won episodes as examples in the prompt, with no update.
defaults: [continual_learning]
tasks: [Bandit]
continual_learning:
  method: {name: replay}
  steps_per_task: 10
