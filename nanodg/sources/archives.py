"""Unpacking zip, tar and parquet files into the cache. The folder appears only when it is complete."""

import json
import re
import shutil
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path, PureWindowsPath
from typing import IO, Any

from nanodg import Error, console, files

SUFFIX = re.compile(r"\.(zip|tar|tgz|tar\.gz|tar\.bz2|tar\.xz|parquet)$", re.IGNORECASE)
Member = tuple[str, int, IO[bytes]]  # a file's name, size and content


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
                raise Error(f"cannot unpack {archive} ({console.reason(error)}); get another copy") from error
        return temporary

    return files.make_once(cache / "unpacked" / f"{parts[0].name}-{key:08x}", extract_all)


def _check_shards(parts: list[Path]) -> None:
    """A name such as train-00001-of-00003.parquet tells how many files there must be."""
    present = {part.name for part in parts}
    for part in parts:
        match = re.match(r"(.*)-\d{5}-of-(\d{5})", part.name)
        if match:
            for number in range(int(match[2])):
                wanted = f"{match[1]}-{number:05}-of-{match[2]}"
                if not any(name.startswith(wanted) for name in present):
                    raise Error(f"{part.parent} lacks {wanted}{part.suffix}; add it, or get the dataset again")


def _extract(archive: Path, folder: Path) -> None:
    files.need_space(folder, archive.stat().st_size, f"unpacking {archive}")
    is_parquet = archive.suffix.lower() == ".parquet"
    with console.progress(f"unpacking {archive.name}", None, unit="file") as bar:
        for name, size, content in _members(archive):
            inside = PureWindowsPath(name)  # it knows both kinds of slash, and drives
            has_drive = any(PureWindowsPath(part).drive for part in inside.parts)
            if inside.anchor or has_drive or ".." in inside.parts:
                raise Error(f"{archive} would write outside its folder ({name}); get another copy")
            files.need_space(folder, size, f"{name} in {archive}")
            path = folder.joinpath(*inside.parts)
            path.parent.mkdir(parents=True, exist_ok=True)
            is_list = is_parquet and path.suffix == ".txt"  # each shard adds its lines
            if is_parquet and not is_list:
                path = _free_name(path, content)
            with path.open("ab" if is_list else "wb") as file:
                shutil.copyfileobj(content, file)
            bar.update()


def _free_name(path: Path, content: IO[bytes]) -> Path:
    """In a parquet file, different images may have one name."""
    if not path.exists():
        return path
    image = content.read()
    content.seek(0)
    return path if path.read_bytes() == image else path.with_stem(f"{path.stem}-{zlib.crc32(image):08x}")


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
        rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
        if "image_path" in table.schema_arrow.names:
            yield from _domainnet_members(rows, split="test" if path.name.startswith("test") else "train")
            return
        features = json.loads(table.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        for number, row in enumerate(rows):
            domain = row["domain"]
            if "names" in features.get("domain", {}):
                domain = features["domain"]["names"][domain]
            label = features["label"]["names"][row["label"]]
            name = PureWindowsPath(row["image"]["path"] or f"{number}.jpg").name
            yield _member(f"{domain}/{label}/{name}", row["image"]["bytes"])


def _domainnet_members(rows: Iterator[dict[str, Any]], split: str) -> Iterator[Member]:
    """Its rows have their paths, and its files are the official split. That is written out as the official lists."""
    lists: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        domain = row["image_path"].partition("/")[0]
        lists[domain].append(f"{row['image_path']} {row['label']}\n")
        yield _member(row["image_path"], row["image"]["bytes"])
    for domain, lines in lists.items():
        yield _member(f"{domain}_{split}.txt", "".join(lines).encode())


def _member(name: str, content: bytes) -> Member:
    return name, len(content), BytesIO(content)
