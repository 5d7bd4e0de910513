"""CIDDG's single step as Ganin et al. take it: lambda scales the reversed gradient alone.

    python examples/ciddg_full_weight.py --dataset rotated-mnist --preset paper --target 90

The network gets the gradient of Eq. 17, and the discriminators get one that is 1 / lambda times as large.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from nanodg import ciddg, runner, settings

METHODS = ("ciddg", "deep-domain", "deep-conditional", "deep-normalized")
Settings = ciddg.Settings
build = ciddg.build


def preset(s: settings.Shared) -> dict[str, Any]:
    return ciddg.preset(s) | {"discriminator_steps": 0}


def loss_of(
    model: ciddg.Model, x: Tensor, y: Tensor, d: Tensor, counts: Tensor, progress: Tensor, s: Settings
) -> Tensor:
    out = model(x)
    l_cla = F.cross_entropy(out.logits, y, label_smoothing=s.label_smoothing)
    betas = ciddg.betas_for(s, counts)
    factor = ciddg.lambda_for(s, counts) * (ciddg.ramp(progress) if s.ramp else 1.0)
    loss, _ = ciddg.adversarial_loss(model, l_cla, out.features, y, d, counts, betas, lam=1.0, factor=factor)
    return loss


def train(run: runner.Run[Settings]) -> None:
    s = run.settings
    run.need_domains()
    model = run.setup(build(s, run.classes, run.domains))
    optimiser = run.optimiser(model.parameters())
    forward = run.compile(loss_of)
    for x, y, d in run:
        run.step(forward(model, x, y, d, run.counts, run.progress, s), optimiser)


if __name__ == "__main__":
    runner.main(__name__)
