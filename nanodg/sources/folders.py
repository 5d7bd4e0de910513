"""Where images come from: the benchmarks in each of their layouts, downloads, and the user's own folders."""

import gzip
import os
import unicodedata
import zlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nanodg import Error, console, settings
from nanodg.sources import archives, catalogue, download, images

_SPLIT_FOLDERS = {"train", "val", "valid", "validation", "crossval", "test", "full"}


class File(NamedTuple):
    path: str  # under the domain's folder
    label: str  # the name of its class
    name: str  # under the class's folder, and so alike in every layout
    official: str = ""  # "train" or "test", where the dataset has a split of its own


class Folder(NamedTuple):
    path: Path
    files: list[File]


def fold(name: str) -> str:
    """Equal for names that differ only in letter case or Unicode form."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name).casefold())


def plain(name: str) -> str:
    """Also without punctuation. Sorting by it gives DomainNet's classes their official order."""
    return "".join(c for c in fold(name) if c.isalnum())


def choose(flag: str, name: str, valid: Collection[str]) -> str:
    """The domain that a flag names, in whichever spelling."""
    for form in str, fold, plain:
        if len(matches := [domain for domain in valid if form(domain) == form(name)]) == 1 and form(name):
            return matches[0]
    raise Error(f"unknown {flag} {name!r}; choose from {console.join(valid, 40)}")


def kept(s: settings.Shared, domains: Collection[str]) -> list[str]:
    excluded = {choose("--exclude", name, domains) for name in s.exclude}
    if len(excluded) == len(domains):
        raise Error("--exclude leaves no domain; name fewer")
    return [domain for domain in domains if domain not in excluded]


def _roots(s: settings.Shared) -> list[Path]:
    return list(dict.fromkeys([settings.data_root(s), settings.cache_folder(s)]))


def _fetch(s: settings.Shared, remote: catalogue.Remote) -> Path:
    path = settings.data_root(s) / remote.name
    try:  # Windows tells whether a folder is read-only only by refusing
        path.parent.mkdir(parents=True, exist_ok=True)
        (probe := path.with_name(f".{path.name}.probe")).touch()
        probe.unlink(missing_ok=True)
    except OSError:
        path = settings.cache_folder(s) / remote.name
    return download.fetch(remote.urls, path, remote.checksum)


def _missing(s: settings.Shared, remedy: str, failures: Sequence[object] = ()) -> Error:
    tried = "".join(f"\n  could not fetch {failure}" for failure in failures)
    return Error(f"{s.dataset} is not in {' or '.join(map(str, _roots(s)))}{tried}\n{remedy}")


def mnist(s: settings.Shared) -> list[NDArray[np.uint8]]:
    """The training images and labels, then the test images and labels."""
    places = [root / sub for root in _roots(s) for sub in ("MNIST/raw", "MNIST/MNIST/raw", "MNIST", "mnist", "")]
    arrays, announced = [], False
    for remote in catalogue.MNIST:
        name = Path(remote.name).stem
        forms = (name, f"{name}.gz", name.replace("-idx", ".idx"))
        path = next((place / form for place in places for form in forms if (place / form).is_file()), None)
        if path is None and not announced:
            announced = True
            console.say(f"fetching MNIST: {catalogue.MNIST_NOTICE}")
        try:
            path = path or _fetch(s, remote)
        except Error as error:
            remedy = f"Put {name}.gz and the other three files in {places[0]}, give --data-root, or use digits"
            raise _missing(s, remedy, [error]) from error
        try:
            content = path.read_bytes()
            content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
            shape = (-1, 28, 28) if "images" in name else (-1,)
            arrays.append(np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape))
            counts = {int.from_bytes(content[4:8]), len(arrays[-1])}
            if len(counts) > 1 or ("labels" in name and (len(arrays[-2]) not in counts or arrays[-1].max() > 9)):
                raise ValueError
        except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise Error(f"{path} is damaged; delete it to have it fetched again") from error
    return arrays


def _children(folder: Path) -> list[Path]:
    found = images.entries(folder) if os.access(folder, os.R_OK) and folder.is_dir() else []
    return [Path(e) for e in found if os.path.isdir(e) or archives.SUFFIX.search(e.name)]


def _key(path: Path) -> str:
    name = plain(archives.SUFFIX.sub("", path.name))
    return catalogue.DOMAIN_ALIASES.get(name, name)


def _domains_in(folder: Path, domains: Sequence[str]) -> dict[str, Path]:
    children = {
        _key(child): child for child in sorted(_children(folder), key=Path.is_dir)
    }  # a folder beats its archive
    return {domain: children[plain(domain)] for domain in domains if plain(domain) in children}


