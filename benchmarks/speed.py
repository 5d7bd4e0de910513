"""nanoDG against the plain recipe, in alternation, each in a new process. Run nothing else beside it.

    python benchmarks/speed.py

Both sides train every layer, with frozen batch-norm statistics and the same kinds of augmentation, on generated
JPEGs of PACS's size. The plain recipe is DomainBed's: ImageFolder, PIL transforms in DataLoader workers, float32, Adam.
"""

import argparse
import json
import os
import statistics
import tempfile
from itertools import islice, product
from pathlib import Path
from typing import Any

import harness
import numpy as np
import operations
import torch
import torch.nn.functional as F
from PIL import Image

from nanodg import console
from nanodg.reports import tables
from nanodg.training import devices

SIZE = 224
BATCH = 32
DEFAULT = dict(backbone="vit_small_patch14_dinov2", image_size=126, freeze=0.5)  # the default recipe's network
ROWS: dict[str, dict[str, Any]] = {
    "ResNet-50, plain recipe": dict(backbone="resnet50", score=True),
    "ResNet-50, unconditional": dict(backbone="resnet50", score=True, method="unconditional"),
    "ResNet-50, conditional shared": dict(backbone="resnet50", method="conditional", domain_net="shared"),
    "ResNet-50, ciddg": dict(backbone="resnet50", method="ciddg"),
    "ResNet-50, unconditional float32": dict(
        backbone="resnet50", score=True, method="unconditional", precision="float32"
    ),
    "ResNet-18, plain recipe": dict(backbone="resnet18"),
    "ResNet-18, unconditional": dict(backbone="resnet18", method="unconditional"),
    "ResNet-50, conditional small": dict(backbone="resnet50", method="conditional", domain_net="small"),
    "ResNet-50, conditional full": dict(backbone="resnet50", method="conditional", domain_net="full"),
    "DINOv2, unconditional": dict(DEFAULT, method="unconditional"),
    "DINOv2, conditional": dict(DEFAULT, method="conditional", domain_net="shared", film_from=2, lam=0.5),
}


SUITES = {
    "all": list(ROWS)[:-4],
    "default": list(ROWS)[-2:],
    "plain": list(ROWS)[:2],
    "methods": list(ROWS)[1:4],
    "domain-nets": [*list(ROWS)[1:3], *list(ROWS)[-4:-2]],
}


def plain(dataset: str, backbone: str, warm: int, steps: int, score: bool, device: str, **_: Any) -> dict[str, float]:
    from torch.utils.data import ConcatDataset, DataLoader, RandomSampler
    from torchvision import datasets, models
    from torchvision import transforms as T

    on = devices.pick(device)
    workers = min(os.cpu_count() or 1, 8)
    finish = [T.ToTensor(), T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    augment = [T.RandomResizedCrop(SIZE, (0.7, 1)), T.RandomHorizontalFlip(), T.ColorJitter(0.3, 0.3, 0.3, 0.3)]
    transform = T.Compose([*augment, T.RandomGrayscale(), *finish])
    sources: Any = ConcatDataset(datasets.ImageFolder(Path(dataset, name), transform) for name in "abc")
    sampler = RandomSampler(sources, replacement=True, num_samples=BATCH * (warm + steps + 2 * workers))
    model = models.get_model(backbone, num_classes=7, zero_init_residual=True).to(on).eval()  # frozen statistics
    optimiser = torch.optim.Adam(model.parameters(), 5e-5)
    marks = [0.0]  # the time after each step
    for x, y in islice(DataLoader(sources, BATCH, sampler=sampler, num_workers=workers), warm + steps):
        loss = F.cross_entropy(model(x.to(on)), y.to(on))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        loss.item()
        marks.append(harness.now(on))
    figures = {"first_step": marks[1], "train": steps * BATCH / (marks[-1] - marks[warm])}
    target = datasets.ImageFolder(Path(dataset, "target"), T.Compose([T.Resize((SIZE, SIZE)), *finish]))
    loader = DataLoader(target, 64, num_workers=workers, persistent_workers=True)
    with torch.no_grad():
        for _again in range(2 if score else 0):
            start = harness.now(on)
            sum((model(x.to(on)).argmax(1) == y.to(on)).sum().item() for x, y in loader)
            figures["score"] = len(target) / (harness.now(on) - start)
    return figures


def generate(folder: Path, per_domain: int) -> None:
    rng = np.random.default_rng(0)
    for domain, k in product(["a", "b", "c", "target"], range(per_domain)):
        (folder / domain / str(k % 7)).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(256, size=(24, 24, 3), dtype=np.uint8)).resize((227, 227))
        image.save(folder / domain / str(k % 7) / f"{k}.jpg")


