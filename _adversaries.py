"""The baselines of baselines.py that remove the domain with an adversary: adversarial, dann, g2dm and entropy.

C is the number of source domains, L of classes, and B the size of a batch.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanodg import _console, ciddg, conditional, networks, runner, settings


@dataclass(frozen=True)
class Settings(settings.Shared):
    strength: float = settings.option(0.0, "weight of the method's own term (default: from the preset)")
    head_width: int = settings.option(256, "width of the discriminators' hidden layers", low=1, high=2**14)
    alternate: bool = settings.option(False, "adversarial: give the two players a batch each in turn")


def membership(run: runner.Run[Any], d: Tensor) -> Tensor:
    """(B, C): 1 where an image is in a domain, over all processes."""
    return (run.whole(d)[:, None] == torch.arange(run.domains, device=d.device)).float()


def domain_means(values: Tensor, member: Tensor) -> Tensor:
    """values: (B,) or (B, C). Returns (C,): the mean over each domain's images, weighted by `member`."""
    return (values.view(len(member), -1) * member).sum(0) / member.sum(0).clamp(min=1e-12)


class _Projected(nn.Module):
    """G2DM's discriminator. Its fixed random projection keeps it from winning too easily."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.projection = nn.Buffer(F.normalize(torch.randn(features, width), dim=0))
        self.layers = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.5), nn.Linear(width, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x @ self.projection)


class Model(nn.Module):
    def __init__(self, s: Settings, task: nn.Module, width: int, classes: int, domains: int) -> None:
        super().__init__()
        self.task, self.linear = task, s.method == "adversarial"
        self.domain: Any
        if s.method == "g2dm":
            self.domain = nn.ModuleList(_Projected(width, s.head_width) for _ in range(domains))
        else:
            self.domain = (
                nn.Linear(width, domains) if self.linear else ciddg.discriminator(width, s.head_width, domains)
            )
        if s.method == "entropy":
            self.stabilisers = nn.ModuleList(ciddg.discriminator(width, s.head_width, classes) for _ in range(domains))
            self.probes = nn.ModuleList(ciddg.discriminator(width, s.head_width, classes) for _ in range(domains))
        if s.backbone == "digits-monteiro":
            networks._truncated_normal(self.domain)

    def forward(self, x: Tensor, domain: Tensor | None = None) -> networks.Output:
        out: networks.Output = self.task(x)
        return out._replace(domain_logits=self.domain(out.features)) if self.linear else out


def _each(heads: nn.ModuleList, features: Tensor) -> Tensor:
    """(B, C, outputs): every domain's head on every image."""
    return torch.stack([head(features) for head in heads], 1).float()


