"""Finding the image files in a folder. nanoDG's own runs, figures and cache are never among them."""

import os
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from nanodg import Error, console, files
from nanodg.datasets import archives, decoding

# What systems and tools leave in folders. Nothing in these is worth a note.
JUNK = {"__macosx", "thumbs.db", "@eadir", "$recycle.bin", "system volume information", ".ipynb_checkpoints", ".git"}
PLOT_NAME = re.compile(r"(table|samples(-page\d+)?)\.png")
Parts = tuple[str, ...]


@dataclass
class Listing:
    root: Path
    images: dict[Parts, list[str]] = field(default_factory=dict)  # the files of each folder that has any
    empty_folders: list[str] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    hidden_folders: list[str] = field(default_factory=list)

    def relative_paths(self) -> list[str]:
        return ["/".join((*parts, file)) for parts, names in self.images.items() for file in names]

    def keep(self, relative_paths: Collection[str]) -> None:
        self.images = {}
        for path in relative_paths:
            *parts, file = path.split("/")
            self.images.setdefault(tuple(parts), []).append(file)

    def need_images(self) -> None:
        """It says what was left out."""
        hidden = [folder for folder in self.hidden_folders if walk(Path(folder)).images]
        packed = [path for path in self.other_files if archives.SUFFIX.search(path)]
        suffixes = Counter(os.path.splitext(path)[1].lower() or "extensionless" for path in self.other_files)
        counts = console.join(f"{count:,} {suffix}" for suffix, count in suffixes.most_common())
        for kind, paths in ("hidden folders", hidden), ("empty folders", self.empty_folders), ("archives", packed):
            if paths:
                console.say(f"skipped these {kind}: {console.join(paths)}")
        if not self.images:
            remedy = f"{counts} files are not read; convert them to {decoding.FORMAT_NAMES}"
            raise Error(f"{self.root} holds no image: {remedy if counts else 'check the path'}")
        if counts:
            console.say(f"skipped files in {self.root} that are not {decoding.FORMAT_NAMES}: {counts}")


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """What is in a folder, sorted by name, without junk."""
    with os.scandir(folder) as found:
        return sorted((entry for entry in found if entry.name.lower() not in JUNK), key=lambda entry: entry.name)


def walk(root: Path, unread: Collection[str] = ()) -> Listing:
    """The images at any depth, except in the top folders `unread`."""
    listing = Listing(root)
    with console.progress(f"listing {root.name}", None, unit="file") as bar:

        def visit(folder: str, parts: Parts, ancestors: set[str]) -> None:
            real_path = os.path.realpath(folder)
            if real_path in ancestors:  # links are followed, but not in circles
                return
            inside = entries(folder)
            if not inside:
                listing.empty_folders.append(folder)
            for entry in inside:
                is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                if entry.name.startswith("."):
                    if is_folder:
                        listing.hidden_folders.append(entry.path)
                elif _is_ours(entry, is_folder):
                    continue
                elif is_folder:
                    if parts or entry.name not in unread:
                        visit(entry.path, (*parts, entry.name), ancestors | {real_path})
                elif decoding.is_image(entry):
                    listing.images.setdefault(parts, []).append(entry.name)
                    bar.update()
                else:
                    listing.other_files.append(entry.path)

        visit(str(root), (), set())
    return listing


def _is_ours(entry: os.DirEntry[str], is_folder: bool) -> bool:
    """A run's folder, the cache, or a plot that nanoDG saves outside a run's folder."""
    if is_folder:
        return bool(files.RUN_NAME.search(entry.name)) or Path(entry, files.CACHE_TAG).exists()
    if not PLOT_NAME.fullmatch(entry.name) or not entry.is_file():
        return False
    return b"Software\0Matplotlib" in Path(entry).read_bytes()[:200]
