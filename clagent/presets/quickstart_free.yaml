# The quickstart for tasks that cannot list their actions. Its exploration would turn free text into noise.
defaults: [quickstart]
agent_proxy: {reply_mode: free}
es_manager:
  train: {env_groups: 4, group_size: 8}
actor_rollout_ref:
  actor:
    optim: {lr: 1.0e-4}
    entropy_coeff: 0.001
  rollout: {temperature: 1.0}
