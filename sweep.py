"""Runs methods x targets x seeds, and a grid over any setting, then prints the table. Other flags go to the methods.

    python sweep.py --dataset pacs --methods conditional unconditional --seeds 0 1 2
    python sweep.py --dataset rotated-mnist --methods ciddg --grid strength=0.3,1,3 lr=1e-3,3e-3

Finished runs are skipped and unfinished ones resume, so the same command goes on after an interruption.
"""

import argparse
import json
import math
import multiprocessing
import os
import shlex
import signal
import sys
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from nanodg import Error, console, runner, settings
from nanodg.reports import comparison, grouping, tables, verdict
from nanodg.runs import registry
from nanodg.training import devices, loading

MAX_JOBS = 100_000
Flags = dict[str, Any]


class Job(NamedTuple):
    """One run: a method, a target, a seed and a point of the grid."""

    name: str  # as it was given to --methods
    script: list[str]  # what follows `python` in its command
    method: str
    flags: Flags

    def words(self) -> list[str]:
        """The flags as they are typed."""
        words = ["--method", self.method]
        for name, value in self.flags.items():
            flag = settings.flag(name)
            if isinstance(value, bool):
                words.append(flag if value else settings.flag(f"no_{name}"))
                continue
            words += console.flag_words(flag, value if isinstance(value, list) else [str(value)])
        return words

    def command(self) -> str:
        return shlex.join([sys.executable, *self.script, *self.words()])


# Planning. Every flag is checked here, before any job starts.


def plan(args: argparse.Namespace, other_flags: Sequence[str]) -> list[Job]:
    methods = {name: registry.find(name) for name in args.methods}
    modules = [module for module, _ in methods.values()]
    parser = settings.parser([module.Settings for module in modules], methods=())
    parser.usage = "see sweep.py --help"
    given = settings.parse(parser, modules[0].Settings, other_flags)
    axes = [_grid_axis(item, modules, parser) for item in args.grid]

    sources_of = _sources(settings.from_dict(settings.Shared, settings.only_shared(given)), args.targets or [None])
    count = len(modules) * len(sources_of) * len(args.seeds) * math.prod(len(axis) for axis in axes)
    if count > MAX_JOBS:
        raise Error(f"that is {count:,} jobs, past the limit of {MAX_JOBS:,}; make --grid or --seeds smaller")

    recipes = {}  # by their settings, since points of the grid are the same to a method that lacks that setting
    left_out = []
    for name, (module, method) in methods.items():
        for point in product(*axes):
            flags = dict(given)
            for values in point:
                flags.update(values)
            flags = {key: value for key, value in flags.items() if key in _setting_names([module])}
            for seed in min(args.seeds), max(args.seeds):
                s = settings.resolve(module, {**flags, "method": method, "seed": seed})
            if max(sources_of.values()) < 2 and runner.needs_domains(module, s):
                left_out.append(method)
                break
            key = (module.__file__, json.dumps(settings.identity(s), sort_keys=True))
            recipes[key] = Job(name, registry.script(module), method, flags)
    if left_out:
        problem = f"{console.join(left_out, 30)}, which must have two sites to train on, and a third to hold out"
        if not recipes:
            raise Error(f"there are too few sites for {problem}; give --methods unconditional self-modulated")
        console.say(f"there are too few sites for {problem}; the other methods run")

    jobs = []
    for seed in sorted(set(args.seeds)):  # seed by seed, so that a sweep cut short leaves a whole table
        for job in recipes.values():
            for target in sources_of:
                jobs.append(job._replace(flags={**job.flags, "target": target, "seed": seed}))
    return jobs


def _sources(s: settings.Shared, given: list[str | None]) -> dict[str, int]:
    """The value of --target for each column of the table, and its number of sources. An empty one holds out nothing."""
    sources_of = {}
    for name in given:
        one = replace(s, target=name)
        domains = loading.domain_names(one)
        for target in loading.targets(one, domains):
            sources_of[target or ""] = len(loading.source_names(one, domains, target))
    return sources_of


def _setting_names(modules: list[ModuleType]) -> set[str]:
    return {f.name for module in modules for f in fields(module.Settings)}


def _grid_axis(item: str, modules: list[ModuleType], parser: argparse.ArgumentParser) -> list[Flags]:
    """From NAME=A,B to [{NAME: A}, {NAME: B}]. For a setting that takes a list, A+B is one value."""
    name, equals, values = item.lstrip("-").partition("=")
    name = name.replace("-", "_")
    if not equals or name not in _setting_names(modules) or name in ("method", "target", "seed", "dataset"):
        raise Error(f"--grid {item}: give NAME=A,B for a setting of these methods, such as lr=1e-3,1e-4")
    default = next(getattr(module.Settings, name) for module in modules if hasattr(module.Settings, name))
    switches = {"true": settings.flag(name), "false": settings.flag(f"no_{name}")}
    axis = []
    for value in values.split(","):
        if isinstance(default, tuple):
            words = [settings.flag(name), *value.split("+")]
        elif isinstance(default, bool) and value.lower() in switches:
            words = [switches[value.lower()]]
        else:
            words = [f"{settings.flag(name)}={value}"]
        axis.append(vars(parser.parse_args(words)))
    return axis


# Running. Each device has a process that takes one job after another, so Python starts only once.
# A job that fails ends its process, and the next job gets a new one.


