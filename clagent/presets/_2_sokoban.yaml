# Sokoban: 6x6 with one box, in five turns of two moves.
defaults: [base]
tasks: [CoordSokoban]
