# Bandit. BanditTest shows whether what was learned carries over to new names.
defaults: [base]
tasks: [Bandit]
eval_tasks: [BanditTest]
es_manager:
  val: {env_groups: 256, group_size: 1}
  test: {env_groups: 256, group_size: 1}
actor_rollout_ref:
  rollout: {response_length: 500}
