"""A user's own images."""

import os
import shutil
import unicodedata

import numpy as np
import pytest
from helpers import load, own, picture, result, same_weights, tree
from PIL import Image

from nanodg import Error, files, runner
from nanodg.sources import images

RAMP = np.linspace(0, 255, 48).astype(np.uint8)
COLOUR = Image.fromarray(np.stack(np.broadcast_arrays(RAMP[:32, None], RAMP, RAMP[::-1] // 2), 2))  # 48 wide, 32 high
GREY = COLOUR.convert("L")


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return COLOUR.transpose(Image.Transpose.ROTATE_90), dict(exif=exif, quality=98)


def half_clear(image):
    """The left half is clear, with black beneath; its twin has white there."""
    clear, twin = image.convert(image.mode + "A"), image.copy()
    clear.paste(0, (0, 0, 24, 32))
    twin.paste("white", (0, 0, 24, 32))
    return clear, {}, twin


FORMS = {
    "grey.png": (GREY, {}, GREY),
    "palette.png": (COLOUR.quantize(), {}, COLOUR),
    "palette.gif": (COLOUR.quantize(), {}, COLOUR),
    "clear-palette.png": (half_clear(COLOUR)[0].quantize(), {}, half_clear(COLOUR)[2]),
    "alpha.png": half_clear(COLOUR),
    "grey-alpha.png": half_clear(GREY),
    "cmyk.jpg": (COLOUR.convert("CMYK"), dict(quality=98), COLOUR),
    "cmyk.tiff": (COLOUR.convert("CMYK"), {}, COLOUR),
    "16-bit.png": (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), {}, GREY),
    "16-bit.tif": (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), {}, GREY),
    "float.tif": (Image.fromarray(np.asarray(GREY).astype(np.float32) / 255), {}, GREY),
    "1-bit.png": (GREY.point(lambda v: 255 * (v > 99)).convert("1"), {}, GREY.point(lambda v: 255 * (v > 99))),
    "turned.jpg": (*turned(), COLOUR),
    "turned.tiff": (turned()[0], dict(exif=turned()[1]["exif"]), COLOUR),
    "a.webp": (COLOUR, dict(lossless=True), COLOUR),
    "a.bmp": (COLOUR, {}, COLOUR),
    "UPPER.JPEG": (COLOUR, dict(quality=98), COLOUR),
    "really a png.jpg": (COLOUR, dict(format="PNG"), COLOUR),
    "猫 без расширения": (COLOUR, dict(format="PNG"), COLOUR),
    "large.jpg": (COLOUR.resize((2400, 300)), dict(quality=98), COLOUR),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_decodes_like_its_plain_twin(name, tmp_path):
    image, options, twin = FORMS[name]
    image.save(name, **options)
    assert list(images.walk(tmp_path)) == [(name,)]
    twin.convert("RGB").save("twin.png")
    odd, plain = images.decode([name, "twin.png"], 16)
    assert not odd.problem and np.abs(odd.pixels.astype(int) - plain.pixels).mean() < 3


def test_junk_changes_nothing(train, tmp_path, capsys):
    clean, junk = tree(tmp_path / "clean"), tree(tmp_path / "junk")
    for name in [".DS_Store", "README.txt", "a/notes.txt", "a/cat/Thumbs.db", "a/cat/._0-1.png", "a/cat/labels.csv"] + [
        "a/cat/empty.jpg",
        "b/dog/broken.png",
        "b/aardvark/broken.png",
        "docs/about/readme.md",
    ]:
        (junk / name).parent.mkdir(parents=True, exist_ok=True)
        (junk / name).write_text("" if "empty" in name else "no image")
    for name in "__MACOSX/a/cat", "a/.ipynb_checkpoints", "a", ".":
        (junk / name).mkdir(parents=True, exist_ok=True)
        picture(9).save(junk / name / "stray.png")
    (junk / "a" / "bat").mkdir()
    first, second = train("conditional", **own(clean, out="one")), train("conditional", **own(junk, out="two"))
    assert first.name == second.name and same_weights(first, second)
    said = capsys.readouterr().err
    assert "empty.jpg: empty, skipped" in said and "broken.png: unreadable, skipped" in said
    assert train("conditional", **own(junk, out="one")) == first  # the same data at another path is the same run


def test_a_truncated_jpeg_is_named_and_used(tmp_path, capsys):
    path = tree(tmp_path / "set") / "c" / "cat" / "cut.jpg"
    picture(0, size=128).save(path)
    (whole,) = images.decode([str(path)], 16)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    (cut,) = images.decode([str(path)], 16)
    assert np.array_equal(cut.pixels[:4], whole.pixels[:4]) and len(load(tmp_path / "set", "c").target) == 21
    assert "cut.jpg: truncated" in capsys.readouterr().err


def test_one_class_index(tmp_path, capsys):
    nfc, nfd = (unicodedata.normalize(form, "éléphant") for form in ("NFC", "NFD"))
    tree(tmp_path / "set", "a", ("Cat", nfc, "zebra"), n=4)
    tree(tmp_path / "set", "b", (nfd.upper(), "zebra"), n=1, seed=1)
    tree(tmp_path / "set", "c", ("cat", "ant", "zebra"), n=2, seed=2)
    splits = load(tmp_path / "set", "c", validation=0, test=0)
    assert splits.classes == ["ant", "cat", "zebra", nfc]
    assert splits.counts.tolist() == [[0, 4, 4, 4], [0, 0, 1, 1]] and list(splits.target.y) == [0, 0, 1, 1, 2, 2]
    assert "only the target c has these classes, so they count as errors: ant" in capsys.readouterr().err


@pytest.mark.skipif(os.name == "nt", reason="links need privileges")
def test_links_and_deeper_folders(tmp_path, capsys):
    root, elsewhere = tree(tmp_path / "my set", "ab"), tree(tmp_path / "elsewhere", "c", seed=1)
    (root / "c").symlink_to(elsewhere / "c")
    (root / "c" / "cat" / "day 2" / "x").mkdir(parents=True)
    (root / "c" / "cat" / "day 2" / "x" / "copy.png").symlink_to(root / "a" / "cat" / "0-0.png")
    (root / "c" / "cat" / "circle").symlink_to(root / "c")
    (root / "c" / "cat" / "self").symlink_to(root / "c" / "cat" / "self")
    (root / "c" / "cat" / "gone.png").symlink_to(tmp_path / "nothing")
    assert len(load(root, "c").target) == 21
    said = capsys.readouterr().err
    assert "1 of the 21 images in c are byte-identical" in said and "gone.png: unreadable" in said


def test_extra_levels_are_explained(tmp_path):
    for domain in "ab":
        tree(tmp_path / "inner" / domain, ["images"], n=1)
        tree(tmp_path / "doubled" / domain, [domain], n=1)
        tree(tmp_path / "parts" / domain, ["train", "val"], n=1)
    picture(0).save(tmp_path / "parts" / "a" / "train" / "preview.png")
    assert load(tmp_path / "doubled", "none").classes == load(tmp_path / "parts", "none").classes == ["cat", "dog"]
    for part in "train", "test":
        tree(tmp_path / "split" / part, n=1)
    tree(tmp_path / "outer" / "unzipped", n=1)
    (tmp_path / "empty").mkdir()
    for name, message in (
        ("inner", "images is an extra folder level"),
        ("split", "extra folder level above"),
        ("outer", "extra folder.*unzipped"),
        ("empty", "holds no"),
    ):
        with pytest.raises(Error, match=message):
            load(tmp_path / name, "none")


def test_a_domain_without_a_readable_image_stops_the_run(tmp_path):
    for path in (tree(tmp_path / "set", n=1) / "b").rglob("*.png"):
        path.write_bytes(b"")
    with pytest.raises(Error, match="can be read; .* --exclude b"):
        load(tmp_path / "set", "c")


def test_a_huge_image_is_refused_by_name(tmp_path):
    Image.new("1", (14_000, 14_000)).save(tree(tmp_path / "set", n=1) / "a" / "cat" / "huge.png")
    with pytest.raises(Error, match="huge.png is past the limit of 178,956,970 pixels"):
        load(tmp_path / "set", "c")


def test_no_target_and_no_domains(train, tmp_path):
    root = tree(tmp_path / "set")
    figures = result(train("conditional", **own(root, "none")))
    assert (figures["target"], figures["target_accuracy"], figures["n_target"]) == (None, None, 0)
    for method in "unconditional", "self-modulated", "deep-all":
        assert result(train(method, **own(root / "a", None)))["in_domain_accuracy"] is not None
    for method in "conditional", "ciddg", "irm", "sca":
        with pytest.raises(Error, match="learns from domain labels"):
            train(method, **own(root / "a", None))


def test_excluded_domains_are_never_read(tmp_path, monkeypatch):
    root, walk = tree(tmp_path / "set", "abcd"), images.walk
    monkeypatch.setattr(images, "walk", lambda folder, *a: pytest.fail() if folder == root / "d" else walk(folder, *a))
    folders = runner.train("unconditional", **own(root, None), exclude=["d"], backbone="digits-small", steps=1)
    assert [result(folder)["target"] for folder in folders] == ["a", "b", "c"]


def test_the_cache_is_reused_and_notices_a_replaced_image(tmp_path, monkeypatch):
    root, decoded, decode = tree(tmp_path / "set"), [], images._decode
    monkeypatch.setattr(images, "_decode", lambda path, size: decoded.append(path) or decode(path, size))
    path = root / "c" / "cat" / "0.bmp"
    picture(1).save(path)
    first = load(root, "c")
    assert load(root, "a").fingerprint == first.fingerprint and len(decoded) == 61
    assert isinstance(first.target.arrays[0], np.memmap)
    picture(2).save("new.bmp")
    shutil.copystat(path, "new.bmp")  # the same name, size and time
    os.replace("new.bmp", path)
    assert load(root, "c").fingerprint != first.fingerprint and len(decoded) == 82
    assert load(root, "c", image_size=12).target.arrays[0].shape[1] == 12


def test_an_interrupted_or_damaged_cache_is_built_again(tmp_path, monkeypatch):
    root = tree(tmp_path / "set")

    def interrupted(paths, size):
        yield images._decode(paths[0], size)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(images, "decode", interrupted)
        load(root, "c", cache_dir="cache")
    expected = load(root, "c", cache_dir="other").train.read(np.arange(32))
    assert (load(root, "c", cache_dir="cache").train.read(np.arange(32)) == expected).all()
    for damage in (lambda content: b"short"), (lambda content: bytes(len(content))):
        for path in (tmp_path / "cache").rglob("*.rgb"):
            path.write_bytes(damage(path.read_bytes()))
        assert (load(root, "c", cache_dir="cache").train.read(np.arange(32)) == expected).all()
    for path in (tmp_path / "cache").rglob("*.rgb"):  # a sound file that was only touched is kept
        os.utime(path, (1, 1))
    monkeypatch.setattr(images, "decode", None)
    load(root, "c", cache_dir="cache")


def test_free_space_is_checked_first(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(files.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(Error, match="decoding the images needs .* --cache-dir"):
        load(tree(tmp_path / "set"), "c")
    assert not list(tmp_path.rglob("*.rgb"))
