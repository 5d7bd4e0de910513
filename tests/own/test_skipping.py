"""Masks and --skip. Every command that a message offers is run."""

from pathlib import Path

import cases
import pytest
from helpers import SMALL, offered, outcomes, own, read

from nanodg import console, evaluate, predict, settings
from nanodg.own import reader

TWO, THREE = ["cat", "dog"], ["cat", "dog", "fox"]


@pytest.mark.parametrize("other", ["masks", "test"])
def test_no_offer_trains_on_masks_or_test_images(other):
    file = cases._table("set", "id,label", lambda i, p: [i, i % 2])
    for i in range(48):
        cases._mask("set", f"masks/{i}.png") if other == "masks" else cases._photo("set", f"test/{i}.png", 0)
    (command,) = offered(read, ["--dataset", str(file), *SMALL])
    assert {Path(row.path).parts[0] for row in read(command)[0]} == {"im"}


@pytest.mark.parametrize("classes", [("mask", "no_mask"), ("with_mask", "without_mask"), ("Mask", "NoMask")])
def test_face_masks_are_classes(classes):
    for k, label in enumerate(classes):
        for i in range(10):
            cases._photo("set", f"{label}/{i}.png", k)
    assert len(read(["--dataset", "set", *SMALL])[0]) == 20


@pytest.mark.parametrize("name", ["{}/{}.bmp", "{}/gt_x{}.png", "ground_truth/{}{}_.png"])
def test_masks_that_are_not_certain_stop_the_run(name):
    for k, label in enumerate(TWO):
        for i in range(10):
            cases._photo("set", f"{label}/{i}.png", k)
            cases._mask("set", name.format(label, i))
    assert [images for images, _ in outcomes("set")] == [20, 40]


def test_skip_works_in_every_command(train, capsys):
    root = cases.masks_beside_images("set")
    folder = train("unconditional", **own(root, "none", skip=["*_MASK.png", "fox"]))
    assert predict.Predictor(folder).classes == TWO and len(predict.Predictor(folder)("set", skip="*_mask*")) == 60
    capsys.readouterr()
    predict.main([str(folder), "set", "--skip", "*_mask*", "cat"])
    assert len(capsys.readouterr().out.splitlines()) == 41
    evaluate.main([str(folder), "--on", "set", "--skip", "fox"])
    assert "fox" not in capsys.readouterr().out
    assert len(read(["--dataset", "set", "--skip=", *SMALL])[0]) == 120


@pytest.mark.parametrize("header, first", [("image_id,mask,label", "{}"), ("image_path,mask_path,label", "im/{}.png")])
def test_a_column_of_masks_is_never_the_path(header, first):
    file = cases._table("set", header, lambda i, p: [first.format(i), f"masks/m{i}.png", i % 2])
    for i in range(48):
        cases._mask("set", f"masks/m{i}.png")
    assert all(row.path.startswith("im/") for row in read(["--dataset", str(file), *SMALL])[0])
    with pytest.raises(console.Ask, match="all the images look like masks"):
        read(["--dataset", str(file), "--columns", f"path={header.split(',')[1]}", *SMALL])


def test_a_mask_with_another_word_is_asked_about():
    for k, label in enumerate(TWO):
        for i in range(10):
            cases._photo("set", f"{label}/{i}.png", k)
            cases._mask("set", f"{label}/{i}_lesion.png")
            cases._mask("set", f"{label}/{i}Mask.png")
    assert [images for images, _ in outcomes("set")] == [20, 60]


@pytest.mark.parametrize("classes", [("no_mask", "scarf"), ("no_mask", "with_mask")])
@pytest.mark.parametrize("flags", [{}, {"skip": ("*_mask*.png",)}])
def test_masks_are_left_out_and_a_class_named_like_them_stays(classes, flags):
    for j, label in enumerate(classes):
        for i in range(12):
            cases._photo("set", f"{label}/{j}-{i}.png", j)
            cases._mask("set", f"{label}/{j}-{i}_mask.png")
    rows = reader.read(settings.Shared(dataset="set", **flags)).rows
    assert sorted(row.path for row in rows) == sorted(f"{classes[j]}/{j}-{i}.png" for j in (0, 1) for i in range(12))
