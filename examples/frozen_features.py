"""A table with intervals on a laptop: one pass of CLIP over the images, and then heads that train in seconds.

    python examples/frozen_features.py --dataset pacs
    python examples/frozen_features.py --dataset my-images/

It trains a plain, a conditional and a CIDDG head with the equations of the main files, for each target and seed.
Each is selected on source validation data. The recipe followed a look at PACS's targets, and CLIP has seen web images.
It reads the data with nanoDG's own `loading`, which is not part of the stable API.
"""

import copy
import hashlib
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanodg import adversary, ciddg, conditional, console, evaluate, files, film, networks, settings
from nanodg.backbones import weights
from nanodg.reports import comparison, tables
from nanodg.training import batches, devices, loading

HEADS = ("plain", "conditional", "ciddg")
STEPS = 400
EVALUATE_EVERY = 50
BATCH_SIZE = 96
LEARNING_RATE = 1e-3
HIDDEN = 256
Z_WIDTH = 64
LAMBDA = 0.05  # of Monteiro et al.'s Eq. 8
STRENGTH = 0.5  # of CIDDG's domain losses, in all


class Data(NamedTuple):
    features: Tensor  # the backbone's last
    style: Tensor  # the mean and the spread of each channel after its first stage, which M_domain reads
    y: Tensor
    d: Tensor

    def take(self, rows: Tensor) -> "Data":
        return Data(*(tensor[rows] for tensor in self))


@torch.no_grad()
def embed(s: settings.Shared, pixels: np.ndarray) -> dict[str, Tensor]:
    """The features and the styles of one domain's images. They are cached by the pixels and the weights."""
    key = hashlib.sha256(pixels.data)
    key.update(repr([settings.identity(s).get(name) for name in ("backbone", "weights", "precision")]).encode())
    path = files.cache_part(settings.cache_folder(s), "features") / f"{key.hexdigest()[:20]}.safetensors"
    if path.exists():
        return safetensors.torch.load_file(path)
    device = devices.pick(s.device)
    torch.manual_seed(0)  # for --weights none
    backbone = networks.build(s, 0).eval()
    weights.load(backbone, str(s.weights))
    devices.move(backbone, device)
    first_stage, *later_stages = backbone.stages()
    parts = defaultdict(list)
    with (
        console.progress("embedding", len(pixels)) as bar,
        devices.autocast(device, devices.dtype(s.precision, device)),
    ):
        for start in range(0, len(pixels), 64):
            x = batches.to_images(torch.tensor(pixels[start : start + 64], device=device), s.image_size)
            x = first_stage(x)
            parts["style"].append(torch.cat(torch.std_mean(x.float(), (2, 3)), 1).cpu())
            for stage in later_stages:
                x = stage(x)
            parts["features"].append(backbone.pool(x).float().cpu())
            bar.update(len(x))
    embedded = {name: torch.cat(tensors) for name, tensors in parts.items()}
    files.write(path, safetensors.torch.save(embedded))
    return embedded


def data_of(s: settings.Shared, split: batches.Split) -> Data:
    by_domain = [embed(s, pixels) for pixels in split.arrays]
    rows = [split.rows[split.array_of == m] for m in range(len(by_domain))]
    features = torch.cat([found["features"][own] for found, own in zip(by_domain, rows, strict=True)])
    style = torch.cat([found["style"][own] for found, own in zip(by_domain, rows, strict=True)])
    return Data(features, style, torch.from_numpy(split.y), torch.from_numpy(split.d))


class Head(nn.Module):
    """A hidden layer and a classifier. In the conditional head, FiLM modulates the hidden layer."""

    def __init__(self, train: Data, classes: int, domains: int, is_conditional: bool) -> None:
        super().__init__()
        self.is_conditional = is_conditional
        self.centre = train.features.mean(0)
        self.hidden = nn.Sequential(nn.Linear(train.features.shape[1], HIDDEN), nn.ReLU())
        self.classify = nn.Linear(HIDDEN, classes)
        style_width = train.style.shape[1]
        self.infer_z = nn.Sequential(nn.LayerNorm(style_width), nn.Linear(style_width, Z_WIDTH), nn.ReLU())
        self.name_domain = nn.Linear(Z_WIDTH, domains)
        self.film = film.FiLM(Z_WIDTH, (HIDDEN,))

    def forward(self, data: Data) -> networks.Output:
        hidden = self.hidden(data.features - self.centre)
        if not self.is_conditional:
            return networks.Output(self.classify(hidden), hidden)
        z = self.infer_z(data.style)
        hidden = self.film(hidden, z)
        return networks.Output(self.classify(hidden), hidden, z, self.name_domain(z))


