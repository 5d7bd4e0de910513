"""--layout as a pattern, and what folders and label files are asked about in its absence."""

import random
import re
from pathlib import Path

import cases
import pytest
from helpers import ROOT, own, tree
from test_folders import plant, table_of
from test_reader import SMALL, offered, read

from nanodg import Error, console, evaluate, predict, settings
from nanodg.own import layout, reader


@pytest.mark.parametrize(
    "pattern, path, roles",
    [
        ("Domain\\class/", "day/cat/x/1.png", "day cat"),
        ("class/group", "cat/1.png", "cat "),
        ("{class}.*", "train/cat.10.jpg", "cat"),
        ("{class}_#.*", "great_dane_12.jpg", "great_dane"),
        ("class/{group}_*", "ill/more/p7_left_2.png", "ill p7"),
        ("site-{domain}/*_{class}.*", "Site-a.b/img_01_cat.png", "a.b cat"),
        ("skip/{group}_*/class", "x/p7_visit2/ill/1.png", "p7 ill"),
        ("(a+)/{class}/*", "(a+)/cat/1.png", "cat"),
    ],
)
def test_a_pattern_takes_roles_from_folders_and_names(pattern, path, roles):
    found = layout.parse(pattern).read(path)
    assert " ".join(found[role] for role in layout.parse(pattern).roles) == roles


@pytest.mark.parametrize("seed", range(100))
def test_a_path_that_was_made_from_a_pattern_gives_its_roles_back(seed):
    rng = random.Random(seed)
    values = {role: "".join(rng.choices("abé猫 1+(", k=rng.randint(1, 5))) for role in rng.sample(layout.ROLES, 3)}
    separators = [rng.choice("/_-.") for _ in values]
    pattern = "".join(f"{{{role}}}{separator}" for role, separator in zip(values, separators, strict=True)) + "*"
    found = layout.parse(pattern).read(pattern.format(**values).replace("*", "0_1.png"))
    assert {role: found[role] for role in values} == values


def test_a_file_that_does_not_fit_is_never_dropped_in_silence():
    plant("C")
    with pytest.raises(Error, match=r"cat/0.png does not fit --layout class/\{group\}_\*; .*--skip"):
        table_of("set", "class/{group}_*")
    with pytest.raises(Error, match="--layout {patient}_.: name each role once"):
        table_of("set", "{patient}_*")


def test_classes_in_file_names_are_offered():
    for k, label in enumerate(("cat", "dog")):
        for i in range(6):
            cases._photo("set", f"training/{label}.{i}.png", k)
    (command,) = offered(read, ["--dataset", "set", *SMALL])
    assert command[-1] == "{class}.*" and read(command)[1] == ["cat", "dog"]


@pytest.mark.parametrize(
    "shards", [("00000", "01000"), ("0", "1000"), ("part1", "part2"), ("images_001", "images_002")]
)
def test_numbered_shards_never_become_classes(shards):
    plant(*(f"C/{shard}" for shard in shards))
    with pytest.raises(console.Ask, match=f"level 1: cat, dog\n  level 2: {shards[0]}") as question:
        table_of("set", None)
    assert {"--layout": ["class"]} in [offer.flags for offer in question.value.offers]


@pytest.mark.parametrize("classes", ["4 9", "0 1 2 10", "class0 class1"])
def test_plain_numbers_are_classes(classes):
    plant(*(f"D/{name}" for name in classes.split()))
    assert {row.label for row in table_of("set", None).rows} == set(classes.split())


def test_every_level_is_offered_for_the_classes():
    for label, kinds in {"benign": "AF", "malignant": "DL"}.items():
        plant(*(f"{label}/slides/{kind.lower()}/U/{zoom}X" for kind in kinds for zoom in (40, 100)))
    with pytest.raises(console.Ask) as question:
        table_of("set", None)
    layouts = [offer.flags["--layout"][0] for offer in question.value.offers]
    first_classes = {min(row.label for row in table_of("set", text).rows)[:2] for text in layouts}
    assert first_classes == {"be", "a", "U1", "10"}


def test_a_label_files_paths_give_groups_and_scoring_asks_for_them_again(train, capsys):
    file = cases.patients_in_file_names("set", in_class_folders=False)
    rows = table_of(file, "{group}_*").rows
    assert len({row.group for row in rows}) == 90 and {row.label for row in rows} == set("012")
    folder = train("unconditional", **own(file, "none", layout="{group}_*", test=0))
    cases._listed("new", {"11_again.png": 1, "500_left.png": 0, "501_left.png": 1})
    for command, images in zip(offered(evaluate.main, [str(folder), "--on", "new/labels.csv"]), "23", strict=True):
        evaluate.main(command)
        assert re.search(rf"\| all +\| +{images} \|", capsys.readouterr().out)


