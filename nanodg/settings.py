"""Settings are data: one frozen dataclass gives the flags, the help and the saved record.

A value comes from the field's default, then the recipe, then the values for a user's own data, then a flag.
In a search, a random draw comes before the flags.
"""

import argparse
import difflib
import math
import numbers
import os
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import Field, asdict, dataclass, field, fields, replace
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import platformdirs

from nanodg import Error, console, data, files, recipes
from nanodg.backbones import choosing
from nanodg.datasets import catalogue, data_root

DATASETS = (*data.DIGIT_SETS, *catalogue.BENCHMARKS)
PRESETS = ("quick", "frozen", "best", "paper")
LOOK_ALIKES = ("ask", "drop", "keep")
AUGMENTATIONS = ("none", "crop", "flip", "colour", "grey", "shift", "jitter", "texture")
SPELLINGS = {"color": "colour", "gray": "grey"}
USUAL_NAMES = {  # for "did you mean"; most are DomainBed's
    "learning_rate": "lr",
    "weight_decay": "l2",
    "momentum": "beta1",
    "algorithm": "method",
    "algorithms": "method",
    "test_env": "target",
    "test_envs": "target",
    "data_dir": "data_root",
    "output_dir": "out",
    "holdout_fraction": "validation",
}
MAX_BATCH_SIZE = 2**16
MAX_BATCH_PIXELS = 2**30  # 21,000 images at 224 pixels
LOCAL = ("data_root", "cache_dir", "out", "device", "compile", "fresh")  # how a run is carried out, not what it is
READING = ("layout", "columns", "skip", "skip_bad_rows", "groups_per_domain")  # how a user's own data is read
DATA = (  # all that decides which images a run gets, apart from its target and seed
    *("dataset", "exclude", "data_root", "cache_dir", "image_size", "pixel_range", *READING),
    *("validation", "test", "balance_classes", "balance_domains", "prior_shift", "clockwise"),
    *("shared_groups", "look_alikes", "series"),
)
NOT_IN_IDENTITY = (*LOCAL, *READING, "dataset", "target", "seed")  # the fingerprint covers the data
FLAG_GROUPS = {  # of --help
    "the usual flags": "dataset target method preset backbone seed steps lr batch_size image_size device out",
    "this method": "",
    "your own images": "layout columns skip skip_bad_rows groups_per_domain shared_groups look_alikes series "
    "pixel_range",
    "the data": "exclude validation test balance_classes balance_domains augment prior_shift clockwise",
    "training": "weights freeze epochs min_epochs optimiser beta1 beta2 head_lr warmup schedule l2 label_smoothing "
    "clip average fixed_batches draw",
    "scoring and running": "evaluations oracle precision compile data_root cache_dir fresh",
}


def option(
    default: Any, help: str, choices: Sequence[str] = (), low: float = 0, high: float = 1e9, cancels: Sequence[str] = ()
) -> Any:
    """A field of a settings class, and so a flag. A number must lie between `low` and `high`.

    `cancels` names the settings whose values from the recipe would work against this flag, and so are dropped.
    """
    metadata = {"help": help, "choices": choices, "range": (low, high), "cancels": cancels}
    return field(default=default, metadata=metadata)


def _about(f: Field[Any]) -> Mapping[str, Any]:
    """What `option` was told about a field. A user's field may be a plain one."""
    return option(None, "", low=-math.inf, high=math.inf).metadata | f.metadata


