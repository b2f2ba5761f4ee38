# The same three games, with a new adapter for each that is kept orthogonal to the earlier ones.
defaults: [continual_learning]
continual_learning:
  method: {name: olora}
