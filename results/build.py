"""Rewrites the tables and the plot of docs/results.md from the runs in this folder.

    python results/build.py

A table stands between a comment that names it and `<!-- end -->`.
"""

import json
import re
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent / "docs" / "results.md"
sys.path[:0] = [str(HERE), str(HERE.parent)]
import claims  # noqa: E402

from nanodg import _plots, _published, _store, _tables, evaluate  # noqa: E402


def runs(folder: str) -> list[dict[str, Any]]:
    """Each result.json in the folders that match, with all of its run's settings."""
    results = evaluate._read(sorted(HERE.glob(folder)))
    return [r | {"all": _store.read_json(r["folder"] / "config.json")["settings"]} for r in results]


def table(folder: str, baseline: str | None = None) -> str:
    found = runs(folder)
    for r in found:  # seeds share a row however often they were scored; the page says where that differs
        r["settings"].pop("evaluations", None)
    return "\n\n".join(map(_tables.markdown, evaluate._all_tables(found, baseline=baseline)))


def target_by(folder: str, setting: str) -> dict[str, dict[float, list[float]]]:
    """Target accuracies, by method and by the value of one setting."""
    found: dict[str, dict[float, list[float]]] = {}
    for r in sorted(runs(folder), key=lambda r: (r["method"], r["all"][setting])):
        found.setdefault(r["method"], {}).setdefault(r["all"][setting], []).append(r["target_accuracy"])
    return found


def grid(folder: str, setting: str) -> str:
    found = target_by(folder, setting)
    values = sorted({value for row in found.values() for value in row})
    rows = [[m, *(f"{statistics.fmean(row[v]):.2f}" if v in row else "-" for v in values)] for m, row in found.items()]
    return _tables.grid([[setting, *(f"{value:g}" for value in values)], *rows])


def strengths(*folders: str) -> str:
    """CIDDG at each strength, as each seed's mean over the targets."""
    found = [r for folder in folders for r in runs(folder)]
    plain, ours = ([r for r in found if r["method"] == method] for method in ("deep-all", "ciddg"))
    keys = "validation_accuracy", "target_accuracy"
    rows = [["strength", "source validation", "target", "target − deep-all"]]
    for strength in sorted({r["all"]["strength"] for r in ours}):
        group = [r for r in ours if r["all"]["strength"] == strength]
        by_seed = evaluate._group(group, lambda r: r["seed"])
        means = (claims.cell([statistics.fmean(r[key] for r in seed) for seed in by_seed]) for key in keys)
        gains = claims.paired(group + plain, "ciddg", "deep-all", group[0]["targets"])
        rows.append([f"{strength:g}", *means, claims.cell(gains, True)])
    return _tables.grid(rows)


def domain_nets(target: str) -> str:
    keys = "target_accuracy", "in_domain_accuracy", "domain_accuracy"
    found = [r for r in runs("pacs/conditional/*-seed0-*") + runs("domain-nets") if r["target"] == target]
    rows = sorted([r["all"]["domain_net"], *(f"{r[key]:.2f}" for key in keys)] for r in found)
    return _tables.grid([["M_domain", target, "in-domain", "names the domain"], *rows])


def recipes(folder: str) -> str:
    """One row for each run on one target, named by the settings that set it apart."""
    found, keys = runs(folder), ("validation_accuracy", "target_accuracy")
    labels = evaluate._labels(found)
    rows = sorted([labels[evaluate._recipe(r)], *(f"{r[key]:.2f}" for key in keys)] for r in found)
    return _tables.grid([["method", "source validation", found[0]["target"]], *rows])


def _by_method(folders: Sequence[str], target: str) -> list[tuple[str, list[dict[str, Any]]]]:
    """A label and the runs, in the order of the scripts."""
    found = [r for folder in folders for r in runs(folder) if r["target"] == target]
    groups = ([r for r in found if r["method"] == method] for method in _store.methods())
    return [(g[0]["method"] + " (sees unlabelled target)" * g[0]["sees_target"], g) for g in groups if g]


def methods(target: str, *folders: str) -> str:
    """Seed 0 of each method."""
    rows = [
        [label, f"{r['validation_accuracy']:.2f}", f"{r['target_accuracy']:.2f}", f"{r['seconds']:.0f}"]
        for label, group in _by_method(folders, target)
        for r in group
        if r["seed"] == 0
    ]
    return _tables.grid([["method", "source validation", target, "seconds"], *rows])


