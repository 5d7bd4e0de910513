"""timm's models as backbones. The weights here are random, and the hub is a stand-in."""

import json
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from helpers import KINDS_OF_LOOP, ROOT, build, closing_table, own, resolve, result, tree, weights

from nanodg import Error, analyze, evaluate, predict, settings
from nanodg.backbones import choosing, timm_models
from nanodg.backbones import weights as pretrained
from nanodg.compare import comparison, grouping
from nanodg.reports import published

VIT = "test_vit.r160_in1k"  # timm's own tiny models: six blocks, and patches of 16 pixels
FAMILIES = [VIT, "test_convnext.r160_in1k", "test_efficientnet.r160_in1k", "test_resnet.r160_in1k"]


def reference(name, **options):
    torch.manual_seed(1)
    model = timm.create_model(name, **options).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.ndim == 1:  # so that no norm or residual branch is trivial
            torch.nn.init.uniform_(tensor, 0.2, 1)
    return model


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Returns the list of what was asked for."""
    asked = []

    def download(repository, file):
        asked.append((repository, file))
        safetensors.torch.save_file(reference(repository.removeprefix("timm/")).state_dict(), tmp_path / file)
        return tmp_path / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    return asked


@pytest.mark.parametrize("name", FAMILIES)
def test_the_stages_compute_timms_model_with_its_normalisation(name, hub):
    model = build("conditional", dataset="pacs", backbone=name, image_size=160).train()
    pretrained.load(model, f"timm/{name}")
    filled = pretrained.backbone_parameters(pretrained=True)
    assert hub == [(f"timm/{name}", "model.safetensors")] and model.task.fc.weight not in filled
    plain, x = reference(name), torch.rand(2, 3, 160, 160)
    mean, std = (torch.tensor(plain.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = plain.forward_head(plain.forward_features((x - mean) / std), pre_logits=True)
    out = model(x)
    torch.testing.assert_close(out.features, expected, atol=1e-4, rtol=1e-4)
    (out.features.square().sum() + expected.square().sum()).backward()
    ours, theirs = (next(net.parameters()).grad.flatten() for net in (model.task, plain))
    assert F.cosine_similarity(ours, theirs, 0) > 0.999
    assert [layer.shape for layer in model.films] == [(before.shape[1], 1, 1) for before, _ in out.pairs]


def test_film_follows_each_quarter_of_dinov2_from_the_second():
    with torch.device("meta"):
        model = build("conditional", dataset="pacs")
    assert [len(stage) for stage in model.task.body.stages] == [3, 3, 3, 3]
    assert [layer.shape for layer in model.films] == [(384, 1, 1)] * 3 and model.task.shapes[0] == (384, 82, 1)


@pytest.mark.parametrize("size", [8, 23, 40])
def test_any_image_size_works(size, hub):
    model = build("unconditional", dataset="pacs", backbone=VIT, image_size=size)
    pretrained.load(model, f"timm/{VIT}")
    assert model(torch.rand(2, 3, size, size)).features.isfinite().all()


@pytest.mark.parametrize("method", KINDS_OF_LOOP)
def test_each_kind_of_loop_trains_a_transformer(method, train, hub, tmp_path, monkeypatch):
    monkeypatch.setitem(choosing.NEXT_LARGER, VIT, VIT)
    flags = own(tree(tmp_path / "set"), backbone=VIT, image_size=32, steps=4, freeze=0.5)
    folder = train(method, **flags | ({"rounds": 1} if method == "dctn" else {}))
    start = reference(result(folder)["backbone"]).state_dict()
    saved = {key.partition("body.model.")[2]: value for key, value in weights(folder).items() if "twin" not in key}
    for key in "cls_token", "patch_embed.proj.weight", "blocks.2.mlp.fc2.weight":
        assert torch.equal(saved[key], start[key])
    assert torch.equal(saved["blocks.5.mlp.fc2.weight"], start["blocks.5.mlp.fc2.weight"]) == (method == "svm")


def test_a_run_predicts_exports_and_is_analysed_without_a_download(train, hub, tmp_path):
    root = tree(tmp_path / "set")
    folder = train("conditional", **own(root, backbone=VIT, image_size=40, test=0.4))
    hub.clear()
    predictor = predict.Predictor(folder)
    labelled = predictor(root / "c")
    assert 100 * sum(f"{p.label}" in p.path[-12:] for p in labelled) / 20 == result(folder)["target_accuracy"]
    predictor.export("model.pt2")
    x = torch.rand(3, 3, 40, 40)
    torch.testing.assert_close(torch.export.load("model.pt2").module()(x), predictor.model(x).logits)
    model = predictor.model
    heat = sum(analyze.grad_cam(model.task, lambda x, j=j: model(x).logits[:, j : j + 1], x) for j in (0, 1))
    assert heat.shape == (3, 40, 40) and heat.max() >= 1 and heat.std() > 0.01
    body, small = model.task.body, x[:, :, :32, :32]
    tokens = torch.cat([torch.zeros(3, 1, 64), body.model.patch_embed(small).reshape(3, 4, 64)], 1)
    torch.testing.assert_close(body.patch_grid(tokens), body.model.patch_embed.proj(small))
    analyze.main([str(folder)])
    assert (folder / "swap.png").exists() and hub == []
    again = build("unconditional", dataset="pacs", backbone=VIT, image_size=40)
    pretrained.load(again, str(folder / "model.safetensors"))  # a run's weights can start another
    torch.testing.assert_close(again.body.state_dict(), predictor.model.task.body.state_dict())


def test_freeze_counts_a_resnets_blocks(train, tmp_path):
    model = build("unconditional", dataset="pacs", backbone="resnet18", image_size=32)
    model.freeze(0.5)
    trained = {name.partition(".")[0] for name, p in model.named_parameters() if p.requires_grad}
    assert trained == {"layer3", "layer4", "fc"}
    with pytest.raises(Error, match="--freeze 1 leaves"):
        train("mcd", freeze=1)


def test_the_target_is_scored_once_without_the_oracle(train, monkeypatch):
    with_oracle, score, domains = result(train("unconditional")), evaluate.score, []
    monkeypatch.setattr(
        evaluate, "score", lambda m, split, *rest: domains.append(split and split.d.max()) or score(m, split, *rest)
    )
    folder = train("unconditional", oracle=False)
    assert domains.count(-1) == 1  # only the target's images have the domain -1
    assert result(folder)["target_accuracy"] == with_oracle["target_accuracy"]
    assert result(folder)["oracle_target_accuracy"] is None and "oracle" not in closing_table(folder).split("curves")[0]
    with pytest.raises(Error, match="train with --oracle"):
        comparison.make_tables(grouping.read([folder]), rule="oracle")
    (table,) = comparison.make_tables(grouping.read(["runs"]), rule="oracle")
    assert table.rows["ERM (oracle=False)"] == [None] and "--oracle" in "".join(table.notes)


@pytest.mark.parametrize(
    "flags, backbone, source, size",
    [
        ({}, choosing.DINOV2_SMALL, None, 126),
        (dict(backbone="vit_small_patch14_dinov2"), choosing.DINOV2_SMALL, None, 126),
        (dict(preset="best"), choosing.CLIP_BASE, None, 224),
        (dict(backbone="resnet18"), "resnet18", "timm/resnet18.a1_in1k", 128),
        (dict(preset="best", backbone="resnet50"), "resnet50", "timm/resnet50.a1_in1k", 192),
        (dict(preset="paper"), "resnet50", "timm/resnet50.tv_in1k", 224),
        (dict(preset="paper", method="deep"), "resnet50", "timm/resnet101.tv_in1k", 224),
        (dict(method="deep"), choosing.DINOV2_SMALL, "timm/vit_base_patch14_dinov2.lvd142m", 126),
        (dict(weights="timm/resnet50.tv_in1k"), "resnet50", "timm/resnet50.tv_in1k", 128),
        (dict(backbone="resnet50.tv_in1k"), "resnet50", "timm/resnet50.tv_in1k", 128),
        (dict(weights="timm/convnext_tiny.fb_in1k"), "convnext_tiny.fb_in1k", None, 126),
        (
            dict(backbone="vit_small_patch16_224", weights="timm/vit_small_patch16_224.dino"),
            "vit_small_patch16_224.dino",
            None,
            126,
        ),
        (dict(backbone="eva_large_patch14_196.in22k_ft_in1k"), "eva_large_patch14_196.in22k_ft_in1k", None, 126),
        (dict(backbone="efficientnet_b0.ra_in1k"), "efficientnet_b0.ra_in1k", None, 128),
        (dict(weights="mine.pth"), "resnet18", "mine.pth", 128),
        (dict(weights="torchvision", preset="best"), "resnet50", "torchvision", 192),
        (dict(weights="none"), "resnet18", "none", 128),
    ],
)
def test_what_the_flags_choose(flags, backbone, source, size):
    s = resolve(dataset="pacs", **flags)
    assert (s.backbone, s.weights, s.image_size) == (backbone, source or f"timm/{backbone}", size)


@pytest.mark.parametrize("name, flags", [("pacs", {}), ("best", dict(preset="best"))])
def test_the_commands_for_resnets_give_the_recorded_runs(name, flags):
    flags = flags | dict(domain_net="small", film_lr=0.1, lam=0.05, film_from=1)  # as results/README.md gives them
    lines = [json.loads(line) for line in (ROOT / "results" / "pacs.jsonl").read_text("utf-8").splitlines()]
    then = next(r for r in lines if (r["experiment"], r["method"], r["seed"]) == (name, "conditional", 0))["settings"]
    now = settings.identity(resolve(dataset="pacs", backbone=then.get("backbone", "resnet18"), min_epochs=0, **flags))
    assert json.loads(json.dumps(now)) | {"evaluations": 0} == then | {"evaluations": 0}


def test_timms_weights_for_our_resnets_all_have_imagenets_normalisation():
    names = timm.list_pretrained([f"{resnet}.*" for resnet in choosing.RESNETS])
    ours = [name for name in names if choosing.from_flags(name, None, "quick")["backbone"] in choosing.RESNETS]
    records = [timm.get_pretrained_cfg(name) for name in ours]
    assert len(records) > 30 and {tuple(record.mean) for record in records} == {(0.485, 0.456, 0.406)}


def test_what_cannot_work_is_refused_at_once():
    for name, message in (
        ("vit_smal_patch14_dinov2", "did you mean vit_small_patch14"),
        ("swin_tiny_patch4_window7_224", "cannot cut"),
    ):
        with pytest.raises(Error, match=message):
            resolve(dataset="pacs", backbone=name)
    torch.save(reference("test_resnet").state_dict(), "other.pth")
    with pytest.raises(Error, match="(?s)do not fit test_vit.*leave --weights out"):
        pretrained.load(build("unconditional", dataset="pacs", backbone=VIT), "other.pth")


@pytest.mark.parametrize(
    "name, is_web",
    [
        (choosing.DINOV2_SMALL, True),
        (choosing.CLIP_BASE, True),
        ("convnext_base.clip_laion2b_augreg_ft_in1k", True),
        ("resnet50.fb_swsl_ig1b_ft_in1k", True),
        ("resnet50.a1_in1k", False),
        ("vit_small_patch16_224.dino", False),
        ("convnext_tiny.fb_in22k_ft_in1k", False),
    ],
)
def test_web_pretraining_is_told_from_imagenet(name, is_web):
    s = resolve(dataset="pacs", backbone=name)
    assert published.is_web_pretrained({"settings": settings.identity(s), "backbone": s.backbone}) == is_web


def test_web_pretrained_rows_are_marked_and_never_ranked_with_others(train):
    (plain,) = grouping.read([train("conditional")])
    plain |= dict(dataset="pacs", target="sketch", n_target=3929)
    web = plain | {"settings": plain["settings"] | {"weights": f"timm/{choosing.DINOV2_SMALL}"}}
    first, second = comparison.make_tables([plain, web])
    assert "web" not in first.title and "web-pretrained" in second.title and published.WEB_NOTE in second.notes
    assert published.comparable(plain) and not published.comparable(web)


@pytest.mark.parametrize("flag, prefix", [("backbone", ""), ("weights", "timm/")])
def test_weights_that_were_trained_with_quick_gelu_get_it(flag, prefix):
    s = resolve(dataset="pacs", **{flag: f"{prefix}vit_base_patch16_clip_224.openai"})
    assert (s.backbone, s.weights) == ("vit_base_patch16_clip_quickgelu_224.openai", f"timm/{s.backbone}")
    assert type(timm_models.outline(s.backbone).blocks[0].mlp.act).__name__ == "QuickGELU"
    assert "quickgelu" not in resolve(dataset="pacs", backbone="vit_base_patch16_clip_224.laion2b").backbone


def test_a_distilled_deit_takes_its_own_weights(hub):
    name = "deit_tiny_distilled_patch16_224.fb_in1k"
    model = build("unconditional", dataset="pacs", backbone=name, image_size=224).eval()
    pretrained.load(model, f"timm/{name}")
    plain, x = reference(name), torch.rand(1, 3, 224, 224)
    expected = plain.forward_head(plain.forward_features(model.body.normalise(x)), pre_logits=True)
    torch.testing.assert_close(model(x).features, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["vit_small_patch16_dinov3.lvd1689m", "eva02_tiny_patch14_224.mim_in22k"])
def test_rotary_transformers_are_cut_into_stages(name):
    model = build("conditional", dataset="pacs", backbone=name, image_size=48).eval()
    body = model.task.body
    for tensor in body.model.blocks.parameters():  # so that no residual branch is trivial
        if tensor.ndim == 1:
            torch.nn.init.uniform_(tensor, 0.2, 1)
    x = torch.rand(2, 3, body.size, body.size)
    torch.testing.assert_close(model(x).features, body.model(body.normalise(x)), atol=1e-4, rtol=1e-4)
    assert len(model.films) == 3 and resolve(dataset="pacs", backbone=name).freeze == 0.5


@pytest.mark.parametrize("name", ["test_byobnet.r160_in1k", "test_mambaout", "test_nfnet.r160_in1k"])
def test_any_timm_model_gives_frozen_features(name, train):
    plain = reference(name)
    torch.save(plain.state_dict(), "weights.pth")
    flags = own(tree(Path("set"), n=4), preset="frozen", backbone=name, weights="weights.pth", image_size=64)
    trunk = predict.Predictor(train("conditional", **flags)).model.trunk
    x = torch.rand(2, 3, 64, 64)
    plain.reset_classifier(0)
    expected = plain(trunk.network.body.normalise(x))
    torch.testing.assert_close(trunk(x).flatten(1)[:, : expected.shape[1]], expected, atol=1e-4, rtol=1e-4)


def test_flexivit_is_resampled_as_timm_does_it_except_for_an_older_run():
    name = "flexivit_small.300ep_in1k"
    original = timm.create_model(name).state_dict()
    torch.save(original, "flexi.pth")
    expected = timm.create_model(name, True, pretrained_cfg_overlay={"state_dict": original}, img_size=64).pos_embed
    model = build("unconditional", dataset="pacs", backbone=name, image_size=64)
    for always_bicubic in False, True:
        pretrained.load(model, "flexi.pth", always_bicubic=always_bicubic)
        assert torch.equal(model.body.model.pos_embed, expected) != always_bicubic


def test_metas_own_file_of_dinov2_with_registers_loads():
    name = "vit_small_patch14_reg4_dinov2.lvd142m"
    theirs = timm.create_model(name).state_dict()
    theirs["register_tokens"] = theirs.pop("reg_token")
    theirs["mask_token"] = torch.zeros(1, 384)
    theirs["pos_embed"] = torch.cat([torch.zeros(1, 1, 384), torch.ones_like(theirs["pos_embed"])], 1)
    torch.save(theirs, "meta.pth")
    model = build("unconditional", dataset="pacs", backbone=name, image_size=28)
    pretrained.load(model, "meta.pth")
    torch.testing.assert_close(model.body.model.pos_embed, torch.ones(1, 4, 384))


def test_a_file_of_the_library_transformers_is_named_with_timms_model():
    layers = {
        "embeddings.patch_embeddings.projection.weight": (384, 3, 14, 14),
        "encoder.layer.0.layer_scale1.lambda1": (384,),
    }
    safetensors.torch.save_file({key: torch.zeros(shape) for key, shape in layers.items()}, "theirs.safetensors")
    with pytest.raises(Error, match="library transformers.*--backbone vit_small_patch14_dinov2, and leave"):
        pretrained.load(build("unconditional", dataset="pacs", backbone="resnet18"), "theirs.safetensors")
