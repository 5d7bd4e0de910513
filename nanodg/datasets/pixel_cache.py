"""The cache of decoded images. Each domain is decoded once for each size."""

import hashlib
import json
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nanodg import Error, console, files
from nanodg.datasets import decoding


class Facts(NamedTuple):
    """What decoding has found out about one file."""

    digest: str  # a hash of the file, or empty if it is unreadable
    content: str  # a hash of the pixels
    problem: str
    notes: Sequence[Any]


def _stamp(path: str | Path) -> list[int]:
    """Changes when a file does, even if it is replaced by a copy with the same size and time of modification."""
    try:
        stat = os.stat(path)
    except OSError:
        return []
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]


class Cached:
    """One domain's images at one size: a file of raw pixels, and an index that is written last."""

    def __init__(self, place: Path, paths: Sequence[str], decoder: decoding.Decoder, cache: Path) -> None:
        self.domain = place.name
        self.paths = paths
        self.decoder = decoder
        self.shape = (len(paths), decoder.size, decoder.size, 3)
        self.key = hashlib.sha256(ascii((str(place), decoder.key)).encode()).hexdigest()[:12]
        stamps = hashlib.sha256(decoder.code)
        for path in paths:
            stamps.update(ascii((os.path.basename(path), _stamp(path))).encode())
        self.file = files.cache_part(cache, "decoded") / f"{self.key}-{stamps.hexdigest()[:20]}.rgb"

    def open(self) -> tuple[NDArray[np.uint8], list[Facts]]:
        """The memory-mapped images, and their facts."""
        facts = self._facts()
        if facts is None:
            with files.lock(self.file.with_name(self.key)):
                facts = self._facts() or self._build()  # another job may have built it meanwhile
        return np.memmap(self.file, np.uint8, "r", shape=self.shape), facts

    def missing_bytes(self) -> int:
        """How much more disk space `open` will take. It deletes the earlier builds."""
        return math.prod(self.shape) - sum(file.stat().st_size for file in self.file.parent.glob(f"{self.key}-*.rgb"))

    def _facts(self) -> list[Facts] | None:
        """None unless the pixels are as they were written."""
        with suppress(OSError, ValueError, TypeError):
            stamp, facts = json.loads(self.file.with_suffix(".json").read_bytes())
            if stamp == _stamp(self.file):
                return [Facts(*values) for values in facts]
        return None

    def _build(self) -> list[Facts]:
        for earlier in self.file.parent.glob(f"{self.key}-*"):
            with suppress(OSError):
                earlier.unlink()
        facts = []
        blank = bytes(math.prod(self.shape[1:]))
        try:
            with self.file.open("wb") as file, console.progress(f"decoding {self.domain}", len(self.paths)) as bar:
                for image in self.decoder.decode_all(self.paths):
                    pixels = blank if image.pixels is None else image.pixels.tobytes()
                    file.write(pixels)
                    content = hashlib.sha256(pixels).hexdigest()[:24]
                    facts.append(Facts(image.digest, content, image.problem, image.notes))
                    bar.update()
                file.flush()
                os.fsync(file.fileno())
            self.file.with_suffix(".json").write_text(json.dumps([_stamp(self.file), facts]))
        except OSError as error:
            self.file.unlink(missing_ok=True)
            raise Error(f"cannot write {self.file}: {error.strerror}; fix that, or move --cache-dir") from error
        return facts
