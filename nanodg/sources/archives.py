"""Unpacking zip, tar and parquet files into the cache. The folder appears only when it is complete."""

import json
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path, PureWindowsPath
from typing import IO

from nanodg import Error, console, files

SUFFIX = re.compile(r"\.(zip|tar|tgz|tar\.gz|tar\.bz2|tar\.xz|parquet)$", re.IGNORECASE)
Member = tuple[str, int, IO[bytes]]  # a file's name, size and content


def unpack(archive: Path, cache: Path) -> Path:
    """The folder in the cache that holds the archive's files."""
    stat = archive.stat()
    key = zlib.crc32(repr((str(archive.resolve()), stat.st_size, stat.st_mtime_ns)).encode())
    folder = cache / "unpacked" / f"{archive.name}-{key:08x}"
    if folder.exists():
        return folder
    temporary = folder.with_name(f".{folder.name}.part")
    with files.lock(folder):
        if folder.exists():  # another job has unpacked it meanwhile
            return folder
        shutil.rmtree(temporary, ignore_errors=True)
        temporary.mkdir()
        try:
            _extract(archive, temporary)
            os.replace(temporary, folder)
        except Error:
            raise
        except Exception as error:  # each format has its own errors
            raise Error(f"cannot unpack {archive} ({console.reason(error)}); delete it or get another copy") from error
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
    return folder


def _extract(archive: Path, folder: Path) -> None:
    files.need_space(folder, archive.stat().st_size, f"unpacking {archive}")
    with console.progress(f"unpacking {archive.name}", None, unit="file") as bar:
        for name, size, content in _members(archive):
            inside = PureWindowsPath(name)  # it knows both kinds of slash, and drives
            has_drive = any(PureWindowsPath(part).drive for part in inside.parts)
            if inside.anchor or has_drive or ".." in inside.parts:
                raise Error(f"{archive} would write outside its folder ({name}); get another copy")
            files.need_space(folder, size, f"{name} in {archive}")
            path = folder.joinpath(*inside.parts)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                shutil.copyfileobj(content, file)
            bar.update()


def _members(path: Path) -> Iterator[Member]:
    if path.suffix.lower() == ".parquet":
        return _parquet_members(path)
    if tarfile.is_tarfile(path):
        return _tar_members(path)
    return _zip_members(path)


def _tar_members(path: Path) -> Iterator[Member]:
    with tarfile.open(path) as tar:
        for member in tar:
            if member.isfile() or member.islnk():  # symbolic links and devices are skipped
                content = tar.extractfile(member)
                assert content is not None
                yield member.name, member.size, content


def _zip_members(path: Path) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            if not info.is_dir():
                with archive.open(info) as content:
                    yield info.filename, info.file_size, content


def _parquet_members(path: Path) -> Iterator[Member]:
    """A Hugging Face copy of a dataset, as <domain>/<class>/<file>."""
    from pyarrow import parquet

    with parquet.ParquetFile(path) as table:
        metadata = json.loads(table.schema_arrow.metadata[b"huggingface"])
        classes = metadata["info"]["features"]["label"]["names"]
        rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
        for number, row in enumerate(rows):
            name = PureWindowsPath(row["image"]["path"] or f"{number}.jpg").name
            content = row["image"]["bytes"]
            yield f"{row['domain']}/{classes[row['label']]}/{name}", len(content), BytesIO(content)
