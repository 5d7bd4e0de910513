"""The results of many runs: reading them, deciding which may share a table or a row, and naming the rows."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from nanodg import Error, console, data, settings
from nanodg.reports import published, result, tables
from nanodg.runs import reading, registry

Result = dict[str, Any]  # result.json, with the run's "folder", "config", "code" and "origin"
T = TypeVar("T")
SHARED_DEFAULTS = json.loads(json.dumps(vars(settings.Shared())))  # as config.json has them
FAMILIES = {"dinov2": "DINOv2", "dinov3": "DINOv3", "clip": "CLIP"}
ACCURACIES = ["validation_accuracy", "in_domain_accuracy", "target_accuracy"]


def read(paths: Iterable[str | Path]) -> list[Result]:
    """Each finished run at or below these paths. Copies count once, and repeats that differ get their own rows."""
    folders = [folder for path in paths for folder in reading.finished(path)]
    found = [run for folder in folders for run in result.for_each_target(_read_one(folder))]
    for members in group(found, lambda run: (data_key(run), recipe(run))):
        if _has_conflict(members):
            for same_out in group(members, lambda run: run["out"]):
                for run in same_out:
                    run["origin"] = str(run["folder"] if _has_conflict(same_out) else run["out"])
    return [copies[0] for copies in group(found, lambda run: (data_key(run), recipe(run), run["target"], run["seed"]))]


def _read_one(folder: Path) -> Result:
    run = reading.read_json(folder / "result.json")
    run["folder"] = folder
    run["out"] = folder.parent.parent.parent
    run["config"] = reading.read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    run["code"] = run.get("code") or run["config"].get("code")
    run["origin"] = None  # it is set only to tell repeats apart
    with reading.checked(folder / "result.json"):  # these raise if the file is damaged
        hash((data_key(run), recipe(run), run["target"], int(run["seed"])))
        for key in ACCURACIES:
            float(run[key] or 0)
    return run


def _has_conflict(members: list[Result]) -> bool:
    """Whether two runs with the same target and seed have different results."""
    keys = [*ACCURACIES, "oracle_target_accuracy", "model_sha256"]
    repeats = group(members, lambda run: (run["target"], run["seed"]))
    return any(len({tuple(run.get(key) for key in keys) for run in same}) > 1 for same in repeats)


def group(items: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def data_key(run: Result) -> tuple[object, ...]:
    """Equal for runs that may share a table."""
    return task_key(run), _may_have_seen_the_benchmark(run)


def _may_have_seen_the_benchmark(run: Result) -> bool:
    return published.is_web_pretrained(run) and not run.get("own_data")


def task_key(run: Result) -> tuple[object, ...]:
    """Equal for runs on the same images that hold out domains in the same way."""
    return images_key(run), run["target"] is None, *run.get("held_out_together", ())


def images_key(run: Result) -> tuple[object, ...]:
    """Equal for runs on the same images. Files are identified by their fingerprint, whatever their path."""
    digit_set = run["dataset"] if run["dataset"] in data.DIGIT_SETS else None
    excluded = tuple(run["settings"].get("exclude", ()))
    variant = (run["settings"].get("prior_shift", 0), run["settings"].get("clockwise", False))
    return digit_set, run["fingerprint"], excluded, variant


def recipe(run: Result) -> str:
    """Equal for runs that may share a row: they differ in target and seed alone."""
    return json.dumps([run["settings"], version(run), run.get("drawn") or []], sort_keys=True)


def version(run: Result) -> tuple[str | None, ...]:
    """Equal for runs of one method with the same code. Only those may be rivals when settings are chosen."""
    return run["method"], run["code"], run["origin"]


def balances(run: Result) -> bool:
    return bool(run["settings"].get("balance_classes") or run["settings"].get("balance_domains"))


def targets(found: list[Result]) -> list[str | None]:
    """The targets that have a run, in the dataset's order."""
    with_a_run = [run["target"] for run in found]
    in_order = dict.fromkeys([*found[0]["targets"], *with_a_run])
    return [target for target in in_order if target in with_a_run]


def by_label(found: list[Result], show_settings: bool = True, show_backbone: bool = False) -> dict[str, list[Result]]:
    """The runs of each row, by the row's label. Without `show_settings`, a method's settings share one row."""
    groups = group(found, recipe)
    examples = [members[0] for members in groups]
    rows: dict[str, list[Result]] = defaultdict(list)
    for members in groups:
        rows[label(members[0], examples, show_settings, show_backbone)] += members
    return dict(sorted(rows.items()))


