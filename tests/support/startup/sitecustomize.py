"""Runs at the start of every Python that a test starts, and saves it a quarter of its time.

Importing torch makes a million objects that are never freed. The garbage collector would visit all
of them several times during the import, and again at exit.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
