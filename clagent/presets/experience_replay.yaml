# Won episodes as examples in the prompt, with no update.
defaults: [continual_learning]
tasks: [Bandit]
continual_learning:
  method: {name: replay}
  steps_per_task: 10
# CL-Agent's settings: three at random of the first twenty wins.
experience_replay: {buffer_size: 20, refresh: false, val_frequency: 5, example_selection: random}
