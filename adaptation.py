"""Monteiro et al.'s privileged baselines. They see the target's images, without labels, so they adapt to one
known domain and do not generalize to an unseen one. Every table marks them.

    python adaptation.py --dataset rotated-mnist --target 90 --method mcd

G is the feature network, C the number of source domains, L of classes, and B the size of a batch.
"""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanodg import _adversaries, baselines, ciddg, networks, runner, settings

METHODS = ("mcd", "dctn", "m3sda")


@dataclass(frozen=True)
class Settings(settings.Shared):
    strength: float = settings.option(0.5, "m3sda: weight of the moment distance")
    generator_steps: int = settings.option(4, "mcd and m3sda: steps of G on the discrepancy, for each batch")
    rounds: int = settings.option(8, "dctn: rounds of pseudo-labels and alignment", low=1)
    confidence: float = settings.option(0.9, "dctn: the least confidence of a pseudo-label", high=1)


def preset(s: settings.Shared) -> dict[str, Any]:
    """The other baselines' recipe. Monteiro et al. quote these methods on ResNet-101."""
    recipe = settings._shared(baselines.preset(s))
    if s.preset == "paper":
        return recipe | (dict(backbone="resnet101") if s.family != "transformed" else {})
    # A ResNet's moments lie ten times as far apart as a digit net's. In a short run, 0.5 shrinks its features to 0.
    return recipe | (dict(strength=0.005) if s.method == "m3sda" and s.family == "images" else {})


class Model(nn.Module):
    """G and several linear classifiers, whose weighted mean predicts."""

    def __init__(self, s: Settings, classes: int, domains: int) -> None:
        super().__init__()
        self.task = networks.build(s, 0)
        width = networks._top_width(self.task)
        kinds = [networks._Classifier(width, classes) for _ in range(1 if s.method == "dctn" else 2)]
        # The sources' heads start alike. Else G learns other features for each source, which the rest cannot read.
        self.heads = nn.ModuleList(deepcopy(head) for head in kinds for _ in range(1 if s.method == "mcd" else domains))
        self.vote = nn.Buffer(torch.full((len(self.heads),), 1 / len(self.heads)))
        if s.method == "dctn":
            self.critics = nn.ModuleList(ciddg.discriminator(self.task.width, 256, 1) for _ in range(domains))
            self.perplexity = nn.Buffer(torch.zeros(domains))  # each critic's loss, summed over this round

    def each(self, features: Tensor) -> Tensor:
        """(B, heads, L) logits. Each head has its own dropout."""
        return torch.stack([head(self.task.classify(features)) for head in self.heads], 1).float()

    def mix(self, logits: Tensor) -> Tensor:
        """(B, L): the log of the heads' weighted mean probability."""
        return (logits.log_softmax(2) + self.vote.log()[:, None]).logsumexp(1)

    def forward(self, x: Tensor, domain: Tensor | None = None) -> networks.Output:
        features = self.task.embed(x)
        return networks.Output(self.mix(self.each(features)), features)


def build(s: Settings, classes: int, domains: int) -> Model:
    return Model(s, classes, domains)


def _risk(logits: Tensor, y: Tensor, member: Tensor, s: Settings) -> Tensor:
    """(heads,): each head's cross-entropy on its `member` images. logits: (B, heads, L) and member: (B, heads)."""
    labels = y[:, None].expand(member.shape)
    losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none", label_smoothing=s.label_smoothing)
    return _adversaries.domain_means(losses, member)


# mcd: Saito et al. 2018. Two classifiers that agree on the sources learn to disagree on the target.
# G then moves the target to where they agree.


def discrepancy(logits: Tensor) -> Tensor:
    """mean |p_1 - p_2| over images, classes and pairs of heads. logits: (B, 2 pairs, L)."""
    first, second = logits.softmax(2).chunk(2, 1)
    return (first - second).abs().mean()


# m3sda: Peng et al. 2019, the beta variant. All domains, the target too, should have features with equal moments.
# Each source also has a pair of MCD's classifiers.


def moment_distance(features: Tensor, member: Tensor) -> Tensor:
    """The mean over pairs of domains of (|mean_a - mean_b| + |var_a - var_b|) / 2.

    features: (B, width) and member: (B, domains), 1 where an image is in a domain.
    """
    n = member.sum(0)[:, None]
    means = member.T @ features / n
    variances = member.T @ (features - member @ means).square() / (n - 1)
    a, b = torch.triu_indices(len(n), len(n), 1, device=n.device)
    return ((means[a] - means[b]).norm(dim=1) + (variances[a] - variances[b]).norm(dim=1)).mean() / 2


