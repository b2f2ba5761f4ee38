# A model that answers and is not trained: the base of the benchmarks' presets, and of `clagent.strands_model`.
tasks: [MiniBandit] # it is never played, but a run has to name one
continual_learning:
  method: {name: frozen}
lora: {rank: 1, top_layers: 1}
actor_rollout_ref:
  rollout: {max_model_len: 8192, response_length: 512}
