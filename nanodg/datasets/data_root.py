"""Where datasets are looked for, and downloaded to."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from nanodg import Error, download
from nanodg.datasets import catalogue


class Request(NamedTuple):
    dataset: str
    exclude: Sequence[str]
    data_root: Path
    cache: Path


def roots(wanted: Request) -> list[Path]:
    return list(dict.fromkeys([wanted.data_root, wanted.cache]))


def fetch(wanted: Request, remote: catalogue.Remote | catalogue.OnHub) -> Path:
    """Downloads into the data root, or into the cache if the data root is read-only."""
    path = wanted.data_root / remote.name
    probe = path.with_name(f".{path.name}.probe")
    try:  # on Windows, trying is the only way to find out
        path.parent.mkdir(parents=True, exist_ok=True)
        probe.touch()
        probe.unlink(missing_ok=True)
    except OSError:
        path = wanted.cache / remote.name
    if isinstance(remote, catalogue.OnHub):
        return download.from_hub(remote.repository, remote.revision, path)
    return download.fetch(remote.urls, path, remote.checksum)


def missing(wanted: Request, remedy: str, failures: Sequence[object] = ()) -> Error:
    places = " or ".join(str(root) for root in roots(wanted))
    tried = "".join(f"\n  could not fetch {failure}" for failure in failures)
    return Error(f"{wanted.dataset} is not in {places}{tried}\n{remedy}")


def first_file(tops: Sequence[Path], folders: Sequence[str], names: Sequence[str]) -> Path | None:
    return next((Path(*parts) for parts in product(tops, folders, names) if Path(*parts).is_file()), None)
