"""SWAD (Cha et al., NeurIPS 2021): average the weights of every step in the valley of the validation loss.

The valley starts where the loss stops falling, and ends where it has clearly risen again. The paper trains at a
constant rate, and stops at the end of the valley. Here the run has the schedule and the length of all other methods.

python examples/swad.py --dataset rotated-digits --target 90
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanodg import networks, runner, settings

METHODS = ("swad",)


@dataclass(frozen=True)
class Settings(settings.Shared):
    checks: int = settings.option(25, "how often to compute the validation loss", low=1)
    optimum_patience: int = settings.option(3, "N_s: checks without a lower loss that start the valley", low=1)
    overfit_patience: int = settings.option(6, "N_e: checks with a high loss that end it", low=1)
    tolerance: float = settings.option(1.3, "r: a loss is high above this multiple of that at the start", low=1)


def preset(s: settings.Shared) -> dict[str, Any]:
    """The valley takes the place of the shared recipe's average, and of its choice among checkpoints."""
    return settings.preset(s) | {"average": 0.0, "evaluations": 1}


def build(s: Settings, classes: int, domains: int) -> networks.Network:
    return networks.build(s, classes)


def valley(losses: list[float], s: Settings) -> range:
    """Algorithm 1: the checks that lie in the valley. If the loss never stops falling, that is the last one."""
    starts = range(len(losses) - s.optimum_patience + 1)
    start = next((k for k in starts if losses[k] == min(losses[k : k + s.optimum_patience])), None)
    if start is None:
        return range(len(losses) - 1, len(losses))
    threshold = s.tolerance * sum(losses[start : start + s.optimum_patience]) / s.optimum_patience
    ends = range(start + 1, len(losses) - s.overfit_patience + 1)
    end = next((k for k in ends if min(losses[k : k + s.overfit_patience]) > threshold), len(losses))
    return range(start, end)


class Segments(nn.Module):
    """For each check: the steps since the one before, the sum of their weights, and the loss.

    That is --checks copies of the trained weights, so lower it for a large model.
    """

    def __init__(self, checks: int, size: int) -> None:
        super().__init__()
        self.steps = nn.Buffer(torch.zeros(checks))
        self.sums = nn.Buffer(torch.zeros(checks, size))
        self.losses = nn.Buffer(torch.zeros(checks))


def trained_tensors(model: nn.Module) -> list[Tensor]:
    """The weights that learn, and batch norm's statistics."""
    statistics = [buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))]
    return [p.detach() for p in model.parameters() if p.requires_grad] + statistics


def train(run: runner.Run[Settings]) -> None:
    s = run.settings
    model = run.setup(build(s, run.classes, run.domains))
    tensors = trained_tensors(model)
    sizes = [tensor.numel() for tensor in tensors]
    checks = min(s.checks, run.steps)
    segments = run.keep(Segments(checks, sum(sizes)))
    optimiser = run.optimiser(model.parameters())
    forward = run.compile(model)
    for x, y, _ in run:
        loss = F.cross_entropy(forward(x).logits.float(), y, label_smoothing=s.label_smoothing)
        run.step(loss, optimiser, task=loss)

        k = run.done * checks // run.steps  # the segment of this step
        segments.steps[k] += 1
        segments.sums[k] += torch.cat([tensor.flatten() for tensor in tensors])
        ends_segment = (run.done + 1) * checks // run.steps > k
        if ends_segment:
            segments.losses[k] = run.validation_loss()

        if run.done + 1 == run.steps:  # the run scores and saves the weights that the model has now
            chosen = list(valley(segments.losses.tolist(), s))
            mean = segments.sums[chosen].sum(0) / segments.steps[chosen].sum()
            for tensor, values in zip(tensors, mean.split(sizes), strict=True):
                tensor.copy_(values.view(tensor.shape))


if __name__ == "__main__":
    runner.main(__name__)
