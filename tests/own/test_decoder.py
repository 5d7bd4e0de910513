"""A user's own images."""

import csv
import os
import re
import shutil
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import decode, fill, load, own, picture, resolve, result, same_weights, tree
from PIL import Image, ImageDraw

from nanodg import Error, analyze, evaluate, files, predict, runner
from nanodg.datasets import decoding, images
from nanodg.own import decoder, pixel_ranges
from nanodg.reports import overview
from nanodg.training import loading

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
    "avif without a suffix": (COLOUR, dict(format="AVIF"), COLOUR),
    "avif.img": (COLOUR, dict(format="AVIF"), COLOUR),
    "a.j2k": (COLOUR, {}, COLOUR),
    "a.pnm": (COLOUR, {}, COLOUR),
    **{
        f"{top}.{suffix}": (Image.fromarray((np.asarray(GREY) / 255 * top).astype(np.uint16)), {}, GREY)
        for top in (255, 1023, 4095, 16383)
        for suffix in ("tif", "png")
    },
    "large.jpg": (COLOUR.resize((2400, 300)), dict(quality=98), COLOUR),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_decodes_like_its_plain_twin(name, tmp_path):
    image, options, twin = FORMS[name]
    image.save(name, **options)
    assert images.walk(tmp_path).images == {(): [name]}
    twin.convert("RGB").save("twin.png")
    odd, plain = decode([name, "twin.png"], 16)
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
    (whole,) = decode([str(path)], 16)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    (cut,) = decode([str(path)], 16)
    assert np.array_equal(cut.pixels[:4], whole.pixels[:4]) and len(load(tmp_path / "set", "c").target) == 21
    assert "cut.jpg: truncated" in capsys.readouterr().err


def test_one_class_index(tmp_path):
    nfc, nfd = (unicodedata.normalize(form, "éléphant") for form in ("NFC", "NFD"))
    tree(tmp_path / "set", "a", ("Cat", nfc, "zebra"), n=4)
    tree(tmp_path / "set", "b", (nfd.upper(), "zebra"), n=1, seed=1)
    tree(tmp_path / "set", "c", ("cat", "ant", "zebra"), n=2, seed=2)
    splits = load(tmp_path / "set", "c", validation=0, test=0)
    assert splits.classes == ["ant", "cat", "zebra", nfc]
    assert splits.counts.tolist() == [[0, 4, 4, 4], [0, 0, 1, 1]] and list(splits.target.y) == [0, 0, 1, 1, 2, 2]
    assert "only the target c has these classes, so they count as errors: ant" in overview.of_data(splits, 1)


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
    assert "dropped 1 source images that are copies" in said and "gone.png: unreadable" in said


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
        with pytest.raises(Error, match="needs two source domains"):
            train(method, **own(root / "a", None))


def test_excluded_domains_are_never_read(tmp_path, monkeypatch):
    root, scandir = tree(tmp_path / "set", "abcd"), os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: pytest.fail() if folder == str(root / "d") else scandir(folder))
    folders = runner.train("unconditional", **own(root, None), exclude=["d"], backbone="digits-small", steps=1)
    assert [result(folder)["target"] for folder in folders] == ["a", "b", "c"]


def test_the_cache_is_reused_and_notices_a_replaced_image(tmp_path, monkeypatch):
    root, decoded, decode = tree(tmp_path / "set"), [], decoder.Decoder.decode
    monkeypatch.setattr(decoder.Decoder, "decode", lambda self, path: decoded.append(path) or decode(self, path))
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

    def interrupted(self, paths):
        yield self.decode(paths[0])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(decoder.Decoder, "decode_all", interrupted)
        load(root, "c", cache_dir="cache")
    expected = load(root, "c", cache_dir="other").train.read(np.arange(30))
    assert (load(root, "c", cache_dir="cache").train.read(np.arange(30)) == expected).all()
    for damage in (lambda content: b"short"), (lambda content: bytes(len(content))):
        for path in (tmp_path / "cache").rglob("*.rgb"):
            path.write_bytes(damage(path.read_bytes()))
        assert (load(root, "c", cache_dir="cache").train.read(np.arange(30)) == expected).all()
    monkeypatch.setattr(decoder.Decoder, "decode_all", None)
    load(root, "c", cache_dir="cache")


