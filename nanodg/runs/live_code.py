"""Finds where a module in memory differs from its file, as after `ciddg.ramp = ...` in a notebook.

A run is named after files, so it must not start then. The file is run again in an empty namespace, and everything
that it defines is compared with what the module has now. A snapshot would miss a patch made before nanoDG's import.
"""

import ast
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakSet

import numpy as np
from torch import Tensor

from nanodg import Error
from nanodg.runs import code_hash, registry

MODULE_FACTS = ("__name__", "__file__", "__package__", "__path__", "__spec__")
# Where a function, a static method, a decorated function and a property keep what they do
CODE = ("__code__", "__defaults__", "__kwdefaults__", "__func__", "__wrapped__", "fget")
ABSENT = object()
Place = tuple[object, ...]  # such as ("GradientReversal", "backward", "__func__", "__code__")
Values = dict[Place, Any]


def check(method: ModuleType, backbone: str) -> None:
    """Stops if the code that this method would run is not the code of its files."""
    paths = code_hash.files_of(*registry.code_of(method, backbone)) | code_hash.PACKAGE_FILES
    for path, module in registry.imported().items():
        has_just_run = module.__name__ == "__main__" or module.__name__.startswith(registry.FILE_MODULE)
        changed = differences(module, path) if path in paths and not has_just_run else []
        if changed:
            remedy = "make your change in that file or a copy, and restart Python"
            raise Error(f"{changed[0]} is not as {path} has it; {remedy}")


def differences(module: ModuleType, path: Path) -> list[str]:
    """The names whose values are not those that the file gives them."""
    fresh = _from_file(module, path, code_hash.LOADED[path])
    names = {str(place[0]) for place in fresh}
    live = _values({name: vars(module).get(name) for name in names}, module.__name__)
    changed = _differing(live, fresh)
    if changed:  # a value that differs whenever the file is run, such as the time, is no patch
        changed -= _differing(_from_file.__wrapped__(module, path, code_hash.LOADED[path]), fresh)
    return sorted(".".join(str(part) for part in place[:2] if not str(part).startswith("__")) for place in changed)


def _differing(a: Values, b: Values) -> set[Place]:
    return {place for place in {**a, **b} if not _equal(a.get(place, ABSENT), b.get(place, ABSENT))}


@cache
def _from_file(module: ModuleType, path: Path, text: bytes) -> Values:
    """What the file defines, apart from the variables that its functions declare as global."""
    statements = ast.walk(code_hash.parse(text, path)) if b"global" in text else ()
    variables = {name for node in statements if isinstance(node, ast.Global) for name in node.names}
    namespace = {name: vars(module)[name] for name in MODULE_FACTS if name in vars(module)}
    exec(compile(text, path, "exec", dont_inherit=True), namespace)
    fixed = {name: value for name, value in namespace.items() if name not in variables and _is_fixed(name, value)}
    return _values(fixed, module.__name__)


def _is_fixed(name: str, value: object) -> bool:
    """An empty container is there to be filled."""
    is_empty = isinstance(value, list | dict | set | WeakSet) and not value
    return not is_empty and not name.startswith("__")


def _values(namespace: Mapping[str, Any], module_name: str) -> Values:
    return {
        place: leaf for name, value in namespace.items() for place, leaf in _leaves((name,), value, module_name, ())
    }


def _leaves(place: Place, value: Any, module_name: str, above: tuple[int, ...]) -> Iterator[tuple[Place, Any]]:
    """Takes a value apart, down to code objects, constants and imported things."""
    yield (*place, "__class__"), type(value).__qualname__
    parts = {} if id(value) in above else _parts(value, module_name)
    if not parts:
        yield place, value
    for key, part in parts.items():
        yield from _leaves((*place, key), part, module_name, (*above, id(value)))


def _parts(value: Any, module_name: str) -> Mapping[Any, Any]:
    if isinstance(value, type):
        members = vars(value) if value.__module__ == module_name else {}
        return {name: member for name, member in members.items() if callable(member) or not name.startswith("__")}
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if callable(value) or isinstance(value, classmethod | property):
        return {name: getattr(value, name) for name in CODE if hasattr(value, name)}
    return {}


def _equal(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, np.ndarray | Tensor):
        return bool(a.shape == b.shape and (a == b).all())
    return (a == b) is True
