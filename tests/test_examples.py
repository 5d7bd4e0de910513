"""The files in examples/. test_processes.py runs the methods under torchrun, and test_live_code.py the backbone."""

import itertools
import math
import re
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, build, same_weights, weights
from test_data import write_mnist
from torch.testing import assert_close

from nanodg import Error, ciddg, conditional, film, runner, supervisor
from nanodg.runs import reading, registry


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    torch.manual_seed(0)
    return lambda name: registry.load(ROOT / "examples" / f"{name}.py")


@pytest.mark.parametrize("name", ["conditional_standalone", "ciddg_standalone"])
def test_a_standalone_file_runs_by_itself(example, name, monkeypatch, capsys):
    text = (ROOT / "examples" / f"{name}.py").read_text("utf-8")
    assert len(text.splitlines()) < 200 and "nanodg" not in text.lower()
    write_mnist(Path("mine/MNIST/raw"))
    monkeypatch.setattr(sys, "argv", [name, "--data-root", "mine", "--steps", "5", "--seed", "1"])
    example(name).main()
    methods = re.findall(r"(\w+):? [\d.]+%", capsys.readouterr().out)
    assert methods == (["ERM", "marginal", "CIDDG"] if "ciddg" in name else ["ERM", "conditional"])


def test_monteiros_equations_are_those_of_the_main_files(example):
    alone = example("conditional_standalone")
    ours, theirs = film.FiLM(alone.Z_WIDTH, (5, 1, 1)), alone.FiLM(5)
    assert_close(theirs.state_dict(), ours.state_dict())
    for parameter in ours.parameters():
        torch.nn.init.normal_(parameter)
    theirs.load_state_dict(ours.state_dict())
    x, z = torch.randn(3, 5, 4, 2), torch.randn(3, alone.Z_WIDTH)
    assert_close(theirs(x, z), ours(x, z))
    pairs = [(x, ours(x, z)), (z, z.square())]
    assert_close(alone.penalty(pairs), film.penalty(pairs))
    terms = *torch.rand(3), 0.3, 0.7
    assert_close(alone.total_loss(*terms), conditional.total_loss(*terms))


def test_lis_equations_are_those_of_the_main_file(example):
    alone = example("ciddg_standalone")
    counts = torch.randint(1, 30, (alone.C, alone.L))
    logits, y, d = torch.randn(17, alone.C), torch.randint(alone.L, (17,)), torch.randint(alone.C, (17,))
    assert_close(alone.beta(counts - 1), ciddg.beta(counts - 1))
    assert_close(alone.conditional_loss(logits, y, d, counts), ciddg.conditional_loss(logits, y, d, counts)[0])
    expected, _ = ciddg.marginal_loss(logits, y, d, counts, ciddg.beta(counts))
    assert_close(alone.marginal_loss(logits, y, d, counts, alone.beta(counts)), expected)
    terms = *torch.rand(3), 0.3
    assert_close(alone.total_loss(*terms), ciddg.total_loss(*terms))
    assert alone.ramp(0.2) == pytest.approx(ciddg.ramp(0.2).item())
    x = torch.randn(4, requires_grad=True)
    assert_close(alone.reverse(x, 0.3), x)
    assert_close(*(torch.autograd.grad(file.reverse(x, 0.3).square().sum(), x) for file in (alone, ciddg)))


def test_mixups_loss_is_the_cross_entropy_with_blended_labels(example):
    logits, y, other = torch.randn(6, 4), torch.randint(4, (6,)), torch.randint(4, (6,))
    expected = 0
    for i in range(6):
        for j in range(4):
            expected -= (0.3 * (y[i] == j) + 0.7 * (other[i] == j)) * logits[i].log_softmax(0)[j] / 6
    assert_close(example("mixup").blended_loss(logits, y, other, 0.3), expected)


def test_mixstyle_gives_each_channel_the_blended_mean_and_spread(example):
    mixstyle = example("mixstyle")
    x, other, lam = torch.randn(3, 2, 4, 5), 2 + 3 * torch.randn(3, 2, 4, 5), torch.rand(3)
    mixed = mixstyle.mix_style(x, mixstyle.style(other), lam)
    for i in range(3):
        for c in range(2):
            gamma = lam[i] * x[i, c].std(correction=0) + (1 - lam[i]) * other[i, c].std(correction=0)
            beta = lam[i] * x[i, c].mean() + (1 - lam[i]) * other[i, c].mean()
            assert_close(
                mixed[i, c], gamma * (x[i, c] - x[i, c].mean()) / x[i, c].std(correction=0) + beta, atol=1e-4, rtol=0
            )
    assert not mixstyle.style(x.requires_grad_()).requires_grad


def test_group_dros_weights_grow_with_the_risks(example):
    q, risks = F.normalize(torch.rand(3), p=1, dim=0), torch.rand(3)
    raised = [q[m].item() * math.exp(0.5 * risks[m]) for m in range(3)]
    assert_close(example("groupdro").raise_weights(q, risks, 0.5), torch.tensor(raised) / sum(raised))


