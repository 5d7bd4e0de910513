"""Runs a sweep's jobs. A worker is a process that takes one job after another, so Python starts only once.

A job that fails ends its process, and the next job gets a new one.
"""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from tqdm import tqdm

from nanodg import console, runner
from nanodg.compare.jobs import Job
from nanodg.training import devices

Outcome = Path | runner.TooFewDomains | None  # a job's run folder, or why it cannot run, or None if it has failed


def serve(device: str, threads: int, connection: Connection, said: list[str]) -> None:
    """Runs in a worker's process. For each job that it receives, it sends the run's folder back."""
    tqdm.set_lock(threading.RLock())  # its own lock is a semaphore, which outlives a worker that is killed
    torch.set_num_threads(threads)
    os.environ["OMP_NUM_THREADS"] = str(threads)  # for SciPy
    with console.command(), console.quiet(said):
        while True:
            try:
                job = connection.recv()
            except EOFError:  # the sweep has ended
                return
            try:
                connection.send(job.train(device))
            except runner.TooFewDomains as refusal:
                connection.send(refusal)


class Worker:
    def __init__(self, device: str, threads: int) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.connection, its_end = context.Pipe()
        self.process = context.Process(target=serve, args=(device, threads, its_end, console.said()))
        self.process.start()
        its_end.close()

    def run(self, job: Job) -> Outcome:
        """None if the process has ended."""
        try:
            self.connection.send(job)
            return self.connection.recv()
        except (EOFError, ConnectionError):
            return None

    def close(self) -> int:
        """Waits for the process. Returns its exit status, or minus the signal that killed it."""
        self.connection.close()
        self.process.join()
        return self.process.exitcode or 0


def device_slots(device: str, jobs_each: int = 1) -> list[str]:
    """The device of each worker. Every GPU is used, unless --device names one."""
    if devices.pick(device).type == "cuda" and ":" not in device:
        return [f"cuda:{number}" for number in devices.gpus()] * jobs_each
    return [device] * jobs_each


class Queue:
    """Hands the jobs to the devices, and collects each one's outcome."""

    def __init__(self, jobs: Sequence[Job], threads: int) -> None:
        self.threads = threads  # of each worker
        self.jobs = jobs
        self.outcomes: list[Outcome] = [None] * len(jobs)
        self.waiting = deque(range(len(jobs)))
        self.refused: set[str] = set()  # the methods that need more sources, whose other jobs are skipped
        self.stopped_by = 0  # the number of a signal

    def stop(self, number: int, frame: object) -> None:
        self.stopped_by = self.stopped_by or number
        self.waiting.clear()
        if os.name == "posix":  # Windows sends Ctrl-C to the jobs itself
            for process in multiprocessing.active_children():
                process.terminate()  # the job saves before it exits

    def _next(self) -> int | None:
        try:
            return self.waiting.popleft()
        except IndexError:
            return None

    def work_on(self, device: str) -> None:
        worker = None
        for number in iter(self._next, None):
            if self.jobs[number].name in self.refused:
                continue
            console.say(f"job {number + 1} of {len(self.jobs)}: {console.quoted(self.jobs[number].words())}")
            worker = worker or Worker(device, self.threads)
            if self.stopped_by:  # the signal came while the worker was starting
                break
            self.outcomes[number] = worker.run(self.jobs[number])
            if isinstance(self.outcomes[number], runner.TooFewDomains):
                self.refused.add(self.jobs[number].name)
            if self.outcomes[number] is None:
                status = worker.close()
                worker = None
                if status == 128 + signal.SIGINT:  # on Windows, the sweep's own handler may run only after all jobs
                    self.stop(signal.SIGINT, None)
                if status < 0 and not self.stopped_by:
                    cause = signal.Signals(-status).name
                    console.say(f"job {number + 1} was killed by {cause}; SIGKILL usually means too little memory")
        if worker:
            worker.close()


def run_all(jobs: Sequence[Job], slots: list[str], is_fresh: bool = False) -> list[Outcome]:
    """Returns each job's outcome. The workers share the CPU's threads."""
    queue = Queue(jobs, max(1, torch.get_num_threads() // len(slots)))
    handlers = {number: signal.signal(number, queue.stop) for number in (signal.SIGINT, signal.SIGTERM)}
    with ThreadPoolExecutor(len(slots)) as threads:
        list(threads.map(queue.work_on, slots))
    for number, handler in handlers.items():
        signal.signal(number, handler)
    if queue.stopped_by:  # under --fresh, the jobs that were not reached still have their old results
        console.say(f"stopped; the same command {'starts all jobs again' if is_fresh else 'goes on from here'}")
        raise SystemExit(128 + queue.stopped_by)
    return queue.outcomes
