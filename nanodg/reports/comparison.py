"""Compares methods from their finished runs, in tables of methods by targets."""

import os
import statistics
from collections.abc import Sequence
from pathlib import Path

from nanodg import Error, console, evaluate
from nanodg.reports import grouping, tables
from nanodg.reports.grouping import Result
from nanodg.runs import opening

BySeed = dict[int, float]
CHANCE = "(chance)"  # the label of a row


def target_accuracy(run: Result, rule: str) -> float | None:
    """A finished run's accuracy on its target, at the checkpoint that the rule picks."""
    if rule == "validation-accuracy":
        return run["target_accuracy"]
    if rule == "oracle":  # there is none after --no-oracle
        return run["oracle_target_accuracy"]
    with opening.reading(run["folder"] / "log.jsonl"):
        return evaluate.select(opening.read_log(run["folder"]), rule)["target_accuracy"]


def choose_settings(found: list[Result]) -> list[Result]:
    """For each method and target, keeps the runs of the settings with the best source validation accuracy."""
    chosen = []
    for rivals in grouping.group(found, lambda run: (grouping.version(run), run["target"])):
        candidates = grouping.group(rivals, grouping.recipe)
        if len(candidates) == 1:
            chosen += rivals
            continue
        # Only the seeds that all candidates have are compared.
        seeds = set.intersection(*({run["seed"] for run in candidate} for candidate in candidates))
        if not seeds or any(run["validation_accuracy"] is None for run in rivals):
            raise Error(f"to choose for {rivals[0]['method']}, its runs need a common seed and --validation")
        all_balanced = all(run.get("balanced_validation_accuracy") is not None for run in rivals)
        key = "balanced_validation_accuracy" if all_balanced else "validation_accuracy"
        totals = [sum(run[key] for run in group if run["seed"] in seeds) for group in candidates]
        chosen += candidates[totals.index(max(totals))]
    return chosen


def mean_over_targets(cells: Sequence[BySeed]) -> BySeed:
    """Each seed's mean over the targets. There is none unless every target has the same seeds."""
    if any(cell.keys() != cells[0].keys() for cell in cells):
        return {}
    return {seed: statistics.fmean(cell[seed] for cell in cells) for seed in cells[0]}


def paired_difference(a: BySeed, b: BySeed) -> BySeed:
    """a - b, for each seed that both have. Runs with one seed share their data and batches, so pairs vary less."""
    return {seed: a[seed] - b[seed] for seed in a if seed in b}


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
    measures = ["accuracy"]
    if rule == "validation-accuracy" and any(run.get("own_data") for run in found):
        measures.insert(0, "balanced accuracy")  # naming the commonest class can have a high accuracy

    made = []
    for measure in measures:
        cells = {label: _row(members, targets, rule, measure) for label, members in rows.items()}
        scores = _summarise(f"{name}: {measure} (%), {selection}", cells, notes)
        chance = _chance_row(found, list(next(iter(cells.values()))), measure)
        if any(chance):
            scores.rows[CHANCE] = chance
        made.append(scores)
        if base is None or len(rows) == 1:
            continue
        differences = {}
        for label, row in cells.items():
            if label != base:
                differences[label] = {column: paired_difference(row[column], cells[base][column]) for column in row}
        title = f"{name}: {measure}, difference from {base}, paired by seed, {selection}"
        made.append(_summarise(title, differences, [])._replace(signed=True))
    return made


Column = tuple[str, str]  # its kind and its heading, since a target may be called "mean"
Columns = dict[Column, BySeed]


def _row(members: list[Result], targets: list[str | None], rule: str, measure: str) -> Columns:
    """A cell for each target, then their mean, then the in-domain accuracy."""
    on_target: dict[str | None, BySeed] = {target: {} for target in [*targets, *members[0]["targets"]]}
    in_domain: dict[str | None, BySeed] = {target: {} for target in targets}
    for run in members:
        if measure == "accuracy":
            on_its_target = target_accuracy(run, rule)
            on_sources = run["in_domain_accuracy"]
        else:
            on_its_target = run.get("balanced_target_accuracy")
            on_sources = run.get("balanced_in_domain_accuracy")
        if on_its_target is not None:
            on_target[run["target"]][run["seed"]] = on_its_target
        if on_sources is not None:
            in_domain[run["target"]][run["seed"]] = on_sources
    row = {("target", target): on_target[target] for target in targets if target is not None}
    if len(targets) > 1:
        row["summary", "mean"] = mean_over_targets(list(on_target.values()))
    if rule == "validation-accuracy":  # the in-domain accuracy is measured for that rule's checkpoint alone
        row["summary", "in-domain"] = mean_over_targets(list(in_domain.values()))
    return row


def _chance_row(found: list[Result], columns: list[Column], measure: str) -> list[tables.Cell | None]:
    """What a model scores if it always names one class. Only runs on a user's own data record it."""
    key = "chance" if measure == "accuracy" else "balanced_chance"
    on_targets: dict[str, float] = {}
    in_domain: dict[str, float] = {}
    for run in found:
        for values, estimate in (on_targets, run.get("target_estimate")), (in_domain, run.get("in_domain_estimate")):
            if estimate and key in estimate:
                values[run["target"]] = estimate[key]
    chance = {("target", target): value for target, value in on_targets.items()}
    for heading, values in ("mean", on_targets), ("in-domain", in_domain):
        if values:
            chance["summary", heading] = statistics.fmean(values.values())
    return [tables.Cell(chance[column], None, 0) if column in chance else None for column in columns]


def _summarise(title: str, rows: dict[str, Columns], notes: list[str]) -> tables.Scores:
    first_row = next(iter(rows.values()))
    headings = [heading for _, heading in first_row]
    cells = {label: [cell(list(by_seed.values())) for by_seed in row.values()] for label, row in rows.items()}
    return tables.Scores(title, headings, cells, notes)


def cell(values: Sequence[float]) -> tables.Cell | None:
    """A table's cell for one value from each seed."""
    if not values:
        return None
    mean, half_width = evaluate.interval(values)
    return tables.Cell(mean, half_width, len(values))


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
