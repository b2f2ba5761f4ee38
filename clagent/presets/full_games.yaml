# Bandit, Sokoban and FrozenLake at full size, learned from their solvers, for a CPU. Tuned on validation problems.
model_path: HuggingFaceTB/SmolLM2-135M-Instruct
tasks: [Bandit, CoordSokoban, CoordFrozenLake]
objective: sft
memory: current
lora: {rank: 16, alpha: 32}
agent_proxy:
  reply_mode: choice
  thought_tokens: 124
  max_actions_per_turn: 1
  turn_notes: false
sft: {env_groups: 16, mini_batch_size: 4, lr: 1.0e-3}
micro_batch_tokens: 1024
es_manager:
  val: {env_groups: 32, group_size: 1}
  test: {env_groups: 200, group_size: 1}
actor_rollout_ref:
  actor:
    optim: {betas: [0.9, 0.99], lr_warmup_steps: 1, lr_scheduler_type: linear}
  rollout:
    kv_cache_mb: 1536
    val_kwargs: {temperature: 0}
continual_learning:
  steps_per_task: {Bandit: 30, CoordSokoban: 40, CoordFrozenLake: 40}
  reset_optimizer: true
experience_replay: {context: current}
episodic: {context: current}
trainer: {test_freq: 0, val_tasks: current, val_before_train: false}
