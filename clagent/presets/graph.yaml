# The graph agent on the built-in geography, for a CPU. Its language model is used only by kg.query_stage=sparql.
defaults: [agent]
kg: {train: true}
trainer: {test_freq: 2, save_freq: 10}
