"""Monteiro et al.'s privileged baselines. They see the target's images, without labels, so they adapt to one
known domain and do not generalize to an unseen one. Every table marks them.

    python adaptation.py --dataset rotated-mnist --target 90 --method mcd

They get conditional.py's backbone, optimiser and budget, not those of their own papers, and have linear classifiers.
In the default run on images, m3sda's weight is 0.005, not 0.5. docs/methods.md lists each method's departures.

G is the feature network, C the number of source domains, L the number of classes, and B the size of a batch.
"""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanodg import baselines, ciddg, conditional, networks, runner, settings

METHODS = ("mcd", "dctn", "m3sda")


class Model(nn.Module):
    """G and several linear classifiers, whose weighted mean predicts.

    mcd has a pair of classifiers, m3sda has a pair for each source, and dctn has one for each source.
    """

    def __init__(self, s: Settings, classes: int, domains: int) -> None:
        super().__init__()
        self.task = networks.build(s, 0)
        width = networks.classifier_width(self.task)
        different_classifiers = 1 if s.method == "dctn" else 2
        copies = 1 if s.method == "mcd" else domains
        self.heads = nn.ModuleList()  # the classifiers; saved runs have them under this name
        for _ in range(different_classifiers):
            # They start alike. Otherwise G learns features for one source that the others cannot read.
            classifier = networks.Classifier(width, classes)
            self.heads.extend(deepcopy(classifier) for _ in range(copies))
        self.vote = nn.Buffer(torch.full((len(self.heads),), 1 / len(self.heads)))
        if s.method == "dctn":
            self.critics = nn.ModuleList(ciddg.discriminator(self.task.width, 256, 1) for _ in range(domains))
            self.perplexity = nn.Buffer(torch.zeros(domains))  # each critic's loss, summed over this round

    def classifier_logits(self, features: Tensor) -> Tensor:
        """(B, classifiers, L). Each classifier has its own dropout."""
        return torch.stack([classifier(self.task.classify(features)) for classifier in self.heads], 1).float()

    def mix(self, logits: Tensor) -> Tensor:
        """(B, L): the log of the classifiers' weighted mean probability."""
        return (logits.log_softmax(2) + self.vote.log()[:, None]).logsumexp(1)

    def forward(self, x: Tensor, domain: Tensor | None = None) -> networks.Output:
        features = self.task.embed(x)
        return networks.Output(self.mix(self.classifier_logits(features)), features)


def classifier_risks(
    logits: Tensor, y: Tensor, member: Tensor, smoothing: float, weights: Tensor | None = None
) -> Tensor:
    """(K,): each of K classifiers' cross-entropy on its own images. logits: (B, K, L) and member: (B, K)."""
    labels = y[:, None].expand(member.shape)
    losses = F.cross_entropy(logits.transpose(1, 2), labels, weights, reduction="none", label_smoothing=smoothing)
    return baselines.domain_means(losses, member)


# mcd: Saito et al. 2018. Two classifiers that agree on the sources learn to disagree on the target.
# G then moves the target to where they agree.


def discrepancy(logits: Tensor) -> Tensor:
    """mean |p_1 - p_2| over images, classes and pairs of classifiers. logits: (B, 2 pairs, L)."""
    first, second = logits.softmax(2).chunk(2, 1)
    return (first - second).abs().mean()


# m3sda: Peng et al. 2019, the beta variant. All domains, the target too, should have features with equal moments.
# Each source also has a pair of MCD's classifiers.


def moment_distance(features: Tensor, member: Tensor) -> Tensor:
    """The mean over pairs of domains of (|mean_a - mean_b| + |var_a - var_b|) / 2.

    features: (B, width) and member: (B, domains), 1 where an image is in a domain.
    """
    sizes = member.sum(0)[:, None]
    means = member.T @ features / sizes
    centred = features - member @ means
    variances = member.T @ centred.square() / (sizes - 1)
    a, b = torch.triu_indices(len(sizes), len(sizes), 1, device=sizes.device)  # every pair of domains
    mean_gaps = (means[a] - means[b]).norm(dim=1)
    variance_gaps = (variances[a] - variances[b]).norm(dim=1)
    return (mean_gaps + variance_gaps).mean() / 2


