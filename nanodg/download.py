"""Downloads that resume and check their checksum. The file appears only when it is complete."""

import zlib
from collections.abc import Sequence
from pathlib import Path

from nanodg import Error, console, files


def fetch(urls: Sequence[str], path: Path, checksum: str | None, flag: str = "--data-root") -> Path:
    """Downloads `path` from the first address that works. `checksum` is 'algorithm:hex digits', or their start."""

    def from_any(part: Path) -> Path:
        failures = []
        for url in urls:
            partial = part.with_suffix(f".{zlib.crc32(url.encode()):08x}.part")  # two addresses may differ in bytes
            try:
                _complete(url, partial, path.name)
                _check(partial, checksum)
                return partial
            except Exception as error:  # the library's errors come from several HTTP libraries
                failures.append(f"{url}: {console.reason(error)}")
        raise Error("; ".join(failures))

    return files.make_once(path, from_any, flag)


def _complete(url: str, partial: Path, label: str) -> None:
    """The hub's downloader takes any address, and goes on after a cut. It sends no token unless it is given one."""
    from huggingface_hub.file_download import http_get

    try:
        with partial.open("ab") as file:
            have = max(file.tell() - 1, 0)  # the last byte comes again, since a server refuses to send nothing
            file.truncate(have)
            file.seek(have)
            http_get(url, file, resume_size=have, displayed_filename=label)
    finally:
        _refuse_a_web_page(partial)


def _refuse_a_web_page(partial: Path) -> None:
    """A quota notice or a login page must never be resumed as if it were the file."""
    with partial.open("rb") as file:
        start = file.read(1024)
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        partial.unlink()
        raise Error("it sent an HTML page in place of the file")


def _check(partial: Path, checksum: str | None) -> None:
    algorithm, _, expected = (checksum or "").partition(":")
    if checksum and not files.checksum(partial, algorithm).startswith(expected):
        partial.unlink()
        raise Error("the checksum is wrong")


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

    return files.make_once(folder, parquet_files, "--data-root")
