# Three games in turn, with one adapter and nothing against forgetting.
defaults: [base]
tasks: [Bandit, CoordSokoban, CoordFrozenLake]
continual_learning: {steps_per_task: 100}
actor_rollout_ref:
  rollout: {response_length: 500}
