"""Domain conditional predictors: Monteiro, Gibert, Feng, Dumoulin and Lee, 2021.

Instead of removing the domain, infer it and give it to the classifier. The network M_domain learns to predict an
image's source domain. Its last hidden layer, z, scales and shifts the features of the classifier M_task, through
feature-wise linear modulation (FiLM).

    python conditional.py --dataset pacs

That default run is made for two CPU cores, and departs from the paper. `--preset paper` follows the paper and the
authors' notebook; docs/monteiro.md lists the choices that those leave open.
- On images, M_task is DINOv2's small vision transformer at 126 pixels, which was pretrained on web images. Its last
  six blocks train for one pass over the images, and 150 steps at least. After the first third of the steps, the running
  mean of the weights is scored. The paper trains an ImageNet ResNet-50 at 224 pixels for 100 epochs.
- On images, M_domain is one hidden layer on the channel statistics of M_task's first stage, where the paper implies
  a second ResNet-50. FiLM begins after the frozen blocks, and learns at 5 times --lr. M_domain and M_task's last
  layer learn at 50 times --lr. lambda is 0.5, and gamma is 0, so there is no FiLM penalty.
- On the paper's MNIST, the networks are far smaller, FiLM acts on channels and not on elements, gamma is 1, and the
  images get a jitter of sharpness and contrast.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanodg import Error, film, networks, runner, settings
from nanodg.backbones import digit_nets
from nanodg.training import distributed

# The paper's model, then its ablations: without the domain loss, without FiLM's scale, without FiLM's offset,
# and with z looked up by the true domain. `constant` and `context` go beyond the paper.
METHODS = ("conditional", "self-modulated", "no-scale", "no-offset", "embedding", "constant", "context")
WITH_DOMAIN_LOSS = ("conditional", "no-scale", "no-offset", "context")


def total_loss(task_loss: Tensor, domain_loss: Tensor, omega: Tensor, lam: float, gamma: float) -> Tensor:
    """Eq. 8: L = (1 - lambda) L_task + lambda L_domain + gamma Omega. All are scalars.

    L_task is M_task's cross-entropy on the classes, L_domain is M_domain's on the source domains,
    and Omega is the FiLM penalty of Eq. 7: how far the FiLM layers move their inputs. It is in film.py.
    """
    return (1 - lam) * task_loss + lam * domain_loss + gamma * omega


class Model(nn.Module):
    """M_domain, and M_task with a FiLM layer after each of its stages from --film-from on.

    The predicted class is the largest of `logits` (Eq. 5), and the predicted domain that of `domain_logits` (Eq. 6).
    """

    def __init__(self, s: Settings, classes: int, domains: int) -> None:
        super().__init__()
        self.task = networks.build(s, classes)
        self.domain, self.z_width = _domain_model(s, self.task, domains)
        self.films = _film_layers(s, self.task, self.z_width)
        self.stages = self.task.stages()
        self.plain_stages = s.film_from - 1  # how many come before the first stage with FiLM
        self.predicts_domain = s.method in WITH_DOMAIN_LOSS
        if s.per_element and s.backbone == "digits-monteiro":  # the authors' FiLM does not start as the identity
            digit_nets.init_truncated_normal(self.domain)
            digit_nets.init_truncated_normal(self.films)

    def forward(self, x: Tensor, domain: Tensor | None = None, z: Tensor | None = None) -> networks.Output:
        """Algorithm 1. x: (B, 3, H, W). The true `domain` is not used. If `z` is given, M_domain is skipped."""
        if z is None:
            z = self.domain.embed(x)  # z = M_domain(x). It is not detached, so the task loss trains M_domain too.
        for stage in self.stages[: self.plain_stages]:
            x = stage(x)
        pairs = []  # each FiLM layer's input and output, for Eq. 7
        for stage, film_layer in zip(self.stages[self.plain_stages :], self.films, strict=True):
            before = stage(x)
            x = film_layer(before, z)  # Eq. 4: scale(z) * before + offset(z)
            pairs.append((before, x))
        features = self.task.pool(x)
        logits = self.task.classify(features)  # y' = M_task(x, z)
        domain_logits = self.domain.classify(z) if self.predicts_domain else None  # y'_D
        return networks.Output(logits, features, z, domain_logits, pairs)


def objective(
    out: networks.Output, y: Tensor, d: Tensor, s: Settings, class_weights: Tensor | None = None
) -> tuple[Tensor, dict[str, Tensor]]:
    """Computes the terms of Eq. 8 for one batch. Returns the total, and the terms for the log.

    y, d: (B,), the classes and the source domains. Only the variant `context` has class weights.
    """
    losses = F.cross_entropy(out.logits, y, class_weights, reduction="none", label_smoothing=s.label_smoothing)
    terms = {"task": losses.mean()}
    lam = 0.0  # for a model that does not predict the domain (section 6.5.1)
    if out.domain_logits is not None:
        terms["domain"] = F.cross_entropy(out.domain_logits, d)  # its labels are never smoothed (Appendix A)
        lam = s.lam
    omega = film.penalty(list(out.pairs))  # it is logged even if gamma is 0, to show whether FiLM does anything
    terms["omega"] = omega if s.gamma > 0 else omega.detach()
    domain_loss = terms.get("domain", torch.zeros_like(omega))
    loss = total_loss(terms["task"], domain_loss, terms["omega"], lam, s.gamma)
    return loss, terms


def train(run: runner.Run[Settings]) -> None:
    """Algorithm 1's loop."""
    s = run.settings
    if s.method not in ("self-modulated", "constant"):
        run.need_domains()
    model = run.setup(build(s, run.classes, run.domains), balanced=s.method == "context")
    optimiser = run.optimiser(parameter_groups(model, s.lr * s.film_lr))

    @run.compile  # in the run's precision
    def forward(x: Tensor, y: Tensor, d: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        return objective(model(x, d), y, d, s, run.class_weights)  # only the variants `embedding` and `context` read d

    for x, y, d in run:  # batches of images, classes and domains
        loss, terms = forward(x, y, d)
        run.step(loss, optimiser, **terms)  # backward, optimiser.step and zero_grad; the terms are logged


def parameter_groups(model: nn.Module, film_lr: float) -> list[dict[str, Any]]:
    """Appendix A: the FiLM layers have no L2 penalty. The paper regularises them with Omega instead."""
    in_film: set[Tensor] = set()
    for layer in model.modules():
        if isinstance(layer, film.FiLM):
            in_film.update(layer.parameters())
    return [
        {"params": [p for p in model.parameters() if p not in in_film]},
        {"params": [p for p in model.parameters() if p in in_film], "lr": film_lr, "weight_decay": 0.0},
    ]


# The parts of the model


def build(s: Settings, classes: int, domains: int) -> Model:
    if s.method == "embedding":
        return Embedding(s, classes, domains)
    if s.method == "constant":
        return Constant(s, classes, domains)
    if s.method == "context":
        return Context(s, classes, domains)
    if s.domain_net == "shared":
        return SharedFirstStage(s, classes, domains)
    return Model(s, classes, domains)


def _film_layers(s: Settings, task: networks.Network, z_width: int) -> nn.ModuleList:
    stages = len(task.shapes)
    if s.film_from > stages:
        raise Error(f"--film-from is {s.film_from}, past this backbone's last stage; give a number from 1 to {stages}")
    shapes = task.shapes[s.film_from - 1 :]
    if not s.per_element:
        shapes = [(shape[0], 1, 1) for shape in shapes]
    outputs = sum(math.prod(shape) for shape in shapes)
    networks.check_size(2 * z_width * outputs, "give --no-per-element or --domain-net shared")
    scale = s.method != "no-scale"
    offset = s.method != "no-offset"
    return nn.ModuleList(film.FiLM(z_width, shape, scale, offset) for shape in shapes)


def _domain_model(s: Settings, task: networks.Network, domains: int) -> tuple[Any, int]:
    """M_domain, and the width of its z."""
    if s.method == "embedding":
        return nn.Embedding(domains, 128), 128
    outputs = 0 if s.method == "self-modulated" else domains  # with 0, there is no last layer
    if s.domain_net == "shared":
        channels, *positions = task.shapes[0]
        if math.prod(positions) == 1:
            raise Error("--domain-net shared reads the style of a feature map, and here that is one pixel; give small")
        return StyleStatistics(channels, outputs), StyleStatistics.width
    network = networks.domain_net(s, outputs, small=s.domain_net == "small")
    return network, network.width


# The variants. Each gets its z in another way, and then runs Algorithm 1.


class Embedding(Model):
    """Section 5: z is looked up by the true domain, so this model cannot classify images of a new domain."""

    needs = "domain"

    def forward(self, x: Tensor, domain: Tensor | None = None, z: Tensor | None = None) -> networks.Output:
        if z is None and domain is None:
            raise Error("an embedding model must be told each image's source domain; give --domain")
        if z is None:
            z = self.domain(domain)  # M_domain is a table here
        return super().forward(x, z=z)


class Constant(Model):
    """A control that the paper lacks: the same FiLM layers, driven by one learnt z for all images.

    What `conditional` gains over this model comes from the domain. The rest comes from FiLM's extra parameters.
    """

    def __init__(self, s: Settings, classes: int, domains: int) -> None:
        super().__init__(s, classes, domains)
        self.domain = nn.Embedding(1, self.z_width)  # a table with one row replaces M_domain
        nn.init.uniform_(self.domain.weight, 0, 1)  # M_domain's z comes from a ReLU, so it is positive too

    def forward(self, x: Tensor, domain: Tensor | None = None, z: Tensor | None = None) -> networks.Output:
        if z is None:
            z = self.domain.weight.expand(x.shape[0], -1)
        return super().forward(x, z=z)


def context(z: Tensor, d: Tensor) -> Tensor:
    """Each image's z becomes the mean z of its domain. z: (B, width) and d: (B,)."""
    same_domain = (d[:, None] == d).to(z.dtype)
    return same_domain @ z / same_domain.sum(1, keepdim=True)


class Context(Model):
    """Beyond the paper. One image may not reveal its domain, but a set of images can (Zhang et al. 2021)."""

    needs = "context"

    def own_z(self, x: Tensor) -> Tensor:
        """The paper's z, for each image by itself."""
        if isinstance(self.domain, StyleStatistics):
            x = self.stages[0](x)
        return self.domain.embed(x)

    def forward(self, x: Tensor, domain: Tensor | None = None, z: Tensor | None = None) -> networks.Output:
        if z is None:
            own = self.own_z(x)
            d = own.new_zeros(len(own)) if domain is None else domain  # with none, the images are of one domain
            z = distributed.on_whole_batch(context, own, d) if self.training else context(own, d)
        return super().forward(x, z=z)


class StyleStatistics(nn.Module):
    """Beyond the paper: an M_domain that costs almost nothing (--domain-net shared).

    It reads M_task's first feature map, whose mean and standard deviation in each channel describe an image's style.
    """

    width = 64

    def __init__(self, channels: int, domains: int) -> None:
        super().__init__()
        # The statistics differ little from image to image, so they are standardised first.
        self.hidden = nn.Sequential(networks.Standardise(2 * channels), nn.Linear(2 * channels, self.width), nn.ReLU())
        self.fc = nn.Linear(self.width, domains) if domains else nn.Identity()

    def embed(self, x: Tensor) -> Tensor:
        x = x.detach()  # the domain loss must not train M_task
        x = x[:, :, ::2, ::2].float()  # a quarter of the positions is enough
        mean, std = networks.style(x)
        return self.hidden(torch.cat([mean, std], 1).flatten(1))

    def classify(self, z: Tensor) -> Tensor:
        return self.fc(z)


class SharedFirstStage(Model):
    """--domain-net shared. Both networks read the output of M_task's first stage, so it runs only once."""

    def __init__(self, s: Settings, classes: int, domains: int) -> None:
        super().__init__(s, classes, domains)
        self.stages = [nn.Identity(), *self.stages[1:]]

    def forward(self, x: Tensor, domain: Tensor | None = None, z: Tensor | None = None) -> networks.Output:
        first_map = self.task.stages()[0](x)
        return super().forward(first_map, z=z)


# Settings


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
    film_from: int = settings.option(1, "the first stage of the backbone that FiLM follows", low=1)
    film_lr: float = settings.option(1.0, "FiLM's learning rate, as a multiple of --lr")


# `quick`, `frozen` and `best` add these to the tables in nanodg/recipes.py.
ON_DIGITS: dict[str, dict[str, Any]] = {
    "transformed": dict(domain_net="small", lam=0.5, gamma=1.0),
    "rotated": dict(domain_net="small", lam=0.5, gamma=1.0),
    "dense": dict(domain_net="small", lam=0.5),
}
ON_FEATURES = dict(domain_net="small", film_lr=0.1)
FROM_SCRATCH = dict(domain_net="small", lam=0.5)  # the statistics of an untrained first stage say little
ON_RESNETS = dict(domain_net="shared", lam=0.5, film_from=2)
# A pretrained transformer's first blocks are frozen. FiLM begins after them, so they need no backward pass.
ON_TRANSFORMERS = dict(domain_net="shared", lam=0.5, film_lr=5.0, film_from=2)
ON_TRANSFORMERS_BEST = ON_TRANSFORMERS | dict(film_lr=10.0, film_from=3)

# `paper` on MNIST: section 5, as the authors' notebook has it. That has L_task + L_domain at a rate of 0.01.
# lambda = 1/2 halves that loss, so the rate doubles for the methods that have a domain loss.
NOTEBOOK = dict(backbone="digits-monteiro", per_element=True, precision="float32", validation=0.0)
NOTEBOOK |= dict(optimiser="sgd", beta1=0.0, lr=0.01, lam=0.5, epochs=10.0, batch_size=100, fixed_batches=True)

# `paper` elsewhere: Table 12. The paper names no augmentation, so images get DomainBed's.
TABLE_12 = dict(backbone="resnet50", image_size=224, batch_size=32, lr=3e-5, clip=200.0)
PACS = dict(epochs=100, evaluations=100, beta1=0.6, beta2=0.9, l2=3e-4, label_smoothing=0.05, gamma=1e-10, lam=0.05)
DOMAINNET = dict(epochs=50, evaluations=50, beta1=0.25, beta2=0.99, l2=7e-4, label_smoothing=0.2, gamma=9e-9, lam=3e-5)


def preset(s: settings.Shared) -> dict[str, Any]:
    if s.preset != "paper":
        return settings.preset(s) | _added(s)
    if s.family == "transformed":
        return NOTEBOOK | ({"lr": 0.02} if s.method in WITH_DOMAIN_LOSS else {})
    augment = ("crop", "flip", "colour", "grey") if s.family == "images" else ()
    return TABLE_12 | (DOMAINNET if s.dataset == "domainnet" else PACS) | {"augment": augment}


def _added(s: settings.Shared) -> dict[str, Any]:
    if s.family != "images":
        return ON_DIGITS[s.family]
    if s.preset == "frozen":
        return ON_FEATURES
    if s.weights == "none" or s.backbone.startswith("digits-") or s.backbone.endswith(".py"):
        return FROM_SCRATCH
    if not settings.has_pretrained_transformer(s):
        return ON_RESNETS
    return ON_TRANSFORMERS_BEST if s.preset == "best" else ON_TRANSFORMERS


def ranges(s: Settings) -> settings.Ranges:
    """What `sweep.py --search` draws from."""
    return settings.ranges(s) | {"lam": (0.005, 0.5), "gamma": (1e-4, 1), "film_lr": (s.film_lr / 10, s.film_lr * 10)}


def unread(s: Settings) -> list[str]:
    """The settings that a sweep need not vary."""
    return ["lam"] if s.method not in WITH_DOMAIN_LOSS else []


if __name__ == "__main__":
    runner.main(__name__)
