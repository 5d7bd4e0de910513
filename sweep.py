"""Runs methods x targets x seeds, with a grid or a search, then prints the table. Other flags go to the methods.

    python sweep.py --dataset pacs --methods conditional unconditional --seeds 0 1 2
    python sweep.py --dataset rotated-mnist --methods ciddg --grid strength=0.3,1,3 lr=1e-3,3e-3
    python sweep.py --dataset pacs --preset frozen --methods erm ciddg --search 20 --seeds 0 1 2 --jobs 2

Finished runs are skipped and unfinished ones resume, so the same command goes on after an interruption.
"""

import argparse
import json
import math
import re
from collections.abc import Sequence
from dataclasses import fields
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from nanodg import SCRIPTS, Error, console, evaluate, runner, settings
from nanodg.compare import comparison, grouping, scores, selection, verdict, workers
from nanodg.compare.jobs import Flags, Job
from nanodg.own import own_data
from nanodg.reports import tables
from nanodg.runs import code_hash, reading, registry
from nanodg.training import loading
from nanodg.training.dataset_base import Dataset

MAX_JOBS = 100_000
Methods = dict[str, tuple[ModuleType, str]]  # the file and the method of each name in --methods


class Target(NamedTuple):
    name: str  # the value of --target; an empty one holds out nothing
    is_helper: bool


# Planning. Every flag is checked here, before any job starts.


def plan(args: argparse.Namespace, other_flags: Sequence[str]) -> list[Job]:
    methods = {name: registry.find(name) for name in args.methods}
    modules = [module for module, _ in methods.values()]
    parser = settings.parser([module.Settings for module in modules], methods=())
    parser.usage = "see sweep.py --help"
    given = settings.parse(parser, modules[0].Settings, other_flags)
    if args.selection != selection.USUAL:  # the other rules may pick any checkpoint
        given["oracle"] = True
    axes = [_grid_axis(item, modules, parser) for item in args.grid]
    if args.search:
        axes.append([{"draw": draw} for draw in range(args.search)])
    seeds = sorted(set(args.seeds))
    shared = settings.from_dict(settings.Shared, settings.only_shared(given))
    dataset = loading.dataset(shared)
    targets = _targets(dataset, args.targets or [None], args.selection == selection.LEAVE_ONE_OUT)
    if args.selection != selection.USUAL and not all(target.name for target in targets):
        raise Error(f"--selection {args.selection} makes a table of the targets; give --targets, or leave it out")
    count = len(modules) * len(targets) * len(seeds) * math.prod(len(axis) for axis in axes)
    if count > MAX_JOBS:
        remedy = "make --grid, --search or --seeds smaller"
        raise Error(f"that is {count:,} jobs, past the limit of {MAX_JOBS:,}; {remedy}")

    points = [_split_for(dataset, targets, modules, args) | given]
    for axis in axes:
        points = [point | values for point in points for values in axis]

    jobs = []
    for seed in seeds:  # seed by seed, so that a sweep cut short leaves a whole table
        for job in _distinct_jobs(methods, points, seed, bool(args.search)):
            for target in targets:
                jobs.append(job._replace(flags=job.flags | {"target": target.name}, is_helper=target.is_helper))
    return jobs


def _split_for(dataset: Dataset, targets: list[Target], modules: list[ModuleType], args: argparse.Namespace) -> Flags:
    """On a user's own data, the held-out site is the estimate, so the other sites can train on all of their images."""
    if not isinstance(dataset, own_data.OwnData) or any(row.split for row in dataset.listed.rows):
        return {}
    if any(target.name in ("", *dataset.only_targets) for target in targets):  # then no site gives an estimate
        return {}
    is_read = args.search or args.reads_validation or any(_reads_validation(module) for module in modules)
    return {"validation": settings.Shared.validation if is_read else 0, "test": 0}


def _reads_validation(module: ModuleType) -> bool:
    """Whether a method's files call run.validation_loss or run.trials. A false alarm only keeps validation data."""
    files = code_hash.files_of(registry.path_of(module))
    return any(re.search(rb"\.(validation_loss|trials)\(", code_hash.LOADED[path]) for path in files)


