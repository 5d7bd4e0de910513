import json
import shlex
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from helpers import build, load, own, picture, resolve, result, tree, weights

from nanodg import Error, conditional, console, film, networks, predict, runner, sweep
from nanodg.runs import opening, reading
from nanodg.training import batches


@pytest.mark.parametrize("shape, scale, offset", [*product([(3, 1, 1), (3, 2, 4)], [True, False], [True, False])])
def test_film_is_equation_4(shape, scale, offset):
    torch.manual_seed(0)
    layer, x, z = film.FiLM(5, shape, scale, offset), torch.randn(2, 3, 2, 4), torch.randn(2, 5)
    assert torch.equal(layer(x, z), x)
    for p in layer.parameters():
        torch.nn.init.normal_(p)
    out = layer(x, z)
    for b, c, i, j in product(*map(range, x.shape)):
        k = c if shape[1] == 1 else c * 8 + i * 4 + j
        gamma = layer.scale.weight[k] @ z[b] + layer.scale.bias[k] if scale else 1
        beta = layer.offset.weight[k] @ z[b] + layer.offset.bias[k] if offset else 0
        torch.testing.assert_close(out[b, c, i, j], gamma * x[b, c, i, j] + beta)


def test_penalty_is_equation_7():
    torch.manual_seed(0)
    pairs = [(torch.randn(shape), torch.randn(shape)) for shape in [(2, 3, 2, 2), (2, 5, 1, 1)]]
    errors = [sum((a - b) ** 2 for a, b in zip(x.flatten(), y.flatten(), strict=True)) / x.numel() for x, y in pairs]
    torch.testing.assert_close(film.penalty(pairs), sum(errors) / 2)


def test_objective_is_equation_8_and_smooths_only_the_task():
    torch.manual_seed(0)
    logits, domains, y, d = torch.randn(4, 5), torch.randn(4, 3), torch.tensor([0, 4, 2, 2]), torch.tensor([2, 1, 0, 0])
    out = networks.Output(logits, logits, None, domains, [(torch.zeros(2), torch.full((2,), 3.0))])
    task = -sum((0.8 * (j == y[i]) + 0.2 / 5) * logits[i].softmax(0)[j].log() for i in range(4) for j in range(5)) / 4
    domain = -sum(domains[i].softmax(0)[d[i]].log() for i in range(4)) / 4
    s = conditional.Settings(lam=0.3, gamma=0.5, label_smoothing=0.2)
    torch.testing.assert_close(conditional.objective(out, y, d, s)[0], 0.7 * task + 0.3 * domain + 0.5 * 9)
    torch.testing.assert_close(conditional.objective(out._replace(domain_logits=None), y, d, s)[0], task + 0.5 * 9)


@pytest.mark.parametrize("net", ["full", "small", "shared"])
def test_a_new_conditional_resnet_is_its_backbone(net):
    model, x = (
        build("conditional", dataset="pacs", backbone="resnet18", domain_net=net, image_size=32, film_from=1),
        torch.rand(2, 3, 32, 32),
    )
    out = model(x)
    assert torch.equal(out.logits, model.task(x).logits) and film.penalty(out.pairs) == 0
    assert out.domain_logits.shape == (2, 3) and len(out.pairs) == 4


@pytest.mark.parametrize("net", ["full", "small", "shared"])
def test_the_task_loss_alone_trains_m_domain(net):
    model = build("self-modulated", dataset="digits", domain_net=net)
    torch.nn.init.normal_(model.films[0].scale.weight)
    out = model(torch.rand(2, 3, 28, 28))
    F.cross_entropy(out.logits, torch.tensor([1, 2])).backward()
    assert out.domain_logits is None and all(p.grad.any() for p in model.domain.parameters())


@pytest.mark.parametrize(
    "method, count", [("unconditional", 162_590), ("conditional", 369_035_354), ("embedding", 6_231_262)]
)
def test_parameter_counts_of_the_authors_notebook(method, count):
    with torch.device("meta"):
        model = build(method, domains=4, dataset="mnist", preset="paper")
    assert sum(p.numel() for p in model.parameters()) == count


def test_the_authors_film_starts_as_a_truncated_normal():
    layer = build("embedding", dataset="mnist", preset="paper").films[0].scale
    assert not layer.bias.any() and layer.weight.abs().max() <= 2 / 128**0.5
    assert layer.weight.std().item() == pytest.approx(0.8796 / 128**0.5, rel=0.01)


@pytest.mark.parametrize(
    "dataset, column",
    [
        ("pacs", (100, 32, 3e-5, 0.6, 0.9, 3e-4, 0.05, 1e-10, 0.05, 200)),
        ("domainnet", (50, 32, 3e-5, 0.25, 0.99, 7e-4, 0.2, 9e-9, 3e-5, 200)),
    ],
)
def test_paper_preset_is_table_12(dataset, column):
    s = resolve(dataset=dataset, preset="paper")
    assert (s.epochs, s.batch_size, s.lr, s.beta1, s.beta2, s.l2, s.label_smoothing, s.gamma, s.lam, s.clip) == column
    with torch.device("meta"):
        model = conditional.build(s, 7, 3)
    assert [layer.shape[0] for layer in model.films] == [256, 512, 1024, 2048]
    assert (model.task.name, model.domain.name, s.weights) == ("resnet50", "resnet50", "timm/resnet50.tv_in1k")


