"""The papers' analyses of a finished run. Prints the probes, and writes them and PNG figures into the run's folder.

python analyze.py runs/pacs/conditional/sketch-seed0-*
"""

import argparse
import importlib.util
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from nanodg import _console, _devices, _figures, _store, _tables, data, evaluate, film, networks

_SAMPLE = 2000  # images at most, from the sources and from the target
_POINTS = 800  # in a projection
_SWAPS = 200  # images from each domain
_Array = NDArray[Any]


def probe(x: _Array, labels: _Array) -> tuple[float, float | None, float]:
    """Monteiro et al.'s Appendix B: how well logistic regression reads `labels` from x, which is (N, width).

    Returns the five-fold accuracy, its 95% half-width, and chance: the commonest label's share. All are percentages.
    """
    from sklearn import decomposition, linear_model, model_selection, pipeline, preprocessing

    scores = []
    for train, test in model_selection.KFold(min(5, len(x)), shuffle=True, random_state=0).split(x):
        guess = labels[train[0]]
        if len(np.unique(labels[train])) > 1:
            narrow = [decomposition.PCA(min(256, len(train)), random_state=0)] * (x.shape[1] > 512)
            steps = preprocessing.StandardScaler(), *narrow, linear_model.LogisticRegression(max_iter=200)
            with warnings.catch_warnings(action="ignore"):  # 200 iterations settle the accuracy, if not the weights
                guess = pipeline.make_pipeline(*steps).fit(x[train], labels[train]).predict(x[test])
        scores.append(100 * float(np.mean(guess == labels[test])))
    return *evaluate.interval(scores), 100 * float(np.bincount(labels).max()) / len(labels)


