"""Which level of a user's folders is which, and CSV files as spreadsheets save them."""

import re
from itertools import product
from pathlib import Path

import pytest

from nanodg import Error, settings
from nanodg.own import reader

WORDS = dict(
    D=["day", "dusk", "night"],
    C=["cat", "dog"],
    S=["Training", "dev", "test_set"],
    X=["Lernen", "Prüfen"],
    N=["1", "2"],
)


def plant(*patterns):
    """A pattern such as D/S/C. U is a name that no other folder has. The files are empty."""
    for pattern in patterns:
        for parts in product(
            *(WORDS.get(word, [word]) if word != "U" else ["U1", "U2"] for word in pattern.split("/"))
        ):
            parts = [f"{part}-{'-'.join(parts[:k])}" if part in ("U1", "U2") else part for k, part in enumerate(parts)]
            Path("set", *parts).mkdir(parents=True, exist_ok=True)
            for name in "0.png", "1.png":
                Path("set", *parts, name).touch()


def table_of(path, layout, **options):
    return reader.read(settings.Shared(dataset=str(path), layout=layout), **options)


def read(layout=None, path="set", **options):
    rows = table_of(path, layout, **options).rows
    return [sorted({getattr(row, field) for row in rows}) for field in ("domain", "label", "split")]


THREE = ["test", "train", "validation"]


@pytest.mark.parametrize(
    "patterns, domains, splits",
    [
        ("C", ["all"], [""]),
        ("D/C", WORDS["D"], [""]),
        ("S/C", ["all"], THREE),
        ("D/S/C", WORDS["D"], THREE),
        ("S/D/C", WORDS["D"], THREE),
        ("D/C/S", WORDS["D"], THREE),
        ("D/train/C", WORDS["D"], ["train"]),
        ("D/C/U", WORDS["D"], [""]),
        ("D/C/images", WORDS["D"], [""]),
        ("day/S/C dusk/dusk/C night/C", WORDS["D"], ["", *THREE]),
    ],
)
def test_one_reading_fits(patterns, domains, splits):
    plant(*patterns.split())
    assert read() == [domains, ["cat", "dog"], splits]


@pytest.mark.parametrize(
    "patterns, right",
    [
        ("D/X/C", "domain/skip/class"),
        ("D/images/C", "domain/skip/class"),
        ("D/C/N", "domain/class/group"),
        ("unzipped/D/C", "skip/domain/class"),
        ("D/train/C D/test/C D/full/C", "domain/split/class"),
        ("C/U", "class/group"),
        ("D/U/C", "domain/group/class"),
        ("raw_train/C test1/C", "split/class"),
        ("C/S", "class/split"),
        ("train/C test/C extra/C", "split/class"),
    ],
)
def test_several_readings_stop_and_show_a_flag_for_each(patterns, right):
    plant(*patterns.split())
    with pytest.raises(Error, match="cannot tell the layout") as error:
        read()
    offered = re.findall(r"--layout (\S+)", str(error.value))
    assert right in offered and read(right)[1] == ["cat", "dog"] and all(read(layout) for layout in offered)
    assert len(table_of("set", right).rows) == len(list(Path("set").rglob("*.png")))


@pytest.mark.parametrize(
    "patterns, message",
    [
        ("D/C extra/batch/C", "level 3: cat, dog"),
        ("D/X/C extra/C", "level 2: Lernen, Prüfen, cat, dog"),
        ("D/C docs/figures", "(?s)docs, which shares no class.*--exclude docs"),
        (".", "no class folders"),
    ],
)
def test_a_folder_that_fits_no_one_layout_is_refused(patterns, message):
    plant(*patterns.split())
    with pytest.raises(Error, match=message):
        read()


def test_train_can_be_a_class():
    plant("D/C", "D/train", "station/train")
    assert read()[1:] == [["cat", "dog", "train"], [""]]


def test_subfolders_of_a_class_are_groups():
    plant("D/C/U")
    assert len({row.group for row in table_of("set", None).rows}) == 12


def test_a_video_that_is_alone_in_its_class_is_a_group_too():
    plant("day/C/U", "night/cat/video", "night/dog/clip")
    assert all(row.group for row in table_of("set", None).rows)
    assert not any(row.group for row in table_of("set", "domain/class").rows)


