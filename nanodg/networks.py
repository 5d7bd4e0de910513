"""The networks that a method builds on. nanodg/backbones has the layers of each."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from nanodg import Error, settings
from nanodg.backbones import base, choosing, digit_nets, imagenet

Network = base.Network
Output = base.Output
Classifier = base.Classifier
FROM_FILES: dict[str, Callable[[], nn.Sequential]] = {}  # `stages` of each --backbone FILE.py that the user has named
MAX_PARAMETERS = 2_000_000_000


def build(s: settings.Shared, classes: int, deeper: bool = False) -> Network:
    """`s.backbone` with random weights. If `classes` is 0, it has no last layer.

    `deeper` gives the next larger model, or a digit net with one more convolution in each stage.
    """
    if s.backbone in choosing.DIGIT_NETS:
        return digit_nets.build(s.backbone, s.image_size, classes, deeper)
    if deeper and s.backbone not in choosing.NEXT_LARGER:
        raise Error(f"nanoDG knows no deeper version of {s.backbone}; run unconditional with a larger --backbone")
    if s.backbone.endswith(".py"):
        network = digit_nets.FromFile(FROM_FILES[s.backbone](), s.image_size, classes, nn.AdaptiveAvgPool2d(1))
        network.name = Path(s.backbone).name
        network.pretrained = s.weights != "none"
        return network.train()
    name = choosing.NEXT_LARGER[s.backbone] if deeper else s.backbone
    if s.backbone in choosing.RESNETS:
        return imagenet.ResNet(name, s.image_size, classes, pretrained=s.weights != "none")
    if s.backbone in choosing.ALEXNETS:
        return imagenet.AlexNet(name == "alexnet-fc6", s.image_size, classes)
    from nanodg.backbones import timm_models

    check_size(sum(p.numel() for p in timm_models.outline(name).parameters()), "give a smaller --backbone")
    return timm_models.TimmNetwork(name, s.image_size, classes, pretrained=s.weights != "none")


def domain_net(s: settings.Shared, domains: int, small: bool) -> Network:
    """Monteiro et al.'s M_domain: at the size that they use for this backbone, or a small one."""
    if s.backbone in choosing.DIGIT_NETS or small:
        return digit_nets.domain_net(s.backbone, s.image_size, domains, small)
    return build(s, domains)


def classifier_width(network: Network) -> int:
    """The width of the last layer's input, for a network that was built without one."""
    return network.classify(torch.zeros(1, network.width)).shape[1]


def check_size(parameters: int, remedy: str) -> None:
    if parameters > MAX_PARAMETERS:
        raise Error(f"the model would have {parameters:,} parameters, past {MAX_PARAMETERS:,}; {remedy}")
