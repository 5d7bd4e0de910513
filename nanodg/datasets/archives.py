"""Unpacking zip, tar and parquet files into the cache. The folder appears only when it is complete."""

import errno
import json
import re
import shutil
import tarfile
import zipfile
import zlib
from collections import Counter
from pathlib import Path, PureWindowsPath
from typing import Any

from nanodg import Error, console, files

SUFFIX = re.compile(r"\.(zip|tar|tgz|tar\.gz|tar\.bz2|tar\.xz|parquet)$", re.IGNORECASE)


def unpack(parts: list[Path], cache: Path) -> Path:
    """The folder in the cache that holds the files of all these archives."""
    parts = sorted(parts)
    _check_shards(parts)
    states = [(str(part.resolve()), part.stat().st_size, part.stat().st_mtime_ns) for part in parts]
    key = zlib.crc32("".join(repr(state) for state in states).encode())

    def extract_all(temporary: Path) -> Path:
        shutil.rmtree(temporary, ignore_errors=True)
        temporary.mkdir()
        for archive in parts:
            try:
                _extract(archive, temporary)
            except Exception as error:  # each format has its own errors
                shutil.rmtree(temporary, ignore_errors=True)
                if isinstance(error, Error):
                    raise
                is_full = getattr(error, "errno", None) == errno.ENOSPC
                remedy = "make room, or move --cache-dir" if is_full else "get another copy"
                raise Error(f"cannot unpack {archive} ({console.reason(error)}); {remedy}") from error
        return temporary

    return files.make_once(files.cache_part(cache, "unpacked") / f"{parts[0].name}-{key:08x}", extract_all)


def _check_shards(parts: list[Path]) -> None:
    """A name such as train-00001-of-00003.parquet tells how many files there must be."""
    matches = [re.match(r"(.*)-\d{5}-of-(\d{5})", part.name) for part in parts]
    for (name, total), count in Counter(match.groups() for match in matches if match).items():
        if count < int(total):
            raise Error(f"{parts[0].parent} has {count} of the {int(total)} {name} files; get the dataset again")


def _extract(archive: Path, folder: Path) -> None:
    files.need_space(folder, archive.stat().st_size, f"unpacking {archive}")
    console.say(f"unpacking {archive}")
    if archive.suffix.lower() == ".parquet":
        _extract_parquet(archive, folder)
    elif archive.suffix.lower() == ".zip":
        _extract_zip(archive, folder)
    else:
        _extract_tar(archive, folder)


def _extract_zip(archive: Path, folder: Path) -> None:
    with zipfile.ZipFile(archive) as zipped:
        files.need_space(folder, sum(info.file_size for info in zipped.infolist()), f"unpacking {archive}")
        for info in zipped.infolist():
            info.filename = info.filename.replace("\\", "/")  # as some Windows programs write it
        zipped.extractall(folder, zipped.infolist())


def _extract_tar(archive: Path, folder: Path) -> None:
    if not hasattr(tarfile, "data_filter"):
        raise Error(f"Python before 3.11.4 cannot unpack a tar file safely; upgrade it, or unpack {archive} yourself")
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
        # tarfile takes a damaged header for the end. The true end is zeros, and reading it tests gzip's checksum too.
        ending = tar.fileobj.read(2**24)
    if not ending or any(ending):
        raise ValueError("it is damaged, or cut short")


def _place_for(name: str, folder: Path) -> Path:
    """Where a member goes. Its parent folder is made."""
    inside = PureWindowsPath(name)  # it knows both kinds of slash, and drives
    has_drive = any(PureWindowsPath(part).drive for part in inside.parts)
    if inside.anchor or has_drive or ".." in inside.parts:
        raise ValueError(f"{name} lies outside its folder")
    path = folder.joinpath(*inside.parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _extract_parquet(archive: Path, folder: Path) -> None:
    """A Hugging Face copy of a dataset becomes <domain>/<class>/<file>."""
    from pyarrow import parquet

    with parquet.ParquetFile(archive) as table, console.progress(f"unpacking {archive.name}", None, unit="file") as bar:
        about = (table.schema_arrow.metadata or {}).get(b"huggingface")
        features = json.loads(about)["info"]["features"] if about else {}
        rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
        for number, row in enumerate(rows):
            content = row["image"]["bytes"]
            name = row.get("image_path") or _name_of(row, number, features)
            files.need_space(folder, len(content), f"{name} in {archive}")
            path = _place_for(name, folder)
            if path.exists() and path.read_bytes() != content:  # different images may have one name
                path = path.with_stem(f"{path.stem}-{zlib.crc32(content):08x}")
            path.write_bytes(content)
            bar.update()
            if "image_path" in row:  # DomainNet's files are its official split, so they are written out as its lists
                split = "test" if archive.name.startswith("test") else "train"
                with open(folder / f"{Path(name).parts[0]}_{split}.txt", "a", encoding="utf-8") as listing:
                    print(name, row["label"], file=listing)


def _name_of(row: dict[str, Any], number: int, features: dict[str, Any]) -> str:
    domain = row["domain"]
    if "names" in features.get("domain", {}):
        domain = features["domain"]["names"][domain]
    label = features["label"]["names"][row["label"]]
    return f"{domain}/{label}/{PureWindowsPath(row['image']['path'] or f'{number}.jpg').name}"
