"""The papers' claims, each as a difference that should be positive, and one rule that judges them all."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nanodg import _published, _tables, evaluate

Runs = Callable[[str], list[dict[str, Any]]]
_PACS = _published._PACS
_DATA = {  # a name: folders of results/, and the targets to average
    "MNIST": ("mnist", ("clean",)),
    "MNIST, no jitter": ("mnist-plain", ("clean",)),
    "PACS": ("pacs", _PACS),
    "PACS, cartoon": ("pacs*", ("cartoon",)),
    "Rotated, 90°": ("rotated-mnist", ("90",)),
    "Rotated, 90°, bfloat16": ("rotated-bfloat16", ("90",)),
}


class Claim(NamedTuple):
    text: str
    data: str
    better: str
    worse: str
    published: float  # the gain, from Monteiro et al.'s Tables 1, 3, 7 and 9, or Li et al.'s Tables 1 and 3


def _li(text: str, better: str, others: Sequence[str], data: str = "Rotated, 90°") -> list[Claim]:
    row = dict(zip(_published._LI, _published._LI_ROWS["rotated-mnist", "90"], strict=True))
    return [Claim(text, data, better, worse, row[better] - row[worse]) for worse in others]


_MNIST = "MNIST", "MNIST, no jitter"
CLAIMS = [
    *(Claim("Conditioning beats the plain model", data, "conditional", "unconditional", 1.15) for data in _MNIST),
    Claim("Conditioning beats the plain model", "PACS", "conditional", "unconditional", 2.04),
    Claim("Conditioning beats the plain model", "PACS, cartoon", "conditional", "unconditional", 3.01),
    *(Claim("It beats the adversarial model", data, "conditional", "adversarial", 5.17) for data in _MNIST),
    Claim("It beats the adversarial model", "PACS, cartoon", "conditional", "adversarial", 5.65),
    Claim("It is not just capacity", "PACS, cartoon", "conditional", "wide", 1.92),
    *(Claim("Domain labels are not needed", data, "self-modulated", "unconditional", 0.43) for data in _MNIST),
    Claim("Domain labels are not needed", "PACS, cartoon", "self-modulated", "unconditional", 2.93),
    *(Claim("Full FiLM beats a half", "PACS, cartoon", "conditional", m, 1.61) for m in ("no-scale", "no-offset")),
    *_li("CIDDG beats its ablations", "ciddg", _published._LI[6:10]),
    *_li("CIDDG beats its ablations", "ciddg", ["deep-all"], "Rotated, 90°, bfloat16"),
    Claim("CIDDG beats its ablations", "PACS", "ciddg", "unconditional", 3.61),
    *_li("Deep beats shallow", "deep-all", _published._LI[:6]),
]


def verdict(gains: Sequence[float], published: float) -> str:
    """`gains` has one paired difference for each seed."""
    if len(gains) < 2:
        return "open"
    mean, half = evaluate.interval(gains)
    if mean - (half or 0) > 0:
        return "reproduced"
    return "not reproduced" if mean + (half or 0) < published else "not testable at this scale"


def paired(runs: Sequence[dict[str, Any]], better: str, worse: str, targets: Sequence[str]) -> list[float]:
    """One method's lead over another, as the mean over the targets, for each seed that has them all."""
    found = {(r["method"], r["target"], r["seed"]): r["target_accuracy"] for r in runs}
    return [
        statistics.fmean(found[better, t, seed] - found[worse, t, seed] for t in targets)
        for seed in sorted({seed for _, _, seed in found})
        if all((method, t, seed) in found for method in (better, worse) for t in targets)
    ]


def cell(values: Sequence[float], signed: bool = False) -> str:
    return _tables._text((*evaluate.interval(values), len(values)), signed) if values else "not run"


def table(runs: Runs) -> str:
    rows = [["claim", "data", "difference", "published", "measured", "verdict"]]
    for k, claim in enumerate(CLAIMS):
        folder, targets = _DATA[claim.data]
        gains = paired(runs(folder), claim.better, claim.worse, targets)
        text = claim.text * (claim.text != CLAIMS[k - 1].text)
        figures = f"{claim.published:+.2f}", cell(gains, True), verdict(gains, claim.published)
        rows.append([text, claim.data, f"{claim.better} − {claim.worse}", *figures])
    return _tables.grid(rows)