def _task(run: runner.Run[Settings], model: Model) -> Any:
    """The task loss and the features of a batch."""

    def forward(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        logits, features, *_ = model.task(x)
        return F.cross_entropy(logits, y, label_smoothing=run.settings.label_smoothing), features.float()

    return run.compile(forward)


def _game(run: runner.Run[Settings], guess: Tensor, d: Tensor) -> dict[str, Tensor]:
    """The discriminator's accuracy, beside that of always naming the largest source."""
    chance = 1 / run.domains if run._balanced else run.counts.sum(1).max() / run.counts.sum()
    accuracy = 100 * (guess.argmax(1) == d).float().mean()
    return {"discriminator_accuracy": accuracy, "discriminator_chance": torch.full_like(accuracy, 100) * chance}


# adversarial: Monteiro et al. 2021, section 5. A linear head learns to name the domain from the features.
# The network learns to leave it undecided.


def confusion(logits: Tensor) -> Tensor:
    """The cross-entropy from the uniform distribution, as in the authors' code. logits: (B, C)."""
    return -logits.log_softmax(1).mean()


def adversarial(run: runner.Run[Settings], model: Model) -> None:
    s, forward = run.settings, _task(run, run.setup(model))
    network, head = run.optimiser(conditional._groups(model.task, s.lr)), run.optimiser(model.domain.parameters())
    for x, y, d in run:
        task, features = forward(x, y)
        if not s.alternate or run.done % 2 == 0:
            guess = model.domain(features.detach())
            domain = F.cross_entropy(guess, d)
            run.step(domain, head, domain=domain, **_game(run, guess, d))
        if not s.alternate or run.done % 2 == 1:
            undecided = confusion(model.domain(features))
            run.step(task + s.strength * undecided, network, task=task, confusion=undecided)


# dann: Ganin et al. 2016. A discriminator lowers its domain loss.
# The features get that gradient reversed, and so raise it.


def dann(run: runner.Run[Settings], model: Model) -> None:
    s, forward = run.settings, _task(run, run.setup(model))
    optimiser = run.optimiser(conditional._groups(model, s.lr))
    for x, y, d in run:
        task, features = forward(x, y)
        guess = model.domain(ciddg.reverse(features, s.strength * ciddg.ramp(run.progress)))
        domain = F.cross_entropy(guess, d)
        run.step(task + domain, optimiser, task=task, domain=domain, **_game(run, guess, d))


# g2dm: Albuquerque et al. 2019. Each source has a discriminator that tells it from the rest.
# The network learns to make them all wrong, and attends most to the one that it fools least.


def hypervolume(losses: Tensor, slack: float = 2.5) -> Tensor:
    """-mean_m log(eta - loss_m), where eta is a constant: slack times the largest loss. losses: (C,)."""
    return -(slack * losses.max().detach() + 1e-8 - losses).log().mean()


def g2dm(run: runner.Run[Settings], model: Model) -> None:
    s = run.settings
    if s.strength >= 1:
        raise _console.Error("g2dm weighs the task by 1 less --strength; give a number below 1")
    forward = _task(run, run.setup(model, balanced=True))
    network, heads = run.optimiser(conditional._groups(model.task, s.lr)), run.optimiser(model.domain.parameters())
    for x, y, d in run:
        (task, features), member = forward(x, y), membership(run, d)
        guess = run.whole(_each(model.domain, features.detach())[..., 0])
        domain = F.binary_cross_entropy_with_logits(guess, member)
        run.step(domain, heads, domain=domain, **_game(run, guess, run.whole(d)))
        guess = run.whole(_each(model.domain, features)[..., 0])
        flipped = F.binary_cross_entropy_with_logits(guess, 1 - member, reduction="none").mean(0)
        loss = (1 - s.strength) * task + s.strength * hypervolume(flipped)
        run.step(loss, network, task=task, flipped=flipped.mean())


# entropy: Zhao et al. 2020. Beyond DANN's P(features), it aligns P(class | features).
# No domain's own classifier (a probe) should gain by it, and each domain's stabiliser should work on the others.


def _class_balanced(logits: Tensor, y: Tensor, member: Tensor) -> Tensor:
    """The mean over heads of the cross-entropy on each head's `member` images, with equal weight for each class."""
    losses = -logits.log_softmax(2).gather(2, y[:, None, None].expand(-1, logits.shape[1], 1))[..., 0]
    peers = (y[:, None] == y).float() @ member  # (B, C): the head's images that share this one's class
    return domain_means(losses, member / peers.clamp(min=1)).mean()


def entropy(run: runner.Run[Settings], model: Model) -> None:
    s, forward = run.settings, _task(run, run.setup(model, balanced=True))
    stabilisers = run.optimiser(model.stabilisers.parameters())
    rest = run.optimiser(conditional._groups(nn.ModuleList([model.task, model.domain, model.probes]), s.lr))
    for x, y, d in run:
        task, features = forward(x, y)
        features, y, d, member = run.whole(features), run.whole(y), run.whole(d), membership(run, d)
        own = _class_balanced(_each(model.stabilisers, features.detach()), y, member)
        run.step(own, stabilisers, stabilisers=own)
        # The published weights scale only what reaches the features, and are 100 times less for a tenth of training.
        weight = s.strength * torch.where(run.progress < 0.1, 0.01, 1.0)
        guess = model.domain(ciddg.reverse(features, 0.1 * weight))
        terms = {"task": task, "domain": F.cross_entropy(guess, d)}
        terms["probes"] = _class_balanced(_each(model.probes, ciddg.reverse(features, 0.001 * weight)), y, member)
        others = _each(model.stabilisers, ciddg.reverse(features, -0.05 * weight))
        terms["others"] = _class_balanced(others, y, 1 - member)
        run.step(torch.stack([*terms.values()]).sum(), rest, **terms, **_game(run, guess, d))


UPDATES = {"adversarial": adversarial, "dann": dann, "g2dm": g2dm, "entropy": entropy}
