"""Kills a run at 20 random moments. It forks for each try, so that torch is imported once."""

import os
import random
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import sklearn.datasets  # noqa: F401
import torchvision  # noqa: F401

from nanodg import runner
from nanodg.runs import registry

STEPS = 110


def attempt(method, out, deadline=None):
    """From step `deadline` on, a timer may kill the run at any moment; 4 steps later it waits to be killed."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        prepare = runner.Run._before_batch

        def watched(run, step):
            if deadline is not None and step >= deadline:
                os.write(writer, b"!")
                time.sleep(60 * (step >= deadline + 4))
            prepare(run, step)

        runner.Run._before_batch = watched
        registry._differences = lambda *_: []
        small = dict(dataset="rotated-digits", target="90", image_size=8, batch_size=8, device="cpu")
        runner.train(method, steps=STEPS, evaluations=STEPS // 2, average=0.6, out=out, **small)
        os._exit(0)
    os.close(writer)
    if deadline is not None:
        os.read(reader, 1)
        time.sleep(random.uniform(0, 0.15))
        os.kill(pid, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == (0 if deadline is None else -signal.SIGKILL)


random.seed(0)
for method in "conditional", "ciddg":
    attempt(method, "straight")
    for deadline in sorted(random.sample(range(STEPS - 5), 20)):
        attempt(method, "killed", deadline)
    attempt(method, "killed")
