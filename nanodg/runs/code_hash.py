"""A hash of the code that trains a run. It is part of the run's name, so edited code starts a new run.

It covers the method's file, and the scripts and the user's own modules that it imports. Their comments, docstrings and
formatting do not count, and neither do installed libraries. The package counts by its number in version.py.
"""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

from nanodg import PACKAGE, SCRIPTS, Error
from nanodg.runs import version

PACKAGE_FILES = {SCRIPTS / "data.py", SCRIPTS / "evaluate.py"}
PACKAGE_FILES |= {
    PACKAGE / f"{name}.py" for name in ("runner", "supervisor", "settings", "recipes", "networks", "adversary")
}
PACKAGE_FILES |= {
    path for part in ("datasets", "backbones", "training", "own") for path in PACKAGE.glob(f"{part}/*.py")
}

# Each file as it was when this process loaded it. That is the code that runs, whatever is on disk by now.
LOADED = {path: path.read_bytes() for path in [*SCRIPTS.glob("*.py"), *PACKAGE_FILES]}


def of(*files: Path) -> str:
    return _with_package(files_of(*files))


def _with_package(paths: Iterable[Path]) -> str:
    package = of_package()
    edit = "" if package == version.FILES else package
    return _hash([str(version.NUMBER), edit, *(_canonical_file(LOADED[path], path) for path in paths)])


def of_package() -> str:
    return _hash(_canonical_file(LOADED[path], path) for path in PACKAGE_FILES)


def of_trunk(backbone: str) -> str:
    """The code between an image's pixels and its frozen features."""
    paths = set(PACKAGE.glob("backbones/*.py"))
    if backbone.endswith(".py"):
        paths |= files_of(Path(backbone).expanduser().resolve())
    return _with_package(paths)


def _hash(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(texts)).encode()).hexdigest()[:8]


def is_as_loaded(path: Path) -> bool:
    now = path.read_bytes()
    return now == LOADED[path] or _canonical_file(now, path) == _canonical_file(LOADED[path], path)


def files_of(*files: Path) -> set[Path]:
    """These files, and those that they import, apart from the package's."""
    found = set()
    todo = list(files)
    while todo:
        path = todo.pop()
        if path not in found and path not in PACKAGE_FILES:
            found.add(path)
            for name in _imports(parse(LOADED.setdefault(path, path.read_bytes()), path)):
                todo += _files_on_the_way(name, path)
    return found


@cache
def parse(text: bytes, path: Path) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError as error:
        raise Error(f"{path} has a syntax error on line {error.lineno}; correct it") from error


@cache
def _imports(tree: ast.Module) -> list[str]:
    """The dotted names that a file imports, such as nanodg.film or .helpers.WEIGHT."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            prefix = "." * node.level + (f"{node.module}." if node.module else "")
            names += [prefix + alias.name for alias in node.names]
    return names


def _files_on_the_way(dotted: str, importer: Path) -> Iterator[Path]:
    """The root scripts and the user's files that importing this name would run. It imports nothing itself."""
    parts = dotted.lstrip(".").split(".")
    levels_up = len(dotted) - len(dotted.lstrip("."))
    if parts[0] == "nanodg":
        script = SCRIPTS / f"{parts[1]}.py" if len(parts) > 1 else None
        if script in LOADED:
            yield script
        return
    if dotted.startswith("__main__"):
        raise Error(f"{importer} imports __main__, which no run's name can cover; put those values in its Settings")
    if not levels_up and parts[0] in (*sys.stdlib_module_names, "torch"):
        return
    folders = [str(importer.parents[levels_up - 1])] if levels_up else None
    for part in parts:
        spec = importlib.util.find_spec(part) if folders is None else PathFinder.find_spec(part, folders)
        if spec is None:
            return
        folders = list(spec.submodule_search_locations or [])
        place = Path(spec.origin or folders[0]).resolve()
        if {"site-packages", "dist-packages"} & set(place.parts):
            return
        if place.suffix == ".py":
            yield place


@cache
def _canonical_file(text: bytes, path: Path) -> str:
    return _canonical(parse(text, path))


def _canonical(node: object) -> str:
    """The syntax tree as text, without docstrings. It skips empty fields, so all Python versions agree."""
    if isinstance(node, list):
        code = [item for item in node if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant))]
        return "[" + ",".join(_canonical(item) for item in code) + "]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = [f"{name}={_canonical(value)}" for name, value in ast.iter_fields(node) if value not in (None, [])]
    return f"{type(node).__name__}({','.join(fields)})"
