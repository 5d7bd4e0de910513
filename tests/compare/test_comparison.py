"""Tables of methods by targets."""

import csv
import io
import itertools
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import edit, own, tree
from scipy import stats

from nanodg import Error, evaluate
from nanodg.compare import comparison, grouping
from nanodg.reports.tables import escape_csv

LOG = [
    dict(step=1, validation_accuracy=80, validation_loss=0.2, target_accuracy=61),
    dict(step=2, validation_accuracy=90, validation_loss=0.4, target_accuracy=62),
    dict(step=3, validation_accuracy=85, validation_loss=0.5, target_accuracy=73),
]


def write(method="erm", target="a", seed=0, accuracy=62.0, settings=None, **others):
    folder = Path("runs", f"{len(list(Path().glob('runs/*')))}-seed0-0123456789")
    folder.mkdir(parents=True)
    figures = dict(format=1, dataset="set", method=method, preset="quick", target=target, seed=seed, backbone="net")
    figures |= dict(target_accuracy=accuracy, validation_accuracy=90, in_domain_accuracy=95, sees_target=False)
    figures |= dict(oracle_target_accuracy=73)
    figures |= dict(targets=["a", "b"], fingerprint="f", settings={"method": method} | (settings or {}))
    (folder / "result.json").write_text(json.dumps(figures | others))
    (folder / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in LOG))
    return folder


def tables(**options):
    return comparison.make_tables(grouping.read(["runs"]), **options)


def test_a_label_names_its_backbone_once():
    for backbone, weights in ("small", "timm/small"), ("large", "timm/large"), ("large", "none"):
        write(backbone=backbone, settings=dict(backbone=backbone, weights=weights))
    rows = grouping.by_label(grouping.read(["runs"]))
    assert set(rows) == {"erm (small)", "erm (large)", "erm (large, weights=none)"}


def test_a_table_claims_no_selection_without_validation_data():
    write(validation_accuracy=None)
    assert tables()[0].title == "set: accuracy (%), the last weights"
    assert "ORACLE" in tables(rule="oracle")[0].title


def test_means_and_paired_differences():
    base, gain = np.array([[60, 70, 85], [50, 40, 55]]), np.array([[1, 2, 1.5], [3, 2, 4]])
    for (t, seed), value in np.ndenumerate(base):
        write("erm", "ab"[t], seed, float(value))
        write("new", "ab"[t], seed, value + gain[t, seed])
    write("erm", "a", 7)  # it has no partner
    shutil.copytree(write("part", "a"), "runs/a copy")
    plain, paired = tables(baseline="erm")
    assert plain.columns == ["a", "b", "mean", "in-domain"] and plain.rows["erm"][0][2] == 4
    assert plain.rows["new"][2][:3] == pytest.approx((*evaluate.interval(list((base + gain).mean(0))), 3))
    assert plain.rows["erm"][2] is None and plain.rows["part"] == [(62, None, 1, None), None, None, None]
    low, high = stats.ttest_rel(base[0] + gain[0], base[0]).confidence_interval()
    assert paired.rows["new"][0][:3] == pytest.approx((1.5, (high - low) / 2, 3))


def test_different_runs_are_never_averaged():
    write(settings={"lr": 0.1})
    write(seed=1, settings={"lr": 0.2})
    write(seed=2, settings={"lr": 0.2}, fingerprint="other images")
    write(seed=3, settings={"lr": 0.2, "exclude": ["b"]})
    write("mcd", sees_target=True, backbone="big", settings={"backbone": "big"})
    first, *others = tables()
    assert list(first.rows) == ["erm (net, lr=0.1)", "erm (net, lr=0.2)", "mcd (big, sees unlabelled target)"]
    assert len(others) == 2 and all(row[0][2] == 1 for table in (first, *others) for row in table.rows.values())


def test_a_grid_is_chosen_on_source_validation_for_each_target():
    for target, lr, validation, accuracy in ("a", 1, 91, 50), ("a", 2, 90, 99), ("b", 1, 80, 99), ("b", 2, 81, 60):
        write(target=target, accuracy=accuracy, settings={"lr": lr}, validation_accuracy=validation)
    (table,) = tables(choose=True)
    assert [cell[0] for cell in table.rows["erm"][:3]] == [50, 60, 55] and "Chosen for b: erm (lr=2)." in table.notes


