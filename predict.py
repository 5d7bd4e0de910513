"""Labels new images with a finished run, and prints CSV. It needs the run folder alone: no dataset and no download.

python predict.py runs/pacs/conditional drawings/
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from nanodg import Error, batches, console, devices, registry, runs, tables
from nanodg.sources import folders, images


class Prediction(NamedTuple):
    path: str
    label: str  # Eq. 5 of Monteiro et al.
    confidence: float  # that class's probability
    domain: str | None  # Eq. 6: the likeliest source domain, if the model predicts one


class Predictor:
    """A finished run. Call it with image files or folders. `model` is its torch module."""

    def __init__(self, run: str | Path, device: str = "auto", method: str | Path | None = None) -> None:
        """`method` is the path of the method's file, for a run of a method outside nanoDG."""
        self.device = devices.pick(device)
        finished = runs.load(run, method)
        self.folder = finished.folder
        self.model = finished.model
        self.classes: list[str] = finished.config["classes"]
        self.domains: list[str] = finished.config["domains"]
        self.image_size: int = finished.settings.image_size
        devices.move(self.model, self.device)

    def __call__(self, *paths: str | Path, domain: str | None = None) -> list[Prediction]:
        """`domain` is the images' source domain, which only an `embedding` model needs."""
        return list(self.stream(paths, domain))

    def stream(self, paths: Sequence[str | Path], domain: str | None = None) -> Iterator[Prediction]:
        """Yields the predictions as they are made."""
        number = None
        if domain is not None:
            number = self.domains.index(folders.choose("--domain", domain, self.domains))
        named = [os.path.expanduser(path) for path in paths]
        files = [file for path in named for file in _image_files(path)]
        unreadable = []
        size = batches.scoring_batch_size(self.image_size, self.device)
        with console.progress("labelling", len(files)) as bar:
            for start in range(0, len(files), size):
                chunk = files[start : start + size]
                readable = []
                pixels = []
                for file, image in zip(chunk, images.decode(chunk, self.image_size), strict=True):
                    if image.problem:
                        console.say(f"{file}: {image.problem}")
                    if image.pixels is None:
                        unreadable.append(file)
                    else:
                        readable.append(file)
                        pixels.append(image.pixels)
                if readable:
                    yield from self._label(readable, torch.from_numpy(np.stack(pixels)), number)
                bar.update(len(chunk))
        # A bad file inside a folder is skipped, as in training. One that was asked for by name is an error.
        if len(unreadable) < len(files):
            unreadable = [file for file in unreadable if file in named]
        if unreadable:
            raise Error(f"cannot read {console.join(unreadable)}; save as JPEG, PNG, WebP, BMP or TIFF")

    @torch.no_grad()
    def _label(self, files: list[str], pixels: torch.Tensor, domain: int | None) -> list[Prediction]:
        x = batches.to_images(pixels.to(self.device), self.image_size)
        d = None if domain is None else torch.full((len(x),), domain, device=self.device)
        with devices.tf32(False):  # in float32, as the run's accuracy was measured
            out = self.model(x, d)
        if out.logits.isnan().any():
            raise Error(
                f"the model of {self.folder} gives no finite output; restore it, or train it again with --fresh"
            )
        labels = [self.classes[j] for j in out.logits.argmax(1).tolist()]
        confidences = out.logits.softmax(1).amax(1).tolist()
        domains: list[str | None] = [None] * len(x)
        if out.domain_logits is not None:
            domains = [self.domains[m] for m in out.domain_logits.argmax(1).tolist()]
        return [Prediction(*values) for values in zip(files, labels, confidences, domains, strict=True)]


def _image_files(path: str) -> list[str]:
    if os.path.isfile(path):
        return [path]
    if not os.path.isdir(path):
        raise Error(f"there is no file or folder {path}; check the path")
    files = [os.path.join(path, *parts) for parts in images.walk(path)]
    if not files:
        raise Error(f"{path} holds no image; give JPEG, PNG, WebP, BMP or TIFF files")
    return files


def _csv_row(prediction: Prediction) -> dict[str, str]:
    path = prediction.path
    if tables.looks_like_formula(path):
        path = os.path.join(".", path)  # a spreadsheet does not run this, and it is still a path
    row = {"path": path, "class": tables.escape_csv(prediction.label), "confidence": f"{prediction.confidence:.4f}"}
    if prediction.domain is not None:
        row["domain"] = tables.escape_csv(prediction.domain)
    return row


def main(argv: Sequence[str] | None = None) -> None:
    parser = console.parser(__doc__)
    parser.add_argument("run", metavar="RUN", help="a finished run's folder")
    parser.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER")
    parser.add_argument("--device", default="auto", help=devices.HELP)
    parser.add_argument("--domain", help="the images' source domain, which only an embedding model needs")
    parser.add_argument("--method", metavar="FILE", help=registry.FILE_HELP)
    args = parser.parse_args(argv)
    predictor = Predictor(args.run, args.device, args.method)
    for k, prediction in enumerate(predictor.stream(args.images, args.domain)):
        row = _csv_row(prediction)
        if k == 0:
            print(tables.csv_line(list(row)))
        print(tables.csv_line(list(row.values())))


if __name__ == "__main__":
    with console.command():
        main()
