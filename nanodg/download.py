"""Downloads that resume and check their checksum. The file appears only when it is complete."""

import http.client
import urllib.error
import urllib.request
import zlib
from collections.abc import Sequence
from pathlib import Path

from nanodg import Error, console, files

TIMEOUT = 30.0  # seconds of silence


def fetch(urls: Sequence[str], path: Path, checksum: str | None) -> Path:
    """Downloads `path` from the first address that works. `checksum` is 'algorithm:hex digits', or their start."""
    algorithm, _, expected = (checksum or "").partition(":")

    def from_any(part: Path) -> Path:
        failures = []
        for url in urls:
            partial = part.with_suffix(f".{zlib.crc32(url.encode()):08x}.part")  # two addresses may differ in bytes
            try:
                _transfer(url, partial, path.name)
                if not checksum or files.checksum(partial, algorithm).startswith(expected):
                    return partial
                partial.unlink()
                failures.append(f"{url}: the checksum is wrong")
            except (OSError, http.client.HTTPException) as error:
                if isinstance(error, urllib.error.HTTPError) and error.code == 416:  # the part is not of this file
                    partial.unlink()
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


def _transfer(url: str, partial: Path, label: str) -> None:
    """Adds what is missing to the partial file."""
    size = partial.stat().st_size if partial.exists() else 0
    have = max(size - 1, 0)  # the last byte comes again, since a server refuses to send nothing for a complete part
    headers = {"User-Agent": "nanodg"} | ({"Range": f"bytes={have}-"} if have else {})
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=TIMEOUT) as response:
        if response.status != 206:
            have = 0  # this server cannot resume, and starts again
        total = response.length and have + response.length
        block = response.read(1024)
        if not have and block.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):  # a quota notice or a login
            raise ConnectionError("it sent an HTML page in place of the file")
        with partial.open("ab") as file, console.progress(label, total, have, "B") as bar:
            file.truncate(have)
            while block:
                bar.update(file.write(block))
                block = response.read1(2**20)
    if total and partial.stat().st_size < total:
        raise ConnectionError("the transfer was cut; the same command resumes it")
