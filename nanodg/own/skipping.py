"""--skip, and the masks that come with many datasets, which must never be trained on unnoticed.

A mask is known by three signs: a name such as `x_mask.png` or `masks/x.png`, a photo `x` that it belongs to, and a
few flat colours. With all three, it is left out. With two, the run stops and asks.
"""

import glob
import posixpath
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nanodg import Error, console
from nanodg.console import Ask, Offer
from nanodg.datasets import decoding, names

MASK_WORD = re.compile(
    r"(^|[ _.-]|no|un|(?<=\d))(mask|seg|segmentation|gt|ground[ _-]?truth|label|annotation|trimap)(s|ed)?(?![a-z])"
)
KEEP_ALL = ""  # the pattern of `--skip=`
SAMPLE = 5  # images are opened to see whether they are flat


def matches(path: str, patterns: Collection[str]) -> bool:
    """Whether a pattern fits the name of the file, or of a folder above it. `a/b` fits b inside a."""
    if not patterns:
        return False
    parts = names.fold(path).split("/")
    for pattern in patterns:
        wanted = names.fold(pattern).replace("\\", "/").removeprefix("./").strip("/").split("/")
        for start in range(len(parts) - len(wanted) + 1):
            if pattern != KEEP_ALL and all(map(fnmatchcase, parts[start:], wanted)):
                return True
    return False


def without(paths: Sequence[str], patterns: Collection[str]) -> list[str]:
    """The paths that --skip leaves."""
    kept = [path for path in paths if not matches(path, patterns)]
    if set(patterns) - {KEEP_ALL}:
        console.say(f"--skip leaves out {len(paths) - len(kept):,} of {len(paths):,} images")
    if paths and not kept:
        raise Error(f"--skip {console.join(patterns)} leaves no image; give a narrower pattern")
    return kept


def without_masks(root: Path, paths: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The paths that --skip leaves, less those of masks."""
    paths = without(paths, patterns)
    if KEEP_ALL in patterns:
        return paths
    suspects = _by_mask_word(paths)
    others = set(paths).difference(*suspects.values())
    if not others and len(suspects) == 1 and are_masks(root, paths):
        keep = Offer("If they are the images to classify", {"--skip": [*patterns, KEEP_ALL]})
        raise Ask(f"all the images look like masks, such as {root / paths[0]}. Give the photos in their place.", [keep])
    certain, doubtful = _judge(root, paths, suspects)
    if doubtful:
        raise _question(root, paths, patterns, doubtful)
    masks = {path for pattern in certain for path in suspects[pattern]}
    if masks:
        console.say(f"skipped {len(masks):,} masks, named {console.join(certain)}; --skip= keeps them")
    return [path for path in paths if path not in masks]


def suspected_masks(root: Path, paths: Sequence[str]) -> set[str]:
    """Patterns for the images that training would leave out, or ask about."""
    certain, doubtful = _judge(root, paths, _by_mask_word(paths))
    return {*certain, *doubtful}


def _judge(root: Path, paths: Sequence[str], suspects: dict[str, list[str]]) -> tuple[list[str], list[str]]:
    """The patterns of the masks that are certain, and of those that are doubtful."""
    others = set(paths).difference(*suspects.values())
    if not others:  # such as the classes `mask` and `no_mask`, so a name alone is no sign
        suspects = {pattern: members for pattern, members in suspects.items() if all_flat(root, members)}
        others = set(paths).difference(*suspects.values())
    if not others:
        return [], []
    certain = []
    doubtful = _flat_twins(root, others)
    all_stems = Counter(_stem(path) for path in paths)
    for pattern, members in suspects.items():
        own_stems = Counter(_stem(path) for path in members)
        wanted = [_photo_of(path) for path in members]
        with_photo = sum(all_stems[stem] > own_stems[stem] for stem in wanted)  # the photo is not itself a member
        have_photos = with_photo > len(members) / 2
        are_flat = all_flat(root, members)
        if have_photos and are_flat:
            certain.append(pattern)
        elif have_photos or are_flat:
            doubtful.append(pattern)
    return certain, doubtful


def _question(root: Path, paths: Sequence[str], given: Sequence[str], doubtful: list[str]) -> Ask:
    affected = [path for path in paths if matches(path, doubtful)]
    offers = [
        Offer("To leave them out", {"--skip": [*given, *doubtful]}),
        Offer("If they are images to classify", {"--skip": [*given, KEEP_ALL]}),
    ]
    return Ask(f"{len(affected):,} images in {root} may be masks, such as {affected[0]}.", offers)


def _stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0].lower()


def _by_mask_word(paths: Sequence[str]) -> dict[str, list[str]]:
    """The paths that have a mask's word in them, by a --skip pattern that fits them."""
    suspects: dict[str, list[str]] = {}
    for path in paths:
        pattern = _pattern_for(path.lower())
        if pattern:
            suspects.setdefault(pattern, []).append(path)
    return suspects


def _pattern_for(path: str) -> str | None:
    *folders, file = path.split("/")
    in_file = MASK_WORD.search(file)
    if in_file:  # with its extension, the pattern does not fit a folder such as no_mask
        start = "*" if in_file.start() > 0 else ""
        return f"{start}{in_file[0]}*{posixpath.splitext(file)[1]}"
    for folder in reversed(folders):
        if MASK_WORD.search(folder):
            return glob.escape(folder)
    return None


def _photo_of(mask: str) -> str:
    """`x` for x_mask.png, x_mask_2.png, mask_x.png and masks/x.png."""
    stem = _stem(mask)
    word = MASK_WORD.search(stem)
    if word is None:
        return stem
    return stem[: word.start()] or stem[word.end() :].lstrip(" _.-")


def _flat_twins(root: Path, paths: Collection[str]) -> list[str]:
    """Patterns for flat images that are named after a photo beside them, as 1.png or 1_lesion.png beside 1.bmp."""
    by_name = defaultdict(list)
    for path in sorted(paths):
        by_name[posixpath.splitext(path)[0]].append(path)
    pairs = defaultdict(list)  # each such image and its photo, by a pattern that fits the image
    for name, files in by_name.items():
        for image, photo in permutations(files, 2):
            pairs[f"*{posixpath.splitext(image)[1].lower()}"].append((image, photo))
        ending = re.search(r"[ _-][A-Za-z]+$", name)
        if ending and name[: ending.start()] in by_name:
            pairs[f"*{ending[0].lower()}.*"].append((files[0], by_name[name[: ending.start()]][0]))
    patterns = []
    for pattern, found in pairs.items():
        twins, photos = zip(*found, strict=True)
        if all_flat(root, twins) and not all_flat(root, photos):
            patterns.append(pattern)
    return patterns


def are_masks(root: Path, paths: Sequence[str]) -> bool:
    """By their names and their colours."""
    return all(_pattern_for(path.lower()) for path in paths) and all_flat(root, paths)


def all_flat(root: Path, paths: Sequence[str]) -> bool:
    """Whether a sample of these images has a few colours each, as masks do."""
    step = max(1, len(paths) // SAMPLE)
    for path in paths[::step][:SAMPLE]:
        values = _peek(root / path)
        if values is None or len(np.unique(values)) > 32:
            return False
    return True


def _peek(path: Path) -> NDArray[Any] | None:
    """Some of an image's values as they are stored, or None if it cannot be read."""
    try:
        with warnings.catch_warnings(action="ignore"), decoding.open_image(str(path)) as image:
            return np.asarray(image.resize((64, 64), Image.Resampling.NEAREST))
    except Exception:  # each decoder has its own errors, and decoding names the file
        return None
