"""The style that all figures share."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers differ too, for when they run out.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
MARKERS = "osD^vP*X<>h"
STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
}


def colour(k: int) -> str:
    return COLOURS[k % len(COLOURS)]


def marker(k: int) -> str:
    return MARKERS[k % len(MARKERS)]


def short(name: str, limit: int = 24) -> str:
    """A user's name for something, cut to fit on an axis."""
    name = name.encode(errors="replace").decode()  # a file name need not be valid Unicode
    if len(name) > limit:
        name = name[: limit - 1] + "…"
    if name.startswith("_"):  # a legend would hide it
        name = " " + name
    return name


@contextmanager
def figure(to: Path | IO[bytes], width: float, height: float, title: str | None = None) -> Iterator[Any]:
    """A figure that is saved when the block ends. It needs no screen, and a $ in a name stays a $."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        result = Figure((width, height), layout="constrained")
        if title:
            result.suptitle(short(title, 200), fontsize=11)
        yield result
        result.savefig(to, dpi=110)
