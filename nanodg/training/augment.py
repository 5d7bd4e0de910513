"""Augmentation of a whole batch at once, on its device.

The functions here are not random. They take `u`, a row of uniform numbers in [0, 1) for each image.
"""

import math
from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from nanodg import data

# What each column of u decides
AREA, RATIO, CROP_X, CROP_Y, SHIFT_X, SHIFT_Y, FLIP = range(7)
BRIGHTNESS, CONTRAST, SATURATION, HUE, GREY, SHARPNESS, JITTER_CONTRAST = range(7, 14)
DRAWS = 14
TEXTURE_DRAWS = 83  # further columns for "texture": how many passes, whether at all, and a 3x3x3x3 kernel


def draws_per_image(names: Collection[str]) -> int:
    return DRAWS + TEXTURE_DRAWS if "texture" in names else DRAWS


def apply(x: Tensor, names: Collection[str], u: Tensor) -> Tensor:
    """x: (B, C, S, S) in [0, 1], and u: (B, draws_per_image)."""
    if "crop" in names or "flip" in names or "shift" in names:
        x = _move(x, names, u)
    if "colour" in names or "grey" in names:
        x = _colour(x, names, u)
    if "jitter" in names:
        x = _jitter(x, u)
    if "texture" in names:
        x = _texture(x, u[:, DRAWS:])
    return x


def _between(u: Tensor, low: float, high: float) -> Tensor:
    return low + (high - low) * u


def _move(x: Tensor, names: Collection[str], u: Tensor) -> Tensor:
    """Crop, shift and flip, as one resampling. Coordinates run from -1 to 1 across the image."""
    size = x.shape[3]
    scale = torch.ones_like(u[:, :2])  # (B, 2): the width and height of the window that is read
    centre = torch.zeros_like(u[:, :2])
    if "crop" in names:  # 70 to 100% of the area, in proportions from 3:4 to 4:3 as far as they fit
        area = _between(u[:, AREA], 0.7, 1)
        largest_log_ratio = (-area.log()).clamp(max=math.log(4 / 3))
        ratio = (largest_log_ratio * _between(u[:, RATIO], -1, 1)).exp()
        scale = torch.stack([area * ratio, area / ratio], 1).sqrt()
        centre = (1 - scale) * _between(u[:, CROP_X : CROP_Y + 1], -1, 1)
    if "shift" in names:  # by whole pixels, up to 2 in 28
        limit = max(size // 14, 1)
        pixels = (u[:, SHIFT_X : SHIFT_Y + 1] * (2 * limit + 1)).floor() - limit
        centre = centre + pixels * 2 / size
    if "flip" in names:
        scale[:, 0] *= torch.where(u[:, FLIP] < 0.5, -1, 1)
    pixel_centres = (torch.arange(size, device=x.device) * 2 + 1) / size - 1
    across, down = (scale[:, :, None] * pixel_centres + centre[:, :, None]).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(across[:, None, :], down[:, :, None]), 3)
    padding = "zeros" if "shift" in names else "reflection"
    return F.grid_sample(x, grid, padding_mode=padding, align_corners=False)


def _colour(x: Tensor, names: Collection[str], u: Tensor) -> Tensor:
    """Brightness, contrast, saturation and hue change by up to 0.3, and one image in ten turns grey.

    All five are affine in a pixel's colour, so together they are one 3x3 matrix and one offset for each image.
    """
    u = u[:, :, None, None]  # so that each column broadcasts over a 3x3 matrix
    strength = 0.3 if "colour" in names else 0.0
    brightness = _between(u[:, BRIGHTNESS], -strength, strength)
    contrast = _between(u[:, CONTRAST], -strength, strength)
    saturation = _between(u[:, SATURATION], -strength, strength)
    angle = 2 * math.pi * _between(u[:, HUE], -strength, strength)
    if "grey" in names:
        saturation = saturation.masked_fill(u[:, GREY] < 0.1, -1)

    eye = torch.eye(3, device=x.device)
    luma = 0.299 * eye[0] + 0.587 * eye[1] + 0.114 * eye[2]
    to_grey = luma.expand(3, 3)
    # Hue is a rotation about the grey axis. It acts on the colour that is left after the grey is taken out.
    rotation = angle.cos() * eye + angle.sin() * (eye.roll(1, 0) - eye.roll(-1, 0)) / 3**0.5
    colour_part = (1 + saturation) * (eye - to_grey) @ rotation
    matrix = (1 + brightness) * (1 + contrast) * (to_grey + colour_part)

    x = x.expand(-1, 3, -1, -1)
    mean_luma = x.mean((2, 3)) @ luma
    offset = -contrast * (1 + brightness) * mean_luma[:, None, None]
    return torch.baddbmm(offset, matrix, x.flatten(2)).view(x.shape).clamp_(0, 1)


def _jitter(x: Tensor, u: Tensor) -> Tensor:
    """Sharpness, x + k (x - blur(x)) for k from -1 to 3; then contrast times 0.8 to 1.5."""
    sharpness = _between(u[:, SHARPNESS], -1, 3).view(-1, 1, 1, 1)
    contrast = _between(u[:, JITTER_CONTRAST], 0.8, 1.5).view(-1, 1, 1, 1)
    x = x + sharpness * (x - data.blur(x))
    mean = x.mean((1, 2, 3), keepdim=True)
    return torch.lerp(mean, x, contrast).clamp_(0, 1)


def _texture(x: Tensor, u: Tensor) -> Tensor:
    """Half of the images pass through a random 3x3 convolution, one to four times. Shapes survive; textures do not.

    After Choi et al. 2023, Progressive Random Convolutions, without their deformation and random contrast.
    """
    passes = (u[:, 0] * 4 + 1).floor()
    passes = torch.where(u[:, 1] < 0.5, passes, 0).view(-1, 1, 1, 1)
    kernels = _between(u[:, 2:], -1, 1).view(-1, 3, 3, 3)
    x = x.expand(-1, 3, -1, -1)
    for k in range(4):
        # The batch becomes one image with a group of three channels for each, so each gets its own kernel.
        stacked = F.pad(x, (1, 1, 1, 1), "replicate").flatten(0, 1)
        filtered = F.conv2d(stacked, kernels, groups=len(x)).view(x.shape)
        filtered = (1.5 * F.instance_norm(filtered)).sigmoid()
        x = torch.where(k < passes, filtered, x)
    return x