def label(run: Result, others: list[Result], show_settings: bool = True, show_backbone: bool = False) -> str:
    """The method, and what sets this run apart from the others."""
    words = []
    if (show_settings or show_backbone) and any(other["backbone"] != run["backbone"] for other in others):
        words.append(short_backbone(run, others))
    if run["method"] == "deep-all" and any(other["method"] == "unconditional" for other in others):
        words.append("deep-all")
    if show_settings:
        words += _setting_words(run, others)
    if show_settings and "draws" in run and not all("draws" in other for other in others):
        words.append("search")
    if any(other["method"] == run["method"] and other["code"] != run["code"] for other in others):
        words.append(f"code {run['code'] or 'unknown'}")
    if run["origin"]:
        words.append(f"in {run['origin']}")
    if run["sees_target"]:
        words.append("sees unlabelled target")
    name = tables.method_name(run["method"])
    return f"{name} ({', '.join(words)})" if words else name


def short_backbone(run: Result, others: list[Result]) -> str:
    """The backbone's name as papers write it, unless another backbone among these runs would get the same."""
    name = _as_in_papers(run["backbone"])
    is_shared = any(
        other["backbone"] != run["backbone"] and _as_in_papers(other["backbone"]) == name for other in others
    )
    return run["backbone"] if is_shared else name


def _as_in_papers(backbone: str) -> str:
    transformer = re.match(
        r"vit_(tiny|small|base|large|huge|giant)_patch(\d+)(?:_reg\d)?_(dinov2|dinov3|clip)?", backbone
    )
    if transformer:
        size, patch, family = transformer.groups()
        return f"{FAMILIES.get(family, '')} ViT-{size[0].upper()}/{patch}".strip()
    return backbone.replace("resnet", "ResNet-") if re.fullmatch(r"resnet\d+", backbone) else backbone.partition(".")[0]


def _setting_words(run: Result, others: list[Result]) -> list[str]:
    words = [run["preset"]] if any(other["preset"] != run["preset"] for other in others) else []
    already_said = [run["backbone"], f"timm/{run['backbone']}"]  # its name stands for its weights on the hub too
    peers = [other for other in others if _kind(other) == _kind(run)]
    for name in _differing_settings([run, *peers]):
        value = _all_settings(run).get(name, "default")
        if value in already_said:
            continue
        if isinstance(value, list):
            value = "+".join(str(item) for item in value) or "none"
        words.append(f"{name}={value}")
    return words


def _kind(run: Result) -> tuple[str, str, str, bool]:
    """A label names the settings that differ among the runs of one kind."""
    return run["method"], run["preset"], run["backbone"], "draws" in run


def _all_settings(run: Result) -> dict[str, Any]:
    """config.json has the defaults too, and an edit may have changed those. A shared one that it lacks was off."""
    saved = SHARED_DEFAULTS | run["config"].get("settings", {})
    return {name: saved[name] for name in saved if name not in settings.NOT_IN_IDENTITY} | run["settings"]


def _differing_settings(found: list[Result]) -> list[str]:
    values = [_all_settings(run) for run in found]
    names = {name for run in found for name in run["settings"]}  # those that are not defaults somewhere
    names |= set.intersection(*(set(value) for value in values))
    return [name for name in sorted(names) if len({str(value.get(name)) for value in values}) > 1]


def baselines(rows: dict[str, list[Result]], baseline: str | None) -> dict[str, str]:
    """For each row, the label of the row that it is compared with.

    --baseline names one row by its whole label, or a method. Then each row gets that method on its own backbone.
    """
    first = {name: members[0] for name, members in rows.items()}
    methods = {run["method"] for run in first.values()}
    wanted = baseline and registry.own_name(baseline, methods)
    if wanted == "unconditional" and wanted not in methods:
        wanted = "deep-all"
    if wanted not in methods and baseline in rows:
        return {name: baseline for name in rows if name != baseline}
    matches = [name for name in rows if first[name]["method"] == wanted]
    partners = {}
    for name, run in first.items():
        candidates = [other for other in matches if chosen_backbone(first[other]) == chosen_backbone(run)]
        if len(candidates) > 1:
            alike = [other for other in candidates if _set_up(first[other]) == _set_up(run)]
            if len(alike) != 1 and name not in matches:
                raise Error(f"--baseline {baseline} fits several rows; give one of {'; '.join(candidates)}")
            candidates = alike
        if candidates and name not in matches:
            partners[name] = candidates[0]
    return partners


def chosen_backbone(run: Result) -> str:
    """As --backbone names it. `deep` has a larger one than that."""
    return run["settings"].get("backbone", SHARED_DEFAULTS["backbone"])


