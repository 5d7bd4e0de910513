"""Near copies never leak, images with more than 8 bits keep their signal, and nothing is lost without a word."""

import csv
import re
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import cases
import numpy as np
import pytest
from helpers import load, own, picture, result, tree
from PIL import Image

from nanodg import Error, console, evaluate, predict
from nanodg.datasets import copies, decoding, look_alikes
from nanodg.datasets.table import Row


def sides_by(splits, key):
    found = defaultdict(set)
    for row, side in splits.assignments:
        found[key(row)].add(side)
    return found


def test_a_photos_copies_stay_on_one_side():
    sides = sides_by(load(cases.near_copies("set"), "none"), lambda row: row.name.partition("_")[0])
    assert Counter(map(tuple, sides.values())) == {("train",): 32, ("validation",): 4, ("test",): 4}


def test_the_frames_of_a_fixed_camera_are_split_and_counted_as_other_images_are():
    splits = load(cases.fixed_camera("set"), "none")
    assert len(set(splits.trials)) == 200
    assert [len(part) for part in (splits.train, splits.validation, splits.test)] == pytest.approx([160, 20, 20], abs=9)


@pytest.mark.parametrize("make", [cases.drawing, lambda name: cases._picture(name, size=200)])
def test_small_jpeg_copies_are_found_and_strangers_are_not_joined(make):
    looks = {}
    for k in range(100):
        make(k).resize((64, 64)).save("small.jpg", quality=50)
        looks |= {f"{k:03}": copies.look(make(k)), f"{k:03} again": copies.look(Image.open("small.jpg"))}
    originals = copies.originals(looks)
    assert sum(originals[f"{k:03} again"] == f"{k:03}" for k in range(100)) >= 98
    assert all(originals[f"{k:03}"] == f"{k:03}" for k in range(100))


def picture_in(question):
    assert [offer.flags for offer in question.offers] == [{"--look-alikes": ["drop"]}, {"--look-alikes": ["keep"]}]
    return np.asarray(Image.open(re.search(r"\S+\.png", question.problem)[0])).astype(int)


def test_many_look_alikes_of_the_target_are_the_users_to_drop_or_keep():
    root = cases.jpeg_and_lossless_copy("set")
    with pytest.raises(console.Ask, match="12 of the 24 source images look like images of the target night") as asked:
        load(root, "night", image_size=126)
    upper, lower = np.split(picture_in(asked.value), 2)
    assert upper[16:].std() > 30 and np.abs(upper[16:] - lower[16:]).mean() < 2
    sides = sides_by(load(root, "night", image_size=126, look_alikes="drop"), lambda row: row.domain)
    assert sides["day"] == {"dropped"} and "dropped" not in sides["dusk"]
    assert "dropped" not in sides_by(load(root, "night", image_size=126, look_alikes="keep"), lambda row: 0)[0]


def test_a_few_look_alikes_are_left_out_with_a_note(train, capsys):
    cases._tree("set", ("day", "dusk"), n=5)
    Image.open("set/dusk/cat/0.png").save("set/day/cat/again.jpg", quality=95)
    assert sides_by(load("set", "dusk"), lambda row: row.name)["again.jpg"] == {"dropped"}
    assert "dropped 1 source images that look like" in capsys.readouterr().err
    folder = train("unconditional", **own("set", "none", test=0))
    cases._tree("new", ["night"], n=2)
    Image.open("set/day/dog/0.png").resize((64, 64)).save("new/night/dog/again.jpg", quality=95)
    evaluate.main([str(folder), "--on", "new"])
    printed = capsys.readouterr().out
    assert re.search(r"\| night +\| +6 \|", printed) and "1 that look like images that it has seen" in printed


def test_losing_much_of_a_rare_class_is_the_users_choice_too():
    rows = [Row("", "a", "rare" if k < 8 else "common", "", content=f"{k}", photo=f"{k}") for k in range(1000)]
    others = [row._replace(content="other", photo=f"other {row.photo}") for row in rows]
    assert not look_alikes.are_many(rows, others + [row._replace(content="other") for row in rows[8:38]])
    assert look_alikes.are_many(rows, others + [row._replace(content="other") for row in rows[8:39]])
    assert look_alikes.are_many(rows, others + [row._replace(content="other") for row in rows[:3]])