def train_mcd_or_m3sda(run: runner.Run[Settings], model: Model) -> None:
    s = run.settings
    g_optimiser = run.optimiser(model.task.parameters())
    c_optimiser = run.optimiser(model.heads.parameters())
    embed = run.compile(lambda x: model.task.embed(x).float())

    def source_loss(features: Tensor, y: Tensor, member: Tensor) -> Tensor:
        """CE_1 + CE_2. In mcd both classifiers learn every source; in m3sda each pair learns its own."""
        owners = member.new_ones(len(member), 2) if s.method == "mcd" else member.repeat(1, 2)
        logits = run.whole(model.classifier_logits(features))
        return 2 * classifier_risks(logits, y, owners, s.label_smoothing, run.class_weights).mean()

    for x, y, d in run:
        target = run.unlabelled()
        y = run.whole(y)
        member = baselines.membership(run.whole(d), run.domains)
        # Step A: everything learns the sources.
        features = embed(x)
        task = source_loss(features, y, member)
        if s.method == "mcd":
            run.step(task, g_optimiser, c_optimiser, task=task)
        else:
            all_features = torch.cat([run.whole(features), run.whole(embed(target))])
            all_members = torch.block_diag(member, member.new_ones(len(member), 1))  # the target is one more domain
            moments = moment_distance(all_features, all_members)
            run.step(task + s.strength * moments, g_optimiser, c_optimiser, task=task, moments=moments)
        # Step B: the classifiers alone raise the discrepancy, while they stay right on the sources.
        with torch.no_grad():
            features = embed(x)
            target_features = embed(target)
        gap = discrepancy(model.classifier_logits(target_features))
        run.step(source_loss(features, y, member) - gap, c_optimiser, raised=gap)
        # Step C: G alone lowers the discrepancy.
        for _ in range(s.generator_steps):
            gap = discrepancy(model.classifier_logits(embed(target)))
            run.step(gap, g_optimiser, lowered=gap)


# dctn: Xu et al. 2018. Each source has a classifier, and a critic that tells that source from the target.
# A source whose critic has a high loss is like the target, and gets a large vote. Confident votes become labels.


def critic_losses(source: Tensor, target: Tensor, member: Tensor, goals: tuple[float, float] = (0, 1)) -> Tensor:
    """(C,): E_m (D_m - goals[0])^2 + E_target (D_m - goals[1])^2. source, target: (B, C), the critics' outputs."""
    on_sources = baselines.domain_means((source - goals[0]).square(), member)
    on_target = (target - goals[1]).square().mean(0)
    return on_sources + on_target


def dctn_phase(step: int, steps: int, rounds: int) -> str:
    """The first quarter of training uses the sources alone. The rounds share the rest, and each has three thirds."""
    if 4 * step < steps:
        return "sources"
    return ("pseudo-labels", "pseudo-labels", "alignment")[_thirds_done(step, steps, rounds) % 3]


def _thirds_done(step: int, steps: int, rounds: int) -> int:
    """(step - steps / 4) over the length of a third, which is steps / (4 rounds)."""
    return (4 * step - steps) * rounds // steps


