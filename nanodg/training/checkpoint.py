"""Everything that training changes, how it is saved and restored, and when it is safe to stop."""

import copy
import signal
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nanodg import Error, console, files

LATEST = "checkpoint.bin"
PREVIOUS = "checkpoint-previous.bin"
STATISTICS = ("running_mean", "running_var")
Checkpoint = dict[str, Any]


@dataclass
class History:
    """The part of the state that is not tensors. The order of the data and the random state follow from `done`."""

    done: int = 0  # batches
    rows: list[dict[str, Any]] = field(default_factory=list)  # the log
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
        self.record = History()
        self.optimisers: list[torch.optim.Optimizer] = []
        self.adopted: dict[str, torch.optim.Optimizer] = {}  # those first seen in run.step, by their parameters' names
        self._saved_adopted: dict[str, Checkpoint] = {}  # their states in the checkpoint, until they are seen again
        self.extras = nn.ModuleList()  # other state of the method
        self.best: dict[str, Tensor] = {}  # the weights that source validation has selected so far
        self.mean: nn.Module | None = None  # the average of the weights
        if average:
            self.mean = copy.deepcopy(model).eval().requires_grad_(False)

    def all_optimisers(self) -> list[torch.optim.Optimizer]:
        return [*self.optimisers, *self.adopted.values()]

    def add(self, optimiser: torch.optim.Optimizer) -> None:
        """For an optimiser that is made before the first batch."""
        for group in optimiser.param_groups:
            group["initial_lr"] = group["lr"]
        self.optimisers.append(optimiser)

    def adopt(self, optimiser: torch.optim.Optimizer, lr_factor: float) -> None:
        """Schedules and saves an optimiser from its first step on. In a resumed run, it gets its state back."""
        key = self._key(optimiser)
        rates = [group["lr"] for group in optimiser.param_groups]
        if key in self._saved_adopted:
            saved = self._saved_adopted.pop(key)
            optimiser.load_state_dict(_for_this_device(optimiser, saved) | {"param_groups": saved["param_groups"]})
        for group, lr in zip(optimiser.param_groups, rates, strict=True):
            is_as_made = group.setdefault("initial_lr", lr) == lr  # otherwise the method sets the rate itself
            group["lr"] = lr * lr_factor if is_as_made and group.get("scheduled", True) else lr
        self.adopted[key] = optimiser

    def _key(self, optimiser: torch.optim.Optimizer) -> str:
        """The optimiser's name in a checkpoint. An optimiser that could not be resumed exactly is refused."""
        kind = type(optimiser).__name__
        saved = nn.ModuleList([self.model, self.extras])
        names: dict[Tensor, str] = {p: name for name, p in saved.named_parameters()}
        if isinstance(optimiser, torch.optim.LBFGS):
            raise Error(f"{kind} computes the loss again and again, and run.step has only one; use another optimiser")
        if any("initial_lr" in group for group in optimiser.param_groups):  # every scheduler of torch's sets that
            raise Error(f"the scheduler of {kind} cannot be resumed; use --schedule, or set the rate from run.done")
        if any(p not in names for p in parameters_of(optimiser)):
            raise Error(f"{kind} trains parameters that no checkpoint would hold; give their module to run.keep")
        key = " ".join([kind, *(names[p] for p in parameters_of(optimiser))])
        if key in self.adopted:
            remedy = "make one before the loop, and call optimiser.state.clear() to start it again"
            raise Error(f"a second {kind} on the same parameters cannot be resumed; {remedy}")
        return key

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
            if not name.endswith(STATISTICS):  # other buffers are not averaged, and follow the model
                self.mean.get_buffer(name).copy_(buffer)
        return self.mean

    def keep_as_best(self) -> None:
        weights = self.scored_model().state_dict()
        self.best = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}

    def restore_best(self) -> None:
        if self.best:
            self.model.load_state_dict(self.best)  # this one too, since the average takes buffers from it
            self.scored_model().load_state_dict(self.best)

    def _parts(self) -> list[Any]:
        return [self.model, self.extras, self.scaler, *self.optimisers, *([self.mean] if self.mean is not None else [])]

    def save(self) -> Checkpoint:
        parts = [part.state_dict() for part in self._parts()]
        adopted = self._saved_adopted | {key: optimiser.state_dict() for key, optimiser in self.adopted.items()}
        return {"record": vars(self.record), "best": self.best, "parts": parts, "adopted": adopted}

    def load(self, saved: Checkpoint) -> None:
        self.record = History(**saved["record"])
        self.best = saved["best"]
        self._saved_adopted = saved["adopted"]
        for part, state in zip(self._parts(), saved["parts"], strict=True):
            if isinstance(part, torch.optim.Optimizer):
                state = _for_this_device(part, state)
            if state:  # a scaler has no state unless the precision was float16
                part.load_state_dict(state)


def _for_this_device(optimiser: torch.optim.Optimizer, saved: Checkpoint) -> Checkpoint:
    """Fused optimisers walk through memory in order, so each moment needs the memory layout of its parameter."""
    parameters = parameters_of(optimiser)
    for i, moments in saved["state"].items():
        for name in moments.keys() - {"step"}:
            if isinstance(moments[name], Tensor) and moments[name].shape == parameters[i].shape:
                moments[name] = torch.empty_like(parameters[i]).copy_(moments[name])
    return optimiser.state_dict() | {"state": saved["state"]}


def parameters_of(*optimisers: torch.optim.Optimizer) -> list[Tensor]:
    groups = [group for optimiser in optimisers for group in optimiser.param_groups]
    return [parameter for group in groups for parameter in group["params"]]


def _averaged_tensors(model: nn.Module) -> list[Tensor]:
    statistics = [buffer for name, buffer in model.named_buffers() if name.endswith(STATISTICS)]
    return [*model.parameters(), *statistics]


def write(folder: Path, saved: Checkpoint) -> None:
    """The file is a CRC-32, then what torch.save writes. torch.load alone would accept a flipped bit."""
    content = BytesIO()
    torch.save(saved, content)
    crc = zlib.crc32(content.getbuffer()).to_bytes(4)
    files.write(folder / LATEST, crc, content.getvalue(), backup=folder / PREVIOUS)


def read(folder: Path) -> Checkpoint | None:
    """The newest sound checkpoint, or None if the folder has no checkpoint."""
    paths = [path for path in (folder / LATEST, folder / PREVIOUS) if path.exists()]
    for path in paths:
        content = path.read_bytes()
        if len(content) > 4 and content[:4] == zlib.crc32(content[4:]).to_bytes(4):
            if path != paths[0]:
                console.say(f"{paths[0]} is damaged; resuming from the checkpoint before it")
                paths[0].unlink()
            return torch.load(BytesIO(content[4:]), "cpu", weights_only=True)
    if paths:
        raise Error(f"{paths[0]} is damaged, with no sound checkpoint before it; give --fresh to start again")
    return None


class Stopped(BaseException):
    """A signal has arrived, and it is now safe to save."""


class Signals:
    def __init__(self) -> None:
        self.received = 0  # the number of the first signal
        self._may_stop_now = False

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """In this block, a signal only sets `received`."""
        previous = {}
        if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
            for number in signal.SIGINT, signal.SIGTERM:
                previous[number] = signal.signal(number, self._handle)
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """In this block, a signal raises Stopped at once. It is for work that changes nothing, such as scoring."""
        self._may_stop_now = True
        try:
            if self.received:
                raise Stopped
            yield
        finally:
            self._may_stop_now = False

    def _handle(self, number: int, frame: object) -> None:
        if not self.received:
            self.received = number
            if self._may_stop_now:
                raise Stopped
        elif number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
