"""Reading ambiguous folders and label files. Every command that a message offers is run, and must work."""

import csv
import re
import shlex
import sys
from collections import Counter
from pathlib import Path

import cases
import pytest
from helpers import ROOT, SMALL, offered, outcomes, own, python, read, result, tree

from nanodg import Error, console, evaluate

TWO, THREE = ["cat", "dog"], ["cat", "dog", "fox"]


@pytest.mark.parametrize(
    "case, images, classes",
    [
        (cases.id_taken_for_path, 48, TWO),
        (cases.masks_beside_images, 60, THREE),
        (cases.paths_from_another_machine, 48, TWO),
        (cases.folders_for_each_split, 120, THREE),
    ],
)
def test_what_is_certain_is_read_at_once(case, images, classes):
    rows, found = read(["--dataset", str(case("my data")), *SMALL])
    assert (len(rows), found) == (images, classes)
    if case is cases.id_taken_for_path:
        assert all(row.label == TWO[int(Path(row.path).stem) % 2] for row in rows)
    if case is cases.folders_for_each_split:
        assert Counter(row.split for row in rows) == dict(train=90, validation=15, test=15)


@pytest.mark.parametrize(
    "case, expected",
    [
        (cases.coordinate_taken_for_class, [(48, ["crack", "ok"]), (48, list("012")), (48, list("0123"))]),
        (cases.two_label_columns, [(48, ["benign", "malignant"]), (48, ["box 0", "box 1", "box 2"])]),
        (cases.visit_hides_patient, [(80, ["0", "1"])] * 2),
        (cases.labels_joined_by_spaces, [(24, THREE), (48, ["cat", "cat dog", "cat fox", "dog", "dog fox", "fox"])]),
        (cases.images_and_masks_folders, [(45, THREE)] * 2),
        (cases.labels_in_json, [(90, list(cases.SITES))]),
        (cases.id_fits_image_and_mask, [(24, TWO)]),
        (cases.dirty_rows, [(65, TWO)]),
    ],
)
def test_every_offer_works_and_the_likeliest_is_first(case, expected):
    assert outcomes(case("my data")) == expected


def test_the_patient_is_offered_before_a_column_called_group():
    first, _ = offered(read, ["--dataset", str(cases.visit_hides_patient("set")), *SMALL])
    assert len({row.group for row in read(first)[0]}) == 8


