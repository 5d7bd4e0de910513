"""Writing files safely: all or nothing, and one process at a time."""

import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from nanodg import Error, console

CACHE_TAG = "CACHEDIR.TAG"
RUN_NAME = re.compile(r"-seed\d+-[0-9a-f]{10}")  # a part of the name that a run's folder is given
PATIENCE = 10.0  # seconds to wait for another program to let go of a file


class Busy(Error):
    """Another process is making this path."""

    def __init__(self, message: str, path: Path) -> None:
        super().__init__(message)
        self.path = path

    def wait(self) -> None:
        with lock(self.path):
            pass


def replace(source: Path, target: Path) -> None:
    """On Windows, a virus scanner opens each new file for a moment, so a refusal is worth another try."""
    for _ in range(1 + round(20 * PATIENCE)):
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(0.05)
    raise Error(f"{target} is open in another program, or is protected; close that, and run the same command again")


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
        raise Error(f"cannot write {path}: {error.strerror}; fix that, and run the same command again") from error
    if backup and path.exists():
        replace(path, backup)
    replace(temporary, path)


def write_json(path: Path, value: Any) -> None:
    write(path, json.dumps(value, indent=1).encode() + b"\n")


@contextmanager
def lock(path: Path, refusal: str | None = None, flag: str = "--cache-dir") -> Iterator[None]:
    """Waits until no other job is making `path`, or stops with the refusal. The system frees a dead job's lock.

    `flag` is the one that moves the folder.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    _need_locks(path.parent, flag)
    file_lock = filelock.FileLock(_beside(path, "lock"))
    try:
        file_lock.acquire(timeout=0 if refusal else 2)
    except filelock.Timeout:
        if refusal:
            raise Busy(refusal, path) from None
        console.say(f"waiting for another job to finish {path}")
        file_lock.acquire()
    try:
        yield
    finally:
        file_lock.release()


def _need_locks(folder: Path, flag: str) -> None:
    """Where the system has none, filelock takes a file for a lock, and after a kill that one is never freed."""
    if sys.platform == "win32":
        return
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            raise Error(f"the disk of {folder} has no file locks; give {flag} a folder on another disk") from error


def cpus() -> int:
    """How many CPUs this process may keep busy. In a container, that may be far fewer than the machine has."""
    import joblib

    return joblib.cpu_count()


def make_once(path: Path, make: Callable[[Path], Path], flag: str = "--cache-dir") -> Path:
    """A file or folder that appears only when it is complete. `make` gets a temporary path, and returns its work."""
    if not path.exists():
        with lock(path, flag=flag):
            if not path.exists():  # another job may have made it meanwhile
                replace(make(_beside(path, "part")), path)
    return path


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def folder(flag: str, text: str) -> Path:
    """The folder that a flag names. It need not exist yet."""
    path = Path(text).expanduser()
    for place in path, *path.parents:
        if place.is_file():
            raise Error(f"{flag} needs a folder, and {place} is a file; give another name")
    return path


def cache_part(cache: Path, name: str) -> Path:
    """A folder in the cache. Its tag, from bford.info/cachedir, keeps it out of datasets and backups."""
    tag = cache / name / CACHE_TAG
    if not tag.exists():
        tag.parent.mkdir(parents=True, exist_ok=True)
        tag.write_text("Signature: 8a477f597d28d172789f06886806bc55")
    return tag.parent


def need_space(folder: Path, size: int, what: str) -> None:
    """Stops unless the folder's disk has `size` bytes free."""
    free = shutil.disk_usage(folder).free
    if size > free:
        problem = f"{what} needs {size / 1e9:.2f} GB, and {folder} has {free / 1e9:.2f} GB free"
        raise Error(f"{problem}; make room, or move --cache-dir")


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
