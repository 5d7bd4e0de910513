"""Opening a finished run's model. It reads JSON and safetensors only, so nothing in a run folder is ever executed."""

import csv
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from nanodg import Error, files, settings
from nanodg.backbones import frozen, weights
from nanodg.runs import code_hash, old_runs, reading, registry, writing
from nanodg.training import devices, features

File = str | Path | None


class FinishedRun(NamedTuple):
    folder: Path
    config: dict[str, Any]
    settings: Any
    model: nn.Module


def load(
    path: str | Path,
    method_file: File = None,
    backbone: File = None,
    weights_file: File = None,
    among_others: bool = False,
) -> FinishedRun:
    """The one finished run at or below a path, with its model ready to predict from images.

    A method's or a backbone's file outside nanoDG is run only if the caller names it.
    `weights_file` is for a frozen run whose backbone's weights are no longer where they were.
    `among_others` says that the files are meant for those of several runs that need them.
    """
    folders = reading.finished(path)
    if len(folders) > 1:
        raise Error(f"{path} holds {len(folders)} runs; give one, such as {folders[0]}")
    folder = folders[0]
    config = reading.read_json(folder / "config.json")
    result = reading.read_json(folder / "result.json")
    module = _method_module(folder, config, method_file, among_others)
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
    elif weights_file is not None and not among_others:
        raise Error(f"{folder} holds all of its weights; leave --weights out")
    # The weights fit. But an edit to a forward pass would still change what they predict.
    if "reference_logits" in result and not is_same_code:
        then = torch.tensor(result["reference_logits"])
        now = writing.reference_logits(model, writing.reference_images(s.image_size))
        if now.shape != then.shape or not torch.allclose(now, then, rtol=1e-2, atol=1e-2):
            raise _code_has_changed(folder, config)
    if isinstance(model, frozen.WithTrunk):  # it predicts from such features as it was trained on
        model.trunk.dtype = devices.DTYPES.get(str(config.get("dtype")).removeprefix("torch."), torch.float32)
    return FinishedRun(folder, config, s, model.eval())


def _saved_settings(folder: Path, config: dict[str, Any], backbone: File) -> dict[str, Any]:
    with reading.checked(folder / "config.json"):
        values = old_runs.settings_of(folder, config)
        if not config["classes"] or not config["domains"]:
            raise ValueError("it has no classes or no domains")
    if str(values.get("backbone")).endswith(".py"):
        if backbone is None:
            raise Error(f"{folder} was trained with {values['backbone']!r}; if you trust it, give --backbone FILE")
        values["backbone"] = str(backbone)
    return values


def _build(module: ModuleType, s: settings.Shared, config: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Module:
    with torch.random.fork_rng(devices=[]):  # the caller's random state stays as it is
        model: nn.Module = module.build(s, len(config["classes"]), len(config["domains"]))
    old_runs.restore_layer_norms(model, tensors)
    if {name: x.shape for name, x in model.state_dict().items()} != {name: x.shape for name, x in tensors.items()}:
        raise Error("the weights do not fit")
    model.load_state_dict(tensors)
    return model


def _code_has_changed(folder: Path, config: dict[str, Any]) -> Error:
    version = f"commit {str(config['commit'])[:12]}" if config.get("commit") else "the version that trained it"
    return Error(f"the code has changed, and no longer gives the model of {folder}; open it with {version}")


def _trunk(folder: Path, config: dict[str, Any], s: settings.Shared, head: nn.Module, given: File) -> frozen.Trunk:
    """A frozen run's folder has only the checksum of its backbone's weights."""
    backbone = frozen.readers(head)[0].trunk.backbone
    with reading.checked(folder / "config.json"):
        source = str(given or config["weights"]["name"])
        checksum = str(config["weights"]["sha256"])
    remedy = f"give --weights FILE, with the file whose SHA-256 starts with {checksum[:12]}"
    path = weights.locate(source, backbone, remedy)
    if files.checksum(path) != checksum:
        raise Error(f"{path} is not the file of weights that {folder} was trained on; {remedy}")
    spec = features.TrunkSpec(backbone, s.image_size, str(path), checksum, torch.float32)
    return features.load_trunk(spec, always_bicubic=old_runs.resampled_bicubically(config))


def saved_sides(folder: Path) -> dict[str, str]:
    """Each path's side, from split.csv. A run of 0.1.0 has none."""
    path = folder / "split.csv"
    if not path.exists():
        return {}
    with reading.checked(path), path.open(encoding="utf-8", errors="replace", newline="") as file:
        return {
            row["path"].removeprefix("./"): row["split"] for row in csv.DictReader(file) if row["split"] != "bad row"
        }


def _method_module(folder: Path, config: dict[str, Any], method_file: File, among_others: bool) -> ModuleType:
    if method_file is not None and (config.get("method_file") or not among_others):
        module, _ = registry.find(method_file)
        with reading.checked(folder / "config.json"):
            method = config["settings"]["method"]
        if method not in module.METHODS:
            raise Error(f"{folder} is a run of {method}, which is not in the METHODS of {method_file}; give its file")
        return module
    if config.get("method_file"):
        raise Error(f"{folder} was trained with {config['method_file']!r}; if you trust it, name it with --method FILE")
    return registry.module(config.get("module"))


def _read_weights(path: Path, result: dict[str, Any]) -> dict[str, Tensor]:
    with reading.checked(path):
        if not reading.is_sound(path, result):
            raise ValueError("the checksum is wrong")
        tensors = safetensors.torch.load_file(path)
        if any(tensor.isnan().any() for tensor in tensors.values()):  # for runs that have no checksum
            raise ValueError("a weight is not a number")
    return tensors
