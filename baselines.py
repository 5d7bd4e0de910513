"""The deep baselines that use no target images. Each block gives a method's paper, its idea and its training loop.

    python baselines.py --dataset pacs --method irm

They use conditional.py's backbone, optimiser and number of steps, not their own papers'. In the default run, irm has
a penalty weight of 1, not 100, and rex warms up for half of training, not a tenth. The discriminators of dann, g2dm
and entropy read normalised features, and take two extra steps with their own Adam. docs/methods.md has the reasons.

C is the number of source domains, L the number of classes, and B the size of a batch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanodg import Error, adversary, ciddg, conditional, networks, runner, settings
from nanodg.backbones import choosing, digit_nets
from nanodg.training import meter

METHODS = ("unconditional", "wide", "deep", "adversarial", "dann", "g2dm", "irm", "rex", "entropy")


def membership(d: Tensor, domains: int) -> Tensor:
    """(B, C): 1 where image i is in domain m, and 0 elsewhere. d: (B,)."""
    return (d[:, None] == torch.arange(domains, device=d.device)).float()


def domain_means(values: Tensor, member: Tensor) -> Tensor:
    """(C,): the mean of the values over each domain's images. values: (B,) or (B, C); member: (B, C) weights."""
    totals = (values.view(len(member), -1) * member).sum(0)
    return totals / member.sum(0).clamp(min=1e-12)


# erm: empirical risk minimisation, which Monteiro et al. call `unconditional`. It pools the sources, and ignores their
# domain labels. wide, deep: ERM with more capacity, to show what extra weights alone gain (Monteiro et al., 6.3.1).


class Wide(nn.Module):
    """Two backbones side by side, joined before the last layer."""

    def __init__(self, s: Settings, classes: int) -> None:
        super().__init__()
        self.task = networks.build(s, 0)
        self.twin = networks.build(s, 0)
        self.fc = networks.Classifier(2 * networks.classifier_width(self.task), classes)

    def forward(self, x: Tensor, domain: Tensor | None = None) -> networks.Output:
        first = self.task(x)
        second = self.twin(x)
        joined = torch.cat([first.logits, second.logits], 1)  # they have no last layer, so these are its inputs
        features = torch.cat([first.features, second.features], 1)
        return networks.Output(self.fc(joined), features)


def train_plain(run: runner.Run[Settings], model: nn.Module) -> None:
    run.setup(model)
    optimiser = _optimiser(run, model)
    forward = _forward(run, model)
    for x, y, _ in run:
        loss, _ = forward(x, y)
        run.step(loss, optimiser)


# irm: Arjovsky et al. 2019, IRMv1. One classifier should be the best in every domain at once.
# So multiplying the logits by a factor should not lower any domain's risk: its derivative in that factor should be 0.


def irm_penalty(logits: Tensor, y: Tensor, member: Tensor, smoothing: float = 0.0) -> Tensor:
    """mean_m g_m^2, where g_m = d CE_m(s logits) / ds at s = 1.

    logits: (B, L), y: (B,) and member: (B, C). `smoothing` is the cross-entropy's label smoothing.
    """
    # In closed form, one image's derivative is its expected logit minus the logit of its label.
    label_logit = (1 - smoothing) * logits.gather(1, y[:, None])[:, 0] + smoothing * logits.mean(1)
    expected_logit = (logits.softmax(1) * logits).sum(1)
    slopes = expected_logit - label_logit
    # The product of two independent estimates of g_m is unbiased. Each uses every second image of the domain.
    first_half = member * (member.cumsum(0) % 2)
    second_half = member - first_half
    return (domain_means(slopes, first_half) * domain_means(slopes, second_half)).mean()


# rex: Krueger et al. 2020, V-REx. A new domain may differ from the sources more than they differ from each other.
# That magnifies any difference between the sources' risks, so those risks should be equal.


def rex_penalty(risks: Tensor) -> Tensor:
    """The variance of the domains' risks. risks: (C,)."""
    return risks.var(correction=0)


