"""Group DRO (Sagawa, Koh, Hashimoto and Liang, ICLR 2020): lower the loss of the worst source.

Each source has a weight q, which grows while its loss is high. As in DomainBed, each step updates all the weights.

python examples/groupdro.py --dataset rotated-digits --target 90
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanodg import networks, runner, settings

METHODS = ("groupdro",)
preset = settings.preset  # the recipe that every method shares


@dataclass(frozen=True)
class Settings(settings.Shared):
    eta: float = settings.option(0.01, "step size of the sources' weights")


def ranges(s: Settings) -> settings.Ranges:
    """What `sweep.py --search` draws from, as in DomainBed."""
    return settings.ranges(s) | {"eta": (1e-3, 0.1)}


def build(s: Settings, classes: int, domains: int) -> networks.Network:
    return networks.build(s, classes)


def raise_weights(q: Tensor, risks: Tensor, eta: float) -> Tensor:
    """Algorithm 1: q_m becomes q_m exp(eta risk_m), and the weights are scaled to sum to 1. Both are (sources,)."""
    q = q * (eta * risks).exp()
    return q / q.sum()


class Weights(nn.Module):
    """q is a buffer, so that checkpoints hold it."""

    def __init__(self, domains: int) -> None:
        super().__init__()
        self.q = nn.Buffer(torch.full((domains,), 1 / domains))


def train(run: runner.Run[Settings]) -> None:
    s = run.settings
    run.need_domains()
    model = run.setup(build(s, run.classes, run.domains), balanced=True)
    weights = run.keep(Weights(run.domains))
    optimiser = run.optimiser(model.parameters())
    forward = run.compile(model)
    for x, y, d in run:
        logits = forward(x).logits.float()
        losses = run.whole(F.cross_entropy(logits, y, reduction="none", label_smoothing=s.label_smoothing))
        member = F.one_hot(run.whole(d), run.domains).float()  # (B, sources)
        risks = losses @ member / member.sum(0)
        weights.q.copy_(raise_weights(weights.q, risks.detach(), s.eta))
        if run.class_weights is not None:  # q follows the plain risks, and the network the class-weighted ones
            risks = (losses * run.class_weights[run.whole(y)]) @ member / member.sum(0)
        run.step(weights.q @ risks, optimiser, task=risks.mean(), worst=risks.max())


if __name__ == "__main__":
    runner.main(__name__)
