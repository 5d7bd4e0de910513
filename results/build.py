"""Rewrites the tables and the plots of the results pages and of docs/data.md from the runs in this folder.

    python results/build.py

Each table is a function here. On the page, it stands between `<!-- its name -->` and `<!-- end -->`.
"""

import importlib
import json
import re
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import claims
import crossover
import photos
import records
import search
import table_1
from records import Record, by_seed, find, short, text

from nanodg import evaluate
from nanodg.compare import measures
from nanodg.reports import plots, published, tables
from nanodg.runs import registry

DOCS = records.HERE.parent / "docs"
sys.path.append(str(DOCS.parent / "benchmarks"))
PAGES = [DOCS / "results.md", DOCS / "data.md", records.HERE / "README.md"]
PACS = ["art_painting", "cartoon", "photo", "sketch"]
ANGLES = ["0", "30", "60", "90"]
Rows = list[list[str]]


def _by_target(found: list[Record], targets: Sequence[str]) -> list[str]:
    """A cell for each target, then their mean, then the in-domain accuracy."""
    cells = [text(values) for values in records.by_target(found, targets)]
    return [*cells, text(by_seed(found, "in_domain_accuracy"))]


def _label(method: str) -> str:
    sees_target = any(record["sees_target"] for record in records.everything() if record["method"] == method)
    return f"{method} (sees unlabelled target)" if sees_target else method


def _probe(found: list[Record], question: str) -> str:
    """A linear probe on z, or on the features of a model that has no z."""
    probed = [record["probes"] for record in found if "probes" in record]
    if not probed:
        return "-"
    mean, half_width, _ = probed[0].get("z", probed[0]["features"])[question]
    return f"{mean:.1f} ± {half_width:.1f}"


def mnist() -> Rows:
    monteiro = {  # their Tables 1 and 2
        "target_accuracy": {
            row["method"]: float(row["accuracy"]) for row in published.ROWS if row["dataset"] == "mnist"
        },
        "in_domain_accuracy": {
            "unconditional": 94.97,
            "adversarial": 89.19,
            "embedding": 92.56,
            "self-modulated": 96.20,
            "conditional": 96.00,
        },
        "domain_accuracy": {"adversarial": 84.22, "self-modulated": 96.01, "conditional": 99.90},
    }
    names = {"target_accuracy": "clean", "in_domain_accuracy": "in-domain", "domain_accuracy": "domain accuracy"}
    rows = [["method", "accuracy", "quick", "no jitter", "paper", "published"]]
    rows.append([_label("context"), "clean", "-", text(by_seed(find("mnist-plain", "context"))), "-", "-"])
    rows.append(["context − unconditional", "clean", "-", _gain("mnist-plain", "context", "unconditional"), "-", "-"])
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


def resnets() -> Rows:
    rows = [["method", *PACS, "mean", "in-domain"]]
    for method in "unconditional", "conditional", "ciddg":
        rows.append([method, *_by_target(find("pacs", method), PACS)])
    for method in "unconditional", "conditional":
        rows.append([f"{method}, best", *_by_target(find("best", method), PACS)])
    return rows


def best() -> Rows:
    rows = [["method", *PACS, "mean", "in-domain"]]
    rows.append(["conditional", *_by_target(find("clip", "conditional"), PACS)])
    return rows


def selection() -> Rows:
    rules = ["validation-accuracy", "validation-loss", "oracle"]
    rows = [["method", *rules]]
    for method in "unconditional", "conditional", "ciddg":
        row = [method]
        for rule in rules:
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
    rows = [["M_domain", "photo", "in-domain", "domain accuracy"]]
    for kind in "full", "small", "shared":
        found = find("pacs domain-nets", "conditional", target="photo", seed=0, domain_net=kind)
        rows.append([kind, *(text(by_seed(found, key)) for key in keys)])
    return rows


def _gain(experiment: str, method: str, baseline: str, **wanted: object) -> str:
    """The difference in target accuracy, paired by seed."""
    if method == baseline:
        return "-"
    gains = records.gain(experiment, method, baseline, "target_accuracy", **wanted)
    return text(gains, signed=True)