def serve(device: str, connection: Connection) -> None:
    """Runs in a worker's process. For each job that it receives, it sends the run's folder back."""
    console.be_quiet()
    with console.command():
        while True:
            try:
                job = connection.recv()
            except EOFError:  # the sweep has ended
                return
            folders = runner.train(job.name, **{**job.flags, "device": device})
            connection.send(folders[0])


class Worker:
    def __init__(self, device: str) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.connection, its_end = context.Pipe()
        self.process = context.Process(target=serve, args=(device, its_end))
        self.process.start()
        its_end.close()

    def run(self, job: Job) -> Path | None:
        """The run's folder, or None if the process has ended."""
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


def device_slots(device: str) -> list[str]:
    """The devices that each take one job at a time: every GPU, unless --device names one."""
    if devices.pick(device).type == "cuda" and ":" not in device:
        return [f"cuda:{number}" for number in devices.gpus()]
    return [device]


class Queue:
    """Hands the jobs to the devices, and collects each one's run folder. That is None if the job has failed."""

    def __init__(self, jobs: list[Job]) -> None:
        self.jobs = jobs
        self.folders: list[Path | None] = [None] * len(jobs)
        self.waiting = deque(range(len(jobs)))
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
            console.say(f"job {number + 1} of {len(self.jobs)}: {shlex.join(self.jobs[number].words())}")
            worker = worker or Worker(device)
            if self.stopped_by:  # the signal came while the worker was starting
                break
            self.folders[number] = worker.run(self.jobs[number])
            if self.folders[number] is None:
                status = worker.close()
                worker = None
                if status == 128 + signal.SIGINT:  # on Windows, the sweep's own handler may run only after all jobs
                    self.stop(signal.SIGINT, None)
                if status < 0 and not self.stopped_by:
                    cause = signal.Signals(-status).name
                    console.say(f"job {number + 1} was killed by {cause}; SIGKILL usually means too little memory")
        if worker:
            worker.close()


def run_all(jobs: list[Job], slots: list[str]) -> list[Path | None]:
    """Returns each job's run folder, or None if it failed."""
    queue = Queue(jobs)
    handlers = {number: signal.signal(number, queue.stop) for number in (signal.SIGINT, signal.SIGTERM)}
    with ThreadPoolExecutor(len(slots)) as threads:
        list(threads.map(queue.work_on, slots))
    for number, handler in handlers.items():
        signal.signal(number, handler)
    if queue.stopped_by:
        is_fresh = jobs[0].flags.get("fresh")  # then the jobs that were not reached still have their old results
        console.say(f"stopped; the same command {'starts all jobs again' if is_fresh else 'goes on from here'}")
        raise SystemExit(128 + queue.stopped_by)
    return queue.folders


def _advice(job: Job, sites: list[str]) -> str:
    """The command that trains this job's method and settings on all sites."""
    flags = {name: value for name, value in job.flags.items() if name not in ("seed", "fresh")}
    no_target = "" if "none" in sites else "none"
    job = job._replace(flags=flags | {"target": no_target, "out": "final"})
    return f"Take {job.method}. To train it on all sites: {job.command()}"


def report(jobs: list[Job], folders: list[Path | None], has_grid: bool) -> None:
    """Prints the tables, and the verdict if every job has finished."""
    found = grouping.read(folder for folder in folders if folder)
    made = comparison.make_tables(found)
    if has_grid:  # after every point of the grid, the points that source validation data chooses
        made += comparison.make_tables(found, choose=True)
    for table in made:
        print(tables.markdown(table) + "\n")
    if None in folders:
        return
    for same_data in grouping.group([run for run in found if run["target"] is not None], grouping.data_key):
        lines, take = verdict.of(same_data)
        if take:
            lines.append(_advice(jobs[folders.index(take["folder"])], take["targets"]))
        print("\n".join(lines))


def main(argv: Sequence[str] | None = None) -> None:
    parser = console.parser(__doc__)
    known = ", ".join([*registry.methods(), *registry.EXAMPLES])
    help_text = f"from {known}; or FILE.py, or FILE.py:METHOD, for a method of your own"
    default = ["conditional", "unconditional"]
    parser.add_argument("--methods", "--method", nargs="+", default=default, metavar="METHOD", help=help_text)
    parser.add_argument("--targets", "--target", nargs="+", help="default: each domain in turn")
    parser.add_argument("--seeds", "--seed", nargs="+", type=int, default=[0])
    parser.add_argument("--grid", nargs="+", action="extend", default=[], metavar="NAME=A,B", help="values to try")
    parser.add_argument("--print", action="store_true", help="print one shell command for each job, and run nothing")
    args, other_flags = parser.parse_known_args(argv)
    jobs = plan(args, other_flags)
    if args.print:
        print("\n".join(job.command() for job in jobs))
        return

    folders = run_all(jobs, device_slots(jobs[0].flags.get("device", "auto")))
    report(jobs, folders, has_grid=bool(args.grid))
    failed = [job.command() for job, folder in zip(jobs, folders, strict=True) if folder is None]
    if failed:
        raise Error(f"{len(failed)} of {len(jobs)} jobs failed; their messages are above:\n  " + "\n  ".join(failed))


if __name__ == "__main__":
    with console.command():
        main()
