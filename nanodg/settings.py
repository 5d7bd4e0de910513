"""Settings are data: one frozen dataclass gives the flags, the help and the saved record.

A value comes from the default, then from the preset, then from an explicit flag.
"""

import argparse
import difflib
import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import platformdirs

from nanodg import Error, console, devices, files
from nanodg.sources import catalogue

DIGIT_SETS = {  # and the family of each. A set with "digits" in its name needs no download.
    "mnist": "transformed",
    "digits": "transformed",
    "rotated-mnist": "rotated",
    "rotated-digits": "rotated",
    "circle-mnist": "circle",
    "circle-digits": "circle",
    "painted-mnist": "painted",
    "painted-digits": "painted",
}
DATASETS = (*DIGIT_SETS, *catalogue.BENCHMARKS)
DIGIT_NETS = ("digits-small", "digits-dense", "digits-pooled", "digits-monteiro", "digits-li")
RESNETS = ("resnet18", "resnet50", "resnet101")
ALEXNETS = ("alexnet", "alexnet-fc6")
OWN_BACKBONES = (*RESNETS, *ALEXNETS, *DIGIT_NETS)  # any other is timm's
DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"
CLIP_BASE = "vit_base_patch32_clip_quickgelu_224.openai"
AUGMENTATIONS = ("none", "crop", "flip", "colour", "grey", "shift", "jitter", "texture")
SPELLINGS = {"color": "colour", "gray": "grey"}
MAX_BATCH_SIZE = 2**16
MAX_BATCH_PIXELS = 2**30  # 21,000 images at 224 pixels
LOCAL = ("data_root", "cache_dir", "out", "device", "compile", "fresh")  # how a run is carried out, not what it is
NOT_IN_IDENTITY = (*LOCAL, "dataset", "layout", "target", "seed")  # the fingerprint covers the first two


def option(
    default: Any, help: str, choices: Sequence[str] = (), low: float = 0, high: float = 1e9, cancels: Sequence[str] = ()
) -> Any:
    """A field of a settings class, and so a flag. A number must lie between `low` and `high`.

    `cancels` names the settings whose values from the recipe would work against this flag, and so are dropped.
    """
    metadata = {"help": help, "choices": choices, "range": (low, high), "cancels": cancels}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Shared:
    """What every method takes. Old runs leave out the values that equal these defaults, so they never change."""

    method: str = option("", "the method")
    dataset: str = option(
        "mnist",
        f"{', '.join(DATASETS)}, a <domain>/<class>/<image> folder, or a CSV file of paths",
    )
    layout: str | None = option(None, "the levels of a folder, such as domain/split/class (default: inferred)")
    target: str | None = option(None, "the held-out domain, or 'none' (default: a digit set's own, else each in turn)")
    exclude: tuple[str, ...] = option((), "domains that are never loaded")
    preset: str = option("quick", "the recipe that the other flags start from", ("quick", "paper", "best"))
    seed: int = option(0, "seeds the weights, the batches and the draw of the MNIST sets", high=2**32 - 1)
    backbone: str = option("resnet18", f"the feature network: a model's name in timm, or {', '.join(OWN_BACKBONES)}")
    weights: str | None = option(None, "pretrained weights: torchvision, a Hugging Face name, a file, or none")
    freeze: float = option(0.0, "share of the backbone's blocks, from the first on, that is not trained", high=1)
    image_size: int = option(28, "images are resized to this square", low=8, high=2048)
    augment: tuple[str, ...] = option((), "augmentations of the training images", AUGMENTATIONS)
    validation: float = option(0.1, "share of each source that selects a checkpoint; 0 takes the last", high=0.5)
    test: float = option(0.1, "share of the sources' images that gives the in-domain accuracy", high=0.4)
    prior_shift: float = option(0.0, "digit sets: share of each class that moves to one source", high=1)
    steps: int | None = option(None, "length of training, in batches", low=1, cancels=("epochs", "min_epochs"))
    epochs: float | None = option(None, "or in passes over the sources", low=1e-9, cancels=("steps", "min_epochs"))
    min_epochs: float = option(0.0, "lengthen the run until it makes this many passes over the sources")
    balance_classes: bool = option(False, "repeat the images of rare classes, and select by balanced accuracy")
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
    oracle: bool = option(True, "score the target at every evaluation, and not only with the selected weights")
    precision: str = option("auto", "auto is 16 bits where they are faster", ("auto", "float32", "bfloat16", "float16"))
    compile: str = option("auto", "torch.compile; auto is on for long CUDA runs", ("auto", "on", "off"))
    device: str = option("auto", devices.HELP)
    data_root: str | None = option(None, "where datasets are (default: $NANODG_DATA, else the cache folder)")
    cache_dir: str | None = option(None, "where decoded images go (default: the user's cache folder)")
    out: str = option("runs", "root of the run folders")
    fresh: bool = option(False, "start this run again, finished or not")

    @property
    def family(self) -> str:
        """The kind of data, which decides the preset's values: a family of digit sets, or 'images'."""
        return DIGIT_SETS.get(self.dataset, "images")

    @property
    def own_data(self) -> bool:
        """Whether the dataset is the user's folder or CSV file."""
        return self.dataset not in DATASETS