def test_names_stay_text(capsys):
    names = ["=1+1", r"\input{x} 50% & $a_b^$", "a|b <i>\n[c]", "猫"]
    for name in names:
        write(target=name, targets=names, dataset="@set")
    printed = {}
    for form in "csv", "latex", "markdown":
        evaluate.main(["runs", "--format", form, "--plot", "plot.png"])
        printed[form] = capsys.readouterr().out
    header, row = csv.reader(io.StringIO(printed["csv"]))
    assert header[1:12:3] == ["'=1+1", *names[1:]] and row[1:4] == ["62.0", "", "1"] and row[-1].startswith("'@set")
    assert r"\textbackslash{}input\{x\} 50\% \& \$a\_b\textasciicircum{}\$" in printed["latex"]
    assert r"a\|b \<i\> \[c\]" in printed["markdown"] and Path("plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "text, message",
    [("{", "damaged"), ("[]", "damaged"), ('{"format": 1}', "damaged"), ('{"format": 2}', "later nanoDG")],
)
def test_bad_runs_are_named(text, message):
    with pytest.raises(Error, match="no finished run in runs"):
        tables()
    (write() / "result.json").write_text(text)
    with pytest.raises(Error, match=f"result.json .*{message}"):
        tables()


def test_an_unknown_baseline_lists_the_methods():
    write()
    with pytest.raises(Error, match="--baseline nope; the runs are of erm"):
        tables(baseline="nope")


def test_a_repeat_with_another_result_is_never_dropped():
    for seed in 0, 1:
        folder = write(seed=seed)
        for top in "old", "new":
            shutil.copytree(folder, f"{top}/set/erm/a-seed{seed}")
    assert list(comparison.make_tables(grouping.read(["old", "new"]))[0].rows) == ["erm"]
    edit("new/set/erm/a-seed0/result.json", "62.0", "70.0")
    for choose in False, True:
        (table,) = comparison.make_tables(grouping.read(["old", "new"]), choose=choose)
        assert {name: row[0].mean for name, row in table.rows.items()} == {"erm (in new)": 66, "erm (in old)": 62}
    shutil.move("new/set/erm/a-seed0", "old/set/erm/again")
    assert len(grouping.read(["old"])) == 3


def test_versions_of_the_code_are_never_pooled():
    write(code="aaaa")
    write(seed=1, code="bbbb", accuracy=10.0)
    (write(seed=2) / "config.json").write_text('{"format": 1, "code": "an old hash"}')
    write("other", code="cccc")
    for choose in False, True:
        (table,) = tables(choose=choose)
        assert list(table.rows) == ["erm (code aaaa)", "erm (code an old hash)", "erm (code bbbb)", "other"]


def test_mixed_precisions_are_named():
    for seed, dtype in enumerate(["bfloat16", "bfloat16", "float32"]):
        assert seed == 0 or not any("Precisions" in note for note in tables()[0].notes)
        (write(seed=seed) / "config.json").write_text(json.dumps({"format": 1, "dtype": f"torch.{dtype}"}))
    assert "Precisions are mixed: bfloat16 and float32." in tables()[0].notes


def test_what_a_mean_lacks_is_named(capsys):
    for target, seed in ("day", 0), ("day", 1), ("dusk", 0):
        write(target=target, seed=seed, targets=["day", "dusk", "night"])
    Path("runs/night-seed0-0123456789").mkdir()
    Path("runs/night-seed0-0123456789/config.json").write_text("{}")
    evaluate.main(["runs"])
    printed = capsys.readouterr()
    assert "No mean for erm. Targets that are missing or unfinished: dusk with seed 1, night." in printed.out
    assert "unfinished: " + str(Path("runs/night-seed0-0123456789")) in printed.err


def test_latex_is_ready_to_print(capsys):
    run = dict(dataset="pacs", preset="frozen", targets=["a"], differs_from_benchmark=True)
    for seed in range(3):
        write("unconditional", seed=seed, accuracy=60.0 + seed, **run)
        write("new_%", seed=seed, accuracy=70.0 + seed, in_domain_accuracy=90, **run)
    evaluate.main(["runs", "--format", "latex", "--baseline", "new_%"])
    evaluate.main(["runs", "--format", "latex", "--baseline", "erm", "--standard-error"])
    latex = capsys.readouterr().out
    assert r"ERM & 61.0 $\pm$ 2.5 & \textbf{95.0 $\pm$ 0.0} \\" in latex and r"new\_\% & \textbf{71.0" in latex
    assert r"ERM & $-$10.0" in latex and r"\toprule" in latex and r"\label{tab:pacs-accuracy}" in latex
    set_up = "on PACS (frozen net; not the whole benchmark), selected on source validation accuracy."
    assert rf"{{Held-out accuracy (\%) {set_up} Cells give the mean $\pm$ 95\% interval over 3 seeds.}}" in latex
    assert r"ERM & 61.0 $\pm$ 0.6" in latex and "standard error over 3 seeds" in latex  # 1 / sqrt(3)
    write("ciddg", **run)
    write(r"[\x] & ^~<|>*#$", **run)
    evaluate.main(["runs", "--format", "latex"])
    latex += capsys.readouterr().out
    assert "CIDDG & 62.0 (1)" in latex and r"61.0 $\pm$ 2.5 (3)" in latex and "seeds in brackets" in latex
    if shutil.which("pdflatex"):
        Path("t.tex").write_text(
            r"\documentclass{article}\usepackage{booktabs}\begin{document}" + latex + r"\end{document}"
        )
        subprocess.run(
            ["pdflatex", "-halt-on-error", "t.tex"], check=True, capture_output=True, stdin=subprocess.DEVNULL
        )


