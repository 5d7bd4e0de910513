"""The command line: parsers, notes, progress bars and errors. Only results go to standard output."""

import argparse
import io
import math
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from tqdm import tqdm

from nanodg import Error

DEVICE_HELP = "cuda, cuda:N, mps or cpu (default: the first of these that is available)"
COLUMNS_HELP = "a label file's columns, such as path=image_id class=dx domain=site group=patient (default: by name)"
PIXEL_RANGE_HELP = "LOW HIGH: black and white in 16-bit or float images, or 'each' for its own (default: the sources')"


def parser(description: str | None, **options: Any) -> argparse.ArgumentParser:
    """A script's parser. Flags may not be abbreviated, since a new flag would break the abbreviation."""
    formatter = argparse.RawDescriptionHelpFormatter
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
    if is_main_process():
        tqdm.write(text, file=sys.stderr)


def reason(error: BaseException) -> str:
    """Another library's error, in one line."""
    lines = str(error).strip().splitlines()
    return lines[0][:500] if lines else type(error).__name__


def join(names: Iterable[object], limit: int = 10) -> str:
    """The names with commas between them, cut short for a message."""
    texts = [str(name) for name in names]
    joined = ", ".join(texts[:limit])
    if len(texts) > limit:
        joined += f" and {len(texts) - limit} more"
    return joined


def progress(label: str, total: int | None, done: int = 0, unit: str = "it") -> "tqdm[Any]":
    """A progress bar. The time left comes from the mean speed, which one slow step does not throw."""
    options: dict[str, Any] = dict(unit=unit, unit_scale=unit == "B", smoothing=0, leave=False, delay=2)
    if not sys.stderr.isatty():  # a log gets one plain line every 10 seconds
        log = SimpleNamespace(write=lambda text: say(text.strip()) if text.strip() else None, flush=sys.stderr.flush)
        line = "{desc}: {n_fmt}" + ("/{total_fmt}, {remaining} left{postfix}" if total else "")
        options |= dict(file=log, bar_format=line, mininterval=10, maxinterval=math.inf, miniters=1, position=0)
    return tqdm(desc=label, total=total, initial=done, disable=not is_main_process(), **options)
