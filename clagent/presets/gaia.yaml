defaults: [agent]
benchmark: {name: gaia, path: "hf:gaia-benchmark/GAIA", tools: [calculate]}