def train_dctn(run: runner.Run[Settings], model: Model) -> None:
    s = run.settings
    g_optimiser = run.optimiser(model.task.parameters())
    critics_optimiser = run.optimiser(model.critics.parameters())
    c_optimiser = run.optimiser(model.heads.parameters())
    embed = run.compile(lambda x: model.task.embed(x).float())

    def criticise(features: Tensor) -> Tensor:
        return run.whole(baselines.apply_each(model.critics, features)[..., 0].sigmoid())

    for x, y, d in run:
        target = run.unlabelled()
        y = run.whole(y)
        member = baselines.membership(run.whole(d), run.domains)
        features = embed(x)
        logits = run.whole(model.classifier_logits(features))
        task = classifier_risks(logits, y, member, s.label_smoothing, run.class_weights).sum()
        phase = dctn_phase(run.done, run.steps, s.rounds)
        if phase == "sources":
            run.step(task, g_optimiser, c_optimiser, task=task)
        elif phase == "pseudo-labels":
            logits = run.whole(model.classifier_logits(embed(target)))
            confidence, labels = model.mix(logits.detach()).exp().max(1)
            confident = (confidence >= s.confidence).float()[:, None].expand_as(member)
            pseudo = classifier_risks(logits, labels, confident, s.label_smoothing).sum()
            run.step(task + pseudo, g_optimiser, c_optimiser, task=task, pseudo=pseudo)
        else:
            target_features = embed(target)
            losses = critic_losses(criticise(features.detach()), criticise(target_features.detach()), member)
            run.step(losses.sum(), critics_optimiser, critics=losses.mean())
            # G learns to leave one critic undecided: the one with the highest loss.
            undecided = critic_losses(criticise(features), criticise(target_features), member, goals=(0.5, 0.5))
            chosen = undecided.gather(0, losses.argmax()[None])[0]  # plain indexing would make a GPU wait
            run.step(task + chosen / 2, g_optimiser, task=task)
            model.perplexity.add_(losses.detach())
            if _thirds_done(run.done + 1, run.steps, s.rounds) > _thirds_done(run.done, run.steps, s.rounds):
                # The round ends.
                model.vote.copy_(F.normalize(model.perplexity + 1e-12, p=1, dim=0))
                model.perplexity.zero_()


def train(run: runner.Run[Settings]) -> None:
    s = run.settings
    uses_domains = s.method != "mcd"
    if uses_domains:
        run.need_domains()
    model = run.setup(build(s, run.classes, run.domains), balanced=uses_domains, adapt=True)
    if s.method == "dctn":
        train_dctn(run, model)
    else:
        train_mcd_or_m3sda(run, model)


def build(s: Settings, classes: int, domains: int) -> Model:
    return Model(s, classes, domains)


# Settings


@dataclass(frozen=True)
class Settings(settings.Shared):
    strength: float = settings.option(0.5, "m3sda: weight of the moment distance")
    generator_steps: int = settings.option(4, "mcd and m3sda: steps of G on the discrepancy, for each batch")
    rounds: int = settings.option(8, "dctn: rounds of pseudo-labels and alignment", low=1)
    confidence: float = settings.option(0.9, "dctn: the least confidence of a pseudo-label", high=1)


def preset(s: settings.Shared) -> dict[str, Any]:
    """The conditional model's recipe, as for the other baselines."""
    recipe = settings.only_shared(conditional.preset(s))
    if s.preset == "paper" and s.family != "transformed":
        recipe["backbone"] = "resnet101"  # as in Monteiro et al.'s Table 4
    if s.preset != "paper" and s.family == "images" and s.method == "m3sda":
        # A ResNet's moments lie ten times as far apart as a digit net's. In a short run, 0.5 shrinks its features to 0.
        recipe["strength"] = 0.005
    return recipe


def ranges(s: Settings) -> settings.Ranges:
    """What `sweep.py --search` draws from."""
    return settings.ranges(s) | {"strength": (s.strength / 10, s.strength * 10), "confidence": (0.5, 0.99)}


def unread(s: Settings) -> list[str]:
    """The settings that a sweep need not vary."""
    by_method = {
        "mcd": ["strength", "rounds", "confidence"],
        "m3sda": ["rounds", "confidence"],
        "dctn": ["strength", "generator_steps"],
    }
    return by_method.get(s.method, [])


if __name__ == "__main__":
    runner.main(__name__)