def best_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of the fastest of a few large convolutions."""
    rates = []
    for channels, side in (128, 28), (256, 28), (512, 14):
        x = torch.randn(BATCH, channels, side, side).to(device, dtype, memory_format=torch.channels_last)
        w = torch.randn(channels, channels, 3, 3).to(device, dtype, memory_format=torch.channels_last)
        for repeats in (1, 2, 2) if device.type == "cpu" else (10, 100):
            start = harness.now(device)
            for _ in range(repeats):
                F.conv2d(x, w, padding=1)
            rates.append(repeats * 2 * x.numel() * channels * 9 / (harness.now(device) - start))
    return max(rates)


def flops(backbone: str) -> int:
    """Of one image, forwards and back."""
    from torch.utils.flop_counter import FlopCounterMode
    from torchvision import models

    with FlopCounterMode(display=False) as counter:
        models.get_model(backbone).eval()(torch.zeros(1, 3, SIZE, SIZE)).sum().backward()
    return int(counter.get_total_flops())


Runs = dict[str, list[dict[str, float]]]  # for each row, the figures of each alternation


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def figures_table(runs: Runs) -> str:
    rows = [["", "training, images/s", "scoring, images/s", "first step, s", "memory, GB"]]
    for name, rounds in runs.items():
        row = [name]
        for key in "train", "score", "first_step", "memory":
            row.append(spread([figures[key] for figures in rounds], 1) if key in rounds[0] else "-")
        rows.append(row)
    return tables.grid(rows)


def ratios_table(runs: Runs) -> str:
    def ratio(above: str, below: str, key: str) -> str:
        return spread([a[key] / b[key] for a, b in zip(runs[above], runs[below], strict=True)], 2)

    rows = [["", "ratio"]]
    for name in runs:
        backbone = name.partition(",")[0]
        plain_recipe = f"{backbone}, plain recipe"
        if "unconditional" in name and plain_recipe in runs:
            rows.append([f"{name}: training speed over the plain recipe's", ratio(name, plain_recipe, "train")])
            if "score" in runs[name][0]:
                rows.append([f"{name}: scoring speed over the plain recipe's", ratio(name, plain_recipe, "score")])
        if "unconditional" not in name and name != plain_recipe:
            cost = ratio(f"{backbone}, unconditional", name, "train")
            rows.append([f"{name}: cost of a step over unconditional's", cost])
    return tables.grid(rows)


def flops_table(runs: Runs, device: torch.device) -> str:
    rows = [["GFLOP/s", "training ResNet-50", "best convolution", "share"]]
    for_one_image = flops("resnet50")
    for name, precision in ("ResNet-50, unconditional", "auto"), ("ResNet-50, unconditional float32", "float32"):
        dtype = devices.dtype(precision, device)
        reached = for_one_image * statistics.median(figures["train"] for figures in runs[name])
        with devices.prepared(device), devices.tf32(precision == "auto"):
            best = best_rate(device, dtype)
        rows.append([str(dtype), f"{reached / 1e9:.0f}", f"{best / 1e9:.0f}", f"{reached / best:.0%}"])
    return tables.grid(rows)


def report(runs: Runs, device: torch.device) -> None:
    print(f"{harness.machine(device)}; {SIZE} pixels, batch {BATCH}; median (least to most)\n")
    print(figures_table(runs) + "\n")
    print(ratios_table(runs) + "\n")
    print(operations.table() + "\n")
    if "ResNet-50, unconditional float32" in runs:
        print(flops_table(runs, device))


def main() -> None:
    parser = console.parser(__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=3, help="alternations")
    parser.add_argument("--suite", choices=SUITES, default="all", help="which rows to measure")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        figures_of_child = harness.ours(**args.child) if "method" in args.child else plain(**args.child)
        print(json.dumps(figures_of_child))
        return
    device = devices.pick(args.device)
    runs: Runs = {name: [] for name in SUITES[args.suite]}
    with tempfile.TemporaryDirectory() as scratch:
        generate(Path(scratch, "images"), 64 if device.type == "cpu" else 2048)
        common = dict(dataset=f"{scratch}/images", target="target", device=args.device, weights="none", score=False)
        common |= dict(image_size=SIZE, batch_size=BATCH, out=f"{scratch}/runs", cache_dir=f"{scratch}/cache")
        for _ in range(args.rounds):
            for name, figures in runs.items():
                length = dict(warm=2, steps=4)
                if "plain" in name or "float32" in name:  # these are slow
                    length = dict(warm=1, steps=2)
                if device.type != "cpu":
                    length = dict(warm=20, steps=200)
                figures.append(harness.measure(__file__, common | length | ROWS[name]))
    report(runs, device)


if __name__ == "__main__":
    main()
