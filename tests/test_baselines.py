"""Each method's defining property, and each one's real update against its formulas."""

from itertools import combinations
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import build, own, resolve, result, tree, weights
from recorder import MEMBER, TARGET, D, Recorder, X, Y, as_read, ganin

from nanodg import Error, adaptation, baselines, conditional

# With extra steps the tests take the first batch, when the memory holds no other, but with the ramp half way up.
with_and_without_extra_steps = pytest.mark.parametrize("extra", [0, 2])


def risks(logits):
    return torch.stack([F.cross_entropy(logits[m == D], Y[m == D]) for m in range(3)])


def test_wide_is_two_backbones_and_deep_the_next_one():
    flags = dict(dataset="pacs", backbone="resnet18", image_size=32)
    wide, x = build("wide", **flags), torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(wide(x).logits, wide.fc(torch.cat([wide.task.embed(x), wide.twin.embed(x)], 1)))
    with torch.device("meta"):
        assert build("deep", **flags).name == "resnet50"
        assert build("deep", dataset="pacs", preset="paper").name == "resnet101"
    assert resolve("deep", **flags).weights == "timm/resnet50.a1_in1k"
    assert resolve("deep", dataset="pacs", backbone="resnet50").weights == "timm/resnet101.a1_in1k"
    plain, deep = (build(method, dataset="digits").modules() for method in ("unconditional", "deep"))
    assert [sum(isinstance(layer, torch.nn.Conv2d) for layer in model) for model in (plain, deep)] == [2, 4]


def test_paper_presets_keep_film_for_adversarial_and_irm():
    for method, has in ("adversarial", True), ("irm", True), ("rex", False), ("unconditional", False):
        with torch.device("meta"):
            model = build(method, dataset="pacs", preset="paper")
        assert any(isinstance(part, conditional.Model) and not part.predicts_domain for part in model.modules()) == has
    assert [resolve(m, preset="paper").strength for m in ("irm", "rex")] == [100, 10]
    s = resolve("adversarial", dataset="mnist", preset="paper")
    assert (s.epochs, s.alternate, s.lr, s.film) == (20, True, 0.01, False)


@pytest.mark.parametrize("method", ["adversarial", "irm"])
def test_film_baselines_train(train, method):
    assert any(t.any() for name, t in weights(train(method, film=True)).items() if name.endswith("scale.weight"))


@with_and_without_extra_steps
def test_adversarial(extra):
    run = Recorder("adversarial", 0, discriminator_steps=extra)
    model, out = run.model, run.model(X)
    logits = model.domain(as_read(out.features, extra))
    torch.testing.assert_close(out.domain_logits, logits)
    uniform = -sum(logits.softmax(1)[:, m].log().mean() for m in range(3)) / 3
    head, network = F.cross_entropy(logits, D), F.cross_entropy(out.logits, Y) + 0.2 * uniform
    run.expect(*[{model.domain: head}] * (extra + 1), {model.task: network})
    for done, part in (0, "domain"), (1, "task"):
        run = Recorder("adversarial", done, alternate=True)
        assert [set(update) for update in run.updates] == [set(getattr(run.model, part).parameters())]


@with_and_without_extra_steps
@pytest.mark.parametrize("strength", [0, 1])
def test_dann(strength, extra):
    run = Recorder("dann", 0, progress=0.1, strength=strength, discriminator_steps=extra)
    model, out = run.model, run.model(X)
    domain = F.cross_entropy(model.domain(as_read(out.features, extra)), D)
    network = F.cross_entropy(out.logits, Y) - strength * ganin(0.1) * domain
    run.expect(*[{model.domain: domain}] * extra, {model.domain: domain, model.task: network})


@with_and_without_extra_steps
def test_g2dm(extra):
    run = Recorder("g2dm", 0, discriminator_steps=extra)
    model, out = run.model, run.model(X)
    guesses = [head(as_read(out.features, extra))[:, 0].sigmoid() for head in model.domain]
    true, flipped = ([F.binary_cross_entropy(guesses[m], t[:, m]) for m in range(3)] for t in (MEMBER, 1 - MEMBER))
    volume = sum((2.5 * max(flipped).detach() - loss).log() for loss in flipped) / 3
    network = 0.8 * F.cross_entropy(out.logits, Y) - 0.2 * volume
    run.expect(*[{model.domain: sum(true) / 3}] * (extra + 1), {model.task: network})


