"""Monteiro et al. 2021, domain conditional predictors, in one file that needs only torch and torchvision.

    python examples/conditional_standalone.py    # downloads MNIST into data/, or reads it from --data-root

Each domain rotates the digits by another angle. The network M_domain learns to predict the angle, and its hidden
layer z scales and shifts the features of the classifier M_task (feature-wise linear modulation, FiLM). z adds no
information, since it is computed from the image, but it makes a classifier for all angles easier to learn.

The script also trains M_task alone (empirical risk minimisation, ERM), and scores both models' last weights on a new
angle. ERM has fewer parameters here, and a wider network would close about half of the gap.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import datasets
from torchvision.transforms.v2 import InterpolationMode, functional

SOURCES = (0, 45, 90, 135, 180, 225, 270, 315)  # degrees
TARGET = 200
STEPS = 1000
BATCH_SIZE = 96
LEARNING_RATE = 3e-3
LAMBDA = 0.5  # Eq. 8: the domain loss's share
# Eq. 8: the weight of Omega. It is off because the authors' MNIST code has none, and their PACS run has only 1e-10.
GAMMA = 0.0
Z_WIDTH = 64
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# The data


def mnist(root: str, train: bool) -> tuple[Tensor, Tensor]:
    """The images, (N, 1, 28, 28) in [0, 1], and their classes."""
    digits = datasets.MNIST(root, train=train, download=True)
    return digits.data[:, None] / 255, digits.targets


def make_data(root: str) -> tuple[tuple[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]:
    """The sources' images, classes and domains; and the target's images and classes."""
    x, y = mnist(root, train=True)
    d = torch.randint(len(SOURCES), (len(x),))  # each image goes to one source
    for m, angle in enumerate(SOURCES):
        x[d == m] = functional.rotate(x[d == m], angle, InterpolationMode.BILINEAR)
    target_x, target_y = mnist(root, train=False)
    target_x = functional.rotate(target_x, TARGET, InterpolationMode.BILINEAR)
    return (x.to(DEVICE), y.to(DEVICE), d.to(DEVICE)), (target_x.to(DEVICE), target_y.to(DEVICE))


# The equations


class FiLM(nn.Module):
    """Eq. 3 and 4: FiLM(x, z) = (W1 z + b1) * x + (W2 z + b2). x: (B, C, H, W) and z: (B, Z_WIDTH)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.scale = nn.Linear(Z_WIDTH, channels)  # W1, b1
        self.offset = nn.Linear(Z_WIDTH, channels)  # W2, b2
        # The layer starts as the identity.
        nn.init.zeros_(self.scale.weight)
        nn.init.ones_(self.scale.bias)
        nn.init.zeros_(self.offset.weight)
        nn.init.zeros_(self.offset.bias)

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        scale = self.scale(z)[:, :, None, None]
        offset = self.offset(z)[:, :, None, None]
        return scale * x + offset


def penalty(pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Eq. 7: Omega, the mean over the FiLM layers of the mean squared change that each one makes."""
    errors = [(after - before).square().mean() for before, after in pairs]
    return torch.stack(errors).mean()


def total_loss(task_loss: Tensor, domain_loss: Tensor, omega: Tensor, lam: float, gamma: float) -> Tensor:
    """Eq. 8: L = (1 - lambda) L_task + lambda L_domain + gamma Omega."""
    return (1 - lam) * task_loss + lam * domain_loss + gamma * omega


# The model


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 5, stride, padding=2), nn.MaxPool2d(2), nn.ReLU())


class Model(nn.Module):
    """M_task. If it is `conditional`, it has M_domain, and a FiLM layer after each stage."""

    def __init__(self, conditional: bool) -> None:
        super().__init__()
        self.conditional = conditional
        dense = nn.Sequential(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Unflatten(1, (128, 1, 1)))
        self.stages = nn.Sequential(convolution(1, 16), convolution(16, 32), dense)
        self.classify = nn.Linear(128, 10)
        self.infer_z = nn.Sequential(convolution(1, 8, 2), nn.Flatten(), nn.Linear(8 * 7 * 7, Z_WIDTH), nn.ReLU())
        self.classify_domain = nn.Linear(Z_WIDTH, len(SOURCES))
        self.films = nn.ModuleList(FiLM(channels) for channels in (16, 32, 128))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None, list[tuple[Tensor, Tensor]]]:
        """Algorithm 1. Returns the logits of the class and of the domain, and each FiLM layer's input and output."""
        if not self.conditional:
            return self.classify(self.stages(x).flatten(1)), None, []
        z = self.infer_z(x)  # it is not detached, so the task loss trains M_domain too
        pairs = []
        for stage, film in zip(self.stages, self.films, strict=True):
            before = stage(x)
            x = film(before, z)
            pairs.append((before, x))
        return self.classify(x.flatten(1)), self.classify_domain(z), pairs


# Training


def train(sources: tuple[Tensor, Tensor, Tensor], steps: int, seed: int, conditional: bool) -> Model:
    torch.manual_seed(seed)  # so both models start alike, and get the same batches
    model = Model(conditional).to(DEVICE)
    optimiser = torch.optim.Adam(model.parameters())
    # The rate rises and then falls; Adam's momentum is left alone.
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, LEARNING_RATE, steps, cycle_momentum=False)
    for _ in range(steps):
        rows = torch.randint(len(sources[0]), (BATCH_SIZE,))
        x, y, d = (tensor[rows] for tensor in sources)
        logits, domain_logits, pairs = model(x)
        loss = F.cross_entropy(logits, y)
        if conditional:
            loss = total_loss(loss, F.cross_entropy(domain_logits, d), penalty(pairs), LAMBDA, GAMMA)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return model


@torch.no_grad()
def accuracy(model: Model, x: Tensor, y: Tensor) -> float:
    predicted = torch.cat([model(batch)[0].argmax(1) for batch in x.split(500)])  # Eq. 5
    return 100 * (predicted == y).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", default="data", help="where MNIST is, or is to be downloaded")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=STEPS)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    sources, target = make_data(args.data_root)
    erm = accuracy(train(sources, args.steps, args.seed, conditional=False), *target)
    ours = accuracy(train(sources, args.steps, args.seed, conditional=True), *target)
    print(f"accuracy on the unseen angle: ERM {erm:.2f}%, conditional {ours:.2f}%")


if __name__ == "__main__":
    main()
