"""--preset frozen: the cache of features, the heads, and a frozen run as a whole model."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    KINDS_OF_LOOP,
    ROOT,
    SHALLOW,
    decode,
    own,
    picture,
    python,
    result,
    same_weights,
    small_weights,
    tree,
    weights,
)
from test_processes import TORCHRUN

from nanodg import Error, analyze, evaluate, predict, settings, sweep
from nanodg.backbones import choosing, frozen
from nanodg.runs import code_hash, opening, reading
from nanodg.training import batches, features

VIT = "test_vit.r160_in1k"
WORDS = f"--dataset set --target c --preset frozen --backbone {VIT} --weights vit.pth --image-size 32 --steps 6".split()


@pytest.fixture
def run(train):
    tree(Path("set"))
    small_weights("vit.pth")

    def run(method="unconditional", **flags):
        return train(method, **own("set", preset="frozen", backbone=VIT, weights="vit.pth", image_size=32) | flags)

    return run


@pytest.fixture
def extracted(monkeypatch):
    """The number of images in each pass through the trunk."""
    counts = []
    extract = features.extract

    def counted(embed, split, rows, device):
        counts.append(len(rows))
        return extract(embed, split, rows, device)

    monkeypatch.setattr(features, "extract", counted)
    return counts


def test_the_trunk_gives_the_pooled_features_and_the_first_stages_style():
    trunk = features.load_trunk(features.TrunkSpec(VIT, 32, small_weights("vit.pth"), "", torch.float32))
    x = torch.rand(3, 3, 32, 32)
    first = trunk.network.stages()[0](x).flatten(2)
    expected = torch.cat([trunk.network.embed(x), first.mean(2), (first.var(2, correction=0) + 1e-5).sqrt()], 1)
    torch.testing.assert_close(trunk(x).flatten(1), expected)


@pytest.mark.parametrize("method", KINDS_OF_LOOP)
def test_each_kind_of_loop_predicts_from_images_what_it_scored_on_features(run, method):
    folder = run(method, **(dict(anchors=20, autoencoder_epochs=1) if method in SHALLOW else dict(lr=0.01)))
    labelled = predict.Predictor(folder)("set/c")
    assert 5 * sum(p.label == Path(p.path).parent.name for p in labelled) == result(folder)["target_accuracy"]
    assert not any("blocks" in name for name in weights(folder)) and result(folder)["backbone"] == VIT


def test_a_head_learns_and_is_standardised_on_training_images_alone(run):
    folder = run(steps=60, lr=0.01)
    model = opening.load(folder).model
    trained_on = [line.split(",")[0] for line in (folder / "split.csv").read_text().splitlines() if "train" in line]
    pixels = [picture.pixels for picture in decode([f"set/{path}" for path in trained_on], 32)]
    x = model.head.reader(model.trunk(batches.to_images(torch.tensor(np.stack(pixels)), 32)))
    assert x.mean(0).abs().max() < 1e-3 and float(x.square().mean()) == pytest.approx(1, abs=1e-3)
    assert result(folder)["in_domain_accuracy"] == 100


def test_deep_reads_the_larger_backbone(run, monkeypatch):
    import timm

    monkeypatch.setitem(choosing.NEXT_LARGER, VIT, "test_vit2.r160_in1k")
    torch.save(timm.create_model("test_vit2").state_dict(), "larger.pth")
    folder = run("deep", weights="larger.pth")
    assert result(folder)["backbone"] == opening.load(folder).model.trunk.network.name == "test_vit2.r160_in1k"


def test_the_cache_is_shared_and_never_stale(run, extracted, monkeypatch):
    cold = run(out="cold")
    assert sum(extracted) == 60
    for flags in dict(target="a"), dict(seed=1), dict(method="ciddg"):
        run(**flags)
    assert same_weights(run(), cold) and sum(extracted) == 60
    picture(99).save("set/a/cat/0-0.png")
    run()
    assert sum(extracted) == 61
    run(precision="bfloat16")
    assert sum(extracted) == 121
    small_weights("vit.pth", seed=1)
    run()
    assert sum(extracted) == 181
    path = Path(frozen.__file__)
    monkeypatch.setitem(code_hash.LOADED, path, path.read_bytes() + b"\nEDITED = True\n")
    with monkeypatch.context() as patch:
        patch.setattr("nanodg.runs.registry.checked_hash", lambda *_: "edited")
        run()
    assert sum(extracted) == 241


def test_the_same_bytes_reuse_their_features_and_two_label_files_keep_their_caches(run, extracted, capsys):
    first = run()
    shutil.unpack_archive(shutil.make_archive("images", "zip", "set"), "unzipped")
    Path("unzipped/a/cat/0-0.png").chmod(0o444)
    assert same_weights(run(dataset="unzipped", out="again"), first)
    lines = [f"{path},{path.parts[2]},{path.parts[1]}" for path in sorted(Path("set").rglob("*.png"))]
    for seed in 0, 1:
        capsys.readouterr()
        for name, listed in ("all.csv", lines), ("half.csv", lines[::2]):
            Path(name).write_text("\n".join(["path,class,domain", *listed]))
            run(dataset=name, seed=seed)
    assert sum(extracted) == 60 and "decoding" not in capsys.readouterr().err


def test_a_killed_pass_goes_on_and_a_cut_file_is_made_again(run, extracted, monkeypatch, tmp_path):
    monkeypatch.setattr(batches, "scoring_batch_size", lambda *_: 8)
    expected = run(cache_dir="other", out="straight")
    extract = features.extract

    def killed(*arguments):
        yield next(extract(*arguments))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(features, "extract", killed)
        run(cache_dir="cache")
    extracted.clear()
    assert same_weights(run(cache_dir="cache"), expected) and sum(extracted) == 60 - 8
    for path in Path("cache").rglob("*.features"):
        path.write_bytes(path.read_bytes()[:-4])
    torch.testing.assert_close(weights(run(cache_dir="cache", out="again")), weights(expected), atol=1e-3, rtol=0)
    assert sum(extracted) == 60 - 8 + 1


@pytest.mark.parametrize(
    "flags, reason",
    [
        (dict(augment=["flip"]), "only once"),
        (dict(freeze=0.5), "no block"),
        (dict(weights="none"), "needs pretrained weights"),
        (dict(dataset="digits", target="clean"), "for image files"),
        (dict(method=ROOT / "examples" / "mixstyle.py"), "early feature maps"),
        (dict(method="conditional", domain_net="shared"), "one pixel"),
    ],
)
def test_what_makes_no_sense_is_refused(run, flags, reason):
    with pytest.raises(Error, match=reason):
        run(**flags)
    assert not Path("runs").exists()


def test_other_weights_are_refused_and_moved_ones_can_be_named(run):
    folder = run()
    expected = predict.Predictor(folder)("set/c")
    shutil.move("vit.pth", "moved.pth")
    with pytest.raises(Error, match="(?s)cannot get the weights.*--weights FILE"):
        predict.Predictor(folder)
    small_weights("vit.pth", seed=1)
    with pytest.raises(Error, match="not the file of weights"):
        predict.Predictor(folder)
    assert predict.Predictor(folder, weights="moved.pth")("set/c") == expected


def test_an_edit_to_the_trunk_is_noticed_on_opening(run, monkeypatch):
    folder = run(steps=40, lr=0.01)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"code": "older"}))
    opening.load(folder)
    forward = frozen.Trunk.forward
    monkeypatch.setattr(frozen.Trunk, "forward", lambda trunk, x: forward(trunk, 1 - x))
    with pytest.raises(Error, match="the code has changed"):
        opening.load(folder)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_scoring_and_export_take_images(run, precision, capsys):
    folder = run("conditional", steps=20, lr=0.01, precision=precision)
    evaluate.main([str(folder), "--on", "set/c"])
    assert re.search(rf"\| all +\| +20 \| +{result(folder)['target_accuracy']:.2f}", capsys.readouterr().out)
    predictor = predict.Predictor(folder)
    predictor.export("model.pt2")
    assert b"nanodg." not in b"".join(re.findall(rb'"target": "[^"]*"', Path("model.pt2").read_bytes()))
    x = torch.rand(3, 3, 32, 32)
    torch.testing.assert_close(torch.export.load("model.pt2").module()(x), predictor.model(x).logits, atol=0.05, rtol=0)


def test_the_analyses_take_images(run):
    folder = run("conditional")
    analyze.main([str(folder)])
    assert {"grad-cam.png", "swap.png", "samples.png", "probes.json"} <= {path.name for path in folder.iterdir()}


def test_a_sweep_and_torchrun_give_what_the_command_gives(run):
    on_all_images = [*WORDS, "--validation", 0, "--test", 0]  # as a sweep on a user's own data trains
    python(*TORCHRUN, ROOT / "ciddg.py", *on_all_images, "--out", "two")
    sweep.main([*WORDS, "--methods", "conditional", "ciddg", "--out", "swept"])
    python(ROOT / "ciddg.py", *on_all_images)
    (single,), (swept,), (two,) = (reading.finished(out) for out in ("runs", "swept/set/ciddg", "two"))
    assert same_weights(single, swept)
    torch.testing.assert_close(weights(two), weights(single), atol=2e-3, rtol=0)


def test_quick_stays_the_default_and_lends_its_backbone():
    from helpers import resolve

    quick, cached = resolve(dataset="pacs"), resolve(dataset="pacs", preset="frozen")
    assert settings.Shared.preset == "quick" and (cached.backbone, cached.image_size) == (
        quick.backbone,
        quick.image_size,
    )