def test_g2dm_raises_every_loss_and_never_trains_its_projections(train):
    losses = torch.tensor([0.2, 1.0, 0.7], requires_grad=True)
    assert (torch.autograd.grad(baselines.hypervolume(losses), losses)[0] > 0).all()
    start = build("g2dm", dataset="rotated-digits", backbone="digits-small", image_size=12).domain[0].projection
    assert torch.equal(weights(train("g2dm"))["domain.0.projection"], start)


@pytest.mark.parametrize("done, weight", [(9, 1), (10, 100)])
def test_irm(done, weight):
    run = Recorder("irm", done, label_smoothing=0.2, strength=100)
    logits, scale = run.model(X).logits, torch.ones((), requires_grad=True)

    def slope(rows):
        loss = F.cross_entropy(scale * logits[rows], Y[rows], label_smoothing=0.2)
        return torch.autograd.grad(loss, scale, create_graph=True)[0]

    penalty = sum(slope([m, m + 6]) * slope([m + 3, m + 9]) for m in range(3)) / 3
    run.expect({run.model: F.cross_entropy(logits, Y, label_smoothing=0.2) + weight * penalty})


@pytest.mark.parametrize("done, weight", [(49, 1), (50, 10)])
def test_rex(done, weight):
    assert baselines.rex_penalty(torch.tensor([1.0, 3.0])) == 1 and baselines.rex_penalty(torch.ones(3)) == 0
    run = Recorder("rex", done)
    each = risks(run.model(X).logits)
    run.expect({run.model: each.mean() + weight * (each - each.mean()).square().mean()})


@with_and_without_extra_steps
@pytest.mark.parametrize("progress, k", [(0.05, 0.01), (0.5, 1)])
def test_entropy(progress, k, extra):
    run = Recorder("entropy", 0, progress, discriminator_steps=extra)
    model, out = run.model, run.model(X)
    features = as_read(out.features, extra)

    def balanced(heads, others=False):
        total = 0
        for m, head in enumerate(heads):
            cells = [((m == D) != others) & (j == Y) for j in range(4)]
            losses = [F.cross_entropy(head(features[cell]), Y[cell]) for cell in cells if cell.any()]
            total += sum(losses) / len(losses) / 3
        return total

    domain, probes = F.cross_entropy(model.domain(features), D), balanced(model.probes)
    pull = -0.1 * domain - 0.001 * probes + 0.05 * balanced(model.stabilisers, others=True)
    second = {model.domain: domain, model.probes: probes, model.task: F.cross_entropy(out.logits, Y) + k * pull}
    run.expect(*[{model.domain: domain}] * extra, {model.stabilisers: balanced(model.stabilisers)}, second)


def gap(model, pairs):
    p = [head(model.task.embed(TARGET)).softmax(1) for head in model.heads]
    return sum((p[k] - p[k + pairs]).abs().mean() for k in range(pairs)) / pairs


def test_mcd():
    run = Recorder("mcd")
    model = run.model
    task, d = sum(F.cross_entropy(head(model.task.embed(X)), Y) for head in model.heads), gap(model, 1)
    run.expect({model.task: task, model.heads: task}, {model.heads: task - d}, *[{model.task: d}] * 4)
    opposite = 99 * torch.eye(4)[None, :2]
    assert adaptation.discrepancy(opposite) == pytest.approx(2 / 4) and adaptation.discrepancy(0 * opposite) == 0


def test_m3sda():
    run = Recorder("m3sda", generator_steps=1)
    model, features = run.model, run.model.task.embed(X)
    task = sum(risks(head(features))[k % 3] for k, head in enumerate(model.heads)) / 3
    pairs = combinations([*(features[m == D] for m in range(3)), model.task.embed(TARGET)], 2)
    moments = sum((a.mean(0) - b.mean(0)).norm() + (a.var(0) - b.var(0)).norm() for a, b in pairs) / 12
    first = task + 0.5 * moments
    run.expect(
        {model.task: first, model.heads: first}, {model.heads: task - gap(model, 3)}, {model.task: gap(model, 3)}
    )


