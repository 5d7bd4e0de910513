"""MixStyle (Zhou, Yang, Qiao and Xiang, ICLR 2021): give each image a blend of its own style and another's.

An image's style is the mean and the standard deviation of each channel of an early feature map.

python examples/mixstyle.py --dataset rotated-digits --target 90
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nanodg import Error, networks, runner, settings

METHODS = ("mixstyle",)
preset = settings.preset  # the recipe that every method shares


@dataclass(frozen=True)
class Settings(settings.Shared):
    alpha: float = settings.option(0.1, "the blend's share is drawn from Beta(alpha, alpha)", low=1e-3)
    probability: float = settings.option(0.5, "how often a stage's styles are mixed", high=1)


def build(s: Settings, classes: int, domains: int) -> networks.Network:
    network = networks.build(s, classes)
    if not any(height * width > 1 for _, height, width in network.shapes[:-1]):
        raise Error("MixStyle mixes early feature maps, and this network has none; give a --preset that fine-tunes")
    return network


def style(x: Tensor) -> Tensor:
    """(B, 2, C, 1, 1): mu(x) and sigma(x). As in the paper, no gradient flows through them. x: (B, C, H, W)."""
    return torch.stack(networks.style(x), 1).detach()


def mix_style(x: Tensor, other_style: Tensor, lam: Tensor) -> Tensor:
    """gamma_mix (x - mu(x)) / sigma(x) + beta_mix, where those two blend the styles by lambda. lam: (B,)."""
    own_style = style(x)
    mean, std = own_style.unbind(1)
    beta_mix, gamma_mix = torch.lerp(other_style, own_style, lam.view(-1, 1, 1, 1, 1)).unbind(1)
    return gamma_mix * (x - mean) / std + beta_mix


def train(run: runner.Run[Settings]) -> None:
    s = run.settings
    model = run.setup(build(s, run.classes, run.domains))
    optimiser = run.optimiser(model.parameters())
    *early_stages, last_stage = [run.compile(stage) for stage in model.stages()]
    classify = run.compile(lambda x: model.classify(model.pool(x)))
    for x, y, _ in run:
        for stage in early_stages:  # the last stage's statistics tell the class, so they are left alone
            x = stage(x).float()
            # Every process draws the same numbers at a step, so these are drawn for the whole batch.
            if torch.rand(()) < s.probability and x[0, 0].numel() > 1:  # one pixel has no spread
                lam = run.own(torch.distributions.Beta(s.alpha, s.alpha).sample((s.batch_size,)))
                partners = run.own(torch.randperm(s.batch_size))
                x = mix_style(x, run.whole(style(x))[partners], lam.to(x.device))
        logits = classify(last_stage(x)).float()
        run.step(F.cross_entropy(logits, y, label_smoothing=s.label_smoothing), optimiser)


if __name__ == "__main__":
    runner.main(__name__)