def test_a_tie_between_settings_ends_alike_in_any_order():
    folders = [write(accuracy=50 + k, settings={"lr": lr}) for k, lr in enumerate([0.1, 0.3, 0.2])]
    for order in itertools.permutations(folders):
        (table,) = comparison.make_tables(grouping.read(order), choose=True)
        assert table.rows["erm"][0].mean == 51


def test_a_setting_that_an_older_run_lacks_was_off():
    write()
    write(settings={"balance_domains": True})
    assert list(tables()[0].rows) == ["erm (balance_domains=False)", "erm (balance_domains=True)"]


def test_a_number_is_no_formula():
    assert [escape_csv(text) for text in ("-1", "+2.5", "-1+1", "-", "=1")] == ["-1", "+2.5", "'-1+1", "'-", "'=1"]


def test_a_table_gives_the_measure_that_scoring_the_target_gives(train, tmp_path, capsys):
    folder = train("unconditional", **own(tree(tmp_path / "set"), lr=0))
    evaluate.main([str(folder), "--on", "set/c", "--format", "csv"])
    grids = [list(csv.DictReader(io.StringIO(text))) for text in capsys.readouterr().out.split("\n\n")]
    expected = {"macro-f1": np.mean([float(row["F1"]) for row in grids[-1]]), "auroc": grids[0][0]["AUROC"]}
    expected |= {"accuracy": grids[0][0]["accuracy"], "balanced-accuracy": grids[0][0]["balanced accuracy"]}
    for measure, value in expected.items():
        evaluate.main(["runs", "--measure", measure, "--format", "csv"])
        row = next(csv.DictReader(io.StringIO(capsys.readouterr().out)))
        assert float(row["c"]) == pytest.approx(float(value), abs=0.01), measure
    assert expected["macro-f1"] != float(expected["accuracy"])


@pytest.mark.parametrize("flags, remedy", [("", "train them again"), ("--selection oracle", "leave --measure out")])
def test_a_measure_that_was_not_recorded_stops(flags, remedy):
    write()
    with pytest.raises(Error, match=remedy):
        evaluate.main(["runs", "--measure", "auroc", *flags.split()])


def test_the_chosen_settings_are_saved_beside_the_plot():
    write(settings={"lr": 1}, validation_accuracy=80)
    write(settings={"lr": 2}, validation_accuracy=85)
    evaluate.main(["runs", "--choose"])
    (chosen,) = json.loads(Path("runs/table-settings.json").read_text())
    assert chosen["settings"]["lr"] == 2 and chosen["target"] == "a"


def test_each_method_is_paired_with_erm_on_its_own_backbone(capsys):
    backbones = {"vit_small_patch14_dinov2.lvd142m": 70, "vit_base_patch32_clip_quickgelu_224.openai": 90}
    for (backbone, accuracy), target in itertools.product(backbones.items(), "ab"):
        write("unconditional", target, 0, accuracy, {"backbone": backbone}, backbone=backbone)
        write("ciddg", target, 0, accuracy + accuracy / 10, {"backbone": backbone}, backbone=backbone)
    _, paired = tables(baseline="erm")
    gains = {label: cells[0].mean for label, cells in paired.rows.items()}
    assert gains == {"ciddg (DINOv2 ViT-S/14)": 7, "ciddg (CLIP ViT-B/32)": 9}
    evaluate.main(["runs", "--baseline", "erm", "--format", "latex"])
    latex = capsys.readouterr().out
    assert "Method & Backbone & a & b" in latex and "ERM & CLIP ViT-B/32 & " in latex and "quickgelu" not in latex


@pytest.mark.parametrize("rule, step", [("validation-loss", 1), ("validation-accuracy", 2), ("oracle", 3)])
def test_selection_rules(rule, step):
    write()
    (table,) = tables(rule=rule)
    assert evaluate.select(LOG, rule)["step"] == step and table.rows["erm"][0][0] == LOG[step - 1]["target_accuracy"]
    assert ("ORACLE" in table.title) == (rule == "oracle")
