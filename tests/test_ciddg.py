import copy
import json
import math
import runpy
from itertools import combinations

import numpy as np
import pytest
import recorder
import torch
import torch.nn.functional as F
from helpers import ROOT, build, edit, load, own, resolve, result, tree, weights

from nanodg import Error, adversary, ciddg, data, runner
from nanodg.reports import overview
from nanodg.runs import opening, reading

C, L = 3, 4


def sample(seed, n=30):
    """Unequal cells; class 3 is missing from domain 0."""
    torch.manual_seed(seed)
    y, d = torch.randint(L, (n,)), torch.arange(n) % C
    y[(d == 0) & (y == 3)] = 0
    return y, d, torch.bincount(d * L + y, minlength=C * L).view(C, L)


def equation_13(log_p, y, d, j):
    cells = [[i for i in range(len(y)) if y[i] == j and d[i] == m] for m in range(C)]
    return sum(sum((d[i] == n) * log_p[i][n] for i in cell for n in range(C)) / len(cell) for cell in cells if cell)


def equation_14(log_p, y, d, normalise=True):
    total = 0
    for m in range(C):
        members = [i for i in range(len(y)) if d[i] == m]
        for i in members:
            beta = len(members) / (L * sum(y[k] == y[i] for k in members)) if normalise else 1
            total = total + sum(beta * (d[i] == n) * log_p[i][n] for n in range(C)) / len(members)
    return total


@pytest.mark.parametrize("seed", range(3))
def test_equations_12_to_14(seed):
    (y, d, counts), logits = sample(seed), torch.randn(30, C)
    for m in range(C):
        for j in range(L):
            expected = counts[m].sum() / (L * counts[m, j]) if counts[m, j] else 0
            assert ciddg.beta(counts)[m, j] == pytest.approx(float(expected))
    log_p = logits.log_softmax(1)
    l_con = ciddg.conditional_loss(logits, y, d, counts)[0]
    l_norm = ciddg.marginal_loss(logits, y, d, counts, ciddg.beta(counts))[0]
    torch.testing.assert_close(l_con, -sum(equation_13(log_p, y, d, j) for j in range(L)))
    torch.testing.assert_close(l_norm, -equation_14(log_p, y, d))
    torch.testing.assert_close(l_con, L * l_norm)  # as it must be when all heads are the same


def test_minibatches_average_to_the_whole():
    (y, d, counts), logits = sample(0, n=9), torch.randn(9, C)

    def losses(rows):
        batch = logits[rows], y[rows], d[rows], counts
        return torch.stack([ciddg.conditional_loss(*batch)[0], ciddg.marginal_loss(*batch, ciddg.beta(counts))[0]])

    estimates = torch.stack([losses(list(rows)) for rows in combinations(range(9), 3)])
    torch.testing.assert_close(estimates.mean(0), losses(list(range(9))))


def one_head(heads, j, x):
    (w0, w1, w2), (b0, b1, b2) = heads.weights, heads.biases
    return ((x @ w0[j] + b0[j, 0]).relu() @ w1[j] + b1[j, 0]).relu() @ w2[j] + b2[j, 0]


@pytest.mark.parametrize("method", ciddg.METHODS)
def test_one_step_is_equation_17(method):
    flags = dict(dataset="rotated-digits", backbone="digits-small", image_size=8, lam=0.3, ramp=False, head_width=8)
    model, (y, d, counts), x, rate = build(method, L, C, **flags), sample(0), torch.rand(30, 3, 8, 8), 0.1
    before = copy.deepcopy(model)
    ciddg.objective(model, x, y, d, counts, torch.tensor(0.0), resolve(method, **flags))[0].backward()
    torch.optim.SGD(model.parameters(), rate).step()

    out, domains = before(x), 0  # the paper's log-likelihoods, with no reversal
    l_cla = F.cross_entropy(out.logits, y)
    if method in ("ciddg", "deep-conditional"):
        for j in range(L):
            domains += equation_13(one_head(before.conditional, j, out.features).log_softmax(1), y, d, j)
    if method in ("ciddg", "deep-normalized", "deep-domain"):
        domains += equation_14(before.marginal(out.features).log_softmax(1), y, d, method != "deep-domain")
    for (name, old), new in zip(before.named_parameters(), model.parameters(), strict=True):
        group = "c" if name.startswith("task.fc") else "f" if name.startswith("task") else "d or p"
        descend = {"f": l_cla + 0.3 * domains, "c": l_cla, "d or p": -0.3 * domains}[group]
        torch.testing.assert_close(new, old - rate * torch.autograd.grad(descend, old, retain_graph=True)[0])