def test_a_loosely_named_split_is_kept_when_the_flag_says_so():
    plant("D/train_v2/C", "D/test_v2/C")
    assert read("domain/split/class")[2] == ["test", "train"]


def test_loose_images_never_turn_domains_into_classes():
    plant("D/C", "unsorted")
    for k in range(50):
        Path("set", "unsorted", f"x{k}.png").touch()
    with pytest.raises(Error, match="--layout domain/class\n"):
        read()


def test_a_models_classes_decide_the_level():
    plant("C/N")
    assert read(classes=["Cat", "Dog", "Eel"])[:2] == [["all"], ["cat", "dog"]]


@pytest.mark.parametrize("layout", ["domain", "class/class", "site/class", "skip/skip/skip/class"])
def test_a_bad_layout_flag(layout):
    plant("D/C")
    with pytest.raises(Error, match=f"--layout {layout}"):
        read(layout)


CSV = """path,class,domain,split,group
day/cat/0.png,café,day,train,p1
day/dog/0.png,dog,day,test,p2
dusk/cat/1.png,café,dusk,,
"""
SAVED_AS = {
    "semicolons": CSV.replace(",", ";").encode(),
    "tabs in UTF-16": CSV.replace(",", "\t").encode("utf-16"),
    "a byte-order mark": CSV.encode("utf-8-sig"),
    "Windows": CSV.replace("/", "\\").replace("\n", "\r\n").encode("cp1252"),
    "an old Mac": CSV.replace("\n", "\r").encode(),
    "letter case": CSV.replace("path,class", "Path,LABEL")
    .replace("day/dog/0.png", "Day/DOG/0.PNG")
    .replace("train", "Train")
    .encode(),
    "a title and empty rows": f"sep=,\nMy photos, 2024\n,,,,\n\n{CSV}\n\n".replace("p1", "p1\n,,,,").encode(),
    "spaces and quotes": CSV.replace(",", " , ").replace(" dog ", ' "dog"').encode(),
    "an index column": "".join(f"{k or ''},{line},\n" for k, line in enumerate(CSV.splitlines())).encode(),
    "a full stop and wide letters": CSV.replace("dog,day", "dog,ｄａｙ.").encode(),
    "no group, in words": CSV.replace("dusk,,", "dusk,,N/A").encode(),
    "twice over": (CSV + CSV).encode(),
    "another spelling of a domain": CSV.replace("dog,day", "dog,Day").encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_csv_file_as_it_is_really_saved(form):
    plant("D/C")
    Path("set/labels.csv").write_bytes(SAVED_AS[form])
    assert [
        (row.path, row.label, row.domain, row.split, row.group) for row in table_of("set/labels.csv", None).rows
    ] == [
        ("day/cat/0.png", "café", "day", "train", "p1"),
        ("day/dog/0.png", "dog", "day", "test", "p2"),
        ("dusk/cat/1.png", "café", "dusk", "", ""),
    ]


@pytest.mark.parametrize(
    "text, message",
    [
        ("Title\n\n" + CSV + "night/cat/9.png,cat,night", r"1 of 4 rows.*missing: line 7 \(night/cat/9.png"),
        (CSV + "day/cat/1.png,,day", r"line 5 \(the class is empty"),
        (CSV + "night/cat/0.png,cat", r"line 5 \(the domain is empty"),
        (CSV + "night/cat/0.png,cat,night,fold1", "has the splits 'fold1'.*--columns test=fold1"),
        (CSV + "night/cat/0.png,cat,night,,,x", "more cells.*line 5"),
        (CSV + "day/cat/0.png,dog,day", r"contradict each other: line 2 \(day/cat/0.png\), line 5"),
        (CSV.replace("p1", '"p1'), "line 2: .*quotation mark"),
        ("file,species\nx.png,cat", "no column for the class.*'file', 'species'.*--columns"),
        ("path,class,label\nday/cat/0.png,a,b", "2 columns for the class.*class=class.*class=label"),
        ("path,class\n", "no rows"),
        ("", "is empty"),
        ("\ufeff", "is empty"),
    ],
)
def test_a_bad_csv_file_is_named_with_its_line(text, message):
    plant("D/C")
    Path("set/labels.csv").write_text(text, "utf-8")
    with pytest.raises(Error, match=f"(?s)labels.csv.*{message}"):
        read(path="set/labels.csv")