def test_one_command_settles_several_doubts_and_keeps_the_flags_given():
    file = cases._table("set", "file,y,split,place", lambda i, p: [p, i % 2, (0, 0, 0, 1, 2)[i % 5], i // 24])
    commands = offered(read, ["--columns", "group=", "--dataset", str(file), *SMALL])
    assert commands[0][-6:] == ["--columns", "group=", "class=y", "train=0", "validation=1", "test=2"]
    assert all(command.count("--columns") == 1 and len(read(command)[0]) == 48 for command in commands)


def test_a_script_prints_its_whole_command():
    file = cases.two_label_columns("it's here")
    said = python(ROOT / "data.py", "--dataset", file, *SMALL, check=False)
    command = shlex.split(next(line for line in said.stderr.splitlines() if "class=diagnosis" in line))
    assert said.returncode == 1 and command[0] == sys.executable and "of 2 classes" in python(*command[1:]).stdout


def test_no_header_is_told_so():
    with pytest.raises(Error, match="has no header.*add a header row"):
        read(["--dataset", str(cases.no_header("set")), *SMALL])


def test_bad_rows_are_reported_together_and_listed(train):
    file = cases.dirty_rows("set")
    counts = r"(?s)12 of 77 rows(?=.*5 with an empty cell: line 5 )(?=.*3 whose image is missing: line 74 )(?=.*4 that)"
    with pytest.raises(Error, match=counts):
        train("unconditional", **own(file, "none"))
    folder = train("unconditional", **own(file, "none", skip_bad_rows=True))
    bad = [row["path"] for row in csv.DictReader((folder / "split.csv").open()) if row["split"] == "bad row"]
    assert len(bad) == 12 and {"im/gone0.png", "im/0.png", "im/3.png"} <= set(bad)


def test_a_missing_image_is_never_replaced_by_one_of_its_name():
    file = cases._table("set", "path,label", lambda i, p: [p, i % 2])
    Path("set/im/3.png").rename("set/3.png")
    with pytest.raises(Error, match=r"missing: line 5 \(im/3.png"):
        read(["--dataset", str(file), *SMALL])


def test_a_renamed_folder_is_offered():
    file = cases._table("set", "path,label", lambda i, p: [f"C:\\old\\{i}.png", i % 2])
    assert outcomes(file) == [(48, ["0", "1"])]


def test_a_table_at_the_top_stops_scoring_too(train):
    folder = train("unconditional", **own(tree(Path("set"))))
    paths = tree(Path("new"), seed=1).rglob("*.png")
    Path("new/labels.csv").write_text(
        "\n".join(["path,label", *(f"{p.relative_to('new')},{p.parent.name}" for p in paths)])
    )
    commands = offered(evaluate.main, [str(folder), "--on", "new"])
    assert [command[-2:] for command in commands[:2]] == [
        ["--on", str(Path("new/labels.csv"))],
        ["--layout", "domain/class"],
    ]
    for command in commands[:2]:
        evaluate.main(command)


@pytest.mark.parametrize("as_file", [False, True])
def test_groups_that_each_site_numbers_itself(train, as_file, capsys):
    root = cases.patients_numbered_in_each_site("set")
    source, new = ["set", "set/night"]
    if as_file:
        for name, sites in ("all", cases.SITES), ("night", ["night"]):
            paths = [path for site in sites for path in Path(root, site).rglob("*.png")]
            cases._text(
                ".", ["path,site,label,patient", *(f"{p},{','.join(p.parts[1:4])}" for p in paths)], f"{name}.csv"
            )
        source, new = "all.csv", "night.csv"
    flags = own(source, "night", layout=None if as_file else "domain/class/group")
    with pytest.raises(console.Ask, match="--groups-per-domain"):
        train("unconditional", **flags)
    assert result(train("unconditional", **flags, groups_per_domain=True))["n_target"] == 40
    folder = train("unconditional", **flags | dict(target="none", exclude=["night"]))
    for command in offered(evaluate.main, [str(folder), "--on", new]):
        capsys.readouterr()
        evaluate.main(command)
        assert re.search(r"\| (all|night) +\| +40 ", capsys.readouterr().out)


def test_a_test_folder_beside_others_is_never_a_domain():
    cases._tree("set", ("my_train", "my_test", "extra"), n=4)
    (command,) = offered(read, ["--dataset", "set", *SMALL])
    assert {row.split for row in read(command)[0] if row.path.startswith("my_test")} == {"test"}


def test_the_folder_offered_is_the_training_one_for_training_alone(train):
    for side in "train", "public_test":
        for i in range(side == "train", 20):  # one training image is missing
            cases._photo("set", f"{side}/{i}.png", i)
        cases._text("set", ["id,label", *(f"{i},{TWO[i % 2]}" for i in range(20))], f"{side}.csv")
    cases._text("set", ["id,label", "0,cat"], "sample_submission.csv")
    (command,) = offered(read, ["--dataset", "set", *SMALL])
    (command,) = offered(read, command)
    assert command[-4:] == ["--dataset", str(Path("set/train.csv")), "--columns", "folder=train"]
    folder = train("unconditional", **own(tree(Path("other"))))
    assert offered(evaluate.main, [str(folder), "--on", "set/public_test.csv"])[0][-1] == "folder=public_test"


@pytest.mark.parametrize("values, sides", [("tr tr tr te", "test=te train=tr"), ("train train val ood", "test=ood")])
def test_a_suggested_split_never_trains_on_the_smaller_part(values, sides):
    file = cases._table("set", "path,label,split", lambda i, p: [p, i // 4 % 2, values.split()[i % 4]])
    assert " ".join(offered(read, ["--dataset", str(file), *SMALL])[0]).endswith(f"--columns {sides}")


def test_two_yes_or_no_columns_are_not_one_hot():
    file = cases._table("set", "image,malignant,is_male", lambda i, p: [p, i % 2, i // 24])
    assert offered(read, ["--dataset", str(file), *SMALL])[0][-1] == "class=malignant"
