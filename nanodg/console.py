"""The command line: parsers, notes, progress bars and errors. Only results go to standard output."""

import argparse
import io
import math
import os
import re
import shlex
import subprocess
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from nanodg import PACKAGE, Error

DEVICE_HELP = "cuda, cuda:N, mps or cpu (default: the first of these that is available)"
COLUMNS_HELP = "a label file's columns, such as path=image_id class=dx domain=site group=patient (default: by name)"
PIXEL_RANGE_HELP = "LOW HIGH: black and white in 16-bit or float images; or 'each' or 'type' (default: the sources')"
SKIP_HELP = "leave out the files and folders with these names, such as '*_mask.png'; --skip= keeps even masks"
SKIP_BAD_ROWS_HELP = "go on without a label file's rows that have empty cells, missing images or contradictions"
GROUPS_PER_DOMAIN_HELP = "each domain names its own groups, so patient 1 of one site is not patient 1 of another"
FLAGS_WITH_LISTS = ("--columns", "--skip", "--exclude", "--pixel-range")
Flags = dict[str, list[str]]
_is_quiet = False
_said: set[str] = set()


class Offer(NamedTuple):
    """One way to go on. Its flags replace those of the same names."""

    meaning: str
    flags: Flags


class Ask(Error):
    """The input is ambiguous. A script prints its whole command with each offer filled in, the likeliest first."""

    def __init__(self, problem: str, offers: list[Offer]) -> None:
        super().__init__(problem, offers)
        self.problem = problem
        self.offers = offers

    def __str__(self) -> str:
        return self.with_command([])

    def with_command(self, words: list[str]) -> str:
        lines = [self.problem]
        for offer in self.offers:
            lines.append(" ".join(offer.meaning.split()) + ":")
            lines.append("  " + quoted(with_flags(words, offer.flags)))
        return "\n".join(lines)


def with_flags(words: list[str], flags: Flags) -> list[str]:
    """A command's words, with these flags in place of its own."""
    for flag, values in flags.items():
        if flag == "--dataset" and any(word.partition("=")[0] == "--on" for word in words):
            flag = "--on"
        words = _without(words, flag, takes_a_value=bool(values)) + flag_words(flag, values)
    return words


def _without(words: list[str], flag: str, takes_a_value: bool) -> list[str]:
    kept = []
    is_its_value = False
    for word in words:
        if word.startswith("--"):
            is_its_value = word == flag and takes_a_value
            if word.partition("=")[0] != flag:
                kept.append(word)
        elif is_its_value:
            is_its_value = flag in FLAGS_WITH_LISTS  # then the next word may be one too
        else:
            kept.append(word)
    return kept


def flag_words(flag: str, values: list[str]) -> list[str]:
    """As they are typed. On its own, an empty value is lost by some shells, and -x would be taken for a flag."""
    if len(values) == 1 and values[0][:1] in ("", "-"):
        return [f"{flag}={values[0]}"]
    return [flag, *values]


def quoted(words: list[str]) -> str:
    """A command, as this system's shell reads it."""
    return " ".join(map(_quoted_for_windows, words)) if os.name == "nt" else shlex.join(words)


def _quoted_for_windows(word: str) -> str:
    """list2cmdline quotes only for spaces, but the shell also acts on characters such as & and (."""
    if re.fullmatch(r"[\w+=:./\\-]+", word):
        return word
    return '"' + subprocess.list2cmdline([f" {word}"]).removeprefix('" ')


def python_command(script: Path, words: list[str]) -> str:
    """The command that runs this script, for the user to paste."""
    if script.parent == PACKAGE:  # nanoDG is installed, and this is one of its scripts
        start = ["-m", f"nanodg.{script.stem}"]
    elif script.is_relative_to(Path.cwd()):
        start = [str(script.relative_to(Path.cwd()))]
    else:
        start = [str(script)]
    return quoted([sys.orig_argv[0], *start, *words])


def _this_command() -> list[str]:
    module = getattr(sys.modules["__main__"], "__spec__", None)  # it is set by `python -m`
    script = ["-m", module.name] if module else sys.argv[:1]
    return [sys.orig_argv[0], *script, *sys.argv[1:]]


