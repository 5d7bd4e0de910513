"""Settings are data: one frozen dataclass gives the flags, the help and the saved record.

A value comes from the default, then from the preset, then from an explicit flag.
"""

import argparse
import hashlib
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import platformdirs

from nanodg import _catalogue, _console

_FAMILIES = {"mnist": "transformed", "digits": "transformed", "rotated-mnist": "rotated", "rotated-digits": "rotated"}
_DIGIT_NETS = ("digits-small", "digits-pooled", "digits-monteiro", "digits-li")
_BACKBONES = ("resnet18", "resnet50", "resnet101", "alexnet", "alexnet-fc6", *_DIGIT_NETS)
_AUGMENTATIONS = ("none", "crop", "flip", "colour", "grey", "shift", "jitter", "texture")
_LOCAL = ("data_root", "cache_dir", "out", "device", "compile", "fresh")  # how a run is carried out, not what it is


def option(default: Any, help: str, choices: Sequence[str] = (), low: float = 0, high: float = 1e9) -> Any:
    """A field of a settings class, and so a flag. A number must lie between `low` and `high`."""
    return field(default=default, metadata={"help": help, "choices": choices, "range": (low, high)})


@dataclass(frozen=True)
class Shared:
    """What every method takes. A run is named by the values that differ from these defaults, so they never change."""

    method: str = option("", "the method")
    dataset: str = option(
        "mnist",
        "mnist, digits, rotated-mnist, rotated-digits, pacs, vlcs, officehome, domainnet, "
        "or the path of a <domain>/<class>/<image> folder",
    )
    target: str | None = option(None, "the held-out domain (default: each in turn); 'none' trains on all of them")
    exclude: tuple[str, ...] = option((), "domains that are never loaded")
    preset: str = option("quick", "the recipe that the other flags start from", ("quick", "paper", "best"))
    seed: int = option(0, "seeds the weights, the batches and the draw of the MNIST sets", high=2**32 - 1)
    backbone: str = option("resnet18", "the feature network", _BACKBONES)
    weights: str | None = option(None, "pretrained weights: torchvision, a Hugging Face name, a file, or none")
    image_size: int = option(28, "images are resized to this square", low=8, high=2048)
    augment: tuple[str, ...] = option((), "augmentations of the training images", _AUGMENTATIONS)
    validation: float = option(0.1, "share of each source that selects a checkpoint; 0 takes the last", high=0.5)
    test: float = option(0.1, "share of each source folder that gives the in-domain accuracy", high=0.4)
    prior_shift: float = option(0.0, "rotated sets: how far the sources' class priors lie apart", high=1)
    steps: int | None = option(None, "length of training, in batches", low=1)
    epochs: float | None = option(None, "length of training, in passes over the sources", low=1e-9)
    batch_size: int = option(32, "images in a batch, in total over domains and processes", low=1, high=2**20)
    fixed_batches: bool = option(False, "shuffle only the order of the batches, not their members")
    optimiser: str = option("adam", "the update rule", ("adam", "sgd"))
    lr: float = option(1e-3, "learning rate", high=1e30)
    beta1: float = option(0.9, "Adam's beta 1, or SGD's momentum", high=0.999999)
    beta2: float = option(0.999, "Adam's beta 2", high=0.999999)
    head_lr: float = option(1.0, "learning rate of layers added to the backbone, as a multiple of --lr")
    warmup: float = option(0.0, "share of training over which the learning rate rises", high=1)
    schedule: str = option("constant", "the learning rate after that", ("constant", "cosine"))
    l2: float = option(0.0, "weight of the penalty |weights|^2 / 2")
    label_smoothing: float = option(0.0, "label smoothing, of the task loss alone", high=1)
    clip: float = option(0.0, "largest global norm of the gradient; 0 is no limit")
    average: float = option(0.0, "score the mean of the weights over this last share of training", high=1)
    evaluations: int = option(10, "how often to score, evenly spread over training", low=1)
    precision: str = option("auto", "auto is 16 bits where they are faster", ("auto", "float32", "bfloat16", "float16"))
    compile: str = option("auto", "torch.compile; auto is on for long CUDA runs", ("auto", "on", "off"))
    device: str = option("auto", "cuda, cuda:N, mps or cpu (default: the first that is there)")
    data_root: str | None = option(None, "where datasets are (default: $NANODG_DATA, else the cache folder)")
    cache_dir: str | None = option(None, "where decoded images go (default: the user's cache folder)")
    out: str = option("runs", "root of the run folders")
    fresh: bool = option(False, "start this run again, finished or not")

    @property
    def family(self) -> str:
        """The kind of data, which presets go by: 'transformed' or 'rotated' digits, or 'images'."""
        return _FAMILIES.get(self.dataset, "images")


