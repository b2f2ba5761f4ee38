# FrozenLake: 4x4 and slippery, in five turns of two moves.
defaults: [base]
tasks: [CoordFrozenLake]
