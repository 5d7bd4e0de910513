"""Writing files safely: all or nothing, and one process at a time."""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from nanodg import Error, console

PATIENCE = 10.0  # seconds to wait for another program to let go of a file


class InUse(Error):
    """Another program holds a file open. On Windows, it can then be neither renamed nor deleted."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is open in another program, or is protected. "
            "Nothing saved is lost; close that program, and run the same command again"
        )
        self.path = path


def _patiently(action: Callable[[], None], path: Path) -> None:
    """A virus scanner opens each new file for a moment, so a refusal is worth another try."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return action()
        except PermissionError as error:
            if time.monotonic() > deadline:
                raise InUse(path) from error
            time.sleep(0.05)


def replace(source: Path, target: Path) -> None:
    _patiently(lambda: os.replace(source, target), target)


def delete(path: Path) -> None:
    _patiently(lambda: path.unlink(missing_ok=True), path)


def write(path: Path, *chunks: bytes, backup: Path | None = None) -> None:
    """Writes a temporary file, then renames it. The file that it replaces moves to `backup`."""
    temporary = _beside(path, "part")
    try:
        with temporary.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        temporary.unlink(missing_ok=True)
        raise Error(
            f"cannot write {path}: {error.strerror}. Nothing saved is lost; fix that, and run the same command again"
        ) from error
    if backup and path.exists():
        replace(path, backup)
    replace(temporary, path)


def write_json(path: Path, value: Any) -> None:
    write(path, json.dumps(value, indent=1).encode() + b"\n")


@contextmanager
def lock(path: Path, refusal: str | None = None) -> Iterator[None]:
    """Waits until no other job is making `path`, or stops with the refusal. The system frees a dead job's lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file_lock = filelock.FileLock(_beside(path, "lock"))
    try:
        file_lock.acquire(timeout=0 if refusal else 2)
    except filelock.Timeout:
        if refusal:
            raise Error(refusal) from None
        console.say(f"waiting for another job to finish {path}")
        file_lock.acquire()
    try:
        yield
    finally:
        file_lock.release()


def make_once(path: Path, make: Callable[[Path], Path]) -> Path:
    """A file or folder that appears only when it is complete. `make` gets a temporary path, and returns its work."""
    if not path.exists():
        with lock(path):
            if not path.exists():  # another job may have made it meanwhile
                replace(make(_beside(path, "part")), path)
    return path


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def need_space(folder: Path, size: int, what: str) -> None:
    """Stops unless the folder's disk has `size` bytes free."""
    free = shutil.disk_usage(folder).free
    if size > free:
        raise Error(
            f"{what} needs {size / 1e9:.2f} GB, and {folder} has {free / 1e9:.2f} GB free; "
            "make room, or move it with --cache-dir or --data-root"
        )


def checksum(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()


def safe_name(name: str) -> str:
    """A version of `name` that every system allows as a file name."""
    name = re.sub(r"[^\w-]+", "_", name)[:40].strip("_")
    reserved_on_windows = re.fullmatch(r"con|prn|aux|nul|(com|lpt)\d", name, re.IGNORECASE)
    if not name or reserved_on_windows:
        name += "_"
    return name
