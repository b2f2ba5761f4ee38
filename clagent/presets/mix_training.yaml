# The same three games in rotation, with one adapter.
defaults: [continual_learning]
continual_learning:
  method: {name: mix}
trainer: {total_training_steps: 300}