def test_new_frames_of_a_fixed_camera_are_all_scored_once_the_user_says_so(train, capsys):
    command = [str(train("unconditional", **own(cases.fixed_views("set"), "none"))), "--on", "new"]
    cases.fixed_views("new", first=1000)
    with pytest.raises(console.Ask, match="of the 100 new images look like") as asked:
        evaluate.main(command)
    assert np.split(picture_in(asked.value), 2)[1][16:].mean() < 200  # it shows the run's own frames too
    shutil.rmtree("set")
    with pytest.raises(console.Ask, match="of the 100 new images look like"):
        evaluate.main(command)
    evaluate.main([*command, "--look-alikes", "keep"])
    assert re.search(r"\| all domains +\| +100 \|", capsys.readouterr().out)


def test_a_group_for_each_frame_drops_no_frame():
    paths = sorted(cases.fixed_views("set").rglob("*.png"))
    lines = [f"{path},{path.parts[2]},{k}" for k, path in enumerate(paths)]
    splits = load(cases._text(".", ["path,class,group", *lines]), "none")
    assert Counter(side for _, side in splits.assignments) == dict(train=80, validation=10, test=10)


def test_the_users_split_loses_no_image_for_its_looks(capsys):
    for side in "train", "test":
        cases._tree("set", [side], n=4)
    Image.open("set/test/cat/0.png").save("set/train/cat/again.jpg", quality=95)
    assert sides_by(load("set", "none"), lambda row: row.name)["again.jpg"] <= {"train", "validation"}
    assert "1 held-out images look like training ones: test/cat/0.png" in capsys.readouterr().err


def test_a_repeated_target_has_the_interval_of_its_photos_in_training_and_scoring(train, capsys):
    folder = train("unconditional", **own(cases.repeated_target("set"), "new", lr=0))
    estimate = result(folder)["target_estimate"]
    assert (estimate["images"], estimate["groups"], estimate["trials"]) == (200, 20, pytest.approx(20))
    evaluate.main([str(folder), "--on", "set/new"])
    assert re.search(
        r"200 in 20 groups \| +\S+ \| +{:.0f} to {:.0f}".format(*estimate["interval"]), capsys.readouterr().out
    )


def test_roboflows_versions_of_a_photo_stay_together():
    splits = load(cases.folders_for_each_split("set") / "train" / "_classes.csv", "none")
    sides = sides_by(splits, lambda row: row.name.partition(".rf.")[0])
    assert len(sides) == 30 and set(map(tuple, sides.values())) == {("train",), ("validation",), ("test",)}
    assert len(set(splits.trials)) == 30


@pytest.mark.parametrize("frame", [Image.new("RGB", (32, 32)), cases._picture("test card")])
def test_a_frame_that_every_patient_has_joins_none(frame):
    for patient in range(30):
        folder = f"{cases.CLASSES[patient % 2]}/patient {patient}"
        for k in range(3):
            cases._photo("set", f"{folder}/{k}.png", patient)
        frame.save(f"set/{folder}/blank.png")
    splits = load("set", "none", layout="class/group")
    assert len(splits.validation) >= 6 and len(splits.test) >= 6
    for key in (lambda row: row.group), (lambda row: row.photo):
        assert all(len(sides - {"dropped"}) == 1 for sides in sides_by(splits, key).values())


def test_copies_with_different_labels_are_named(capsys):
    cases._tree("set", ["day"], n=3)
    Image.open("set/day/cat/0.png").save("set/day/dog/again.jpg", quality=95)
    load("set", "none")
    assert "different labels: day/cat/0.png (cat) and day/dog/again.jpg (dog)" in capsys.readouterr().err


# More than 8 bits


def ranges_offered(call):
    with pytest.raises(console.Ask) as question:
        call()
    return [offer.flags["--pixel-range"] for offer in question.value.offers]


