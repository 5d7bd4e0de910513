"""Monteiro et al. in an ordinary PyTorch loop, without nanoDG's runner. It trains in a few seconds.

The sources are digits turned by 0, 45, ..., 315 degrees, and the target is turned by 200.
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torchvision.transforms.v2.functional import InterpolationMode, rotate

from nanodg import conditional, film

torch.manual_seed(0)
digits = load_digits()
images = F.interpolate(torch.tensor(digits.images).float()[:, None] / 16, size=16, mode="bilinear")
labels = torch.tensor(digits.target)
sources = torch.stack([rotate(images[:1400], 45 * m, InterpolationMode.BILINEAR) for m in range(8)])
target = rotate(images[1400:], 200, InterpolationMode.BILINEAR)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.domain_body = nn.Sequential(nn.Flatten(), nn.Linear(16 * 16, 64), nn.ReLU())
        self.domain_head = nn.Linear(64, 8)
        self.task_body = nn.Sequential(nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU())
        self.film = film.FiLM(z_width=64, shape=(16, 1, 1))
        self.task_head = nn.Sequential(nn.Flatten(), nn.Linear(16 * 6 * 6, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the class logits, the domain logits, and the FiLM penalty."""
        z = self.domain_body(x)
        before = self.task_body(x)
        after = self.film(before, z)  # Eq. 4
        return self.task_head(after), self.domain_head(z), film.penalty([(before, after)])  # Eq. 7


model = Model()
optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
for _ in range(800):
    rows = torch.randint(1400, (64,))
    d = torch.randint(8, (64,))
    logits, domain_logits, omega = model(sources[d, rows])
    task_loss = F.cross_entropy(logits, labels[rows])
    domain_loss = F.cross_entropy(domain_logits, d)
    loss = conditional.total_loss(task_loss, domain_loss, omega, lam=0.5, gamma=0.01)  # Eq. 8
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()

logits, _, _ = model(target)
accuracy = 100 * (logits.argmax(1) == labels[1400:]).float().mean().item()
print(f"accuracy on the unseen angle: {accuracy:.1f}%")
