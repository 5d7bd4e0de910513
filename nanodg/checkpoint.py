"""Everything that training changes, and how it is saved and restored."""

import copy
import json
import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from nanodg import Error, console, files

LATEST = "checkpoint.bin"
PREVIOUS = "checkpoint-previous.bin"
Checkpoint = tuple[dict[str, Tensor], dict[str, Any]]  # the tensors, and the rest


@dataclass
class Record:
    """The part of the state that is not tensors. The order of the data and the random state follow from `done`."""

    done: int = 0  # batches
    rows: list[dict[str, Any]] = field(default_factory=list)  # the log
    selected: int = 0  # the row with the best source validation accuracy; of equals, the last
    best_figure: float = 0.0  # that accuracy
    sums: dict[str, list[Any]] = field(default_factory=dict)  # of the logged terms, since the last row
    first_loss: float = 1.0  # at least 1; a loss far above this means that training has diverged
    averaged: int = 0  # steps in the average of the weights
    seconds: float = 0.0
    timed_steps: int = 0  # the steps that the speed is measured on
    timed_seconds: float = 0.0


class State:
    def __init__(self, model: nn.Module, average: bool, scaler: torch.amp.GradScaler) -> None:
        self.model = model
        self.scaler = scaler
        self.record = Record()
        self.optimisers: list[torch.optim.Optimizer] = []
        self.extras = nn.ModuleList()  # other state of the method
        self.best: dict[str, Tensor] = {}  # the weights that source validation has selected so far
        self.mean: nn.Module | None = None  # the average of the weights
        if average:
            self.mean = copy.deepcopy(model).eval().requires_grad_(False)

    @torch.no_grad()
    def update_mean(self) -> None:
        """Adds the current weights, and batch norm's statistics, to their running average."""
        assert self.mean is not None
        self.record.averaged += 1
        torch._foreach_lerp_(_averaged_tensors(self.mean), _averaged_tensors(self.model), 1 / self.record.averaged)

    @torch.no_grad()
    def scored_model(self) -> nn.Module:
        """The model to evaluate: the average, once that has begun."""
        if self.mean is None or not self.record.averaged:
            return self.model
        for name, buffer in self.model.named_buffers():
            if not _is_statistic(name):  # other buffers are not averaged, and follow the model
                self.mean.get_buffer(name).copy_(buffer)
        return self.mean

    def keep_as_best(self) -> None:
        weights = self.scored_model().state_dict()
        self.best = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}

    def restore_best(self) -> None:
        if self.best:
            self.model.load_state_dict(self.best)  # this one too, since the average takes buffers from it
            self.scored_model().load_state_dict(self.best)

    def save(self) -> Checkpoint:
        parts: dict[str, Mapping[str, Tensor]] = {"model": self.model.state_dict(), "best": self.best}
        parts["extras"] = self.extras.state_dict()
        if self.mean is not None and self.record.averaged:
            parts["mean"] = self.mean.state_dict()
        for k, optimiser in enumerate(self.optimisers):
            for i, moments in optimiser.state_dict()["state"].items():
                parts[f"optimiser{k}.{i}"] = moments
        tensors = {}
        for part, members in parts.items():
            for name, tensor in members.items():
                if tensor is not None:
                    tensors[f"{part}/{name}"] = tensor
        return tensors, {"record": vars(self.record), "scaler": self.scaler.state_dict()}

    def load(self, tensors: dict[str, Tensor], rest: dict[str, Any]) -> None:
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            part, _, name = key.partition("/")
            parts[part][name] = tensor
        self.record = Record(**rest["record"])
        self.best = parts["best"]
        self.model.load_state_dict(parts["model"])
        self.extras.load_state_dict(parts["extras"])
        if self.mean is not None and self.record.averaged:
            self.mean.load_state_dict(parts["mean"])
        if rest["scaler"]:
            self.scaler.load_state_dict(rest["scaler"])
        for k, optimiser in enumerate(self.optimisers):
            saved = optimiser.state_dict()
            for i, parameter in enumerate(parameters_of(optimiser)):
                moments = parts[f"optimiser{k}.{i}"]
                if moments:
                    saved["state"][i] = _laid_out_like(parameter, moments)
            optimiser.load_state_dict(saved)


def parameters_of(*optimisers: torch.optim.Optimizer) -> list[Tensor]:
    parameters = []
    for optimiser in optimisers:
        for group in optimiser.param_groups:
            parameters += group["params"]
    return parameters


def _is_statistic(name: str) -> bool:
    return name.endswith(("running_mean", "running_var"))


def _averaged_tensors(model: nn.Module) -> list[Tensor]:
    statistics = [buffer for name, buffer in model.named_buffers() if _is_statistic(name)]
    return [*model.parameters(), *statistics]


def _laid_out_like(parameter: Tensor, moments: dict[str, Tensor]) -> dict[str, Tensor]:
    """Fused optimisers walk through memory in order, so each moment needs the memory layout of its parameter."""
    copies = {}
    for name, tensor in moments.items():
        copies[name] = tensor.clone() if name == "step" else torch.empty_like(parameter).copy_(tensor)
    return copies


def to_safetensors(tensors: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})


def write(folder: Path, tensors: Mapping[str, Tensor], rest: Mapping[str, Any]) -> None:
    """The file is a CRC-32, then safetensors. One of its tensors holds `rest` as JSON."""
    record = torch.frombuffer(bytearray(json.dumps(rest).encode()), dtype=torch.uint8)
    content = to_safetensors({**tensors, "record": record})
    files.write(folder / LATEST, zlib.crc32(content).to_bytes(4), content, backup=folder / PREVIOUS)


def read(folder: Path) -> Checkpoint | None:
    """The newest sound checkpoint, or None if the folder has no checkpoint."""
    damaged: list[Path] = []
    for path in folder / LATEST, folder / PREVIOUS:
        if not path.exists():
            continue
        with path.open("rb") as file:
            crc = file.read(4)
            content = file.read()
        if not content or crc != zlib.crc32(content).to_bytes(4):
            damaged.append(path)
            continue
        if damaged:
            console.say(f"{damaged[0]} is damaged; resuming from the checkpoint before it")
            files.delete(damaged[0])
        tensors = safetensors.torch.load(content)
        rest = json.loads(tensors.pop("record").numpy().tobytes())
        return tensors, rest
    if damaged:
        raise Error(f"{damaged[0]} is damaged, with no sound checkpoint before it; give --fresh to start again")
    return None
