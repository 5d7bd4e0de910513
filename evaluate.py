"""Scoring, model selection and intervals. As a script, it makes tables from run folders, or scores runs on new data:

python evaluate.py runs --baseline erm
python evaluate.py RUNS --on new-site/
"""

import math
import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import nn

from nanodg import Error, console, networks, settings
from nanodg.training import batches, devices, distributed, sampling

# Scoring one model


class Score(NamedTuple):
    accuracy: float | None = None  # in percent
    loss: float | None = None  # the mean cross-entropy
    balanced_accuracy: float | None = None  # the mean over the classes of each one's accuracy
    site_balanced_accuracy: float | None = None  # the same, where a class's accuracy is the mean over its domains
    site_balanced_loss: float | None = None  # the loss, averaged in that way
    domain_accuracy: float | None = None  # if the model predicts the source domain
    logits: NDArray[Any] = np.zeros((0, 1))  # (images, classes)

    @property
    def predicted(self) -> NDArray[Any]:
        """Each image's class."""
        return self.logits.argmax(1)


@torch.no_grad()
def score(model: nn.Module, split: batches.Split | None, device: torch.device, dtype: torch.dtype) -> Score:
    """Scores every image of the split once."""
    if not split:
        return Score()
    if networks.needs(model) == "domain" and split.d.min() < 0:  # it has no z for an unseen domain
        return Score()
    was_training = model.training
    model.eval()
    with devices.autocast(device, dtype):
        logits, losses, named_domains = _answers(model, split, device)
    model.train(was_training)
    is_right = logits.argmax(1) == split.y
    has_domain = (split.d >= 0) & (named_domains >= 0)
    return Score(
        accuracy=accuracy(is_right),
        loss=float(losses.mean(dtype=float)),
        balanced_accuracy=balanced_accuracy(is_right, split.y),
        site_balanced_accuracy=site_balanced_accuracy(is_right, split.y, split.array_of),
        site_balanced_loss=site_balanced_mean(losses, split.y, split.array_of),
        domain_accuracy=accuracy((named_domains == split.d)[has_domain]) if has_domain.any() else None,
        logits=logits,
    )


def _answers(model: nn.Module, split: batches.Split, device: torch.device) -> list[NDArray[Any]]:
    """Each image's logits, its loss, and the predicted domain or -1. Several processes share the work."""
    rows = np.array_split(np.arange(len(split)), distributed.world_size())[distributed.rank()]
    if len(rows) == 0:  # this process has no images, but needs the shape of the outputs
        rows = np.arange(1)
    logits, losses, domains = [], [], []
    for (_, y, _), out in batches.outputs(model, split, rows, device):
        logits.append(out.logits.float())
        losses.append(F.cross_entropy(logits[-1], y, reduction="none", ignore_index=-1))  # -1: no known class
        domains.append(torch.full_like(y, -1) if out.domain_logits is None else out.domain_logits.argmax(1))
    sizes = distributed.shard_sizes(len(split))
    own = [torch.cat(parts)[: sizes[distributed.rank()]] for parts in (logits, losses, domains)]
    return [distributed.all_gather(x, sizes).cpu().numpy() for x in own]


def accuracy(is_right: NDArray[np.bool_]) -> float:
    return 100 * int(is_right.sum()) / len(is_right)


def balanced_accuracy(is_right: NDArray[np.bool_], y: NDArray[Any]) -> float:
    return 100 * float(np.mean([is_right[y == j].mean() for j in np.unique(y)]))


def site_balanced_accuracy(is_right: NDArray[np.bool_], y: NDArray[Any], sites: NDArray[Any]) -> float:
    """The mean over each class's sites, weighted as in balanced training, and then over the classes.

    A model that always predicts one class scores chance, and so does one that predicts each site's usual class.
    """
    return round(100 * site_balanced_mean(is_right, y, sites), 9)  # rounding errors must not break a tie


def site_balanced_mean(values: NDArray[Any], y: NDArray[Any], sites: NDArray[Any]) -> float:
    return float(np.average(values, weights=sampling.shares_of_class(y, sites)))


# Selecting a checkpoint