def train_irm_or_rex(run: runner.Run[Settings], model: nn.Module) -> None:
    """mean_m CE_m + weight * penalty. As in DomainBed, the weight jumps after a warm-up, and Adam is then reset."""
    s = run.settings
    run.setup(model, balanced=True)
    optimiser = _optimiser(run, model)
    forward = run.compile(model)
    warmup_steps = round(s.anneal * run.steps)
    for x, y, d in run:
        logits = run.whole(forward(x).logits.float())
        y = run.whole(y)
        member = membership(run.whole(d), run.domains)
        losses = F.cross_entropy(logits, y, reduction="none", label_smoothing=s.label_smoothing)
        risks = domain_means(losses, member)
        penalty = irm_penalty(logits, y, member, s.label_smoothing) if s.method == "irm" else rex_penalty(risks)
        weight = min(s.strength, 1.0) if run.done < warmup_steps else s.strength
        if run.done == warmup_steps and s.strength > 1:
            optimiser.state.clear()
        weighted = losses if run.class_weights is None else losses * run.class_weights[y]
        task = domain_means(weighted, member).mean()
        run.step(task + weight * penalty, optimiser, task=task, penalty=penalty)


# The next four methods remove the domain with an adversary, which reads the features.


class WithAdversary(nn.Module):
    """A classifier, and the discriminator that `s.method` trains against it."""

    def __init__(self, s: Settings, task: nn.Module, width: int, classes: int, domains: int) -> None:
        super().__init__()
        self.task = task
        self.width = width  # of the features
        self.normalises = s.discriminator_steps > 0
        self.predicts_domain = s.method == "adversarial"  # Monteiro et al. report its accuracy (Table 2)
        self.domain: Any
        if s.method == "adversarial":
            self.domain = nn.Linear(width, domains)
        elif s.method == "g2dm":
            self.domain = nn.ModuleList(ProjectedDiscriminator(width, s.head_width) for _ in range(domains))
        else:
            self.domain = ciddg.discriminator(width, s.head_width, domains)
        if s.method == "entropy":
            self.stabilisers = nn.ModuleList(ciddg.discriminator(width, s.head_width, classes) for _ in range(domains))
            self.probes = nn.ModuleList(ciddg.discriminator(width, s.head_width, classes) for _ in range(domains))
        if s.backbone == "digits-monteiro":
            digit_nets.init_truncated_normal(self.domain)

    def forward(self, x: Tensor, domain: Tensor | None = None) -> networks.Output:
        out: networks.Output = self.task(x)
        if self.predicts_domain:
            features = adversary.normalise(out.features) if self.normalises else out.features
            return out._replace(domain_logits=self.domain(features))
        return out


def _adversary(run: runner.Run[Settings], model: WithAdversary) -> adversary.Adversary:
    """The discriminator's optimiser. Its `catch_up` takes any extra steps that --discriminator-steps asks for."""

    def loss(features: Tensor, y: Tensor, d: Tensor) -> Tensor:
        if run.settings.method == "g2dm":
            logits = apply_each(model.domain, features)[..., 0]
            return F.binary_cross_entropy_with_logits(logits, membership(d, run.domains))
        return F.cross_entropy(model.domain(features), d)

    return adversary.Adversary(run, model.domain, model.width, loss)


def apply_each(parts: nn.ModuleList, features: Tensor) -> Tensor:
    """(B, C, outputs): each domain's own network on every image."""
    return torch.stack([part(features) for part in parts], 1).float()


# adversarial: Monteiro et al. 2021, section 5. A linear discriminator learns to predict the domain from the features.
# The network learns to make that discriminator's prediction uniform.


def confusion(logits: Tensor) -> Tensor:
    """The cross-entropy from the uniform distribution, as in the authors' code. logits: (B, C)."""
    return -logits.log_softmax(1).mean()


def train_adversarial(run: runner.Run[Settings], model: WithAdversary) -> None:
    s = run.settings
    run.setup(model)
    network_optimiser = _optimiser(run, model.task)
    discriminator = _adversary(run, model)
    forward = _forward(run, model.task)
    for x, y, d in run:
        task, features = forward(x, y)
        features = discriminator.catch_up(features, y, d)
        if not s.alternate or run.done % 2 == 0:
            logits = model.domain(features.detach())
            domain = F.cross_entropy(logits, d)
            run.step(domain, discriminator.optimiser, domain=domain, **_discriminator_log(run, logits, d))
        if not s.alternate or run.done % 2 == 1:
            undecided = confusion(model.domain(features))
            run.step(task + s.strength * undecided, network_optimiser, task=task, confusion=undecided)


