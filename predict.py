"""Labels new images with a finished run, and prints CSV. It needs the run folder alone: no dataset and no download.

python predict.py runs/pacs/conditional drawings/
python predict.py runs/pacs/conditional --export model.pt2
"""

import copy
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from nanodg import Error, console, files
from nanodg.reports import tables
from nanodg.runs import opening, registry
from nanodg.sources import decoding, images, names
from nanodg.training import batches, devices, inference

Item = str | Image.Image  # one image: a file's path, or its pixels


class Prediction(NamedTuple):
    path: str | None  # None for an image that was not given as a file
    label: str  # Eq. 5 of Monteiro et al.
    confidence: float  # that class's probability
    domain: str | None  # Eq. 6: the likeliest source domain, if the model predicts one
    probabilities: dict[str, float]  # of every class


class Predictor:
    """A finished run. Call it with image files, folders, PIL images, arrays, or lists of these.

    `model` is its torch module. It takes RGB images in [0, 1], of `image_size` pixels square.
    """

    def __init__(self, run: str | Path, device: str = "auto", method: str | Path | None = None) -> None:
        """`method` is the path of the method's file, for a run of a method outside nanoDG."""
        self.device = devices.pick(device)
        finished = opening.load(run, method)
        self.folder = finished.folder
        self.model = finished.model
        self.classes: list[str] = finished.config["classes"]
        self.domains: list[str] = finished.config["domains"]
        self.image_size: int = finished.settings.image_size
        devices.move(self.model, self.device)

    def __call__(self, *inputs: Any, domain: str | None = None) -> list[Prediction]:
        """`domain` is the images' source domain, which only an `embedding` model needs."""
        return list(self.stream(inputs, domain))

    def stream(self, inputs: Sequence[Any], domain: str | None = None) -> Iterator[Prediction]:
        """Yields the predictions as they are made. A `context` model takes all the inputs as one domain."""
        number = self._domain_number(domain)
        named: set[str] = set()
        items = list(_items(inputs, named))
        problems: dict[str, decoding.Decoded] = {}
        context = None
        if items and getattr(self.model, "uses_context", False):
            with torch.no_grad(), devices.tf32(False):
                context = inference.mean_z(self.model, (x for _, x in self._batches(items, problems)))
        for paths, x in self._batches(items, problems):
            yield from self._label(paths, x, number, context)
        # A bad file inside a folder is skipped, as in training. One that was asked for by name is an error.
        unreadable = [path for path, image in problems.items() if image.pixels is None]
        if len(unreadable) < len(items):
            unreadable = [path for path in unreadable if path in named]
        if unreadable:
            raise Error(f"cannot read {console.join(unreadable)}; save as {decoding.FORMAT_NAMES}")

    def export(self, path: str | Path, domain: str | None = None) -> None:
        """Writes a torch.export program from (B, 3, image_size, image_size) images in [0, 1] to logits."""
        if getattr(self.model, "uses_context", False):
            raise Error(
                "a context model needs all of a domain's images at once; export another method, or use predict.py"
            )
        if Path(path).suffix != ".pt2":
            raise Error(f"cannot export to {path}; give a file name that ends in .pt2")
        program = _Logits(copy.deepcopy(self.model).cpu(), self._domain_number(domain)).requires_grad_(False)
        program.to(memory_format=torch.contiguous_format)
        example = torch.zeros(2, 3, self.image_size, self.image_size)
        program(example)  # so that a missing --domain is reported in plain words
        exported = torch.export.export(program, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        content = BytesIO()
        torch.export.save(exported, content, extra_files={"classes.json": json.dumps(self.classes)})
        files.write(Path(path).expanduser(), content.getvalue())

    def _domain_number(self, domain: str | None) -> int | None:
        if domain is None:
            return None
        return self.domains.index(names.choose("--domain", str(domain), self.domains))

    def _batches(
        self, items: list[Item], problems: dict[str, decoding.Decoded]
    ) -> Iterator[tuple[list[str | None], Tensor]]:
        """The paths and the images of those items that can be read. It adds the others to `problems`."""
        size = batches.scoring_batch_size(self.image_size, self.device)
        with console.progress("labelling", len(items)) as bar:
            for start in range(0, len(items), size):
                chunk = items[start : start + size]
                decoded = decoding.decode([item for item in chunk if isinstance(item, str)], self.image_size)
                paths: list[str | None] = []
                pixels = []
                for item in chunk:
                    if not isinstance(item, str):
                        paths.append(None)
                        pixels.append(decoding.to_square(item, self.image_size))
                        continue
                    image = next(decoded)
                    if image.problem and item not in problems:
                        console.say(f"{item}: {image.problem}")
                        problems[item] = image
                    if image.pixels is not None:
                        paths.append(item)
                        pixels.append(image.pixels)
                if pixels:
                    stored = torch.from_numpy(np.stack(pixels)).to(self.device)
                    yield paths, batches.to_images(stored, self.image_size)
                bar.update(len(chunk))

    @torch.no_grad()
    def _label(
        self, paths: list[str | None], x: Tensor, domain: int | None, context: Tensor | None
    ) -> list[Prediction]:
        with devices.tf32(False):  # in float32, as the run's accuracy was measured
            if context is not None:
                out = self.model(x, z=context.to(self.device).expand(len(x), -1))
            else:
                out = self.model(x, None if domain is None else torch.full((len(x),), domain, device=self.device))
        if out.logits.isnan().any():
            raise Error(
                f"the model of {self.folder} gives no finite output; restore it, or train it again with --fresh"
            )
        labels = [self.classes[j] for j in out.logits.argmax(1).tolist()]
        domains: list[str | None] = [None] * len(x)
        if out.domain_logits is not None:
            domains = [self.domains[m] for m in out.domain_logits.argmax(1).tolist()]
        predictions = []
        for i, row in enumerate(out.logits.softmax(1).tolist()):
            probabilities = dict(zip(self.classes, row, strict=True))
            predictions.append(Prediction(paths[i], labels[i], max(row), domains[i], probabilities))
        return predictions


class _Logits(nn.Module):
    """A model with the logits as its only output."""

    def __init__(self, model: nn.Module, domain: int | None) -> None:
        super().__init__()
        self.model = model
        self.domain = domain

    def forward(self, x: Tensor) -> Tensor:
        d = None if self.domain is None else torch.full((x.shape[0],), self.domain, device=x.device)
        return self.model(x, d).logits


def _items(value: Any, named: set[str]) -> Iterator[Item]:
    """Each image in a caller's input. It adds the files that are given by name to `named`."""
    if isinstance(value, Image.Image):
        yield value
    elif isinstance(value, Tensor):
        value = value.detach().cpu()
        yield from _items((value.float() if value.is_floating_point() else value).numpy(), named)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "buif" and value.ndim != 4:
        yield _from_array(value)
    elif isinstance(value, str | os.PathLike):
        path = os.path.expanduser(value)
        if os.path.isdir(path):
            listing = images.list_folder(Path(path))
            listing.need_images()
            yield from listing.paths()
        elif os.path.isfile(path):
            named.add(path)
            yield path
        else:
            raise Error(f"there is no file or folder {path}; check the path")
    elif isinstance(value, Iterable) and not isinstance(value, bytes):
        for member in value:
            yield from _items(member, named)
    else:
        raise Error(f"cannot predict from a {type(value).__name__}; give paths, PIL images, arrays, or lists of these")


def _from_array(array: np.ndarray) -> Image.Image:
    """(H, W), (H, W, C) or (C, H, W), with 1, 3 or 4 channels: bytes, or floats in [0, 1]."""
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        array = np.moveaxis(array, 0, 2)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise Error(f"an array of shape {array.shape} is not an image; give (H, W), (H, W, 3), (3, H, W) or a batch")
    if array.ndim == 3 and np.nanmin(array) < -0.1:
        raise Error("an RGB array has negative values; give it in [0, 1], since the model does its own normalisation")
    if array.dtype == bool:
        array = array.astype(np.float32)
    if array.dtype.kind == "f" and np.nanmin(array) >= -0.1 and np.nanmax(array) <= 1.25:  # resizing overshoots
        array = (np.nan_to_num(array).clip(0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(array if array.dtype == np.uint8 else decoding.to_bytes(array))


def _csv_row(prediction: Prediction, all_probabilities: bool) -> dict[str, str]:
    row = {
        "path": tables.escape_path(str(prediction.path)),
        "class": tables.escape_csv(prediction.label),
        "confidence": f"{prediction.confidence:.4f}",
    }
    if prediction.domain is not None:
        row["domain"] = tables.escape_csv(prediction.domain)
    if all_probabilities:
        for name, probability in prediction.probabilities.items():
            row[f"p({name})"] = f"{probability:.4f}"
    return row


def main(argv: Sequence[str] | None = None) -> None:
    parser = console.parser(__doc__)
    parser.add_argument("run", metavar="RUN", help="a finished run's folder")
    parser.add_argument("images", nargs="*", metavar="IMAGE_OR_FOLDER")
    parser.add_argument("--probabilities", action="store_true", help="add a column for every class's probability")
    parser.add_argument("--export", metavar="FILE.pt2", help="write the model as a program that needs torch alone")
    parser.add_argument("--device", default="auto", help=console.DEVICE_HELP)
    parser.add_argument("--domain", help="the images' source domain, which only an embedding model needs")
    parser.add_argument("--method", metavar="FILE", help=registry.FILE_HELP)
    args = parser.parse_intermixed_args(argv)
    if not args.images and not args.export:
        parser.error("give images to label, or --export FILE.pt2")
    predictor = Predictor(args.run, args.device, args.method)
    if args.export:
        predictor.export(args.export, args.domain)
        size = predictor.image_size
        console.say(f"wrote {args.export}: it takes (B, 3, {size}, {size}) RGB in [0, 1], and gives logits for")
        console.say(console.join(predictor.classes, 20))
    for k, prediction in enumerate(predictor.stream(args.images, args.domain)):
        row = _csv_row(prediction, args.probabilities)
        if k == 0:
            print(tables.csv_line(list(row)))
        print(tables.csv_line(list(row.values())))


if __name__ == "__main__":
    with console.command():
        main()