@pytest.mark.parametrize("method", [method for method in ciddg.METHODS if method != "deep-all"])
def test_the_default_update_against_the_papers_sums(method):
    """The discriminators climb the log-likelihoods without lambda. The features descend them, with it and the ramp."""
    run = recorder.Recorder(method, done=0, progress=0.1, lam=0.3)
    model, out, y, d = run.model, run.model(recorder.X), recorder.Y, recorder.D
    features, likelihood, terms = recorder.as_read(out.features, True), 0, 0
    if method in ("ciddg", "deep-conditional"):
        terms += L * C
        for j in range(L):
            likelihood += equation_13(one_head(model.conditional, j, features).log_softmax(1), y, d, j)
    if method != "deep-conditional":
        terms += C
        likelihood += equation_14(model.marginal(features).log_softmax(1), y, d, method != "deep-domain")
    heads = {head: -likelihood / terms for head in (model.conditional, model.marginal) if head is not None}
    l_cla = F.cross_entropy(out.logits, y)
    run.expect(heads, heads, {model.task: l_cla + 0.3 * recorder.ganin(0.1) * likelihood})
    with pytest.raises(AssertionError):  # the adversary's part of the gradient is large enough to be missed
        run.expect(heads, heads, {model.task: l_cla})


def test_an_image_visits_only_its_own_head():
    heads = ciddg.Heads(L, (5, 8, 8, C))
    heads(torch.randn(3, 5), torch.tensor([1, 3, 1])).sum().backward()
    assert [bool(g.any()) for g in heads.weights[0].grad] == [False, True, False, True]


@pytest.mark.parametrize("equal", [False, True])
def test_proposition_1_and_theorem_1(equal):
    """T(x) has three values. The best discriminator is P^m / sum_m P^m, and the game's value C JSD - C log C."""
    table = torch.tensor([[1, 2, 3], [2, 4, 6], [1, 2, 3]] if equal else [[1, 2, 3], [6, 4, 2], [1, 4, 1]])
    d, t = torch.cartesian_prod(torch.arange(C), torch.arange(3)).repeat_interleave(table.flatten(), 0).T
    logits = torch.zeros(3, C, requires_grad=True)
    optimiser = torch.optim.SGD([logits], 1.0)
    for _ in range(400):
        optimiser.zero_grad()
        loss = ciddg.conditional_loss(logits[t], torch.zeros_like(d), d, table.sum(1, keepdim=True))[0]
        loss.backward()
        optimiser.step()
    p = table / table.sum(1, keepdim=True)
    torch.testing.assert_close(logits.softmax(1), (p / p.sum(0)).T, atol=1e-4, rtol=0)
    jsd = (p * (p / p.mean(0)).log()).sum().item() / C
    assert -loss.item() == pytest.approx(C * jsd - C * math.log(C), abs=1e-5) and (jsd < 1e-6) == equal


def test_strength_gives_every_variant_the_same_weight_at_chance():
    y, d = torch.arange(12) % L, torch.arange(12) % C
    for method in ciddg.METHODS[2:] + ("ciddg",):
        flags = dict(dataset="rotated-digits", backbone="digits-small", strength=2.0)
        model = build(method, L, C, **flags)
        for p in model.parameters():
            torch.nn.init.zeros_(p)
        batch = torch.rand(12, 3, 28, 28), y, d, torch.full((C, L), 5), torch.tensor(0.5)
        loss = ciddg.objective(model, *batch, resolve(method, **flags))[0]
        assert loss.item() == pytest.approx(math.log(L) + 2 * math.log(C))


def test_ramp_is_ganins():
    for p in 0, 0.1, 1:
        assert ciddg.ramp(torch.tensor(p)).item() == pytest.approx(2 / (1 + math.exp(-10 * p)) - 1)


def test_deep_all_is_unconditional(train):
    plain, deep_all = (weights(train(method, backbone="digits-pooled")) for method in ("unconditional", "deep-all"))
    assert len(plain) == len(deep_all) and all(torch.equal(plain[name], deep_all[f"task.{name}"]) for name in plain)


