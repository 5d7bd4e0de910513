"""Finds where a module in memory differs from its file, as after `ciddg.ramp = ...` in a notebook.

A run is named after files, so it must not start then. The file is run again in an empty namespace, and everything
that it defines is compared with what the module has now.
"""

import ast
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from nanodg.runs import code_hash

MODULE_FACTS = ("__name__", "__file__", "__package__", "__path__", "__spec__")
WRAPPED = ("__func__", "__wrapped__", "fget")  # where a static method, a decorated function and a property keep code
ABSENT = object()


def differences(module: ModuleType, path: Path) -> list[str]:
    """The names whose values are not those that the file gives them."""
    text = code_hash.LOADED[path]
    fresh = _run_again(module, path, text, 1)
    names = [name for name in fresh if not _is_state(name, fresh[name], path, text)]
    changed = [name for name in names if not _same(vars(module).get(name, ABSENT), fresh[name], set())]
    # A value such as the time differs whenever the file is run, and that is no patch.
    return [name for name in changed if _same(_run_again(module, path, text, 2).get(name), fresh[name], set())]


@cache
def _run_again(module: ModuleType, path: Path, text: bytes, attempt: int) -> dict[str, Any]:
    namespace = {name: vars(module)[name] for name in MODULE_FACTS if name in vars(module)}
    exec(compile(text, path, "exec", dont_inherit=True), namespace)
    return namespace


def _is_state(name: str, value: object, path: Path, text: bytes) -> bool:
    """Whether the file itself means to change it: an empty container, or a variable that is declared `global`."""
    is_empty = isinstance(value, list | dict | set) and not value
    return name.startswith("__") or is_empty or name in _globals(path, text)


@cache
def _globals(path: Path, text: bytes) -> set[str]:
    statements = [node for node in ast.walk(code_hash.parse(text, path)) if isinstance(node, ast.Global)]
    return {name for statement in statements for name in statement.names}


def _same(live: Any, fresh: Any, entered: set[int]) -> bool:
    """`entered` has the classes that are being compared, since they may refer to each other."""
    if live is fresh or id(fresh) in entered:
        return True
    if type(live).__qualname__ != type(fresh).__qualname__ or isinstance(fresh, ModuleType):
        return False
    if isinstance(fresh, type):
        return _same_class(live, fresh, entered | {id(fresh)})
    if isinstance(fresh, Mapping):
        return _same(list(live.items()), list(fresh.items()), entered)
    if isinstance(fresh, list | tuple):
        return len(live) == len(fresh) and all(_same(a, b, entered) for a, b in zip(live, fresh, strict=True))
    if isinstance(fresh, np.ndarray | Tensor):
        return bool(live.shape == fresh.shape and (live == fresh).all())
    return _same(_what_counts(live), _what_counts(fresh), entered) if _holds_code(fresh) else _equal(live, fresh)


def _same_class(live: type, fresh: type, entered: set[int]) -> bool:
    for name in vars(live).keys() | vars(fresh).keys():
        now = vars(live).get(name, ABSENT)
        then = vars(fresh).get(name, ABSENT)
        is_bookkeeping = name.startswith("__") and not callable(now) and not callable(then)
        if not is_bookkeeping and not _same(now, then, entered):
            return False
    return True


def _holds_code(value: object) -> bool:
    return isinstance(value, FunctionType) or any(hasattr(value, name) for name in WRAPPED)


def _what_counts(value: object) -> list[object]:
    return [getattr(value, name, None) for name in ("__code__", "__defaults__", "__kwdefaults__", *WRAPPED)]


def _equal(live: object, fresh: object) -> bool:
    """Objects that cannot be compared, such as two type variables, need only be of one type."""
    can_be_compared = type(fresh).__eq__ is not object.__eq__
    return not can_be_compared or bool(live == fresh)