# dann: Ganin et al. 2016. A discriminator learns to predict the domain from the features.
# Gradient reversal trains the feature extractor to increase the discriminator's loss.


def train_dann(run: runner.Run[Settings], model: WithAdversary) -> None:
    s = run.settings
    run.setup(model)
    optimiser = _optimiser(run, model.task)
    discriminator = _adversary(run, model)
    forward = _forward(run, model.task)
    for x, y, d in run:
        task, features = forward(x, y)
        features = discriminator.catch_up(features, y, d)
        logits = model.domain(ciddg.reverse(features, s.strength * ciddg.ramp(run.progress)))
        domain = F.cross_entropy(logits, d)
        run.step(task + domain, optimiser, discriminator.optimiser, task=task, domain=domain)
        run.log(**_discriminator_log(run, logits, d))


# g2dm: Albuquerque et al. 2019. Each source has a discriminator that tells that source from the others.
# The network learns to fool all of them, with the most weight on the discriminator that it fools least.


class ProjectedDiscriminator(nn.Module):
    """A fixed random projection of its input keeps this discriminator from winning too easily."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.projection = nn.Buffer(F.normalize(torch.randn(features, width), dim=0))
        self.layers = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.5), nn.Linear(width, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x @ self.projection)


def hypervolume(losses: Tensor, slack: float = 2.5) -> Tensor:
    """-mean_m log(eta - loss_m), where eta is a constant: slack times the largest loss. losses: (C,)."""
    eta = slack * losses.max().detach() + 1e-8
    return -(eta - losses).log().mean()


def train_g2dm(run: runner.Run[Settings], model: WithAdversary) -> None:
    s = run.settings
    if s.strength >= 1:
        raise Error("g2dm weights the task loss by 1 minus --strength; give a number below 1")
    run.setup(model, balanced=True)
    network_optimiser = _optimiser(run, model.task)
    discriminators = _adversary(run, model)
    forward = _forward(run, model.task)
    for x, y, d in run:
        task, features = forward(x, y)
        features = discriminators.catch_up(features, y, d)
        d = run.whole(d)
        member = membership(d, run.domains)
        # The discriminators learn the true labels.
        logits = run.whole(apply_each(model.domain, features.detach())[..., 0])
        domain = F.binary_cross_entropy_with_logits(logits, member)
        run.step(domain, discriminators.optimiser, domain=domain, **_discriminator_log(run, logits, d))
        # The network learns to make them give the flipped labels.
        logits = run.whole(apply_each(model.domain, features)[..., 0])
        flipped = F.binary_cross_entropy_with_logits(logits, 1 - member, reduction="none").mean(0)
        loss = (1 - s.strength) * task + s.strength * hypervolume(flipped)
        run.step(loss, network_optimiser, task=task, flipped=flipped.mean())


# entropy: Zhao et al. 2020. DANN aligns P(features), and this also aligns P(class | features). Each domain has two
# more classifiers, trained on that domain alone. The feature extractor learns to make the first (the probe) fail, so
# that no domain has cues of its own. It learns to make the second (the stabiliser) succeed on the other domains.


# The published weights, on the gradient that reaches the features. A negative weight reverses that gradient.
ENTROPY_WEIGHTS = {"domain": -0.1, "probes": -0.001, "stabilisers": +0.05}


def weigh_gradient(x: Tensor, weight: Tensor) -> Tensor:
    """The identity going forwards. Going back, it multiplies the gradient by the weight."""
    return ciddg.reverse(x, -weight)


def class_balanced_loss(logits: Tensor, y: Tensor, member: Tensor) -> Tensor:
    """Each classifier's cross-entropy on its own images, with equal weight for each class; then the mean over them.

    logits: (B, C, L), y: (B,) and member: (B, C), 1 where an image belongs to a classifier.
    """
    labels = y[:, None, None].expand(-1, logits.shape[1], 1)
    losses = -logits.log_softmax(2).gather(2, labels)[..., 0]
    same_class = (y[:, None] == y).float()
    class_sizes = same_class @ member  # (B, C): how many of the classifier's images have this image's class
    return domain_means(losses, member / class_sizes.clamp(min=1)).mean()


def train_entropy(run: runner.Run[Settings], model: WithAdversary) -> None:
    s = run.settings
    run.setup(model, balanced=True)
    stabiliser_optimiser = run.optimiser(model.stabilisers.parameters())
    main_optimiser = _optimiser(run, nn.ModuleList([model.task, model.probes]))
    discriminator = _adversary(run, model)
    forward = _forward(run, model.task)
    for x, y, d in run:
        task, features = forward(x, y)
        features = run.whole(discriminator.catch_up(features, y, d))
        y = run.whole(y)
        d = run.whole(d)
        member = membership(d, run.domains)
        # Each stabiliser learns its own domain.
        own = class_balanced_loss(apply_each(model.stabilisers, features.detach()), y, member)
        run.step(own, stabiliser_optimiser, stabilisers=own)
        warm_up = torch.where(run.progress < 0.1, 0.01, 1.0)  # the published weights start 100 times smaller
        read_by = {name: weigh_gradient(features, w * (s.strength * warm_up)) for name, w in ENTROPY_WEIGHTS.items()}
        domain_logits = model.domain(read_by["domain"])
        domain = F.cross_entropy(domain_logits, d)
        probes = class_balanced_loss(apply_each(model.probes, read_by["probes"]), y, member)
        stabiliser_logits = apply_each(model.stabilisers, read_by["stabilisers"])
        others = class_balanced_loss(stabiliser_logits, y, 1 - member)
        loss = task + domain + probes + others
        run.step(loss, main_optimiser, discriminator.optimiser, task=task, domain=domain, probes=probes, others=others)
        run.log(**_discriminator_log(run, domain_logits, d))


# What the methods share


def train(run: runner.Run[Settings]) -> None:
    s = run.settings
    if s.method in ("unconditional", "wide", "deep"):
        return train_plain(run, build(s, run.classes, run.domains))
    run.need_domains()
    loops: dict[str, Callable[[runner.Run[Settings], Any], None]] = {
        "irm": train_irm_or_rex,
        "rex": train_irm_or_rex,
        "adversarial": train_adversarial,
        "dann": train_dann,
        "g2dm": train_g2dm,
        "entropy": train_entropy,
    }
    loops[s.method](run, build(s, run.classes, run.domains))


def build(s: Settings, classes: int, domains: int) -> nn.Module:
    if s.method == "wide":
        return Wide(s, classes)
    task: networks.Network | conditional.Model
    if s.film:
        twin = conditional.Settings(
            method="self-modulated",
            preset=s.preset,
            backbone=s.backbone,
            weights=s.weights,
            image_size=s.image_size,
            domain_net=s.film_domain_net,
            per_element=s.film_per_element,
            film_from=s.film_from,
        )
        task = conditional.build(twin, classes, domains)
        width = task.task.width
    else:
        task = networks.build(s, classes, deeper=s.method == "deep")
        width = task.width
    if s.method in ("adversarial", "dann", "g2dm", "entropy"):
        return WithAdversary(s, task, width, classes, domains)
    return task


def _optimiser(run: runner.Run[Settings], model: nn.Module) -> torch.optim.Optimizer:
    """With --film, the FiLM layers have their own rate and no L2 penalty, as in conditional.py."""
    s = run.settings
    return run.optimiser(conditional.parameter_groups(model, s.lr * s.film_lr))


def _forward(run: runner.Run[Settings], classifier: nn.Module) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Returns a function from images and classes to the task loss and the features."""

    def forward(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        out = classifier(x)
        smoothing = run.settings.label_smoothing
        losses = F.cross_entropy(out.logits, y, run.class_weights, reduction="none", label_smoothing=smoothing)
        return losses.mean(), out.features.float()

    return run.compile(forward)


def _discriminator_log(run: runner.Run[Settings], logits: Tensor, d: Tensor) -> dict[str, meter.Term]:
    weights = logits.new_full((len(d), 1), 1 / len(d))
    mass = logits.new_ones(run.domains, 1) if run.balanced else run.counts.sum(1, keepdim=True)
    return meter.discriminator_terms("discriminator", logits, d, weights, mass)


# Settings


@dataclass(frozen=True)
class Settings(settings.Shared):
    strength: float = settings.option(0.0, "weight of the method's own term (default: from the preset)")
    head_width: int = settings.option(256, "width of the discriminators' hidden layers", low=1, high=2**14)
    discriminator_steps: int = settings.option(0, adversary.HELP, high=100)
    alternate: bool = settings.option(False, "adversarial: the discriminator and the network take turns, a batch each")
    anneal: float = settings.option(0.1, "irm and rex: share of training with a penalty weight of 1 at most", high=1)
    film: bool = settings.option(False, "use the conditional model's architecture, without its domain loss")
    film_domain_net: str = settings.option("full", "--film: conditional.py's --domain-net", ("full", "small", "shared"))
    film_per_element: bool = settings.option(False, "--film: conditional.py's --per-element")
    film_from: int = settings.option(1, "--film: the first stage of the backbone that FiLM follows", low=1)
    film_lr: float = settings.option(1.0, "--film: FiLM's learning rate, as a multiple of --lr")


PUBLISHED_STRENGTHS = {"adversarial": 0.2, "dann": 1.0, "g2dm": 0.2, "entropy": 1.0, "irm": 100.0, "rex": 10.0}
# All presets but `paper`. In a short run at a high rate, the network satisfies irm's and rex's published penalties by
# giving all classes the same probability. And a discriminator that takes no extra steps cannot follow the features.
SHORT_RUNS: dict[str, dict[str, Any]] = {
    "irm": dict(strength=1.0),
    "rex": dict(anneal=0.5),
    "dann": dict(discriminator_steps=2),
    "g2dm": dict(discriminator_steps=2),
    "entropy": dict(discriminator_steps=2),
}
NOTEBOOK = {"adversarial": dict(alternate=True, epochs=20.0)}  # `paper` on MNIST: each side gets half of the batches
SECTION_6 = {"adversarial": dict(film=True), "irm": dict(film=True)}  # `paper` elsewhere: Monteiro et al., 6.3.1


def preset(s: Settings) -> dict[str, Any]:
    """Every method gets the conditional model's backbone, augmentation and number of steps."""
    conditional_recipe = conditional.preset(s)
    recipe = settings.only_shared(conditional_recipe)
    recipe["strength"] = PUBLISHED_STRENGTHS.get(s.method, 0.0)
    if s.preset != "paper":
        recipe |= SHORT_RUNS.get(s.method, {})
    elif s.family == "transformed":
        recipe |= NOTEBOOK.get(s.method, {})
    else:
        recipe |= SECTION_6.get(s.method, {})
    if s.method == "deep" and s.backbone in choosing.NEXT_LARGER:
        recipe["weights"] = choosing.default_weights(choosing.NEXT_LARGER[s.backbone], s.preset)
    if s.film:
        if s.method in ("wide", "deep"):
            raise Error(f"{s.method} adds capacity without FiLM, to compare with it; leave --film out")
        recipe["film_domain_net"] = conditional_recipe.get("domain_net", "full")
        recipe["film_per_element"] = conditional_recipe.get("per_element", False)
        recipe["film_from"] = conditional_recipe.get("film_from", 1)
        recipe["film_lr"] = conditional_recipe.get("film_lr", 1.0)
    return recipe


# What `sweep.py --search` draws from. The strengths of dann, irm and rex have DomainBed's ranges.
# DomainBed's warm-up has 1 to 10,000 steps, in a run of about 5,000. Ours lasts the whole run at most.
RANGES: dict[str, settings.Ranges] = {
    "adversarial": {"strength": (0.02, 2)},
    "dann": {"strength": (0.01, 100)},
    "g2dm": {"strength": (0.02, 0.8)},
    "entropy": {"strength": (0.1, 10)},
    "irm": {"strength": (0.1, 1e5), "anneal": (2e-4, 1)},
    "rex": {"strength": (0.1, 1e5), "anneal": (2e-4, 1)},
}


def ranges(s: Settings) -> settings.Ranges:
    return settings.ranges(s) | RANGES.get(s.method, {})


def unread(s: Settings) -> list[str]:
    """The settings that a sweep need not vary."""
    names = [] if s.film else ["film_domain_net", "film_per_element", "film_from", "film_lr"]
    if s.method in ("unconditional", "wide", "deep"):
        names += ["strength", "head_width", "discriminator_steps", "alternate", "anneal"]
    if s.method in ("irm", "rex"):
        names += ["head_width", "discriminator_steps", "alternate"]
    if s.method in ("dann", "g2dm", "entropy"):
        names += ["alternate", "anneal"]
    if s.method == "adversarial":
        names += ["head_width", "anneal"]
    return names


if __name__ == "__main__":
    runner.main(__name__)
