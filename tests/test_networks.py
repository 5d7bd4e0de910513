import argparse
import json
import os
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import torchvision
from helpers import build, own, resolve, tree

from nanodg import Error, download, networks, settings
from nanodg.backbones import weights
from nanodg.backbones import weights as pretrained

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def reference(name, classes=1000):
    """torchvision's model, with batch norms that are not the identity."""
    torch.manual_seed(1)
    model = torchvision.models.get_model(name, num_classes=classes).eval()
    for bn in (layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
        for tensor, low, high in (bn.weight, 0.3, 1), (bn.bias, -0.2, 0.2), (bn.running_mean, -0.2, 0.2):
            torch.nn.init.uniform_(tensor, low, high)
        torch.nn.init.uniform_(bn.running_var, 0.5, 2)
    return model


@pytest.mark.parametrize("name, size", [("resnet18", 40), ("resnet50", 40), ("alexnet", 64), ("alexnet-fc6", 64)])
def test_the_fast_path_has_torchvisions_outputs_and_gradients(name, size):
    plain = reference(name.partition("-")[0], 10).double()
    ours = build("unconditional", dataset="pacs", backbone=name, image_size=size).double().eval()
    ours.load_state_dict(plain.state_dict())
    x, y = torch.rand(2, 3, size, size).double(), torch.tensor([1, 7])
    expected = plain((x - MEAN) / STD)
    logits = ours.to(memory_format=torch.channels_last)(x.contiguous(memory_format=torch.channels_last)).logits
    torch.testing.assert_close(logits, expected)
    (F.cross_entropy(logits, y) + F.cross_entropy(expected, y)).backward()
    for a, b in zip(ours.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(a.grad, b.grad)


def test_bfloat16_is_float32_to_rounding():
    model, x = build("unconditional", dataset="pacs", backbone="resnet18", image_size=32), torch.rand(4, 3, 32, 32)
    model.load_state_dict(reference("resnet18", 10).state_dict())
    outcomes = []
    for enabled in False, True:
        with torch.autocast("cpu", torch.bfloat16, enabled):
            logits = model(x).logits
        gradients = torch.autograd.grad(F.cross_entropy(logits.float(), torch.arange(4)), list(model.parameters()))
        outcomes.append((logits.flatten().float(), torch.cat([g.flatten() for g in gradients])))
    assert logits.dtype == torch.bfloat16
    assert all(F.cosine_similarity(a, b, 0) > 0.98 for a, b in zip(*outcomes, strict=True))


def test_statistics_stay_frozen_and_saved_weights_load_into_torchvision(train, tmp_path):
    start = reference("resnet18").state_dict()
    torch.save(start, "start.pth")
    flags = own(tree(tmp_path / "set", n=3), backbone="resnet18", weights="start.pth", steps=2, batch_size=4)
    folder = train("unconditional", **flags)
    saved = safetensors.torch.load_file(folder / "model.safetensors")
    torchvision.models.resnet18(num_classes=2).load_state_dict(saved)
    for name in (name for name in start if not name.startswith("fc.")):
        assert torch.equal(saved[name], start[name]) == name.endswith(("running_mean", "running_var", "tracked"))
    record = json.loads((folder / "config.json").read_text())["weights"]
    assert record["name"] == "start.pth" and len(record["sha256"]) == 64
    os.rename("start.pth", "moved.pth")  # a file counts by its contents
    assert train("unconditional", **flags | {"weights": "moved.pth"}) == folder


def test_both_resnets_get_the_weights_in_any_usual_file():
    start = reference("resnet18").state_dict()
    safetensors.torch.save_file(start, "plain.safetensors")
    torch.save({"state_dict": {f"module.{k}": v for k, v in start.items()}, "epoch": 3}, "wrapped.ckpt")
    for file in "plain.safetensors", "wrapped.ckpt":
        model = build("conditional", dataset="pacs", backbone="resnet18", domain_net="full", image_size=32)
        pretrained.load(model, file)
        filled = pretrained.backbone_parameters(pretrained=True)
        assert all(torch.equal(net.conv1.weight, start["conv1.weight"]) for net in (model.task, model.domain))
        assert model.task.fc.weight not in filled and model.task.bn1.bias in filled


def test_torchvision_means_version_1(monkeypatch):
    monkeypatch.setattr(download, "fetch", lambda urls, path, checksum, flag: (path.name, checksum))
    assert pretrained.locate("torchvision", "resnet50") == ("resnet50-0676ba61.pth", "sha256:0676ba61")


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("exploded",)


@pytest.mark.parametrize(
    "source", ["torchvision", "nobody/nothing", "missing.pth", "bomb.pth", "other.pth", "text.pth"]
)
def test_weights_that_cannot_be_had_stop_the_run(source, monkeypatch, tmp_path):
    import huggingface_hub

    def offline(*_):
        raise ConnectionError("no internet")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    torch.save(Bomb(), "bomb.pth")
    torch.save({"conv1.weight": torch.zeros(3)}, "other.pth")
    (tmp_path / "text.pth").write_text("<html>")
    with pytest.raises(Error, match=f"(?s){source}.*(a file of resnet18 weights|save it again|the file lacks bn1)"):
        pretrained.load(build("unconditional", dataset="pacs", backbone="resnet18", image_size=32), source)
    assert not os.path.exists("exploded")


def test_sizes_that_cannot_work_are_refused():
    with pytest.raises(Error, match="--image-size 28"):
        build("unconditional", dataset="digits", backbone="alexnet")
    with pytest.raises(Error, match="--no-per-element"), torch.device("meta"):
        build("conditional", dataset="pacs", preset="paper", per_element=True)


@pytest.mark.parametrize("name", ["conv1", "relu", "layer4", "layer4.1", "layer4.1.conv2", "layer2.0.bn1", "avgpool"])
def test_hooks_fire_and_change_nothing(name):
    model, x = (
        build("conditional", dataset="pacs", backbone="resnet18", image_size=32).train(),
        torch.rand(2, 3, 32, 32),
    )
    model.task.load_state_dict(reference("resnet18", 10).state_dict())
    expected, seen = model(x).logits, []
    model.task.get_submodule(name).register_forward_hook(lambda layer, inputs, output: seen.append(output))
    logits = model(x).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    assert torch.autograd.grad(logits.sum(), seen[0])[0].any()


def test_weights_load_from_under_any_wrapper():
    state = build("unconditional", dataset="digits").state_dict()
    start = {key: torch.ones_like(value) for key, value in state.items()}

    def under(prefix):
        return {prefix + key: value for key, value in start.items()}

    for content in [
        under("_orig_mod."),
        {"state_dict": under("model.")},
        {"state_dict": under("module.encoder.")},
        {"epoch": 1, "model_state_dict": start},
        {"arch": "digits-small", "module": start},
        {"state_dict": start, "args": argparse.Namespace(lr=0.1)},
        {"model": start, "ema": state},
    ]:
        torch.save(content, "x.pth")
        model = build("unconditional", dataset="digits")
        pretrained.load(model, "x.pth")
        assert (model.layers[0][0].weight == 1).all()
    for content, message in (
        ({"student": start, "teacher": start}, "student., teacher."),
        (model, "digit_nets.ConvNet object"),
    ):
        torch.save(content, "x.pth")
        with pytest.raises(Error, match=f"{message}.*save it again"):
            pretrained.load(model, "x.pth")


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


def test_the_remedies_for_weights_work(train, monkeypatch):
    from helpers import small_weights

    flags = own(tree(Path("set")), backbone="test_vit.r160_in1k", image_size=32, steps=1)
    monkeypatch.setattr(weights, "_from_hub", lambda name: Path("offline").read_bytes())
    with pytest.raises(Error, match="cannot get the weights") as error:
        train("unconditional", **flags)
    (backbone,) = re.findall(r"--backbone (\S+) --weights FILE", str(error.value))
    train("unconditional", **flags | dict(backbone=backbone, weights=small_weights("vit.pth")))
    with pytest.raises(Error, match="do not fit") as error:
        train("unconditional", **flags | dict(backbone="test_vit2.r160_in1k", weights="vit.pth"))
    assert "the file lacks reg_token" in str(error.value)