def _places(tops: list[Path], cache: Path, depth: int = 3) -> Iterator[Path]:
    """These folders and those below them. Archives come last, so that they are unpacked only if needed."""
    for top in sorted(tops, key=Path.is_file):
        top = archives.unpack(top, cache) if top.is_file() else top
        yield top
        # Look below only where no domains are: an archive there is one domain, and a folder holds its classes.
        known = [domain for benchmark in catalogue.BENCHMARKS.values() for domain in benchmark.images]
        if depth and not _domains_in(top, known):
            yield from _places(_children(top), cache, depth - 1)


def _locate(s: settings.Shared, domains: Sequence[str]) -> dict[str, Path]:
    """The folder or archive of each domain that is there: DomainBed, Dassl and TLlib differ in what lies above."""
    some: dict[str, Path] = {}
    for root in _roots(s):
        if len(found := _domains_in(root, domains)) == len(domains):
            return found
        names = catalogue.BENCHMARKS[s.dataset].folders
        tops = [path for path in [*_children(root), root] if _key(path) in names and path.exists()]
        for place in _places(tops, settings.cache_folder(s)):
            found = _domains_in(place, domains)
            some = found if len(found) == len(domains) else found | some
            if len(some) == len(domains):
                return {domain: some[domain] for domain in domains}
    return some


def _download_benchmark(s: settings.Shared, domains: Sequence[str]) -> dict[str, Path]:
    benchmark, failures = catalogue.BENCHMARKS[s.dataset], []
    if benchmark.copies:
        console.say(f"fetching {s.dataset}: {benchmark.notice}")
    for remote in benchmark.copies:
        try:
            _fetch(s, remote)
        except Error as error:
            failures.append(error)
            continue
        if len(found := _locate(s, domains)) == len(domains):
            return found
    folder = settings.data_root(s) / s.dataset
    remedy = f"Put the archive at {folder}.zip or the images in {folder / '<domain>' / '<class>'}, or give --data-root"
    if s.dataset == "domainnet":
        remedy += f". To fetch it ({benchmark.notice}): python data.py --dataset domainnet"
    raise _missing(s, f"{remedy}. The domains are {console.join(domains)}", failures)


def _list(s: settings.Shared, domain: Path | None, name: str) -> Path | None:
    """One of DomainNet's official lists: beside the domain, or where it is downloaded to."""
    tops = [*(domain.parents[:2] if domain else []), *(root / "domainnet" for root in _roots(s))]
    paths = (top / sub / name for top in tops for sub in ("", "splits", "image_list", "txt"))
    return next((path for path in paths if path.is_file()), None)


def download_domainnet(s: settings.Shared) -> None:
    """Fetches the archives and lists that are missing."""
    benchmark = catalogue.BENCHMARKS["domainnet"]
    domains = kept(s, benchmark.images)
    found = _locate(s, domains)
    for remote in catalogue.DOMAINNET:
        path = Path(remote.name)
        domain = path.stem.partition("_")[0]
        if domain in domains and not (
            _list(s, found.get(domain), path.name) if path.suffix == ".txt" else domain in found
        ):
            console.say(f"fetching {path.name} of DomainNet: in all {benchmark.notice}")
            try:
                _fetch(s, remote)
            except Error as error:
                raise _missing(s, f"Put {path.name} at {settings.data_root(s) / path}", [error]) from error


def _official(s: settings.Shared, domain: str, place: Path, files: list[File]) -> list[File]:
    """Applies DomainNet's lists, which also leave out the duplicates that the archives still hold."""
    split, absent = dict[str, str](), list[str]()
    for part in "train", "test":
        if path := _list(s, place, f"{domain}_{part}.txt"):
            rows = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
            split |= {"/".join(row.strip().rpartition(" ")[0].split("/")[-2:]): part for row in rows}
        else:
            absent.append(part)
    if absent:
        console.say(
            f"{domain}_{absent[0]}.txt is missing, so this is not DomainNet's official split; "
            "python data.py --dataset domainnet fetches the lists"
        )
    if len(absent) == 2:
        return files
    marked = (f._replace(official=split.get(f"{f.label}/{f.name}", "".join(absent))) for f in files)
    return [f for f in marked if f.official]