@dataclass(frozen=True)
class Shared:
    """What every method takes. Do not change a default here: a saved run omits the values that equal them."""

    method: str = option("", "the method")
    dataset: str = option("mnist", f"a <domain>/<class>/<image> folder, a CSV file, or {', '.join(DATASETS)}")
    layout: str | None = option(
        None, "the roles in a path, such as domain/split/class or '{class}_*' (default: inferred)"
    )
    columns: tuple[str, ...] = option((), console.COLUMNS_HELP)
    skip: tuple[str, ...] = option((), console.SKIP_HELP)
    skip_bad_rows: bool = option(False, console.SKIP_BAD_ROWS_HELP)
    groups_per_domain: bool = option(False, console.GROUPS_PER_DOMAIN_HELP)
    shared_groups: bool = option(False, "train on the groups that the target has too, for objects that recur by design")
    look_alikes: str = option("ask", "if many training images look like held-out ones", LOOK_ALIKES)
    series: str = option("ask", "what files that share a beginning, such as hole_, are", ("ask", "groups", "kinds"))
    pixel_range: tuple[str, ...] = option((), console.PIXEL_RANGE_HELP)
    target: str | None = option(
        None, "the domain to hold out, A+B, or none (default: a digit set's, else each in turn)"
    )
    exclude: tuple[str, ...] = option((), "domains that are never loaded")
    preset: str = option("quick", "the recipe that the other flags start from", PRESETS)
    seed: int = option(0, "seeds the weights, the batches and the draw of the MNIST sets", high=2**32 - 1)
    backbone: str = option("resnet18", "a model's name in timm, FILE.py, alexnet, or a digit net such as digits-small")
    weights: str | None = option(None, "pretrained weights: torchvision, a Hugging Face name, a file, or none")
    freeze: float = option(0.0, "share of the backbone's blocks, from the first on, that is not trained", high=1)
    image_size: int = option(28, "images are resized to this square", low=8, high=2048)
    augment: tuple[str, ...] = option((), "augmentations of the training images", AUGMENTATIONS)
    validation: float = option(0.1, "share of each source that selects a checkpoint; 0 takes the last", high=0.5)
    test: float = option(0.1, "share of the sources' images that gives the in-domain accuracy", high=0.4)
    prior_shift: float = option(0.0, "share of each class that is taken from all sources but one", high=1)
    clockwise: bool = option(False, "rotated and circle digits: rotate them clockwise")
    steps: int | None = option(None, "length of training, in batches", low=1, cancels=("epochs", "min_epochs"))
    epochs: float | None = option(
        None, "length of training, in passes over the sources", low=1e-9, cancels=("steps", "min_epochs")
    )
    min_epochs: float = option(0.0, "lengthen the run until it makes this many passes over the sources")
    balance_classes: bool = option(False, "draw every class equally often, and select by balanced accuracy")
    balance_domains: bool = option(False, "balance the classes, and give each domain the same share of each class")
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
    draw: int | None = option(None, "use the Nth random settings of sweep.py --search for this seed")
    evaluations: int = option(10, "how often to score, evenly spread over training", low=1)
    oracle: bool = option(True, "score the target at every evaluation, and not only with the selected weights")
    precision: str = option("auto", "auto is 16 bits where they are faster", ("auto", "float32", "bfloat16", "float16"))
    compile: str = option("auto", "torch.compile; auto is on for long CUDA runs", ("auto", "on", "off"))
    device: str = option("auto", console.DEVICE_HELP)
    data_root: str | None = option(None, "where datasets are (default: $NANODG_DATA, else the cache folder)")
    cache_dir: str | None = option(None, "where decoded images go (default: the user's cache folder)")
    out: str = option("runs", "root of the run folders")
    fresh: bool = option(False, "start this run again, finished or not")

    @property
    def family(self) -> str:
        """The kind of data, which decides the preset's values: the name of a digit set's recipe, or 'images'."""
        return data.DIGIT_SETS[self.dataset].recipe if self.dataset in data.DIGIT_SETS else "images"

    @property
    def balances(self) -> bool:
        return self.balance_classes or self.balance_domains

    @property
    def own_data(self) -> bool:
        """Whether the dataset is the user's folder or CSV file."""
        return self.dataset not in DATASETS


S = TypeVar("S", bound=Shared)
Layers = dict[str, dict[str, Any]]  # the values that replace the defaults, by where they come from; later ones win
Ranges = dict[str, tuple[float, float]]  # the lowest and the highest value of each setting


def preset(s: Shared) -> recipes.Recipe:
    """The recipe that every method shares, for this data and backbone."""
    if s.family != "images":
        if s.family not in recipes.DIGITS:
            raise Error(f"{s.dataset} names the recipe {s.family!r}; give it one of {console.join(recipes.DIGITS)}")
        return dict(recipes.DIGITS[s.family])
    if s.preset == "frozen":
        recipe = recipes.FROZEN_DINOV2 if s.backbone == choosing.DINOV2_SMALL else recipes.FROZEN
    elif has_pretrained_transformer(s):
        recipe = recipes.TRANSFORMER_BEST if s.preset == "best" else recipes.TRANSFORMER
    else:
        recipe = recipes.RESNET_BEST if s.preset == "best" else recipes.RESNET
    return {"backbone": s.backbone, **recipe}


def has_pretrained_transformer(s: Shared) -> bool:
    """A ConvNeXt counts too, since it is fine-tuned in the same way."""
    return s.weights != "none" and choosing.is_transformer_or_convnext(s.backbone)


