"""The tables and the plot that test Li et al.'s Table 1: rotated MNIST under `paper`, with 90 degrees held out."""

import statistics
from itertools import product
from pathlib import Path
from typing import Any

import claims
from records import Record, by_seed, find, gain, short, text

from nanodg.reports import plots, tables

VARIANTS = ["deep-all", "deep-domain", "deep-conditional", "deep-normalized", "ciddg"]
PAIR = ["deep-all", "ciddg"]
NETWORKS = {"full": "li-full", "narrow": "li-narrow"}  # and their experiments
Rows = list[list[str]]


def _published(method: str) -> float:
    return claims.in_the_paper(claims.FULL, method)


def variants() -> Rows:
    rows = [["method", "seeds", "published", "measured", "published gain", "measured gain"]]
    for method in VARIANTS:
        ours = by_seed(find("li-narrow", method))
        if method == "deep-all":
            gains = ["baseline", "baseline"]
        else:
            published_gain = _published(method) - _published("deep-all")
            measured_gain = gain("li-narrow", method, "deep-all")
            gains = [f"{published_gain:+.1f}", short(measured_gain, signed=True)]
        accuracies = [f"{_published(method):.1f}", short(ours)]
        rows.append([method, str(len(ours)), *accuracies, *gains])
    return rows


def full_network() -> Rows:
    keys = "target_accuracy", "oracle_target_accuracy", "in_domain_accuracy"
    rows = [["method", "published", "last weights", "best checkpoint (oracle)", "in-domain"]]
    for method in PAIR:
        found = find("li-full", method)
        measured = [text(by_seed(found, key)) for key in keys]
        rows.append([method, f"{_published(method):.2f}", *measured])
    published_gain = _published("ciddg") - _published("deep-all")
    gains = [gain("li-full", "ciddg", "deep-all", key) for key in keys]
    measured_gains = [text(values, signed=True) for values in gains]
    rows.append(["ciddg − deep-all", f"{published_gain:+.2f}", *measured_gains])
    return rows


def _curve(record: Record) -> list[float]:
    return [row["target_accuracy"] for row in record["log"]]


def angle_probes() -> Rows:
    rows = [["features of", "network", "the angle", "the angle, within a class", "the class"]]
    for network, method in product(NETWORKS, PAIR):
        angle, within_a_class, digit = {}, {}, {}
        for record in find(NETWORKS[network], method):
            if "probes" in record:
                probes = record["probes"]["features"]  # each is an accuracy, its interval, and chance
                angle[record["seed"]] = probes["domain"][0]
                within_a_class[record["seed"]] = statistics.fmean(p[0] for p in probes["domain_by_class"].values())
                digit[record["seed"]] = probes["class"][0]
        rows.append([method, network, text(angle), text(within_a_class), text(digit)])
    return rows


def _draw_network(axes: Any, network: str) -> None:
    for k, method in enumerate(PAIR):
        found = find(NETWORKS[network], method)
        name = tables.method_name(method)
        steps = [row["step"] for row in found[0]["log"]]
        curves = [_curve(record) for record in found]
        means = [statistics.fmean(at_one_step) for at_one_step in zip(*curves, strict=True)]
        for curve in curves:
            axes.plot(steps, curve, color=plots.colour(k), alpha=0.25, linewidth=0.7)
        axes.plot(steps, means, color=plots.colour(k), marker=plots.marker(k), label=f"{name}, measured")
        axes.axhline(_published(method), color=plots.colour(k), linestyle="--", label=f"{name}, published")
    axes.set(xlabel="step", title=f"The {network} network, {len(found)} seeds")


def draw(path: Path) -> None:
    with plots.figure(path, 9, 3.6, "Rotated MNIST: each seed, and their mean") as figure:
        left, right = figure.subplots(1, 2, sharex=True, sharey=True)
        _draw_network(left, "full")
        _draw_network(right, "narrow")
        left.set(ylabel="accuracy on 90° (%)")
        right.legend(loc="center left", bbox_to_anchor=(1, 0.5))
