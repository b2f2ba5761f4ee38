model_path: HuggingFaceTB/SmolLM2-135M-Instruct
tokenizer_path: null
chat_template: null
seed: 0
tasks:
- MiniBandit
- MiniSokoban
- MiniFrozenLake
eval_tasks: []
memory: current
plugins: []
sampler: local
learner: local
ppo_mini_batch_size: null
micro_batch_tokens: 768
lora:
  rank: 8
  alpha: 16.0
  target_modules: all-linear
  top_layers: 15
agent_proxy:
  reply_mode: auto
  enable_think: false
  max_turn: null
  max_actions_per_turn: null
  action_sep: '||'
  max_context_window: 3
  turn_notes: false
  reward_normalization:
    grouping: batch
    method: mean_std
custom_envs: {}
es_manager:
  format_penalty: -0.1
  train:
    env_groups: 6
    group_size: 24
  val:
    env_groups: 24
    group_size: 1
  test:
    env_groups: 100
    group_size: 1
actor_rollout_ref:
  actor:
    optim:
      name: adamw
      lr: 0.0004
      betas:
      - 0.9
      - 0.999
      weight_decay: 0.01
      grad_clip: 1.0
      penalty_step: separate
    clip_ratio_low: 0.2
    clip_ratio_high: 0.28
    clip_ratio_c: 3.0
    entropy_coeff: 0.35
    kl_loss_coef: 0.0
    kl_reference: base
    use_ref: false
    ppo_epochs: 1
  rollout:
    temperature: 2.5
    val_kwargs:
      temperature: 0.0
    max_model_len: 2048
    response_length: 32
    rollout_filter_ratio: 1.0
    state_filter_share: 0.8
    kv_cache_mb: null
critic:
  optim:
    lr: 0.001
  cliprange_value: 0.5
  ppo_epochs: 4
algorithm:
  adv_estimator: same_state
  gamma: 1.0
  lam: 1.0
  high_level_gamma: 0.9
  norm_adv_by_std_in_grpo: true
  whiten: null
continual_learning:
  method:
    name: olora
  steps_per_task:
    MiniBandit: 70
    MiniSokoban: 80
    MiniFrozenLake: 15
    default: 30
  task_order: null
  resume_checkpoint: null
  reset_optimizer: true
  reset_critic: false
experience_replay:
  buffer_size: 20
  val_frequency: 5
  max_examples_in_prompt: 3
  example_selection: random
  context: current
warm_start:
  steps: 0
  source: solver
  tasks: []
  env_groups: 16
  lr: 0.0001
generated_stream:
  length: 0
  conflict: 1.0
  recurrence: 0.0
  seed: 0
trainer:
  total_training_steps: null
  test_freq: 30
  val_before_train: false
  val_tasks: current
  save_freq: 100
  save_seconds: 600.0
  general_text: null
  general_tokens: 256
  logger:
  - console
  project_name: clagent
system:
  device: auto
  dtype: auto
  threads: 0
  CUDA_VISIBLE_DEVICES: null
  runs_dir: papermill_runs
  figures_dir: figures
