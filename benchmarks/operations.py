"""Counts the operations that a GPU would have to launch for one training step. It needs no GPU.

    python benchmarks/operations.py

The tensors are on torch's meta device, where nanoDG takes the same path as on CUDA. Views are not counted.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision import models

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from nanodg import networks, settings  # noqa: E402
from nanodg.reports import tables  # noqa: E402
from nanodg.training import augment, batches, devices  # noqa: E402

META = torch.device("meta")
AUGMENTATIONS = ("crop", "flip", "colour", "grey")


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            self.count += 1
        return func(*args, **(kwargs or {}))


def count(action: Callable[[], object]) -> int:
    with Counter() as counter:
        action()
    return int(counter.count)


def forward_and_backward(logits: Callable[[Tensor], Tensor]) -> int:
    x = torch.empty(32, 3, 224, 224, device=META)
    y = torch.zeros(32, dtype=torch.int64, device=META)
    return count(lambda: F.cross_entropy(logits(x), y).backward())


def ours_and_torchvisions(backbone: str) -> tuple[int, int]:
    """Both have frozen batch-norm statistics."""
    ours = networks.build(settings.Shared(backbone=backbone, image_size=32), 7)
    devices.move(ours, META)
    plain: nn.Module = models.get_model(backbone, num_classes=7).to(META).eval()
    return forward_and_backward(lambda x: ours(x).logits), forward_and_backward(plain)


def augmentation() -> int:
    """The plain recipe does this on the CPU, in its DataLoader."""
    pixels = torch.empty(32, 224, 224, 3, dtype=torch.uint8, device=META)
    draws = torch.empty(32, augment.DRAWS, device=META)
    return count(lambda: batches.to_images(pixels, 224, lambda x: augment.apply(x, AUGMENTATIONS, draws)))


def table() -> str:
    rows = [["operations, forward and backward", "nanoDG", "torchvision", "ratio"]]
    for backbone in "resnet18", "resnet50":
        ours, plain = ours_and_torchvisions(backbone)
        rows.append([backbone, str(ours), str(plain), f"{ours / plain:.2f}"])
    return f"{tables.grid(rows)}\n\nAugmenting a batch on the device adds {augmentation()}."


if __name__ == "__main__":
    print(table())
