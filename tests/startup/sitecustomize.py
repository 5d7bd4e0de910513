"""Python runs this in every process that a test starts.

Collecting garbage among torch's objects, on import and at exit, takes a quarter of a short run's time.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
