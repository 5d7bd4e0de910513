"""Finding the image files in a folder."""

import os
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from nanodg import Error, console
from nanodg.sources import decoding

# What systems and tools leave in folders. Nothing in these is worth a note.
JUNK = {"__macosx", "thumbs.db", "@eadir", "$recycle.bin", "system volume information", ".ipynb_checkpoints", ".git"}
Parts = tuple[str, ...]


@dataclass
class Listing:
    root: Path
    images: dict[Parts, list[str]] = field(default_factory=dict)  # the files of each folder that has any
    folders: list[Parts] = field(default_factory=list)  # all of them
    other_files: Counter[str] = field(default_factory=Counter)  # by suffix
    hidden_folders: list[str] = field(default_factory=list)  # that hold images

    def paths(self) -> list[str]:
        return sorted(os.path.join(self.root, *parts, file) for parts, files in self.images.items() for file in files)

    def need_images(self) -> None:
        if self.images:
            return
        if self.other_files:
            found = console.join(suffix for suffix, _ in self.other_files.most_common())
            raise Error(
                f"{self.root} holds no image: {found} files are not read; convert them to {decoding.FORMAT_NAMES}"
            )
        raise Error(f"{self.root} holds no image; check the path")


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """What is in a folder, sorted by name, without junk and hidden files."""
    return [entry for entry in _all_entries(folder) if not entry.name.startswith(".")]


def _all_entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        return sorted((entry for entry in found if entry.name.lower() not in JUNK), key=lambda entry: entry.name)


def list_folder(root: Path, skip: Collection[str] = ()) -> Listing:
    """The images at any depth, except in the top folders `skip`. It says what it leaves out."""
    listing = Listing(root)
    with console.progress(f"listing {root.name}", None, unit="file") as bar:

        def visit(folder: str, parts: Parts, ancestors: set[str]) -> None:
            real_path = os.path.realpath(folder)
            if real_path in ancestors:  # links are followed, but not in circles
                return
            for entry in _all_entries(folder):
                is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                if entry.name.startswith("."):
                    if is_folder and _holds_an_image(entry.path):
                        listing.hidden_folders.append(entry.path)
                elif is_folder:
                    if parts or entry.name not in skip:
                        listing.folders.append((*parts, entry.name))
                        visit(entry.path, (*parts, entry.name), ancestors | {real_path})
                elif decoding.is_image(entry):
                    listing.images.setdefault(parts, []).append(entry.name)
                    bar.update()
                else:
                    listing.other_files[os.path.splitext(entry.name)[1].lower() or "extensionless"] += 1

        visit(str(root), (), set())
    if listing.hidden_folders:
        console.say(f"skipped hidden folders that hold images: {console.join(listing.hidden_folders)}")
    if listing.other_files and listing.images:
        counts = console.join(f"{count:,} {suffix}" for suffix, count in listing.other_files.most_common())
        console.say(f"skipped files in {root} that are not {decoding.FORMAT_NAMES}: {counts}")
    return listing


def _holds_an_image(folder: str) -> bool:
    return any(decoding.has_image_suffix(name) for _, _, files in os.walk(folder) for name in files)
