"""Pretrained weights, from torchvision, the Hugging Face hub or a file. If they cannot be had, the run stops."""

import argparse
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from nanodg import Error, console, download, files
from nanodg.backbones import base, choosing

FILE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
TRANSFORMERS_FIRST_LAYER = re.compile(r"(embeddings\.patch_embeddings?(\.projection)?|embedder\.convolution)\.weight$")
SAVE_AGAIN = "save it again with torch.save(model.state_dict(), FILE)"


def backbones(model: nn.Module) -> list[base.Network]:
    """The parts of a model that --weights fills."""
    return [part for part in model.modules() if isinstance(part, base.Network) and part.name]


def backbone_parameters(pretrained: bool) -> set[Tensor]:
    """The parameters that learn at --lr, in every backbone and every copy of one.

    Without pretrained weights the whole backbone is new, so its last layer is among them.
    """
    found: set[Tensor] = set()
    for part in list(base.ALIVE):
        if isinstance(part, base.Network) and part.name:
            found.update(_wanted(part).values() if pretrained else part.parameters())
        if isinstance(part, base.Classifier) and not pretrained:
            found.update(part.parameters())
    return found


def load(model: nn.Module, source: str, backbone_flag: str = "", always_bicubic: bool = False) -> dict[str, str] | None:
    """Fills each backbone except its last layer. Returns a record for config.json. old_runs.py has `always_bicubic`."""
    if source == "none":
        return None
    record = None
    for network in backbones(model):
        path = locate(source, network.name, offline_remedy(backbone_flag or network.name, network.name))
        tensors = _read(path)
        _refuse_transformers_names(source, tensors)
        try:
            _fill(network, path, tensors, always_bicubic)
        except (KeyError, RuntimeError, ValueError) as error:
            problem = f"the weights {source} do not fit {network.name}: {console.reason(error)}"
            remedy = "Name their architecture with --backbone, rename the layers in the file, or leave --weights out"
            raise Error(f"{problem}\n{remedy}") from error
        record = {"name": source, "backbone": network.name, "sha256": files.checksum(path)}
    return record


def continue_from_run(model: nn.Module, source: str, classes: list[str]) -> None:
    """If --weights is a run's model and has the same classes, the layers beyond the backbone are loaded too."""
    config = choosing.run_config(source)
    if config is None:
        if source.endswith("model.safetensors"):
            console.say(f"there is no run's config.json beside {source} to name its classes, so the last layer is new")
        return
    if config["classes"] != classes:
        console.say(f"{source} has other classes, so only its backbone is loaded, and the last layer is new")
        return
    # Most methods call their classifier `task`, and ERM's model is the classifier itself.
    saved = {key.removeprefix("task."): x for key, x in _read(Path(source).expanduser()).items()}
    new = []
    for key, tensor in model.state_dict().items():
        its_weights = saved.get(key.removeprefix("task."))
        if its_weights is not None and its_weights.shape == tensor.shape:
            tensor.copy_(its_weights)
        else:
            new.append(key.partition(".")[0])
    message = f"continuing from {source}"
    if new:
        message += f"; these parts are new: {console.join(dict.fromkeys(new))}"
    console.say(message)


def _refuse_transformers_names(source: str, tensors: dict[str, Tensor]) -> None:
    """The library transformers has the same models as timm, under other names for their layers."""
    first_layers = [x for key, x in tensors.items() if TRANSFORMERS_FIRST_LAYER.search(key)]
    if not first_layers:
        return
    keys = " ".join(tensors)
    width, _, patch, _ = first_layers[0].shape
    size = {192: "tiny", 384: "small", 768: "base", 1024: "large", 1280: "huge", 1536: "giant"}.get(width, "base")
    if "embedder" in keys:
        name = "resnet50" if ".layer.2.convolution" in keys else "resnet18"
    elif ".dwconv." in keys:
        name = {96: "convnext_tiny", 128: "convnext_base"}.get(width, "convnext_large")
    elif "layer_scale1" in keys:
        name = f"vit_{size}_patch{patch}_{'dinov2' if patch == 14 else 'dinov3'}"
    elif "vision_model" in keys:
        name = f"vit_{size}_patch{patch}_{'clip' if 'class_embedding' in keys else 'siglip'}_224"
    else:
        name = f"vit_{size}_patch{patch}_224"
    problem = f"{source} has the layer names of the library transformers, and nanoDG reads timm's and torchvision's"
    raise Error(f"{problem}. For timm's model of this kind, give --backbone {name}, and leave --weights out")


def offline_remedy(backbone_flag: str, backbone: str) -> str:
    """--weights FILE alone would mean a ResNet, so the backbone is named too."""
    return f"With a file of {backbone} weights, give --backbone {backbone_flag} --weights FILE"


def _skipped(network: base.Network) -> re.Pattern[str]:
    _, last_layers = network.pretrained_part()
    return re.compile(rf"({'|'.join(last_layers)})\.|.*num_batches_tracked")


def _wanted(network: base.Network) -> dict[str, Tensor]:
    """The tensors that a file of weights fills."""
    part, _ = network.pretrained_part()
    skipped = _skipped(network)
    return {key: value for key, value in part.state_dict(keep_vars=True).items() if not skipped.match(key)}


