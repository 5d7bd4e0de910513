"""How long each backbone's first pass over PACS takes under --preset frozen. Run nothing else beside it.

    python benchmarks/first_pass.py --record results/first-pass.json

It needs PACS and the backbones' weights. It times a few batches in float32, and scales that to the whole dataset.
"""

import time
from pathlib import Path

import harness
import numpy as np
import torch

from nanodg import conditional, console, files, settings
from nanodg.datasets import catalogue
from nanodg.reports import tables
from nanodg.training import batches, devices, features, loading

BACKBONES = {  # and their image sizes
    "vit_small_patch14_dinov2.lvd142m": 126,
    "vit_base_patch14_dinov2.lvd142m": 126,
    "vit_large_patch14_dinov2.lvd142m": 126,
    "vit_base_patch32_clip_quickgelu_224.openai": 224,
    "vit_base_patch16_clip_quickgelu_224.openai": 224,
    "vit_large_patch14_clip_quickgelu_224.openai": 182,
}
BATCHES = 2


def minutes(backbone: str, image_size: int, device: torch.device) -> float:
    flags = dict(dataset="pacs", preset="frozen", target="sketch", backbone=backbone, image_size=image_size)
    s, _ = settings.resolve(conditional, flags)
    split = loading.load(s).train
    trunk = features.shared_trunk(features.TrunkSpec(s.backbone, image_size, s.weights, "", torch.float32), device)
    list(features.extract(trunk, split, np.arange(4), device))  # to warm up
    rows = np.arange(BATCHES * batches.scoring_batch_size(image_size, device))
    start = time.perf_counter()
    list(features.extract(trunk, split, rows, device))
    seconds_each = (time.perf_counter() - start) / len(rows)
    return seconds_each * sum(catalogue.BENCHMARKS["pacs"].images.values()) / 60


def main() -> None:
    parser = console.parser(__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--record", type=Path, metavar="FILE", help="write the times as JSON")
    args = parser.parse_args()
    device = devices.pick(args.device)
    with devices.prepared(device):
        times = {backbone: round(minutes(backbone, size, device), 2) for backbone, size in BACKBONES.items()}
    if args.record:
        files.write_json(args.record, {"machine": harness.machine(device), "minutes": times})
    print(f"{harness.machine(device)}\n")
    print(tables.grid([["backbone", "minutes"], *([name, f"{value:.1f}"] for name, value in times.items())]))


if __name__ == "__main__":
    with console.command():
        main()