def grad_cam(network: networks.Network, logits: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Selvaraju et al. 2017: where the last feature map of `network` argues for the largest of `logits(x)`.

    Each value is weighted by that logit's gradient. Grad-CAM averages the gradient over each channel first: after
    average pooling that changes nothing, and without it, it loses the evidence. Returns (B, H, W) in [0, 1].
    """
    maps, pool = [], network.pool

    def remember(x: Tensor) -> Tensor:
        maps.append(x)
        return pool(x)

    network.pool = remember  # type: ignore[method-assign]
    try:
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(logits(x.clone().requires_grad_()).amax(1).sum(), maps[0])
    finally:
        del network.pool
    heat = (gradient * maps[0].detach()).sum(1, keepdim=True).relu()
    heat = F.interpolate(heat, x.shape[2:], mode="bilinear")[:, 0]
    return heat / heat.amax((1, 2), keepdim=True).clamp(min=1e-12)


class _Sample(NamedTuple):
    """Random images of a split, and what the model makes of them."""

    split: data._Split
    rows: _Array
    y: _Array
    d: _Array
    seen: dict[str, _Array]  # the fields of networks.Output that the model has

    def images(self, chosen: Sequence[int] | _Array, device: torch.device) -> data.Batch:
        batches = data._some(self.split, self.rows[np.asarray(chosen)], device)
        return data.Batch(*(torch.cat(parts) for parts in zip(*batches, strict=True)))


def _sample(model: nn.Module, split: data._Split, device: torch.device) -> _Sample:
    rows, seen = np.random.default_rng(0).permutation(len(split))[:_SAMPLE], dict[str, list[_Array]]()
    with _console.progress("reading", len(rows)) as bar:
        for x, _, d in data._some(split, rows, device):
            for name, value in model(x, d)._asdict().items():
                if isinstance(value, Tensor):
                    seen.setdefault(name, []).append(value.cpu().numpy())
            bar.update(len(x))
    return _Sample(split, rows, split.y[rows], split.d[rows], {name: np.concatenate(v) for name, v in seen.items()})


def _probes(model: nn.Module, sources: _Sample, device: torch.device) -> dict[str, dict[str, Any]]:
    """Monteiro et al.'s Tables 2, 10, 11, 13 and 14."""
    inputs: dict[str, _Array] = {name: sources.seen[name] for name in ("z", "features") if name in sources.seen}
    for k, layer in enumerate((part for part in model.modules() if isinstance(part, film.FiLM)), 1):
        z = torch.from_numpy(sources.seen["z"]).to(device)
        inputs[f"FiLM {k}"] = torch.cat([half(z) for half in layer.children()], 1).cpu().numpy()
    questions = {"domain": sources.d, "class": sources.y}
    return {name: {question: probe(x, labels) for question, labels in questions.items()} for name, x in inputs.items()}


def _project(x: _Array, method: str) -> _Array:
    from sklearn import decomposition, manifold

    with warnings.catch_warnings(action="ignore"):
        x = x + 1e-6 * np.random.default_rng(0).standard_normal(x.shape)  # equal points would divide by zero
        x = decomposition.PCA(min(50, *x.shape), random_state=0).fit_transform(x)
        if method == "UMAP":
            import umap

            return np.asarray(umap.UMAP(n_neighbors=min(15, len(x) - 1), random_state=0).fit_transform(x))
        tsne = manifold.TSNE(perplexity=min(30, (len(x) - 1) / 3), max_iter=500, random_state=0)
        return np.asarray(tsne.fit_transform(x))


def _projections(key: str, method: str, sources: _Sample, target: _Sample | None) -> dict[str, tuple[_Array, ...]]:
    """Points, domains and classes: of the sources, and of the sources with the target."""
    groups = {"sources": [(sources, _POINTS)]}
    if target:
        groups["sources and target"] = [(sources, _POINTS * 3 // 4), (target, _POINTS // 4)]
    joined = {
        name: [np.concatenate(v) for v in zip(*((s.seen[key][:n], s.d[:n], s.y[:n]) for s, n in parts), strict=True)]
        for name, parts in groups.items()
    }
    return {name: (_project(x, method), d, y) for name, (x, d, y) in joined.items()}


def _heat_maps(model: Any, x: Tensor, d: Tensor) -> dict[str, Tensor]:
    """Monteiro et al.'s Figure 2. Without a domain head, M_domain's map is for the predicted class."""
    found = [part for part in model.modules() if isinstance(part, networks.Network)]
    maps = {"M_task": grad_cam(found[0], lambda x: model(x, d).logits, x)} if found else {}
    if len(found) > 1 and (out := model(x, d)).z is not None:
        field = "logits" if out.domain_logits is None else "domain_logits"
        maps = {"M_domain": grad_cam(found[1], lambda x: getattr(model(x, d), field), x)} | maps
    return maps


def _swap(model: Any, sample: _Sample, chosen: _Array, sources: _Sample, device: torch.device) -> _Array:
    """(images, 1 + source domains): the predicted class with an image's own z, then with a z from each source."""
    columns = [sample.seen["logits"][chosen].argmax(1)]
    for m in np.unique(sources.d):
        lent = torch.from_numpy(sources.seen["z"][np.resize(np.flatnonzero(sources.d == m)[::-1], len(chosen))])
        batches = zip(sample.images(chosen, device).x.split(50), lent.to(device).split(50), strict=True)
        columns.append(torch.cat([model(x, z=z).logits.argmax(1) for x, z in batches]).cpu().numpy())
    return np.stack(columns, 1)


@torch.no_grad()
def _analyse(folder: Path, model: nn.Module, splits: data._Data, device: torch.device) -> None:
    held = next((part for part in (splits.test, splits.validation) if len(part) >= 10), splits.train)
    if len(held) < 10:
        raise _console.Error(f"the sources have {len(held)} images; the analyses need 10 or more")
    if held is splits.train:
        _console.say("this run held out too few source images, so the analyses use its training images")
    blind = getattr(model, "needs_domain", False)  # it cannot read the target
    sources = _sample(model, held, device)
    target = _sample(model, splits.target, device) if splits.target and not blind else None
    groups = {splits.domains[m]: (sources, np.flatnonzero(sources.d == m)) for m in np.unique(sources.d)}
    groups |= {f"{splits.held_out} (target)": (target, np.arange(len(target.y)))} if target else {}

    probes = _probes(model, sources, device)
    _store.write_json(folder / "probes.json", probes)
    cells = [[f"{m:.1f} ± {h:.1f} (chance {c:.1f})" for m, h, c in row.values()] for row in probes.values()]
    print(f"Linear probes on {len(sources.y):,} source images: accuracy (%) over five folds, ± 95% interval\n")
    print(_tables.grid([["read from", "domain", "class"], *([n, *row] for n, row in zip(probes, cells, strict=True))]))
    print()
    draw = _figures.Figures(folder, splits.classes, splits.domains, splits.held_out)
    draw.probes(probes)

    shown = np.argsort(-np.bincount(sources.y, minlength=len(splits.classes)), kind="stable")[:10]
    firsts = {
        name: {j: rows[s.y[rows] == j][:1] for j in sorted(shown)} for name, (s, rows) in list(groups.items())[-12:]
    }
    draw.samples({
        name: {j: groups[name][0].images(row, device).x[0] if len(row) else None for j, row in cells.items()}
        for name, cells in firsts.items()
    })  # fmt: skip
    if target:
        draw.confusion(target.y, target.seen["logits"].argmax(1))
    picks = [(name, s, rows[:2]) for name, (s, rows) in list(groups.items())[-5:]]
    x, _, d = (torch.cat(parts) for parts in zip(*(s.images(rows, device) for _, s, rows in picks), strict=True))
    captions = [(name, int(s.seen["logits"][row].argmax())) for name, s, rows in picks for row in rows]
    draw.grad_cam(x, _heat_maps(model, x, d), captions)

    draw.projection("features", "t-SNE", _projections("features", "t-SNE", sources, target))  # Li et al., Figure 3
    if "z" in sources.seen:
        method = "UMAP" if importlib.util.find_spec("umap") else "t-SNE"  # Monteiro et al., Figures 3 and 4
        if method != "UMAP":
            _console.say("z is projected with t-SNE; for UMAP: pip install umap-learn")
        draw.projection("z", method, _projections("z", method, sources, target))
    if "z" in sources.seen and hasattr(model, "films"):
        swaps = {
            n: (s.y[rows[:_SWAPS]], _swap(model, s, rows[:_SWAPS], sources, device)) for n, (s, rows) in groups.items()
        }
        named = target.seen.get("domain_logits") if target else None
        draw.swap(swaps, np.unique(sources.d), None if named is None else named.argmax(1))


def _main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", metavar="RUN", help="a finished run's folder")
    parser.add_argument("--device", default="auto", help="cuda, cuda:N, mps or cpu (default: the first that is there)")
    for flag in "--dataset", "--data-root", "--cache-dir":
        parser.add_argument(flag, help="if it has moved since the run")
    args = parser.parse_args(argv)
    device, (folder, config, s, model) = _devices.pick(args.device), _store.open_run(args.run)
    saved = {name: path for name in ("data_root", "cache_dir") if (path := getattr(s, name)) and Path(path).is_dir()}
    s = replace(s, **{name: getattr(args, name) or saved.get(name) for name in ("data_root", "cache_dir")})
    splits = data._load(replace(s, dataset=args.dataset or s.dataset))
    if (splits.classes, splits.domains) != (config["classes"], config["domains"]):
        raise _console.Error(f"{splits.name} has other classes or domains than {folder}; give the run's --dataset")
    if splits.fingerprint != config["fingerprint"]:
        _console.say("the images have changed since this run, so some that it trained on may now count as held out")
    with _devices.session(device):
        _analyse(folder, model.to(device, memory_format=torch.channels_last), splits, device)  # type: ignore[call-overload]


if __name__ == "__main__":
    with _console.command():
        _main()
