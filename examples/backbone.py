"""A backbone of your own. Copy this file, change the layers, and give it to any deep method:

    python conditional.py --dataset pacs --backbone examples/backbone.py
    python predict.py RUN photo.jpg --backbone examples/backbone.py

nanoDG averages the last feature map over its positions, and adds the last layer. `--weights FILE` takes a file from
`torch.save(stages().state_dict(), FILE)`, and `--freeze` counts the convolutions and linear layers.
"""

from torch import nn


def stage(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel_size=3, stride=2, padding=1, bias=False),
        nn.GroupNorm(4, outputs),
        nn.ReLU(),
    )


def stages() -> nn.Sequential:
    """Each child is a stage, and FiLM follows each.

    The first takes (B, 3, H, W) RGB images in [0, 1], and each returns a feature map (B, C, H, W).
    """
    return nn.Sequential(stage(3, 16), stage(16, 32), stage(32, 64), stage(64, 128))