def test_scoring_asks_for_groups_that_came_from_the_folders_of_a_label_files_paths(train):
    tree(Path("set"), domains="abcdef", n=2)
    lines = [f"{path.as_posix()},{path.parent.name}" for path in Path("set").glob("*/*/*")]
    Path("labels.csv").write_text("\n".join(["path,class", *lines]))
    folder = train("unconditional", **own("labels.csv", "none", layout="skip/group"))
    with pytest.raises(console.Ask, match="took its groups from the paths"):
        evaluate.main([str(folder), "--on", "labels.csv"])


def test_split_folders_inside_known_classes_are_no_groups():
    plant("C/train", "C/test")
    with pytest.raises(console.Ask) as question:
        table_of("set", None, classes=["cat", "dog"])
    assert question.value.offers[0].flags == {"--layout": ["class/split"]}


def test_a_list_whose_numbers_contradict_its_folders_stops():
    folders = [str(n) for n in range(12)]
    cases._listed("set", {f"{name}/{i}.png": 0 for name in folders for i in range(2)})
    file = cases._text(
        "set", [f"{name}/{i}.png {sorted(folders).index(name)}" for name in folders for i in (0, 1)], "a.txt"
    )
    by_folder, by_number = (read(words)[0] for words in offered(read, ["--dataset", str(file), *SMALL]))
    assert [{row.label for row in rows if row.path == "10/0.png"} for rows in (by_folder, by_number)] == [{"10"}, {"2"}]
    cases._text("set", [f"{name}/0.png {name}" for name in folders], "a.txt")
    assert len(table_of(file, None).rows) == 12


def test_an_id_whose_zeros_were_dropped_finds_its_file_unless_two_fit():
    for i in range(12):
        cases._photo("set", f"cells/{i:03}.bmp", i)
    file = cases._text("set", ["image ID,label", *(f"{i},{i % 2}" for i in range(12))])
    assert [row.path for row in table_of(file, None).rows] == [f"cells/{i:03}.bmp" for i in range(12)]
    cases._photo("set", "cells/07.bmp", 0)
    with pytest.raises(Error, match="7 fits cells/007.bmp and cells/07.bmp"):
        table_of(file, None)
    cases._photo("set", "cells/7.bmp", 0)
    assert "cells/7.bmp" in [row.path for row in table_of(file, None).rows]


def test_a_label_file_with_only_val_and_test_folders_is_not_pooled_in_silence():
    file = cases._listed("set", {f"{side}/{i}.png": i % 2 for side in ("val", "test") for i in range(6)})
    (command,) = offered(read, ["--dataset", str(file), *SMALL])
    assert command[-2:] == ["--columns", "split="] and len(read(command)[0]) == 12


def test_a_very_long_cell_is_read():
    file = cases._table("set", "path,label,mask", lambda i, p: [p, i % 2, "1 " * 100_000 * (i == 3)], n=6)
    assert len(table_of(file, None).rows) == 6


def test_the_manuals_recipe_filters_merges_fills_and_joins_and_the_error_points_to_it():
    text = (ROOT / "docs" / "data.md").read_text("utf-8")
    recipe = re.search(r"## Choosing rows and merging classes.*?```python\n(.*?)```", text, re.S)[1]
    for site in "north", "south", "south-annex":
        findings = {"001": "", "002": "nodule", "003": "mass", "004": "nodule", "005": "None"}
        lines = [f"{name},{finding},{'lateral' if name == '004' else 'frontal'}" for name, finding in findings.items()]
        cases._text(site, ["image,finding,view", *lines])
        for name in findings:
            cases._photo(site, f"{name}.png", 0)
    with pytest.raises(Error, match="would drop the negatives.*Choosing rows and merging classes"):
        reader.read(settings.Shared(dataset="north/labels.csv", columns=("path=image", "class=finding")))
    exec(recipe, {})
    rows = table_of("all.csv", None).rows
    assert len(rows) == 12 and {row.domain for row in rows} == {"north", "south"}
    labels = {Path(row.path).stem: row.label for row in rows}
    assert labels == {"001": "no finding", "002": "nodule", "003": "nodule", "005": "None"}


def test_predict_says_when_it_labels_masks(train, capsys):
    predictor = predict.Predictor(train("unconditional", **own(cases.masks_beside_images("set"), "none")))
    assert len(predictor("set")) == 120 and "would take for masks; --skip '*_mask*.png'" in capsys.readouterr().err
    assert len(predictor("set", skip="*_mask*.png")) == 60 and "for masks" not in capsys.readouterr().err
