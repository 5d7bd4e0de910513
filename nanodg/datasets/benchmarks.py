"""Finds PACS, VLCS, OfficeHome and DomainNet in each of their usual layouts, or downloads them."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from nanodg import Error, console
from nanodg.datasets import archives, catalogue, data_root, images, names
from nanodg.datasets.data_root import Request
from nanodg.datasets.table import Row, Table

FETCH_DOMAINNET = "python data.py --dataset domainnet"


def read(wanted: Request) -> Table:
    domains = names.without(catalogue.BENCHMARKS[wanted.dataset].images, wanted.exclude)
    places = _locate(wanted, domains)
    if not places and wanted.dataset == "domainnet":
        notice = catalogue.BENCHMARKS["domainnet"].notice
        raise data_root.missing(wanted, f"{_where_to_put(wanted, domains)}. To fetch it ({notice}): {FETCH_DOMAINNET}")
    places = places or _download(wanted, domains)
    some_folder = next(iter(places.values())).parent
    lacking = [domain for domain in domains if domain not in places]
    if lacking:
        remedy = f"fetch it with {FETCH_DOMAINNET}" if wanted.dataset == "domainnet" else "add what is missing"
        raise Error(f"{some_folder} lacks {console.join(lacking)}; {remedy}, or name it in --exclude")
    table = Table(wanted.dataset, some_folder, some_folder, [])
    for domain, place in places.items():
        folder = archives.unpack([place], wanted.cache) if place.is_file() else place
        rows = _domain_rows(wanted, domain, folder, table.root)
        if wanted.dataset == "domainnet":
            rows = _with_official_split(wanted, domain, place, rows, table)
        if not rows:
            raise Error(f"{folder} holds no <class>/<image>; get {domain} again, or name it in --exclude")
        table.rows += rows
    return table


def _domain_rows(wanted: Request, domain: str, folder: Path, root: Path) -> list[Row]:
    """Labels come from the folders' names, and split folders are pooled. So every layout gives the same table."""
    inner = _domains_in(folder, [domain]).get(domain)
    if inner and inner.is_dir():  # as in clipart.zip/clipart/<class>
        folder = inner
    found = images.walk(folder).images
    tops = {parts[0].lower() for parts in found if parts}
    has_splits = len(tops) > 1 and all(names.split_of(top) or top == "full" for top in tops)
    level = 1 if has_splits else 0  # of the classes
    if wanted.dataset == "vlcs" and {"full", "test"} <= tops:  # in Dassl's copy, full repeats train and crossval
        found = {parts: listed for parts, listed in found.items() if parts and parts[0].lower() in ("full", "test")}
    prefix = folder.relative_to(root) if folder.is_relative_to(root) else folder.absolute()
    rows = []
    left_out = []
    for parts, listed in found.items():
        if len(parts) <= level:
            left_out += [Path(folder, *parts, file) for file in listed]
            continue
        label = parts[level]
        if wanted.dataset == "vlcs":
            label = catalogue.VLCS_CLASSES.get(label, label)
        place = prefix.joinpath(*parts).as_posix()
        rows += [Row(f"{place}/{file}", domain, label, "/".join((*parts[level + 1 :], file))) for file in listed]
    if left_out:
        console.say(f"skipped {len(left_out):,} images that are not inside a class folder: {console.join(left_out)}")
    return rows


def differences(dataset: str, rows: list[Row], classes: int) -> list[str]:
    """Where a copy differs from the benchmark."""
    benchmark = catalogue.BENCHMARKS[dataset]
    found = []
    for domain, count in Counter(row.domain for row in rows).items():
        if count != benchmark.images[domain]:
            found.append(f"{domain} has {count:,} images; the benchmark has {benchmark.images[domain]:,}")
    if classes != benchmark.classes:
        found.append(f"{dataset} has {classes} classes; the benchmark has {benchmark.classes}")
    return found


def _locate(wanted: Request, domains: Sequence[str]) -> dict[str, Path]:
    """The folder or archive of each domain that is there. DomainBed, Dassl and TLlib differ in what lies above."""
    found: dict[str, Path] = {}
    for root in data_root.roots(wanted):
        in_root = _domains_in(root, domains)
        if len(in_root) == len(domains):
            return in_root
        usual_names = catalogue.BENCHMARKS[wanted.dataset].folders
        tops = [path for path in [*_children(root), root] if _simple_name(path) in usual_names and path.exists()]
        tops.sort(key=Path.is_file)  # archives come last, and are unpacked only if needed
        folders = (archives.unpack([top], wanted.cache) if top.is_file() else top for top in tops)
        for place in (place for folder in folders for place in _places_in(folder, wanted.cache)):
            here = _domains_in(place, domains)
            if len(here) == len(domains):
                return here
            found = here | found  # DomainNet may be partly in the user's folder, and partly downloaded
            if len(found) == len(domains):
                return {domain: found[domain] for domain in domains}
    return found