def test_free_space_is_checked_first(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(files.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(Error, match="decoding the images needs .* --cache-dir"):
        load(tree(tmp_path / "set"), "c")
    assert not list(tmp_path.rglob("*.rgb"))


def test_one_odd_pixel_never_rescales_the_rest():
    ramp = np.tile(np.linspace(0, 1, 32, dtype=np.float32), (32, 1))
    for values, odd in (
        (ramp, 1.02),
        (ramp, 1e9),
        (200 * ramp, np.nan),
        (ramp, -np.inf),
        ((4095 * ramp).astype(np.uint16), 65535),
    ):
        changed = values.copy()
        changed[0, 0] = odd
        assert np.array_equal(pixel_ranges.to_bytes(changed, "each")[1:], pixel_ranges.to_bytes(values, "each")[1:])
    for values in ramp, ramp / 1000, 5 * ramp, 200 * ramp, 4e4 * ramp, (2000 * ramp - 1000).astype(np.int32):
        Image.fromarray(values).save("x.tif")
        row = next(decode(["x.tif"], 32)).pixels[5, :, 0].astype(int)
        assert (np.diff(row) > 0).all() and row[0] < 10 and row[-1] > 127


@pytest.mark.parametrize("mode, kind", [("RGB", 2), ("RGBA", 6)])
def test_twelve_bits_in_a_16_bit_colour_png(mode, kind):
    def chunk(kind, content):
        return len(content).to_bytes(4) + kind + content + zlib.crc32(kind + content).to_bytes(4)

    values = (np.asarray(COLOUR.convert(mode)).astype(np.uint16) * 16).astype(">u2")
    header = chunk(b"IHDR", (48).to_bytes(4) + (32).to_bytes(4) + bytes([16, kind, 0, 0, 0]))
    rows = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in values)))
    with open("x.png", "wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n" + header + rows + chunk(b"IEND", b""))
    assert np.abs(next(decode(["x.png"], 16)).pixels.astype(int) - next(decode([COLOUR], 16)).pixels).max() <= 2


def test_what_is_left_out_is_named(tmp_path, capsys):
    root = tree(tmp_path / "set")
    (root / ".old").mkdir()
    for name in "top.png", "a/loose.png", ".old/x.png":
        picture(1).save(root / name)
    (root / "a" / "cat" / "scan.dcm").write_bytes(bytes(128) + b"DICM")
    load(root, "c")
    said = capsys.readouterr().err
    assert all(text in said for text in ("top.png", "loose.png", ".old", "1 .dcm", "MB of cache in"))
    for path in root.rglob("*.png"):
        path.with_suffix(".dcm").write_bytes(bytes(128) + b"DICM")
        path.unlink()
    with pytest.raises(Error, match=r"\.dcm files are not read; convert them to JPEG, PNG"):
        load(root, "c")


def test_spellings_of_a_class(tmp_path, capsys):
    tree(tmp_path / "set", "ac", ("wall_clock", "desk_lamp", "A+", "A-"), n=3)
    tree(tmp_path / "set", "b", ("wall clock", "Desk-Lamp", "A+", "A-"), n=3, seed=1)
    assert load(tmp_path / "set", "c").classes == ["A+", "A-", "desk_lamp", "wall_clock"]
    assert "'wall clock' and 'wall_clock' are taken for one class" in capsys.readouterr().err
    letters = tree(tmp_path / "letters", classes=("A", "a", "b"), n=3)
    if len(os.listdir(letters / "a")) == 3:  # some file systems ignore letter case
        assert load(letters, "c").classes == ["A", "a", "b"]


def test_the_summary_before_training(train, tmp_path, capsys):
    root = tree(tmp_path / "set", classes=("cat", "dog", "fox"))
    shutil.rmtree(root / "a" / "cat")
    (root / "a" / "bat").mkdir()
    tree(root, "a", ("elk",), n=1, seed=1)
    train("ciddg", **own(root))
    said = capsys.readouterr().err
    rows = [line.replace(" ", "").split("|")[1:-1] for line in said.splitlines() if line.startswith("|")][2:]
    assert [row[:2] for row in rows] == [["a", "source"], ["b", "source"], ["c", "target"]]
    assert np.array([row[2:5] for row in rows], int).sum(0).tolist() == [41, 5, 35]
    for text in (
        "4 classes: cat, dog, elk, fox",
        "1.76 epochs",
        f"empty folders: {root / 'a' / 'bat'}",
        "training images: elk",
        "a has no cat",
    ):
        assert text in said
    train("conditional", target="30")
    assert re.search(r"\| 30 +\| target \| +0 \| +0 \| +360 \|", capsys.readouterr().err)


def test_many_copies_of_a_few_images_still_train(train, tmp_path, capsys):
    root = tree(tmp_path / "set", classes=("cat", "dog", "fox"), n=1)
    for path in list(root.rglob("*.png")):
        for k in range(20):
            shutil.copy(path, path.with_name(f"copy{k}.png"))
    assert result(train("unconditional", **own(root)))["n_target"] == 63
    assert re.search(r"(?s)MB of cache in .*epochs", capsys.readouterr().err)


