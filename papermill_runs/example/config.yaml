model_path: HuggingFaceTB/SmolLM2-135M-Instruct
tokenizer_path: null
chat_template: null
seed: 0
tasks:
- MiniBandit
- MiniSokoban
- MiniFrozenLake
eval_tasks: []
objective: rl
memory: current
plugins: []
trust: false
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
  thought_tokens: 0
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
      lr_warmup_steps: 0
      lr_scheduler_type: constant
      betas:
      - 0.9
      - 0.999
      weight_decay: 0.01
      grad_clip: 1.0
      penalty_step: auto
    clip_ratio_low: 0.2
    clip_ratio_high: 0.28
    clip_ratio_c: 3.0
    entropy_coeff: 0.35
    kl_loss_coef: 0.0
    kl_reference: base
    use_ref: false
    ppo_epochs: 1
    importance_cap: 2.0
  rollout:
    temperature: 2.5
    top_p: 1.0
    val_kwargs:
      temperature: 0.0
      top_p: 1.0
    max_model_len: null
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
  buffer_size: 1000
  refresh: true
  val_frequency: 0
  max_examples_in_prompt: 3
  example_selection: similar
  embedder: sentence-transformers/all-MiniLM-L6-v2
  context: current
episodic:
  action_names: false
  capacity: 100000
  neighbours: 16
  strength: 30.0
  gamma: 0.9
  embedder: sentence-transformers/all-MiniLM-L6-v2
  context: current
mem0:
  top_k: 5
  context: full
  max_writes: 32
  capacity: 100000
  infer: false
  user_id: default
  embedder: sentence-transformers/all-MiniLM-L6-v2
  config: null
  across_runs: false
mem1:
  state_tokens: 128
  blank: false
graph:
  capacity: 10000
  half_life: 1000.0
  top_k: 3
  embedder: sentence-transformers/all-MiniLM-L6-v2
  context: full
kg:
  train: false
  graph: geography
  questions: []
  test_questions: []
  test_limit: null
  held_out_wordings: 0.0
  max_hops: 3
  embedder: sentence-transformers/all-MiniLM-L6-v2
  tools:
  - calculate
  - utc_offset
  apis: {}
  pages: {}
  conversation: true
  query_stage: head
  model: null
  sparql_seconds: 5.0
  sparql_rows: 100
  max_actions: 8
  steps: 20
  frames: 384
  lr: 0.003
  curriculum: true
  advance_at: 0.8
  reward:
    correctness: 1.0
    semantic: 0.1
    tool_success: 0.1
    knowledge_gain: 0.2
    progress: 0.4
    step_cost: 0.05
tools:
  search_url: null
  search_key_header: Authorization
  documents: null
  embedder: null
  allowed_domains: []
  allow_private: false
  graph: geography
  browser: null
  files: []
  max_bytes: 20000000
  timeout: 20.0
  page_chars: 4000
benchmark:
  name: null
  path: null
  split: validation
  levels: []
  limit: null
  repeats: 1
  concurrency: 8
  agent: null
  tools: []
  max_turns: 12
  checkpoint: null
  judge_model: null
  judge_url: null
  keep_text: false
online:
  success_threshold: 0.5
  epochs: 3
  replay_share: 0.5
  tolerance: 0.1
sft:
  source: solver
  steps: null
  env_groups: 16
  mini_batch_size: null
  lr: 0.0001
  model_share: 0.0
  hint: That is right. Give the same reply again.
warm_start:
  adapter_path: null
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
  gradient_checkpointing: null
  onednn: null
  threads: 0
  CUDA_VISIBLE_DEVICES: null
  runs_dir: papermill_runs
  figures_dir: figures
endpoint:
  url: null
  gateway: null
  concurrency: 32
  timeout: 120.0
  retries: 5
vllm:
  gpu_memory_utilization: 0.3
  enforce_eager: false
  max_lora_rank: null
  adapter_dir: null
ray:
  address: null
  device: auto
  workers: null
  shard_sampling: null
  timeout: 1800.0