def class_means(splits, statistic):
    pixels = splits.train.read(np.arange(len(splits.train))).numpy()
    return [np.mean([statistic(image) for image in pixels[splits.train.y == j]]) for j in (0, 1)]


def test_a_few_saturated_pixels_stop_the_run_and_the_first_offer_keeps_the_contrast():
    root = cases.one_saturated_image("set")
    usual, whole = ranges_offered(lambda: load(root, "none"))
    cold, hot = class_means(load(root, "none", pixel_range=usual), np.mean)
    assert hot - cold > 50 and whole == ["7000", "65535"]


def hot_spots(site, heats):
    for label, heat in zip(("hot", "warm"), heats, strict=True):
        for k in range(10):
            pixels = np.random.default_rng([k, heat]).integers(2000, 4000, (64, 64)).astype("uint16")
            pixels[k : k + 2, 5:7] = heat
            cases._save("set", f"{site}/{label}/{k}.png", pixels)


def test_small_hot_spots_are_never_clipped_in_silence():
    hot_spots("day", (12000, 8000))
    hot, warm = class_means(load("set", "none", image_size=64), np.max)
    assert hot == 255 and warm == pytest.approx(153, abs=1)
    hot_spots("night", (40000, 30000))
    assert ["2000", "40000"] in ranges_offered(lambda: load("set", "night"))


def test_a_float_file_and_its_array_get_one_answer(train):
    root = cases.thermal("set", "float32", 1 / 16000)
    predictor = predict.Predictor(train("unconditional", **own(root, "dusk", steps=30, lr=3e-3)))
    for label in "cold", "hot":
        path = f"set/dusk/{label}/0.tif"
        from_file, from_array = predictor(path, np.asarray(Image.open(path)))
        assert from_file.label == label and from_array.probabilities == pytest.approx(from_file.probabilities)


# Nothing is lost without a word


def test_later_pages_are_named():
    picture(0).save("stack.tif", save_all=True, append_images=[picture(1)])
    stack, first = decoding.decode(["stack.tif", picture(0)], 16)
    assert "only the first is used" in stack.problem and np.array_equal(stack.pixels, first.pixels)


def test_a_reviewers_work_survives(train):
    command = [str(train("unconditional", **own(tree(Path("set"))))), "--on", "set/c", "--errors", "errors.csv"]
    noted = cases.annotated_errors(".").read_bytes()
    with pytest.raises(Error, match="--errors errors-1.csv"):
        evaluate.main(command)
    assert Path("errors.csv").read_bytes() == noted
    corrected = "path,domain,class,predicted,confidence\na.png,day,fox,dog,0.9\n"
    Path("errors.csv").write_text(corrected)
    for _ in range(2):
        evaluate.main(command)
    assert Path("errors-1.csv").read_text() == corrected and not Path("errors-2.csv").exists()


def test_a_class_called_minus_keeps_its_name(train, capsys):
    folder = train("unconditional", **own(tree(Path("set"), classes="+-")))
    capsys.readouterr()
    evaluate.main([str(folder), "--on", "set/c", "--format", "csv"])
    assert {"'+", "'-"} <= {row[0] for row in csv.reader(capsys.readouterr().out.splitlines()) if row}


def test_a_context_needs_a_set_and_doubts_a_set_of_one_class(train, capsys):
    folder = train("context", **own(tree(Path("set")), steps=30))
    predictor = predict.Predictor(folder)
    for few in "set/c/cat/0-0.png", "set/c/cat", [picture(0)] * 3:
        with pytest.raises(Error, match="needs 16 images of a site"):
            predictor(few)
    shutil.copytree("set/c/cat", "few/cat")
    with pytest.raises(Error, match="needs 16 images of a site"):
        evaluate.main([str(folder), "--on", "few"])
    capsys.readouterr()
    predictor("set/c")
    assert "assumes" not in capsys.readouterr().err
    predictor([picture(k) for k in range(20)])
    assert "assumes that a set is a fair sample" in capsys.readouterr().err
