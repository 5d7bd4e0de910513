"""Li et al. 2018, conditional invariant deep domain generalization, in one file that needs only torch and torchvision.

    python examples/ciddg_standalone.py    # downloads MNIST into data/, or reads it from --data-root

Each source gives the ten classes its own colours, so colour predicts the class there, and misleads on the target. The
sources also have different class priors. Discriminators learn to predict the domain from the features, and the feature
extractor learns to make them fail. The script trains three models, and scores their last weights on the target:
- ERM (empirical risk minimisation) has no discriminator, and relies on the colour.
- marginal has one discriminator, without beta. The class reveals the domain here, so hiding one hides the other too.
- CIDDG has a discriminator for each class, and one more whose images are weighted to cancel the priors.

The paper updates all networks in one step (Eq. 17), and the discriminators then lag behind. So here they first take
steps of their own on recent, normalised features. The reversed gradient also grows from 0 to 1 during training.

There are C domains and L classes. counts[m, j] is N_j^m, the number of images of class j in domain m, of N in all.
"""

import argparse
from collections import deque

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import datasets

C = 3
L = 10
COLOURS = [(2, 0, 0), (0, 2, 0), (0, 0, 2), (2, 2, 0), (2, 0, 2), (0, 2, 2), (2, 2, 2), (2, 1, 0), (1, 0, 2), (0, 2, 1)]
STEPS = 1000
BATCH_SIZE = 96
LEARNING_RATE = 3e-3
PRIOR_SHIFT = 0.9  # this share of each class goes to one source, and the rest to any
STRENGTH = 0.5  # lambda times the number of mean cross-entropies in Eq. 15
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_data(root: str) -> tuple[tuple[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]:
    """The sources' images, classes and domains; and the target's images and classes."""
    orders = np.stack([np.random.default_rng(m).permutation(L) for m in range(C + 1)])
    palettes = torch.tensor(COLOURS)[orders] / 2  # (C + 1, L, 3); the last is the target's
    train = datasets.MNIST(root, train=True, download=True)
    test = datasets.MNIST(root, train=False, download=True)
    d = torch.randint(C, (len(train),))  # each image goes to one source
    d = torch.where(torch.rand(len(d)) < PRIOR_SHIFT, train.targets % C, d)
    x = train.data[:, None] / 255 * palettes[d, train.targets, :, None, None]  # (N, 1, 28, 28) times (N, 3, 1, 1)
    target_x = test.data[:, None] / 255 * palettes[C, test.targets, :, None, None]
    return (x.to(DEVICE), train.targets.to(DEVICE), d.to(DEVICE)), (target_x.to(DEVICE), test.targets.to(DEVICE))


def beta(counts: Tensor) -> Tensor:
    """Eq. 12: beta^m(j) = N^m / (L N_j^m). It weights a domain's images so that all classes count equally."""
    domain_sizes = counts.sum(1, keepdim=True)
    return torch.where(counts > 0, domain_sizes / (L * counts), 0)


def conditional_loss(logits: Tensor, y: Tensor, d: Tensor, counts: Tensor) -> Tensor:
    """Eq. 13, summed over classes and negated. logits: (B, C), each image's from its own class's discriminator."""
    scale = counts.sum() / len(y)  # N / B, because the paper's sums run over N images and a batch has B
    weights = scale / counts[d, y]
    return (weights * F.cross_entropy(logits, d, reduction="none")).sum()


def marginal_loss(logits: Tensor, y: Tensor, d: Tensor, counts: Tensor, betas: Tensor) -> Tensor:
    """Eq. 14, negated. logits: (B, C), from the one discriminator for all classes."""
    scale = counts.sum() / len(y)
    weights = scale * betas[d, y] / counts.sum(1)[d]
    return (weights * F.cross_entropy(logits, d, reduction="none")).sum()


def total_loss(l_cla: Tensor, l_con: Tensor, l_norm: Tensor, lam: float) -> Tensor:
    """Eq. 15 has a minus before these cross-entropies. Here `reverse` supplies it, for the feature extractor alone."""
    return l_cla + lam * (l_con + l_norm)


def reverse(x: Tensor, factor: float) -> Tensor:
    """Section 4.3, the gradient reversal layer. Its value is x, and its gradient is multiplied by -factor."""
    zero = x - x.detach()  # its value is 0, and its gradient is that of x
    return x.detach() - factor * zero


def ramp(progress: float) -> float:
    """Ganin et al.'s schedule, from 0 to 1 over training. Early on, the discriminators' gradient is unreliable."""
    return float(np.tanh(5 * progress))


class Model(nn.Module):
    """Figure 1: the features F_f, and the classifier F_c."""

    def __init__(self) -> None:
        super().__init__()
        first = nn.Sequential(nn.Conv2d(3, 16, 5, stride=2, padding=2), nn.ReLU())
        second = nn.Sequential(nn.Conv2d(16, 32, 5, stride=2, padding=2), nn.ReLU())
        self.embed = nn.Sequential(first, second, nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU())
        self.classify = nn.Linear(128, L)


def discriminator() -> nn.Sequential:
    return nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, C))