def shifts() -> Rows:
    rows = [["method", "circle-mnist", "− ERM", "painted-mnist", "− ERM", "circle-digits", "painted-digits"]]
    for method in "unconditional", "wide", "constant", "conditional", "context", "deep-domain", "ciddg":
        row = [_label(method)]
        for dataset in "circle-mnist", "painted-mnist":
            row.append(text(by_seed(find("crossover", method, dataset=dataset))))
            row.append(_gain("crossover", method, "unconditional", dataset=dataset))
        for dataset in "circle-digits", "painted-digits":
            row.append(text(by_seed(find("crossover", method, dataset=dataset))))
        rows.append(row)
    return rows


def invariance() -> Rows:
    runs = {
        method: find("crossover", method, dataset="painted-mnist", seed=0)[0] for method in ("unconditional", "ciddg")
    }
    runs["ciddg, one step"] = find("single-step", "ciddg")[0]
    for method in "dann", "g2dm", "entropy":
        runs[method] = find("crossover", method, dataset="painted-mnist")[0]
    rows = [["features of", "target", "over all classes", "within a class"]]
    for label, record in runs.items():
        probe = record["probes"]["features"]
        by_class = [mean for mean, _, _ in probe["domain_by_class"].values()]
        within = f"{statistics.fmean(by_class):.0f} ({min(by_class):.0f} to {max(by_class):.0f})"
        rows.append([label, f"{record['target_accuracy']:.1f}", f"{probe['domain'][0]:.0f}", within])
    return rows


def rotated() -> Rows:
    rows = [["method", "mean of the four angles", "90°", "published, 90°"]]
    for experiment, stem in ("adversaries", "ciddg"), ("rotated-mnist", "shallow"):
        for method in registry.method_files()[stem]:
            found = find(experiment, method)
            *cells, mean, _ = _by_target(found, ANGLES)
            rows.append(
                [method, "-" if "-" in cells else mean, cells[-1], f"{claims.in_the_paper(claims.ROTATED, method):.2f}"]
            )
    return rows


def _on_digits(family: str, method: str, shift: float) -> measures.BySeed:
    dataset = f"{family}-mnist"
    if shift == 0:  # under `quick`, deep-all has the weights of unconditional, so only one was run
        return by_seed(find("crossover", "unconditional" if method == "deep-all" else method, dataset=dataset))
    return by_seed(find("priors", method, dataset=dataset, prior_shift=shift))


def crossover_table() -> Rows:
    rows = [["method", "circle-mnist", "painted-mnist"]]
    for method in "unconditional", "wide", "constant", "conditional", "context", "ciddg":
        accuracies = [_on_digits(family, method, 0) for family in ("circle", "painted")]
        rows.append([_label(method), *(short(seeds) if seeds else "not run" for seeds in accuracies)])
    return rows


def priors() -> Rows:
    rows = [["method", "accuracy", "gain"]]
    plain = _on_digits("painted", "deep-all", 0.9)
    for method in "deep-all", "dann", "deep-domain", "deep-normalized", "deep-conditional", "ciddg":
        accuracies = _on_digits("painted", method, 0.9)
        gains = measures.paired_difference(accuracies, plain)
        rows.append([method, short(accuracies), "baseline" if method == "deep-all" else short(gains, signed=True)])
    return rows


def other_priors() -> Rows:
    rows = [["data", "deep-all", "deep-domain", "ciddg", "ciddg − deep-domain"]]
    for label, experiment, dataset in [
        ("painted-digits, shifted by 0.9", "priors", "painted-digits"),
        ("rotated-mnist at 90°, shifted by 0.6", "prior-shift", "rotated-mnist"),
    ]:
        cells = [text(by_seed(find(experiment, method, dataset=dataset))) for method in rows[0][1:4]]
        rows.append([label, *cells, _gain(experiment, "ciddg", "deep-domain", dataset=dataset)])
    return rows