def test_l2_skips_film(train):
    flags = dict(steps=1, optimiser="sgd", lr=0.1, head_lr=1, warmup=0)
    plain, decayed = (weights(train("conditional", l2=l2, **flags)) for l2 in (0, 0.5))
    start = build("conditional", dataset="rotated-digits", backbone="digits-small", image_size=12).state_dict()
    for name in plain:
        torch.testing.assert_close(plain[name] - decayed[name], 0.05 * start[name] * (not name.startswith("films")))


def test_ablations(train):
    for method, absent in ("no-scale", ".scale."), ("no-offset", ".offset."), ("self-modulated", "domain.fc"):
        assert not [name for name in weights(train(method)) if absent in name]
        assert [name for name in weights(train("conditional")) if absent in name]
    embedding = result(train("embedding"))
    assert embedding["target_accuracy"] is None and embedding["in_domain_accuracy"] is not None


def test_it_learns_digits_and_their_domains(train):
    figures = result(train("conditional", dataset="digits", target="clean", steps=150, batch_size=50))
    assert figures["in_domain_accuracy"] > 70 and figures["domain_accuracy"] > 80 and figures["target_accuracy"] > 50


def test_conditioning_beats_the_plain_classifier_where_the_domain_tells_how_to_read(train):
    """One site swaps the two classes' stripes, and only its tint shows that."""
    for m, site in enumerate("ab"):
        for j, name in enumerate(("cat", "dog")):
            Path("set", site, name).mkdir(parents=True)
            for k in range(60):
                picture([m, j, k], j ^ m, m).save(f"set/{site}/{name}/{k}.png")
    # The network is linear, so it cannot weigh the stripe by the tint unless FiLM does.
    Path("linear.py").write_text("from torch import nn\ndef stages():\n    return nn.Sequential(nn.Conv2d(3, 8, 16))")
    for j, name in enumerate(("cat", "dog")):  # the unseen site is like b, in a paler tint
        Path("set", "c", name).mkdir(parents=True)
        for k in range(20):
            picture([2, j, k], j ^ 1, 1).point(lambda value: 0.9 * value + 10).save(f"set/c/{name}/{k}.png")
    flags = own("set", backbone="linear.py", steps=200, lr=3e-3, augment="none", oracle=False)
    plain = result(train("unconditional", **flags))["target_accuracy"]
    ours = result(train("conditional", film_lr=1, lam=0.5, **flags))["target_accuracy"]
    assert plain < 80 and ours > 95


def test_context_is_the_mean_over_a_domains_images():
    z, d = torch.randn(7, 3), torch.tensor([2, 0, 2, 2, 1, 0, 2])
    torch.testing.assert_close(conditional.context(z, d), torch.stack([z[d == m].mean(0) for m in d]))


@pytest.mark.parametrize("net", ["small", "shared"])
def test_neither_order_nor_labels_change_what_context_predicts(train, tmp_path, monkeypatch, net):
    root = tree(tmp_path / "set")
    folder = train("context", **own(root, domain_net=net, steps=10))
    monkeypatch.setattr(batches, "scoring_batch_size", lambda *_: 3)  # so a batch in class order has one class
    model, files = predict.Predictor(folder), sorted(root.glob("c/*/*.png"))
    torch.manual_seed(0)
    torch.nn.init.normal_(model.model.films[0].offset.weight, std=0.1)  # so that z matters after so short a run

    def cat(predictions):
        return torch.tensor([p.probabilities["cat"] for p in predictions], dtype=torch.float64).logit()

    together = cat(model(files))
    close = dict(atol=1e-4, rtol=0)
    torch.testing.assert_close(cat(model(files[::-1])).flip(0), together, **close)
    assert not torch.allclose(cat(model(files[:16])), together[:16], **close)  # the set does matter

    target, cpu = load(root, "c", image_size=16).target, torch.device("cpu")
    for labels in target.y, target.y[::-1].copy():
        target.y = labels
        with torch.no_grad():
            logits = torch.cat([out.logits for _, out in batches.outputs(model.model, target, np.arange(20), cpu)])
        torch.testing.assert_close((logits[:, 0] - logits[:, 1]).double(), together, **close)
    assert result(folder)["sees_target"]
    with pytest.raises(Error, match="export another method"):
        model.export("x.pt2")


@pytest.mark.parametrize("dataset", ["mnist", "rotated-mnist", "circle-mnist"])
def test_the_full_domain_net_is_wider_than_the_small_one(dataset):
    full, small = (build("conditional", dataset=dataset, domain_net=net).domain for net in ("full", "small"))
    assert full.shapes[0][0] == 16 and small.shapes[0][0] == 8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_autocast_does_not_round_film_away(dtype):
    layer, x = film.FiLM(4, (3, 1, 1)), torch.ones(2, 3, 2, 2)
    torch.nn.init.constant_(layer.scale.bias, 1.001)
    with torch.autocast("cpu", dtype):
        out = layer(x, torch.ones(2, 4, dtype=dtype))
        assert layer(x.to(dtype), torch.ones(2, 4)).dtype == dtype  # a 16-bit network stays in 16 bits
    assert torch.equal(out, x * 1.001)


