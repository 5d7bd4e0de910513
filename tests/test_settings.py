"""Every recipe's values are pinned in settings.txt. After a deliberate change: python tests/test_settings.py"""

import re
from collections import defaultdict
from itertools import product
from pathlib import Path

import pytest
from helpers import resolve

from nanodg import Error, conditional, data, runner, settings
from nanodg.runs import registry

PINNED = Path(__file__).with_name("settings.txt")
DATASETS = "mnist", "rotated-mnist", "painted-mnist", "pacs", "vlcs", "domainnet", "my/images"


def resolved():
    """For each dataset and preset: the values that all methods share, and then each method's other values."""
    lines = []
    cases = [dict(dataset=dataset, preset=preset) for dataset, preset in product(DATASETS, ["quick", "best", "paper"])]
    cases += [dict(dataset=dataset, preset="frozen") for dataset in ("pacs", "my/images")]
    cases += [dict(dataset="pacs", preset=preset, backbone="resnet18") for preset in ("quick", "best")]
    for flags in cases:
        words = {}
        for method in registry.methods():
            values = settings.identity(resolve(method, **flags))
            words[method] = [f"{name}={value}" for name, value in values.items() if name not in ("method", "preset")]
        shared = [word for word in words["conditional"] if all(word in own for own in words.values())]
        methods_with = defaultdict(list)
        for method, own in words.items():
            methods_with[" ".join(word for word in own if word not in shared)].append(method)
        lines.append(f"{' '.join(flags.values())}: {' '.join(shared)}".strip())
        lines += [f"    {' '.join(methods)}: {own}" for own, methods in methods_with.items() if own]
    return lines


def test_no_recipe_changes_by_accident():
    assert resolved() == PINNED.read_text("utf-8").splitlines()


def test_print_settings_says_where_each_value_comes_from_and_reads_nothing(capsys, tmp_path):
    runner.main(conditional.__name__, ["--dataset", "absent/", "--lam", "0.25", "--print-settings"])
    rows = {
        name: (value, source)
        for name, value, source in re.findall(r"(--\w\S*) +\| +(.*?) \| +(.*?) \|", capsys.readouterr().out)
    }
    assert rows["--lam"] == ("0.25", "flag") and rows["--lr"] == ("2e-05", "recipe")
    assert rows["--balance-classes"] == ("True", "own data") and rows["--beta1"] == ("0.9", "default")
    assert len(rows) == len(vars(conditional.Settings())) and not list(tmp_path.iterdir())


def test_the_opening_lines_give_each_parts_learning_rate(train, capsys):
    train("conditional", lr=0.02, head_lr=0.5, film_lr=0.25)
    rates = dict(re.findall(r"learning rate (\S+): ([^;\n]*)", capsys.readouterr().err))
    assert rates == {"0.02": "task", "0.01": "domain", "0.005": "films"}


def test_a_command_resolves_its_preset_once(monkeypatch):
    calls, preset = [], conditional.preset
    monkeypatch.setattr(conditional, "preset", lambda s: calls.append(s) or preset(s))
    runner.main(conditional.__name__, ["--dataset", "rotated-digits", "--steps", "1", "--image-size", "8"])
    assert len(calls) == 1


def test_a_digit_set_without_a_recipe_is_refused(monkeypatch):
    monkeypatch.setitem(data.DIGIT_SETS, "odd-digits", data.CIRCLE._replace(recipe="photos"))
    with pytest.raises(Error, match="names the recipe 'photos'; give it one of transformed, rotated, dense"):
        resolve(dataset="odd-digits")


@pytest.mark.parametrize("file", registry.method_files())
def test_help_has_every_flag_and_fits_two_screens(file, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "120")
    with pytest.raises(SystemExit):
        runner.main(registry.module(file).__name__, ["--help"])
    printed = capsys.readouterr().out
    flags = re.findall(r"^  (--[\w-]+)", printed, re.M)
    assert set(flags) == {"--print-settings", *map(settings.flag, vars(registry.module(file).Settings()))}
    assert flags[1:5] == ["--dataset", "--target", "--method", "--preset"] and len(printed.splitlines()) < 120


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in resolved()), "utf-8")
