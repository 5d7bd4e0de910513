"""The cache of decoded images, which lets a dataset be decoded only once for each image size."""

import hashlib
import json
import os
import platform
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanodg import Error, console, files
from nanodg.sources import decoding

Index = dict[str, Any]


def _stamp(path: str | Path) -> list[int]:
    """Changes when a file does, even if it is replaced by a copy with the same size and time of modification."""
    try:
        stat = os.stat(path)
    except OSError:
        return []
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            crc = zlib.crc32(block, crc)
    return crc


def _read_index(file: Path) -> Index:
    try:
        return dict(json.loads(file.with_suffix(".json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


class Cached:
    """One domain's images at one size: a file of raw pixels, and an index that is written last."""

    def __init__(self, root: Path, domain: str, paths: Sequence[str], size: int, cache: Path) -> None:
        self.domain = domain
        self.size = size
        self.paths = paths
        self.bytes = len(paths) * size * size * 3
        self.place = hashlib.sha256(ascii((str(root.resolve()), domain, size)).encode()).hexdigest()[:12]
        stamps = hashlib.sha256()
        for path in paths:
            stamps.update(ascii((os.path.basename(path), _stamp(path))).encode())
        self.file = cache / "decoded" / f"{self.place}-{stamps.hexdigest()[:20]}.rgb"

    def open(self) -> tuple[NDArray[np.uint8], list[tuple[str, str]]]:
        """The memory-mapped images; and hashes of each file and of its pixels. The first is empty for no image."""
        index = self._sound_index()
        if index is None:
            with files.lock(self.file.with_name(self.place)):
                index = self._sound_index() or self._build()  # another job may have built it meanwhile
        hashes = [(digest, content) for digest, content, _ in index["files"]]
        self._report([problem for _, _, problem in index["files"]])
        shape = (len(self.paths), self.size, self.size, 3)
        return np.memmap(self.file, np.uint8, "r", shape=shape), hashes

    def missing_bytes(self) -> int:
        """How much more disk space `open` will take."""
        if self.file.with_suffix(".json").exists():
            return 0
        freed = sum(_stamp(file)[0] for file in self._stale() if file.exists())
        return self.bytes - freed

    def _sound_index(self) -> Index | None:
        index = _read_index(self.file)
        if len(index.get("files", [])) != len(self.paths) or not self.file.exists():
            return None
        # The pixels can be many gigabytes, so they are read only if the file has been touched since it was written.
        if index.get("stamp") != _stamp(self.file) and index.get("crc") != _crc(self.file):
            return None
        return index

    def _stale(self) -> list[Path]:
        """Broken builds, and this machine's builds of files that have changed. Another machine's may be in use."""
        builds = self.file.parent.glob(f"{self.place}-*.rgb")
        return [file for file in builds if _read_index(file).get("host") in (None, platform.node())]

    def _build(self) -> Index:
        if self.file.with_suffix(".json").exists():
            console.say(f"{self.file} is damaged, so the images are decoded again")
        for file in [*self._stale(), self.file]:
            for suffix in ".json", ".rgb", ".txt":
                with suppress(OSError):
                    file.with_suffix(suffix).unlink()
        try:
            index = self._write_pixels()
            self.file.with_suffix(".json").write_text(json.dumps(index))
        except OSError as error:
            self.file.unlink(missing_ok=True)
            raise Error(f"cannot write {self.file}: {error.strerror}; fix that, or move --cache-dir") from error
        return index

    def _write_pixels(self) -> Index:
        entries = []
        crc = 0
        blank = bytes(self.size**2 * 3)
        with self.file.open("wb") as file, console.progress(f"decoding {self.domain}", len(self.paths)) as bar:
            for image in decoding.decode(self.paths, self.size):
                pixels = blank if image.pixels is None else image.pixels.tobytes()
                file.write(pixels)
                crc = zlib.crc32(pixels, crc)
                entries.append([image.digest, hashlib.sha256(pixels).hexdigest()[:24], image.problem])
                bar.update()
            file.flush()
            os.fsync(file.fileno())
        return {"host": platform.node(), "files": entries, "crc": crc, "stamp": _stamp(self.file)}

    def _report(self, problems: list[str]) -> None:
        lines = [f"{path}: {problem}" for path, problem in zip(self.paths, problems, strict=True) if problem]
        for line in lines[:50]:
            console.say(line)
        if len(lines) > 50:
            listing = self.file.with_suffix(".txt")
            listing.write_text("\n".join(lines), encoding="utf-8", errors="backslashreplace")
            console.say(f"and {len(lines) - 50} more; all are named in {listing}")
