"""One range for images with more than 8 bits."""

import functools
import json
import re
import shutil
from pathlib import Path

import cases
import numpy as np
import pytest
from helpers import SITES, decode, fill, load, own, result, run_the_docs_snippet
from PIL import Image

from nanodg import Error, console, evaluate, predict


def thermal(cold, hot, kind=np.uint16):
    def make(rng, site, name):
        return Image.fromarray(rng.normal(cold if name == "cold" else hot, (hot - cold) / 30, (16, 16)).astype(kind))

    return make


def share_right(predictions):
    return np.mean([Path(p.path).parent.name == p.label for p in predictions])


@pytest.mark.parametrize("values", [(3600, 14400), (29500, 29600), (-20.5, 35.5, np.float32)])
def test_cold_and_hot_differ_in_training_prediction_and_scoring(train, values, capsys):
    root = fill("set", ("cold", "hot"), thermal(*values), suffix="tif")
    folder = train("unconditional", **own(root, "night", steps=40, lr=3e-3))
    predictor = predict.Predictor(folder)
    assert result(folder)["target_accuracy"] == 100 and share_right(predictor("set/night")) == 1
    cold = Image.open("set/night/cold/0.tif")
    assert [p.label for p in predictor("set/night/cold/0.tif", cold, np.asarray(cold))] == ["cold"] * 3
    evaluate.main([str(folder), "--on", "set/night"])
    assert re.search(r"\| all +\| +24 \| +100.00", capsys.readouterr().out)


def test_the_target_has_no_say_in_the_range_and_a_far_site_stops(train):
    root = fill("set", ("cold", "hot"), thermal(30000, 60000), SITES[:2])
    fill("set", ("cold", "hot"), thermal(30000, 61000), ["night"])
    train = functools.partial(train, look_alikes="keep")  # the same noise, a little hotter
    folder = train("unconditional", **own(root, "night"))
    highest = {site: max(np.max(Image.open(path)) for path in root.glob(f"{site}/*/*")) for site in SITES}
    assert predict.Predictor(folder).pixel_range[1] == max(highest["day"], highest["dusk"]) < highest["night"]
    fill("dark", ("cold", "hot"), thermal(2000, 4000), ["cellar"])
    with pytest.raises(Error, match="cellar has values from .*\n.*\n  --pixel-range"):
        predict.Predictor(folder)("dark")
    with pytest.raises(Error, match="cellar has values from .*\n.*\n  --pixel-range"):
        evaluate.main([str(folder), "--on", "dark"])
    assert len(predict.Predictor(folder)("dark", pixel_range=(1800, 4200))) == 24
    with pytest.raises(Error, match="oven has values from .*\n.*\n  --pixel-range"):
        predict.Predictor(folder)(fill("white", ["hot"], thermal(64000, 65000), ["oven"]))
    shutil.copytree("dark/cellar", "set/cellar")
    for target in "cellar", "night":
        with pytest.raises(Error, match="cellar has values from .*\n.*\n  --pixel-range"):
            train("unconditional", **own(root, target))
    assert predict.Predictor(train("unconditional", **own(root, "night", pixel_range="each"))).pixel_range is None
    given = train("unconditional", **own(root, "night", pixel_range=[0, 65535]))
    assert predict.Predictor(given).pixel_range[:2] == [0, 65535]


def as_written_by(folder, *lacking):
    config = json.loads((folder / "config.json").read_text())
    for name in "pixel_range", "version", *lacking:
        config.pop(name, None)
        config["settings"].pop(name, None)
    (folder / "config.json").write_text(json.dumps(config))
    return predict.Predictor(folder)


def test_old_runs_scale_16_bits_as_they_were_trained(train):
    folder = train("unconditional", **own(fill("set", ("cold", "hot"), thermal(3600, 14400)), "night"))
    each = predict.Predictor(folder)("set/night", pixel_range="each")
    whole = predict.Predictor(folder)("set/night", pixel_range=(0, 65535))
    assert each != whole
    assert as_written_by(folder)("set/night") == each  # 0.2.0
    assert as_written_by(folder, "balance_classes")("set/night") == whole  # 0.1.0


def test_the_docs_snippet_scales_16_bits_as_predict_does(train):
    folder = train("unconditional", **own(fill("set", ("cold", "hot"), thermal(3600, 14400)), "night"))
    predictor = predict.Predictor(folder)
    predictor.export("model.pt2")
    path = "set/night/hot/0.png"
    expected = next(decode([path], 16, predictor.pixel_range[:2])).pixels
    assert np.abs(np.asarray(run_the_docs_snippet(path)["image"]).astype(int) - expected).max() <= 1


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
