"""The speed of --preset frozen. It needs PACS and DINOv2's weights. Run nothing else beside it.

python benchmarks/frozen.py
"""

import argparse
import importlib.util
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import harness
import numpy as np
import scale
import timm
import torch

from nanodg import SCRIPTS, conditional, console, runner, settings
from nanodg.datasets import benchmarks
from nanodg.reports import tables
from nanodg.training import devices, features, loading

CPU = torch.device("cpu")
IMAGES = 396  # for the first pass
BATCH = 44  # of the peers
Rows = list[list[str]]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def peers(s: settings.Shared, pixels: torch.Tensor, dtype: torch.dtype) -> dict[str, Callable[[], object]]:
    """A plain timm loop in this precision, and OpenVINO if it is installed."""
    plain = timm.create_model(s.backbone, pretrained=True, img_size=s.image_size).eval()
    mean = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
    std = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)

    def images() -> Iterator[torch.Tensor]:
        for batch in pixels.split(BATCH):
            yield (batch.permute(0, 3, 1, 2) / 255 - mean) / std

    @torch.no_grad()
    def plain_loop() -> object:
        with devices.autocast(CPU, dtype):
            return [plain(x) for x in images()]

    if importlib.util.find_spec("openvino") is None:
        return {"timm": plain_loop}
    openvino = importlib.import_module("openvino")
    example = next(images())
    converted = openvino.convert_model(plain, example_input=example, input=list(example.shape))
    hint = {"INFERENCE_PRECISION_HINT": "bf16" if dtype == torch.bfloat16 else "f32"}
    compiled = openvino.compile_model(converted, "CPU", hint)
    return {"timm": plain_loop, "OpenVINO": lambda: [compiled(x.contiguous().numpy()) for x in images()]}


def first_pass(s: settings.Shared, dtype: torch.dtype) -> Rows:
    """All sides start from decoded pixels, have the same precision, and take turns."""
    split = loading.load(s).train
    rows = np.arange(IMAGES)
    trunk = features.shared_trunk(features.TrunkSpec(s.backbone, s.image_size, str(s.weights), "", dtype), CPU)
    loops = peers(s, split.read(rows), dtype) | {"nanoDG": lambda: list(features.extract(trunk, split, rows, CPU))}
    rounds = [{name: seconds(loop) for name, loop in loops.items()} for _ in range(3)]
    speed = {name: IMAGES / statistics.median(times[name] for times in rounds) for name in loops}
    precision = str(dtype).removeprefix("torch.")
    return [[f"first pass in {precision}, {name}", f"{speed[name]:.0f} images/s"] for name in loops]


def cached_runs(scratch: str) -> Rows:
    """As inside a sweep: Python has started, and the first run has filled the cache."""
    rows = []
    for method in "unconditional", "ciddg":
        flags = dict(dataset="pacs", preset="frozen", target="sketch", device="cpu", out=scratch)
        times = [seconds(lambda: runner.train(method, seed=seed, **flags)) for seed in range(4)]  # noqa: B023
        rows.append([f"a run of {method} on PACS", f"{statistics.median(times[1:]):.1f} s"])
    return rows


def small_sweep(s: settings.Shared, scratch: str) -> Rows:
    listed = benchmarks.read(settings.request(s))
    sites = [row for row in listed.rows if row.domain != "sketch"]
    for i in np.random.default_rng(0).permutation(len(sites))[:400]:
        row = sites[i]
        copy = Path(scratch, "images", row.domain, row.label, row.name)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(listed.root / row.path, copy)
    flags = "--dataset images --preset frozen --methods unconditional conditional ciddg --seeds 0 1 2 3 4"
    command = [sys.executable, str(SCRIPTS / "sweep.py"), *flags.split(), "--cache-dir", "cache", "--device", "cpu"]
    taken = seconds(lambda: subprocess.run(command, cwd=scratch, check=True, capture_output=True))
    return [["400 images, 3 sites, 3 methods, 5 seeds, from a cold cache", f"{taken:.0f} s"]]


def stand_ins(files: int) -> Rows:
    """At one patch an image, the first pass is short, and the features have their usual size."""
    with tempfile.TemporaryDirectory() as scratch:
        scale.generate(Path(scratch, "domainnet"), files)
        task = dict(dataset="domainnet", target="sketch", data_root=scratch, cache_dir=scratch, out=scratch)
        flags = dict(method="unconditional", preset="frozen", image_size=14, device="cpu", warm=200, steps=3000)
        for _ in range(2):  # the second start has the cache
            figures = harness.measure(__file__, {**task, **flags, "score": False})
    milliseconds = 1000 * 96 / figures["train"]
    return [[f"{files:,} stand-ins with 345 classes", f"{milliseconds:.1f} ms a step, {figures['memory']:.2f} GB"]]


def main() -> None:
    parser = console.parser(__doc__)
    parser.add_argument("--files", type=int, nargs="*", default=[10_000, 100_000], help="numbers of stand-ins")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(harness.ours(**args.child)))
        return
    s, _ = settings.resolve(conditional, {"dataset": "pacs", "preset": "frozen", "target": "sketch"})
    with devices.prepared(CPU), tempfile.TemporaryDirectory() as scratch:
        rows = [["what", "measured"], *first_pass(s, torch.float32), *first_pass(s, torch.bfloat16)]
        rows += cached_runs(scratch) + small_sweep(s, scratch)
    for files in args.files:
        rows += stand_ins(files)
    print(f"{harness.machine(CPU)}\n\n{tables.grid(rows)}")


if __name__ == "__main__":
    main()