def test_missing_classes_and_chance(train, tmp_path):
    tree(tmp_path / "set", "ac", ("cat", "dog", "eel"))
    tree(tmp_path / "set", "b", ("cat", "eel"), seed=1)
    tree(tmp_path / "set", "c", ("fox",), seed=2)
    folder = train("ciddg", **own(tmp_path / "set", batch_size=2, steps=30))
    row = reading.read_log(folder)[-1]
    assert row["conditional_chance"] == [50, 100, 50, None] and row["marginal_chance"] == 60
    assert row["conditional_accuracy"][3] is None and 0 <= row["marginal_accuracy"] <= 100
    assert all(t.isfinite().all() for t in weights(folder).values())


def test_one_source_is_an_error(train):
    with pytest.raises(Error, match="needs two source domains"):
        train("ciddg", exclude=["0", "30"])


@pytest.mark.parametrize("dataset, layers, split", [("pacs", 6, (0, 0)), ("vlcs", 3, (0.3, 0))])
def test_paper_preset_reverses_at_the_named_layer(dataset, layers, split):
    s = resolve("ciddg", dataset=dataset, preset="paper")
    with torch.device("meta"):
        model = ciddg.build(s, 7, 3)
    assert model.task.cut == layers and (s.validation, s.test) == split  # after the ReLU of FC7, or of FC6
    assert [tuple(w.shape) for w in model.conditional.weights] == [(7, 4096, 1024), (7, 1024, 1024), (7, 1024, 3)]


def test_paper_presets_train(train, tmp_path):
    flags = dict(preset="paper", steps=1, batch_size=2, head_width=16, weights="none")
    folder = train("ciddg", **own(tree(tmp_path / "set", n=2), **flags, backbone="alexnet", image_size=64))
    assert result(folder)["in_domain_accuracy"] is None and result(folder)["n_target"] == 4
    folder = train("ciddg", **flags, backbone="digits-li", image_size=16)
    assert json.loads((folder / "config.json").read_text())["settings"]["optimiser"] == "sgd"


@pytest.mark.parametrize("dataset", ["domainnet", "my/images"])
@pytest.mark.parametrize(
    "classes, flags, width",
    [
        (345, dict(preset="paper"), 32),
        (345, dict(backbone="resnet18"), 32),
        (65, dict(preset="paper"), 173),
        (65, dict(backbone="resnet18"), 128),
        (10, dict(preset="paper"), 1024),
        (345, dict(preset="paper", head_width=128), 128),
    ],
)
def test_many_classes_get_narrow_heads_unless_a_width_is_given(dataset, classes, flags, width):
    with torch.device("meta"):
        model = build("ciddg", classes, dataset=dataset, **flags)
    assert model.conditional.weights[1].shape == (classes, width, width) and model.marginal[0].out_features == width


def test_heads_that_are_too_large_are_refused():
    with pytest.raises(Error, match="--head-width"):
        build("ciddg", 345, dataset="digits", head_width=4096)


@pytest.mark.parametrize("dataset", [name for name in data.DIGIT_SETS if name.endswith("digits")])
def test_prior_shift_has_one_meaning_on_every_digit_set(dataset):
    level, shifted, whole = (load(dataset, None, prior_shift=p) for p in (0, 0.8, 1))
    sources, classes = len(level.domains), np.arange(10)
    assert torch.equal(level.counts.sum(0), shifted.counts.sum(0))  # the pooled prior stays
    strays = [1 - splits.counts[classes % sources, classes].sum() / len(splits.train) for splits in (level, shifted)]
    assert strays[1] / strays[0] == pytest.approx(0.2, abs=0.04)
    assert all((part.d == part.y % sources).all() for part in (whole.train, whole.validation, whole.test))
    assert np.array_equal(level.target.arrays[0], shifted.target.arrays[0])


def test_no_shift_moves_no_image():
    by_source = [np.array([4, 0, 2]), np.array([], int), np.array([3, 1])]
    kept = data.shift_priors(by_source, np.arange(5), 0, np.random.default_rng(0))
    assert [own.tolist() for own in kept] == [own.tolist() for own in by_source]


def test_the_table_before_training_shows_the_priors():
    splits = load("painted-digits", None, prior_shift=1)
    rows = [line.split("|") for line in overview.of_data(splits, None).splitlines()[2:5]]
    for m, row in enumerate(rows):
        priors = [int(word) for word in row[-2].split()]
        assert [share > 0 for share in priors] == [j % 3 == m for j in range(10)] and 98 <= sum(priors) <= 102


