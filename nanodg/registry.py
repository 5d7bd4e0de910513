"""Finds the method files. A method file is a script beside conditional.py that defines METHODS."""

import importlib
import re
from pathlib import Path
from types import ModuleType

from nanodg import SCRIPTS, Error, console


def method_files() -> dict[str, list[str]]:
    """The methods in each file, by the file's stem. It reads the files as text, and runs none of them."""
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
    """Imports a method file. It looks nowhere else, so a name from a run folder cannot run other code."""
    if not isinstance(stem, str) or stem not in method_files():
        raise Error(f"there is no method file {stem!r} in {SCRIPTS}; it has {console.join(method_files())}")
    return importlib.import_module(f"nanodg.{stem}")


def find(method: str) -> ModuleType:
    """Imports the file that has this method."""
    stems = methods()
    if method not in stems:
        raise Error(f"unknown method {method!r}; choose from {', '.join(stems)}")
    return module(stems[method])


def script(module: ModuleType) -> list[str]:
    """What follows `python` in the command that runs a method file."""
    is_installed = Path(__file__).resolve().parent == SCRIPTS
    return ["-m", module.__name__] if is_installed else [str(module.__file__)]
