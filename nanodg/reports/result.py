"""The figures of result.json: on the sources, and on each target."""

import statistics
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from nanodg import evaluate, settings
from nanodg.reports import metrics
from nanodg.training.batches import Split, Splits

Figures = dict[str, Any]
MEANS = ("target_accuracy", "balanced_target_accuracy", "target_auroc", "target_macro_f1")  # over several targets


def target_columns(scores: dict[str, evaluate.Score], targets: dict[str, Split]) -> Figures:
    """For a row of the log: the mean accuracy over the targets, and each one's if there are several."""
    columns: Figures = {"target_accuracy": _mean(score.accuracy for score in scores.values())}
    if len(scores) > 1:
        columns["target_accuracies"] = {name: score.accuracy for name, score in scores.items()}
    columns["class_accuracies"] = {name: _by_class(score, targets[name]) for name, score in scores.items()}
    return columns


def _by_class(score: evaluate.Score, split: Split) -> dict[str, float]:
    """The accuracy on each class that the split has, by the class's number."""
    if score.accuracy is None:
        return {}
    is_right = score.predicted == split.y
    return {str(j): evaluate.accuracy(is_right[split.y == j]) for j in np.unique(split.y)}


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def of_sources(splits: Splits, selected: Figures, in_domain: evaluate.Score) -> Figures:
    """`selected` is the row of the log whose weights were kept."""
    is_scored = [side == "test" for _, side in splits.assignments]
    return {
        "selected_step": selected["step"],
        "validation_accuracy": selected["validation_accuracy"],
        "balanced_validation_accuracy": selected["site_balanced_accuracy"],
        "untrained_classes": splits.untrained_classes(),
        "domain_accuracy": in_domain.domain_accuracy,
        **_measures("in_domain", in_domain, splits.test, splits, is_scored),
    }


def of_targets(splits: Splits, scores: dict[str, evaluate.Score], log: list[Figures], s: settings.Shared) -> Figures:
    """Several targets get a mean, and `by_target`."""
    by_target = {}
    for name, split in splits.targets().items():
        is_scored = [side == "target" and row.domain == name for row, side in splits.assignments]
        by_target[name] = _measures("target", scores[name], split, splits, is_scored)
        by_target[name]["n_target"] = len(split)
        by_target[name]["target_class_sizes"] = dict(Counter(splits.classes[j] for j in split.y.tolist()))
        by_target[name]["oracle_target_accuracy"] = _oracle([on_target(row, name) for row in log], s)
    if len(by_target) == 1:
        return by_target[splits.target_names[0]]
    figures: Figures = {key: _mean(own[key] for own in by_target.values()) for key in MEANS}
    figures["target_estimate"] = None
    figures["n_target"] = len(splits.target or [])
    figures["oracle_target_accuracy"] = _oracle(log, s)
    return figures | {"by_target": by_target}


def on_target(row: Figures, name: str) -> Figures:
    """A row of the log, as if this had been the only target."""
    if "target_accuracies" not in row:
        return row
    by_class = {name: row["class_accuracies"][name]} if "class_accuracies" in row else {}
    return row | {"target_accuracy": row["target_accuracies"][name], "class_accuracies": by_class}


def balanced(row: Figures, left_out: Collection[str] = ()) -> Figures:
    """A row of the log, with the balanced figures that evaluate.select prefers. `left_out` has classes' numbers."""
    by_target = row.get("class_accuracies", {}).values()
    means = [_mean(value for j, value in by_class.items() if j not in left_out) for by_class in by_target]
    return row | {"balanced_validation_loss": row["site_balanced_loss"], "balanced_target_accuracy": _mean(means)}


def _oracle(log: list[Figures], s: settings.Shared) -> float | None:
    if not s.oracle:
        return None
    rows = [balanced(row) for row in log] if s.balances else log
    return evaluate.select(rows, "oracle")["target_accuracy"]


def _measures(side: str, score: evaluate.Score, split: Split, splits: Splits, is_scored: list[bool]) -> Figures:
    """`is_scored` says which of the dataset's files are in the split."""
    auroc = f1 = estimate = None
    if score.accuracy is not None:
        auroc = metrics.auroc(score.logits, split.y)
        f1 = metrics.macro_f1(score.predicted, split.y)
        estimate = splits.extras.estimate(score.logits, split.y, is_scored)
    return {
        f"{side}_accuracy": score.accuracy,
        f"balanced_{side}_accuracy": score.balanced_accuracy,
        f"{side}_auroc": auroc,
        f"{side}_macro_f1": f1,
        f"{side}_estimate": estimate,
    }


def for_each_target(run: Figures) -> list[Figures]:
    """A run with several targets as one result for each, so that tables give each its own column."""
    by_target = run.get("by_target")
    if not by_target:
        return [run]
    together = {"held_out_together": list(by_target), "targets": list(by_target)}
    return [run | figures | together | {"target": name} for name, figures in by_target.items()]
