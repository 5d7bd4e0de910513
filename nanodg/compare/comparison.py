"""Compares methods from their finished runs, in tables of methods by targets."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from nanodg import Error, console, files
from nanodg.compare import grouping, latex, measures, scores, selection
from nanodg.compare.grouping import Result
from nanodg.compare.measures import Measured
from nanodg.reports import tables
from nanodg.runs import reading

FORMATS = {"markdown": scores.markdown, "csv": scores.csv_table, "latex": latex.table}
CHANCE = "(chance)"  # the label of a row


class View(NamedTuple):
    """What the tables show. These are flags of evaluate.py."""

    rule: str = selection.USUAL
    baseline: str | None = None
    choose: bool = False
    measure: str | None = None  # by default the accuracy, and on a user's own data the balanced accuracy before it
    standard_error: bool = False


def make_tables(found: list[Result], **options: Any) -> list[scores.Scores]:
    """A table for each dataset. With a baseline, each is followed by a table of the differences from it."""
    view = View(**options)
    _check_scores(found, view)
    made = []
    for same_data in _by_table(found, view.rule):
        made += _tables_of_one_dataset(same_data, view)
    if view.baseline and not any(table.signed for table in made):
        methods = console.join(sorted({run["method"] for run in found}), 30)
        problem = f"nothing to compare with --baseline {view.baseline}"
        raise Error(f"{problem}; the runs are of {methods}, and a method needs the baseline on its own backbone")
    return made


def _by_table(found: list[Result], rule: str) -> list[list[Result]]:
    """Each table's runs, at the checkpoint and the draw that the rule picks. Tables with single targets come first."""
    picked = sorted(selection.checkpoints(found, rule), key=lambda run: "held_out_together" in run)
    return [selection.best_draws(same_data, rule) for same_data in grouping.group(picked, grouping.data_key)]


def _check_scores(found: list[Result], view: View) -> None:
    """Stops where the tables would be empty."""
    if view.rule != selection.USUAL and view.measure in measures.NOT_RATES:
        raise Error(f"--selection {view.rule} reads the log, which has accuracies alone; leave --measure out")
    key = measures.NOT_RATES.get(view.measure or "")
    if key and not any(f"target_{key}" in run for run in found):
        raise Error(f"these runs are from before 0.5, and did not record their {view.measure}; train them again")


def _tables_of_one_dataset(found: list[Result], view: View) -> list[scores.Scores]:
    notes = []
    how = grouping.selection_text(found, view.rule)
    if view.choose:
        chosen = selection.choose_settings(found, view.rule)
        notes += grouping.choice_notes(found, chosen)
        found = chosen
    if view.choose or grouping.draws(found):
        how += ", as are the settings"
    rows = grouping.by_label(found, show_settings=not view.choose)
    notes += grouping.notes(rows)
    if view.rule != selection.USUAL and not all(selection.has_oracle(run) for run in found):
        notes.append("Some runs scored their target only once. For this rule, run them again with --oracle.")
    if view.rule == selection.LEAVE_ONE_OUT and any(run["target_accuracy"] is None for run in found):
        notes.append("An empty cell lacks the runs that hold out one of its sources too.")
    targets = grouping.targets(found)
    name = grouping.dataset_name(found[0])
    set_up = f"on {latex.as_in_papers(name)} ({_set_up(found)}), {how}."
    partners = grouping.baselines(rows, view.baseline)
    base = _baseline_text(rows, partners)
    backbones = {} if view.choose else _backbones(rows)
    own_data = any(run.get("own_data") for run in found)
    spread = scores.STANDARD_ERROR if view.standard_error else scores.INTERVAL
    wanted = [view.measure or "accuracy"]
    if view.measure is None and own_data and all(_has_balanced_accuracy(run) for run in found):
        wanted.insert(0, "balanced accuracy")  # naming the commonest class can have a high accuracy

    has_test_images = any(run["in_domain_accuracy"] is not None for run in found)
    made = []
    for measure in wanted:
        figures = {
            label: _row(members, targets, view.rule, measure, has_test_images) for label, members in rows.items()
        }
        columns = list(next(iter(figures.values())))
        with_images = own_data and spread == scores.INTERVAL and measure not in measures.NOT_RATES
        cells = {label: [figure.cell(with_images, spread) for figure in row.values()] for label, row in figures.items()}
        chance = [_chance([row[column] for row in figures.values()]) for column in columns]
        if any(chance):
            cells[CHANCE] = chance
        table = scores.Scores(
            title=f"{name}: {measure} (%), {how}",
            columns=[heading for _, heading in columns],
            rows=cells,
            notes=notes,
            images=[_images(found, column) for column in columns] if with_images else None,
            spread=spread,
            caption=f"Held-out {measure} (%) {set_up}",
            label=f"{name} {measure}",
            backbones=backbones,
        )
        made.append(table)
        if not partners:
            continue
        differences = scores.Scores(
            title=f"{name}: {measure}, difference from {base}, paired by seed, {how}",
            columns=table.columns,
            rows={label: _differences(figures[label], figures[other], spread) for label, other in partners.items()},
            notes=[],
            signed=True,
            spread=spread,
            caption=f"Difference in {measure} from {latex.as_in_papers(base)}, paired by seed, {set_up}",
            label=f"{table.label} difference",
            backbones=backbones,
        )
        made.append(differences)
    return made


