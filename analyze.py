"""The papers' analyses of a finished run. It prints the probes, and writes them and the figures into the run's folder.

python analyze.py runs/pacs/conditional
"""

import importlib.util
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from nanodg import Error, console, files, film, networks, settings
from nanodg.backbones import frozen
from nanodg.own import estimates, own_data
from nanodg.reports import figures, samples, tables
from nanodg.runs import opening, registry
from nanodg.training import batches, devices, loading

MAX_IMAGES = 2000  # from the sources, and as many from the target
MAX_POINTS = 800  # in a projection
MAX_SWAPS = 200  # images from each domain
DATA_FLAGS = ("dataset", "data_root", "cache_dir", *settings.READING)
Array = NDArray[Any]
Probe = tuple[float, float, float, float, float]  # what `probe` returns, and then the two ends of the interval


def probe(x: Array, labels: Array) -> tuple[float, float | None, float]:
    """Monteiro et al.'s Appendix B: how well logistic regression predicts `labels` from x, which is (N, width).

    Returns the five-fold accuracy, the longer side of its 95% interval, and chance: the commonest label's share.
    All are percentages.
    """
    accuracy, margin, chance, _, _ = _probe(x, labels, np.stack([np.arange(len(x))] * 2, 1))
    return accuracy, margin, chance


def _probe(x: Array, labels: Array, trials: Array) -> Probe:
    """`trials` says which images are related, so that the interval can allow for that."""
    is_right = _cross_validate(x, labels) == labels
    rate = estimates.rates(is_right, np.zeros_like(labels), trials)[0]
    low, high = rate.interval()
    chance = 100 * float(np.bincount(labels).max()) / len(labels)
    return rate.accuracy, max(rate.accuracy - low, high - rate.accuracy), chance, low, high


def _cross_validate(x: Array, labels: Array) -> Array:
    """Each image's label, as predicted from the other four folds."""
    from sklearn import decomposition, linear_model, model_selection, pipeline, preprocessing

    predicted = np.empty_like(labels)
    for train, test in model_selection.KFold(min(5, len(x)), shuffle=True, random_state=0).split(x):
        predicted[test] = labels[train[0]]  # scikit-learn refuses to fit a single class
        if len(np.unique(labels[train])) > 1:
            reduce = [decomposition.PCA(min(256, len(train)), random_state=0)] if x.shape[1] > 512 else []
            regression = linear_model.LogisticRegression(max_iter=200)
            classifier = pipeline.make_pipeline(preprocessing.StandardScaler(), *reduce, regression)
            with warnings.catch_warnings(action="ignore"):  # 200 iterations settle the accuracy, if not the weights
                predicted[test] = classifier.fit(x[train], labels[train]).predict(x[test])
    return predicted