def _fill(network: base.Network, path: Path, tensors: dict[str, Tensor], always_bicubic: bool) -> None:
    part, _ = network.pretrained_part()
    wanted = _wanted(network)
    prefix = _prefix(path, tensors, list(wanted))
    own = {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}
    state = network.convert(dict(own))
    missing = [key for key in wanted if key not in state]
    reshaped = [key for key in wanted if key in state and state[key].shape != wanted[key].shape]
    skipped = _skipped(network)
    extra = [key for key in state if key not in wanted and not skipped.match(key)]
    # A deeper network has all the layers of a shallower one, so extra layers count too. A wrapper's own do not.
    if missing or reshaped or any(hasattr(part, key.partition(".")[0]) for key in extra):
        kinds = {"the file lacks": missing, "only the file has": extra, "the shape differs for": reshaped}
        raise ValueError("; ".join(f"{kind} {console.join(keys, 3)}" for kind, keys in kinds.items() if keys))
    state = {key: state[key] for key in wanted}
    part.load_state_dict(state if always_bicubic else network.resample(own, state), strict=False)
    body = prefix.removesuffix("model.")  # as a run's model.safetensors has it
    network.take_normalisation(tensors.get(f"{body}mean"), tensors.get(f"{body}std"))


def locate(source: str, backbone: str, remedy: str = "") -> Path:
    """The file that --weights names. It is downloaded if its library's cache does not have it yet."""
    named = source.removeprefix("timm/")
    if choosing.is_timms(source) and backbone not in (named, named.partition(".")[0]):
        raise Error(f"the weights {source} do not fit {backbone}; give --weights or --backbone, not both")
    path = Path(source).expanduser()
    if source != "torchvision" and path.is_file():
        return path
    if source != "torchvision" and path.is_dir():
        inside = [file for file in sorted(path.rglob("*")) if file.suffix in FILE_SUFFIXES]
        raise Error(f"--weights {source} is a folder; give {console.join(inside, 3) or 'a file of weights'}")
    is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not source.endswith(FILE_SUFFIXES)
    try:
        if source == "torchvision":
            return _from_torchvision(backbone)
        if is_hub_name:
            return _from_hub(source)
        raise Error("there is no such file")
    except Exception as error:  # the hub's errors come from several HTTP libraries
        remedy = remedy or offline_remedy(backbone, backbone)
        raise Error(f"cannot get the weights {source}: {console.reason(error)}\n{remedy}") from error


def _from_torchvision(backbone: str) -> Path:
    from torchvision import models

    url = models.get_model_weights(backbone)["IMAGENET1K_V1"].url
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    checksum = path.stem.rpartition("-")[2]  # the file's name ends with the start of its SHA-256
    return download.fetch([url], path, f"sha256:{checksum}", flag="$TORCH_HOME")


def _from_hub(name: str) -> Path:
    import huggingface_hub

    repository, file = name, "model.safetensors"
    if name.startswith("timm/") and name.removeprefix("timm/").partition(".")[0] not in choosing.RESNETS:
        from nanodg.backbones import timm_models

        repository, file = timm_models.hub_file(name.removeprefix("timm/"))
    cached = huggingface_hub.try_to_load_from_cache(repository, file)
    if isinstance(cached, str):
        return Path(cached)
    return Path(huggingface_hub.hf_hub_download(repository, file))


def _read(path: Path) -> dict[str, Tensor]:
    """All tensors in the file. The keys of nested dictionaries are joined with dots."""
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # eight bytes give the length of a JSON header
    try:
        if is_safetensors:
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # many scripts save their flags too
            return _flatten(torch.load(path, "cpu", weights_only=True))
    except Exception as error:  # a damaged pickle can raise anything
        unsafe = re.search(r"GLOBAL (\S+)", str(error))
        problem = f"holds a {unsafe[1]} object, and loading that could run code" if unsafe else "is damaged"
        raise Error(f"{path} {problem}; {SAVE_AGAIN}") from error


def _flatten(value: Any, prefix: str = "") -> dict[str, Tensor]:
    if isinstance(value, Tensor):
        return {prefix.removesuffix("."): value}
    tensors = {}
    if isinstance(value, dict):
        for key, inner in value.items():
            tensors.update(_flatten(inner, f"{prefix}{key}."))
    return tensors


def _prefix(path: Path, tensors: dict[str, Tensor], wanted: list[str]) -> str:
    """Wrappers, such as DataParallel or a training script's own model, put their names before every key."""
    candidates = [key.removesuffix(wanted[0]) for key in tensors if key.endswith(wanted[0])]
    prefixes = [prefix for prefix in candidates if all(prefix + key in tensors for key in wanted)]
    if len(prefixes) > 1:
        usual = [prefix for prefix in prefixes if re.fullmatch(r"((state_dict|model|module|task)\.)*", prefix)]
        if len(usual) != 1:
            raise Error(f"{path} holds several networks, under {console.join(prefixes)}; for one, {SAVE_AGAIN}")
        prefixes = usual
    # If none fits, it is another network. The shortest prefix lets the caller name the first layer that differs.
    return prefixes[0] if prefixes else min(candidates, key=len, default="")
