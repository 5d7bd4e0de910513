"""Finds and imports method files: scripts that define METHODS. One outside nanoDG is used only if the user names it."""

import importlib
import re
import sys
import zlib
from pathlib import Path
from types import ModuleType

from nanodg import PACKAGE, SCRIPTS, Error, console
from nanodg.runs import code_hash

REQUIRED = ("METHODS", "Settings", "preset", "build", "train")
FILE_HELP = "the method's file, for a run of a method of your own"


def method_files() -> dict[str, list[str]]:
    """The methods in each script beside conditional.py, by its stem. It reads the files as text, and runs none."""
    found = {}
    for path in sorted(SCRIPTS.glob("*.py")):
        text = path.read_text("utf-8", "replace")
        listing = re.search(r"^METHODS\b[^=\n]*= *[(\[]([^)\]]*)", text, re.MULTILINE)
        if listing:
            found[path.stem] = re.findall(r"[\"']([^\"']+)[\"']", listing[1])
    return found


def methods() -> dict[str, str]:
    """The stem of each method's file."""
    return {method: stem for stem, names in method_files().items() for method in names}


def module(stem: object) -> ModuleType:
    """Imports a script beside conditional.py. It looks nowhere else, so a run folder cannot name other code."""
    if not isinstance(stem, str) or stem not in method_files():
        raise Error(f"there is no method file {stem!r} in {SCRIPTS}; if it is elsewhere, name it with --method FILE")
    return importlib.import_module(f"nanodg.{stem}")


def find(name: str | Path) -> tuple[ModuleType, str]:
    """The module and the method that a user names: METHOD, FILE.py for the file's first method, or FILE.py:METHOD."""
    as_file = re.fullmatch(r"(.+\.py)(?::(.+))?", str(name))
    if as_file:
        loaded = load(Path(as_file[1]))
        return loaded, as_file[2] or loaded.METHODS[0]
    stems = [stem for stem, names in method_files().items() if name in names]
    if not stems:
        raise Error(f"unknown method {name!r}; choose from {', '.join(methods())}, or give the path of a method file")
    if len(stems) > 1:
        choices = " or ".join(f"{stem}.py:{name}" for stem in stems)
        raise Error(f"several files have the method {name!r}; rename it in the METHODS of your copy, or give {choices}")
    return module(stems[0]), str(name)


def load(path: Path) -> ModuleType:
    """Runs a method file from its text as it is now, so a notebook gets the latest edit."""
    path = path.expanduser().resolve()
    if not path.is_file():
        raise Error(f"there is no file {path}; check the path")
    if path.parent == SCRIPTS:
        return module(path.stem)
    if str(path.parent) not in sys.path:  # it may import the files beside it, as it can when it is run as a script
        sys.path.insert(0, str(path.parent))
    text = path.read_bytes()
    loaded = ModuleType(f"nanodg_method_{zlib.crc32(bytes(path)):08x}")
    loaded.__file__ = str(path)
    sys.modules[loaded.__name__] = loaded  # dataclasses look their module up there
    exec(compile(text, path, "exec", dont_inherit=True), vars(loaded))
    code_hash.LOADED[path] = text
    missing = [name for name in REQUIRED if not hasattr(loaded, name)]
    if missing:
        raise Error(f"{path} is not a method file: it lacks {console.join(missing)}; see docs/new-method.md")
    return loaded


def path_of(module: ModuleType) -> Path:
    return Path(str(module.__file__)).resolve()


def is_outside(module: ModuleType) -> bool:
    """Whether this method file lies outside nanoDG."""
    return path_of(module).parent != SCRIPTS


def script(module: ModuleType) -> list[str]:
    """What follows `python` in the command that runs a method file."""
    if SCRIPTS == PACKAGE and not is_outside(module):  # it is installed
        return ["-m", module.__name__]
    return [str(path_of(module))]
