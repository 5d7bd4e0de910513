"""Inputs on which a default could give a plausible wrong number. Each test holds the right one."""

import functools
import io
import json
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import ROOT, build, edit, own, picture, resolve, result, tree
from PIL import Image, ImageDraw

from nanodg import Error, analyze, console, evaluate, networks, predict, runner, settings, supervisor
from nanodg.backbones import weights
from nanodg.datasets import decoding, pixel_cache
from nanodg.runs import opening
from nanodg.training import distributed, loading

SITES = ("day", "dusk", "night")


def fill(root, classes, make, sites=SITES, n=12, suffix="png"):
    rng = np.random.default_rng(0)
    for site in sites:
        for name in classes:
            Path(root, site, name).mkdir(parents=True, exist_ok=True)
            for k in range(n):
                make(rng, site, name).save(Path(root, site, name, f"{k}.{suffix}"))
    return Path(root)


def arrow(rng, site, name):
    image = Image.fromarray(rng.normal(190, 10, (32, 32, 3)).clip(0, 255).astype(np.uint8))
    way = 1 if name == "right" else -1
    ImageDraw.Draw(image).polygon([(16 + 10 * way, 16), (16 - 8 * way, 6), (16 - 8 * way, 26)], fill="black")
    return image


def fruit(rng, site, name):
    colour = (200, 170, 40) if name == "ripe" else (130, 200, 40)
    return Image.fromarray(rng.normal(colour, 10, (32, 32, 3)).clip(0, 255).astype(np.uint8))


def thermal(cold, hot, kind=np.uint16):
    def make(rng, site, name):
        return Image.fromarray(rng.normal(cold if name == "cold" else hot, (hot - cold) / 30, (16, 16)).astype(kind))

    return make


def share_right(predictions):
    return np.mean([Path(p.path).parent.name == p.label for p in predictions])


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


def run_the_docs_snippet(path):
    text = (ROOT / "docs" / "running.md").read_text("utf-8")
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL) if "torch.export.load" in block]
    names = {"print": lambda label: names.update(label=label)}
    exec(code.replace("photo.jpg", path).replace("126", "16"), names)
    return names


def test_the_docs_snippet_reads_photos_as_predict_does(train):
    predictor = predict.Predictor(train("unconditional", **own(tree(Path("set")), steps=20)))
    predictor.export("model.pt2")
    tag = Image.Exif()
    tag[274] = 6
    picture(1, 1).transpose(Image.Transpose.ROTATE_90).save("sideways.jpg", exif=tag)
    see_through = picture(2).convert("RGBA")
    see_through.putalpha(Image.linear_gradient("L").resize((16, 16)))
    see_through.save("clear.png")
    picture(3, size=400).save("large.jpg")
    for path in "sideways.jpg", "clear.png", "large.jpg":
        names = run_the_docs_snippet(path)
        assert np.array_equal(np.asarray(names["image"]), next(decoding.decode([path], 16)).pixels)
        assert names["label"] == predictor(path)[0].label


def test_the_docs_snippet_scales_16_bits_as_predict_does(train):
    folder = train("unconditional", **own(fill("set", ("cold", "hot"), thermal(3600, 14400)), "night"))
    predictor = predict.Predictor(folder)
    predictor.export("model.pt2")
    path = "set/night/hot/0.png"
    expected = next(decoding.decode([path], 16, predictor.pixel_range[:2])).pixels
    assert np.abs(np.asarray(run_the_docs_snippet(path)["image"]).astype(int) - expected).max() <= 1


def test_a_context_model_takes_each_site_by_itself(train):
    root = tree(Path("set"))
    predictor = predict.Predictor(train("context", **own(root, steps=20, film_lr=10)))

    def confidences(*inputs, **flags):
        return [p.confidence for p in predictor(*inputs, **flags)]

    apart = confidences("set/a") + confidences("set/b") + confidences("set/c")
    assert confidences("set") == pytest.approx(apart, abs=1e-5)
    assert confidences("set", domain="one") != pytest.approx(apart, abs=1e-5)
    rows = [f"{path},{path.parts[1]}" for path in sorted(root.rglob("*.png"))]
    Path("list.csv").write_text("\n".join(["path,site", *rows]))
    assert confidences("list.csv") == pytest.approx(apart, abs=1e-5)
    for name in "north", "south":
        shutil.copytree("set/a/cat", f"loose/{name}")
    with pytest.raises(Error, match="north.*south may be several.*--domain"):
        predictor("loose")