def _discrepancy_game(run: runner.Run[Settings], model: Model) -> None:
    s, moments = run.settings, run.settings.method == "m3sda"
    generator, heads = run.optimiser(model.task.parameters()), run.optimiser(model.heads.parameters())
    embed = run.compile(lambda x: model.task.embed(x).float())
    for x, y, d in run:
        target, y, member = run.unlabelled(), run.whole(y), _adversaries.membership(run, d)
        owners = member.repeat(1, 2) if moments else member.new_ones(len(member), 2)  # MCD pools the sources
        # A: everything learns the sources.
        features = embed(x)
        terms = {"task": 2 * _risk(run.whole(model.each(features)), y, owners, s).mean()}
        if moments:
            both = torch.cat([run.whole(features), run.whole(embed(target))])
            terms["moments"] = moment_distance(both, torch.block_diag(member, member.new_ones(len(member), 1)))
        run.step(terms["task"] + s.strength * terms.get("moments", 0), generator, heads, **terms)
        # B: the classifiers alone raise the discrepancy, and stay right on the sources.
        with torch.no_grad():
            features, seen = embed(x), embed(target)
        gap = discrepancy(model.each(seen))
        run.step(2 * _risk(run.whole(model.each(features)), y, owners, s).mean() - gap, heads, raised=gap)
        # C: G alone lowers it.
        for _ in range(s.generator_steps):
            gap = discrepancy(model.each(embed(target)))
            run.step(gap, generator, lowered=gap)


# dctn: Xu et al. 2018. Each source has a classifier, and a critic that tells it from the target.
# The sources whose critics are most perplexed get the largest vote, and confident votes become labels.


def critic_losses(source: Tensor, target: Tensor, member: Tensor, goals: tuple[float, float] = (0, 1)) -> Tensor:
    """(C,): E_m (D_m - goal)^2 + E_target (D_m - goal)^2. source, target: (B, C) critics' outputs."""
    return _adversaries.domain_means((source - goals[0]).square(), member) + (target - goals[1]).square().mean(0)


def _dctn(run: runner.Run[Settings], model: Model) -> None:
    s = run.settings
    generator, critics = run.optimiser(model.task.parameters()), run.optimiser(model.critics.parameters())
    heads = run.optimiser(model.heads.parameters())
    embed = run.compile(lambda x: model.task.embed(x).float())

    def criticise(features: Tensor) -> Tensor:
        return run.whole(_adversaries._each(model.critics, features)[..., 0].sigmoid())

    def phase(step: int) -> int:
        """Below 0, the first quarter: sources alone. Then each round has three parts: labels, labels, alignment."""
        return (4 * step - run.steps) * s.rounds // run.steps

    for x, y, d in run:
        target, y, member = run.unlabelled(), run.whole(y), _adversaries.membership(run, d)
        features = embed(x)
        task = _risk(run.whole(model.each(features)), y, member, s).sum()
        if phase(run.done) < 0:
            run.step(task, generator, heads, task=task)
        elif phase(run.done) % 3 < 2:
            logits = run.whole(model.each(embed(target)))
            sure, labels = model.mix(logits.detach()).exp().max(1)
            pseudo = _risk(logits, labels, (sure >= s.confidence).float()[:, None].expand_as(member), s).sum()
            run.step(task + pseudo, generator, heads, task=task, pseudo=pseudo)
        else:
            seen = embed(target)
            losses = critic_losses(criticise(features.detach()), criticise(seen.detach()), member)
            run.step(losses.sum(), critics, critics=losses.mean())
            confused = critic_losses(criticise(features), criticise(seen), member, (0.5, 0.5))
            run.step(task + confused.gather(0, losses.argmax()[None])[0] / 2, generator, task=task)
            model.perplexity.add_(losses.detach())
            if phase(run.done + 1) != phase(run.done):
                model.vote.copy_(F.normalize(model.perplexity + 1e-12, 1, 0))
                model.perplexity.zero_()


def train(run: runner.Run[Settings]) -> None:
    s = run.settings
    if s.method != "mcd":
        run.need_domains()
    model = run.setup(build(s, run.classes, run.domains), balanced=s.method != "mcd", adapt=True)
    (_dctn if s.method == "dctn" else _discrepancy_game)(run, model)


if __name__ == "__main__":
    runner.main(__name__)
