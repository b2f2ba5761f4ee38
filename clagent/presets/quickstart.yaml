# Three small games in turn with O-LoRA, for a CPU. Tuned on validation problems, for `choice` replies.
model_path: HuggingFaceTB/SmolLM2-135M-Instruct
tasks: [MiniBandit, MiniSokoban, MiniFrozenLake]
memory: current
micro_batch_tokens: 768
lora: {rank: 8, alpha: 16, top_layers: 15}
agent_proxy:
  reply_mode: auto
  turn_notes: false
  enable_think: false
  # One scale for all games. Whitened advantages would grow as the policy grows sure, and make it collapse.
  reward_normalization: {grouping: batch, method: mean_std}
es_manager:
  train: {env_groups: 6, group_size: 24}
  val: {env_groups: 24, group_size: 1}
  test: {env_groups: 100, group_size: 1}
algorithm: {adv_estimator: same_state, high_level_gamma: 0.9}
actor_rollout_ref:
  actor:
    optim: {lr: 4.0e-4}
    # With less, MiniSokoban settles on walking towards the box and explores no further.
    entropy_coeff: 0.35
  rollout:
    # At 1, the untrained model is so sure of its first choice that it seldom tries the other arm.
    temperature: 2.5
    state_filter_share: 0.8
    response_length: 32
    val_kwargs: {temperature: 0}
critic:
  optim: {lr: 1.0e-3}
continual_learning:
  method: {name: olora}
  steps_per_task: {MiniBandit: 70, MiniSokoban: 80, MiniFrozenLake: 15, default: 30}
  reset_optimizer: true
experience_replay: {context: current}
episodic: {context: current}
trainer: {test_freq: 30, val_tasks: current, val_before_train: false}
