"""The tables and the plot that test Li et al.'s Table 1: rotated MNIST under `paper`, with 90 degrees held out."""

import statistics
from pathlib import Path

import claims
from records import Record, by_seed, find, short, text

from nanodg.reports import comparison, grouping, plots

VARIANTS = ["deep-all", "deep-domain", "deep-conditional", "deep-normalized", "ciddg"]
PAIR = ["deep-all", "ciddg"]
Rows = list[list[str]]


def _published(method: str) -> float:
    return claims.in_the_paper(claims.TABLE_1, method)


def variants() -> Rows:
    rows = [["method", "seeds", "published", "measured", "published gain", "measured gain"]]
    plain = by_seed(find("li-narrow", "deep-all"))
    for method in VARIANTS:
        ours = by_seed(find("li-narrow", method))
        if method == "deep-all":
            gains = ["baseline", "baseline"]
        else:
            published_gain = _published(method) - _published("deep-all")
            measured_gain = comparison.paired_difference(ours, plain)
            gains = [f"{published_gain:+.1f}", short(measured_gain, signed=True)]
        accuracies = [f"{_published(method):.1f}", short(ours)]
        rows.append([method, str(len(ours)), *accuracies, *gains])
    return rows


def full_network() -> Rows:
    rows = [["method", "last weights", "best checkpoint (oracle)", "in-domain"]]
    for method in PAIR:
        found = find("li-full", method)
        keys = "target_accuracy", "oracle_target_accuracy", "in_domain_accuracy"
        rows.append([method, *(text(by_seed(found, key)) for key in keys)])
    return rows


def directions() -> Rows:
    """On the seeds that both directions have."""
    clockwise = by_seed(find("li-clockwise", "deep-all"))
    anticlockwise = by_seed([record for record in find("li-narrow", "deep-all") if record["seed"] in clockwise])
    difference = comparison.paired_difference(clockwise, anticlockwise)
    header = ["method", "anticlockwise", "clockwise", "difference"]
    return [header, ["deep-all", text(anticlockwise), text(clockwise), text(difference, signed=True)]]


def trials() -> Rows:
    rows = [["method", "steps", "learning rate", "adversary", "60°"]]
    found = find("li-trials", "deep-all") + find("li-trials", "ciddg")
    for same in grouping.group(found, lambda record: str(record["settings"])):
        s = same[0]["config"]["settings"]
        if s["method"] == "deep-all":
            adversary = "none"
        else:
            reading = "full weight" if s["full_weight"] else "Eq. 17"
            adversary = f"strength {s['strength']:g}, {reading}"
        rows.append([s["method"], str(s["steps"]), f"{s['lr']:g}", adversary, text(by_seed(same))])
    return [rows[0], *sorted(rows[1:], reverse=True)]


def _curve(record: Record) -> list[float]:
    return [row["target_accuracy"] for row in record["log"]]


def _widest_gaps() -> comparison.BySeed:
    """For each seed, ciddg - deep-all at the evaluation where that is largest."""
    plain = {record["seed"]: _curve(record) for record in find("li-narrow", "deep-all")}
    widest = {}
    for record in find("li-narrow", "ciddg"):
        pairs = zip(_curve(record), plain[record["seed"]], strict=True)
        widest[record["seed"]] = max(ours - theirs for ours, theirs in pairs)
    return widest


def lucky_gaps() -> Rows:
    """What ciddg - deep-all would be for one seed, by each way of choosing the two checkpoints."""
    last = {method: by_seed(find("li-narrow", method)) for method in PAIR}
    best = {method: by_seed(find("li-narrow", method), "oracle_target_accuracy") for method in PAIR}
    rules = {
        "the last of both": comparison.paired_difference(last["ciddg"], last["deep-all"]),
        "the best of both (oracle)": comparison.paired_difference(best["ciddg"], best["deep-all"]),
        "the best of ciddg alone (oracle)": comparison.paired_difference(best["ciddg"], last["deep-all"]),
        "both at the step with the widest gap (oracle)": _widest_gaps(),
    }
    rows = [["checkpoints", "mean gap", "worst seed", "best seed"]]
    for rule, gaps in rules.items():
        rows.append([rule, short(gaps, signed=True), f"{min(gaps.values()):+.1f}", f"{max(gaps.values()):+.1f}"])
    return rows


def angle_probes() -> Rows:
    rows = [["features of", "the angle", "the angle, within a class", "the class"]]
    for method in PAIR:
        angle, within_a_class, digit = {}, {}, {}
        for record in find("li-narrow", method):
            if "probes" in record:
                probes = record["probes"]["features"]  # each is an accuracy, its interval, and chance
                angle[record["seed"]] = probes["domain"][0]
                within_a_class[record["seed"]] = statistics.fmean(p[0] for p in probes["domain_by_class"].values())
                digit[record["seed"]] = probes["class"][0]
        rows.append([method, text(angle), text(within_a_class), text(digit)])
    return rows


def draw(path: Path) -> None:
    with plots.figure(path, 7, 3.6) as figure:
        axes = figure.subplots()
        for k, method in enumerate(PAIR):
            found = find("li-narrow", method)
            steps = [row["step"] for row in found[0]["log"]]
            curves = [_curve(record) for record in found]
            means = [statistics.fmean(at_one_step) for at_one_step in zip(*curves, strict=True)]
            for curve in curves:
                axes.plot(steps, curve, color=plots.colour(k), alpha=0.25, linewidth=0.7)
            axes.plot(steps, means, color=plots.colour(k), marker=plots.marker(k), label=f"{method}, measured")
            axes.axhline(_published(method), color=plots.colour(k), linestyle="--", label=f"{method}, published")
        title = "Rotated MNIST, narrow network: ten seeds and their mean"
        axes.set(xlabel="step", ylabel="accuracy on 90° (%)", title=title)
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
