defaults: [agent]
benchmark: {name: locomo}
mem0: {top_k: 30}
graph: {top_k: 30}
actor_rollout_ref:
  rollout: {max_model_len: 32000, response_length: 48} # a conversation has about 26,000 tokens
