"""Label files in the shapes that come with real data. Each gives the table of the clean file, or names the cause."""

import random
import re
from pathlib import Path

import pytest
from helpers import own, tree

from nanodg import Error, evaluate, predict, settings
from nanodg.own import reader

CLASSES = ("cat", "dog", "fox")
ROWS = [(f"{n:03}", CLASSES[n % 3], ("day", "dusk", "night")[n // 10]) for n in range(30)]
CLEAN = sorted((f"train/{name}.png", label, site) for name, label, site in ROWS)


@pytest.fixture(autouse=True)
def images(isolated):
    touch(*(f"train/{name}.png" for name, _, _ in ROWS))


def touch(*paths):
    for path in paths:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).touch()


def table(dataset, columns="", **flags):
    return reader.read(settings.Shared(dataset=str(dataset), columns=tuple(columns.split()), **flags))


def rows(header, line, columns="", encoding="utf-8", file="labels.csv"):
    """`line` makes a row from its number, name, class and site."""
    lines = [header] * bool(header) + [line(n, *row) for n, row in enumerate(ROWS)]
    Path(file).write_text("\n".join(lines), encoding)
    return table(file, columns).rows


def read(*args, **options):
    return sorted((row.path, row.label, row.domain) for row in rows(*args, **options))


def plain(n, name, label, site):
    return f"train/{name}.png,{label},{site}"


@pytest.mark.parametrize("header", ["filename,label,site", "File_Name,Category,Hospital", "image,class,centre"])
def test_usual_names(header, capsys):
    assert read(header, plain) == CLEAN
    assert "path from {}; class from {}; domain from {}".format(*header.split(",")) in capsys.readouterr().err


def test_other_names_need_the_flag():
    with pytest.raises(Error, match="(?s)no column for the class.*'image_id', 'dx', 'dataset'.*--columns class=dx"):
        read("image_id,dx,dataset", plain)
    assert read("image_id,dx,dataset", plain, "class=dx domain=dataset") == CLEAN
    with pytest.raises(Error, match="no column 'place'"):
        read("image_id,dx,dataset", plain, "class=dx domain=place")


@pytest.mark.parametrize("other", ["domain", "hospital"])
def test_two_columns_for_a_role_stop(other):
    with pytest.raises(Error, match=f"(?s)(?=.*--columns domain=site)(?=.*--columns domain={other})"):
        read(f"path,class,site,{other}", lambda *row: plain(*row) + ",x")


def test_a_vague_name_counts_only_if_no_column_is_left_over():
    assert read("id,y,site", lambda n, *row: ",".join(row)) == CLEAN
    with pytest.raises(Error, match="(?s)'id', which may or may not be the path.*--columns path=id class=y"):
        read("id,y,site,age", lambda n, *row: f"{','.join(row)},{n + 100}")
    assert read("id,path,class,domain", lambda *row: f"7,{plain(*row)}") == CLEAN


@pytest.mark.parametrize("form", ["{}.png", "{}", "train/{}", "TRAIN\\{}.PNG", "./train/{}.png"])
def test_images_are_found_below_the_file(form):
    assert read("path,label,site", lambda n, name, label, site: f"{form.format(name)},{label},{site}") == CLEAN


def test_a_name_that_fits_two_files_shows_both():
    touch("test/004.png")
    with pytest.raises(Error, match="line 6: 004 fits test/004.png and train/004.png.\n.*\n.*folder=train$"):
        read("id,label,site", lambda n, *row: ",".join(row))
    assert read("id,label,site", lambda n, *row: ",".join(row), "folder=train") == CLEAN


def test_all_missing_images_are_counted():
    for name in "003", "010", "020":
        Path(f"train/{name}.png").unlink()
    with pytest.raises(Error, match=rf"(?s)3 whose image is missing: line 5 \(train/003.png\).*{Path.cwd()}"):
        read("path,class,domain", plain)


@pytest.mark.parametrize("kind", [int, float])
def test_one_hot_columns(kind):
    def line(n, name, label, site):
        return f"{name},{site}," + ",".join(str(kind(label == other)) for other in (*CLASSES, "UNK"))

    assert read("image,site,cat,dog,fox,UNK", line) == CLEAN
    for cells, fault in ("1,1,0,0", "with several classes"), ("0,0,0,0", "that mark no class.*"):

        def dirty(n, *row, cells=cells):
            return line(n, *row) if n != 7 else f"007,day,{cells}"

        with pytest.raises(Error, match=f"1 {fault}: line 9"):
            read("image,site,cat,dog,fox,UNK", dirty, "class=cat+dog+fox+UNK")


def test_numbered_splits():
    def splits(numbers, columns=""):
        found = rows("path,class,domain,split", lambda n, *row: f"{plain(n, *row)},{numbers[n % 5]}", columns)
        return [row.split for row in found[:5]]

    with pytest.raises(Error, match="--columns train=0 validation=1 test=2"):
        splits("00012")
    assert splits("00012", "train=0 validation=1 test=2") == ["train"] * 3 + ["validation", "test"]
    assert splits("01234", "train=0+1+2 validation=4 test=3") == ["train"] * 3 + ["test", "validation"]
    assert splits("01234", "split=") == [""] * 5


def test_whole_numbers_are_one_value_and_ids_keep_their_zeros():
    def line(n, name, label, site):
        return f"{name},{float(n % 3) if n > 9 else n % 3},{1.0 if n % 2 else 1},{('07', '7', '7.0')[n % 3]}"

    found = rows("id,class,domain,group", line)
    values = [{getattr(row, field) for row in found} for field in ("label", "domain", "group")]
    assert values == [{"0", "1", "2"}, {"1"}, {"07", "7"}]


@pytest.mark.parametrize("odd", ["#N/A", "NA", "nan", "#REF!", "?", "cat;dog", "cat|fox"])
def test_cells_that_are_no_class(odd):
    with pytest.raises(Error, match=f"line 11 .*{re.escape(odd)}"):
        read("path,class,domain", lambda n, name, label, site: plain(n, name, odd if n == 9 else label, site))


def classes_read(classes, encoding, columns=""):
    def line(n, name, label, site):
        return plain(n, name, classes[n % len(classes)], site)

    return {label for _, label, _ in read("path,class,domain", line, columns, encoding=encoding)}


@pytest.mark.parametrize("seed", range(20))
def test_valid_utf_8_is_always_utf_8(seed):
    rng = random.Random(seed)
    classes = ["none", f"{rng.choice('≥µéßŁ猫Жאλ°±€☂🐈')}5 mm", "".join(rng.choices("abcéü≤", k=3))]
    assert classes_read(classes, "utf-8") == set(classes)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("classes", [["café", "Größe"], ["niño", "coração"], ["10°", "d’or – µm"]])
def test_what_western_spreadsheets_save_gives_the_true_names(encoding, classes):
    assert classes_read(classes, encoding) == set(classes)


@pytest.mark.parametrize(
    "encoding, classes",
    [("gbk", "猫狗"), ("big5", "貓狗"), ("cp949", "개소"), ("cp932", ["正常", "ねこ"]), ("cp1251", ["норма", "брак"])],
)
def test_another_code_page_is_never_assumed_in_silence(encoding, classes, capsys):
    try:
        assert not any("\ufffd" in name for name in classes_read(classes, encoding))
        message = capsys.readouterr().err
    except Error as error:  # cp932 has bytes that Windows-1252 lacks
        message = str(error)
    assert re.search(
        r"is not Unicode, (so it is read as windows-1252|nor Windows-1252); .*--columns encoding=NAME", message
    )
    assert classes_read(classes, encoding, f"encoding={encoding}") == set(classes)
    for wrong in "ascii", "klingon":
        with pytest.raises(Error, match=f"cannot read labels.csv as {wrong}"):
            classes_read(classes, encoding, f"encoding={wrong}")


def test_a_quoted_cell_may_span_lines_and_an_open_quote_may_not():
    assert read("path,class,domain,note", lambda *row: plain(*row) + ',"blurred\nseen by A, B, C, and D"') == CLEAN
    with pytest.raises(Error, match="line 5: .*quotation mark"):
        read("path,class,domain,note", lambda n, *row: plain(n, *row) + (',"big' if n in (3, 8) else ","))


def test_absolute_paths_give_the_same_names_everywhere():
    names = []
    for place in "here", "over/there":
        touch(*(f"{place}/{name}.png" for name, _, _ in ROWS))
        top = Path(place).absolute()
        found = rows("path,class,domain", lambda n, name, label, site, top=top: f"{top}/{name}.png,{label},{site}")
        names.append([row.name for row in found])
    assert names[0] == names[1]


@pytest.mark.parametrize("header", ["", "path label"])
def test_lists_with_spaces(header):
    found = read(header, lambda n, name, *_: f"train/{name}.png {n % 3}", file="day.txt")
    assert found == [(f"train/{name}.png", str(n % 3), "all") for n, (name, _, _) in enumerate(ROWS)]


@pytest.mark.parametrize("name, line", [("metadata.csv", "a/{}.png,cat"), ("meta/x.tsv", "{}\tmel"), ("l.xlsx", "")])
def test_a_label_file_inside_a_folder_is_never_passed_over(name, line):
    touch(*(f"set/{site}/{site}{k}.png" for site in "ab" for k in range(5)), f"set/{name}")
    Path("set", name).write_text("\n".join(["file,dx", *(line.format(f"a{k}") for k in range(5))]))
    with pytest.raises(Error, match=f"(?s)set/{name} may hold the labels.*--layout class$"):
        table("set")
    assert len(table("set", layout="class").rows) == 10


def test_other_files_in_a_folder_are_named_and_do_not_stop_it(capsys):
    touch(*(f"set/{label}/{k}.png" for label in "ab" for k in range(5)), "set/c.zip")
    Path("set/README.txt").write_text("Two classes.\nSee 1.png for one.\n0\n1\n2")
    assert len(table("set").rows) == 10 and "archives: set/c.zip" in capsys.readouterr().err


def test_an_offered_layout_gives_the_classes_that_it_promises():
    touch(*(f"set/train/{label}/images/{k}.png" for label in CLASSES for k in range(5)), "set/val/images/0.png")
    with pytest.raises(Error) as error:
        table("set")
    offers = re.findall(r"For the classes ([^;:]*).*\n  --layout (\S+)", str(error.value))
    assert offers
    for promised, layout in offers:
        assert sorted({row.label for row in table("set", layout=layout).rows}) == promised.split(", ")


def test_a_runs_columns_serve_scoring_and_prediction(train, capsys):
    paths = sorted(tree(Path("set")).rglob("*.png"), reverse=True)
    lines = [f"{path},{path.parts[2]},{path.parts[1]}" for path in paths]
    Path("own.csv").write_text("\n".join(["photo,dx,clinic", *lines]))
    folder = train("unconditional", **own("own.csv", columns=["path=photo", "class=dx", "domain=clinic"]))
    evaluate.main([str(folder), "--on", "own.csv"])
    assert re.search(r"\| c +\| +20 \|", capsys.readouterr().out)
    Path("new.csv").write_text("\n".join(["photo", *map(str, paths), str(paths[0])]))
    assert [p.path for p in predict.Predictor(folder)("new.csv")] == [*map(str, paths), str(paths[0])]


def test_a_column_that_a_run_left_out_stays_out():
    Path("labels.csv").write_text("path,class,set,patient\ntrain/000.png,cat,A,1")
    (row,) = reader.read(settings.Shared(dataset="labels.csv"), CLASSES, ["split=", "group="]).rows
    assert (row.split, row.group) == ("", "")


def test_a_one_hot_file_may_have_a_single_class():
    assert {label for _, label, _ in read("filename,cat,dog", lambda n, name, *_: f"{name},1,0")} == {"cat"}


def test_a_row_of_data_is_never_taken_for_the_header():
    with pytest.raises(Error, match="Its header has 'Bild', 'Klasse', 'Ort'"):
        read("Bild,Klasse,Ort", lambda n, name, *_: f"{name},y,center")


@pytest.mark.parametrize("top", ["", "{}/test-data/"])
def test_folders_named_train_and_test_are_the_split(top):
    def line(n, name, label, site):
        path = f"{top.format(Path.cwd())}{'seg_test' if n % 5 == 0 else 'seg_train'}/{name}.png"
        touch(path)
        return f"{path},{label},{site}"

    found = rows("path,class,domain", line)
    assert sorted(Path(row.path).stem for row in found if row.split == "test") == [f"{n:03}" for n in range(0, 30, 5)]
    assert sum(row.split == "train" for row in found) == 24
    assert {row.split for row in rows("path,class,domain", line, "split=")} == {""}


def in_folders(*folders):
    """Rows whose images lie in these folders, in turn."""

    def line(n, name, label, site):
        path = f"{folders[n % len(folders)]}/{name}.png"
        touch(path)
        return f"{path},{label},{site}"

    return line


def test_images_that_lie_elsewhere_do_not_undo_the_folders_split(capsys):
    found = rows("path,class,domain", in_folders("train", "test", "extra"))
    sides = {(Path(row.path).parent.name, row.split) for row in found}
    assert sides == {("train", "train"), ("test", "test"), ("extra", "")}
    assert "except for 10 that lie elsewhere" in capsys.readouterr().err


@pytest.mark.parametrize("folder", ["test", "test_images", "val"])
def test_a_held_out_folder_is_never_pooled_without_asking(folder):
    line = in_folders("images", folder)
    with pytest.raises(Error, match=f"(?s)such as {folder}/001.png.*--columns class=dx split=$"):
        rows("path,dx,domain", line, "class=dx")
    assert {row.split for row in rows("path,dx,domain", line, "class=dx split=")} == {""}
    to_score = reader.read(settings.Shared(dataset="labels.csv"), CLASSES, ["class=dx"])
    assert len(to_score.rows) == 30


def test_a_folder_that_names_a_patient_is_no_split():
    def line(n, name, label, site):
        patient = ("Ann", "Val")[n % 2]
        touch(f"{patient}/{name}.png")
        return f"{patient}/{name}.png,{label},{patient}"

    assert {row.split for row in rows("path,class,patient", line)} == {""}


def test_a_folder_that_names_a_class_or_a_domain_is_no_split():
    def line(n, name, label, site):
        folder = ("train", "test")[n % 2]
        touch(f"{folder}/{name}.png")
        return f"{folder}/{name}.png,{folder},{label}"

    for header in "path,class,domain", "path,domain,class":
        assert {row.split for row in rows(header, line)} == {""}
    assert {row.split for row in rows("path,class,domain", plain)} == {""}  # train/ alone