def parser(description: str | None, **options: Any) -> argparse.ArgumentParser:
    """A script's parser. Flags may not be abbreviated, since a new flag would break the abbreviation."""
    formatter = partial(argparse.RawDescriptionHelpFormatter, max_help_position=30)
    return argparse.ArgumentParser(description=description, formatter_class=formatter, allow_abbrev=False, **options)


@contextmanager
def command() -> Iterator[None]:
    """Wraps a script, so that bad input ends in one short message and a non-zero exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe defaults to an encoding that lacks most letters
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        yield
    except BrokenPipeError:  # the reader, such as `head`, has stopped reading
        sys.stdout = io.StringIO()
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
    except Ask as question:
        sys.exit(f"error: {question.with_command(_this_command())}")
    except Exception as error:
        if is_out_of_memory(error):
            remedy = "close other programs. To train, lower --batch-size or --image-size, or give a smaller --backbone"
            sys.exit(f"error: out of memory; {remedy}")
        if isinstance(error, Error) or (isinstance(error, OSError) and not _is_from_a_method(error)):
            sys.exit(f"error: {error}")
        raise


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether this error, or one that caused it, is a lack of memory. Each library has its own words for that."""
    if error is None:
        return False
    words = "out of memory|allocate memory|not enough memory|bad_alloc|can't start new thread"
    is_reported = not isinstance(error, Error) and re.search(words, str(error)) is not None
    return isinstance(error, MemoryError) or is_reported or is_out_of_memory(error.__cause__)


def _is_from_a_method(error: Exception) -> bool:
    """Whether a method's own code raised it, and not the package. Then its author needs the traceback."""
    modules = [frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__)]
    known = [names for names in modules if "METHODS" in names or names.get("__name__", "").startswith("nanodg.")]
    return bool(known) and "METHODS" in known[-1]


def is_main_process() -> bool:
    """Under torchrun, only the first process prints."""
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    """Prints a note on standard error."""
    if is_main_process() and text not in _said:
        tqdm.write(text, file=sys.stderr)
    if _is_quiet:
        _said.add(text)


def detail(text: str) -> None:
    """Prints a note about one run, unless that is one of a sweep's many."""
    if not _is_quiet:
        say(text)


@contextmanager
def quiet(already_said: Iterable[str] = ()) -> Iterator[None]:
    """In this block, no details are printed, and each other note only once."""
    global _is_quiet
    _is_quiet = True
    _said.update(already_said)
    try:
        yield
    finally:
        _is_quiet = False
        _said.clear()


def said() -> list[str]:
    """The notes of the present `quiet` block, for a worker that should not repeat them."""
    return list(_said)


def reason(error: BaseException) -> str:
    """Another library's error, in one line."""
    lines = str(error).strip().splitlines()
    return lines[0][:500] if lines else type(error).__name__


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def join(names: Iterable[object], limit: int = 10) -> str:
    """The names with commas between them, cut short for a message."""
    texts = [str(name) for name in names]
    joined = ", ".join(texts[:limit])
    if len(texts) > limit:
        joined += f" and {len(texts) - limit} more"
    return joined


class _Log:
    """Stands in for a terminal, and writes each state of a progress bar as a plain line."""

    def write(self, text: str) -> None:
        if text.strip():
            detail(text.strip())

    def flush(self) -> None:
        sys.stderr.flush()


def progress(label: str, total: int | None, done: int = 0, unit: str = "it") -> "tqdm[Any]":
    """A progress bar. The time left comes from the mean speed, which one slow step does not throw."""
    options: dict[str, Any] = dict(unit=unit, unit_scale=unit == "B", smoothing=0, leave=False, delay=2)
    if not sys.stderr.isatty():  # a log gets one line every 10 seconds
        line = "{desc}: {n_fmt}/{total_fmt}, {remaining} left{postfix}" if total else "{desc}: {n_fmt}"
        options.update(file=_Log(), bar_format=line, position=0)
        options.update(mininterval=10, maxinterval=math.inf, miniters=1)
    return tqdm(desc=label, total=total, initial=done, disable=not is_main_process(), **options)
