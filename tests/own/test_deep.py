"""Every form of an image with more than 8 bits gives the pixels of its values, or is refused by name."""

import json
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import decode, own, picture, tree
from PIL import Image, PngImagePlugin

from nanodg import Error, predict
from nanodg.own import decoder

COLOUR = np.asarray(picture(0, size=32))[:, :24].astype(np.uint16) * 16  # 12 bits, and not square
GREY = COLOUR[:, :, 0].copy()
OPAQUE = np.full_like(GREY, 65535)
HALF_CLEAR = np.where(np.arange(24) < 12, 0, OPAQUE).astype(np.uint16)


def on_white(values):
    return np.where((HALF_CLEAR == 0).reshape(32, 24, *[1] * (values.ndim - 2)), 4080, values)


def tiff(values, **options):
    return lambda path: tifffile.imwrite(path, values, **options)


def encoded(content):
    return lambda path: Path(path).write_bytes(content)


FORMS = {
    "planar.tif": (tiff(np.moveaxis(COLOUR, 2, 0), photometric="rgb", planarconfig="separate"), COLOUR),
    "fourth band.tif": (tiff(np.dstack([COLOUR, GREY // 9]), photometric="rgb", extrasamples=["unspecified"]), COLOUR),
    "alpha.tif": (
        tiff(np.dstack([COLOUR, HALF_CLEAR]), photometric="rgb", extrasamples=["unassalpha"]),
        on_white(COLOUR),
    ),
    "multiplied.tif": (tiff(np.dstack([COLOUR, OPAQUE]), photometric="rgb", extrasamples=["assocalpha"]), COLOUR),
    "white is zero.tif": (tiff(65535 - GREY, photometric="miniswhite"), GREY),
    "lzw tiles.tif": (tiff(COLOUR, photometric="rgb", compression="lzw", tile=(16, 16)), COLOUR),
    "float colour.tif": (tiff(COLOUR.astype("float32"), photometric="rgb"), COLOUR),
    "big float colour.tif": (tiff(COLOUR.astype("float32"), photometric="rgb", bigtiff=True, byteorder=">"), COLOUR),
    "turned.tif": (tiff(np.rot90(GREY), extratags=[(274, "H", 1, 6)]), GREY),
    **{
        f"{kind} {name} {compression}.tif": (tiff(GREY.astype(kind), byteorder=order, compression=compression), GREY)
        for kind in ("int16", "uint16", "int32", "float32", "float64")
        for name, order in (("big", ">"), ("little", "<"))
        for compression in (None, "zlib")
    },
    "colour.ppm": (encoded(b"P6 24 32 65535\n" + COLOUR.astype(">u2").tobytes()), COLOUR),
    "grey.pgm": (encoded(b"P5 24 32 65535\n" + GREY.astype(">u2").tobytes()), GREY),
    "colour.png": (encoded(imagecodecs.png_encode(COLOUR)), COLOUR),
    "grey and alpha.png": (encoded(imagecodecs.png_encode(np.dstack([GREY, HALF_CLEAR]))), on_white(GREY)),
    "colour.jp2": (encoded(imagecodecs.jpeg2k_encode(COLOUR, level=0, codecformat="jp2")), COLOUR),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_its_values(name):
    write, values = FORMS[name]
    write(name)
    found, expected = decode([name, Image.fromarray((values // 16).astype(np.uint8))], 16, (0, 4080))
    assert np.abs(found.pixels.astype(int) - expected.pixels).max() <= 1 and decoder.extent(found.notes).highest > 3000
    assert ("only those are used" in found.problem) == (name == "fourth band.tif")


@pytest.mark.parametrize("photometric, bands", [("minisblack", 5), ("separated", 4)])
def test_other_bands_are_refused_by_name(photometric, bands):
    tifffile.imwrite("odd.tif", np.dstack([GREY] * bands), photometric=photometric, planarconfig="contig")
    with pytest.raises(Error, match=f"odd.tif is a {photometric.upper()} TIFF with {bands} bands"):
        list(decode(["odd.tif"], 16))


def test_a_missing_library_is_named(monkeypatch):
    tifffile.imwrite("scan.tif", GREY)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(Error, match=r"scan.tif needs a library .*pip install -e \".\[deep\]\""):
        list(decode(["scan.tif"], 16))


@pytest.mark.parametrize("length", [5, 100])
def test_a_damaged_8_bit_tiff_is_skipped_without_that_library(length, monkeypatch):
    picture(0).save("cut.tif", compression="tiff_lzw")
    Path("cut.tif").write_bytes(Path("cut.tif").read_bytes()[:length])
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    assert next(decode(["cut.tif"], 16)).pixels is None


def test_a_text_key_is_no_range():
    text = PngImagePlugin.PngInfo()
    text.add_text("extent", "0 0 5 5")
    picture(0).save("map.png", pnginfo=text)
    assert next(decode(["map.png"], 16)).notes[1] is None


def test_an_older_run_reads_a_16_bit_ppm_as_it_was_trained_to(train):
    folder = train("unconditional", **own(tree(Path("set"))))
    FORMS["colour.ppm"][0]("x.ppm")
    now = predict.Predictor(folder)("x.ppm")[0].probabilities
    config = json.loads((folder / "config.json").read_text())
    del config["training_version"]
    (folder / "config.json").write_text(json.dumps(config))
    from_file, from_pillow = predict.Predictor(folder)("x.ppm", Image.open("x.ppm"))
    assert from_file.probabilities == pytest.approx(from_pillow.probabilities) != now
