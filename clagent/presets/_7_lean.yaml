# Lean 4, on the built-in statements. For miniF2F, set path and project under custom_envs.Lean.env_config.
defaults: [base]
tasks: [Lean]
memory: window
agent_proxy: {max_context_window: 5}
custom_envs:
  Lean: {max_turn: 15}
actor_rollout_ref:
  rollout: {max_model_len: 8096, response_length: 512}