def ranges(s: Shared) -> Ranges:
    """What a search draws for every method. The learning rate stays near the recipe's, which suits its backbone."""
    return {"lr": (s.lr / 5, s.lr * 5), "l2": (1e-6, 1e-2)}


def unread(module: ModuleType, s: Shared) -> set[str]:
    """The settings that make no difference to this run. A sweep does not vary them."""
    names = set(module.unread(s)) if hasattr(module, "unread") else set()
    if s.optimiser == "sgd":
        names.add("beta2")
    return names


def only_shared(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of one method's settings that every other method has too."""
    return {f.name: values[f.name] for f in fields(Shared) if f.name in values}


def only_data(s: Shared) -> Shared:
    """The settings that a dataset reads, with defaults for the rest. Runs that agree in these can share a dataset."""
    values = {name: getattr(s, name) for name in DATA}
    if s.family != "images" or s.prior_shift or s.draw is not None:  # only then does the seed draw images
        values |= {"seed": s.seed, "draw": None if s.draw is None else 0}  # all draws of a seed share one split
    return Shared(**values)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def words(flags: Mapping[str, Any]) -> list[str]:
    """These flags as they are typed."""
    typed = []
    for name, value in flags.items():
        if isinstance(value, bool):
            typed.append(flag(name) if value else flag(f"no_{name}"))
        else:
            typed += console.flag_words(flag(name), value if isinstance(value, list) else [str(value)])
    return typed


def _value_type(hint: Any) -> Any:
    """int for `int`, for `int | None` and for `tuple[int, ...]`."""
    return get_args(hint)[0] if get_args(hint) else hint


def parser(classes: Sequence[type[Shared]], methods: Sequence[str], description: str = "") -> argparse.ArgumentParser:
    """A parser with one flag for each field of these classes. Flags that are not given are left out of its result."""
    introduction = "\n\n".join(description.split("\n\n")[:3])  # the rest of a file's docstring is for its readers
    result = console.parser(introduction, usage="%(prog)s [--dataset NAME] [--target DOMAIN] [other flags]")
    known = {}
    for cls in classes:
        hints = get_type_hints(cls)
        known.update({f.name: (f, hints[f.name]) for f in fields(cls)})
    grouped = {title: names.split() for title, names in FLAG_GROUPS.items()}
    grouped["this method"] = [name for name in known if not hasattr(Shared, name)]
    for title, names in grouped.items():
        group = result.add_argument_group(title)
        for name in names:
            _add_flag(group, *known[name], methods)
    return result


def _add_flag(parser: Any, f: Field[Any], hint: Any, methods: Sequence[str]) -> None:
    choices = methods if f.name == "method" else _about(f)["choices"]
    help_text = _about(f)["help"] + (f": {', '.join(choices)}" if choices else "")
    options: dict[str, Any] = {"help": help_text, "default": argparse.SUPPRESS}
    if _value_type(hint) is bool:
        options["action"] = argparse.BooleanOptionalAction
    else:
        options["type"] = _value_type(hint)
        options["metavar"] = "N" if _value_type(hint) in (int, float) else "X"
    if get_origin(hint) is tuple:
        options["nargs"] = "+"
    parser.add_argument(flag(f.name), **options)


def parse(parser: argparse.ArgumentParser, cls: type[Shared], argv: Sequence[str] | None) -> dict[str, Any]:
    """The flags that were given. A mistyped one is answered with the nearest names."""
    given, unknown = parser.parse_known_args(argv)
    if unknown:
        name = unknown[0].lstrip("-").partition("=")[0].replace("-", "_")
        close = _nearest(name, [f.name for f in fields(cls)])
        remedy = f"did you mean {' or '.join(map(flag, close))}?" if close else "--help lists the flags"
        parser.exit(2, f"error: unrecognized arguments: {' '.join(unknown)}; {remedy}\n")
    return vars(given)


def add_flags(parser: Any, names: Sequence[str]) -> None:
    """Adds some of the shared flags to a parser, or to a group of one. Those that are not given are left out."""
    for f in fields(Shared):
        if f.name in names:
            _add_flag(parser, f, get_type_hints(Shared)[f.name], ())


def from_dict(cls: type[S], values: Mapping[str, Any]) -> S:
    """Settings from JSON, from argparse or from a Python caller. Each value is converted and checked here."""
    hints = get_type_hints(cls)
    known = {f.name: f for f in fields(cls)}
    typed: dict[str, Any] = {}
    for name, value in values.items():
        if name not in known:
            raise Error(f"there is no setting {name!r}; {suggestion(name, list(known))}")
        kind = _value_type(hints[name])
        if hasattr(value, "tolist"):  # a NumPy or torch value
            value = value.tolist()
        if value is None and type(None) in get_args(hints[name]):
            typed[name] = None
        elif get_origin(hints[name]) is tuple:
            items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
            typed[name] = tuple(_checked(known[name], _convert(name, item, kind)) for item in items)
        else:
            typed[name] = _checked(known[name], _convert(name, value, kind))
    return cls(**typed)


def _nearest(name: str, known: Sequence[str]) -> list[str]:
    return [USUAL_NAMES[name]] if name in USUAL_NAMES else difflib.get_close_matches(name, known)


def suggestion(name: str, known: Sequence[str]) -> str:
    close = _nearest(name, known)
    return f"did you mean {' or '.join(close)}?" if close else f"choose from {', '.join(known)}"


def _convert(name: str, value: Any, kind: type) -> Any:
    """Converts what can have only one meaning, such as 90 to "90" or 10.0 to 10, and refuses the rest."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    is_whole = is_number and math.isfinite(value) and value == int(value)
    if (kind is bool and value in (True, False)) or (kind is int and is_whole) or (kind is float and is_number):
        return kind(value)
    if kind is str and is_number:
        return str(int(value) if is_whole else value)
    if kind is str and isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    wanted = {bool: "True or False", int: "a whole number", float: "a number", str: "a string"}
    if kind not in wanted:  # a type that a user's own settings have
        return value
    raise Error(f"{flag(name)} is {value!r}; give {wanted[kind]}")


def _checked(f: Field[Any], value: Any) -> Any:
    choices = _about(f)["choices"]
    low, high = _about(f)["range"]
    if f.name == "augment":
        value = SPELLINGS.get(value, value)
    if choices and isinstance(value, str) and value not in choices:
        raise Error(f"unknown {flag(f.name)} {value!r}; choose from {', '.join(choices)}")
    if type(value) in (int, float) and not low <= value <= high:  # NaN fails this too
        raise Error(f"{flag(f.name)} is {value}; give a number from {low:g} to {high:.10g}")
    return value


def resolve(module: ModuleType, flags: Mapping[str, Any]) -> tuple[Any, Layers]:
    """The settings that a method file runs with, and where each value comes from. A flag of None is not given."""
    flags = _checked_flags(module, flags)
    s, recipe = _recipe(module, flags)
    own_data = _for_own_data(recipe, flags) if s.own_data else {}
    undrawn = {"method": s.method} | recipe | own_data | flags
    s = from_dict(module.Settings, undrawn)
    drawn = {} if s.draw is None else _drawn(module, s, flags)
    if drawn:
        s = from_dict(module.Settings, undrawn | drawn)
    # Equal requests must give equal settings, and so the same run folder.
    augment = tuple(name for name in AUGMENTATIONS if name in s.augment and name != "none")
    s = replace(s, augment=augment, exclude=tuple(sorted(set(s.exclude))))
    _check_together(s)
    if s.preset == "frozen":
        _check_frozen(s)
    return s, {"recipe": recipe, "own data": own_data, "draw": drawn, "flag": flags}


def _drawn(module: ModuleType, s: Shared, flags: Mapping[str, Any]) -> dict[str, float]:
    """Draw 0 keeps the defaults. Any other is uniform in the logarithm of each range.

    A value depends on the seed, the draw and its name, so methods are compared at the same learning rates.
    """
    its_ranges = module.ranges(s) if hasattr(module, "ranges") else ranges(s)
    fixed = {*flags, *unread(module, s)}
    hints = get_type_hints(module.Settings)
    values = {}
    for name, (low, high) in its_ranges.items():
        if name in fixed:
            continue
        if name not in hints or not 0 < low <= high:
            raise Error(f"{module.__file__}: cannot draw {name} from {low} to {high}; name a setting, and stay above 0")
        share = random.Random(f"{s.seed} {s.draw} {name}").random()
        value = low * (high / low) ** share
        if s.draw == 0:
            values[name] = getattr(s, name)
        elif _value_type(hints[name]) is int:
            values[name] = round(value)
        else:
            values[name] = float(f"{value:.3g}")
    return values


def _checked_flags(module: ModuleType, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that were given, with the full names of the backbone and the weights."""
    given = {name: value for name, value in flags.items() if value is not None}
    s = from_dict(module.Settings, {"method": module.METHODS[0], **given})
    if s.method not in module.METHODS:
        raise Error(f"{module.__file__} has no method {s.method!r}; choose from {', '.join(module.METHODS)}")
    if "steps" in given and "epochs" in given:
        raise Error("give --steps or --epochs, not both")
    backbone = s.backbone if "backbone" in given else None
    return given | choosing.from_flags(backbone, s.weights, s.preset)


def _recipe(module: ModuleType, flags: Mapping[str, Any]) -> tuple[Shared, recipes.Recipe]:
    """The method's preset. It depends on the backbone, which a flag chooses, or else the method, or else --preset."""
    s: Shared = from_dict(module.Settings, {"method": module.METHODS[0], **flags})
    if "backbone" not in flags:
        for_images = recipes.BACKBONE if s.weights is None else recipes.BACKBONE_FOR_WEIGHTS
        s = replace(s, backbone=for_images[s.preset] if s.family == "images" else preset(s)["backbone"])
    recipe = dict(module.preset(s))
    methods_choice = {name: recipe[name] for name in ("backbone", "weights") if name in recipe and name not in flags}
    if replace(s, **methods_choice) != s:  # the method names another backbone, whose shared recipe may differ
        recipe = dict(module.preset(replace(s, **methods_choice)))
    if recipe.get("weights") is None:
        backbone = flags.get("backbone", recipe.get("backbone", module.Settings.backbone))
        recipe["weights"] = choosing.default_weights(backbone, s.preset)
    if s.family == "images":
        recipe = recipes.IMAGES | recipe
    for f in fields(s):
        if f.name in flags:
            for cancelled in _about(f)["cancels"]:
                recipe.pop(cancelled, None)
    return s, recipe


def _for_own_data(recipe: recipes.Recipe, flags: Mapping[str, Any]) -> recipes.Recipe:
    values = dict(recipes.OWN_DATA)
    values["augment"] = tuple(name for name in recipe.get("augment", ()) if name in recipes.OWN_AUGMENTATIONS)
    if not flags.get("balance_classes", True):  # balancing the domains would balance the classes again
        values["balance_domains"] = False
    return values


def _check_together(s: Shared) -> None:
    for name in READING:
        if getattr(s, name) and not s.own_data:
            raise Error(f"{flag(name)} is for your own images, not for {s.dataset}; leave it out")
    is_rotated = s.family != "images" and data.DIGIT_SETS[s.dataset].transform is data.turn
    if s.clockwise and not is_rotated:
        raise Error(f"--clockwise is for the rotated and circle digits, not for {s.dataset}; leave it out")
    largest = min(MAX_BATCH_SIZE, MAX_BATCH_PIXELS // s.image_size**2)
    if s.batch_size > largest:
        raise Error(f"--batch-size is {s.batch_size:,}; at --image-size {s.image_size}, give {largest:,} at most")


def _check_frozen(s: Shared) -> None:
    if s.family != "images":
        raise Error(f"--preset frozen is for image files, and {s.dataset} trains a small network; leave it out")
    if s.weights == "none":
        raise Error(f"--preset frozen never trains {s.backbone}, so it needs pretrained weights; give --weights FILE")
    if s.augment:
        raise Error("--preset frozen passes each image through the backbone only once; leave --augment out")
    if s.freeze:
        raise Error("--preset frozen trains no block of the backbone; leave --freeze out")


def identity(s: Shared) -> dict[str, Any]:
    """The settings that define an experiment, apart from its data, target and seed. Defaults are left out."""
    values = {f.name: getattr(s, f.name) for f in fields(s) if getattr(s, f.name) != f.default}
    values = {name: value for name, value in values.items() if name not in NOT_IN_IDENTITY}
    weights_file = Path(str(s.weights)).expanduser()
    if s.weights not in (None, "none", "torchvision") and weights_file.is_file():
        values["weights"] = "sha256:" + files.checksum(weights_file)  # a file counts by its contents
    if s.backbone.endswith(".py"):
        values["backbone"] = Path(s.backbone).name  # the hash of the code covers its contents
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
        return files.folder("--cache-dir", s.cache_dir)
    return platformdirs.user_cache_path("nanodg", appauthor=False)


def request(s: Shared) -> data_root.Request:
    root = Path(s.data_root or os.environ.get("NANODG_DATA") or cache_folder(s)).expanduser()
    return data_root.Request(s.dataset, s.exclude, root, cache_folder(s))