def _distinct_jobs(methods: Methods, points: list[Flags], seed: int, is_search: bool) -> list[Job]:
    """A job for each method and point. Points that differ only in what a method does not read are one job."""
    by_settings: dict[tuple[str | None, str], Job] = {}
    for name, (module, method) in methods.items():
        for point in points:
            flags = _flags_for(module, method, point | {"seed": seed})
            s, _ = settings.resolve(module, flags | {"method": method})
            if is_search and s.validation == 0:
                raise Error(f"--search picks a draw on validation data, and {method} has none; give --validation 0.1")
            identity = settings.identity(s)
            identity.pop("draw", None)
            key = (module.__file__, json.dumps(identity, sort_keys=True))
            by_settings.setdefault(key, Job(name, registry.script(module), method, flags))
    return list(by_settings.values())


def _flags_for(module: ModuleType, method: str, point: Flags) -> Flags:
    """The flags that this method has, and reads."""
    flags = {name: value for name, value in point.items() if name in _setting_names([module])}
    s, _ = settings.resolve(module, flags | {"method": method})
    unread = settings.unread(module, s)
    return {name: value for name, value in flags.items() if name not in unread}


def _targets(dataset: loading.Dataset, given: list[str | None], with_helpers: bool) -> list[Target]:
    """What the jobs hold out. A helper holds out a target and one of its sources, and serves both as targets."""
    columns = {}
    helpers = {}
    for name in given:
        for target in dataset.targets(name):
            columns[target] = Target(target or "", is_helper=False)
            if target is None or not with_helpers:
                continue
            if len(dataset.sources(target)) < 2:
                raise Error(f"--selection {selection.LEAVE_ONE_OUT} needs two sources or more; leave it out")
            for source in dataset.sources(target):
                both = dataset.joined([*dataset.held_out(target), source])
                helpers[both] = Target(both, is_helper=True)
    # The helpers have the fewest sources. They come first, so that a method with too few is found out at once.
    return [*(helper for name, helper in helpers.items() if name not in columns), *columns.values()]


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


# Before and after the jobs


def _read_own_data(jobs: list[Job]) -> set[str]:
    """Splits the data as the jobs will, so that any question comes once, and first. Returns the fingerprints."""
    if jobs[0].flags.get("dataset", "mnist") in settings.DATASETS:
        return set()
    read = cache(loading.dataset)
    found = set()
    for job in jobs:
        if not job.flags.get("draw") or job is jobs[0]:  # a search's later draws have the same data
            _, s, _ = job.resolve()
            splits = read(settings.only_data(s)).split(s.target or None)
            splits.check()
            found.add(splits.fingerprint)
    return found


def _check_unchanged(jobs: list[Job], folders: list[Path | None], before: set[str]) -> None:
    if not before:
        return
    of_runs = {reading.read_json(folder / "result.json")["fingerprint"] for folder in folders if folder}
    if not before >= of_runs | _read_own_data(jobs):
        raise Error("the images or labels changed during this sweep, so there is no verdict; run the sweep again")


def _with_enough_domains(jobs: list[Job], outcomes: list[workers.Outcome]) -> tuple[list[Job], list[Path | None]]:
    """The jobs and their folders, without the methods that need more sources than there are."""
    pairs = list(zip(jobs, outcomes, strict=True))
    left_out = dict.fromkeys(job.method for job, outcome in pairs if isinstance(outcome, runner.TooFewDomains))
    kept = [(job, outcome) for job, outcome in pairs if job.method not in left_out]
    problem = f"there are too few sites for {console.join(left_out, 30)}, which must have two sites to train on"
    if not kept:
        raise Error(f"{problem}; give --methods erm self-modulated")
    if left_out:
        console.say(f"{problem}; the other methods have run")
    return [job for job, _ in kept], [outcome if isinstance(outcome, Path) else None for _, outcome in kept]


def _cells(jobs: list[Job]) -> set[str]:
    """What these jobs fill in the tables. One draw is enough for that, since others may diverge."""
    return {job._replace(flags=job.flags | {"draw": 0}).command() for job in jobs}


