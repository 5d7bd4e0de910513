"""Near-duplicates never leak, and nothing is dropped without a word."""

import re
import shutil
from collections import Counter, defaultdict

import cases
import numpy as np
import pytest
from helpers import load, own, result, rows_and_looks
from PIL import Image

from nanodg import Error, console, evaluate
from nanodg.datasets.table import Row
from nanodg.own import copies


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
    assert len(set(splits.extras.trials[:, 0])) == 200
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
    rows = [Row("", "a", "rare" if k < 8 else "common", "", content=f"{k}") for k in range(1000)]
    strangers = [row._replace(content=f"other {row.content}") for row in rows]
    resaved = [row._replace(content=f"JPEG {row.content}") for row in rows]
    _, looks = rows_and_looks(rows + strangers, {f"JPEG {k}": f"{k}" for k in range(1000)})
    assert not looks.are_many(rows, strangers + resaved[8:38])
    assert looks.are_many(rows, strangers + resaved[8:39]) and looks.are_many(rows, strangers + resaved[:3])


def test_new_frames_of_a_fixed_camera_are_all_scored_once_the_user_says_so(train, capsys):
    command = [str(train("unconditional", **own(cases.fixed_views("set"), "none", series="kinds"))), "--on", "new"]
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


def test_look_alikes_across_the_users_split_are_asked_about_as_across_a_target(capsys):
    for side in "train", "test":
        cases._tree("set", [side], n=4)
    for k in range(3):
        Image.open(f"set/test/cat/{k}.png").save(f"set/train/cat/{k + 10}.jpg", quality=95)
    with pytest.raises(Error, match="(?s)3 of the .* training images look like held-out.*drop.*keep"):
        load("set", "none")
    for answer, sides in ("drop", {"dropped"}), ("keep", {"train", "validation"}):
        splits = load("set", "none", look_alikes=answer)
        assert {side for row, side in splits.assignments if row.name.endswith("jpg")} <= sides
        assert len(splits.test) == sum(row.split == "test" for row, _ in splits.assignments)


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
    assert len(set(splits.extras.trials[:, 0])) == 30


@pytest.mark.parametrize("frame", [Image.new("RGB", (32, 32)), cases._picture("test card")])
def test_a_frame_that_every_patient_has_joins_none(frame):
    for patient in range(30):
        folder = f"{cases.CLASSES[patient % 2]}/patient {patient}"
        for k in range(3):
            cases._photo("set", f"{folder}/{k}.png", patient)
        frame.save(f"set/{folder}/blank.png")
    splits = load("set", "none", layout="class/group")
    assert len(splits.validation) >= 6 and len(splits.test) >= 6
    for key in (lambda row: row.group), (lambda row: splits.extras.looks.photo_of[row.content]):
        assert all(len(sides - {"dropped"}) == 1 for sides in sides_by(splits, key).values())


def test_copies_with_different_labels_are_named(capsys):
    cases._tree("set", ["day"], n=3)
    Image.open("set/day/cat/0.png").save("set/day/dog/again.jpg", quality=95)
    load("set", "none")
    assert "different labels: day/cat/0.png (cat) and day/dog/again.jpg (dog)" in capsys.readouterr().err
