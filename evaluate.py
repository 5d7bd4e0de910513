"""Scoring, model selection and intervals. As a script, it makes tables from run folders, or scores a run on new data:

python evaluate.py runs --baseline unconditional
python evaluate.py RUN --on new-site/
"""

import argparse
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from nanodg import (
    Error,
    batches,
    console,
    devices,
    distributed,
    inference,
    new_data,
    registry,
    results,
    runs,
    tables,
)
from nanodg.results import Result

# Scoring one model


class Score(NamedTuple):
    accuracy: float | None = None  # in percent
    loss: float | None = None  # the mean cross-entropy
    balanced_accuracy: float | None = None  # the mean over the classes of each one's accuracy
    domain_accuracy: float | None = None  # if the model predicts the source domain


@torch.no_grad()
def score(model: nn.Module, split: batches.Split | None, device: torch.device, dtype: torch.dtype) -> Score:
    """Scores every image of the split once. Several processes share the work."""
    if not split:
        return Score()
    if split.d.min() < 0 and getattr(model, "needs_domain", False):  # an embedding has no z for an unseen domain
        return Score()
    was_training = model.training
    model.eval()
    rows = np.array_split(np.arange(len(split)), distributed.world_size())[distributed.rank()]
    correct = torch.zeros(split.y.max() + 1, device=device)  # in each class
    sums = torch.zeros(3, device=device)
    with devices.autocast(device, dtype):
        for (_, y, d), out in inference.outputs(model, split, rows, device):
            correct.index_add_(0, y, (out.logits.argmax(1) == y).float())
            sums[0] += F.cross_entropy(out.logits.float(), y, reduction="sum")
            if out.domain_logits is not None:
                sums[1] += (out.domain_logits.argmax(1) == d).sum()
                sums[2] += (d >= 0).sum()
    model.train(was_training)
    correct_by_class = distributed.all_reduce(correct).cpu().double().numpy()
    loss, domains_correct, domains_predicted = distributed.all_reduce(sums).tolist()
    sizes = np.bincount(split.y)
    return Score(
        accuracy=100 * float(correct_by_class.sum()) / len(split),
        loss=loss / len(split),
        balanced_accuracy=100 * float(np.mean(correct_by_class[sizes > 0] / sizes[sizes > 0])),
        domain_accuracy=100 * domains_correct / domains_predicted if domains_predicted else None,
    )


# Selecting a checkpoint

RULES = {  # the column of the log that each rule reads, and 1 if more is better or -1 if less is
    "validation-accuracy": ("validation_accuracy", 1),
    "validation-loss": ("validation_loss", -1),
    "oracle": ("target_accuracy", 1),
}


def select(rows: Sequence[dict[str, Any]], rule: str = "validation-accuracy") -> dict[str, Any]:
    """The row of a log that a rule picks: Monteiro et al.'s section 6.4, and Tables 5 and 6.

    Only the oracle looks at the target. Ties go to the later row, and a run without validation data takes its last.
    The runner applies validation-accuracy during training, and keeps only the best weights so far.
    """
    key, sign = RULES[rule]
    if f"balanced_{key}" in rows[0]:  # it is logged if the run balances its classes, as on a user's own data
        key = f"balanced_{key}"
    scored = [row for row in rows if row[key] is not None]
    if not scored:
        return rows[-1]
    return max(reversed(scored), key=lambda row: sign * row[key])


def target_accuracy(run: Result, rule: str) -> float | None:
    """A finished run's accuracy on its target, at the checkpoint that the rule picks."""
    if rule == "validation-accuracy":
        return run["target_accuracy"]
    if rule == "oracle":  # there is none after --no-oracle
        return run["oracle_target_accuracy"]
    with runs.reading(run["folder"] / "log.jsonl"):
        return select(runs.read_log(run["folder"]), rule)["target_accuracy"]


def choose_settings(found: list[Result]) -> list[Result]:
    """For each method and target, keeps the runs of the settings with the best source validation accuracy."""
    chosen = []
    for rivals in results.group(found, lambda run: (results.version(run), run["target"])):
        candidates = results.group(rivals, results.recipe)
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


# Means and intervals over seeds

BySeed = dict[int, float]


def interval(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean, and the half-width of its 95% interval by Student's t. One value gives no interval."""
    from scipy.special import stdtrit

    n = len(values)
    mean = statistics.fmean(values)
    if n == 1:
        return mean, None
    t = float(stdtrit(n - 1, 0.975))
    return mean, t * statistics.stdev(values) / math.sqrt(n)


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
) -> list[tables.Table]:
    """A table for each dataset. With a baseline, each is followed by a table of the differences from it."""
    made = []
    for same_data in results.group(found, results.data_key):
        made += _tables_of_one_dataset(same_data, rule, baseline, choose)
    if baseline and not any(table.signed for table in made):
        methods = console.join(sorted({run["method"] for run in found}), 30)
        raise Error(f"nothing to compare with --baseline {baseline}; the runs are of {methods}")
    return made


