"""What a sweep concludes: the best backbone, and ERM unless another method is significantly better."""

from typing import NamedTuple

from nanodg import evaluate
from nanodg.compare import grouping, measures, selection
from nanodg.compare.grouping import Result
from nanodg.reports import tables

WHAT_TO_TRY = (
    "Look at the images and labels with data.py. Then try more images, a larger --image-size, or another --backbone."
)
ONE_CLASS = 90  # percent; chance is higher only if hardly any image of a second class could be scored
NO_ESTIMATE = (
    "Only one class occurs at two sites or more, so this table cannot show whether a model tells the classes apart. "
    "Score the final model on a new site that has all classes, with evaluate.py --on."
)


class Row(NamedTuple):
    """One method with one set of settings."""

    label: str
    run: Result  # the first of its runs
    score: measures.Measured

    @property
    def is_plain(self) -> bool:
        return self.run["method"] in tables.PLAIN

    @property
    def backbone(self) -> str:
        return grouping.chosen_backbone(self.run)


def of(found: list[Result]) -> tuple[list[str], Result | None]:
    """Some sentences and, on a user's own data, a run with the recommended method and settings."""
    own_data = found[0]["own_data"]
    measure = "balanced accuracy" if own_data else "accuracy"
    lines, rows = _fair_rows(found, measure)
    if not rows:
        return lines, None
    judge = _best([row for row in rows if row.is_plain] or rows)
    if any(row.backbone != judge.backbone for row in rows):
        lines.append(f"The best backbone is that of {judge.label}, so the methods are compared on that backbone.")
        rows = [row for row in rows if row.backbone == judge.backbone]

    best = _best(rows)
    low, high = best.score.interval()
    chance = best.score.chance or 100 / len(best.run["config"]["classes"])
    if own_data and chance > ONE_CLASS:
        return [*lines, NO_ESTIMATE], judge.run
    if len(rows) > 1 or own_data:
        lines.append(f"{best.label} has {'the best' if len(rows) > 1 else 'a mean'} {measure}: {best.score.mean:.2f}.")
    if own_data and low <= chance:
        reason = f"Given the images, that may be {low:.0f} to {high:.0f}, and chance is {chance:.0f}"
        return [*lines, f"{reason}, so no method is recommended.", WHAT_TO_TRY], None
    choice, sentences = _against_plain(best, rows, chance)
    lines += sentences
    if not own_data:
        return lines, None
    if choice.run.get("drawn"):
        choice = _best_draw(choice, found, measure)
        lines.append(f"Its best draw on the held-out sites is {choice.label}, with {choice.score.mean:.2f}.")
    return lines, choice.run


def _fair_rows(found: list[Result], measure: str) -> tuple[list[str], list[Row]]:
    """The rows that may be compared, and a sentence on each other one.

    On a user's own data, every held-out site is a source of the final model, so those sites may choose its settings.
    On a benchmark they are test data, so source validation data chooses.
    """
    runs = selection.best_draws(found)
    labelled = grouping.by_label(runs)
    lines = []
    if not found[0]["own_data"]:
        by_backbone = grouping.group(runs, grouping.chosen_backbone)
        chosen = [run for same in by_backbone for run in selection.choose_settings(same)]
        labelled = grouping.by_label(chosen, show_settings=False, show_backbone=True)
        if len(chosen) < len(runs):
            lines.append("With the settings that source validation data chooses (evaluate.py --choose has that table):")
    rows = []
    for label, members in labelled.items():
        score = measures.over(members, "target", measure)
        if score.by_seed and not members[0]["sees_target"]:
            rows.append(Row(label, members[0], score))
        elif len(labelled) > 1:
            lines.append(f"{label} is left out of the verdict, because it cannot classify a site that it has not seen.")
    return lines, rows


def _best(rows: list[Row]) -> Row:
    return max(rows, key=lambda row: (row.score.mean, row.is_plain))


def _best_draw(choice: Row, found: list[Result], measure: str) -> Row:
    """Each seed has other draws, so these are the first seed's. A draw that failed on some site is left out."""
    same_seed = [run for run in found if run["seed"] == choice.run["seed"]]
    its_draws = [run for run in same_seed if grouping.recipe(selection.as_search(run)) == grouping.recipe(choice.run)]
    by_draw = grouping.group(its_draws, grouping.recipe)
    sites = max(len(runs) for runs in by_draw)
    rows = []
    for runs in by_draw:
        if len(runs) == sites:
            label = f"draw {runs[0]['settings']['draw']} of seed {runs[0]['seed']}"
            rows.append(Row(label, runs[0], measures.over(runs, "target", measure)))
    return _best(rows)


def _against_plain(best: Row, rows: list[Row], chance: float) -> tuple[Row, list[str]]:
    """The row to take, and why."""
    rivals = [row for row in rows if not row.is_plain]
    if len(rivals) == len(rows):
        return best, ["To measure a gain over ERM, add erm to --methods."]
    if best.is_plain:
        return best, ["No other method has shown a gain over ERM."] if rivals else []
    plain = _best([row for row in rows if row.is_plain])
    if plain.score.interval()[0] <= chance:
        return best, [f"{plain.label} is not clearly better than chance."]
    # The best of several rows is often ahead by luck, so each gets only its share of the 5% (Bonferroni).
    gains = list(measures.paired_difference(best.score.by_seed, plain.score.by_seed).values())
    gain, half_width = evaluate.interval(gains, 1 - 0.05 / len(rivals))
    ahead = f"It is ahead of {plain.label} by {gain:.2f}"
    if half_width is None:
        return plain, [f"{ahead}, but one seed cannot tell that from noise; --seeds 0 1 2 3 4 would."]
    ahead += f" ± {half_width:.2f} over {len(gains)} paired seeds"
    if gain > half_width:
        return best, [f"{ahead}, which is more than noise."]
    return plain, [f"{ahead}, which may be noise; more --seeds would settle it."]