def grad_cam(network: networks.Network, logits: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Selvaraju et al. 2017: where the last feature map of `network` supports the largest of `logits(x)`.

    Each value of the map is weighted by that logit's gradient. Grad-CAM first averages the gradient over each channel.
    After average pooling that changes nothing, and without pooling it loses the evidence, so it is left out.
    Returns (B, H, W) in [0, 1].
    """
    body: Any = getattr(network, "body", None)
    is_transformer = hasattr(body, "patch_grid")
    maps: list[Tensor] = []

    def remember(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if is_transformer or (inputs[0].ndim == 4 and inputs[0].shape[2] > 1):  # one pixel cannot show where
            maps.append(inputs[0])

    # After a transformer's last attention layer, only the class token matters. So its map is that layer's input.
    layers = [body.stages[-1][-1].attn] if is_transformer else network.modules()
    with ExitStack() as hooks, torch.enable_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(remember))
        winners = logits(x.clone().requires_grad_()).amax(1)
        evidence = torch.autograd.grad(winners.sum(), maps[-1])[0] * maps[-1].detach()
    if is_transformer:
        evidence = body.patch_grid(evidence)
    heat = evidence.float().sum(1, keepdim=True).relu()
    heat = F.interpolate(heat, x.shape[2:], mode="bilinear")[:, 0]
    return heat / heat.amax((1, 2), keepdim=True).clamp(min=1e-12)


def project(x: Array, method: str) -> Array:
    """(N, 2): x by "t-SNE" or "UMAP", after PCA to 50 dimensions."""
    from sklearn import decomposition, manifold

    x = x + 1e-6 * np.random.default_rng(0).standard_normal(x.shape)  # equal points would divide by zero
    with warnings.catch_warnings(action="ignore"):
        x = decomposition.PCA(min(50, *x.shape), random_state=0).fit_transform(x)
        if method == "UMAP":
            import umap

            return np.asarray(umap.UMAP(n_neighbors=min(15, len(x) - 1), random_state=0).fit_transform(x))
        tsne = manifold.TSNE(perplexity=min(30, (len(x) - 1) / 3), max_iter=500, random_state=0)
        return np.asarray(tsne.fit_transform(x))


class Sample:
    """Some images of a split, and the fields of networks.Output that the model gives them."""

    def __init__(self, split: batches.Split, rows: Array, outputs: dict[str, Array]) -> None:
        self.split = split
        self.rows = rows
        self.outputs = outputs
        self.y = split.y[rows]
        self.d = split.d[rows]
        self.predicted = outputs["logits"].argmax(1)

    def take(self, chosen: Array | slice) -> "Sample":
        return Sample(self.split, self.rows[chosen], {name: values[chosen] for name, values in self.outputs.items()})

    def images(self, device: torch.device) -> Tensor:
        return torch.cat([batch.x for batch in batches.for_scoring(self.split, self.rows, device)])


class Analysis:
    """Runs the model once on a sample of held-out source images and of the target. Each method draws one figure."""

    def __init__(self, folder: Path, model: nn.Module, splits: batches.Splits, device: torch.device) -> None:
        self.folder = folder
        self.model = model
        self.splits = splits
        self.device = device
        self.draw = figures.Figures(folder, splits.classes, splits.domains, splits.held_out)
        self.sources = self._sample(_held_out_sources(splits))
        self.by_domain = {splits.domains[m]: self.sources.take(self.sources.d == m) for m in np.unique(self.sources.d)}
        self.target = None
        if splits.target and networks.needs(model) != "domain":  # an embedding model cannot read the target
            self.target = self._sample(splits.target)
            self.by_domain[f"{splits.held_out} (target)"] = self.target

    def _sample(self, split: batches.Split) -> Sample:
        rows = np.random.default_rng(0).permutation(len(split))
        if split is not self.splits.target:
            rows = rows[split.d[rows] >= 0]  # a domain that is kept whole for validation or test is not a source
        rows = rows[:MAX_IMAGES]
        outputs = defaultdict(list)
        for _, out in batches.outputs(self.model, split, rows, self.device):
            for name, value in out._asdict().items():
                if isinstance(value, Tensor):
                    outputs[name].append(value.cpu().numpy())
        return Sample(split, rows, {name: np.concatenate(parts) for name, parts in outputs.items()})

    def probes(self) -> None:
        """Monteiro et al.'s Tables 2, 10, 11, 13 and 14."""
        outputs = self.sources.outputs
        inputs: dict[str, Array] = {name: outputs[name] for name in ("z", "features") if name in outputs}
        layers = [part for part in self.model.modules() if isinstance(part, film.FiLM)]
        for number, layer in enumerate(layers, 1):
            z = torch.from_numpy(outputs["z"]).to(self.device)
            scale_and_offset = torch.cat([linear(z) for linear in layer.children()], 1)
            inputs[f"FiLM {number}"] = scale_and_offset.cpu().numpy()
        probes: dict[str, Any] = {}
        trials = self._trials(self.sources)
        rows = [["read from", "domain", "class"]]
        for name, x in inputs.items():
            probes[name] = {"domain": _probe(x, self.sources.d, trials), "class": _probe(x, self.sources.y, trials)}
            rows.append([name, *(_probe_text(*values) for values in probes[name].values())])
        by_class = self._domain_by_class()
        probes["features"]["domain_by_class"] = by_class
        files.write_json(self.folder / "probes.json", probes)
        rows += [[f"features, within class {name}", _probe_text(*values), "-"] for name, values in by_class.items()]
        title = f"Linear probes on {len(self.sources.y):,} source images: five-fold accuracy (%) and 95% interval"
        print(tables.page(title, [rows], []) + "\n")
        self.draw.probes(probes)

    def _trials(self, sample: Sample) -> Array:
        """Each image's trial and cluster. Only a user's own data has related images."""
        extras = self.splits.extras
        if not isinstance(extras, own_data.Extras):
            return np.stack([sample.rows, sample.rows], 1)
        row_of = {row.content: i for i, (row, _) in enumerate(self.splits.assignments)}
        return extras.trials[[row_of[content] for content in sample.split.contents[sample.rows]]]

    def _domain_by_class(self) -> dict[str, Probe]:
        """What CIDDG tries to remove: the domain that can be read among the images of one class."""
        by_class = {}
        for j in figures.commonest(self.sources.y):
            sample = self.sources.take(self.sources.y == j)
            if len(sample.rows) >= 10:
                by_class[self.splits.classes[j]] = _probe(sample.outputs["features"], sample.d, self._trials(sample))
        return by_class

    def samples(self) -> None:
        """The first page of the sheet that data.py draws."""
        print(samples.draw(self.splits, self.folder / "samples.png", most_pages=1)[0])

    def heat_maps(self) -> None:
        """Monteiro et al.'s Figure 2. If M_domain does not predict the domain, its map is for the predicted class."""
        shown = {name: sample.take(slice(2)) for name, sample in list(self.by_domain.items())[-5:]}
        x = torch.cat([sample.images(self.device) for sample in shown.values()])
        d = torch.from_numpy(np.concatenate([sample.d for sample in shown.values()])).to(self.device)
        captions = [(name, int(j)) for name, sample in shown.items() for j in sample.predicted]
        backbones = [part for part in self.model.modules() if isinstance(part, networks.Network)]
        backbones = [part for part in backbones if not isinstance(part, frozen.Head)]  # a head has no feature map
        maps = {}
        given = {}  # a context comes from a whole domain, not from the few images shown
        if networks.needs(self.model) == "context":
            z = np.concatenate([sample.outputs["z"] for sample in shown.values()])
            given["z"] = torch.from_numpy(z).to(self.device)
        if len(backbones) > 1 and "z" in self.sources.outputs and not given:
            field = "domain_logits" if "domain_logits" in self.sources.outputs else "logits"
            maps["M_domain"] = grad_cam(backbones[1], lambda x: getattr(self.model(x, d), field), x)
        if backbones:
            maps["M_task"] = grad_cam(backbones[0], lambda x: self.model(x, d, **given).logits, x)
        self.draw.grad_cam(x, maps, captions)

    def projection(self, what: str, method: str) -> None:
        """Li et al.'s Figure 3 for the features, and Monteiro et al.'s Figures 3 and 4 for z."""
        columns = {"sources": [self.sources.take(slice(MAX_POINTS))]}
        if self.target:
            some_sources = self.sources.take(slice(MAX_POINTS * 3 // 4))
            columns["sources and target"] = [some_sources, self.target.take(slice(MAX_POINTS // 4))]
        points = {}
        for title, parts in columns.items():
            x = np.concatenate([sample.outputs[what] for sample in parts])
            d = np.concatenate([sample.d for sample in parts])
            y = np.concatenate([sample.y for sample in parts])
            points[title] = (project(x, method), d, y)
        self.draw.projection(what, method, points)

    def predict_with_z_of(self, source: int, x: Tensor) -> Array:
        """The predicted classes of the images x, if each gets the z of some image from that source."""
        z = self.sources.outputs["z"][self.sources.d == source][::-1]  # reversed, so an image does not get its own
        z = z[np.arange(len(x)) % len(z)]
        chunks = zip(x.split(50), torch.from_numpy(z).to(self.device).split(50), strict=True)
        logits = torch.cat([self.model(images, z=given).logits for images, given in chunks])
        return logits.argmax(1).cpu().numpy()

    def swap(self) -> None:
        """Classifies each domain's images with their own z, and then with the z of images from each source."""
        z_domains = np.unique(self.sources.d)
        swaps = {}
        for name, whole_sample in self.by_domain.items():
            sample = whole_sample.take(slice(MAX_SWAPS))
            x = sample.images(self.device)
            columns = [sample.predicted, *(self.predict_with_z_of(m, x) for m in z_domains)]
            swaps[name] = (sample.y, np.stack(columns, 1))
        target_called = None
        if self.target and "domain_logits" in self.target.outputs:
            target_called = self.target.outputs["domain_logits"].argmax(1)
        self.draw.swap(swaps, z_domains, target_called)


def _probe_text(accuracy: float, margin: float, chance: float, low: float, high: float) -> str:
    return f"{accuracy:.1f} ({low:.0f} to {high:.0f}; chance {chance:.1f})"


def _held_out_sources(splits: batches.Splits) -> batches.Split:
    for split in splits.test, splits.validation:
        if (split.d >= 0).sum() >= 10:
            return split
    if len(splits.train) < 10:
        raise Error(f"the sources have {len(splits.train)} images; the analyses need 10 or more")
    console.say("this run held out too few source images, so the analyses use its training images")
    return splits.train


@torch.no_grad()
def analyse(folder: Path, model: nn.Module, splits: batches.Splits, device: torch.device) -> None:
    analysis = Analysis(folder, model, splits, device)
    analysis.probes()
    analysis.samples()
    if analysis.target:
        analysis.draw.confusion(analysis.target.y, analysis.target.predicted)
    analysis.heat_maps()
    analysis.projection("features", "t-SNE")
    if "z" not in analysis.sources.outputs:
        return
    analysis.projection("z", "UMAP" if importlib.util.find_spec("umap") else "t-SNE")
    trained = model.head if isinstance(model, frozen.WithTrunk) else model
    if hasattr(trained, "films"):
        analysis.swap()


def _settings_now(run: opening.FinishedRun, flags: dict[str, Any]) -> settings.Shared:
    """The run's settings, with the flags, and without folders that this machine lacks."""
    values = vars(run.settings) | {"target": run.config["target"] or ""}
    for name in "data_root", "cache_dir":
        if values[name] and not Path(values[name]).is_dir():
            values[name] = None
    if run.config.get("pixel_range"):
        values["pixel_range"] = run.config["pixel_range"][:2]
    if values["look_alikes"] == "ask":  # the run had no question to ask, so it left them out
        values["look_alikes"] = "drop"
    return settings.from_dict(type(run.settings), values | flags)


def main(argv: Sequence[str] | None = None) -> None:
    parser = console.parser(__doc__)
    parser.add_argument("run", metavar="RUN", help="a finished run's folder")
    parser.add_argument("--device", default="auto", help=console.DEVICE_HELP)
    settings.add_flags(parser.add_argument_group("if these have changed since the run"), DATA_FLAGS)
    registry.add_file_flags(parser)
    args = parser.parse_args(argv)
    device = devices.pick(args.device)
    run = opening.load(args.run, args.method, args.backbone, args.weights)
    s = _settings_now(run, {name: value for name, value in vars(args).items() if name in DATA_FLAGS})
    splits = loading.load(s, opening.saved_sides(run.folder))
    if splits.classes != run.config["classes"] or splits.domains != run.config["domains"]:
        raise Error(f"{splits.name} has other classes or domains than {run.folder}; give the run's --dataset")
    if splits.fingerprint != run.config["fingerprint"]:
        console.say("the images have changed since this run, so some that it trained on may now count as held out")
    with devices.prepared(device):
        devices.move(run.model, device)
        analyse(run.folder, run.model, splits, device)


if __name__ == "__main__":
    with console.command():
        main()