RULES = {  # the column of the log that each rule reads, and 1 if more is better or -1 if less is
    "validation-accuracy": ("validation_accuracy", 1),
    "validation-loss": ("validation_loss", -1),
    "leave-one-domain-out": ("held_out_source_accuracy", 1),  # compare/selection.py adds it, from other runs' logs
    "oracle": ("target_accuracy", 1),
}


def select(rows: Sequence[dict[str, Any]], rule: str = "validation-accuracy") -> dict[str, Any]:
    """The row of a log that a rule selects: Monteiro et al.'s section 6.4, and Tables 5 and 6.

    Only the oracle uses the target. Ties go to the later row. Without validation data, the last row is selected.
    Training keeps the checkpoint that validation-accuracy selects. A search passes one row for each of its settings.
    """
    key = column(rows[0], rule)
    _, sign = RULES[rule]
    scored = [row for row in rows if row[key] is not None]
    if not scored:
        return rows[-1]
    return max(reversed(scored), key=lambda row: sign * row[key])


def column(row: dict[str, Any], rule: str) -> str:
    """The column that a rule reads. If the run balances its classes, that is the balanced version."""
    key, _ = RULES[rule]
    return f"balanced_{key}" if f"balanced_{key}" in row else key


# Means and intervals over seeds


def interval(values: Sequence[float], level: float = 0.95) -> tuple[float, float | None]:
    """The mean, and the half-width of its 95% interval by Student's t. One value gives no interval."""
    from scipy.special import stdtrit

    n = len(values)
    mean = statistics.fmean(values)
    if n == 1:
        return mean, None
    t = float(stdtrit(n - 1, (1 + level) / 2))
    return mean, t * statistics.stdev(values) / math.sqrt(n)


# The command

ON_FLAGS = (*settings.READING, "look_alikes", "series", "pixel_range", "device", "cache_dir")


def main(argv: Sequence[str] | None = None) -> None:
    from nanodg.compare import comparison, measures, new_site  # they build on this file, so they come late
    from nanodg.own import new_data
    from nanodg.runs import opening, reading, registry

    parser = console.parser(__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUNS", help="run folders, or folders above them")
    parser.add_argument("--format", choices=comparison.FORMATS, default="markdown")
    parser.add_argument("--selection", choices=RULES, default="validation-accuracy", help="picks checkpoints, settings")
    parser.add_argument("--measure", choices=measures.MEASURES, help="what the cells give (default: accuracy)")
    parser.add_argument("--standard-error", action="store_true", help="give that over the seeds, and no interval")
    parser.add_argument("--baseline", metavar="METHOD", help="add the paired difference from this method")
    parser.add_argument("--choose", action="store_true", help="keep each method's best settings, by that rule")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="where the plot goes (default: table.png in RUNS)")
    on = parser.add_argument_group("scoring on new data")
    on.add_argument("--on", metavar="DATA", help="a labelled folder or label file, with or without domains")
    on.add_argument("--errors", type=Path, metavar="FILE", help="write a CSV file of the wrong images")
    settings.add_flags(on, ON_FLAGS)
    registry.add_file_flags(parser)
    args = parser.parse_args(argv)
    if args.on is None and args.errors:
        raise Error("--errors lists one run's errors on labelled images; give --on DATA too")
    measure = measures.MEASURES.get(args.measure)
    view = comparison.View(args.selection, args.baseline, args.choose, measure, args.standard_error)
    if args.on is None:
        comparison.show(args.runs, view, args.format, args.plot)
        return
    flags = {name: value for name, value in vars(args).items() if name in ON_FLAGS}
    s = settings.from_dict(settings.Shared, {"dataset": args.on, **flags})
    load = partial(opening.load, method_file=args.method, backbone=args.backbone, weights_file=args.weights)
    folders = [folder for path in args.runs for folder in reading.finished(path)]
    if len(folders) == 1 and args.format != "latex" and view == comparison.View():
        print(new_data.report(load(folders[0]), s, args.format, args.errors))
        return
    if args.errors or args.plot or view.rule != comparison.View().rule or view.measure in measures.NOT_RATES:
        raise Error("--on gives several runs' accuracies alone; leave out --errors, --plot, --selection and --measure")
    found = new_site.results(args.runs, s, partial(load, among_others=True))
    print(comparison.printed(comparison.make_tables(found, **view._asdict()), args.format))


if __name__ == "__main__":
    with console.command():
        main()
