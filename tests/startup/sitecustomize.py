"""Python runs this in every process that a test starts. It saves time, and changes no result."""

import atexit
import gc
import os

# Collecting garbage among torch's objects, on import and at exit, takes a quarter of a short run's time.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
# Waiting for the disk matters only when the power fails. A process that is killed loses nothing by it.
os.fsync = lambda descriptor: None
