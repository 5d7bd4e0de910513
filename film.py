"""Feature-wise linear modulation (FiLM) and its penalty: Monteiro et al. 2021, Eq. 4 and 7.

This file imports torch alone, so it can be pasted anywhere.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FiLM(nn.Module):
    """Eq. 3 and 4: FiLM(x, z) = (W1 z + b1) * x + (W2 z + b2), with an elementwise product.

    x: (B, C, H, W) and z: (B, z_width). `shape` is the shape of one image's scale and offset:
    (C, 1, 1) modulates each channel, and (C, H, W) each element.
    Section 4.3 drops the scale or the offset. A dropped scale is 1, and a dropped offset is 0.
    """

    def __init__(self, z_width: int, shape: tuple[int, ...], scale: bool = True, offset: bool = True) -> None:
        super().__init__()
        self.shape = torch.Size(shape)
        self.scale = nn.Linear(z_width, self.shape.numel()) if scale else None  # W1, b1
        self.offset = nn.Linear(z_width, self.shape.numel()) if offset else None  # W2, b2
        # Start as the identity, so that a pretrained network keeps what it knows.
        if self.scale is not None:
            nn.init.zeros_(self.scale.weight)
            nn.init.ones_(self.scale.bias)
        if self.offset is not None:
            nn.init.zeros_(self.offset.weight)
            nn.init.zeros_(self.offset.bias)

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        if self.scale is not None:
            x = x * self._linear(self.scale, z).to(x.dtype)
        if self.offset is not None:
            x = x + self._linear(self.offset, z).to(x.dtype)
        return x

    def _linear(self, layer: nn.Linear, z: Tensor) -> Tensor:
        """W z + b in the precision of the weights. In 16 bits, a scale of 1.001 would round to 1.

        That helps where x is float32, as a transformer's tokens are. A 16-bit x rounds the result anyway.
        """
        with torch.autocast(z.device.type, enabled=False):
            return layer(z.to(layer.weight.dtype)).view(-1, *self.shape)


def penalty(pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Eq. 7: Omega = 1/|F| sum_k MSE(x_k, FiLM_k(x_k, z)), how far the layers are from the identity.

    pairs: the input and the output of each FiLM layer. Returns a scalar.
    """
    errors = [F.mse_loss(after, before) for before, after in pairs]
    return torch.stack(errors).mean()