S = TypeVar("S", bound=Shared)


def preset(s: Shared) -> dict[str, Any]:
    """The `quick` and `best` recipes, which every method shares. Each method file has its own `paper` recipe."""
    if s.family == "transformed":
        return {
            "backbone": "digits-small",
            "augment": ("jitter",),  # no flips, since mirroring is one of the domains
            "steps": 2400,
            "batch_size": 100,
            "validation": 0.05,
            "lr": 3e-3,
            "warmup": 0.1,
            "schedule": "cosine",
        }
    if s.family in ("circle", "painted"):
        return {
            "backbone": "digits-dense",
            "steps": 1000,
            "batch_size": 96,
            "validation": 0.05,
            "evaluations": 4,
            "lr": 3e-3,
            "warmup": 0.3,
            "schedule": "cosine",
        }
    if s.family == "rotated":
        return {
            "backbone": "digits-pooled",
            "augment": ("crop", "shift"),
            "steps": 600,
            "batch_size": 64,
            "validation": 0.25,
            "lr": 1e-2,
            "head_lr": 0.1,  # for FiLM's M_domain, and a discriminator without its own optimiser
            "warmup": 0.1,
            "schedule": "cosine",
        }
    if s.weights != "none" and _is_transformer_or_convnext(s.backbone):
        return _transformer_recipe(s)
    return _resnet_recipe(s)


def _is_transformer_or_convnext(backbone: str) -> bool:
    if backbone in OWN_BACKBONES:
        return False
    if backbone in (DINOV2_SMALL, CLIP_BASE):  # so the defaults need not wait for timm's import
        return True
    from nanodg import timm_models

    return timm_models.is_transformer_or_convnext(backbone)


def _transformer_recipe(s: Shared) -> dict[str, Any]:
    """These models need few steps, at a low rate. Scoring the target again and again would cost more than those."""
    recipe: dict[str, Any] = {
        "backbone": s.backbone,
        "image_size": 126,
        "augment": ("crop", "flip", "colour", "grey"),
        "steps": 150,
        "freeze": 0.5,
        "lr": 2e-5,
        "head_lr": 50.0,
        "warmup": 0.15,
        "average": 2 / 3,
        "evaluations": 3,
        "oracle": False,
    }
    if s.preset == "best":
        recipe.update(image_size=224, freeze=2 / 3, steps=100, lr=1e-5, head_lr=100.0, evaluations=2)
    return recipe


def _resnet_recipe(s: Shared) -> dict[str, Any]:
    recipe: dict[str, Any] = {
        "backbone": s.backbone,
        "image_size": 128,
        "augment": ("crop", "flip", "colour", "grey"),
        "steps": 400,
        "lr": 3e-4,
        "head_lr": 10.0,
        "warmup": 0.1,
        "average": 2 / 3,
    }
    if s.preset == "best":
        recipe.update(image_size=192, steps=700, evaluations=2)
        recipe["augment"] += ("texture",)
    return recipe


