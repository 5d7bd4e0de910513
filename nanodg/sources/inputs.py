"""What a caller gives to `predict.Predictor`, as a list of images."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from nanodg import Error
from nanodg.sources import decoding, images, label_file, names, spreadsheet


class Input(NamedTuple):
    item: decoding.Item
    site: str = ""  # a label file's domain, or the folder
    is_sure: bool = False  # that the site is one, and not a class or a batch
    is_named: bool = True  # it was asked for by name, and not found in a folder


def gather(value: Any, classes: Collection[str], columns: Collection[str], saved: Collection[str]) -> Iterator[Input]:
    """`columns` is the flag for a label file, and `saved` is the run's."""
    if isinstance(value, Tensor):
        value = (value.detach().float() if value.is_floating_point() else value).cpu().numpy()
    if isinstance(value, Image.Image):
        yield Input(value)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "buif" and value.ndim != 4:
        yield Input(_from_array(value))
    elif isinstance(value, str | os.PathLike):
        path = os.path.expanduser(value)
        if os.path.isdir(path):
            listing = images.walk(Path(path))
            listing.need_images()
            keys = {names.key(label) for label in classes}
            yield from (_in_its_folder(file, keys)._replace(is_named=False) for file in listing.paths())
        elif not os.path.isfile(path):
            raise Error(f"there is no file or folder {path}; check the path")
        elif path.lower().endswith(spreadsheet.SUFFIXES):
            for _, entry in label_file.read_entries(Path(path), columns, saved, needs_class=False):
                yield Input(os.path.join(os.path.dirname(path), entry["path"]), f"{entry['domain']} in {path}", True)
        else:
            yield _in_its_folder(path, {names.key(label) for label in classes})
    elif isinstance(value, Iterable) and not isinstance(value, bytes):
        for member in value:
            yield from gather(member, classes, columns, saved)
    else:
        raise Error(f"cannot predict from a {type(value).__name__}; give paths, PIL images, arrays, or lists of these")


def _in_its_folder(path: str, class_keys: set[str]) -> Input:
    """As in a dataset, the folder above a class's folder is the site."""
    folder = Path(os.path.abspath(path)).parent
    if names.key(folder.name) not in class_keys:
        return Input(path, str(folder))
    return Input(path, os.path.join(*(part for part in folder.parent.parts if not names.split_of(part))), True)


def _from_array(array: np.ndarray) -> np.ndarray:
    """(H, W), (H, W, C) or (C, H, W), with 1, 3 or 4 channels: bytes, or floats in [0, 1]."""
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        array = np.moveaxis(array, 0, 2)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise Error(f"an array of shape {array.shape} is not an image; give (H, W), (H, W, 3), (3, H, W) or a batch")
    if array.ndim == 3 and np.nanmin(array) < -0.1:
        raise Error("an RGB array has negative values; give it in [0, 1], since the model does its own normalisation")
    if array.dtype == bool:
        array = array.astype(np.float32)
    if array.dtype.kind == "f" and np.nanmin(array) >= -0.1 and np.nanmax(array) <= 1.25:  # resizing overshoots
        array = (np.nan_to_num(array).clip(0, 1) * 255).round().astype(np.uint8)
    return array