def test_runs_figures_and_the_cache_are_never_data(train, monkeypatch):
    monkeypatch.chdir(tree(Path("set"), ["a"]) / "a")
    flags = own(".", None, cache_dir="cache")
    folder = train("unconditional", **flags)
    picture(0).save(folder / "samples.png")
    evaluate.main(["runs"])
    predict.main([str(folder), "cat/0-0.png"])
    assert Path("runs/table.png").exists() and train("unconditional", **flags) == folder
    assert len(predict.Predictor(folder)(".")) == 20


def test_the_normalisation_follows_the_weights():
    name = "vit_small_patch16_224"
    flags = dict(dataset="pacs", image_size=16)
    trained = build("unconditional", backbone=f"{name}.dino", **flags)
    torch.save(trained.body.model.state_dict(), "bare.pth")
    safetensors.torch.save_file({f"task.{key}": x for key, x in trained.state_dict().items()}, "ours.safetensors")

    def mean(backbone, source):
        model = build("unconditional", backbone=backbone, weights=source, **flags)
        weights.load(model, source)
        return model.body.mean.flatten().tolist()

    for backbone, source in (f"{name}.dino", "bare.pth"), (name, "ours.safetensors"):
        assert mean(backbone, source) == pytest.approx([0.485, 0.456, 0.406])
    with pytest.raises(Error, match=f"--backbone {name}.TAG.*augreg_in1k.*dino"):
        mean(name, "bare.pth")
    with pytest.raises(Error, match="dino do not fit .*augreg_in1k"):
        mean(f"{name}.augreg_in1k", f"timm/{name}.dino")


@pytest.mark.parametrize("depth", [18, 34, 50, 101, 152])
def test_resnets_of_every_depth_get_torchvisions_weights_under_paper(depth):
    name = f"resnet{depth}"
    assert resolve(dataset="pacs", preset="paper", backbone=name).weights == f"timm/{name}.tv_in1k"
    assert resolve(dataset="pacs", backbone=name, weights="torchvision").backbone == name
    untagged = resolve(dataset="pacs", weights=f"timm/{name}")
    assert (untagged.backbone, untagged.weights) == (name, f"timm/{name}.a1_in1k")


@pytest.mark.parametrize("name", ["resnet18", "resnet34", "resnet10t"])
@pytest.mark.parametrize("source", ["none", "file.pth"])
def test_batch_norm_is_frozen_only_if_it_is_pretrained(name, source):
    model = networks.build(settings.Shared(backbone=name, weights=source, image_size=32), 2).train()
    model(torch.rand(4, 3, 32, 32))
    moved = [bool(x.any()) for key, x in model.state_dict().items() if key.endswith("running_mean")]
    assert set(moved) == {source == "none"}


def test_older_timm_names_and_folders_of_weights():
    assert resolve(dataset="pacs", weights="timm/vit_small_patch16_224_dino").backbone == "vit_small_patch16_224.dino"
    Path("snapshot").mkdir()
    Path("snapshot/model.safetensors").touch()
    with pytest.raises(Error, match="is a folder; give snapshot.model.safetensors"):
        weights.locate("snapshot", "resnet18")


def test_an_edit_to_the_decoding_empties_the_cache(monkeypatch):
    s = resolve(dataset=str(tree(Path("set"))), target="c", image_size=8)
    before = loading.load(s).target.arrays[0].copy()
    to_square = decoding._to_square
    monkeypatch.setattr(decoding, "_to_square", lambda image, *rest: to_square(image.rotate(180), *rest))
    assert Path(decoding.__file__).read_bytes() in pixel_cache.DECODER
    monkeypatch.setattr(pixel_cache, "DECODER", pixel_cache.DECODER + b"an edit")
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


def test_a_stopped_fresh_command_renews_every_target(train, monkeypatch):
    flags = own(tree(Path("set")), None, backbone="digits-small", steps=2, evaluations=1)
    folders = runner.train("unconditional", **flags)
    for folder in folders:
        edit(folder / "result.json", '"resumed_from_step"', '"old": true, "resumed_from_step"')
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(supervisor.Supervisor, "before_batch", lambda run, step: signal.raise_signal(signal.SIGTERM))
        runner.train("unconditional", **flags, fresh=True)
    assert runner.train("unconditional", **flags) == folders and not any("old" in result(f) for f in folders)


