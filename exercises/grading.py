"""Runs the checks on a student's files. They run in another process, so that an endless loop can be stopped."""

import multiprocessing
import os
import sys
import traceback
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


def check(exercise: checks.Exercise, source: str, path: str) -> Outcome:
    """Runs the source of one file, and then the exercise's check on it."""
    module = ModuleType("student")
    sys.modules["student"] = module  # dataclasses look their module up there
    torch.manual_seed(0)
    try:
        exec(compile(source, path, "exec"), vars(module))
        exercise.check(module)
    except checks.Wrong as wrong:
        return Outcome("wrong", str(wrong))
    except NotImplementedError:
        return Outcome("not started")
    except (Exception, SystemExit) as error:
        problem = f"{type(error).__name__}: {console.reason(error)}"
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        if frames:
            problem += f" (line {frames[-1].lineno})"
        return Outcome("error", problem)
    return Outcome("passed")


def _check_from(first: int, folder: Path, sender: Connection) -> None:
    """In the other process: sends a signal that it has started, and then each exercise's outcome."""
    os.dup2(2, 1)  # what the student prints goes to standard error
    sender.send(None)
    for exercise in checks.EXERCISES[first:]:
        path = folder / f"{exercise.file}.py"
        if path.is_file():
            sender.send(check(exercise, path.read_text("utf-8-sig", "replace"), str(path)))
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
        try:
            while len(outcomes) < len(checks.EXERCISES):
                if not receiver.poll(SECONDS):
                    outcomes.append(Outcome("timed out", f"no answer after {SECONDS:g} seconds"))
                    break
                outcomes.append(receiver.recv())
        except (EOFError, BrokenPipeError):
            outcomes.append(Outcome("error", "it ended Python"))
        finally:
            process.kill()
            process.join()
    return outcomes