def _children(folder: Path) -> list[Path]:
    """The folders and archives in a folder."""
    if not folder.is_dir() or not os.access(folder, os.R_OK):
        return []
    visible = [Path(entry) for entry in images.entries(folder) if not entry.name.startswith(".")]
    return [path for path in visible if os.path.isdir(path) or archives.SUFFIX.search(path.name)]


def _simple_name(path: Path) -> str:
    name = names.plain(archives.SUFFIX.sub("", path.name))
    return catalogue.DOMAIN_ALIASES.get(name, name)


def _domains_in(folder: Path, domains: Sequence[str]) -> dict[str, Path]:
    archives_first = sorted(_children(folder), key=Path.is_dir)  # so that a folder overrides its archive
    children = {_simple_name(child): child for child in archives_first}
    return {domain: children[names.plain(domain)] for domain in domains if names.plain(domain) in children}


def _places_in(top: Path, cache: Path, depth: int = 3) -> Iterator[Path]:
    """The archives below one folder are unpacked together, since one domain may be spread over several of them."""
    all_domains = [domain for benchmark in catalogue.BENCHMARKS.values() for domain in benchmark.images]
    parts = []
    folders = [top]
    for _ in range(depth + 1):
        yield from folders
        above_domains = [folder for folder in folders if not _domains_in(folder, all_domains)]
        children = [child for folder in above_domains for child in _children(folder)]
        parts += [child for child in children if child.is_file()]
        folders = [child for child in children if child.is_dir()]
    if parts and depth > 0:
        yield from _places_in(archives.unpack(parts, cache), cache, depth - 1)


def _download(wanted: Request, domains: Sequence[str]) -> dict[str, Path]:
    benchmark = catalogue.BENCHMARKS[wanted.dataset]
    console.say(f"fetching {wanted.dataset}: {benchmark.notice}")
    failures = []
    for remote in benchmark.copies:
        try:
            data_root.fetch(wanted, remote)
        except Error as error:
            failures.append(error)
            continue
        found = _locate(wanted, domains)
        if len(found) == len(domains):
            return found
    raise data_root.missing(wanted, _where_to_put(wanted, domains), failures)


def _where_to_put(wanted: Request, domains: Sequence[str]) -> str:
    folder = wanted.data_root / wanted.dataset
    remedy = f"Put the archive at {folder}.zip or the images in {folder / '<domain>' / '<class>'}, or give --data-root"
    return f"{remedy}. The domains are {console.join(domains)}"


# DomainNet's official lists


def _find_list(wanted: Request, domain_folder: Path | None, name: str) -> Path | None:
    """It is beside the domain's folder, or where it is downloaded to."""
    tops = [root / "domainnet" for root in data_root.roots(wanted)]
    if domain_folder:
        tops = [*domain_folder.parents[:2], *tops]
    return data_root.first_file(tops, ("", "splits", "image_list", "txt"), [name])


def _with_official_split(wanted: Request, domain: str, place: Path, rows: list[Row], table: Table) -> list[Row]:
    """The lists also leave out the duplicates that the archives still hold. Without them, the table is renamed."""
    listed = {}
    for split in "train", "test":
        path = _find_list(wanted, place, f"{domain}_{split}.txt")
        if path is None:
            table.name = "domainnet-unofficial"
            console.say(f"{domain}_{split}.txt is missing, so this runs as {table.name}; {FETCH_DOMAINNET} fetches it")
            return rows
        for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines():
            file = line.strip().rpartition(" ")[0]  # a line is <domain>/<class>/<file> <class number>
            listed[tuple(file.split("/")[-2:])] = split
    return [row._replace(split=listed[row.label, row.name]) for row in rows if (row.label, row.name) in listed]


def download_domainnet(wanted: Request) -> None:
    """Fetches all of DomainNet if a domain is missing, and otherwise the lists that the user's copy lacks."""
    domains = names.without(catalogue.BENCHMARKS["domainnet"].images, wanted.exclude)
    found = _locate(wanted, domains)
    if len(found) < len(domains):
        found = _download(wanted, domains)
    for domain in domains:
        for name in f"{domain}_train.txt", f"{domain}_test.txt":
            if not _find_list(wanted, found[domain], name):
                checksum = catalogue.DOMAINNET_LIST_CHECKSUMS[name]
                data_root.fetch(
                    wanted, catalogue.Remote(f"domainnet/{name}", checksum, (catalogue.DOMAINNET_LISTS + name,))
                )
