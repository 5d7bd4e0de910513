"""Near copies never leak, images with more than 8 bits keep their signal, and nothing is lost without a word."""

import csv
import re
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import cases
import numpy as np
import pytest
from helpers import load, own, picture, tree
from PIL import Image

from nanodg import Error, console, evaluate, predict
from nanodg.sources import copies, decoding


def sides_by(splits, key):
    found = defaultdict(set)
    for row, side in splits.assignments:
        found[key(row)].add(side)
    return found


def test_a_photos_copies_stay_on_one_side():
    sides = sides_by(load(cases.near_copies("set"), "none"), lambda row: row.name.partition("_")[0])
    assert Counter(map(tuple, sides.values())) == {("train",): 32, ("validation",): 4, ("test",): 4}


def test_the_frames_of_a_fixed_camera_are_not_copies():
    splits = load(cases.fixed_camera("set"), "none")
    assert len({row.photo for row, _ in splits.assignments}) > 180
    assert [len(part) for part in (splits.train, splits.validation, splits.test)] == pytest.approx([160, 20, 20], abs=4)


@pytest.mark.parametrize("seed", range(5))
def test_a_still_scene_is_no_copy_and_a_resized_photo_is(seed):
    rng = np.random.default_rng(seed)
    scene = np.asarray(cases._picture(seed, size=96))
    frames = [Image.fromarray((scene + rng.normal(0, 4, scene.shape)).clip(0, 255).astype("uint8")) for _ in range(60)]
    photos = [cases._picture((seed, k), k, size=200) for k in range(30)]
    images = [*frames, *photos, *(photo.resize((90, 70)) for photo in photos)]
    originals = copies.originals({f"{k:03}": copies.look(image) for k, image in enumerate(images)})
    assert [int(key) for key in originals.values()] == [*range(90), *range(60, 90)]


def test_a_jpeg_and_its_lossless_copy_are_one_photo():
    splits = load(cases.jpeg_and_lossless_copy("set"), "night", image_size=126)
    sides = sides_by(splits, lambda row: row.domain)
    assert sides["day"] == {"dropped"} and "dropped" not in sides["dusk"]


def test_scoring_leaves_out_copies_of_what_the_run_has_seen(train, capsys):
    root = cases._tree("set", ("day", "dusk"), n=5)
    folder = train("unconditional", **own(root, "none", test=0))
    cases._tree("new", ["night"], n=2)
    for path in Path("set/day").rglob("*.png"):
        Image.open(path).resize((64, 64)).save(f"new/night/{path.parent.name}/copy {path.stem}.jpg", quality=95)
    evaluate.main([str(folder), "--on", "new"])
    printed = capsys.readouterr().out
    assert re.search(r"\| night +\| +6 \|", printed) and "12 that the run trained on, 3 that selected" in printed


def test_roboflows_versions_of_a_photo_stay_together():
    splits = load(cases.folders_for_each_split("set") / "train" / "_classes.csv", "none")
    sides = sides_by(splits, lambda row: row.name.partition(".rf.")[0])
    assert len(sides) == 30 and set(map(tuple, sides.values())) == {("train",), ("validation",), ("test",)}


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