@pytest.mark.parametrize("method, groups", [("mcd", [0, 1]), ("dctn", [0, 0, 0]), ("m3sda", [0, 0, 0, 3, 3, 3])])
def test_heads_start_alike_across_sources_and_apart_within_a_pair(method, groups):
    heads = adaptation.build(resolve(method, dataset="rotated-digits"), 10, 3).heads
    assert [[torch.equal(a.weight, b.weight) for b in heads].index(True) for a in heads] == groups
    assert len([*heads.parameters()]) == 2 * len(groups)


def test_equal_batches_have_no_moment_distance_and_a_finite_gradient():
    x, member = (
        torch.tensor([[1.0, 2], [3, 6], [3, 6], [1, 2]], requires_grad=True),
        torch.eye(2).repeat_interleave(2, 0),
    )
    distance = adaptation.moment_distance(x, member)
    assert distance == 0 and torch.autograd.grad(distance, x)[0].isfinite().all()


@pytest.mark.parametrize("done, confidence", [(0, 0.0), (25, 0.0), (25, 1.0), (99, 0.9)])
def test_dctn(done, confidence):
    run = Recorder("dctn", done, confidence=confidence)
    model, source, target = run.model, run.model.task.embed(X), run.model.task.embed(TARGET)
    loss = sum(risks(head(source))[m] for m, head in enumerate(model.heads))
    if done < 99:
        if done and confidence < 1:  # at 1, no image gets a pseudo-label
            labels = sum(head(target).softmax(1) for head in model.heads).argmax(1)
            loss = loss + sum(F.cross_entropy(head(target), labels) for head in model.heads)
        run.expect({model.task: loss, model.heads: loss})
        return
    outputs = [(c(source[m == D]).sigmoid(), c(target).sigmoid()) for m, c in enumerate(model.critics)]
    critics = torch.stack([(s**2).mean() + ((t - 1) ** 2).mean() for s, t in outputs])
    confusion = sum(((part - 0.5) ** 2).mean() for part in outputs[critics.argmax()]) / 2
    run.expect({model.critics: critics.sum()}, {model.task: loss + confusion})
    torch.testing.assert_close(model.vote, critics.detach() / critics.sum().item())


def test_dctn_votes_for_the_source_that_is_like_the_target(train, tmp_path):
    tree(tmp_path / "set", "ab")
    tree(tmp_path / "set", "c", seed=1)  # tinted as a is
    flags = own(tmp_path / "set", steps=80, rounds=1, validation=0, augment=["none"], average=0)
    folder = train("dctn", **flags)
    vote = weights(folder)["vote"]
    assert vote.sum().item() == pytest.approx(1) and vote[0] > vote[1] and result(folder)["sees_target"]


def test_the_recorder_can_fail():
    run = Recorder("rex")
    with pytest.raises(AssertionError):
        run.expect({run.model: risks(run.model(X).logits).mean()})


@pytest.mark.parametrize("flags", [dict(dataset="mnist"), dict(dataset="pacs"), dict(dataset="mnist", preset="paper")])
def test_film_is_the_conditional_models_architecture(flags):
    with torch.device("meta"):
        ours, theirs = build("irm", film=True, **flags), build("self-modulated", **flags)
    assert {k: v.shape for k, v in ours.state_dict().items()} == {k: v.shape for k, v in theirs.state_dict().items()}
    for method in "wide", "deep":
        with pytest.raises(Error, match="leave --film out"):
            resolve(method, film=True, **flags)


@pytest.mark.parametrize("dataset, share", [("pacs", 5.0), ("mnist", 1.0)])
def test_film_learns_at_the_conditional_models_rate(dataset, share):
    s = resolve("irm", dataset=dataset, film=True)
    run = SimpleNamespace(settings=s, optimiser=list)
    _, films = baselines._optimiser(run, torch.nn.Linear(1, 1))
    assert films["lr"] == share * s.lr and resolve("conditional", dataset=dataset).film_lr == share


def test_only_paper_has_the_single_step():
    assert [resolve(method).discriminator_steps for method in ("dann", "g2dm", "entropy", "ciddg")] == [2] * 4
    assert {resolve(method, preset="paper").discriminator_steps for method in ("dann", "g2dm", "ciddg")} == {0}
