"""Compares methods from their finished runs, in tables of methods by targets."""

import os
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

from nanodg import Error, console, evaluate
from nanodg.reports import grouping, measures, tables
from nanodg.reports.grouping import Result
from nanodg.reports.measures import Measured
from nanodg.runs import opening

CHANCE = "(chance)"  # the label of a row


def choose_settings(found: list[Result]) -> list[Result]:
    """For each method and target, keeps the runs of the settings with the best source validation accuracy."""
    chosen = []
    for rivals in grouping.group(found, lambda run: (grouping.version(run), run["target"])):
        is_balanced = any(run.get("own_data") or grouping.balances(run) for run in rivals)
        has_figure = all(run.get("balanced_validation_accuracy") is not None for run in rivals)
        key = "balanced_validation_accuracy" if is_balanced and has_figure else "validation_accuracy"
        chosen += best_settings(rivals, partial(_mean, key), "validation-accuracy")
    return chosen


def _mean(key: str, runs: list[Result]) -> float:
    if any(run[key] is None for run in runs):
        raise Error(f"to choose for {runs[0]['method']}, its runs need --validation")
    return statistics.fmean(run[key] for run in runs)


def best_settings(rivals: list[Result], score: Callable[[list[Result]], float], rule: str) -> list[Result]:
    """The runs of the settings that `evaluate.select` picks. Only the seeds that all of them have are compared."""
    candidates = grouping.group(sorted(rivals, key=grouping.recipe), grouping.recipe)  # so ties end alike in any order
    if len(candidates) == 1:
        return rivals
    seeds = set.intersection(*({run["seed"] for run in runs} for runs in candidates))
    if not seeds:
        raise Error(f"to choose for {rivals[0]['method']}, its runs need a common seed")
    key, _ = evaluate.RULES[rule]
    rows = [{key: score([run for run in runs if run["seed"] in seeds]), "runs": runs} for runs in candidates]
    return evaluate.select(rows, rule)["runs"]


# Tables of methods by targets


def make_tables(
    found: list[Result], rule: str = "validation-accuracy", baseline: str | None = None, choose: bool = False
) -> list[tables.Scores]:
    """A table for each dataset. With a baseline, each is followed by a table of the differences from it."""
    made = []
    for same_data in grouping.group(found, grouping.data_key):
        made += _tables_of_one_dataset(same_data, rule, baseline, choose)
    if baseline and not any(table.signed for table in made):
        methods = console.join(sorted({run["method"] for run in found}), 30)
        raise Error(f"nothing to compare with --baseline {baseline}; the runs are of {methods}")
    return made


def _tables_of_one_dataset(found: list[Result], rule: str, baseline: str | None, choose: bool) -> list[tables.Scores]:
    notes = []
    if choose:
        chosen = choose_settings(found)
        notes += grouping.choice_notes(found, chosen)
        found = chosen
    rows = grouping.by_label(found, show_settings=not choose)
    notes += grouping.notes(rows)
    if rule != "validation-accuracy" and not all(run["settings"].get("oracle", True) for run in found):
        notes.append("Some runs scored their target only once. For this rule, run them again with --oracle.")
    targets = grouping.targets(found)
    name = grouping.dataset_name(found[0])
    selection = grouping.selection_text(found, rule)
    if choose:
        selection += ", with the settings chosen there too"
    base = grouping.find_baseline(rows, baseline)
    own_data = any(run.get("own_data") for run in found)
    wanted = ["accuracy"]
    if rule == "validation-accuracy" and own_data:
        wanted.insert(0, "balanced accuracy")  # naming the commonest class can have a high accuracy

    made = []
    for measure in wanted:
        figures = {label: _row(members, targets, rule, measure) for label, members in rows.items()}
        columns = list(next(iter(figures.values())))
        headings = [heading for _, heading in columns]
        cells = {label: [figure.cell(own_data) for figure in row.values()] for label, row in figures.items()}
        chance = [_chance([row[column] for row in figures.values()]) for column in columns]
        if any(chance):
            cells[CHANCE] = chance
        images = [_images(found, column) for column in columns] if own_data else None
        made.append(tables.Scores(f"{name}: {measure} (%), {selection}", headings, cells, notes, images=images))
        if base is None or len(rows) == 1:
            continue
        differences = {label: _differences(row, figures[base]) for label, row in figures.items() if label != base}
        title = f"{name}: {measure}, difference from {base}, paired by seed, {selection}"
        made.append(tables.Scores(title, headings, differences, [], signed=True))
    return made


Column = tuple[str, str]  # its kind and its heading, since a target may be called "mean"
Columns = dict[Column, Measured]


def _row(members: list[Result], targets: list[str | None], rule: str, measure: str) -> Columns:
    """A cell for each target, then their mean, then the in-domain accuracy."""
    row = {}
    for target in targets:
        if target is not None:
            on_target = [run for run in members if run["target"] == target]
            row["target", target] = measures.over(on_target, "target", measure, rule)
    done = {run["target"] for run in members}
    if len(targets) > 1:
        has_all = done >= {*targets, *members[0]["targets"]}
        row["summary", "mean"] = measures.over(members if has_all else [], "target", measure, rule)
    if rule == "validation-accuracy":  # the in-domain accuracy is measured for that rule's checkpoint alone
        row["summary", "in-domain"] = measures.over(members if done >= set(targets) else [], "in_domain", measure)
    return row


def _differences(row: Columns, baseline: Columns) -> list[tables.Cell | None]:
    gains = [measures.paired_difference(row[column].by_seed, baseline[column].by_seed) for column in row]
    return [Measured(by_seed).cell() for by_seed in gains]


def _chance(column: list[Measured]) -> tables.Cell | None:
    return next((tables.Cell(figure.chance, None, 0) for figure in column if figure.chance is not None), None)


def _images(found: list[Result], column: Column) -> int:
    """How many images a column was scored on. For the in-domain accuracy, that is the fewest of any run."""
    if column == ("summary", "in-domain"):
        return min((run.get("in_domain_estimate") or {}).get("images", 0) for run in found)
    sizes = {run["target"]: run["n_target"] for run in found}
    return sum(sizes.values()) if column == ("summary", "mean") else sizes[column[1]]


def show(paths: list[str], rule: str, baseline: str | None, choose: bool, form: str, asked_plot: Path | None) -> None:
    made = make_tables(grouping.read(paths), rule, baseline, choose)
    print("\n\n".join(tables.FORMATS[form](table) for table in made))
    for path in paths:
        for unfinished in opening.unfinished(path):
            console.say(f"left out, because it is unfinished: {unfinished}")

    first = Path(paths[0]).expanduser()
    plot = asked_plot or (first if first.is_dir() else first.parent) / "table.png"
    if plot.suffix not in (".png", ".pdf", ".svg"):
        raise Error(f"cannot write {plot}; give --plot a .png, .pdf or .svg")
    if asked_plot or os.access(plot.parent, os.W_OK):  # the runs may be in a read-only folder
        tables.plot(made, plot)
        console.say(f"plot: {plot}")
