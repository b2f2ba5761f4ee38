# MEM1 on one to six questions at once, for a CPU. Each answer is seen in a different turn, so it has to be carried in the state.
model_path: HuggingFaceTB/SmolLM2-135M-Instruct
tasks: [SearchQA]
custom_envs:
  SearchQA:
    env_config: {objectives: [1, 2, 3, 4, 5, 6], top_k: 1}
memory: mem1
mem1: {state_tokens: 48}
lora: {rank: 16, alpha: 32}
agent_proxy: {enable_think: false, turn_notes: false}
warm_start: {steps: 300, env_groups: 2, lr: 8.0e-4}
es_manager:
  train: {env_groups: 4, group_size: 6}
  val: {env_groups: 32, group_size: 1}
  test: {env_groups: 48, group_size: 1}
algorithm: {adv_estimator: grpo}
actor_rollout_ref:
  actor:
    optim: {lr: 5.0e-5, betas: [0.9, 0.99], lr_warmup_steps: 3, lr_scheduler_type: linear}
    entropy_coeff: 0
  rollout:
    response_length: 48
    val_kwargs: {temperature: 0}
continual_learning: {steps_per_task: 12}
trainer: {test_freq: 12, general_tokens: 0}
