"""Reading run folders. It reads JSON and safetensors only, so nothing in a run folder is ever executed."""

import csv
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from nanodg import Error, console, files, networks, settings
from nanodg.backbones import frozen, weights
from nanodg.datasets import pixel_ranges
from nanodg.runs import code_hash, registry
from nanodg.training import devices, features

FORMAT = 1
File = str | Path | None
STAGING = ".fresh"  # the subfolder in which --fresh trains, while the old result is still in place


class FinishedRun(NamedTuple):
    folder: Path
    config: dict[str, Any]
    settings: Any
    model: nn.Module

    def scaling_for(self, sites: pixel_ranges.Sites) -> pixel_ranges.Scaling:
        """How new images with more than 8 bits become bytes. It stops if the run's range does not suit a site."""
        saved = self.config.get("pixel_range")
        if not saved:
            scaling = pixel_ranges.from_flag(self.settings.pixel_range or ["each"])
            return "each before 0.5" if scaling == "each" and is_before_0_5(self.config) else scaling
        # A range from --pixel-range, or from before 0.4.0, has clipped the run's own images too.
        may_clip = bool(self.settings.pixel_range) or "version" not in self.config
        return pixel_ranges.for_new_images(sites, pixel_ranges.Range(*saved), may_clip)


def is_before_0_5(config: dict[str, Any]) -> bool:
    return "training_version" not in config


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong while a run's file is read into an error that names the file."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        if console.is_out_of_memory(error):
            raise
        state = "damaged" if path.exists() else "missing"
        raise Error(f"{path} is {state}; restore it, or train the run again with --fresh") from error


def read_json(path: Path) -> dict[str, Any]:
    """config.json or result.json."""
    with reading(path):
        value = dict(json.loads(path.read_bytes()))
        if value["format"] > FORMAT:
            raise Error(f"{path} has format {value['format']}, from a later nanoDG; upgrade to open it")
        return value


def read_log(folder: Path) -> list[dict[str, Any]]:
    path = folder / "log.jsonl"
    with reading(path):
        return [dict(json.loads(line)) for line in path.read_bytes().splitlines() if line.strip()]


def finished(path: str | Path) -> list[Path]:
    """The folders of the finished runs at or below a path."""
    path = Path(path).expanduser()
    if path.is_file():
        path = path.parent
    folders = [file.parent for file in sorted(path.rglob("result.json")) if file.parent == path or _is_ours(file)]
    if not folders:
        raise Error(f"no finished run in {path}; give a folder that has a result.json in it or below it")
    return folders


def _is_ours(file: Path) -> bool:
    """Other tools write a result.json too."""
    folder = file.parent
    return folder.name != STAGING and bool(files.RUN_NAME.search(folder.name) or b"sees_target" in file.read_bytes())


def unfinished(path: str | Path) -> list[Path]:
    """The folders of the runs at or below a path that have started and not finished."""
    started = [file.parent for file in sorted(Path(path).expanduser().rglob("config.json"))]
    started = [folder for folder in started if files.RUN_NAME.search(folder.name)]
    return [folder for folder in started if not (folder / "result.json").exists()]


def load(path: str | Path, method_file: File = None, backbone: File = None, weights_file: File = None) -> FinishedRun:
    """The one finished run at or below a path, with its model ready to predict from images.

    A method's or a backbone's file outside nanoDG is run only if the caller names it.
    `weights_file` is for a frozen run whose backbone's weights are no longer where they were.
    """
    folders = finished(path)
    if len(folders) > 1:
        raise Error(f"{path} holds {len(folders)} runs; give one, such as {folders[0]}")
    folder = folders[0]
    config = read_json(folder / "config.json")
    result = read_json(folder / "result.json")
    module = _method_module(folder, config, method_file)
    tensors = _read_weights(folder / "model.safetensors", result)
    values = _saved_settings(folder, config, backbone)
    is_same_code = config.get("code") == code_hash.of(*registry.code_of(module, str(values.get("backbone"))))
    try:
        # A setting may be gone since the run. The checks below still tell whether the model is the same.
        known = {f.name for f in fields(module.Settings)}
        s = settings.from_dict(module.Settings, {name: value for name, value in values.items() if name in known})
        model = _build(module, s, config, tensors)
    except Error as error:  # any other is a fault in `build`, and keeps its traceback
        if is_same_code:
            raise Error(f"{folder / 'config.json'} does not fit the run's model; restore it") from error
        raise _code_has_changed(folder, config) from error
    if s.preset == "frozen":
        model = frozen.WithTrunk(_trunk(folder, config, s, model, weights_file), model)
    elif weights_file is not None:
        raise Error(f"{folder} holds all of its weights; leave --weights out")
    # The weights fit. But an edit to a forward pass would still change what they predict.
    if "reference_logits" in result and not is_same_code:
        then = torch.tensor(result["reference_logits"])
        now = reference_logits(model, s.image_size, torch.device("cpu"))
        if now.shape != then.shape or not torch.allclose(now, then, rtol=1e-2, atol=1e-2):
            raise _code_has_changed(folder, config)
    if isinstance(model, frozen.WithTrunk):  # it predicts from such features as it was trained on
        model.trunk.dtype = devices.DTYPES.get(str(config.get("dtype")).removeprefix("torch."), torch.float32)
    return FinishedRun(folder, config, s, model.eval())


