"""The papers' claims, each as a difference that should be positive, and one rule that judges them all."""

import statistics
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import records

from nanodg import evaluate
from nanodg.compare import measures
from nanodg.reports import published


class Data(NamedTuple):
    name: str
    experiments: str
    target: str | None  # None is the mean over all targets
    table: str  # the start of the name of the published table that has the claim


MNIST = Data("MNIST", "mnist", "clean", "Monteiro et al., Table 1")
NO_JITTER = Data("MNIST, no jitter", "mnist-plain", "clean", "Monteiro et al., Table 1")
PACS = Data("PACS", "pacs", None, "Monteiro et al., Tables 3")
CARTOON = Data("PACS, cartoon", "pacs pacs-ablations", "cartoon", "Monteiro et al., Tables 3")
LI_PACS = Data("PACS, one step", "pacs", None, "Li et al., Table 3")
ROTATED = Data("Rotated, 90°", "adversaries", "90", "Li et al., Table 1")
NARROW = Data("Rotated, 90°, narrow", "li-narrow", "90", "Li et al., Table 1")
FULL = Data("Rotated, 90°, full", "li-full", "90", "Li et al., Table 1")
SHALLOW = Data("Rotated, 90°", "rotated-mnist", "90", "Li et al., Table 1")

# A claim; the method that should be ahead; the methods that should be behind; and where that was measured.
CLAIMS = [
    ("Conditioning beats ERM", "conditional", ["unconditional"], [MNIST, NO_JITTER, PACS, CARTOON]),
    ("Conditioning beats an adversary", "conditional", ["adversarial"], [MNIST, NO_JITTER, CARTOON]),
    ("The gain is not just capacity", "conditional", ["wide"], [CARTOON]),
    ("Domain labels are not needed", "self-modulated", ["unconditional"], [MNIST, NO_JITTER, CARTOON]),
    ("FiLM needs scale and offset", "conditional", ["no-scale", "no-offset"], [CARTOON]),
    ("CIDDG beats ERM", "ciddg", ["deep-all"], [FULL, NARROW, ROTATED, LI_PACS]),
    ("CIDDG beats its ablations", "ciddg", ["deep-domain", "deep-conditional", "deep-normalized"], [NARROW, ROTATED]),
    ("Deep beats shallow", "deep-all", ["svm", "kda", "undo-bias", "dica", "sca", "mtae"], [SHALLOW]),
]


# Those on the main page: one for each of the papers' main claims
MAIN = [
    ("Conditioning beats ERM on transformed MNIST", "conditional", "unconditional", MNIST),
    ("The same without our augmentation", "conditional", "unconditional", NO_JITTER),
    ("Conditioning beats an adversary on MNIST", "conditional", "adversarial", MNIST),
    ("FiLM beats ERM on MNIST without domain labels", "self-modulated", "unconditional", MNIST),
    ("Conditioning beats ERM on PACS", "conditional", "unconditional", PACS),
    ("CIDDG beats ERM on rotated MNIST", "ciddg", "deep-all", FULL),
    ("The same in a narrow network", "ciddg", "deep-all", NARROW),
    ("CIDDG beats ERM on PACS", "ciddg", "deep-all", LI_PACS),
]


def verdict(gains: Sequence[float], published: float) -> str:
    """`gains` has one paired difference for each seed."""
    mean, half_width = evaluate.interval(gains)
    if half_width is None:
        return "open"
    is_smaller = mean + half_width < published
    if mean - half_width > 0:
        return "reproduced, but smaller" if is_smaller else "reproduced"
    if is_smaller:
        return "not reproduced"
    return "not testable at this scale"


def measured(data: Data, method: str) -> measures.BySeed:
    if data == LI_PACS and method == "deep-all":
        method = "unconditional"  # under `quick` they give the same weights, so only one was run
    found = records.find(data.experiments, method)
    return records.by_seed([record for record in found if data.target in (None, record["target"])])


def in_the_paper(data: Data, method: str) -> float:
    rows = [row for row in published.ROWS if row["source"].startswith(data.table) and row["method"] == method]
    return statistics.fmean(float(row["accuracy"]) for row in rows if data.target in (None, row["target"]))


def _judged(data: Data, better: str, worse: str) -> tuple[float, measures.BySeed, str]:
    """The published gain, the measured ones, and the verdict."""
    gains = measures.paired_difference(measured(data, better), measured(data, worse))
    expected = in_the_paper(data, better) - in_the_paper(data, worse)
    return expected, gains, verdict(list(gains.values()), expected)


def main_claims() -> list[list[str]]:
    rows = [["claim", "published gain", "measured gain", "verdict"]]
    for claim, better, worse, data in MAIN:
        expected, gains, finding = _judged(data, better, worse)
        rows.append([claim, f"{expected:+.1f}", records.short(gains, signed=True), finding])
    return rows


def all_claims() -> list[list[str]]:
    rows = [["claim", "data", "difference", "published", "measured", "verdict"]]
    for claim, better, rivals, datasets in CLAIMS:
        for worse, data in product(rivals, datasets):
            expected, gains, finding = _judged(data, better, worse)
            rows.append(
                [claim, data.name, f"{better} − {worse}", f"{expected:+.2f}", records.text(gains, True), finding]
            )
            claim = ""  # it is stated once
    return rows
