"""Feature-wise linear modulation and its penalty: Monteiro et al. 2021, Eq. 4 and 7.

This file imports torch alone, so it can be pasted anywhere.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class FiLM(nn.Module):
    """Eq. 3 and 4: FiLM(x, z) = (W1 z + b1) * x + (W2 z + b2), with an elementwise product.

    x: (B, C, H, W) and z: (B, z_width). `shape` is what one image's scale and offset cover:
    (C, 1, 1) modulates each channel, (C, H, W) each element.
    A dropped scale is 1 and a dropped offset is 0 (section 4.3).
    """

    def __init__(self, z_width: int, shape: Sequence[int], scale: bool = True, offset: bool = True) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.scale = nn.Linear(z_width, math.prod(shape)) if scale else None  # W1, b1
        self.offset = nn.Linear(z_width, math.prod(shape)) if offset else None  # W2, b2
        # Start as the identity, so that a pretrained network keeps what it knows.
        for linear, bias in (self.scale, 1.0), (self.offset, 0.0):
            if linear is not None:
                nn.init.zeros_(linear.weight)
                nn.init.constant_(linear.bias, bias)

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        if self.scale is not None:
            x = x * self.scale(z).view(-1, *self.shape)
        if self.offset is not None:
            x = x + self.offset(z).view(-1, *self.shape)
        return x


def penalty(pairs: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """Eq. 7: Omega = 1/|F| sum_k MSE(x_k, FiLM_k(x_k, z)), how far the layers are from the identity.

    pairs: the input and the output of each FiLM layer. Returns a scalar.
    """
    return torch.stack([(after - before).square().mean() for before, after in pairs]).mean()