def report(jobs: list[Job], folders: list[Path | None], rule: str) -> None:
    """Prints the table, and the verdict if the table is whole."""
    finished = [(job, folder) for job, folder in zip(jobs, folders, strict=True) if folder]
    is_whole = _cells(jobs) == _cells([job for job, _ in finished])
    found = grouping.read(folder for job, folder in finished if not job.is_helper)
    if not found:
        return
    view = comparison.View(measure="balanced accuracy" if found[0]["own_data"] else None)
    in_table = found
    if is_whole and rule != selection.USUAL:
        view = view._replace(rule=rule)
        in_table = grouping.read(folder for _, folder in finished)  # the helpers choose, and get no table
    asked_for = [job.flags["target"] for job in jobs]
    in_table = [run | {"targets": [name for name in run["targets"] if name in asked_for]} for run in in_table]
    for table in comparison.make_tables(in_table, **view._asdict()):
        print(scores.markdown(table) + "\n")
    if not is_whole:
        return
    for same_data in grouping.group([run for run in found if run["target"] is not None], grouping.task_key):
        lines, take = verdict.of(same_data)
        if lines and rule != selection.USUAL:
            lines.insert(0, f"Without --selection ({grouping.selection_text(same_data, selection.USUAL)}):")
        if take:
            lines += _advice(jobs[folders.index(take["folder"])], take)
        if lines:
            print("\n".join(lines))


def _advice(job: Job, run: grouping.Result) -> list[str]:
    """The final model is trained by the command of its row, with no site held out."""
    flags = {name: value for name, value in job.flags.items() if name != "fresh"}
    lines = []
    if run["preset"] == "frozen":
        kept = [name for name in flags if name in (*settings.DATA, "backbone", "weights", "device", "out")]
        words = settings.words({name: flags[name] for name in kept if name != "image_size"})
        lines.append("Only a head was trained, and fine-tuning often gains more than any method does. To try that:")
        lines.append(console.python_command(SCRIPTS / "sweep.py", [*words, "--methods", job.name]))
    flags |= {"target": "" if "none" in run["targets"] else "none", "out": "final"}
    lines.append(f"Take {tables.method_name(job.method)}. This command trains it as in its row, on all sites:")
    return [*lines, job._replace(flags=flags).command()]


def main(argv: Sequence[str] | None = None) -> None:
    parser = console.parser(__doc__)
    known = ", ".join([*registry.methods(), *registry.EXAMPLES])
    help_text = f"from {known}; or FILE.py, or FILE.py:METHOD, for a method of your own"
    default = ["conditional", "erm"]
    parser.add_argument("--methods", "--method", nargs="+", default=default, metavar="METHOD", help=help_text)
    parser.add_argument("--targets", "--target", nargs="+", help="A+B holds out two at once (default: each in turn)")
    parser.add_argument("--seeds", "--seed", nargs="+", type=int, default=[0])
    parser.add_argument("--grid", nargs="+", action="extend", default=[], metavar="NAME=A,B", help="values to try")
    parser.add_argument("--search", type=int, metavar="N", help="draw N settings for each seed, the defaults first")
    help_text = "make the runs that this rule needs, and print its table"
    parser.add_argument("--selection", choices=evaluate.RULES, help=help_text)
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="how many jobs share each device")
    parser.add_argument("--print", action="store_true", help="print one shell command for each job, and run nothing")
    args, other_flags = parser.parse_known_args(argv)
    for flag, count in ("--search", args.search), ("--jobs", args.jobs):
        if count is not None and not 1 <= count <= MAX_JOBS:
            raise Error(f"{flag} is {count}; give a number from 1 to {MAX_JOBS:,}")
    args.reads_validation = args.selection in (selection.USUAL, "validation-loss")  # only if the user names the rule
    args.selection = args.selection or selection.USUAL
    with console.quiet():
        _sweep(args, other_flags)


def _sweep(args: argparse.Namespace, other_flags: Sequence[str]) -> None:
    jobs = plan(args, other_flags)
    if args.print:
        print("\n".join(job.command() for job in jobs))
        return

    fingerprints = _read_own_data(jobs)
    slots = workers.device_slots(jobs[0].flags.get("device", "auto"), min(args.jobs, len(jobs)))
    outcomes = workers.run_all(jobs, slots, is_fresh=jobs[0].flags.get("fresh", False))
    jobs, folders = _with_enough_domains(jobs, outcomes)
    _check_unchanged(jobs, folders, fingerprints)
    report(jobs, folders, args.selection)
    failed = [job.command() for job, folder in zip(jobs, folders, strict=True) if folder is None]
    if failed:
        raise Error(f"{len(failed)} of {len(jobs)} jobs failed; their messages are above:\n  " + "\n  ".join(failed))


if __name__ == "__main__":
    with console.command():
        main()
