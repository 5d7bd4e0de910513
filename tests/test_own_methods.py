"""What the author of a new method may do: copy the model, make an optimiser, or start from a finished run."""

import copy
import json
import signal
from pathlib import Path

import pytest
import torch
from helpers import own, same_weights, small_weights, tree, weights

from nanodg import Error, runner, supervisor

METHOD = """\
import copy

import torch
import torch.nn.functional as F

from nanodg import networks, settings

METHODS = ("mine",)
Settings = settings.Shared
preset = settings.preset


def build(s, classes, domains):
    return networks.build(s, classes)


def train(run):
    model = run.setup(build(run.settings, run.classes, run.domains))
    {before}
    for x, y, _ in run:
        {inside}
        loss = F.cross_entropy(model(x).logits, y)
        run.step(loss, optimiser, task=loss)
"""
VIT = dict(backbone="test_vit.r160_in1k", image_size=16, steps=1)


def method(before="pass", inside="pass"):
    Path("mine.py").write_text(METHOD.format(before=before, inside=inside))
    return "mine.py"


@pytest.mark.parametrize("pretrained", [True, False])
def test_a_copy_learns_at_the_rates_of_its_original(train, monkeypatch, pretrained):
    rates = []
    setup = runner.Run.setup

    def setup_and_copy(run, model, **options):
        model = setup(run, model, **options)
        for network in model, copy.deepcopy(model), copy.deepcopy(copy.deepcopy(model)):
            groups = run.optimiser(network.parameters()).param_groups
            rate_of = {p: group["lr"] for group in groups for p in group["params"]}
            rates.append({name: rate_of.get(p) for name, p in network.named_parameters()})
        return model

    monkeypatch.setattr(runner.Run, "setup", setup_and_copy)
    source = small_weights(Path("vit.pth")) if pretrained else "none"
    train("conditional", **own(tree(Path("set")), **VIT, weights=source, lr=0.001, head_lr=50))
    assert rates[0] == rates[1] == rates[2] and {0.001, 0.05} <= set(rates[0].values())
    assert next(rate for name, rate in rates[2].items() if "blocks.5.mlp" in name) == 0.001


@pytest.mark.parametrize(
    "before, inside",
    [
        ("optimiser = torch.optim.AdamW(model.parameters(), lr=0.01)", "pass"),
        ("optimiser = torch.optim.RMSprop(model.parameters(), lr=0.001, momentum=0.9)", "pass"),
        ("optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, dampening=0.5)", "pass"),
        ("optimiser = None", "optimiser = optimiser or run.optimiser(model.parameters())"),
    ],
)
def test_any_optimiser_resumes_exactly(train, monkeypatch, before, inside):
    file = method(before, inside)
    after_batch = supervisor.Supervisor.after_batch

    def stop_after_three(self):
        if self.done == 2:
            signal.raise_signal(signal.SIGINT)
        after_batch(self)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(supervisor.Supervisor, "after_batch", stop_after_three)
        train(file)
    assert same_weights(train(file), train(file, out="unbroken"))


def test_torchs_adam_follows_the_runs_schedule(train):
    flags = dict(lr=0.01, l2=0, warmup=0.5, schedule="cosine")
    ours = weights(train(method("optimiser = run.optimiser(model.parameters())"), **flags))
    theirs = weights(train(method("optimiser = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)"), **flags))
    torch.testing.assert_close(ours, theirs)


ADAM = "optimiser = torch.optim.Adam(model.parameters())"


@pytest.mark.parametrize(
    "before, inside, message",
    [
        ("optimiser = torch.optim.LBFGS(model.parameters())", "pass", "LBFGS"),
        (f"{ADAM}; torch.optim.lr_scheduler.StepLR(optimiser, 2)", "pass", "--schedule"),
        ("model = copy.deepcopy(model); " + ADAM, "pass", "run.keep"),
        ("pass", ADAM, "a second Adam"),
    ],
)
def test_an_optimiser_that_cannot_be_resumed_is_refused(train, before, inside, message):
    with pytest.raises(Error, match=message):
        train(method(before, inside))


def test_a_runs_weights_keep_their_last_layer_for_the_same_classes(train, capsys):
    first = train("erm", **own(tree(Path("set")), steps=3))
    start = dict(weights=str(first / "model.safetensors"), lr=1e-12, steps=1)
    torch.testing.assert_close(weights(train("erm", **own(Path("set"), **start, seed=1))), weights(first))
    in_ciddg = weights(train("ciddg", **own(Path("set"), **start, seed=1)))
    torch.testing.assert_close({name: in_ciddg[f"task.{name}"] for name in weights(first)}, weights(first))
    capsys.readouterr()

    other = train("erm", **own(tree(Path("other"), classes=("cow", "hen")), **start, seed=1))
    assert "the last layer is new" in capsys.readouterr().err
    assert json.loads((other / "config.json").read_text())["classes"] == ["cow", "hen"]
    changed = [name for name, x in weights(other).items() if not torch.allclose(x, weights(first)[name])]
    assert sorted(changed) == ["fc.bias", "fc.weight"]


def test_weights_that_do_not_fit_show_the_names_that_differ(train):
    tensors = torch.load(small_weights(Path("vit.pth")))
    torch.save({name.replace(".mlp.", ".ffn."): x for name, x in tensors.items()}, "renamed.pth")
    with pytest.raises(Error, match=r"the file lacks blocks\.0\.mlp.*only the file has blocks\.0\.ffn"):
        train("erm", **own(tree(Path("set")), **VIT, weights="renamed.pth"))