def test_corals_penalty(example):
    sources = [torch.randn(size, 3) for size in (5, 7, 4)]

    def covariance(x, j, k):
        return sum((row[j] - x[:, j].mean()) * (row[k] - x[:, k].mean()) for row in x) / (len(x) - 1)

    expected = 0
    for a, b in itertools.combinations(sources, 2):
        expected += sum((a[:, j].mean() - b[:, j].mean()) ** 2 for j in range(3)) / 3
        expected += sum((covariance(a, j, k) - covariance(b, j, k)) ** 2 for j in range(3) for k in range(3)) / 9
    assert_close(example("coral").penalty(sources), expected / 3)


@pytest.mark.parametrize("name", ["mixup", "mixstyle", "groupdro", "coral", "swad"])
def test_an_example_resumes_to_the_same_weights(example, name, train, monkeypatch):
    path = ROOT / "examples" / f"{name}.py"
    before_batch = supervisor.Supervisor.before_batch

    def stop(run, step):
        before_batch(run, step)
        if step == 3:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(supervisor.Supervisor, "before_batch", stop)
        train(path)
    assert same_weights(train(path), train(path, out="straight"))


def test_the_linear_probe_trains_the_last_layer_alone(example, train):
    start = build("unconditional", dataset="rotated-digits", backbone="digits-small", image_size=12).state_dict()
    end = weights(train(ROOT / "examples" / "linear_probe.py"))
    assert {name for name in end if not torch.equal(end[name], start[name])} == {"fc.weight", "fc.bias"}


def test_the_standalone_loop_trains_film_and_m_domain(example, monkeypatch):
    alone = example("conditional_standalone")
    sources = torch.rand(40, 1, 28, 28), torch.randint(10, (40,)), torch.randint(len(alone.SOURCES), (40,))
    monkeypatch.setattr(alone, "GAMMA", 0.0)  # then only the task loss can move FiLM
    model = alone.train(sources, 4, 0, conditional=True)
    torch.manual_seed(0)
    start = alone.Model(True)
    assert not any(map(torch.equal, model.parameters(), start.parameters()))


def test_the_standalone_loop_trains_the_features_against_the_discriminators(example, monkeypatch):
    alone = example("ciddg_standalone")
    sources = torch.rand(60, 3, 28, 28), torch.arange(60) % alone.L, torch.arange(60) % alone.C

    def features_after(method="CIDDG"):
        return torch.cat([p.flatten() for p in alone.train(sources, 4, 0, method).embed.parameters()])

    plain, against = features_after("ERM"), features_after()
    assert not any(torch.equal(features_after("marginal"), other) for other in (plain, against))
    monkeypatch.setattr(alone, "reverse", lambda x, factor: x.detach())
    assert torch.equal(features_after(), plain) and not torch.equal(against, plain)


def test_the_standalone_sources_have_different_priors(example):
    alone = example("ciddg_standalone")
    write_mnist(Path("mine/MNIST/raw"))
    (_, y, d), _ = alone.make_data("mine")
    assert (d == y % alone.C).float().mean() > 0.8


@pytest.mark.parametrize(
    "losses, checks",
    [
        ([9, 5, 2, 1, 1, 1, 2, 2, 2], range(3, 6)),
        ([9, 1, 1, 1, 2, 1, 2, 2], range(1, 6)),  # one high loss does not end it
        ([9, 1, 1, 1, 1, 2], range(1, 6)),
        ([5, 4, 3, 2, 1], range(4, 5)),
    ],
)
def test_swads_valley(example, losses, checks):
    swad = example("swad")
    assert swad.valley(losses, swad.Settings(optimum_patience=3, overfit_patience=2)) == checks


def test_swad_saves_the_mean_of_every_step_in_the_valley(train, monkeypatch):
    losses, after_each_step, step = iter([9, 1, 1, 5]), [], runner.Run.step

    def recording(run, *args, **terms):
        step(run, *args, **terms)
        after_each_step.append({name: p.detach().clone() for name, p in run.state.model.named_parameters()})

    monkeypatch.setattr(runner.Run, "step", recording)
    monkeypatch.setattr(runner.Run, "validation_loss", lambda run: next(losses))
    saved = weights(train("swad", steps=8, evaluations=1, checks=4, optimum_patience=2, overfit_patience=1))
    for name in after_each_step[0]:
        assert_close(saved[name], torch.stack([one[name] for one in after_each_step[2:6]]).mean(0))


def test_a_method_reads_the_validation_loss_that_the_log_has(train, monkeypatch):
    seen, validation_loss = [], runner.Run.validation_loss
    monkeypatch.setattr(runner.Run, "validation_loss", lambda run: seen.append(validation_loss(run)) or seen[-1])
    folder = train("swad", checks=2)
    assert len(seen) == 2 and seen[0] == reading.read_log(folder)[0]["validation_loss"]
    with pytest.raises(Error, match="give --validation"):
        train("swad", validation=0)
