"""Augmentation of a whole batch at once, on its device, with its own random draw for each image."""

import math
from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

DRAWS = 14  # uniform numbers for each image
TEXTURE_DRAWS = 83  # and those that follow them for "texture"


def _between(u: Tensor, low: float, high: float) -> Tensor:
    return low + (high - low) * u


def blur(x: Tensor, before: int = 3, after: int = 3) -> Tensor:
    """A Gaussian of width 1 with taps from -before to after, and reflected edges. x: (B, C, H, W)."""
    taps = (-(torch.arange(-before, after + 1, device=x.device) ** 2) / 2).softmax(0)

    def matrix(n: int) -> Tensor:  # the filter along one axis; a product is faster than a one-channel convolution
        padded = F.pad(torch.eye(n, device=x.device), (before, after), mode="reflect")
        return (padded.unfold(1, len(taps), 1) * taps).sum(2)

    return matrix(x.shape[2]).T @ x @ matrix(x.shape[3])


def _move(x: Tensor, names: Collection[str], u: Tensor) -> Tensor:
    """Crop, flip and shift as one resampling. The image spans -1 to 1."""
    scale, centre = torch.ones_like(u[:, :2]), torch.zeros_like(u[:, :2])
    if "crop" in names:  # 70 to 100% of the area, in proportions from 3:4 to 4:3 as far as they fit
        area = _between(u[:, 0], 0.7, 1)
        ratio = ((-area.log()).clamp(max=math.log(4 / 3)) * _between(u[:, 1], -1, 1)).exp()
        scale = torch.stack([area * ratio, area / ratio], 1).sqrt()
        centre = (1 - scale) * _between(u[:, 2:4], -1, 1)
    if "shift" in names:  # whole pixels, up to 2 in 28
        most = max(x.shape[3] // 14, 1)
        centre = centre + ((u[:, 4:6] * (2 * most + 1)).floor() - most) * 2 / x.shape[3]
    if "flip" in names:
        scale[:, 0] *= 1 - 2 * (u[:, 6] < 0.5)
    pixels = (torch.arange(x.shape[3], device=x.device) * 2 + 1) / x.shape[3] - 1
    across, down = (scale[:, :, None] * pixels + centre[:, :, None]).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(across[:, None, :], down[:, :, None]), 3)
    return F.grid_sample(x, grid, padding_mode="zeros" if "shift" in names else "reflection", align_corners=False)


def _colour(x: Tensor, names: Collection[str], u: Tensor) -> Tensor:
    """Brightness, contrast, saturation and hue by up to 0.3, and grey for one image in ten.

    All five are affine in a pixel's colour, so together they are one 3x3 matrix and an offset for each image.
    """
    eye = torch.eye(3, device=x.device)
    luma = 0.299 * eye[0] + 0.587 * eye[1] + 0.114 * eye[2]
    grey = luma.expand(3, 3)
    strength = 0.3 * ("colour" in names)
    brightness, contrast, saturation, hue = _between(u[:, 7:11], -strength, strength).T[..., None, None]
    if "grey" in names:
        saturation = saturation.masked_fill(u[:, 11, None, None] < 0.1, -1)
    # Hue turns the colour about the grey axis; `grey` then restores the pixel's luma.
    turn = (2 * math.pi * hue).cos() * eye + (2 * math.pi * hue).sin() * (eye.roll(1, 0) - eye.roll(-1, 0)) / 3**0.5
    matrix = (1 + brightness) * (1 + contrast) * (grey + (1 + saturation) * (eye - grey) @ turn)
    x = x.expand(-1, 3, -1, -1)
    offset = -contrast * (1 + brightness) * (x.mean((2, 3)) @ luma)[:, None, None]
    return torch.baddbmm(offset, matrix, x.flatten(2)).view(x.shape).clamp_(0, 1)


def _jitter(x: Tensor, u: Tensor) -> Tensor:
    """Sharpness, x + k (x - blur(x)) for k from -1 to 3; then contrast times 0.8 to 1.5."""
    x = x + _between(u[:, 12, None, None, None], -1, 3) * (x - blur(x))
    return x.mean((1, 2, 3), keepdim=True).lerp(x, _between(u[:, 13, None, None, None], 0.8, 1.5)).clamp_(0, 1)


def _texture(x: Tensor, u: Tensor) -> Tensor:
    """Half of the images pass through a random 3x3 convolution, one to four times: shapes survive, textures do not.

    After Choi et al. 2023, Progressive Random Convolutions, without their deformation and random contrast.
    """
    kernels, passes = _between(u[:, 2:], -1, 1).view(-1, 3, 3, 3), (u[:, 0] * 4 + 1).floor() * (u[:, 1] < 0.5)
    x = x.expand(-1, 3, -1, -1)
    for k in range(4):  # an image is a group of three channels, and so has its own kernel
        y = F.conv2d(F.pad(x, (1, 1, 1, 1), "replicate").flatten(0, 1), kernels, groups=len(x)).view(x.shape)
        x = torch.where(k < passes.view(-1, 1, 1, 1), (1.5 * F.instance_norm(y)).sigmoid(), x)
    return x


def apply(x: Tensor, names: Collection[str], u: Tensor) -> Tensor:
    """x: (B, C, S, S) in [0, 1], and u: (B, draws) in [0, 1)."""
    if {"crop", "flip", "shift"} & set(names):
        x = _move(x, names, u)
    if {"colour", "grey"} & set(names):
        x = _colour(x, names, u)
    if "jitter" in names:
        x = _jitter(x, u)
    return _texture(x, u[:, DRAWS:]) if "texture" in names else x
