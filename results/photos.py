"""The tables of frozen features on PACS, and of the prior shift on its photos."""

import statistics
from pathlib import Path

from records import Record, by_seed, find, short, text

from nanodg import evaluate
from nanodg.reports import measures, plots
from nanodg.runs import registry

PACS = ["art_painting", "cartoon", "photo", "sketch"]
BACKBONES = {"frozen-dinov2": "DINOv2 ViT-S", "frozen-clip32": "CLIP ViT-B/32", "frozen-clip16": "CLIP ViT-B/16"}
EXAMPLES = ["linear-probe", "coral", "groupdro", "mixup"]
SHIFTS = [0, 0.9, 0.98]
SHIFTED_METHODS = ["deep-all", "deep-domain", "deep-conditional", "ciddg", "conditional"]
Rows = list[list[str]]


def _cells(found: list[Record]) -> list[measures.BySeed]:
    """One for each target, and then their mean."""
    on_each = [by_seed([record for record in found if record["target"] == target]) for target in PACS]
    return [*on_each, by_seed(found)]


def pacs() -> Rows:
    rows = [["backbone", "method", *PACS, "mean"]]
    runs = [("fine-tuned DINOv2 ViT-S", "default", "conditional")]
    for experiment, backbone in BACKBONES.items():
        runs += [(f"frozen {backbone}", experiment, method) for method in ("unconditional", "conditional", "ciddg")]
    for backbone, experiment, method in runs:
        *on_each, mean = _cells(find(experiment, method))
        rows.append([backbone, method, *(f"{statistics.fmean(cell.values()):.1f}" for cell in on_each), short(mean)])
    return rows


def frozen() -> Rows:
    rows = [["method", "seeds", *PACS, "mean", "− unconditional", "in-domain"]]
    plain = by_seed(find("frozen-dinov2", "unconditional"))
    for method in [*registry.methods(), *EXAMPLES]:
        found = find("frozen-dinov2", method)
        label = f"{method} (sees unlabelled target)" if found[0]["sees_target"] else method
        gain = measures.paired_difference(by_seed(found), plain) if method != "unconditional" else {}
        cells = [short(cell) if cell else "none" for cell in _cells(found)]
        in_domain = by_seed(found, "in_domain_accuracy")
        rows.append([label, str(len(in_domain)), *cells, short(gain, True) if gain else "none", short(in_domain)])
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
        gain = short(measures.paired_difference(cells[-1], plain), signed=True) if cells[-1] != plain else "baseline"
        label = f"{method}, balanced" if balanced else method
        rows.append([label, *(f"{statistics.fmean(cell.values()):.1f}" for cell in cells), gain])
    return rows


def photo_prior_gains() -> Rows:
    rows = [["difference", *(f"shift {shift:g}" for shift in SHIFTS)]]
    for balanced in False, True:
        for rival in "deep-all", "deep-domain", "deep-conditional":
            label = f"ciddg − {rival}, both balanced" if balanced else f"ciddg − {rival}"
            pairs = [(_shifted("ciddg", shift, balanced), _shifted(rival, shift, balanced)) for shift in SHIFTS]
            rows.append([label, *(text(measures.paired_difference(a, b), signed=True) for a, b in pairs)])
    return rows


def frozen_trials() -> Rows:
    trials = {
        "CLIP ViT-B/32: unconditional": find("film-trials", "unconditional"),
        "conditional, --film-lr 1": find("film-trials", "conditional", film_lr=1),
        "conditional, --film-lr 0.1 (chosen)": find("film-trials", "conditional", film_lr=0.1),
        "DINOv2, shift 0.98: deep-all": find("frozen-trials", "deep-all"),
    }
    for strength in 0.5, 1.5, 5, 15:
        chosen = " (chosen)" if strength == 1.5 else ""
        trials[f"ciddg, --strength {strength:g}{chosen}"] = find("frozen-trials", "ciddg", strength=strength)
    for limit in 3, 10, 30, 1000:
        chosen = " (chosen)" if limit == 30 else ""
        trials[f"deep-all, balanced, {limit} repeats at most{chosen}"] = find(f"pair-repeats-{limit}", "deep-all")
    rows = [["trial", "held-out source", "in-domain"]]
    for label, found in trials.items():
        rows.append([label, text(by_seed(found)), text(by_seed(found, "in_domain_accuracy"))])
    return rows


def draw_priors(path: Path) -> None:
    with plots.figure(path, 6.5, 3.2) as figure:
        axes = figure.subplots()
        for k, method in enumerate(["deep-all", "deep-domain", "ciddg"]):
            for balanced in False, True:
                points = [evaluate.interval(list(_shifted(method, shift, balanced).values())) for shift in SHIFTS]
                label = f"{method}, balanced" if balanced else method
                style = dict(color=plots.colour(k), marker=plots.marker(k), linestyle="--" if balanced else "-")
                axes.plot(range(len(SHIFTS)), [mean for mean, _ in points], label=label, **style)
        axes.set_xticks(range(len(SHIFTS)), [f"{shift:g}" for shift in SHIFTS])
        axes.set(
            xlabel="prior shift", ylabel="accuracy on the target (%)", title="PACS, frozen DINOv2: mean of 5 seeds"
        )
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
