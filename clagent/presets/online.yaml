# An agent in use, for a CPU: the base of `clagent.open_agent` and `clagent serve`.
model_path: HuggingFaceTB/SmolLM2-135M-Instruct
tasks: [MiniBandit] # it is never played, but a configuration has to name one
objective: sft
agent_proxy: {reply_mode: auto}
# `episodic` steers choices, and `replay` shows examples like the last message. `full` then shows the chat so far.
memory: replay+episodic+full
experience_replay: {buffer_size: 1000000, max_examples_in_prompt: 2, context: current}
episodic: {capacity: 1000000, action_names: true}
lora: {rank: 16, alpha: 32, top_layers: 15}
algorithm: {adv_estimator: grpo} # which has no critic to store
sft: {env_groups: 16, lr: 1.0e-3}
continual_learning: {reset_optimizer: true}
actor_rollout_ref:
  actor:
    optim: {lr_scheduler_type: linear, lr_warmup_steps: 4}
  rollout:
    response_length: 512
    val_kwargs: {temperature: 0}
