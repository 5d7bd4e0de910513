"""Rewrites the tables and the plot of docs/results.md from the runs in this folder.

    python results/build.py

Each table is a function here. On the page, it stands between `<!-- its name -->` and `<!-- end -->`.
"""

import re
import statistics
from collections.abc import Callable, Sequence

import claims
import records
from records import Record, by_seed, find, text

from nanodg import evaluate, plots, published, registry, tables

PAGE = records.HERE.parent / "docs" / "results.md"
PACS = list(published.TARGET_SIZES["pacs"])
ANGLES = ["0", "30", "60", "90"]
LI_METHODS = [*registry.method_files()["ciddg"], *registry.method_files()["shallow"]]
PRIOR_SHIFT_METHODS = ["deep-all", "deep-domain", "ciddg"]
PRIOR_SHIFTS = [0, 0.6, 0.9]
Rows = list[list[str]]


def _by_target(found: list[Record], targets: Sequence[str]) -> list[str]:
    """A cell for each target, then their mean, then the in-domain accuracy."""
    cells = [text(by_seed([record for record in found if record["target"] == target])) for target in targets]
    return [*cells, text(by_seed(found)), text(by_seed(found, "in_domain_accuracy"))]


def _probe(found: list[Record], question: str) -> str:
    """A linear probe on z, or on the features of a model that has no z."""
    probed = [record["probes"] for record in found if "probes" in record]
    if not probed:
        return "-"
    mean, half_width, _ = probed[0].get("z", probed[0]["features"])[question]
    return f"{mean:.1f} ± {half_width:.1f}"


def mnist() -> Rows:
    monteiro = {  # their Tables 1 and 2
        "target_accuracy": {method: row[0] for method, row in published.TABLES[0].rows.items()},
        "in_domain_accuracy": {
            "unconditional": 94.97,
            "adversarial": 89.19,
            "embedding": 92.56,
            "self-modulated": 96.20,
            "conditional": 96.00,
        },
        "domain_accuracy": {"adversarial": 84.22, "self-modulated": 96.01, "conditional": 99.90},
    }
    names = {"target_accuracy": "clean", "in_domain_accuracy": "in-domain", "domain_accuracy": "names the domain"}
    rows = [["method", "accuracy", "quick", "no jitter", "paper", "published"]]
    for key, figures in monteiro.items():
        for method, figure in figures.items():
            row = [method, names[key]]
            for experiment in "mnist", "mnist-plain", "mnist-paper":
                found = find(experiment, method)
                if (method, key) == ("self-modulated", "domain_accuracy"):  # it has no domain head
                    found = [record | {key: record["probes"]["z"]["domain"][0]} for record in found]
                row.append(text(by_seed(found, key)))
            rows.append([*row, f"{figure:.2f}"])
    return rows


def pacs() -> Rows:
    rows = [["method", *PACS, "mean", "in-domain"]]
    for method in "unconditional", "conditional", "ciddg":
        rows.append([method, *_by_target(find("pacs", method), PACS)])
    for method in "unconditional", "conditional":
        rows.append([f"{method}, best", *_by_target(find("best", method), PACS)])
    return rows


def selection() -> Rows:
    rows = [["method", *evaluate.RULES]]
    for method in "unconditional", "conditional", "ciddg":
        row = [method]
        for rule in evaluate.RULES:
            picked = [evaluate.select(record["log"], rule) for record in find("pacs", method, seed=0)]
            row.append(f"{statistics.fmean(pick['target_accuracy'] for pick in picked):.2f}")
        rows.append(row)
    return rows


def probes() -> Rows:
    monteiro = {  # their Tables 10 and 11
        ("domain", "conditional"): "98.9, 98.2, 99.8, 96.1",
        ("domain", "self-modulated"): "72.5, 81.0, 90.9, 62.0",
        ("domain", "unconditional"): "98.1, 95.1, 98.3, 90.4",
        ("class", "conditional"): "79.7, 76.7, 66.6, 73.7",
        ("class", "self-modulated"): "93.1, 92.1, 90.9, 91.7",
        ("class", "unconditional"): "94.7, 94.5, 94.9, 95.8",
    }
    rows = [["probe", *PACS, "published, ResNet-50"]]
    for question in "domain", "class":
        for method in "conditional", "self-modulated", "unconditional", "ciddg":
            found = [find("pacs pacs-ablations probes", method, target=target) for target in PACS]
            cells = [_probe(runs, question) for runs in found]
            rows.append([f"{question}, from {method}", *cells, monteiro.get((question, method), "-")])
    return rows


