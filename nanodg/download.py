"""Downloads that resume and check their checksum. The file appears only when it is complete."""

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
PAUSE = 1.0  # seconds after the first failure
FAILURES = (OSError, http.client.HTTPException)


class _WebPage(http.client.HTTPException):
    """The server sent a quota notice or a login page."""


def fetch(urls: Sequence[str], path: Path, checksum: str | None) -> Path:
    """Downloads `path` from the first address that works. `checksum` is 'algorithm:hex digits', or their start."""
    algorithm, _, expected = (checksum or "").partition(":")

    def from_any(part: Path) -> Path:
        failures = []
        for url in urls:
            partial = part.with_suffix(f".{zlib.crc32(url.encode()):08x}.part")  # two addresses may differ in bytes
            try:
                _transfer_with_retries(url, partial, path.name)
            except FAILURES as error:
                failures.append(f"{url}: {console.reason(error)}")
                continue
            if not checksum or files.checksum(partial, algorithm).startswith(expected):
                return partial
            partial.unlink()
            failures.append(f"{url}: the checksum is wrong")
        raise Error("; ".join(failures))

    return files.make_once(path, from_any)


def _transfer_with_retries(url: str, partial: Path, label: str) -> None:
    """It goes on for as long as tries bring new bytes."""
    most_bytes = _size(partial)
    failures = 0
    while True:
        try:
            return _transfer(url, partial, label)
        except FAILURES as error:
            failures += 1
            if _size(partial) > most_bytes:
                most_bytes = _size(partial)
                failures = 0
            if _status(error) == 416:  # the part is not of this file
                partial.unlink(missing_ok=True)
            if failures >= TRIES or _is_permanent(error):
                raise
        time.sleep(PAUSE * failures)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _status(error: Exception) -> int:
    return error.code if isinstance(error, urllib.error.HTTPError) else 0


def _is_permanent(error: Exception) -> bool:
    is_offline = isinstance(getattr(error, "reason", None), socket.gaierror)
    is_refused = 400 <= _status(error) < 500 and _status(error) not in (408, 416, 429)  # those are worth another try
    return is_offline or is_refused or isinstance(error, _WebPage)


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


def _transfer(url: str, partial: Path, label: str) -> None:
    """Adds what is missing to the partial file."""
    have = max(_size(partial) - 1, 0)  # the last byte comes again, since a server refuses to send nothing
    headers = {"User-Agent": "nanodg"} | ({"Range": f"bytes={have}-"} if have else {})
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=TIMEOUT) as response:
        if response.status != 206:
            have = 0  # this server cannot resume, and starts again
        total = response.length and have + response.length
        files.need_space(partial.parent, response.length or 0, label)
        block = response.read(1024)
        if not have and block.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
            raise _WebPage("it sent an HTML page in place of the file")
        with partial.open("ab") as file, console.progress(label, total, have, "B") as bar:
            file.truncate(have)
            while block:
                bar.update(file.write(block))
                block = response.read1(2**20)
    if total and partial.stat().st_size < total:
        raise ConnectionError("the transfer was cut; the same command resumes it")
