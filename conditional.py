"""Domain conditional predictors: Monteiro, Gibert, Feng, Dumoulin and Lee, 2021.

Do not remove the domain: infer it, and condition on it. M_domain learns to name an image's source domain,
and one of its inner layers, z, modulates the classifier M_task through FiLM layers.

    python conditional.py --dataset pacs
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanodg import _console, film, networks, runner, settings

METHODS = ("conditional", "self-modulated", "no-scale", "no-offset", "embedding")


@dataclass(frozen=True)
class Settings(settings.Shared):
    lam: float = settings.option(0.05, "lambda of Eq. 8: the domain loss's share", high=1)
    gamma: float = settings.option(0.0, "gamma of Eq. 8: the weight of the FiLM penalty")
    domain_net: str = settings.option(
        "full",
        "M_domain: the paper's, a small network on a reduced image, or statistics of M_task's first stage",
        ("full", "small", "shared"),
    )
    per_element: bool = settings.option(False, "FiLM for each element of a feature map, not each channel")
    film_lr: float = settings.option(1.0, "FiLM's learning rate, as a multiple of --lr")


def preset(s: settings.Shared) -> dict[str, Any]:
    if s.preset != "paper":
        own = dict(film_lr=0.1) if s.family == "images" else dict(lam=0.5, gamma=1.0)
        return settings.preset(s) | own | dict(domain_net="small")
    if s.family == "transformed":
        # Section 5, as the authors' notebook has it. It adds the two losses: that is lambda = 1/2 at twice the rate.
        lr = 0.02 if s.method in ("conditional", "no-scale", "no-offset") else 0.01
        sgd = dict(optimiser="sgd", beta1=0.0, lr=lr, epochs=10.0, batch_size=100, fixed_batches=True, validation=0.0)
        return sgd | dict(backbone="digits-monteiro", per_element=True, lam=0.5, precision="float32")
    # Table 12. The paper names no augmentation, so this is DomainBed's; a digit must not be flipped.
    augment = ("crop", "flip", "colour", "grey") if s.family == "images" else ()
    both = dict(backbone="resnet50", image_size=224, augment=augment, batch_size=32, lr=3e-5, clip=200.0)
    if s.dataset == "domainnet":
        column = dict(epochs=50.0, beta1=0.25, beta2=0.99, l2=7e-4, label_smoothing=0.2, gamma=9e-9, lam=3e-5)
    else:
        column = dict(epochs=100.0, beta1=0.6, beta2=0.9, l2=3e-4, label_smoothing=0.05, gamma=1e-10, lam=0.05)
    return both | column | dict(evaluations=int(column["epochs"]))


class _Statistics(nn.Module):
    """Beyond the paper: an M_domain that costs almost nothing. Its input is M_task's first feature map,
    whose mean and spread in each channel carry an image's style."""

    width = 64

    def __init__(self, channels: int, domains: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.LayerNorm(2 * channels), nn.Linear(2 * channels, self.width), nn.ReLU())
        self.fc = nn.Linear(self.width, domains) if domains else nn.Identity()

    def forward(self, x: Tensor) -> networks.Output:
        x = x.detach()[:, :, ::2, ::2].float()  # it reads M_task and never changes it; a quarter of the map is plenty
        mean = x.mean((2, 3), keepdim=True)
        spread = ((x - mean).square().mean((2, 3)) + 1e-5).sqrt()
        z = self.hidden(torch.cat([mean.flatten(1), spread], 1))
        return networks.Output(self.fc(z), z)


def _domain_model(s: Settings, task: networks.Network, domains: int) -> tuple[nn.Module, int]:
    """M_domain, and the width of its z."""
    if s.method == "embedding":  # the ablation that looks z up by the true domain
        return nn.Embedding(domains, 128), 128
    outputs = 0 if s.method == "self-modulated" else domains
    if s.domain_net == "shared":
        return _Statistics(task.shapes[0][0], outputs), _Statistics.width
    network = networks._domain_net(s, outputs, small=s.domain_net == "small")
    return network, network.width


