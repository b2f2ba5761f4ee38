defaults: [agent]
benchmark: {name: xbench, repeats: 5}