def _files(folder: Path, found: list[tuple[str, ...]]) -> list[File]:
    """One domain's <class>/<image>. Above the classes there may be folders such as train and val, which are pooled,
    or the domain's name again, as unzipping leaves it."""
    tops = {plain(parts[0]) for parts in found if len(parts) > 1}
    deep = sum(len(parts) > 2 for parts in found) > len(found) / 2
    skip = int(deep and (tops <= _SPLIT_FOLDERS or tops == {plain(folder.name)}))
    if skip and {"full", "test"} <= tops:  # Dassl's VLCS: full repeats train and crossval
        found = [parts for parts in found if parts[0].lower() in ("full", "test")]
    if strays := [folder.joinpath(*parts) for parts in found if len(parts) < skip + 2]:
        console.say(f"passed over, being in no class's folder: {console.join(strays)}")
    return [File("/".join(p), p[skip], "/".join(p[skip + 1 :])) for p in found if len(p) >= skip + 2]


def _walk(folder: Path) -> list[tuple[str, ...]]:
    with console.progress(f"listing {folder.name}", None, unit="file") as bar:
        return [parts for parts in images.walk(folder) if bar.update() or True]


def _benchmark(s: settings.Shared) -> dict[str, Folder]:
    domains, folders = kept(s, catalogue.BENCHMARKS[s.dataset].images), {}
    found = _locate(s, domains) or _download_benchmark(s, domains)
    if lacking := console.join(domain for domain in domains if domain not in found):
        how = "fetch it with python data.py --dataset domainnet" if s.dataset == "domainnet" else "add what is missing"
        raise Error(f"{next(iter(found.values())).parent} lacks {lacking}; {how}, or name it in --exclude")
    for domain, place in found.items():
        folder = archives.unpack(place, settings.cache_folder(s)) if place.is_file() else place
        inner = _domains_in(folder, [domain]).get(domain, folder)  # as in clipart.zip/clipart/<class>
        folder = inner if inner.is_dir() else folder
        files = _files(folder, _walk(folder))
        if s.dataset == "vlcs":
            files = [f._replace(label=catalogue.VLCS_CLASSES.get(f.label, f.label)) for f in files]
        if s.dataset == "domainnet":
            files = _official(s, domain, place, files)
        if not files:
            raise Error(f"{folder} holds no <class>/<image>; get {domain} again, or name it in --exclude")
        folders[domain] = Folder(folder, files)
    return folders


def _own(s: settings.Shared) -> dict[str, Folder]:
    """<domain>/<class>/<image>, or a plain <class>/<image> as the one domain 'all'."""
    root = Path(s.dataset).expanduser()
    if not s.dataset or not root.is_dir():
        names = ", ".join([*settings.DATASETS])
        raise Error(f"unknown --dataset {s.dataset!r}; choose from {names}, or give the path of a folder")
    tops = {unicodedata.normalize("NFC", e.name): Path(e) for e in images.entries(root) if os.path.isdir(e)}
    found = {name: paths for name in (kept(s, tops) if tops else []) if (paths := _walk(tops[name]))}
    depths = [len(parts) for paths in found.values() for parts in paths]
    if not depths:
        raise Error(f"{root} holds no <domain>/<class>/<image>; arrange the images so")
    if depths.count(1) > len(depths) / 2:
        return {"all": Folder(root, _files(root, [(tops[name].name, *p) for name in found for p in found[name]]))}
    folders = {name: Folder(tops[name], files) for name in found if (files := _files(tops[name], found[name]))}
    labels = {name: {fold(f.label) for f in folder.files} for name, folder in folders.items()}
    shared = {label for found in labels.values() if len(found) > 1 for label in found}
    wrapped = (len(folders) == 1 and not s.exclude) or {plain(name) for name in folders} <= _SPLIT_FOLDERS
    for name, (path, files) in folders.items():
        below = [f.name.partition("/")[0] for f in files if "/" in f.name]  # folders within what seem to be classes
        if len(set(below)) < 2 or len(below) < len(files) / 2:
            continue
        if len(labels[name]) == 1 and not labels[name] & shared:
            extra = path / files[0].label
            raise Error(f"{extra} is an extra folder level, which leaves one class; move its folders up")
        if wrapped:
            raise Error(f"{root} has an extra folder level above its domains; give --dataset {path}")
    if {plain(name) for name in folders} <= _SPLIT_FOLDERS:
        console.say(f"{console.join(folders)} are taken for domains; to train on one alone, give it as --dataset")
    return folders


def scan(s: settings.Shared) -> dict[str, Folder]:
    """The files of each domain that is not excluded."""
    folders = _benchmark(s) if s.dataset in catalogue.BENCHMARKS else _own(s)
    first = next(iter(folders.values()))
    if len({fold(f.label) for folder in folders.values() for f in folder.files}) < 2:
        raise Error(
            f"there is only one class, {first.files[0].label!r}, as in {first.path / first.files[0].path}. The layout "
            "is <domain>/<class>/<image>: remove the extra folder level if there is one, or add a class"
        )
    return folders