class Model(nn.Module):
    """M_domain, and M_task with a FiLM layer after each of its stages.

    The prediction is the largest of `logits` (Eq. 5), and the predicted domain that of `domain_logits` (Eq. 6).
    """

    def __init__(self, s: Settings, classes: int, domains: int) -> None:
        super().__init__()
        self.needs_domain, self.supervised = s.method == "embedding", s.method not in ("self-modulated", "embedding")
        self.task = networks.build(s, classes)
        self.domain, width = _domain_model(s, self.task, domains)
        shapes = [shape if s.per_element else (shape[0], 1, 1) for shape in self.task.shapes]
        networks._check_size(2 * width * sum(map(math.prod, shapes)), "give --no-per-element or --domain-net shared")
        halves = dict(scale=s.method != "no-scale", offset=s.method != "no-offset")
        self.films = nn.ModuleList(film.FiLM(width, shape, **halves) for shape in shapes)
        if s.per_element and s.backbone == "digits-monteiro":  # the authors' FiLM does not start as the identity
            networks._truncated_normal(nn.ModuleList([self.domain, self.films]))

    def _infer(self, x: Tensor, first_map: Tensor, domain: Tensor | None) -> tuple[Tensor | None, Tensor]:
        """Algorithm 1: y'_D, z = M_domain(x). z is not detached, so the task loss trains M_domain too."""
        if not self.needs_domain:
            logits, z, *_ = self.domain(first_map if isinstance(self.domain, _Statistics) else x)
            return logits if self.supervised else None, z
        if domain is None:
            raise _console.Error("an embedding model must be told each image's source domain; give --domain")
        return None, self.domain(domain)

    def forward(self, x: Tensor, domain: Tensor | None = None, z: Tensor | None = None) -> networks.Output:
        """Algorithm 1: y' = M_task(x, z). x: (B, 3, H, W). A given `z` takes the place of M_domain's."""
        stages, pairs = self.task.stages(), []
        h = stages[0](x)
        domain_logits, z = self._infer(x, h, domain) if z is None else (None, z)
        for k, layer in enumerate(self.films):
            h = stages[k](h) if k else h
            pairs.append((h, layer(h, z)))  # Eq. 4
            h = pairs[-1][1]
        features = self.task.pool(h)
        return networks.Output(self.task.classify(features), features, z, domain_logits, pairs)


def build(s: Settings, classes: int, domains: int) -> Model:
    return Model(s, classes, domains)


def objective(out: networks.Output, y: Tensor, d: Tensor, s: Settings) -> tuple[Tensor, dict[str, Tensor]]:
    """Eq. 8: L = (1 - lambda) L_task + lambda L_domain + gamma Omega, and its terms.

    y, d: (B,) classes and source domains. A model without domain labels has lambda = 0 (section 6.5.1).
    """
    terms = {"task": F.cross_entropy(out.logits, y, label_smoothing=s.label_smoothing)}
    loss = terms["task"]
    if out.domain_logits is not None:
        terms["domain"] = F.cross_entropy(out.domain_logits, d)  # never smoothed (Appendix A)
        loss = (1 - s.lam) * loss + s.lam * terms["domain"]
    if s.gamma:
        terms["omega"] = film.penalty(out.pairs)  # Eq. 7
        loss = loss + s.gamma * terms["omega"]
    return loss, terms


def _groups(model: nn.Module, film_lr: float) -> list[dict[str, Any]]:
    """Appendix A: the L2 penalty skips the FiLM layers, since Omega bounds them."""
    films = [p for layer in model.modules() if isinstance(layer, film.FiLM) for p in layer.parameters()]
    rest = [p for p in model.parameters() if all(p is not f for f in films)]
    return [{"params": rest}, {"params": films, "lr": film_lr, "weight_decay": 0.0}]


def train(run: runner.Run[Settings]) -> None:
    """Algorithm 1."""
    s = run.settings
    if s.method != "self-modulated":
        run.need_domains()
    model = run.setup(build(s, run.classes, run.domains))
    optimiser = run.optimiser(_groups(model, s.lr * s.film_lr))
    losses = run.compile(lambda x, y, d: objective(model(x, d), y, d, s))
    for x, y, d in run:
        loss, terms = losses(x, y, d)
        run.step(loss, optimiser, **terms)


if __name__ == "__main__":
    runner.main(__name__)
