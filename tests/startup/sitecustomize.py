"""The Makefile has each Python process of the tests run this first.

Most of them do little but import PyTorch and transformers, and a quarter of that time goes on looking for garbage.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