def test_heads_keep_no_copy_of_their_weights_for_each_image():
    heads, saved = ciddg.Heads(7, (256, 128, 3)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        heads(torch.randn(64, 256, requires_grad=True), torch.randint(7, (64,)))
    assert max(saved) == heads.weights[0].numel()


def test_the_memory_holds_the_last_four_batches():
    memory = adversary.Memory(2, 3)
    for step in range(7):
        features, y, d = memory.add(
            step, torch.full((2, 3), float(step)), torch.full((2,), step), torch.full((2,), -step)
        )
        assert sorted(y.tolist()) == sorted(2 * list(range(max(step - 3, 0), step + 1)))
        assert torch.equal(features[:, 0].long(), y) and torch.equal(d, -y)


def test_quick_takes_turns_and_paper_takes_one_step(train, monkeypatch):
    steps, step = [], runner.Run.step

    def record(run, loss, optimiser, **terms):
        names = {p: name.partition(".")[0] for name, p in run.state.model.named_parameters()}
        groups = optimiser.param_groups
        steps.append((sorted({names[p] for group in groups for p in group["params"]}), groups[0]["lr"]))
        step(run, loss, optimiser, **terms)

    monkeypatch.setattr(runner.Run, "step", record)
    saved = weights(train("ciddg", steps=3))
    assert [parts for parts, _ in steps] == 3 * [["conditional", "marginal"], ["conditional", "marginal"], ["task"]]
    assert {lr for parts, lr in steps if parts != ["task"]} == {3e-3} and not any("features" in name for name in saved)
    steps.clear()
    train("ciddg", steps=2, preset="paper", head_width=8)
    assert [parts for parts, _ in steps] == 2 * [["conditional", "marginal", "task"]]


def test_ciddg_beats_the_plain_classifier_on_painted_digits_in_as_many_steps(train):
    flags = dict(dataset="painted-digits", target=None, backbone="digits-dense", image_size=20, steps=400)
    flags |= dict(batch_size=32, evaluations=1)
    plain, ours = result(train("unconditional", **flags)), result(train("ciddg", strength=1.5, **flags))
    assert plain["in_domain_accuracy"] > 88 and ours["target_accuracy"] > plain["target_accuracy"] + 15


def test_the_adversary_bounds_large_features_and_never_magnifies_small_ones():
    x = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(adversary.normalise(1e4 * x).std(1, correction=0), torch.ones(4))
    small = (1e-3 * x).requires_grad_()
    (gradient,) = torch.autograd.grad(adversary.normalise(small), small, x.flip(0))
    assert gradient.norm() <= x.norm()


def test_full_weight_changes_the_discriminators_gradient_and_not_the_networks():
    flags = dict(dataset="rotated-digits", backbone="digits-small", image_size=8, lam=0.02)
    model = build("ciddg", L, C, **flags)
    y, d, counts = sample(0)
    x = torch.rand(len(y), 3, 8, 8)
    gradients = []
    batch = model, x, y, d, counts, torch.tensor(0.3), resolve("ciddg", **flags)
    example = runpy.run_path(str(ROOT / "examples" / "ciddg_full_weight.py"))
    for loss in ciddg.objective(*batch)[0], example["loss_of"](*batch):
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    for (name, _), by_eq_17, full in zip(model.named_parameters(), *gradients, strict=True):
        torch.testing.assert_close(by_eq_17, full if name.startswith("task") else 0.02 * full)


def test_clockwise_is_the_other_way_round():
    upright = load("rotated-digits", "0").target.read(np.arange(5))
    for clockwise, quarter_turns in (False, 1), (True, -1):
        turned = load("rotated-digits", "90", clockwise=clockwise).target.read(np.arange(5))
        torch.testing.assert_close(turned, upright.rot90(quarter_turns, (1, 2)))
    with pytest.raises(Error, match="--clockwise is for the rotated"):
        resolve(dataset="mnist", clockwise=True)


def test_a_run_that_recorded_full_weight_still_opens(train):
    folder = train("ciddg")
    expected = opening.load(folder).model.state_dict()
    edit(folder / "config.json", '"ramp":', '"full_weight": true, "ramp":')
    torch.testing.assert_close(opening.load(folder).model.state_dict(), expected)
    assert result(train(ROOT / "examples" / "ciddg_full_weight.py"))["method"] == "ciddg"
