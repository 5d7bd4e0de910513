"""Unpacking zip, tar and parquet files into the cache. The folder appears only when it is complete."""

import json
import re
import shutil
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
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
        return
    # The files are written here, because `extractall` is unsafe before Python 3.11.4 and ignores backslashes.
    members = _tar_members(archive) if tarfile.is_tarfile(archive) else _zip_members(archive)
    with console.progress(f"unpacking {archive.name}", None, unit="file") as bar:
        for name, size, content in members:
            files.need_space(folder, size, f"{name} in {archive}")
            with _place_for(name, folder).open("wb") as file:
                shutil.copyfileobj(content, file)
            bar.update()


def _place_for(name: str, folder: Path) -> Path:
    """Where a member goes. Its parent folder is made."""
    inside = PureWindowsPath(name)  # it knows both kinds of slash, and drives
    has_drive = any(PureWindowsPath(part).drive for part in inside.parts)
    if inside.anchor or has_drive or ".." in inside.parts:
        raise ValueError(f"{name} lies outside its folder")
    path = folder.joinpath(*inside.parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _tar_members(archive: Path) -> Iterator[Member]:
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isfile() or member.islnk():  # symbolic links and devices are skipped
                content = tar.extractfile(member)
                assert content is not None
                yield member.name, member.size, content


def _zip_members(archive: Path) -> Iterator[Member]:
    with zipfile.ZipFile(archive) as zipped:
        for info in zipped.infolist():
            if not info.filename.endswith(("/", "\\")):  # a folder
                with zipped.open(info) as content:
                    yield info.filename, info.file_size, content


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