def test_a_run_without_its_model_is_trained_again(train, finished):
    folder = finished("unconditional")
    (folder / "model.safetensors").unlink()
    assert predict.Predictor(train("unconditional")).folder == folder


@pytest.mark.parametrize("preset", ["quick", "best"])
def test_every_benchmark_gets_a_whole_pass_unless_a_length_is_given(preset):
    assert resolve(dataset="domainnet", preset=preset).min_epochs == 1
    assert resolve(dataset="domainnet", preset=preset, steps=5).min_epochs == 0


def test_evaluations_use_a_bounded_sample_with_every_class(monkeypatch):
    s = resolve(dataset=str(tree(Path("set"), n=40)), target="c", image_size=8, validation=0.5)
    whole = loading.load(s).validation
    monkeypatch.setattr(loading, "MAX_VALIDATION", 20)
    sample = loading.load(s).validation
    assert len(whole) == 80 and 20 <= len(sample) <= 24 and set(sample.y) == set(sample.d) == {0, 1}


def test_one_slow_step_does_not_throw_the_time_left(monkeypatch):
    monkeypatch.setattr("sys.stderr", io.StringIO())
    with console.progress("training", 200) as bar:
        clock = [bar.start_t]
        bar._time = lambda: clock[0]
        for seconds in [10] * 99 + [110]:
            clock[0] += seconds
            bar.update()
        assert "100/200, 18:20 left" in str(bar)  # 100 steps at the mean of 11 seconds


def test_a_bar_inside_another_writes_plain_lines_to_a_log(capsys):
    with console.progress("training", 2), console.progress("scoring", 5) as inner:
        inner.refresh()
    assert capsys.readouterr().err == "scoring: 0/5, ? left\n"


def test_a_transformers_step_gathers_nothing_but_its_gradients(monkeypatch):
    model = build("unconditional", dataset="pacs", image_size=28).train()
    collectives = []
    monkeypatch.setattr(distributed, "world_size", lambda: 2)
    monkeypatch.setattr(distributed.dist, "all_reduce", lambda x: collectives.append(x.numel()))
    distributed.synchronise_layers(model, 4)
    model(torch.rand(2, 3, 28, 28)).logits.sum().backward()
    distributed.all_reduce_gradients(list(model.parameters()))
    assert collectives == [sum(p.numel() for p in model.parameters())]


# Errors name their cause


@pytest.mark.parametrize("error", [MemoryError(), OSError(12, "Cannot allocate memory"), RuntimeError("out of memory")])
def test_too_little_memory_is_not_called_damage(finished, monkeypatch, error):
    folder = finished("unconditional")
    picture(0).save("x.png")

    def fail(*_):
        raise error

    for module, name in (safetensors.torch, "load_file"), (decoding, "_load"):
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="out of memory"), console.command():
            patch.setattr(module, name, fail)
            predict.main([str(folder), "x.png"])


def test_a_moved_dataset_and_a_benchmarks_name_are_named(train):
    folder = train("unconditional", **own(tree(Path("set"))))
    shutil.move("set", "moved")
    with pytest.raises(Error, match="no folder or label file .*set'; give the path where it is now$"):
        analyze.main([str(folder)])
    with pytest.raises(Error, match="no folder or label file 'pacs'; give the path where it is now$"):
        evaluate.main([str(folder), "--on", "pacs"])


def test_another_tools_result_is_passed_over(finished):
    folder = finished("unconditional")
    Path("runs/tune").mkdir()
    Path("runs/tune/result.json").write_text('{"loss": 1}\n{"loss": 2}')
    assert opening.finished("runs") == [folder]


@pytest.mark.parametrize("flag", ["out", "cache_dir"])
def test_a_file_where_a_folder_belongs(train, flag):
    Path("taken").touch()
    with pytest.raises(Error, match=f"{settings.flag(flag)} needs a folder, and taken is a file"):
        train("unconditional", **{flag: "taken/below"})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_works_where_a_notebook_has_turned_gradients_off(train, mode):
    with mode():
        assert result(train("unconditional"))["selected_step"] > 0 and not torch.is_grad_enabled()
