"""Finds MNIST in each of its usual layouts, or downloads it."""

import gzip
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nanodg import Error, console
from nanodg.datasets import catalogue, data_root
from nanodg.datasets.data_root import Request


def read(wanted: Request) -> list[NDArray[np.uint8]]:
    """The training images and labels, then the test images and labels."""
    if not all(_find(wanted, remote) for remote in catalogue.MNIST):
        console.say(f"fetching MNIST: {catalogue.MNIST_NOTICE}")
    arrays: list[NDArray[np.uint8]] = []
    for remote in catalogue.MNIST:
        try:
            path = _find(wanted, remote) or data_root.fetch(wanted, remote)
        except Error as error:
            path = wanted.data_root / remote.name
            remedy = f"Put {path.name} and the other three files in {path.parent}, give --data-root, or use digits"
            raise data_root.missing(wanted, remedy, [error]) from error
        is_labels = "labels" in remote.name
        try:
            array = _read_idx(path, (-1,) if is_labels else (-1, 28, 28))
            if is_labels and (len(array) != len(arrays[-1]) or array.max() > 9):
                raise ValueError("the labels do not fit the images")
        except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise Error(f"{path} is damaged; delete it to have it fetched again") from error
        arrays.append(array)
    return arrays


def _find(wanted: Request, remote: catalogue.Remote) -> Path | None:
    name = Path(remote.name).stem
    folders = ("MNIST/raw", "MNIST/MNIST/raw", "MNIST", "mnist", "")
    return data_root.first_file(data_root.roots(wanted), folders, (name, f"{name}.gz", name.replace("-idx", ".idx")))


def _read_idx(path: Path, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """MNIST's format: four bytes of type, four for the length of each dimension, and then the values."""
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        content = gzip.decompress(content)
    array = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    if len(array) != int.from_bytes(content[4:8]):
        raise ValueError("the file is cut short")
    return array
