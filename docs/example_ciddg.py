"""Li et al. in an ordinary PyTorch loop, without nanoDG's runner. It trains in a few seconds.

The sources are digits turned by 0, 30 and 60 degrees, and the target is turned by 45.
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torchvision.transforms.v2.functional import InterpolationMode, rotate

from nanodg import ciddg

torch.manual_seed(0)
digits = load_digits()
images = F.interpolate(torch.tensor(digits.images).float()[:, None] / 16, size=16, mode="bilinear")
labels = torch.tensor(digits.target)
sources = torch.stack([rotate(images[:1400], angle, InterpolationMode.BILINEAR) for angle in (0, 30, 60)])
target = rotate(images[1400:], 45, InterpolationMode.BILINEAR)
counts = torch.bincount(labels[:1400]).repeat(3, 1)  # N_j^m: (3 domains, 10 classes)

features_of = nn.Sequential(nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 6 * 6, 64))
classifier = nn.Linear(64, 10)
by_class = ciddg.Heads(10, (64, 32, 32, 3))  # one discriminator for each class
for_all = ciddg.discriminator(64, 32, 3)  # and one for all classes
everything = nn.ModuleList([features_of, classifier, by_class, for_all])

optimiser = torch.optim.Adam(everything.parameters(), lr=2e-3)
steps = 600
for step in range(steps):
    rows = torch.randint(1400, (64,))
    d = torch.randint(3, (64,))
    y = labels[rows]
    features = features_of(sources[d, rows])
    l_cla = F.cross_entropy(classifier(features), y)
    reversed_features = ciddg.reverse(features, ciddg.ramp(step / steps))
    l_con, _ = ciddg.conditional_loss(by_class(reversed_features, y), y, d, counts)  # Eq. 13
    l_norm, _ = ciddg.marginal_loss(for_all(reversed_features), y, d, counts, ciddg.beta(counts))  # Eq. 14
    loss = ciddg.total_loss(l_cla, l_con, l_norm, lam=0.01)  # Eq. 15
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()  # Eq. 17

logits = classifier(features_of(target))
accuracy = 100 * (logits.argmax(1) == labels[1400:]).float().mean().item()
print(f"accuracy on the unseen angle: {accuracy:.1f}%")
