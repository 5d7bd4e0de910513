"""Kills two runs at ten random moments each. It forks for each try, so that nothing is imported twice."""

import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tqdm import tqdm

from nanodg import runner, supervisor
from nanodg.reports import plots
from nanodg.runs import live_code

STEPS = 70


def train(method, out):
    small = dict(dataset="rotated-digits", target="90", image_size=8, batch_size=8, device="cpu")
    runner.train(method, steps=STEPS, evaluations=STEPS // 4, oracle=False, average=0.6, out=out, **small)


def kill(method, deadline):
    """From step `deadline` on, a timer may kill the run at any moment; 4 steps later it waits to be killed."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        prepare = supervisor.Supervisor.before_batch

        def watched(run, step):
            if step >= deadline:
                os.write(writer, b"!")
                time.sleep(60 * (step >= deadline + 4))
            prepare(run, step)

        supervisor.Supervisor.before_batch = watched
        train(method, "killed")
        os._exit(0)
    os.close(writer)
    os.read(reader, 1)
    time.sleep(random.uniform(0, 0.15))
    os.kill(pid, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL


plots.curves = lambda *_: b""
live_code.differences = lambda *_: []
tqdm.monitor_interval = 0  # a thread does not survive a fork
tqdm.set_lock(threading.RLock())  # its own lock is shared between forks, and a killed one may hold it for good
supervisor.CHECKPOINT_SECONDS = 0.01  # so that kills fall inside checkpoints too
random.seed(0)
for method in "conditional", "ciddg":
    train(method, "straight")
    for deadline in sorted(random.sample(range(STEPS - 5), 10)):
        kill(method, deadline)
    train(method, "killed")
