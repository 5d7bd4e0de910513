"""From files to domains: decoded images, one class index over all of them, and each image's part of the split."""

import hashlib
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nanodg import Error, batches, console, settings
from nanodg.files import need_space
from nanodg.sources import catalogue, folders
from nanodg.sources.cache import Cached


class Loaded(NamedTuple):
    domains: dict[str, batches.Domain]
    classes: list[str]
    fingerprint: str
    digests: list[str]  # of the target's files


def split(keys: Sequence[str], validation: float, test: float) -> NDArray[np.int64]:
    """Ranks a domain's images by a hash of their names, so that no layout, seed or machine changes the split."""
    order = sorted(range(len(keys)), key=lambda i: hashlib.sha256(keys[i].encode(errors="surrogatepass")).digest())
    parts, start = np.full(len(keys), batches.TRAIN), 0
    for part, share in (batches.TEST, test), (batches.VALIDATION, validation):
        stop = min(start + max(round(share * len(keys)), share > 0), len(keys) - 1)  # one image at least trains
        parts[order[start:stop]] = part
        start = max(start, stop)
    return parts


def _parts(s: settings.Shared, name: str, files: list[folders.File], is_target: bool) -> NDArray[np.int64]:
    keys = np.array([folders.fold(f"{name}/{f.label}/{f.name}") for f in files], dtype=object)
    if not files[0].official:
        return np.full(len(files), batches.TEST) if is_target else split(list(keys), s.validation, s.test)
    parts, train = np.full(len(files), batches.TEST), np.array([f.official == "train" for f in files])
    parts[train] = split(list(keys[train]), 0 if is_target else s.validation, 0)
    return parts


def _report(s: settings.Shared, files: dict[str, dict[int, folders.File]], classes: int, target: str | None) -> None:
    if benchmark := catalogue.BENCHMARKS.get(s.dataset):
        for name in files:
            if len(files[name]) != benchmark.images[name]:
                console.say(f"{name} has {len(files[name]):,} images; the benchmark has {benchmark.images[name]:,}")
        if classes != benchmark.classes:
            console.say(f"{s.dataset} has {classes} classes; the benchmark has {benchmark.classes}")
    if target is not None:
        learnt = {folders.fold(f.label) for name in files if name != target for f in files[name].values()}
        if only := sorted({f.label for f in files[target].values() if folders.fold(f.label) not in learnt}):
            console.say(f"only the target {target} has these classes, so they count as errors: {console.join(only)}")


def load(s: settings.Shared, found: dict[str, folders.Folder], target: str | None) -> Loaded:
    """Files that hold no image are dropped first, so that they change neither the split nor the fingerprint."""
    cache = settings.cache_folder(s)
    cache.mkdir(parents=True, exist_ok=True)
    stores = {name: Cached(f.path, [i.path for i in f.files], s.image_size, cache) for name, f in found.items()}
    need_space(cache, sum(store.missing_bytes() for store in stores.values()), "decoding the images")
    pixels, digests, files = {}, {}, {}
    for name, folder in found.items():
        pixels[name], digests[name] = stores[name].open()
        files[name] = {row: f for row, f in enumerate(folder.files) if digests[name][row]}
        if not files[name]:
            raise Error(f"no image in {folder.path} can be read; replace them, or give --exclude {name}")

    spellings = sorted({unicodedata.normalize("NFC", f.label) for name in files for f in files[name].values()})
    classes = sorted({folders.fold(c): c for c in spellings}.values(), key=lambda c: (folders.plain(c), c))
    index = {folders.fold(c): j for j, c in enumerate(classes)}
    if len(classes) < 2:
        raise Error(f"only the class {classes[0]!r} has an image that can be read; replace the others")
    _report(s, files, len(classes), target)

    domains, fingerprint = {}, hashlib.sha256()
    for name, kept in files.items():
        rows, (labels, parts) = list(kept), np.full((2, len(pixels[name])), -1)
        labels[rows] = [index[folders.fold(f.label)] for f in kept.values()]
        parts[rows] = _parts(s, name, list(kept.values()), name == target)
        domains[name] = batches.Domain(pixels[name], labels, parts)
        lines = sorted((*map(folders.fold, (f.label, f.name)), f.official, digests[name][i]) for i, f in kept.items())
        fingerprint.update(ascii((name, lines)).encode())
    if target is not None:
        seen = {digest for name in files if name != target for digest in digests[name]}
        if copies := sum(digests[target][row] in seen for row in files[target]):
            total = len(files[target])
            console.say(f"{copies:,} of the {total:,} images in {target} are byte-identical copies of source images")
    return Loaded(domains, classes, fingerprint.hexdigest()[:16], digests[target] if target else [])
