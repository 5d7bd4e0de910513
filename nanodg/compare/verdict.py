"""What a sweep recommends: the best backbone, and the plain classifier unless a method is significantly better."""

from nanodg import evaluate
from nanodg.compare import grouping, measures, selection
from nanodg.compare.grouping import Result
from nanodg.compare.measures import Measured

PLAIN = ("unconditional", "deep-all")
WHAT_TO_TRY = (
    "Look at the images and labels with data.py. Then try more images, a larger --image-size, or another --backbone."
)


def of(found: list[Result]) -> tuple[list[str], Result | None]:
    """Some sentences, and a run of the recommended method with the recommended settings."""
    measure = "balanced accuracy" if found[0]["own_data"] else "accuracy"
    lines, found = _on_the_best_backbone(found, measure)
    scores = {}
    for runs in grouping.group(selection.choose_settings(selection.best_draws(found)), lambda run: run["method"]):
        score = measures.over(runs, "target", measure)
        if runs[0]["sees_target"]:
            lines.append(f"Left out of the verdict: {runs[0]['method']}, because it sees the target's images.")
        elif not score.by_seed:
            lines.append(f"Left out of the verdict: {runs[0]['method']}, because it has no accuracy on a new site.")
        else:
            scores[runs[0]["method"]] = score
    if not scores:
        return lines, None

    best = max(scores, key=lambda method: (scores[method].mean, method in PLAIN))
    chance = scores[best].chance or 100 / len(found[0]["config"]["classes"])
    low, high = scores[best].interval()
    lines.append(f"Best {measure} on the held-out sites: {best}, with {scores[best].mean:.2f}.")
    if low <= chance:
        reason = f"Given the number of images, that may be {low:.0f} to {high:.0f}, and chance is {chance:.0f}"
        return [*lines, f"{reason}, so no method is recommended.", WHAT_TO_TRY], None

    choice, sentence = _against_plain(best, scores, chance)
    # For a model of all sites, every held-out site was one of its sources, so they may choose its settings.
    its_runs = [run for run in found if run["method"] == choice]
    if its_runs[0].get("drawn"):
        its_runs = _comparable_draws(its_runs)
    take = selection.best_settings(its_runs, lambda runs: measures.over(runs, "target", measure).mean, "oracle")
    return [*lines, sentence], take[0]


def _comparable_draws(runs: list[Result]) -> list[Result]:
    """Each seed has other draws, so these are the first seed's. A draw that failed on some site is left out."""
    first_seed = [run for run in runs if run["seed"] == runs[0]["seed"]]
    by_draw = grouping.group(first_seed, grouping.recipe)
    sites = max(len(same) for same in by_draw)
    comparable = []
    for same in by_draw:
        if len(same) == sites:
            comparable += same
    return comparable


def _on_the_best_backbone(found: list[Result], measure: str) -> tuple[list[str], list[Result]]:
    """A sentence, and the runs on that backbone. One method judges them all: the plain classifier, if it has run."""
    fair = [run for run in found if not run["sees_target"] and run["target_accuracy"] is not None]
    if not fair:
        return [], found
    plain = [run for run in fair if run["method"] in PLAIN]
    judge = (plain or fair)[0]["method"]
    by_backbone = grouping.group([run for run in fair if run["method"] == judge], _backbone)
    if len(by_backbone) == 1:
        return [], found
    scores = {}
    for runs in by_backbone:
        chosen = selection.choose_settings(selection.best_draws(runs))
        scores[_backbone(runs[0])] = measures.over(chosen, "target", measure).mean
    best, *others = sorted(scores, key=lambda name: (-scores[name], name))
    against = ", ".join(f"{scores[name]:.2f} for {name}" for name in others)
    line = f"Best backbone for {judge}: {best}, with {scores[best]:.2f} against {against}. Methods are compared on it."
    return [line], [run for run in found if _backbone(run) == best]


def _backbone(run: Result) -> str:
    """As --backbone names it. `deep` has a larger one than that."""
    return run["settings"].get("backbone", grouping.SHARED_DEFAULTS["backbone"])


def _against_plain(best: str, scores: dict[str, Measured], chance: float) -> tuple[str, str]:
    """The method to take, and why."""
    plain = next((method for method in PLAIN if method in scores), None)
    if plain is None:
        return best, "No gain can be measured without the plain classifier; add unconditional to --methods."
    if best in PLAIN:
        return best, "That is the plain classifier, so no other method has shown a gain."
    if scores[plain].interval()[0] <= chance:
        return best, f"{plain}, the plain classifier, is not clearly better than chance."
    # The best of several methods is often ahead by luck, so each gets only its share of the 5% (Bonferroni).
    gains = list(measures.paired_difference(scores[best].by_seed, scores[plain].by_seed).values())
    gain, half_width = evaluate.interval(gains, 1 - 0.05 / (len(scores) - 1))
    ahead = f"On these images it is ahead of {plain}, the plain classifier, by {gain:.2f}"
    if half_width is None:
        return plain, f"{ahead}, but one seed cannot tell that from noise; --seeds 0 1 2 3 4 would."
    ahead += f" ± {half_width:.2f} over {len(gains)} paired seeds"
    if gain > half_width:
        return best, f"{ahead}, which is more than noise."
    return plain, f"{ahead}, which may be noise; more --seeds would settle it."
