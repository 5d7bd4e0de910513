"""The command line: parsers, notes, progress bars and errors. Only results go to standard output."""

import argparse
import io
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from nanodg import Error

DEVICE_HELP = "cuda, cuda:N, mps or cpu (default: the first of these that is available)"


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
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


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


class _LogStream:
    """Where a progress bar writes when there is no terminal: it prints one plain line every 15 seconds."""

    def __init__(self) -> None:
        self.next_time = time.monotonic() + 2

    def write(self, text: str) -> None:
        if text.strip() and time.monotonic() > self.next_time:
            self.next_time = time.monotonic() + 15
            say(text.strip())

    def flush(self) -> None:
        pass


def progress(label: str, total: int | None, done: int = 0, unit: str = "it") -> "tqdm[Any]":
    """A progress bar with the time left."""
    options: dict[str, Any] = {"file": sys.stderr}
    if not sys.stderr.isatty():
        options["file"] = _LogStream()
        options["bar_format"] = "{desc}: {n_fmt}"
        if total:
            options["bar_format"] += "/{total_fmt}, {remaining} left{postfix}"
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        unit_scale=unit == "B",
        leave=False,
        disable=not is_main_process(),
        **options,
    )
