defaults: [agent]
benchmark: {name: locomo}
mem0: {top_k: 30}
actor_rollout_ref:
  rollout: {response_length: 48}