class Discriminators(nn.Module):
    def __init__(self, counts: Tensor) -> None:
        super().__init__()
        domains, classes = counts.shape
        self.counts = counts
        self.by_class = ciddg.Heads(classes, (HIDDEN, 64, 64, domains))
        self.marginal = ciddg.discriminator(HIDDEN, 64, domains)

    def forward(self, features: Tensor, y: Tensor, d: Tensor) -> tuple[Tensor, Tensor]:
        features = adversary.normalise(features)
        l_con, _ = ciddg.conditional_loss(self.by_class(features, y), y, d, self.counts)
        l_norm, _ = ciddg.marginal_loss(self.marginal(features), y, d, self.counts, ciddg.beta(self.counts))
        return l_con, l_norm


@torch.no_grad()
def accuracy(head: Head, data: Data, balanced: bool) -> float:
    is_right = (head(data).logits.argmax(1) == data.y).numpy()
    return evaluate.balanced_accuracy(is_right, data.y.numpy()) if balanced else evaluate.accuracy(is_right)


def fit(kind: str, train: Data, validation: Data, counts: Tensor, seed: int, steps: int, balanced: bool) -> Head:
    """Returns the head that was best on source validation data. It never gets the target."""
    torch.manual_seed(seed)
    domains, classes = counts.shape
    head = Head(train, classes, domains, kind == "conditional")
    discriminators = Discriminators(counts)
    optimiser = torch.optim.Adam(head.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, LEARNING_RATE, steps, cycle_momentum=False)
    their_optimiser = torch.optim.Adam(discriminators.parameters(), 3e-3, betas=(0.5, 0.99), fused=True)
    best = head
    best_accuracy = -1.0
    for step in range(1, steps + 1):
        batch = train.take(torch.randint(len(train.y), (BATCH_SIZE,)))
        out = head(batch)
        loss = F.cross_entropy(out.logits, batch.y)
        if kind == "conditional":
            domain_loss = F.cross_entropy(out.domain_logits, batch.d)
            loss = conditional.total_loss(loss, domain_loss, torch.zeros(()), LAMBDA, gamma=0.0)
        if kind == "ciddg":  # as in ciddg.py, the discriminators take a step of their own first
            l_con, l_norm = discriminators(out.features.detach(), batch.y, batch.d)
            their_optimiser.zero_grad()
            (l_con + l_norm).backward()
            their_optimiser.step()
            l_con, l_norm = discriminators(ciddg.reverse(out.features, ciddg.ramp(step / steps)), batch.y, batch.d)
            loss = ciddg.total_loss(loss, l_con, l_norm, STRENGTH / (classes * domains + domains))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % EVALUATE_EVERY == 0 and len(validation.y) and accuracy(head, validation, balanced) >= best_accuracy:
            best = copy.deepcopy(head)
            best_accuracy = accuracy(head, validation, balanced)
    return best


def main(argv: Sequence[str] | None = None) -> None:
    parser = console.parser(__doc__)
    parser.add_argument("--dataset", default="pacs", help="a benchmark of images, or your own folder or label file")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--steps", type=int, default=STEPS)
    for flag in "--backbone", "--weights", "--layout", "--data-root", "--cache-dir", "--device", "--precision":
        parser.add_argument(flag, help="as for conditional.py")
    parser.add_argument("--columns", nargs="+", help="as for conditional.py")
    parser.add_argument("--image-size", type=int, default=224)
    flags = vars(parser.parse_args(argv))
    seeds = flags.pop("seeds")
    steps = flags.pop("steps")
    s = settings.resolve(conditional, {"preset": "best", **flags})
    if s.family != "images":
        parser.error("the digit sets need no pretrained features; give a --dataset of image files")
    dataset = loading.Dataset(s)
    cells: dict[str, list[comparison.BySeed]] = {kind: [] for kind in HEADS}  # one for each target
    with devices.prepared(devices.pick(s.device)):
        for target in dataset.domains:
            splits = dataset.split(target)
            assert splits.target is not None
            train, validation, held_out = (
                data_of(s, split) for split in (splits.train, splits.validation, splits.target)
            )
            for kind in HEADS:
                heads = {seed: fit(kind, train, validation, splits.counts, seed, steps, s.own_data) for seed in seeds}
                cells[kind].append({seed: accuracy(head, held_out, s.own_data) for seed, head in heads.items()})
                console.say(f"{kind} on {target}: {statistics.fmean(cells[kind][-1].values()):.2f}")

    rows = [["head", *dataset.domains, "mean", "mean − plain"]]
    for kind in HEADS:
        mean = comparison.mean_over_targets(cells[kind])
        gain = comparison.paired_difference(mean, comparison.mean_over_targets(cells["plain"]))
        row = [tables.cell_text(comparison.cell(list(by_seed.values()))) for by_seed in [*cells[kind], mean]]
        rows.append(
            [kind, *row, "-" if kind == "plain" else tables.cell_text(comparison.cell(list(gain.values())), True)]
        )
    measure = "balanced accuracy" if s.own_data else "accuracy"
    print(tables.page(f"{dataset.name}, frozen {s.backbone}: {measure} (%) on the target", [rows], [tables.LEGEND]))


if __name__ == "__main__":
    with console.command():
        main()
