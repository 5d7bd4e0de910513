"""What a caller gives to `predict.Predictor`, as a list of images."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from nanodg import Error, console
from nanodg.datasets import images, names
from nanodg.own import label_file, skipping, spreadsheet


class Input(NamedTuple):
    item: str | Image.Image | np.ndarray  # a file's path, or an image in memory
    site: str = ""  # a label file's domain, or the folder
    is_sure: bool = False  # that the site is one, and not a class or a batch
    is_named: bool = True  # it was asked for by name, and not found in a folder


def gather(value: Any, classes: Collection[str], flags: label_file.Flags) -> Iterator[Input]:
    if isinstance(value, Tensor):
        value = (value.detach().float() if value.is_floating_point() else value).cpu().numpy()
    if isinstance(value, Image.Image):
        yield Input(value)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "buif" and value.ndim != 4:
        yield Input(_from_array(value))
    elif isinstance(value, str | os.PathLike):
        yield from _from_path(os.path.expanduser(value), classes, flags)
    elif isinstance(value, Iterable) and not isinstance(value, bytes):
        for member in value:
            yield from gather(member, classes, flags)
    else:
        raise Error(f"cannot predict from a {type(value).__name__}; give paths, PIL images, arrays, or lists of these")


def _from_path(path: str, classes: Collection[str], flags: label_file.Flags) -> Iterator[Input]:
    class_keys = {names.key(label) for label in classes}
    if os.path.isdir(path):
        listing = images.walk(Path(path))
        listing.need_images()
        kept = skipping.without(listing.relative_paths(), flags.skip)
        masks = set() if skipping.KEEP_ALL in flags.skip else skipping.suspected_masks(listing.root, kept)
        if masks:
            remedy = f"--skip {console.quoted(sorted(masks))} leaves them out"
            console.say(f"labelling files in {path} that training would take for masks; {remedy}")
        for file in sorted(os.path.join(listing.root, *relative.split("/")) for relative in kept):
            yield _in_its_folder(file, class_keys)._replace(is_named=False)
    elif not os.path.isfile(path):
        raise Error(f"there is no file or folder {path}; check the path")
    elif path.lower().endswith(spreadsheet.SUFFIXES):
        for entry in label_file.read_images(Path(path), flags):
            yield Input(os.path.join(os.path.dirname(path), entry.path), f"{entry.domain} in {path}", is_sure=True)
    elif not skipping.matches(os.path.basename(path), flags.skip):
        yield _in_its_folder(path, class_keys)


def _in_its_folder(path: str, class_keys: set[str]) -> Input:
    """As in a dataset, the folder above a class's folder is the site."""
    folder = Path(os.path.abspath(path)).parent
    if names.key(folder.name) not in class_keys:
        return Input(path, str(folder))
    return Input(path, os.path.join(*(part for part in folder.parent.parts if not names.split_of(part))), True)


def _from_array(array: np.ndarray) -> np.ndarray:
    """(H, W), (H, W, C) or (C, H, W), with 1, 3 or 4 channels. Three are RGB."""
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        array = np.moveaxis(array, 0, 2)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise Error(f"an array of shape {array.shape} is not an image; give (H, W), (H, W, 3), (3, H, W) or a batch")
    if array.ndim == 3 and np.nanmin(array) < -0.1:
        raise Error("an RGB array has negative values; give it in [0, 1], since the model does its own normalisation")
    if array.dtype == bool:
        array = array.astype(np.uint8) * 255
    return array


def as_bytes_if_in_unit_range(image: Input, grey_too: bool) -> Input:
    """Floats in [0, 1] are an ordinary image. But if a run was trained on float files, a grey array is like those."""
    array = image.item
    if not isinstance(array, np.ndarray) or array.dtype.kind != "f" or (array.ndim == 2 and not grey_too):
        return image
    if np.nanmin(array) < -0.1 or np.nanmax(array) > 1.25:  # resizing overshoots
        return image
    return image._replace(item=(np.nan_to_num(array).clip(0, 1) * 255).round().astype(np.uint8))
