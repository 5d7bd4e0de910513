"""Finds and imports method files: scripts that define METHODS. One outside nanoDG is used only if the user names it.

A run is named after files, so it starts only if the code in memory is that of the files. In a notebook it may not be.
"""

import argparse
import importlib
import os
import re
import sys
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from nanodg import PACKAGE, SCRIPTS, Error, console, networks
from nanodg.runs import code_hash

REQUIRED = ("METHODS", "Settings", "preset", "build", "train")
FILE_MODULE = "nanodg_file_"  # how the name of a module from `load` starts
OTHER_NAMES = {"erm": "unconditional", "vrex": "rex"}
EXAMPLES = ("coral", "groupdro", "mixstyle", "mixup", "swad")  # each is a file in examples/
_FOLDERS: list[Path] = []  # that of the last method file from outside nanoDG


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
    return running(importlib.import_module(f"nanodg.{stem}"))


def find(name: str | Path) -> tuple[ModuleType, str]:
    """The module and the method that a user names: METHOD, FILE.py for the file's first method, or FILE.py:METHOD."""
    as_file = re.fullmatch(r"(.+\.py)(?::(.+))?", str(name))
    if as_file:
        loaded = running(load(Path(as_file[1])))
        return loaded, as_file[2] or loaded.METHODS[0]
    name = own_name(str(name), methods())
    stems = [stem for stem, names in method_files().items() if name in names]
    if not stems and name in EXAMPLES:
        return find(_example(name))
    if not stems:
        choices = ", ".join([*methods(), *EXAMPLES])
        raise Error(f"unknown method {name!r}; choose from {choices}, or give the path of a method file")
    if len(stems) > 1:
        choices = " or ".join(f"{stem}.py:{name}" for stem in stems)
        raise Error(f"several files have the method {name!r}; rename it in the METHODS of your copy, or give {choices}")
    return module(stems[0]), name


def own_name(name: str, known: Collection[str]) -> str:
    """nanoDG's name for what papers call ERM or CORAL. A known name stays as it is."""
    return name if name in known else OTHER_NAMES.get(name.lower(), name.lower())


def _example(name: str) -> Path:
    path = SCRIPTS / "examples" / f"{name}.py"
    if not path.exists():
        raise Error(f"{name} is examples/{name}.py in a clone of nanoDG; copy that file, and give its path")
    return path


def in_file(script_module: ModuleType, name: str) -> str:
    """The method that --method names in this script. If another script has it, that is the remedy."""
    name = own_name(name, script_module.METHODS)
    if name in script_module.METHODS:
        return name
    problem = f"{path_of(script_module).name} has no method {name!r}"
    if name in methods() or name in EXAMPLES:
        raise Error(f"{problem}; run python {console.quoted(script(find(name)[0]))} --method {name}")
    raise Error(f"{problem}; choose from {', '.join(script_module.METHODS)}")


def load(path: Path) -> ModuleType:
    """Runs a user's file from its text as it is now, so a notebook gets the latest edit."""
    path = path.expanduser().resolve()
    if not path.is_file():
        raise Error(f"there is no file {path}; check the path")
    if path.parent == SCRIPTS and path.stem in method_files():
        return module(path.stem)
    _import_from(path.parent)
    code_hash.LOADED[path] = path.read_bytes()
    loaded = ModuleType(f"{FILE_MODULE}{zlib.crc32(bytes(path)):08x}")
    loaded.__file__ = str(path)
    sys.modules[loaded.__name__] = loaded  # dataclasses look their module up there
    exec(compile(code_hash.LOADED[path], path, "exec", dont_inherit=True), vars(loaded))
    return loaded


def code_of(method: ModuleType, backbone: str) -> list[Path]:
    """The files that a run starts from. It runs the backbone's, so the user must have named that."""
    if not backbone.endswith(".py"):
        return [path_of(method)]
    loaded = load(Path(backbone))
    if not hasattr(loaded, "stages"):
        raise Error(f"{backbone} needs a function `stages` that returns an nn.Sequential; see examples/backbone.py")
    networks.FROM_FILES[backbone] = loaded.stages
    return [path_of(method), path_of(loaded)]


def _import_from(folder: Path) -> None:
    """A method imports the files beside it, as it does when it is run as a script, and not those of the one before."""
    for path, helper in imported().items():
        is_earlier = any(path.is_relative_to(earlier) for earlier in _FOLDERS if earlier != folder)
        is_ours = path.parent == SCRIPTS or path.is_relative_to(PACKAGE)
        if is_earlier and not is_ours and not hasattr(helper, "METHODS"):
            sys.modules.pop(helper.__name__, None)
    _FOLDERS[:] = [folder]
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]


def imported() -> dict[Path, ModuleType]:
    """The imported modules that some run's code includes, by their files."""
    names = {path.name for path in code_hash.LOADED}
    found = {}
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and os.path.basename(vars(module).get("__file__") or "") in names:
            found[path_of(module)] = module
    return {path: module for path, module in found.items() if path in code_hash.LOADED}


def running(module: ModuleType) -> ModuleType:
    """Checks a method file that Python has just run, and records its code."""
    if not hasattr(module, "__file__"):
        raise Error("a run is named after its method's file; save this code as mine.py, and call runner.train on that")
    path = path_of(module)
    missing = [name for name in REQUIRED if not hasattr(module, name)]
    if missing:
        raise Error(f"{path} is not a method file: it lacks {console.join(missing)}; see docs/new-method.md")
    if isinstance(module.METHODS, str):
        raise Error(f'{path}: METHODS needs a comma to be a tuple, as in ("{module.METHODS}",)')
    if is_outside(module):
        code_hash.LOADED[path] = path.read_bytes()
    code_hash.files_of(path)  # it reads the helpers now, so that a later edit is not taken for them
    return module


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


def name_of(module: ModuleType, flags: Mapping[str, Any]) -> str:
    """What `find` takes for the method that these flags choose in this file."""
    method = flags.get("method", module.METHODS[0])
    return f"{path_of(module)}:{method}" if is_outside(module) else method


def checked_hash(method: ModuleType, backbone: str) -> str:
    """The hash of a run's code. It stops if a file has been edited since Python read it."""
    starts = code_of(method, backbone)
    for path in code_hash.files_of(*starts) | code_hash.PACKAGE_FILES:
        if not code_hash.is_as_loaded(path):
            raise Error(f"{path} was edited after Python imported it; restart Python to use the edit")
    return code_hash.of(*starts)


def add_file_flags(parser: argparse.ArgumentParser) -> None:
    """For a script that opens runs. Opening a run executes no file that the user has not named."""
    for flag in "method", "backbone":
        parser.add_argument(f"--{flag}", metavar="FILE", help=f"the {flag}'s file, if the run has one of your own")
    parser.add_argument("--weights", metavar="FILE", help="a frozen run's pretrained weights, if they have moved")