def _tables_of_one_dataset(found: list[Result], rule: str, baseline: str | None, choose: bool) -> list[tables.Table]:
    notes = []
    if choose:
        chosen = choose_settings(found)
        notes += results.choice_notes(found, chosen)
        found = chosen
    rows = results.by_label(found, show_settings=not choose)
    notes += results.notes(rows)
    if rule != "validation-accuracy" and not all(run["settings"].get("oracle", True) for run in found):
        notes.append("Some runs scored their target only once. For this rule, run them again with --oracle.")
    targets = results.targets(found)
    name = results.dataset_name(found[0])
    selection = results.selection_text(found, rule)
    base = results.find_baseline(rows, baseline)
    measures = ["accuracy"]
    if rule == "validation-accuracy" and any(run.get("own_data") for run in found):
        measures.append("balanced accuracy")

    made = []
    for measure in measures:
        cells = {label: _row(members, targets, rule, measure) for label, members in rows.items()}
        made.append(_summarise(f"{name}: {measure} (%), {selection}", cells, notes))
        if base is None or len(rows) == 1:
            continue
        differences = {}
        for label, row in cells.items():
            if label != base:
                differences[label] = {column: paired_difference(row[column], cells[base][column]) for column in row}
        title = f"{name}: {measure}, difference from {base}, paired by seed, {selection}"
        made.append(_summarise(title, differences, [])._replace(signed=True))
    return made


Row = dict[tuple[str, str], BySeed]  # by a column's kind and heading, since a target may be called "mean"


def _row(members: list[Result], targets: list[str | None], rule: str, measure: str) -> Row:
    """A cell for each target, then their mean, then the in-domain accuracy."""
    on_target: dict[str | None, BySeed] = {target: {} for target in [*targets, *members[0]["targets"]]}
    in_domain: dict[str | None, BySeed] = {target: {} for target in targets}
    for run in members:
        if measure == "accuracy":
            target_figure = target_accuracy(run, rule)
            source_figure = run["in_domain_accuracy"]
        else:
            target_figure = run.get("balanced_target_accuracy")
            source_figure = run.get("balanced_in_domain_accuracy")
        if target_figure is not None:
            on_target[run["target"]][run["seed"]] = target_figure
        if source_figure is not None:
            in_domain[run["target"]][run["seed"]] = source_figure
    row = {("target", target): on_target[target] for target in targets if target is not None}
    if len(targets) > 1:
        row["summary", "mean"] = mean_over_targets(list(on_target.values()))
    if rule == "validation-accuracy":  # the in-domain accuracy is measured for that rule's checkpoint alone
        row["summary", "in-domain"] = mean_over_targets(list(in_domain.values()))
    return row


def _summarise(title: str, rows: dict[str, Row], notes: list[str]) -> tables.Table:
    first_row = next(iter(rows.values()))
    headings = [heading for _, heading in first_row]
    cells = {label: [summary(list(cell.values())) for cell in row.values()] for label, row in rows.items()}
    return tables.Table(title, headings, cells, notes)


def summary(values: Sequence[float]) -> tables.Cell | None:
    """A table's cell for one value from each seed."""
    if not values:
        return None
    mean, half_width = interval(values)
    return tables.Cell(mean, half_width, len(values))


def main(argv: Sequence[str] | None = None) -> None:
    parser = console.parser(__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUNS", help="run folders, or folders above them")
    parser.add_argument("--format", choices=tables.FORMATS, default="markdown")
    parser.add_argument("--selection", choices=RULES, default="validation-accuracy", help="which checkpoint counts")
    parser.add_argument("--baseline", metavar="METHOD", help="add the paired difference from this method")
    parser.add_argument("--choose", action="store_true", help="keep each method's best settings on source validation")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="where the plot goes (default: table.png in RUNS)")
    on = parser.add_argument_group("scoring one run on new data")
    on.add_argument("--on", metavar="DATA", help="a labelled folder or CSV file, with or without domains")
    on.add_argument("--layout", help="the levels of that folder, such as domain/class (default: inferred)")
    on.add_argument("--method", metavar="FILE", help=registry.FILE_HELP)
    on.add_argument("--device", default="auto", help=devices.HELP)
    on.add_argument("--cache-dir", help="where the decoded images go (default: the user's cache folder)")
    args = parser.parse_args(argv)
    if args.on is None:
        _print_tables(args)
        return
    if len(args.runs) > 1 or args.format == "latex" or args.baseline or args.choose or args.selection == "oracle":
        raise Error("--on scores one finished run, as markdown or csv; give one RUN, and no flag that compares runs")
    run = runs.load(args.runs[0], args.method)
    tally = new_data.score(run, args.on, args.layout, args.device, args.cache_dir)
    print(new_data.as_tables(tally, args.format))


def _print_tables(args: argparse.Namespace) -> None:
    made = make_tables(results.read(args.runs), args.selection, args.baseline, args.choose)
    print("\n\n".join(tables.FORMATS[args.format](table) for table in made))
    for path in args.runs:
        for unfinished in runs.unfinished(path):
            console.say(f"left out, because it is unfinished: {unfinished}")

    first = Path(args.runs[0]).expanduser()
    folder = first if first.is_dir() else first.parent
    plot = args.plot or folder / "table.png"
    try:
        tables.plot(made, plot)
        console.say(f"plot: {plot}")
    except (OSError, ValueError) as error:
        problem = f"cannot write {plot} ({console.reason(error)}); give --plot a .png, .pdf or .svg that can be written"
        if args.plot:
            raise Error(problem) from error
        console.say(problem)  # nobody asked for the plot, and the runs may be in a read-only folder


if __name__ == "__main__":
    with console.command():
        main()
