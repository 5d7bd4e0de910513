"""One batch through a method's real loop, to compare its gradients with literal formulas."""

import torch
import torch.nn.functional as F
from helpers import resolve

from nanodg.runs import registry

torch.manual_seed(0)
X, TARGET, Y, D = torch.rand(12, 3, 8, 8), torch.rand(12, 3, 8, 8), torch.randint(4, (12,)), torch.arange(12) % 3
MEMBER = F.one_hot(D).float()


class Recorder:
    """Stands in for runner.Run for one batch. It keeps the gradients of each step, and changes no weight."""

    def __init__(self, method, done=50, progress=None, **flags):
        flags |= dict(dataset="rotated-digits", backbone="digits-small", image_size=8, batch_size=12)
        if method in ("dann", "g2dm", "entropy"):
            flags.setdefault("discriminator_steps", 0)
        self.settings, self.classes, self.domains, self.balanced = resolve(method, **flags), 4, 3, True
        self.steps, self.done, self.updates = 100, done, []
        self.progress = torch.tensor(done / 100 if progress is None else progress)
        self.counts = torch.bincount(D * 4 + Y, minlength=12).view(3, 4)
        torch.manual_seed(0)
        registry.module(registry.methods()[method]).train(self)

    class_weights = None
    need_domains = log = staticmethod(lambda **_: None)
    compile = whole = keep = staticmethod(lambda x: x)
    unlabelled = staticmethod(lambda: TARGET)

    def setup(self, model, **_):
        self.model = model.eval()
        for p in getattr(model, "heads", torch.nn.Module()).parameters():  # equal heads would hide a mix-up of sources
            torch.nn.init.normal_(p, std=0.05)
        return model

    def optimiser(self, groups):
        return torch.optim.SGD(list(groups))

    def __iter__(self):
        yield X, Y, D

    def step(self, loss, *optimisers, **_):
        chosen = [p for optimiser in optimisers for group in optimiser.param_groups for p in group["params"]]
        self.updates.append(dict(zip(chosen, torch.autograd.grad(loss, chosen, materialize_grads=True), strict=True)))

    def expect(self, *steps):
        """Each step is {part of the model: the loss that it descends}. No other part may move."""
        assert len(steps) == len(self.updates)
        for update, losses in zip(self.updates, steps, strict=True):
            assert set(update) == {p for part in losses for p in part.parameters()}
            for part, loss in losses.items():
                for p in part.parameters():
                    (expected,) = torch.autograd.grad(loss, p, retain_graph=True, materialize_grads=True)
                    torch.testing.assert_close(update[p], expected, rtol=1e-3, atol=1e-8 + 1e-5 * expected.abs().max())


def as_read(features, extra_steps):
    """The features as a discriminator reads them: normalised, if it takes extra steps."""
    centred = features - features.mean(1, keepdim=True)
    return centred / (centred.square().mean(1, keepdim=True) + 1).sqrt() if extra_steps else features


def ganin(progress):
    return 2 / (1 + torch.e ** (-10 * progress)) - 1