def _backbones(rows: dict[str, list[Result]]) -> dict[str, str]:
    """Each row's backbone, if they differ."""
    examples = [members[0] for members in rows.values()]
    names = {label: grouping.short_backbone(members[0], examples) for label, members in rows.items()}
    return names if len(set(names.values())) > 1 else {}


def _baseline_text(rows: dict[str, list[Result]], partners: dict[str, str]) -> str:
    bases = list(dict.fromkeys(partners.values()))
    if len(bases) < 2:
        return "".join(bases)
    return f"{tables.method_name(rows[bases[0]][0]['method'])} in the same set-up"


def _has_balanced_accuracy(run: Result) -> bool:
    """Under another selection rule, runs from before 0.6 have the plain accuracy alone."""
    return run["target_accuracy"] is None or bool(run.get("target_estimate") or run.get("balanced_target_accuracy"))


def _set_up(found: list[Result]) -> str:
    """What a caption must say for its figures to be compared with others."""
    backbones = set()
    for run in found:
        if run["preset"] == "frozen":
            kind = "frozen"
        elif run["settings"].get("weights", "none") != "none":
            kind = "fine-tuned"
        else:
            kind = "randomly initialised"
        backbones.add(f"{kind} {grouping.short_backbone(run, found)}")
    text = " or ".join(sorted(backbones))
    draws = grouping.draws(found)
    if draws:
        text += f"; {draws} draws of the settings"
    if any(run.get("differs_from_benchmark") for run in found):
        text += "; not the whole benchmark"
    return text


Column = tuple[str, str]  # its kind and its heading, since a target may be called "mean"
Columns = dict[Column, Measured]


def _row(members: list[Result], targets: list[str | None], rule: str, measure: str, has_test_images: bool) -> Columns:
    """A cell for each target, then their mean, then the in-domain accuracy."""
    row = {}
    for target in targets:
        if target is not None:
            on_target = [run for run in members if run["target"] == target]
            row["target", target] = measures.over(on_target, "target", measure)
    done = {run["target"] for run in members}
    if len(targets) > 1:
        has_all = done >= {*targets, *members[0]["targets"]}
        row["summary", "mean"] = measures.over(members if has_all else [], "target", measure)
    if rule == selection.USUAL and has_test_images:  # they are scored with that rule's checkpoint alone
        row["summary", "in-domain"] = measures.over(members if done >= set(targets) else [], "in_domain", measure)
    return row


def _differences(row: Columns, baseline: Columns, spread: str) -> list[scores.Cell | None]:
    gains = [measures.paired_difference(row[column].by_seed, baseline[column].by_seed) for column in row]
    return [Measured(by_seed).cell(spread=spread) for by_seed in gains]


def _chance(column: list[Measured]) -> scores.Cell | None:
    return next((scores.Cell(figure.chance, None, 0) for figure in column if figure.chance is not None), None)


def _images(found: list[Result], column: Column) -> int:
    """How many images a column was scored on. For the in-domain accuracy, that is the fewest of any run."""
    if column == ("summary", "in-domain"):
        return min((run.get("in_domain_estimate") or {}).get("images", 0) for run in found)
    sizes = {run["target"]: run["n_target"] for run in found}
    return sum(sizes.values()) if column == ("summary", "mean") else sizes[column[1]]


def printed(made: list[scores.Scores], form: str) -> str:
    return "\n\n".join(FORMATS[form](table) for table in made)


def show(paths: list[str], view: View, form: str, asked_plot: Path | None) -> None:
    found = grouping.read(paths)
    made = make_tables(found, **view._asdict())
    print(printed(made, form))
    for path in paths:
        for unfinished in reading.unfinished(path):
            console.say(f"left out, because it is unfinished: {unfinished}")

    first = Path(paths[0]).expanduser()
    plot = asked_plot or (first if first.is_dir() else first.parent) / "table.png"
    if plot.suffix not in (".png", ".pdf", ".svg"):
        raise Error(f"cannot write {plot}; give --plot a .png, .pdf or .svg")
    if asked_plot or os.access(plot.parent, os.W_OK):  # the runs may be in a read-only folder
        scores.plot(made, plot)
        console.say(f"plot: {plot}")
        if view.choose or any(run.get("drawn") for run in found):
            _write_chosen_settings(plot.with_name(f"{plot.stem}-settings.json"), found, view)


def _write_chosen_settings(path: Path, found: list[Result], view: View) -> None:
    entries = []
    for runs in _by_table(found, view.rule):
        if view.choose:
            runs = selection.choose_settings(runs, view.rule)
        for run in runs:
            entry = {key: run[key] for key in ("dataset", "method", "target", "seed")}
            entry |= {"held_out": selection.held_out(run), "folder": str(run["folder"])}
            entries.append(entry | {"settings": run.get("chosen_settings", run["settings"])})
    files.write_json(path, entries)
    console.say(f"chosen settings: {path}")
