# Sudoku: 9x9 with 32 blanks, in 40 turns of one move.
defaults: [base]
tasks: [SimpleSudoku]
memory: current # the board is the whole state, and 40 boards would not fit the context
