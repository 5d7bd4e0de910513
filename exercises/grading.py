"""Runs the checks on a student's files. They run in another process, so that an endless loop can be stopped."""

import multiprocessing
import os
import random
import re
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import checks
import torch

from nanodg import console

SECONDS = 20.0  # for each exercise; a right answer takes well under one


class Outcome(NamedTuple):
    status: str  # "passed", "wrong", "not started", "error", "timed out" or "missing"
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.status}: {self.detail}" if self.detail else self.status


class Definition(NamedTuple):
    """A line that starts with def, class or a decorator."""

    line: int  # counted from 0
    indent: str
    function: str | None


def _definitions(lines: list[str]) -> list[Definition]:
    """They are found in the text, since a file with a syntax error cannot be parsed."""
    found = []
    for k, line in enumerate(lines):
        match = re.match(r"( *)(?:def (\w+)|class |@)", line)
        if match:
            found.append(Definition(k, indent=match[1], function=match[2]))
    return found


def _with_errors_confined(source: str, path: str) -> str:
    """The source, in which each exercise's function that has a syntax error raises that error when it is called."""
    try:
        compile(source, path, "exec", dont_inherit=True)
        return source
    except SyntaxError as error:
        lines = source.split("\n")
        above = _definitions(lines[: error.lineno])
        if not above:
            raise
        broken = above[-1]
        blanks = [exercise.function.split(".")[-1] for exercise in checks.EXERCISES]
        is_replaced_already = "raise SyntaxError" in lines[broken.line]
        if broken.function not in blanks or is_replaced_already:
            raise
        later = [other for other in _definitions(lines) if other.line > broken.line]
        end = next((other.line for other in later if len(other.indent) <= len(broken.indent)), len(lines))
        problem = f"{error.msg}, on line {error.lineno}"
        lines[broken.line : end] = [""] * (end - broken.line)  # the lines below keep their numbers
        lines[broken.line] = f"{broken.indent}def {broken.function}(*_): raise SyntaxError({problem!r})"
        return _with_errors_confined("\n".join(lines), path)


def check(exercise: checks.Exercise, source: str, path: str, on_load: Callable[[], None] = lambda: None) -> Outcome:
    """Runs the source of one file, and then the exercise's check on it."""
    module = ModuleType("student")
    sys.modules["student"] = module  # dataclasses look their module up there
    try:
        exec(compile(_with_errors_confined(source, path), path, "exec"), vars(module))
        on_load()
        torch.manual_seed(0)
        random.seed(0)
        exercise.check(module)
    except checks.Wrong as wrong:
        is_blank = "return" in exercise.blank and "".join(exercise.blank.split()) in "".join(source.split())
        return Outcome("not started") if is_blank else Outcome("wrong", str(wrong))
    except NotImplementedError:
        return Outcome("not started")
    except (Exception, SystemExit) as error:
        problem = f"{type(error).__name__}: {console.reason(error)}"
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        if frames and not isinstance(error, SyntaxError):
            problem += f" (line {frames[-1].lineno})"
        return Outcome("error", problem)
    return Outcome("passed")


def _check_from(first: int, folder: Path, sender: Connection) -> None:
    """In the other process: sends None when it has started or has loaded a file, and each exercise's outcome."""
    os.dup2(2, 1)  # what the student prints goes to standard error
    sender.send(None)
    for exercise in checks.EXERCISES[first:]:
        path = folder / f"{exercise.file}.py"
        if path.is_file():
            sender.send(check(exercise, path.read_text("utf-8-sig", "replace"), str(path), lambda: sender.send(None)))
        else:
            sender.send(Outcome("missing", f"there is no {path.name}"))


def check_all(folder: Path) -> list[Outcome]:
    context = multiprocessing.get_context("spawn")
    outcomes: list[Outcome] = []
    while len(outcomes) < len(checks.EXERCISES):  # after a process has hung or died, a new one goes on
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_check_from, args=(len(outcomes), folder, sender), daemon=True)
        process.start()
        sender.close()
        receiver.recv()  # so that importing torch does not count against the student
        is_loaded = False  # the file of the exercise that is being checked
        try:
            while len(outcomes) < len(checks.EXERCISES):
                if not receiver.poll(SECONDS):
                    outcomes += _cost(Outcome("timed out", f"no answer after {SECONDS:g} seconds"), outcomes, is_loaded)
                    break
                message = receiver.recv()
                is_loaded = message is None
                if message is not None:
                    outcomes.append(message)
        except (EOFError, BrokenPipeError):
            outcomes += _cost(Outcome("error", "it ended Python"), outcomes, is_loaded)
        finally:
            process.kill()
            process.join()
    return outcomes


def _cost(outcome: Outcome, so_far: list[Outcome], is_loaded: bool) -> list[Outcome]:
    """A fault in an answer costs its exercise. One at a file's top level costs all the exercises of that file."""
    remaining = checks.EXERCISES[len(so_far) :]
    return [outcome] * (1 if is_loaded else sum(exercise.file == remaining[0].file for exercise in remaining))
