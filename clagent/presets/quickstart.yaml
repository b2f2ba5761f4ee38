# Three small games in turn with O-LoRA, for a CPU.
model_path: HuggingFaceTB/SmolLM2-135M-Instruct
tasks: [MiniBandit, MiniSokoban, MiniFrozenLake]
memory: current
micro_batch_tokens: 768
lora: {rank: 8, alpha: 16}
agent_proxy: {reply_mode: auto, turn_notes: false, enable_think: false}
es_manager:
  train: {env_groups: 4, group_size: 32}
  val: {env_groups: 32, group_size: 1}
  test: {env_groups: 100, group_size: 1}
algorithm: {adv_estimator: same_state, high_level_gamma: 0.9, whiten: true}
actor_rollout_ref:
  actor:
    optim: {lr: 1.0e-4}
    entropy_coeff: 0.1
  rollout:
    response_length: 32
    val_kwargs: {temperature: 0}
continual_learning:
  method: {name: olora}
  steps_per_task: {MiniSokoban: 60, default: 30}
  reset_optimizer: true
trainer: {test_freq: 30, val_tasks: current, val_before_train: false}