def _set_up(run: Result) -> dict[str, Any]:
    """The settings that every method has, and the data that a run trained on if it is scored on a new site."""
    names = [*SHARED_DEFAULTS, "trained_on", "without"]
    return {name: run["settings"].get(name) for name in names if name != "method"}


def dataset_name(run: Result) -> str:
    excluded = run["settings"].get("exclude")
    name = f"{run['dataset']} without {', '.join(excluded)}" if excluded else run["dataset"]
    if "held_out_together" in run:
        name += f", with {'+'.join(run['held_out_together'])} held out"
    if run["settings"].get("clockwise"):
        name += ", clockwise"
    if run["settings"].get("prior_shift"):
        name += f", prior shift {run['settings']['prior_shift']:g}"
    return f"{name}, with a web-pretrained backbone" if _may_have_seen_the_benchmark(run) else name


def selection_text(found: list[Result], rule: str) -> str:
    if rule == "oracle":
        return "ORACLE: selected on the target"
    if rule == "leave-one-domain-out":
        return "selected by leave-one-domain-out validation"
    if all(run["validation_accuracy"] is None for run in found):
        return "the last weights"
    if rule == "validation-accuracy" and all(balances(run) for run in found):
        return "selected on balanced source validation accuracy"
    return f"selected on source {rule.replace('-', ' ')}"


def choice_notes(found: list[Result], chosen: list[Result]) -> list[str]:
    """Which settings were chosen, wherever there was a choice."""
    lines = []
    examples = [members[0] for members in group(found, recipe)]
    for members in group(chosen, lambda run: (recipe(run), run["target"])):
        winner = members[0]
        rivals = [run for run in found if (version(run), run["target"]) == (version(winner), winner["target"])]
        if len(rivals) > len(members):
            lines.append(f"Chosen for {winner['target']}: {label(winner, examples)}.")
    return lines


def draws(found: list[Result]) -> str:
    """Among how many draws the runs of a search were chosen. It is empty without a search."""
    counts = sorted({run["draws"] for run in found if "draws" in run})
    if not counts:
        return ""
    if len(counts) == 1:
        return str(counts[0])
    return f"{counts[0]} to {counts[-1]}"


def notes(rows: dict[str, list[Result]]) -> list[str]:
    """What a reader must know before comparing the rows."""
    found = [run for members in rows.values() for run in members]
    lines = [published.WEB_NOTE] if any(published.is_web_pretrained(run) for run in found) else []
    if any(run.get("differs_from_benchmark") for run in found):
        lines.append("This copy of the dataset is not the whole benchmark, so its figures may differ.")
    unscored = dict.fromkeys(f"{name} ({run['target']})" for run in found for name in _unscored_classes(run))
    if unscored:
        lines.append(
            f"No source has these classes, so the balanced accuracy leaves them out: {console.join(unscored)}."
        )
    count = draws(found)
    if count:
        lines.append(f"In a search, each target and seed has the best of {count} draws, by the same rule.")
    differing = _differing_settings(found)
    shared = [f.name for f in fields(settings.Shared) if f.name in differing and f.name != "method"]
    if shared:
        lines.append(f"The runs differ in {', '.join(shared)}.")
    configs = [run["config"] for run in found]
    precisions = {name for config in configs for name in config.get("precisions", [config.get("dtype")]) if name}
    if len(precisions) > 1:
        lines.append(f"Precisions are mixed: {' and '.join(sorted(precisions)).replace('torch.', '')}.")
    for same_method in group(found, lambda run: run["method"]):
        oldest_first = sorted(same_method, key=lambda run: run["config"].get("started", ""))
        codes = dict.fromkeys(run["code"] or "unknown" for run in oldest_first)
        if len(codes) > 1:
            lines.append(f"{same_method[0]['method']} ran with different code. Oldest first: {', '.join(codes)}.")
    for names in group(rows, lambda name: _missing(rows[name])):
        missing = _missing(rows[names[0]])
        if missing:
            lines.append(f"No mean for {', '.join(names)}. Targets that are missing or unfinished: {missing}.")
    return lines


def _unscored_classes(run: Result) -> list[str]:
    if not run.get("own_data"):
        return []
    return [name for name in run.get("untrained_classes", ()) if name in run.get("target_class_sizes", ())]


def _missing(members: list[Result]) -> str:
    """The runs that a row lacks for a mean: it needs every target, with the same seeds."""
    if members[0]["target"] is None:
        return ""
    seeds = {run["seed"] for run in members}
    missing = []
    for target in members[0]["targets"]:
        absent = seeds - {run["seed"] for run in members if run["target"] == target}
        if absent:
            missing.append(
                target if absent == seeds else f"{target} with seed {' and '.join(map(str, sorted(absent)))}"
            )
    return console.join(missing)
