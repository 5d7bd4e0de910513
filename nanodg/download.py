"""Downloads that resume and check their checksum. The file appears only when it is complete."""

import errno
import http.client
import socket
import time
import urllib.error
import urllib.request
import zlib
from collections.abc import Sequence
from pathlib import Path

from nanodg import Error, console, files

TIMEOUT = 30.0  # seconds of silence
TRIES = 3  # in a row that bring no new bytes
PAUSE = 1.0  # seconds between tries
FAILURES = (OSError, ValueError, http.client.HTTPException)


class _WebPage(http.client.HTTPException):
    """The server sent a quota notice or a login page. What was fetched before it is still good."""


def fetch(urls: Sequence[str], path: Path, checksum: str | None) -> Path:
    """Downloads `path` from the first address that works. `checksum` is 'algorithm:hex digits', or their start."""

    def from_any(part: Path) -> Path:
        failures = []
        for url in urls:
            try:  # each address has its own partial file, since two addresses need not hold the same bytes
                return _fetch_from(url, part.with_suffix(f".{zlib.crc32(url.encode()):08x}.part"), path, checksum)
            except FAILURES as error:
                failures.append(f"{url}: {console.reason(error)}")
        raise Error("; ".join(failures))

    return files.make_once(path, from_any)


def from_hub(repository: str, revision: str, folder: Path) -> Path:
    """Downloads a dataset's parquet files from the Hugging Face hub."""
    import huggingface_hub as hub

    def parquet_files(part: Path) -> Path:
        try:
            for name in hub.list_repo_files(repository, repo_type="dataset", revision=revision):
                if name.endswith(".parquet"):
                    hub.hf_hub_download(repository, name, repo_type="dataset", revision=revision, local_dir=part)
        except Exception as error:  # the hub's errors come from several HTTP libraries
            raise Error(f"{repository} from the Hugging Face hub: {console.reason(error)}") from error
        if not part.exists():
            raise Error(f"{repository} from the Hugging Face hub: it has no parquet files")
        return part

    return files.make_once(folder, parquet_files)


def _fetch_from(url: str, partial: Path, path: Path, checksum: str | None) -> Path:
    algorithm, _, expected = (checksum or "").partition(":")
    failures = 0
    most_bytes = 0
    while True:
        resumed = partial.exists()
        try:
            _transfer(url, partial, path.name)
            if checksum and not files.checksum(partial, algorithm).startswith(expected):
                raise ValueError("the checksum is wrong")
            return partial
        except FAILURES as error:
            if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                raise Error(f"the disk of {path} is full; make room and run the command again") from error
            if isinstance(error, ValueError) or _status(error) == 416:  # the bytes so far are of no use
                partial.unlink(missing_ok=True)
                if not resumed:
                    raise
            elif _is_permanent(error):
                raise
            failures += 1
            if _size(partial) > most_bytes:
                most_bytes = _size(partial)
                failures = 0
            if failures >= TRIES:
                raise
            time.sleep(PAUSE * failures)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _status(error: Exception) -> int:
    return error.code if isinstance(error, urllib.error.HTTPError) else 0


def _is_permanent(error: Exception) -> bool:
    offline = isinstance(getattr(error, "reason", None), socket.gaierror)
    refused = 400 <= _status(error) < 500 and _status(error) not in (408, 429)  # those two mean "try later"
    return offline or refused or isinstance(error, _WebPage)


def _transfer(url: str, partial: Path, label: str) -> None:
    """Adds what is missing to the partial file."""
    have = _size(partial)
    headers = {"User-Agent": "nanodg"}
    if have:
        headers["Range"] = f"bytes={have}-"
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=TIMEOUT) as response:
        if not response.headers.get("Content-Range", "").startswith(f"bytes {have}-"):
            have = 0  # this server cannot resume, and starts again
        total = None
        length = response.headers.get("Content-Length", "")
        if length.isdecimal():
            total = have + int(length)
            files.need_space(partial.parent, int(length), label)
        block = response.read(1024)
        if not have and block.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
            raise _WebPage("it sent an HTML page in place of the file")
        with partial.open("ab" if have else "wb") as file, console.progress(label, total, have, "B") as bar:
            while block:
                file.write(block)
                bar.update(len(block))
                block = response.read1(2**20)
    if total is not None and _size(partial) < total:
        raise ConnectionError("the transfer was cut")
