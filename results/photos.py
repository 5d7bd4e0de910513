"""The tables of PACS with DINOv2 and CLIP, and of the prior shift on its photos."""

import json
import statistics
from pathlib import Path

from records import HERE, Record, by_seed, by_target, find, gain, short, text

from nanodg import evaluate
from nanodg.compare import measures
from nanodg.reports import plots, tables
from nanodg.runs import registry

PACS = ["art_painting", "cartoon", "photo", "sketch"]
BACKBONES = {"frozen-dinov2": "DINOv2 ViT-S", "frozen-clip32": "CLIP ViT-B/32", "frozen-clip16": "CLIP ViT-B/16"}
MAIN_METHODS = ["unconditional", "conditional", "constant", "ciddg"]
EXAMPLES = ["linear-probe", "coral", "groupdro", "mixup"]
SHIFTS = [0, 0.9, 0.98]
SHIFTED_METHODS = ["deep-all", "deep-domain", "deep-conditional", "ciddg", "conditional"]
LADDER = {  # each backbone's experiment, and the method that is the plain classifier on it
    "DINOv2 ViT-S": ("frozen-dinov2", "unconditional"),
    "DINOv2 ViT-B": ("frozen-dinov2", "deep"),
    "DINOv2 ViT-L": ("frozen-dinov2-large", "unconditional"),
    "CLIP ViT-B/32": ("frozen-clip32", "unconditional"),
    "CLIP ViT-B/16": ("frozen-clip16", "unconditional"),
    "CLIP ViT-L/14": ("frozen-clip-large", "unconditional"),
}
Rows = list[list[str]]


def _means(cells: list[measures.BySeed]) -> list[str]:
    return [f"{statistics.fmean(cell.values()):.1f}" for cell in cells]


def default() -> Rows:
    rows = [["method", *PACS, "mean", "gain", "in-domain"]]
    for method in MAIN_METHODS:
        found = find("default", method)
        *on_each, mean = by_target(found, PACS)
        gained = "baseline"
        if method != "unconditional":
            gained = short(gain("default", method, "unconditional"), signed=True)
        rows.append([method, *_means(on_each), short(mean), gained, short(by_seed(found, "in_domain_accuracy"))])
    return rows


def pacs() -> Rows:
    rows = [["backbone", "method", *PACS, "mean"]]
    for experiment, backbone in BACKBONES.items():
        for method in MAIN_METHODS:
            if find(experiment, method):
                *on_each, mean = by_target(find(experiment, method), PACS)
                rows.append([backbone, method, *_means(on_each), short(mean)])
    return rows


def _first_pass(found: list[Record]) -> float:
    """The minutes that these runs' backbone takes."""
    return json.loads((HERE / "first-pass.json").read_text("utf-8"))["minutes"][found[0]["backbone"]]


def ladder() -> Rows:
    rows = [["backbone", "--backbone", "--image-size", "minutes", "accuracy"]]
    for name, runs in LADDER.items():
        found = find(*runs)
        size = found[0]["settings"]["image_size"]
        rows.append([name, found[0]["backbone"], str(size), f"{_first_pass(found):.0f}", short(by_seed(found))])
    return rows


def draw_ladder(path: Path) -> None:
    with plots.figure(path, 5.5, 3.2) as figure:
        axes = figure.subplots()
        for name, runs in LADDER.items():
            found = find(*runs)
            point = _first_pass(found), statistics.fmean(by_seed(found).values())
            axes.plot(*point, color=plots.colour(int(name.startswith("CLIP"))), marker="o")
            axes.annotate(name, point, xytext=(6, 0), textcoords="offset points", va="center")
        axes.set(xlabel="time to compute all features on two cores (minutes)", ylabel="accuracy on the target (%)")
        axes.set_title("PACS: ERM on frozen features")
        axes.margins(0.3, 0.1)
        axes.set_xlim(left=0)


def frozen() -> Rows:
    rows = [["method", "target", "− unconditional", "in-domain"]]
    for method in [*registry.methods(), *EXAMPLES]:
        if method == "deep-all":  # it gives the same weights as unconditional
            continue
        found = find("frozen-dinov2", method)
        label = f"{method} (sees unlabelled target)" if found[0]["sees_target"] else method
        on_targets = by_seed(found)
        gained = gain("frozen-dinov2", method, "unconditional") if method != "unconditional" else {}
        cells = [short(on_targets) if on_targets else "none", short(gained, True) if gained else "none"]
        rows.append([label, *cells, short(by_seed(found, "in_domain_accuracy"))])
    return rows


def _shifted(method: str, shift: float, balanced: bool) -> measures.BySeed:
    return by_seed(find("photo-priors", method, prior_shift=shift, balance_domains=balanced))


def photo_priors() -> Rows:
    rows = [["method", *(f"shift {shift:g}" for shift in SHIFTS), "gain at 0.98"]]
    plain = _shifted("deep-all", SHIFTS[-1], balanced=False)
    variants = [(method, False) for method in [*SHIFTED_METHODS, "groupdro"]]
    variants += [(method, True) for method in SHIFTED_METHODS]
    for method, balanced in variants:
        cells = [_shifted(method, shift, balanced) for shift in SHIFTS]
        gained = "baseline"
        if cells[-1] != plain:
            gained = short(measures.paired_difference(cells[-1], plain), signed=True)
        label = f"{method}, balanced" if balanced else method
        rows.append([label, *_means(cells), gained])
    return rows


def photo_prior_gains() -> Rows:
    rows = [["difference", *(f"shift {shift:g}" for shift in SHIFTS)]]
    for balanced in False, True:
        for rival in "deep-all", "deep-domain", "deep-conditional":
            label = f"ciddg − {rival}, both balanced" if balanced else f"ciddg − {rival}"
            pairs = [(_shifted("ciddg", shift, balanced), _shifted(rival, shift, balanced)) for shift in SHIFTS]
            rows.append([label, *(text(measures.paired_difference(a, b), signed=True) for a, b in pairs)])
    return rows


def draw_priors(path: Path) -> None:
    with plots.figure(path, 6.5, 3.2) as figure:
        axes = figure.subplots()
        for k, method in enumerate(["deep-all", "deep-domain", "ciddg"]):
            for balanced in False, True:
                points = [evaluate.interval(list(_shifted(method, shift, balanced).values())) for shift in SHIFTS]
                label = tables.method_name(method) + (", balanced" if balanced else "")
                style = dict(color=plots.colour(k), marker=plots.marker(k), linestyle="--" if balanced else "-")
                axes.plot(range(len(SHIFTS)), [mean for mean, _ in points], label=label, **style)
        axes.set_xticks(range(len(SHIFTS)), [f"{shift:g}" for shift in SHIFTS])
        axes.set(
            xlabel="prior shift", ylabel="accuracy on the target (%)", title="PACS, frozen DINOv2: mean of 5 seeds"
        )
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
