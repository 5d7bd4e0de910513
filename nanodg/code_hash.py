"""A hash of the code that trains a run. It is part of the run's name, so edited code starts a new run.

It covers the method's file, the user's own modules that it imports, and those of nanoDG's functions, classes and
constants that they refer to, directly or not. Comments, docstrings, formatting and installed libraries do not count.
"""

import ast
import hashlib
import importlib.machinery
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from nanodg import SCRIPTS, Error

PACKAGE = Path(__file__).resolve().parent
# Training calls these modules, but only to report or to store. They cannot change a result.
NOT_COUNTED = {
    "console",
    "report",
    "summary",
    "results",
    "tables",
    "plots",
    "files",
    "runs",
    "run_folder",
    "registry",
    "code_hash",
}
Reference = tuple[Path, str]  # a file, and a name in it
WHOLE = "*"  # in place of a name: all of a module
ON_IMPORT = ""  # in place of a name: the statements that define nothing, and so may have any effect

# Each file as it was when this process loaded it. That is the code that runs, whatever is on disk by now.
LOADED = {path: path.read_bytes() for path in [*SCRIPTS.glob("*.py"), *PACKAGE.rglob("*.py")]}


def of(method_file: Path) -> str:
    return _hash(method_file, _as_loaded)


def check_unchanged(method_file: Path) -> None:
    """A notebook keeps running the code that it has imported, even after an edit. That must not pass unnoticed."""
    if _hash(method_file, Path.read_bytes) != of(method_file):
        raise Error(
            f"the code of {method_file.name} was edited after Python imported it; restart Python to use the edit"
        )


def _as_loaded(path: Path) -> bytes:
    if path not in LOADED:
        LOADED[path] = path.read_bytes()
    return LOADED[path]


def _hash(method_file: Path, read: Callable[[Path], bytes]) -> str:
    """Starts from the whole method file, and follows every name to its definition."""
    texts = set()
    todo = [(method_file, WHOLE)]
    seen = set(todo)
    contents: dict[Path, bytes] = {}
    while todo:
        path, name = todo.pop()
        if path not in contents:
            contents[path] = read(path)
        text, references = _parse(path, contents[path]).look_up(name)
        texts.add(text)
        todo += references - seen
        seen |= references
    return hashlib.sha256("\n".join(sorted(texts)).encode()).hexdigest()[:8]


class _Source:
    """One Python file: its top-level definitions and its imports."""

    def __init__(self, path: Path, text: bytes) -> None:
        self.path = path
        try:
            self.tree = ast.parse(text)
        except SyntaxError as error:
            raise Error(f"{path} has a syntax error on line {error.lineno}; correct it") from error
        self.definitions: dict[str, list[ast.AST]] = defaultdict(list)
        for statement in self.tree.body:
            for name in _names_defined(statement):
                self.definitions[name].append(statement)
        self.imports: dict[str, str] = {}  # from a name in this file to the dotted name that it stands for
        for node in ast.walk(self.tree):
            self.imports.update(_names_imported(node))
        self._looked_up: dict[str, tuple[str, set[Reference]]] = {}

    def look_up(self, name: str) -> tuple[str, set[Reference]]:
        """The code that a name, such as `train` or `film.penalty`, stands for in this file; and what that code uses."""
        if name not in self._looked_up:
            first, dot, rest = name.partition(".")
            statements = [self.tree] if name == WHOLE else self.definitions.get(first, [])
            text = _canonical(statements)
            references = {reference for statement in statements for reference in self._uses(statement)}
            if first in self.imports:
                text += f"{first} is {self.imports[first]}"
                references.update(self._follow(self.imports[first] + dot + rest, is_used=True))
            self._looked_up[name] = (text, references)
        return self._looked_up[name]

    def _uses(self, statement: ast.AST) -> Iterator[Reference]:
        for node in ast.walk(statement):
            for dotted in _names_imported(node).values():
                yield from self._follow(dotted, is_used=dotted.endswith(WHOLE))
        for dotted in _dotted_names(statement):
            first = dotted.partition(".")[0]
            if first in self.imports:
                yield self.path, dotted
            elif first in self.definitions:
                yield self.path, first

    def _follow(self, dotted: str, is_used: bool) -> Iterator[Reference]:
        """From a name such as nanodg.film.FiLM to the files on the way, and the name in the last of them."""
        parts = dotted.lstrip(".").split(".")
        levels_up = len(dotted) - len(dotted.lstrip("."))
        folders = [str(self.path.parents[levels_up - 1])] if levels_up else None
        for k, part in enumerate(parts):
            path, folders = _find(part, folders)
            if path is not None and parts[0] != "nanodg":
                yield path, WHOLE
            elif path is not None and path.stem not in NOT_COUNTED:
                yield path, ON_IMPORT
                is_submodule = folders and parts[k + 1 :] and _find(parts[k + 1], folders)[0]
                if is_used and not is_submodule:
                    yield path, ".".join(parts[k + 1 :]) or WHOLE
            if not folders:
                return


@cache
def _parse(path: Path, text: bytes) -> _Source:
    return _Source(path, text)


def _find(name: str, folders: list[str] | None) -> tuple[Path | None, list[str]]:
    """A module's file, and the folders of its submodules, without importing it. Libraries give neither."""
    if folders is None and (name in sys.stdlib_module_names or name in ("torch", "__main__")):
        return None, []
    if folders is None:
        spec = importlib.util.find_spec(name)
    else:
        spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec is None:
        return None, []
    inside = list(spec.submodule_search_locations or [])
    place = Path(spec.origin or inside[0]).resolve()
    is_library = {"site-packages", "dist-packages"} & set(place.parts) and not place.is_relative_to(PACKAGE)
    if is_library:
        return None, []
    return (place if place.suffix == ".py" else None), inside


def _names_defined(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        nodes = [node for target in targets for node in ast.walk(target)]
        if not any(isinstance(node, ast.Attribute | ast.Subscript) for node in nodes):
            return [node.id for node in nodes if isinstance(node, ast.Name)]
    condition = ast.unparse(statement.test) if isinstance(statement, ast.If) else ""
    never_runs_on_import = condition in ("__name__ == '__main__'", "TYPE_CHECKING")
    if never_runs_on_import or _is_docstring(statement) or isinstance(statement, ast.Import | ast.ImportFrom):
        return []
    return [ON_IMPORT]


def _names_imported(node: ast.AST) -> dict[str, str]:
    if isinstance(node, ast.Import):
        names = {}
        for alias in node.names:
            top = alias.name.partition(".")[0]
            names[alias.asname or alias.name] = alias.name
            if not alias.asname:  # `import a.b` defines a
                names[top] = top
        return names
    if isinstance(node, ast.ImportFrom):
        prefix = "." * node.level + (f"{node.module}." if node.module else "")
        return {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    return {}


def _dotted_names(node: ast.AST) -> Iterator[str]:
    """Every name in the node, with the attributes that follow it: x, film.penalty, and so on."""
    base = node
    while isinstance(base, ast.Attribute):
        base = base.value
    if isinstance(base, ast.Name):
        yield ast.unparse(node)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _dotted_names(child)


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def _canonical(node: object) -> str:
    """The syntax tree as text, without docstrings. It skips empty fields, so all Python versions agree."""
    if isinstance(node, list):
        return "[" + ",".join(_canonical(item) for item in node if not _is_docstring(item)) + "]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = [f"{name}={_canonical(value)}" for name, value in ast.iter_fields(node) if value not in (None, [])]
    return f"{type(node).__name__}({','.join(fields)})"