def only_shared(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of one method's settings that every other method has too."""
    return {f.name: values[f.name] for f in fields(Shared) if f.name in values}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _value_type(hint: Any) -> Any:
    """int for `int`, for `int | None` and for `tuple[int, ...]`."""
    arguments = get_args(hint)
    return arguments[0] if arguments else hint


def parser(cls: type[Shared], methods: Sequence[str], description: str | None = None) -> argparse.ArgumentParser:
    """A parser with one flag for each field. Flags that are not given are left out of its result."""
    result = console.parser(description)
    hints = get_type_hints(cls)
    for f in fields(cls):
        options: dict[str, Any] = {"help": f.metadata["help"], "default": argparse.SUPPRESS}
        kind = _value_type(hints[f.name])
        if kind is bool:
            options["action"] = argparse.BooleanOptionalAction
        else:
            options["type"] = kind
        if f.name == "augment":
            options["type"] = _spelling
        if f.name == "method":
            options["choices"] = methods
        elif f.metadata["choices"]:
            options["choices"] = f.metadata["choices"]
        if get_origin(hints[f.name]) is tuple:
            options["nargs"] = "+"
        result.add_argument(flag(f.name), **options)
    return result


def _spelling(name: str) -> str:
    return SPELLINGS.get(name, name)


def from_dict(cls: type[S], values: Mapping[str, Any]) -> S:
    """Settings from JSON, from argparse or from a Python caller. Each value is converted to its field's type."""
    return cls(**_typed(cls, values))


def _typed(cls: type[Shared], values: Mapping[str, Any]) -> dict[str, Any]:
    hints = get_type_hints(cls)
    typed: dict[str, Any] = {}
    for name, value in values.items():
        if name not in hints:
            raise Error(f"there is no setting {name!r}; {_suggestion(cls, name)}")
        kind = _value_type(hints[name])
        if hasattr(value, "tolist"):  # a NumPy or torch value
            value = value.tolist()
        if value is None and type(None) in get_args(hints[name]):
            typed[name] = None
        elif get_origin(hints[name]) is tuple:
            is_list = isinstance(value, Iterable) and not isinstance(value, str)
            items = value if is_list else [value]
            typed[name] = tuple(_convert(name, item, kind) for item in items)
        else:
            typed[name] = _convert(name, value, kind)
    return typed


def _convert(name: str, value: Any, kind: type) -> Any:
    """Converts what can have only one meaning, such as 90 to "90" or 10.0 to 10, and refuses the rest."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    is_whole = is_number and math.isfinite(value) and value == int(value)
    if kind is bool and value in (True, False):
        return bool(value)
    if kind is int and is_whole:
        return int(value)
    if kind is float and is_number:
        return float(value)
    if kind is str and is_whole:
        return str(int(value))
    if kind is str and isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    wanted = {bool: "True or False", int: "a whole number", float: "a number", str: "a string"}
    if kind not in wanted:  # a type that a user's own settings have
        return value
    raise Error(f"{flag(name)} is {value!r}; give {wanted[kind]}")


def _suggestion(cls: type[Shared], name: str) -> str:
    names = [f.name for f in fields(cls)]
    described_so = [f.name for f in fields(cls) if f.metadata["help"] == name.replace("_", " ")]
    close = described_so or difflib.get_close_matches(name, names)
    return f"did you mean {' or '.join(close)}?" if close else f"choose from {', '.join(names)}"


def resolve(module: ModuleType, flags: Mapping[str, Any]) -> Any:
    """The settings of a method file: its defaults, then its preset, then the flags. A flag of None is not given."""
    given = {name: value for name, value in flags.items() if value is not None}
    flags = _typed(module.Settings, {"method": module.METHODS[0], **given})
    if flags["method"] not in module.METHODS:
        raise Error(f"{module.__file__} has no method {flags['method']!r}; choose from {', '.join(module.METHODS)}")
    if "steps" in flags and "epochs" in flags:
        raise Error("give --steps or --epochs, not both")
    flags |= _backbone_and_weights(flags.get("backbone"), flags.get("weights"))
    # The preset is asked twice. Some of its values depend on the backbone, which it may have chosen itself.
    values: dict[str, Any] = {"backbone": _default_backbone(from_dict(module.Settings, flags))}
    values = module.preset(from_dict(module.Settings, values | flags))
    values = dict(module.preset(from_dict(module.Settings, values | flags)))
    if from_dict(module.Settings, flags).own_data:  # its size and its class priors may be anything
        values.update(min_epochs=1.0, balance_classes=True)
    for f in fields(module.Settings):
        if f.name in flags:
            for name in f.metadata["cancels"]:
                values.pop(name, None)
    values.update(flags)
    # Equal requests must give equal settings, and so the same run folder.
    asked = [_spelling(name) for name in values.get("augment", ())]
    check(from_dict(module.Settings, values | {"augment": asked}))
    values["augment"] = [name for name in AUGMENTATIONS if name in asked and name != "none"]
    values["exclude"] = sorted(set(values.get("exclude", ())))
    s = from_dict(module.Settings, values)
    if s.weights is None:
        s = replace(s, weights=default_weights(s.backbone, s.preset))
    if s.batch_size > MAX_BATCH_SIZE or s.batch_size * s.image_size**2 > MAX_BATCH_PIXELS:
        largest = min(MAX_BATCH_SIZE, MAX_BATCH_PIXELS // s.image_size**2)
        raise Error(f"--batch-size is {s.batch_size:,}; at --image-size {s.image_size}, give {largest:,} at most")
    return s


def _backbone_and_weights(backbone: str | None, weights: str | None) -> dict[str, str]:
    """timm's full name of a model is <architecture>.<weights>. Given to either flag, it decides both."""
    name = backbone and backbone.removeprefix("timm/")
    if weights and weights.startswith("timm/") and not Path(weights).is_file():
        named = weights.removeprefix("timm/")
        if name is None or name == named.partition(".")[0]:
            name = named
    if name is None:
        return {}
    architecture, _, tag = name.partition(".")
    if architecture in RESNETS and tag:
        return {"backbone": architecture, "weights": weights or f"timm/{name}"}
    if name in OWN_BACKBONES:
        return {"backbone": name}
    from nanodg import timm_models

    timm_models.outline(name)  # so that a model that cannot be used is refused before the data is read
    return {"backbone": timm_models.full_name(name)}


def _default_backbone(s: Shared) -> str:
    """Weights that name no model, such as a file, are taken for a ResNet's."""
    if s.family != "images" or s.preset == "paper" or s.weights is not None:
        return "resnet50" if s.preset == "best" else "resnet18"
    return CLIP_BASE if s.preset == "best" else DINOV2_SMALL


def default_weights(backbone: str, preset: str) -> str:
    if backbone in DIGIT_NETS:
        return "none"
    if backbone in ALEXNETS:
        return "torchvision"
    if backbone in (*RESNETS, "resnet152"):  # tv_in1k are torchvision's weights, which the papers used
        return f"timm/{backbone}.tv_in1k" if preset == "paper" else f"timm/{backbone}.a1_in1k"
    return f"timm/{backbone}"


def check(s: Shared) -> None:
    """Stops at the first value that is not allowed."""
    for f in fields(s):
        setting = getattr(s, f.name)
        choices = f.metadata["choices"]
        low, high = f.metadata["range"]
        for value in setting if isinstance(setting, tuple) else [setting]:
            if choices and isinstance(value, str) and value not in choices:
                raise Error(f"unknown {flag(f.name)} {value!r}; choose from {', '.join(choices)}")
            if type(value) in (int, float) and not low <= value <= high:  # NaN fails this too
                raise Error(f"{flag(f.name)} is {value}; give a number from {low:g} to {high:.10g}")
    if s.layout and not s.own_data:
        raise Error(f"--layout is for a folder of your own, not for {s.dataset}; leave it out")
    if s.prior_shift and s.family == "images":
        raise Error(f"--prior-shift is for the digit sets, not for {s.dataset}; leave it out")


def identity(s: Shared) -> dict[str, Any]:
    """The settings that define an experiment, apart from its data, target and seed. Defaults are left out."""
    values = {}
    for f in fields(s):
        value = getattr(s, f.name)
        if f.name not in NOT_IN_IDENTITY and value != f.default:
            values[f.name] = value
    weights_file = Path(str(s.weights)).expanduser()
    if s.weights not in (None, "none", "torchvision") and weights_file.is_file():
        values["weights"] = "sha256:" + files.checksum(weights_file)  # a file counts by its contents
    return values


def to_dict(s: Shared) -> dict[str, Any]:
    """Every setting, for config.json. The data's paths are made absolute, so analyze.py finds them from anywhere."""
    values = asdict(s)
    paths = ["data_root", "cache_dir"]
    if s.own_data:
        paths.append("dataset")
    for name in paths:
        if values[name]:
            values[name] = str(Path(values[name]).expanduser().absolute())
    return values


def cache_folder(s: Shared) -> Path:
    if s.cache_dir:
        return Path(s.cache_dir).expanduser()
    return platformdirs.user_cache_path("nanodg", appauthor=False)


def data_root(s: Shared) -> Path:
    return Path(s.data_root or os.environ.get("NANODG_DATA") or cache_folder(s)).expanduser()