def seeds(target: str, folder: str, *names: str) -> str:
    """These methods on one target: each seed, and the mean."""
    found = {(r["method"], r["seed"]): r["target_accuracy"] for r in runs(folder) if r["target"] == target}
    numbers = sorted({seed for _, seed in found})
    rows = [["method", *(f"seed {seed}" for seed in numbers), target]]
    for name in names:
        row = [found[name, seed] for seed in numbers]
        rows.append([name, *(f"{v:.2f}" for v in row), claims.cell(row)])
    return _tables.grid(rows)


def beside(target: str, folder: str) -> str:
    """Measured and published figures, each in its own column."""
    rows = [["method", "measured", "published"]]
    for label, group in _by_method([folder], target):
        published = _published.accuracy(group[0]["dataset"], group[0]["method"], target)
        rows += (
            [[label, claims.cell([r["target_accuracy"] for r in group]), f"{published[0]:.2f}"]] if published else []
        )
    return _tables.grid(rows)


def selection(folder: str) -> str:
    """Monteiro et al.'s Table 5: each rule's accuracy, as the mean over a method's runs."""
    rows = [["method", "runs", *evaluate._RULES, "oracle − validation-accuracy"]]
    for group in evaluate._group(runs(folder), lambda r: r["method"]):
        by_rule = [[evaluate._accuracy(r, rule) or 0 for r in group] for rule in evaluate._RULES]
        gaps = [oracle - honest for oracle, honest in zip(by_rule[-1], by_rule[0], strict=True)]
        means = (f"{statistics.fmean(values):.2f}" for values in by_rule)
        rows.append([group[0]["method"], str(len(group)), *means, claims.cell(gaps, True)])
    return _tables.grid(rows)


def _probed(r: dict[str, Any]) -> dict[str, Any]:
    path = r["folder"] / "probes.json"
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def names_the_domain(*folders: str) -> str:
    """Monteiro et al.'s Table 2: by a model's own domain head, or else by a probe on its z."""

    def cell(folder: str, method: str) -> str:
        found = [r for r in runs(folder) if r["method"] == method]
        return claims.cell([r["domain_accuracy"] or _probed(r)["z"]["domain"][0] for r in found])

    rows = [[m, *(cell(folder, m) for folder in folders)] for m in ("adversarial", "self-modulated", "conditional")]
    return _tables.grid([["method", *folders], *rows])


def probes(question: str, *folders: str) -> str:
    """Monteiro et al.'s Tables 10 and 11, one run to a cell: on z, or on the features of a model that has none."""
    found = {(r["method"], r["target"]): p for folder in folders for r in runs(folder) if (p := _probed(r))}
    targets, cells = sorted({target for _, target in found}), dict[str, dict[str, str]]()
    for (method, target), read in found.items():
        source = "z" if "z" in read else "features"
        mean, half, chance = read[source][question]
        cells.setdefault(f"{method}: {source}", {})[target] = f"{mean:.1f} ± {half:.1f}"
        cells.setdefault("chance", {})[target] = f"{chance:.1f}"
    rows = [[name, *(cells[name].get(t, "-") for t in targets)] for name in sorted(cells)]
    return _tables.grid([[f"the {question}, read from", *targets], *rows])


_TABLES = table, grid, strengths, domain_nets, recipes, methods, seeds, beside, selection, names_the_domain, probes
BUILDERS: dict[str, Callable[..., str]] = {f.__name__.replace("_", "-"): f for f in _TABLES}
BUILDERS["claims"] = lambda: claims.table(runs)


def page() -> str:
    def fill(match: re.Match[str]) -> str:
        name, *words = match[1].split()
        return f"<!-- {match[1]} -->\n{BUILDERS[name](*words)}\n<!-- end -->"

    return re.sub(r"<!-- (.*?) -->.*?<!-- end -->", fill, PAGE.read_text("utf-8"), flags=re.DOTALL)


def plot() -> None:
    with _plots.figure(PAGE.with_name("prior-shift.png"), 6, 3.6, "Rotated MNIST, 90 degrees held out") as figure:
        axes = figure.subplots()
        for k, (method, row) in enumerate(target_by("prior-shift", "prior_shift").items()):
            style = dict(color=_plots.colour(k), marker=_plots.marker(k))
            axes.plot(list(row), list(map(statistics.fmean, row.values())), label=method, **style)
            for shift, values in row.items():
                axes.scatter([shift] * len(values), values, s=10, alpha=0.4, **style)
        axes.set(xlabel="share of each class moved to one source", ylabel="target accuracy (%)")
        axes.legend(title="mean; faint marks are seeds")


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
    plot()