def domain_nets() -> Rows:
    keys = ["target_accuracy", "in_domain_accuracy", "domain_accuracy"]
    rows = [["M_domain", "photo", "in-domain", "names the domain"]]
    for kind in "full", "small", "shared":
        found = find("pacs domain-nets", "conditional", target="photo", seed=0, domain_net=kind)
        rows.append([kind, *(text(by_seed(found, key)) for key in keys)])
    return rows


def rotated() -> Rows:
    li = next(table for table in published.TABLES if table.dataset == "rotated-mnist")
    rows = [["method", *ANGLES, "mean", "in-domain", "probe, 90", "published, 90"]]
    for method in LI_METHODS:
        probe = _probe(find("rotated-mnist", method, target="90"), "domain")
        rows.append([method, *_by_target(find("rotated-mnist", method), ANGLES), probe, f"{li.rows[method][0]:.2f}"])
    return rows


def strengths() -> Rows:
    plain = by_seed(find("rotated-mnist", "deep-all"))
    rows = [["ciddg's strength", "source validation", "target", "target − deep-all"]]
    for strength in 0.5, 2, 8:
        found = find("rotated-mnist ciddg-strength", "ciddg", strength=strength)
        gain = evaluate.paired_difference(by_seed(found), plain)
        cells = [text(by_seed(found, "validation_accuracy")), text(by_seed(found)), text(gain, signed=True)]
        rows.append([f"{strength:g}", *cells])
    return rows


def prior_shift() -> Rows:
    rows = [["prior shift", *(f"{shift:g}" for shift in PRIOR_SHIFTS)]]
    for method in PRIOR_SHIFT_METHODS:
        cells = [text(by_seed(find("prior-shift", method, prior_shift=shift))) for shift in PRIOR_SHIFTS]
        rows.append([method, *cells])
    return rows


def baselines() -> Rows:
    rows = [["method", "rotated MNIST, 30", "PACS, cartoon"]]
    for method in registry.methods():
        digits = find("methods", method)
        cartoon = find("pacs pacs-ablations pacs-cartoon", method, target="cartoon")
        if digits or cartoon:
            sees_target = (digits + cartoon)[0]["sees_target"]
            label = f"{method} (sees unlabelled target)" if sees_target else method
            rows.append([label, text(by_seed(digits)), text(by_seed(cartoon))])
    return rows


def page() -> str:
    builders: list[Callable[[], Rows]] = [mnist, pacs, selection, probes, domain_nets]
    builders += [rotated, strengths, prior_shift, baselines]
    made = {builder.__name__: tables.grid(builder()) for builder in builders}
    made["claims"] = claims.table()

    def fill(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{made[match[1]]}\n<!-- end -->"

    return re.sub(r"<!-- (\w+) -->.*?<!-- end -->", fill, PAGE.read_text("utf-8"), flags=re.DOTALL)


def plot_prior_shift() -> None:
    with plots.figure(PAGE.with_name("prior-shift.png"), 6, 3.6, "Rotated MNIST, 90 degrees held out") as figure:
        axes = figure.subplots()
        for k, method in enumerate(PRIOR_SHIFT_METHODS):
            style = {"color": plots.colour(k), "marker": plots.marker(k)}
            means = []
            for shift in PRIOR_SHIFTS:
                seeds = list(by_seed(find("prior-shift", method, prior_shift=shift)).values())
                axes.scatter([shift] * len(seeds), seeds, s=10, alpha=0.4, **style)
                means.append(statistics.fmean(seeds))
            axes.plot(PRIOR_SHIFTS, means, label=method, **style)
        axes.set(xlabel="share of each class moved to one source", ylabel="target accuracy (%)")
        axes.legend(title="mean; faint marks are seeds")


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
    plot_prior_shift()
