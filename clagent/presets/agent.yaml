# A model that answers and is not trained: the base of the benchmarks' presets, and of `clagent.strands_model`.
tasks: [MiniBandit] # it is never played, but a run has to name one
continual_learning:
  method: {name: frozen}
lora: {rank: 1, top_layers: 1}
actor_rollout_ref:
  rollout: {response_length: 512}
