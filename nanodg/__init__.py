"""The plumbing that no paper mentions. The scripts in the repo's root are modules of this package too."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

__version__ = "0.6.0"
PACKAGE = Path(__file__).resolve().parent
# A wheel holds the root scripts inside the package. In a clone they are one folder up.
SCRIPTS = PACKAGE if (PACKAGE / "film.py").exists() else PACKAGE.parent


class Error(Exception):
    """A problem that the user can fix. The message names the file or flag, and the remedy."""


class _RootScripts:
    """In a clone, it imports the root's film.py as nanodg.film, and makes that the same module as `film`."""

    def find_spec(self, name: str, path: object = None, target: ModuleType | None = None) -> ModuleSpec | None:
        stem = name.removeprefix("nanodg.")
        if "." in stem or not (SCRIPTS / f"{stem}.py").is_file():
            return None
        spec = PathFinder.find_spec(name, None if name == stem else [str(SCRIPTS)])
        twin = sys.modules.get(f"nanodg.{stem}" if name == stem else stem)
        twin_file = getattr(twin, "__file__", None)  # it may be another library's `data` or `evaluate`
        if target is None and spec and spec.origin and twin_file and Path(twin_file).samefile(spec.origin):
            loader: Any = self
            return ModuleSpec(name, loader, loader_state=twin)
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None  # Python makes an empty one, which exec_module replaces

    def exec_module(self, module: Any) -> None:
        sys.modules[module.__name__] = module.__spec__.loader_state


if SCRIPTS != PACKAGE:
    sys.meta_path.insert(0, _RootScripts())

if TYPE_CHECKING:  # type checkers do not know that finder
    import adaptation, analyze, baselines, ciddg, conditional, data, evaluate, film, predict, shallow, sweep  # noqa