class Discriminators(nn.Module):
    """Figure 1: a discriminator F_d^j for each class, and F_p for all classes."""

    def __init__(self, method: str) -> None:
        super().__init__()
        self.method = method
        self.by_class = nn.ModuleList(discriminator() for _ in range(L))
        self.marginal = discriminator()

    def forward(self, features: Tensor, y: Tensor, d: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the conditional loss and the marginal loss."""
        # Otherwise the features could raise the losses just by growing. With eps = 1, small ones are not magnified.
        features = F.layer_norm(features, (128,), eps=1.0)
        if self.method == "marginal":  # an ordinary adversary
            return features.new_zeros(()), marginal_loss(self.marginal(features), y, d, counts, torch.ones_like(counts))
        all_logits = torch.stack([network(features) for network in self.by_class])  # (L, B, C)
        own_logits = all_logits[y, torch.arange(len(y), device=y.device)]
        l_con = conditional_loss(own_logits, y, d, counts)
        l_norm = marginal_loss(self.marginal(features), y, d, counts, beta(counts))
        return l_con, l_norm


def train(sources: tuple[Tensor, Tensor, Tensor], steps: int, seed: int, method: str) -> Model:
    torch.manual_seed(seed)  # so all models start alike, and get the same batches
    model = Model().to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]  # that order is faster
    discriminators = Discriminators(method).to(DEVICE)
    terms = C if method == "marginal" else L * C + C  # one for each domain, and one for each class and domain
    optimiser = torch.optim.Adam(model.parameters())
    # The rate rises and then falls; Adam's momentum is left alone.
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, LEARNING_RATE, steps, cycle_momentum=False)
    # Little momentum lets the discriminators follow the moving features.
    their_optimiser = torch.optim.Adam(discriminators.parameters(), LEARNING_RATE, betas=(0.5, 0.99), fused=True)
    _, classes, domains = sources
    counts = torch.bincount(domains * L + classes, minlength=C * L).view(C, L)
    recent: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=4)
    for step in range(steps):
        rows = torch.randint(len(classes), (BATCH_SIZE,))
        x, y, d = (tensor[rows] for tensor in sources)
        features = model.embed(x)
        loss = F.cross_entropy(model.classify(features), y)
        if method != "ERM":
            # The discriminators learn to decrease the domain losses, on the last four batches.
            recent.append((features.detach(), y, d))
            joined = [torch.cat(parts) for parts in zip(*recent, strict=True)]  # the features, classes and domains
            for _ in range(2):
                l_con, l_norm = discriminators(*joined, counts)
                their_optimiser.zero_grad()
                (l_con + l_norm).backward()
                their_optimiser.step()
            # The reversed gradient makes the feature extractor increase both domain losses.
            l_con, l_norm = discriminators(reverse(features, ramp(step / steps)), y, d, counts)
            loss = total_loss(loss, l_con, l_norm, lam=STRENGTH / terms)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return model


@torch.no_grad()
def accuracy(model: Model, x: Tensor, y: Tensor) -> float:
    predicted = torch.cat([model.classify(model.embed(batch)).argmax(1) for batch in x.split(500)])
    return 100 * (predicted == y).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", default="data", help="where MNIST is, or is to be downloaded")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=STEPS)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    sources, target = make_data(args.data_root)
    for method in "ERM", "marginal", "CIDDG":
        model = train(sources, args.steps, args.seed, method)
        print(f"accuracy on the unseen palette, {method}: {accuracy(model, *target):.2f}%", flush=True)


if __name__ == "__main__":
    main()