def preset(s: Shared) -> dict[str, Any]:
    """The `quick` and `best` recipes, which every method shares. Each method file has its own `paper`."""
    if s.family == "images":
        augment = "crop", "flip", "colour", "grey"
        recipe = dict(backbone="resnet18", image_size=128, augment=augment, steps=400)
        if s.preset == "best":
            recipe = dict(backbone="resnet50", image_size=192, augment=(*augment, "texture"), steps=700, evaluations=2)
        return recipe | dict(lr=3e-4, head_lr=10.0, warmup=0.1, average=2 / 3)
    if s.family == "transformed":  # no flips: mirroring is one of the domains
        recipe = dict(
            backbone="digits-small", augment=("jitter",), steps=2400, batch_size=100, validation=0.05, lr=3e-3
        )
    else:  # at the backbone's rate, a discriminator learns nothing
        recipe = dict(backbone="digits-pooled", augment=("crop", "shift"), steps=600, batch_size=64, validation=0.25)
        recipe |= dict(lr=1e-2, head_lr=0.1)
    return recipe | dict(warmup=0.1, schedule="cosine")


def _shared(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of one method's settings that another can take."""
    return {f.name: values[f.name] for f in fields(Shared) if f.name in values}


_S = TypeVar("_S", bound=Shared)


def _parser(cls: type[Shared], methods: Sequence[str], doc: str | None = None) -> argparse.ArgumentParser:
    """One flag for each field. Flags that are not given are absent from the result."""
    parser = argparse.ArgumentParser(
        description=doc,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    hints = get_type_hints(cls)
    for f in fields(cls):
        hint = hints[f.name]
        kind = (get_args(hint) or [hint])[0]
        choices = methods if f.name == "method" else f.metadata["choices"]
        spec: dict[str, Any] = {"type": kind, "choices": choices or None}
        if kind is bool:
            spec = {"action": argparse.BooleanOptionalAction}
        elif get_origin(hint) is tuple:
            spec["nargs"] = "+"
        parser.add_argument(_flag(f.name), help=f.metadata["help"], **spec)
    return parser


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _restore(cls: type[_S], values: Mapping[str, Any]) -> _S:
    """Settings from JSON or argparse, which have lists for tuples."""
    reals = {name for name, hint in get_type_hints(cls).items() if float in (hint, *get_args(hint))}
    tidy: dict[str, Any] = {name: float(v) if name in reals and type(v) is int else v for name, v in values.items()}
    tidy.update((name, tuple(value)) for name, value in values.items() if isinstance(value, list))
    return cls(**tidy)


def _resolve(cls: type[_S], recipe: Callable[[_S], dict[str, Any]], flags: Mapping[str, Any]) -> _S:
    if "steps" in flags and "epochs" in flags:
        raise _console.Error("give --steps or --epochs, not both")
    # Twice, so that a preset can go by the backbone that it or a flag has chosen.
    values = recipe(_restore(cls, recipe(_restore(cls, flags)) | dict(flags)))
    if "steps" in flags or "epochs" in flags:
        values |= {"steps": None, "epochs": None}
    values |= flags
    # Equal requests get equal settings, and so the same run folder.
    values["augment"] = tuple(a for a in _AUGMENTATIONS[1:] if a in values.get("augment", ()))
    values["exclude"] = tuple(sorted(set(values.get("exclude", ()))))
    if values.get("weights") is None:
        backbone = values.get("backbone", cls.backbone)
        hub = backbone.startswith("resnet") and values.get("preset") != "paper"
        values["weights"] = "none" if backbone in _DIGIT_NETS else f"timm/{backbone}.a1_in1k" if hub else "torchvision"
    return _checked(_restore(cls, values))


def _checked(s: _S) -> _S:
    for f in fields(s):
        value, (low, high), choices = getattr(s, f.name), f.metadata["range"], f.metadata["choices"]
        if choices and isinstance(value, str) and value not in choices:
            raise _console.Error(f"unknown {_flag(f.name)} {value!r}; choose from {', '.join(choices)}")
        if type(value) in (int, float) and not (math.isfinite(value) and low <= value <= high):
            raise _console.Error(f"{_flag(f.name)} is {value}; give a number from {low:g} to {high:.10g}")
    if s.prior_shift and s.family != "rotated":
        raise _console.Error("--prior-shift needs --dataset rotated-mnist or rotated-digits")
    return s


def _identity(s: Shared) -> dict[str, Any]:
    """The settings that make an experiment what it is, bar its target, seed and data.

    Defaults are left out, so that a new setting renames no old run. A file of weights counts by its contents.
    """
    skipped = (*_LOCAL, "dataset", "target", "seed")
    values = {
        f.name: getattr(s, f.name) for f in fields(s) if f.name not in skipped and getattr(s, f.name) != f.default
    }
    if s.weights not in (None, "none", "torchvision") and Path(str(s.weights)).expanduser().is_file():
        with Path(str(s.weights)).expanduser().open("rb") as file:
            values["weights"] = "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()
    return values


def _record(s: Shared) -> dict[str, Any]:
    """Every setting, with the data's paths made absolute so that analyze.py finds them from anywhere."""
    values = asdict(s)
    for name in "dataset", "data_root", "cache_dir":
        if values[name] and (name != "dataset" or values[name] not in (*_FAMILIES, *_catalogue.BENCHMARKS)):
            values[name] = str(Path(values[name]).expanduser().absolute())
    return values


def _cache(s: Shared) -> Path:
    return Path(s.cache_dir).expanduser() if s.cache_dir else platformdirs.user_cache_path("nanodg", appauthor=False)


def _data_root(s: Shared) -> Path:
    return Path(s.data_root or os.environ.get("NANODG_DATA") or _cache(s)).expanduser()
