"""Which method a sweep recommends: the plain classifier, unless another is significantly better.

`compare` does the statistics, and `describe` puts them into words.
"""

import math
import statistics
from typing import NamedTuple

from nanodg import evaluate
from nanodg.reports import comparison, grouping
from nanodg.reports.grouping import Result

PLAIN = ("unconditional", "deep-all")


class Standing(NamedTuple):
    """One method on the held-out sites."""

    method: str
    by_seed: comparison.BySeed  # the mean over the sites
    worst_site: float
    beats_chance: bool

    @property
    def mean(self) -> float:
        return statistics.fmean(self.by_seed.values())


class Gain(NamedTuple):
    points: float
    half_width: float | None  # of its interval; one seed has none
    seeds: int

    @property
    def is_significant(self) -> bool:
        return self.half_width is not None and self.points > self.half_width


class Verdict(NamedTuple):
    measure: str
    left_out: dict[str, str]  # each method that cannot be compared, and why
    best: Standing | None = None  # by the mean
    safest: Standing | None = None  # by the worst site
    plain: Standing | None = None
    gain: Gain | None = None  # of the best over the plain classifier
    take: Result | None = None  # a run of the recommended method, with the settings that did best on held-out sites


def compare(found: list[Result]) -> Verdict:
    """Where there is a grid, a method's accuracy on a site is that of the settings chosen on source data."""
    key = "balanced_target_accuracy" if found[0]["own_data"] else "target_accuracy"
    measure = "balanced accuracy" if found[0]["own_data"] else "accuracy"
    standings = []
    left_out = {}
    for runs in grouping.group(comparison.choose_settings(found), lambda run: run["method"]):
        method = runs[0]["method"]
        if any(run["sees_target"] for run in runs):
            left_out[method] = "it sees the target's images"
        elif any(run[key] is None for run in runs):
            left_out[method] = "it has no accuracy on a held-out site"
        else:
            standings.append(_standing(runs, key))
    if not standings:
        return Verdict(measure, left_out)

    plain = next((standing for name in PLAIN for standing in standings if standing.method == name), None)
    best = max(standings, key=lambda standing: (standing.mean, standing is plain))
    safest = max(standings, key=lambda standing: (standing.worst_site, standing is plain))
    gain = None if plain is None or best is plain else _gain(best, plain, rivals=len(standings) - 1)
    choice = plain if plain and plain.beats_chance else best
    if gain and gain.is_significant:
        choice = best
    take = _best_settings(found, choice.method, key) if choice.beats_chance else None
    return Verdict(measure, left_out, best, safest, plain, gain, take)


def _standing(runs: list[Result], key: str) -> Standing:
    by_site = grouping.group(runs, lambda run: run["target"])
    cells = [{run["seed"]: run[key] for run in site} for site in by_site]
    worst_site = min(statistics.fmean(cell.values()) for cell in cells)
    return Standing(runs[0]["method"], comparison.mean_over_targets(cells), worst_site, _beats_chance(by_site, key))


def _beats_chance(by_site: list[list[Result]], key: str) -> bool:
    """A z-test over all held-out images. The seeds share those images, so more seeds make it no surer."""
    excess = 0.0
    variance = 0.0
    for runs in by_site:
        chance, std = _guessing(runs[0])
        if std > 0:  # a site with one class cannot tell
            excess += statistics.fmean(run[key] for run in runs) - chance
            variance += std**2
    return excess > 1.96 * math.sqrt(variance)


def _guessing(run: Result) -> tuple[float, float]:
    """The mean and the standard deviation of the accuracy of guessing, on this run's target."""
    if run["own_data"]:
        return run["target_estimate"]["balanced_chance"], run["target_estimate"]["balanced_chance_std"]
    p = 1 / len(run["config"]["classes"])
    return 100 * p, 100 * math.sqrt(p * (1 - p) / run["n_target"])


def _gain(best: Standing, plain: Standing, rivals: int) -> Gain:
    """The best of several methods is often ahead by luck, so each gets only its share of the 5% (Bonferroni)."""
    gains = list(comparison.paired_difference(best.by_seed, plain.by_seed).values())
    points, half_width = evaluate.interval(gains, 1 - 0.05 / rivals)
    return Gain(points, half_width, len(gains))


def _best_settings(found: list[Result], method: str, key: str) -> Result:
    """For a model of all sites, every held-out site was one of its sources, so they may choose its settings."""
    points = grouping.group([run for run in found if run["method"] == method], grouping.recipe)
    return max(points, key=lambda runs: statistics.fmean(run[key] for run in runs))[0]


def describe(verdict: Verdict) -> list[str]:
    lines = [f"Left out of the verdict: {method}, because {why}." for method, why in verdict.left_out.items()]
    best, safest = verdict.best, verdict.safest
    if best is None or safest is None:
        return lines
    if verdict.take is None:
        return [*lines, "No method is clearly better than chance on the held-out sites, so none is recommended."]
    lines.append(
        f"Best {verdict.measure}: {best.method} by the mean ({best.mean:.2f}), "
        f"and {safest.method} by the worst site ({safest.worst_site:.2f})."
    )
    if verdict.plain is None:
        lines.append("No gain can be measured without the plain classifier; add unconditional to --methods.")
    elif verdict.gain is None:
        lines.append(
            f"No method is ahead of {best.method}, the plain classifier; more --seeds would show a small gain."
        )
    else:
        lines.append(f"{best.method} is ahead of {verdict.plain.method}, the plain classifier, {_by(verdict.gain)}.")
    return lines


def _by(gain: Gain) -> str:
    if gain.half_width is None:
        return f"by {gain.points:+.2f} points, but one seed cannot tell that from noise; --seeds 0 1 2 3 4 would"
    finding = "is more than noise" if gain.is_significant else "may be noise; more --seeds would settle it"
    return f"by {gain.points:+.2f} ± {gain.half_width:.2f} over {gain.seeds} paired seeds, which {finding}"
