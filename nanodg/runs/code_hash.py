"""A hash of the code that trains a run. It is part of the run's name, so edited code starts a new run.

It covers whole files: the method's, the scripts and the user's own modules that it imports, and the parts of nanoDG
that can change a result. Comments, docstrings, formatting and installed libraries do not count.
"""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Iterator
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

from nanodg import PACKAGE, SCRIPTS, Error

ALWAYS = {SCRIPTS / "data.py", SCRIPTS / "evaluate.py"}
ALWAYS |= {PACKAGE / f"{name}.py" for name in ("runner", "supervisor", "settings", "recipes", "networks", "adversary")}
ALWAYS |= {path for folder in ("backbones", "training") for path in PACKAGE.glob(f"{folder}/*.py")}
# The data's fingerprint covers what the readers produce. It does not cover the pixels or the split, which these decide.
AFTER_READING = ("table", "names", "decoding", "pixel_ranges", "pixel_cache", "copies", "splitting", "units")
ALWAYS |= {PACKAGE / "sources" / f"{name}.py" for name in AFTER_READING}

# Each file as it was when this process loaded it. That is the code that runs, whatever is on disk by now.
LOADED = {path: path.read_bytes() for path in [*SCRIPTS.glob("*.py"), *ALWAYS]}


def of(*files: Path) -> str:
    return _hash(files_of(*files))


def of_trunk(backbone: str) -> str:
    """The code between an image's cached pixels and its frozen features."""
    paths = {*PACKAGE.glob("backbones/*.py"), PACKAGE / "networks.py"}
    paths |= {PACKAGE / "training" / f"{name}.py" for name in ("features", "batches", "devices")}
    if backbone.endswith(".py"):
        paths |= files_of(Path(backbone).expanduser().resolve()) - ALWAYS
    return _hash(paths)


def _hash(paths: set[Path]) -> str:
    texts = sorted(canonical_text(path, LOADED[path]) for path in paths)
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:8]


def files_of(*files: Path) -> set[Path]:
    found = set(ALWAYS)
    todo = list(files)
    while todo:
        path = todo.pop()
        if path not in found:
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


def _imports(tree: ast.Module) -> Iterator[str]:
    """The dotted names that a file imports, such as nanodg.film or .helpers.WEIGHT."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        if isinstance(node, ast.ImportFrom):
            prefix = "." * node.level + (f"{node.module}." if node.module else "")
            yield from (prefix + alias.name for alias in node.names)


def _files_on_the_way(dotted: str, importer: Path) -> Iterator[Path]:
    """The root scripts and the user's files that importing this name would run. It imports nothing itself."""
    parts = dotted.lstrip(".").split(".")
    levels_up = len(dotted) - len(dotted.lstrip("."))
    if parts[0] == "nanodg":
        yield from (path for path in LOADED if path.parent == SCRIPTS and [path.stem] == parts[1:2])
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
def canonical_text(path: Path, text: bytes) -> str:
    tree = parse(text, path)
    if path.parent == PACKAGE / "sources":
        tree = _WithoutMessages().visit(ast.parse(text))
    return _canonical(tree)


class _WithoutMessages(ast.NodeTransformer):
    """In sources/, a string with several words is a message, and its wording changes no run."""

    def visit_Constant(self, node: ast.Constant) -> ast.Constant:
        return ast.Constant("") if isinstance(node.value, str) and len(node.value.split()) > 1 else node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        literal = "".join(str(part.value) for part in node.values if isinstance(part, ast.Constant))
        return ast.Constant("") if " " in literal else node


def _canonical(node: object) -> str:
    """The syntax tree as text, without docstrings. It skips empty fields, so all Python versions agree."""
    if isinstance(node, list):
        code = [item for item in node if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant))]
        return "[" + ",".join(_canonical(item) for item in code) + "]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = [f"{name}={_canonical(value)}" for name, value in ast.iter_fields(node) if value not in (None, [])]
    return f"{type(node).__name__}({','.join(fields)})"