def arrow(rng, site, name):
    image = Image.fromarray(rng.normal(190, 10, (32, 32, 3)).clip(0, 255).astype(np.uint8))
    way = 1 if name == "right" else -1
    ImageDraw.Draw(image).polygon([(16 + 10 * way, 16), (16 - 8 * way, 6), (16 - 8 * way, 26)], fill="black")
    return image


def fruit(rng, site, name):
    colour = (200, 170, 40) if name == "ripe" else (130, 200, 40)
    return Image.fromarray(rng.normal(colour, 10, (32, 32, 3)).clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize("make, classes", [(arrow, ("left", "right")), (fruit, ("ripe", "unripe"))])
def test_augmentation_keeps_directions_and_colours(train, make, classes):
    folder = train("unconditional", **own(fill("set", classes, make), "night", steps=60, lr=3e-3, look_alikes="keep"))
    assert result(folder)["target_accuracy"] == 100


@pytest.mark.parametrize("preset", ["quick", "best", "paper"])
@pytest.mark.parametrize("method", ["conditional", "ciddg", "mcd"])
def test_own_data_gets_crops_alone_and_benchmarks_keep_their_recipe(method, preset):
    assert resolve(method, dataset="mine/", preset=preset).augment == ("crop",)
    assert "flip" in resolve(method, dataset="pacs", preset=preset).augment
    assert resolve(method, dataset="mine/", preset=preset, augment=["flip"]).augment == ("flip",)


def test_runs_figures_and_the_cache_are_never_data(train, monkeypatch):
    monkeypatch.chdir(tree(Path("set"), ["a"]) / "a")
    flags = own(".", None, cache_dir="cache")
    folder = train("unconditional", **flags)
    picture(0).save(folder / "samples.png")
    evaluate.main(["runs"])
    predict.main([str(folder), "cat/0-0.png"])
    assert Path("runs/table.png").exists() and train("unconditional", **flags) == folder
    assert len(predict.Predictor(folder)(".")) == 20


def test_an_edit_to_the_decoding_empties_the_cache(monkeypatch):
    s = resolve(dataset=str(tree(Path("set"))), target="c", image_size=8)
    before = loading.load(s).target.arrays[0].copy()
    monkeypatch.setattr(decoding, "upright", lambda image: image.rotate(180))
    assert Path(decoding.__file__).read_bytes() in decoder.Decoder(8).code
    monkeypatch.setattr(decoding, "CODE", decoding.CODE + b"an edit")
    assert np.array_equal(loading.load(s).target.arrays[0], before[:, ::-1, ::-1])


def test_correcting_a_labels_case_is_a_new_run(train):
    paths = sorted(tree(Path("set")).rglob("*.png"))

    def run(capitals):
        labels = [path.parts[2].title() if capitals(k) else path.parts[2] for k, path in enumerate(paths)]
        rows = [f"{path},{label},{path.parts[1]}" for path, label in zip(paths, labels, strict=True)]
        Path("labels.csv").write_text("\n".join(["path,class,domain", *rows]))
        return train("unconditional", **own("labels.csv", steps=1))

    folders = [run(lambda k: k % 2), run(lambda k: k % 3), run(lambda k: True), run(lambda k: False)]
    assert len(set(folders)) == 4 and predict.Predictor(folders[-1]).classes == ["cat", "dog"]


def test_a_moved_dataset_and_a_benchmarks_name_are_named(train):
    folder = train("unconditional", **own(tree(Path("set"))))
    shutil.move("set", "moved")
    with pytest.raises(Error, match="no folder or label file .*set'; give the path where it is now$"):
        analyze.main([str(folder)])
    with pytest.raises(Error, match="no folder or label file 'pacs'; give the path where it is now$"):
        evaluate.main([str(folder), "--on", "pacs"])


def test_later_pages_are_named():
    picture(0).save("stack.tif", save_all=True, append_images=[picture(1)])
    stack, first = decode(["stack.tif", picture(0)], 16)
    assert "only the first is used" in stack.problem and np.array_equal(stack.pixels, first.pixels)


def test_a_class_called_minus_keeps_its_name(train, capsys):
    folder = train("unconditional", **own(tree(Path("set"), classes="+-")))
    capsys.readouterr()
    evaluate.main([str(folder), "--on", "set/c", "--format", "csv"])
    assert {"'+", "'-"} <= {row[0] for row in csv.reader(capsys.readouterr().out.splitlines()) if row}
