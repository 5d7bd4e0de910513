"""From a name in a label file to the image on the disk.

train/0001.jpg                 a path from the file's folder, or an absolute one
0001                           finds north/0001.JPG: the end of a path, in any letter case, without its extension
7                              finds 007.png, if nothing is called 7: a spreadsheet has dropped the zeros
/home/ann/data/im/0001.jpg     finds im/0001.jpg: a path from another machine
"""

import os
import posixpath
import re
from collections import defaultdict
from pathlib import Path

from nanodg.datasets import images, names

Parts = tuple[str, ...]
ZEROS = "/"  # in the index, it stands for the leading zeros of a number; no file's name has it


class Finder:
    def __init__(self, root: Path, folder: str = "") -> None:
        """`root` is the label file's folder, and `folder` is where --columns says that the images are."""
        self.root = root
        self.folder = Path(folder).as_posix() if folder else ""
        self._indexes: dict[str, dict[str, list[Parts]]] = {}

    def find(self, name: str) -> list[str]:
        """The paths, from the root, of all images that this name fits equally well."""
        name = name.replace("\\", "/")
        path = posixpath.normpath(posixpath.join(self.folder, name))
        if os.path.isfile(os.path.join(self.root, path)):
            return [path]
        start, listed = self._where_to_search(posixpath.normpath(name))
        file = names.fold(listed[-1])
        same_name = self._index(start).get(file) or self._index(start).get(ZEROS + file, [])
        fits = [parts for parts in same_name if _ends_with(parts[:-1], listed[:-1])]
        if not fits:
            moved = [parts for parts in same_name if self._is_moved(listed, parts)]
            longest = max(map(len, moved), default=0)
            fits = [parts for parts in moved if len(parts) == longest]
        return [posixpath.join(start, *parts) for parts in fits]

    def _where_to_search(self, name: str) -> tuple[str, Parts]:
        """A folder, and the parts of the name that lie below it."""
        above, file = posixpath.split(name)
        if os.path.isabs(name) and os.path.isdir(above):
            return above, (file,)
        parts = tuple(name.split("/"))
        steps_up = parts.count("..")
        if 0 < steps_up < len(parts):
            return self.folder or "/".join(parts[:steps_up]), parts[steps_up:]
        return self.folder, parts

    def _is_moved(self, listed: Parts, found: Parts) -> bool:
        """Whether the listed path is the one found, below a folder that this machine lacks."""
        if not _ends_with(listed[:-1], found[:-1]):
            return False
        lost_folder = "/".join(listed[: len(listed) - len(found)])
        return not os.path.isdir(os.path.join(self.root, self.folder, lost_folder))

    def _index(self, start: str) -> dict[str, list[Parts]]:
        """The images below a folder, by their names with and without the extension."""
        if start not in self._indexes:
            index = defaultdict(list)
            top = self.root / start
            found = images.walk(top).images if os.path.isdir(top) else {}
            for folders, files in found.items():
                for file in files:
                    for spelling in {names.fold(file), names.fold(posixpath.splitext(file)[0])}:
                        index[spelling].append((*folders, file))
                        if re.match(r"0\d+(\.|$)", spelling):
                            index[ZEROS + re.sub(r"^0+(?=\d)", "", spelling)].append((*folders, file))
            self._indexes[start] = index
        return self._indexes[start]

    def folders_with(self, name: str) -> list[str]:
        """Each folder above an image that has this file name, whatever the rest of the name says."""
        file = posixpath.basename(name.replace("\\", "/"))
        folders = []
        for parts in self._index("").get(names.fold(file), []):
            folders += ["/".join(parts[:depth]) for depth in range(1, len(parts))]
        return list(dict.fromkeys(folders))


def _ends_with(parts: Parts, end: Parts) -> bool:
    if len(end) > len(parts):
        return False
    return all(names.fold(a) == names.fold(b) for a, b in zip(reversed(parts), reversed(end), strict=False))
