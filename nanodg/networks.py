"""The networks that a method builds on. nanodg/backbones has the layers of each."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import nn

from nanodg import Error, settings
from nanodg.backbones import base, choosing, digit_nets, frozen, imagenet

Network = base.Network
Output = base.Output
Classifier = base.Classifier
Standardise = base.Standardise
Needs = base.Needs
needs = base.needs
style = base.style
FROM_FILES: dict[str, Callable[[], nn.Sequential]] = {}  # `stages` of each --backbone FILE.py that the user has named
MAX_PARAMETERS = 2_000_000_000


def build(s: settings.Shared, classes: int, deeper: bool = False) -> Network:
    """`s.backbone` with random weights, or under --preset frozen, a head on its features.

    If `classes` is 0, it has no last layer.
    `deeper` gives the next larger model, or a digit net with one more convolution in each stage.
    """
    if s.backbone in choosing.DIGIT_NETS and s.preset != "frozen":
        return digit_nets.build(s.backbone, s.image_size, classes, deeper)
    if deeper and s.backbone not in choosing.NEXT_LARGER:
        raise Error(f"nanoDG knows no deeper version of {s.backbone}; run unconditional with a larger --backbone")
    name = choosing.NEXT_LARGER[s.backbone] if deeper else s.backbone
    if s.preset == "frozen":
        return frozen.task_head(_trunk_shape(name, s.image_size), classes)
    return backbone(name, s.image_size, classes, pretrained=s.weights != "none")


def without_new_layers(s: settings.Shared, classes: int) -> Network:
    """Like `build`, but its features are the backbone's own under every preset. So they need no training."""
    if s.preset == "frozen":
        return frozen.linear_head(_trunk_shape(s.backbone, s.image_size), classes)
    return build(s, classes)


def backbone(name: str, size: int, classes: int, pretrained: bool) -> Network:
    """The network of this name. `pretrained` says that weights will be loaded into it."""
    if name in choosing.DIGIT_NETS:
        return digit_nets.build(name, size, classes, deeper=False)
    if name.endswith(".py"):
        network = digit_nets.FromFile(FROM_FILES[name](), size, classes, nn.AdaptiveAvgPool2d(1))
        network.name = Path(name).name
        network.pretrained = pretrained
        return network.train()
    if name in choosing.RESNETS:
        return imagenet.ResNet(name, size, classes, pretrained)
    if name in choosing.ALEXNETS:
        return imagenet.AlexNet(name == "alexnet-fc6", size, classes)
    from nanodg.backbones import timm_models

    check_size(sum(p.numel() for p in timm_models.outline(name).parameters()), "give a smaller --backbone")
    return timm_models.TimmNetwork(name, size, classes, pretrained)


def _trunk_shape(name: str, size: int) -> frozen.TrunkShape:
    return _measured(name, size, FROM_FILES.get(name))


@cache
def _measured(name: str, size: int, from_file: object) -> frozen.TrunkShape:
    """`from_file` is only a part of the cache's key, since a user's file may have been edited."""
    with torch.random.fork_rng(devices=[]):  # so that a head's weights are the same if this comes from the cache
        network = backbone(name, size, 0, pretrained=True)
    first_stage_channels = network.shapes[0][0]
    return frozen.TrunkShape(name, network.width, 2 * first_stage_channels)


def domain_net(s: settings.Shared, domains: int, small: bool) -> Network:
    """Monteiro et al.'s M_domain: at the size that they use for this backbone, or a small one."""
    if s.preset == "frozen" and small:
        return frozen.style_head(_trunk_shape(s.backbone, s.image_size), domains)
    if s.preset != "frozen" and (small or s.backbone in choosing.DIGIT_NETS):
        return digit_nets.domain_net(s.backbone, s.image_size, domains, small)
    return build(s, domains)


def classifier_width(network: Network) -> int:
    """The width of the last layer's input, for a network that was built without one."""
    return network.classify(torch.zeros(1, network.width)).shape[1]


def check_size(parameters: int, remedy: str) -> None:
    if parameters > MAX_PARAMETERS:
        raise Error(f"the model would have {parameters:,} parameters, past {MAX_PARAMETERS:,}; {remedy}")