def _saved_settings(folder: Path, config: dict[str, Any], backbone: File) -> dict[str, Any]:
    with reading(folder / "config.json"):
        values = dict(config["settings"])
        if "pixel_range" not in values:
            values |= _as_first_released(folder, config)
        if not config["classes"] or not config["domains"]:
            raise ValueError("it has no classes or no domains")
    if str(values.get("backbone")).endswith(".py"):
        if backbone is None:
            raise Error(f"{folder} was trained with {values['backbone']!r}; if you trust it, give --backbone FILE")
        values["backbone"] = str(backbone)
    return values


def _as_first_released(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Runs of 0.1.0 and 0.2.0 lack these settings. These values read their data as they read it."""
    split = folder / "split.csv"
    is_from_0_1 = "balance_classes" not in config["settings"]
    return {
        "pixel_range": ["type" if is_from_0_1 else "each"],
        "shared_groups": split.exists() and b",dropped" not in split.read_bytes(),
        "columns": ["domain="] if config["domains"] == ["all"] else [],
    }


def _build(module: ModuleType, s: settings.Shared, config: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Module:
    with torch.random.fork_rng(devices=[]):  # the caller's random state stays as it is
        model: nn.Module = module.build(s, len(config["classes"]), len(config["domains"]))
    _restore_layer_norms(model, tensors)
    if {name: x.shape for name, x in model.state_dict().items()} != {name: x.shape for name, x in tensors.items()}:
        raise Error("the weights do not fit")
    model.load_state_dict(tensors)
    return model


def _restore_layer_norms(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Before 0.6, the M_domain of --domain-net shared had a layer norm where it now standardises."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, networks.Standardise) and f"{name}.weight" in tensors:
            model.set_submodule(name, nn.LayerNorm(len(layer.mean)))


def _code_has_changed(folder: Path, config: dict[str, Any]) -> Error:
    version = f"commit {str(config['commit'])[:12]}" if config.get("commit") else "the version that trained it"
    return Error(f"the code has changed, and no longer gives the model of {folder}; open it with {version}")


def _trunk(folder: Path, config: dict[str, Any], s: settings.Shared, head: nn.Module, given: File) -> frozen.Trunk:
    """A frozen run's folder has only the checksum of its backbone's weights."""
    backbone = frozen.readers(head)[0].trunk.backbone
    with reading(folder / "config.json"):
        source = str(given or config["weights"]["name"])
        checksum = str(config["weights"]["sha256"])
    remedy = f"give --weights FILE, with the file whose SHA-256 starts with {checksum[:12]}"
    path = weights.locate(source, backbone, remedy)
    if files.checksum(path) != checksum:
        raise Error(f"{path} is not the file of weights that {folder} was trained on; {remedy}")
    spec = features.TrunkSpec(backbone, s.image_size, str(path), checksum, torch.float32)
    return features.load_trunk(spec, always_bicubic=is_before_0_5(config))


def saved_sides(folder: Path) -> dict[str, str]:
    """Each path's side, from split.csv. A run of 0.1.0 has none."""
    path = folder / "split.csv"
    if not path.exists():
        return {}
    with reading(path), path.open(encoding="utf-8", errors="replace", newline="") as file:
        return {
            row["path"].removeprefix("./"): row["split"] for row in csv.DictReader(file) if row["split"] != "bad row"
        }


def _method_module(folder: Path, config: dict[str, Any], method_file: str | Path | None) -> ModuleType:
    if method_file is not None:
        module, _ = registry.find(method_file)
        with reading(folder / "config.json"):
            method = config["settings"]["method"]
        if method not in module.METHODS:
            raise Error(f"{folder} is a run of {method}, which is not in the METHODS of {method_file}; give its file")
        return module
    if config.get("method_file"):
        raise Error(f"{folder} was trained with {config['method_file']!r}; if you trust it, name it with --method FILE")
    return registry.module(config.get("module"))


def is_sound(model_file: Path, result: dict[str, Any]) -> bool:
    """Whether a run's model is there, and has the checksum of its result, if that has one."""
    return model_file.exists() and result.get("model_sha256") in (None, files.checksum(model_file))


def _read_weights(path: Path, result: dict[str, Any]) -> dict[str, Tensor]:
    with reading(path):
        if not is_sound(path, result):
            raise ValueError("the checksum is wrong")
        tensors = safetensors.torch.load_file(path)
        if any(tensor.isnan().any() for tensor in tensors.values()):  # for runs that have no checksum
            raise ValueError("a weight is not a number")
    return tensors


@torch.no_grad()
def reference_logits(model: nn.Module, image_size: int, device: torch.device) -> Tensor:
    """The model's first logits for two fixed patterns. Code that still computes the same model gives these again."""
    x = torch.arange(2 * 3 * image_size**2).view(2, 3, image_size, image_size) * 7 % 97 / 96
    d = torch.zeros(2, dtype=torch.int64)
    with devices.tf32(False):
        return model.eval()(x.to(device), d.to(device)).logits[:, :10].float().cpu()
