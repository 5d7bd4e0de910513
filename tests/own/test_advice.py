"""A command that stops must point to something that works, and never to a wrong result."""

import os
from pathlib import Path

import pytest
from helpers import own, picture, result, tree

from nanodg import Error, console


def test_ids_are_not_offered_as_paths_when_another_column_names_images(train):
    Path("photos").mkdir()
    lines = ["choice,id,image"]
    for n in range(1, 21):
        picture(n).save(f"photos/{n}.png")
        lines.append(f"{['cat', 'dog'][n % 2]},{21 - n},/data/upload/1/ab{n}-{n}.png")
    Path("export.csv").write_text("\n".join(lines))
    with pytest.raises(Error, match="column 'image'.*matches no file.*pandas") as stop:
        train("erm", **own("export.csv", target="none", columns=["class=choice"]))
    assert "path=id" not in str(stop.value)


def test_a_target_without_labels_leads_to_adaptation(train):
    with pytest.raises(Error, match="adaptation.py") as stop:
        train("dann", **own(tree(Path("two"), ["old", "new"]), target="new"))
    assert "--target none" not in str(stop.value)

    tree(Path("flat"), ["old"])
    Path("flat/new").mkdir()
    for k in range(12):
        picture(100 + k).save(f"flat/new/{k}.png")
    with pytest.raises(Error, match="label file.*adaptation.py"):
        train("mcd", **own("flat", target="new"))
    rows = [f"{path},{path.parent.name},old" for path in Path("flat/old").glob("*/*")]
    rows += [f"{path},,new" for path in Path("flat/new").iterdir()]
    Path("labels.csv").write_text("\n".join(["path,class,domain", *rows]))
    assert result(train("mcd", **own("labels.csv", target="new")))["sees_target"]


def test_a_target_that_shares_no_class_stops_before_training(train):
    rows = [f"{path},{path.parts[1]}{path.parent.name},{path.parts[1]}" for path in tree(Path("set")).glob("*/*/*")]
    Path("values.csv").write_text("\n".join(["path,label,site", *rows]))
    with pytest.raises(Error, match="no class of the target c is in any source"):
        train("erm", **own("values.csv"))
    assert not list(Path().glob("runs/**/log.jsonl"))


def test_a_truncated_utf16_file_gets_one_line(train):
    Path("labels.csv").write_bytes("path,class\na.png,cat\n".encode("utf-16")[:-1])
    with pytest.raises(Error, match="^labels.csv starts as UTF-16[^\n]*$"):
        train("erm", **own("labels.csv"))


def test_compiling_without_a_compiler_gets_one_line(train, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(Error, match="^--compile on needs[^\n]*$"):
        train("erm", compile="on")


@pytest.mark.parametrize(
    "word, quoted",
    [
        ("C:\\data\\set", "C:\\data\\set"),
        ("my photos\\", '"my photos\\\\"'),
        ("R&D(2)", '"R&D(2)"'),
        ("{class}_#.*", '"{class}_#.*"'),
        ("", '""'),
    ],
)
def test_a_command_for_windows_has_its_quotes(word, quoted, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "name", "nt")
        command = console.quoted(["--dataset", word])
    assert command == f"--dataset {quoted}"
