"""The plumbing that no paper mentions. The scripts in the repo's root are modules of this package too."""

from pathlib import Path
from typing import TYPE_CHECKING

# A wheel holds the root scripts inside the package. In a clone they are one folder up.
SCRIPTS = Path(__file__).resolve().parent
if not (SCRIPTS / "film.py").exists():
    SCRIPTS = SCRIPTS.parent
    __path__.append(str(SCRIPTS))


class Error(Exception):
    """A problem that the user can fix. The message names the file or flag, and the remedy."""


if TYPE_CHECKING:  # type checkers do not follow __path__
    import adaptation as adaptation
    import analyze as analyze
    import baselines as baselines
    import ciddg as ciddg
    import conditional as conditional
    import data as data
    import evaluate as evaluate
    import film as film
    import predict as predict
    import shallow as shallow
    import sweep as sweep
