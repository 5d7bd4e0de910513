"""The deep baselines that never see the target. Each block gives a method's source, its idea and its update.

    python baselines.py --dataset pacs --method irm

adversarial, dann, g2dm and entropy are in _adversaries.py.
C is the number of source domains, and B the size of a batch.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanodg import _adversaries, conditional, networks, runner, settings

METHODS = ("unconditional", "wide", "deep", "adversarial", "dann", "g2dm", "irm", "rex", "entropy")
_STRENGTHS = {"adversarial": 0.2, "dann": 1.0, "g2dm": 0.2, "entropy": 1.0, "irm": 100.0, "rex": 10.0}  # as published


@dataclass(frozen=True)
class Settings(_adversaries.Settings):
    anneal: float = settings.option(0.1, "irm and rex: share of training with a penalty weight of 1 at most", high=1)
    film: bool = settings.option(False, "use the conditional model's architecture, without its domain loss")


def preset(s: settings.Shared) -> dict[str, Any]:
    """Every method gets the conditional model's backbone, augmentation and budget."""
    recipe = settings._shared(conditional.preset(s))
    if s.method in _STRENGTHS:
        recipe["strength"] = _STRENGTHS[s.method]
    if s.preset != "paper":
        # In a short run at a high rate, the published penalties are met by guessing every class alike.
        recipe |= {"irm": dict(strength=1.0), "rex": dict(anneal=0.5)}.get(s.method, {})
        if s.method == "deep" and s.backbone in networks._DEEPER:
            recipe["weights"] = f"timm/{networks._DEEPER[s.backbone]}.a1_in1k"
    elif s.family == "transformed":  # half of the adversarial model's batches go to its domain head
        recipe |= dict(alternate=True, epochs=20.0) if s.method == "adversarial" else {}
    else:  # Monteiro et al., section 6.3.1
        recipe["film"] = s.method in ("adversarial", "irm")
    return recipe


# unconditional: the plain classifier, or ERM. It pools the sources and ignores their labels.
# wide, deep: the same with more capacity, to show what FiLM's extra weights alone would give (Monteiro et al., 6.3.1).


class _Wide(nn.Module):
    """Two backbones side by side, joined before the last layer."""

    def __init__(self, s: Settings, classes: int) -> None:
        super().__init__()
        self.task, self.twin = networks.build(s, 0), networks.build(s, 0)
        self.fc = networks._Classifier(2 * networks._top_width(self.task), classes)

    def forward(self, x: Tensor, domain: Tensor | None = None) -> networks.Output:
        a, b = self.task(x), self.twin(x)  # without a last layer, their `logits` are its input
        return networks.Output(self.fc(torch.cat([a.logits, b.logits], 1)), torch.cat([a.features, b.features], 1))


def _plain(run: runner.Run[Settings], model: nn.Module) -> None:
    s = run.settings
    optimiser = run.optimiser(conditional._groups(run.setup(model), s.lr))
    loss = run.compile(lambda x, y: F.cross_entropy(model(x).logits, y, label_smoothing=s.label_smoothing))
    for x, y, _ in run:
        run.step(loss(x, y), optimiser)


# irm: Arjovsky et al. 2019, IRMv1. One classifier should be the best in every domain at once.
# So no domain's risk should have a slope in a scale on the logits.


def irm_penalty(logits: Tensor, y: Tensor, member: Tensor, smoothing: float = 0.0) -> Tensor:
    """mean_m g_m^2 with g_m = d CE_m(s logits) / ds at s = 1, estimated without bias from two halves of each domain.

    logits: (B, classes); y: (B,); member: (B, C), 1 where an image is in a domain.
    """
    labelled = (1 - smoothing) * logits.gather(1, y[:, None])[:, 0] + smoothing * logits.mean(1)
    slopes = (logits.softmax(1) * logits).sum(1) - labelled
    even = member * (member.cumsum(0) % 2)
    g_even, g_odd = (_adversaries.domain_means(slopes, half) for half in (even, member - even))
    return (g_even * g_odd).mean()


# rex: Krueger et al. 2020, V-REx. A new domain may lie beyond the sources, where their differences in risk grow.
# So the risks should be equal.


def rex_penalty(risks: Tensor) -> Tensor:
    """The variance of the domains' risks. risks: (C,)."""
    return risks.var(correction=0)


def _invariant(run: runner.Run[Settings], model: nn.Module) -> None:
    """mean_m CE_m + weight * penalty. As in DomainBed, the weight jumps after a warm-up and Adam starts again."""
    s = run.settings
    optimiser = run.optimiser(conditional._groups(run.setup(model, balanced=True), s.lr))
    forward, jump = run.compile(model), round(s.anneal * run.steps)
    for x, y, d in run:
        logits, y, member = run.whole(forward(x).logits.float()), run.whole(y), _adversaries.membership(run, d)
        losses = F.cross_entropy(logits, y, reduction="none", label_smoothing=s.label_smoothing)
        risks = _adversaries.domain_means(losses, member)
        penalty = irm_penalty(logits, y, member, s.label_smoothing) if s.method == "irm" else rex_penalty(risks)
        if run.done == jump and s.strength > 1:
            optimiser.state.clear()
        weight = s.strength if run.done >= jump else min(s.strength, 1.0)
        run.step(risks.mean() + weight * penalty, optimiser, task=risks.mean(), penalty=penalty)


def build(s: Settings, classes: int, domains: int) -> nn.Module:
    task: networks.Network | conditional.Model
    if s.method == "wide":
        return _Wide(s, classes)
    if s.film:
        twin = conditional.Settings(method="self-modulated", backbone=s.backbone, image_size=s.image_size)
        task = conditional.build(twin, classes, domains)
    else:
        task = networks.build(s, classes, deeper=s.method == "deep")
    width = task.width if isinstance(task, networks.Network) else task.task.width
    return _adversaries.Model(s, task, width, classes, domains) if s.method in _adversaries.UPDATES else task


def train(run: runner.Run[Settings]) -> None:
    s = run.settings
    if s.method in _STRENGTHS:
        run.need_domains()
    update: Any = _adversaries.UPDATES.get(s.method) or (_invariant if s.method in _STRENGTHS else _plain)
    update(run, build(s, run.classes, run.domains))


if __name__ == "__main__":
    runner.main(__name__)
