"""Labels new images with a finished run, and prints CSV. It needs no dataset.

python predict.py runs/pacs/conditional drawings/
python predict.py runs/pacs/conditional --export model.pt2
"""

import copy
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nanodg import Error, console, files, networks, settings
from nanodg.compare import grouping
from nanodg.datasets import decoding, names
from nanodg.own import decoder, inputs, label_file, pixel_ranges
from nanodg.own.pixel_ranges import Scaling
from nanodg.reports import tables
from nanodg.runs import opening, reading, registry
from nanodg.training import batches, contexts, devices

READING_FLAGS = ("columns", "pixel_range", "skip", "skip_bad_rows")
Inputs = list[inputs.Input]
File = str | Path | None
Problems = dict[str, decoding.Picture]  # by path


class Prediction(NamedTuple):
    path: str | None  # None for an image that was not given as a file
    label: str  # Eq. 5 of Monteiro et al.
    confidence: float  # that class's probability
    domain: str | None  # Eq. 6: the likeliest source domain, if the model predicts one
    probabilities: dict[str, float]  # of every class


class Predictor:
    """A finished run. Call it with image files, folders, label files, PIL images, RGB arrays, or lists of these.

    `model` is its torch module. It takes RGB images in [0, 1], of `image_size` pixels square.
    """

    def __init__(
        self, run: str | Path, device: str = "auto", method: File = None, backbone: File = None, weights: File = None
    ) -> None:
        """`method` and `backbone` are the paths of your own files, if the run has any.

        `weights` is the file of a frozen run's pretrained weights, if it has moved or cannot be downloaded.
        """
        self.device = devices.pick(device)
        self._run = opening.load(run, method, backbone, weights)
        self.folder = self._run.folder
        self.model = self._run.model
        self.classes: list[str] = self._run.config["classes"]
        self.domains: list[str] = self._run.config["domains"]
        self.image_size: int = self._run.settings.image_size
        self.pixel_range: list[float] | None = self._run.config.get("pixel_range")
        devices.move(self.model, self.device)

    def __call__(self, *given: Any, **flags: Any) -> list[Prediction]:
        """It takes the flags of `stream`."""
        return list(self.stream(given, **flags))

    def stream(
        self,
        given: Any,
        domain: str | None = None,
        columns: Sequence[str] = (),
        pixel_range: Sequence[Any] = (),
        skip: Sequence[str] = (),
        skip_bad_rows: bool = False,
    ) -> Iterator[Prediction]:
        """Yields the predictions as they are made. The other arguments are the script's flags."""
        flags = label_file.Flags(_as_list(columns), self._run.settings.columns, _as_list(skip), skip_bad_rows)
        pixel_range = _as_list(pixel_range)
        knows_floats = bool(self.pixel_range or pixel_range or self._run.settings.pixel_range)
        found = list(inputs.gather(given, self.classes, flags))
        found = [inputs.as_bytes_if_in_unit_range(image, grey_too=not knows_floats) for image in found]
        scaling = pixel_ranges.from_flag(pixel_range) if pixel_range else self._scaling(found)
        problems: Problems = {}
        if networks.needs(self.model) == "context":
            yield from self._in_context(found, domain, scaling, problems)
        else:
            number = self._domain_number(domain)
            for chunk, x in self._batches(found, scaling, problems):
                yield from self._label(chunk, x, number, None)
        _check_readable(found, problems)

    def _scaling(self, found: Inputs) -> Scaling:
        """For images with more than 8 bits. If the run has a range for those, each site is checked against it first."""
        sites = defaultdict(list)
        if self.pixel_range:
            for image, picture in zip(
                found, decoder.Decoder(8).decode_all([image.item for image in found]), strict=True
            ):
                extent = decoder.extent(picture.notes)
                if extent:
                    sites[image.site or "an image"].append(extent)
        return decoder.scaling_for(self._run, sites)

    def _in_context(
        self, found: Inputs, site: str | None, scaling: Scaling, problems: Problems
    ) -> Iterator[Prediction]:
        """If `site` is given, all the images are of that one site."""
        if site is not None:
            found = [image._replace(site=site) for image in found]
        z_of = self._contexts(found, scaling, problems)
        labels = defaultdict(list)
        for chunk, x in self._batches(found, scaling, problems):
            z = torch.stack([z_of[image.site] for image in chunk])
            for image, prediction in zip(chunk, self._label(chunk, x, None, z), strict=True):
                labels[image.site].append(prediction.label)
                yield prediction
        for name, predicted in labels.items():
            contexts.check_mix(name, predicted)

    @torch.no_grad()
    def _contexts(self, found: Inputs, scaling: Scaling, problems: Problems) -> dict[str, Tensor]:
        """Each site's mean z."""
        sites = {same[0].site: same for same in grouping.group(found, lambda image: image.site)}
        if len(sites) > 1 and not all(image.is_sure for image in found):
            remedy = "give one at a time, or a label file with domains; if they are one site, give --domain NAME"
            raise Error(f"a context model must know the sites, and {console.join(sites, 4)} may be several; {remedy}")
        z_of = {}
        for site, members in sites.items():
            contexts.check_size(site, len(members))
            with devices.tf32(False):
                z_of[site] = contexts.mean_z(self.model, (x for _, x in self._batches(members, scaling, problems)))
        return z_of

    def export(self, path: str | Path, domain: str | None = None) -> None:
        """Writes a torch.export program from (B, 3, image_size, image_size) images in [0, 1] to logits."""
        if networks.needs(self.model) == "context":
            raise Error("a context model needs all of a site's images at once; export another method")
        if Path(path).suffix != ".pt2":
            raise Error(f"cannot export to {path}; give a file name that ends in .pt2")
        program = _Logits(copy.deepcopy(self.model).cpu(), self._domain_number(domain)).requires_grad_(False)
        program.to(memory_format=torch.contiguous_format)
        example = torch.zeros(2, 3, self.image_size, self.image_size)
        program(example)  # so that a missing --domain is reported in plain words
        exported = torch.export.export(program, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        content = BytesIO()
        extra = {"classes.json": self.classes, "range.json": self.pixel_range and self.pixel_range[:2]}
        torch.export.save(exported, content, extra_files={name: json.dumps(value) for name, value in extra.items()})
        files.write(Path(path).expanduser(), content.getvalue())
        if self.pixel_range:
            console.say("in images of more than 8 bits, {:g} must become 0 and {:g} 1".format(*self.pixel_range))
        estimate = reading.read_json(self.folder / "result.json").get("in_domain_estimate")
        if estimate and not estimate["beats_chance"]:
            console.say(f"this model is no better than chance on its own sites' {estimate['images']} test images")

    def _domain_number(self, domain: str | None) -> int | None:
        return None if domain is None else self.domains.index(names.choose("--domain", str(domain), self.domains))

    def _batches(self, found: Inputs, scaling: Scaling, problems: Problems) -> Iterator[tuple[Inputs, Tensor]]:
        """The inputs that can be read, and their images. It adds the others to `problems`."""
        size = batches.scoring_batch_size(self.image_size, self.device)
        with console.progress("labelling", len(found)) as bar:
            for start in range(0, len(found), size):
                chunk = found[start : start + size]
                decoded = decoder.Decoder(self.image_size, scaling).decode_all([image.item for image in chunk])
                readable = []
                pixels = []
                for image, result in zip(chunk, decoded, strict=True):
                    if result.problem and str(image.item) not in problems:
                        console.say(f"{image.item}: {result.problem}")
                        problems[str(image.item)] = result
                    if result.pixels is not None:
                        readable.append(image)
                        pixels.append(result.pixels)
                if pixels:
                    stored = torch.from_numpy(np.stack(pixels)).to(self.device)
                    yield readable, batches.to_images(stored, self.image_size)
                bar.update(len(chunk))

    @torch.no_grad()
    def _label(self, chunk: Inputs, x: Tensor, domain: int | None, z: Tensor | None) -> list[Prediction]:
        d = None if domain is None else torch.full((len(x),), domain, device=self.device)
        with devices.tf32(False):  # in float32, as the run's accuracy was measured
            out = self.model(x, d) if z is None else self.model(x, z=z.to(self.device))
        if out.logits.isnan().any():
            raise Error(f"the model of {self.folder} gives no finite output; restore it, or train it with --fresh")
        labels = [self.classes[j] for j in out.logits.argmax(1).tolist()]
        domains: list[str | None] = [None] * len(x)
        if out.domain_logits is not None:
            domains = [self.domains[m] for m in out.domain_logits.argmax(1).tolist()]
        predictions = []
        for image, label, row, source in zip(chunk, labels, out.logits.softmax(1).tolist(), domains, strict=True):
            path = image.item if isinstance(image.item, str) else None
            predictions.append(Prediction(path, label, max(row), source, dict(zip(self.classes, row, strict=True))))
        return predictions


def _as_list(values: Sequence[Any]) -> list[Any]:
    return [values] if isinstance(values, str) else list(values)


def _check_readable(found: Inputs, problems: Problems) -> None:
    """A bad file inside a folder is skipped, as in training. One that was asked for by name is an error."""
    unreadable = [path for path, picture in problems.items() if picture.pixels is None]
    if len(unreadable) < len(found):
        named = {image.item for image in found if image.is_named and isinstance(image.item, str)}
        unreadable = [path for path in unreadable if path in named]
    if unreadable:
        raise Error(f"cannot read {console.join(unreadable)}; save as {decoding.FORMAT_NAMES}")


class _Logits(nn.Module):
    """A model with the logits as its only output."""

    def __init__(self, model: nn.Module, domain: int | None) -> None:
        super().__init__()
        self.model = model
        self.domain = domain

    def forward(self, x: Tensor) -> Tensor:
        d = None if self.domain is None else torch.full((x.shape[0],), self.domain, device=x.device)
        return self.model(x, d).logits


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
    parser.add_argument("images", nargs="*", metavar="IMAGES", help="image files, folders, or label files")
    parser.add_argument("--probabilities", action="store_true", help="add a column for every class's probability")
    parser.add_argument("--export", metavar="FILE.pt2", help="write the model as a program that needs torch alone")
    parser.add_argument("--device", default="auto", help=console.DEVICE_HELP)
    parser.add_argument("--domain", help="an embedding model's source domain; for a context model, all are this site")
    settings.add_flags(parser, READING_FLAGS)
    registry.add_file_flags(parser)
    args = parser.parse_intermixed_args(argv)
    if not args.images and not args.export:
        parser.error("give images to label, or --export FILE.pt2")
    predictor = Predictor(args.run, args.device, args.method, args.backbone, args.weights)
    if args.export:
        predictor.export(args.export, args.domain)
        size = predictor.image_size
        console.say(f"wrote {args.export}: it takes (B, 3, {size}, {size}) RGB in [0, 1], and gives logits for")
        console.say(console.join(predictor.classes, 20))
    flags = {name: value for name, value in vars(args).items() if name in READING_FLAGS}
    for k, prediction in enumerate(predictor.stream(args.images, args.domain, **flags)):
        row = _csv_row(prediction, args.probabilities)
        if k == 0:
            print(tables.csv_line(list(row)))
        print(tables.csv_line(list(row.values())))


if __name__ == "__main__":
    with console.command():
        main()