def test_film_from_leaves_the_earlier_stages_alone():
    flags = dict(dataset="pacs", backbone="resnet18", image_size=32)
    model, x = build("conditional", film_from=3, **flags).eval(), torch.rand(2, 3, 32, 32)
    assert [layer.shape[0] for layer in model.films] == [256, 512]
    for layer in model.films:
        torch.nn.init.constant_(layer.offset.bias, 0.5)
    first, second, third, fourth = model.task.stages()
    torch.testing.assert_close(model(x).features, model.task.pool(fourth(third(second(first(x))) + 0.5) + 0.5))
    with pytest.raises(Error, match="--film-from is 5.*from 1 to 4"):
        build("conditional", film_from=5, **flags)


def test_by_default_no_gradient_passes_through_the_frozen_blocks():
    model = build("conditional", dataset="pacs", image_size=28)
    model.task.freeze(resolve(dataset="pacs").freeze)
    before, after = model(torch.rand(2, 3, 28, 28)).pairs[0]
    assert after.requires_grad and not before.requires_grad


@pytest.mark.parametrize("batch_size", [1, 8])
def test_standardising_does_not_depend_on_the_scale_or_on_the_batch(batch_size):
    torch.manual_seed(0)
    x, layer = 3 + 1e-3 * torch.randn(400, 5), networks.Standardise(5)
    for batch in x.split(batch_size):
        layer(batch)
    torch.testing.assert_close(layer.eval()(x), (x - x.mean(0)) / x.std(0), atol=0.15, rtol=0)


def test_constant_has_conditionals_film_layers_and_one_learnt_z(train):
    control, model = (build(method, dataset="pacs", image_size=28) for method in ("constant", "conditional"))
    assert [p.shape for p in control.films.parameters()] == [p.shape for p in model.films.parameters()]
    out = control(torch.rand(3, 3, 28, 28))
    assert (out.z == out.z[0]).all() and out.domain_logits is None
    start = build("constant", dataset="rotated-digits", backbone="digits-small", image_size=12).domain.weight
    assert not torch.equal(weights(train("constant"))["domain.weight"], start)


def test_omega_is_logged_without_the_penalty(train):
    assert reading.read_log(train("conditional", gamma=0))[-1]["omega"] > 0


def test_the_default_recipe_conditions_a_pretrained_transformer(real):
    for domain, label in product(["cartoon", "photo", "sketch"], ["dog", "horse"]):
        Path("set", domain, label).mkdir(parents=True)
        for k, file in enumerate(sorted(next(real.glob(f"[Pp][Aa][Cc][Ss]/**/{domain}/{label}")).iterdir())[:60]):
            shutil.copy(file, Path("set", domain, label, f"{k}{file.suffix}"))
    flags = dict(dataset="set", target="none", image_size=42, steps=40, test=0.3, evaluations=1, look_alikes="keep")
    (folder,) = runner.train("conditional", device="cpu", precision="bfloat16", **flags)
    assert result(folder)["domain_accuracy"] > 75  # chance is 33
    model, test = predict.Predictor(folder, "cpu").model, load("set", "", image_size=42).test
    x = batches.to_images(test.read(np.arange(len(test))), 42)
    with torch.no_grad():
        out = model(x)
        moved = (model(x, z=out.z.flip(0)).logits - out.logits).abs().mean()
    assert moved > 2e-3 and reading.read_log(folder)[-1]["omega"] > 1e-5


def test_a_run_with_a_layer_norm_in_m_domain_keeps_it(train):
    folder = train("conditional", domain_net="shared")
    model = opening.load(folder).model
    model.domain.hidden[0] = torch.nn.LayerNorm(32)  # as before 0.6
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    (folder / "result.json").write_text(json.dumps(result(folder) | {"model_sha256": None}))
    x = torch.rand(2, 3, 12, 12)
    assert torch.equal(opening.load(folder).model(x).z, model(x).z)


def test_the_command_ends_with_a_sweep_that_adds_erm_to_its_runs(capsys, monkeypatch):
    monkeypatch.setattr(console.sys, "orig_argv", ["python"])
    flags = "--dataset rotated-digits --steps 12 --backbone digits-small --image-size 12 --evaluations 1 --device cpu"
    shown = []
    monkeypatch.setattr(console.tqdm, "set_postfix_str", lambda bar, text, refresh: shown.append(text))
    runner.main(conditional.__name__, flags.split())
    lines = capsys.readouterr().out.splitlines()
    assert "until the last target is done" in shown[10] and "last target" not in shown[-1]
    assert [line[:4] for line in lines[-4:]] == ["run:"] * 4 and not any("--preset paper" in line for line in lines)
    sweep.main(shlex.split(lines[-5])[2:])
    assert len(reading.finished("runs")) == 8 and len(reading.finished("runs/rotated-digits/unconditional")) == 4