def examples() -> Rows:
    rows = [["method", "circle-mnist", "− ERM", "painted-mnist", "− ERM"]]
    for method in "mixup", "mixstyle", "groupdro", "coral":
        rows.append([method])
        for dataset in "circle-mnist", "painted-mnist":
            rows[-1].append(text(by_seed(find("examples", method, dataset=dataset))))
            rows[-1].append(_gain("examples crossover", method, "unconditional", dataset=dataset))
    return rows


def colored_mnist() -> Rows:
    in_the_papers = {"unconditional": "17.1 ± 0.6", "irm": "66.9 ± 2.5", "rex": "68.6 ± 1.2"}
    rows = [["method", "target", "in-domain", "published, ± standard deviation"]]
    for method, figure in in_the_papers.items():
        found = find("colored", method)
        rows.append([method, text(by_seed(found)), text(by_seed(found, "in_domain_accuracy")), figure])
    return rows


def baselines() -> Rows:
    rows = [["method", "rotated MNIST, 30", "PACS, cartoon"]]
    for method in registry.methods():
        digits = find("methods", method)
        cartoon = find("pacs pacs-ablations pacs-cartoon", method, target="cartoon")
        if (digits or cartoon) and method != "deep-all":  # it gives the same weights as unconditional
            rows.append([_label(method), text(by_seed(digits)), text(by_seed(cartoon))])
    return rows


def _summary(benchmark: str, record: str) -> Rows:
    """The table that a benchmark prints, from its record."""
    summary = importlib.import_module(benchmark).summary
    return summary(json.loads((records.HERE / record).read_text("utf-8")))


def awkward_data() -> Rows:
    return _summary("awkward", "awkward.json")


def all_images() -> Rows:
    return _summary("all_images", "all-images.json")


def filled(page: Path) -> str:
    builders: list[Callable[[], Rows]] = [crossover_table, priors, photos.photo_priors, photos.pacs, claims.main_claims]
    builders += [shifts, other_priors, invariance, mnist, rotated, claims.all_claims]
    builders += [table_1.variants, table_1.full_network, table_1.angle_probes, search.tuned]
    builders += [photos.frozen, photos.photo_prior_gains, awkward_data, all_images, photos.ladder]
    builders += [photos.default, best, resnets, selection, probes, domain_nets, baselines, colored_mnist, examples]
    by_name = {builder.__name__: builder for builder in builders}

    def fill(match: re.Match[str]) -> str:
        rows = [[re.sub("|".join(tables.PLAIN), "ERM", cell) for cell in row] for row in by_name[match[1]]()]
        return f"<!-- {match[1]} -->\n{tables.grid(rows)}\n<!-- end -->"

    return re.sub(r"<!-- (\w+) -->.*?<!-- end -->", fill, page.read_text("utf-8"), flags=re.DOTALL)


def draw_crossover() -> None:
    accuracies: crossover.Accuracies = {panel: {} for panel in crossover.PANELS}
    for panel in crossover.PANELS:
        for method in crossover.METHODS:
            seeds = _on_digits(panel.family, method, panel.prior_shift)
            accuracies[panel][method] = list(seeds.values())
    crossover.draw(accuracies, DOCS / "crossover.png")


def draw_priors() -> None:
    prior_shifts = [0, 0.5, 0.8, 0.9, 0.95]
    with plots.figure(DOCS / "priors.png", 5.5, 3.2) as figure:
        axes = figure.subplots()
        for k, method in enumerate(crossover.METHODS):
            if method != "conditional":
                seeds = [list(_on_digits("painted", method, shift).values()) for shift in prior_shifts]
                means = [statistics.fmean(values) for values in seeds]
                axes.plot(
                    prior_shifts, means, color=plots.colour(k), marker=plots.marker(k), label=tables.method_name(method)
                )
                lowest, highest = [min(values) for values in seeds], [max(values) for values in seeds]
                axes.fill_between(prior_shifts, lowest, highest, color=plots.colour(k), alpha=0.15, linewidth=0)
        axes.set(
            xlabel="prior shift", ylabel="accuracy on the target (%)", title="painted-mnist: the seeds' mean and range"
        )
        axes.legend()


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page), "utf-8")
    draw_crossover()
    draw_priors()
    photos.draw_priors(DOCS / "photo-priors.png")
    table_1.draw(DOCS / "table-1.png")
