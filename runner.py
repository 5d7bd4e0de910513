"""What no paper mentions: precision, schedules, evaluation, checkpoints and several processes.

A method file has METHODS, Settings, preset, build and train, and ends with `runner.main(__name__)`.
"""

import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from nanodg import _console, _devices, _ledger, _report, _state, _store, _weights, data, evaluate, networks, settings

_S = TypeVar("_S", bound=settings.Shared)
_M = TypeVar("_M", bound=nn.Module)
_P = ParamSpec("_P")
_R = TypeVar("_R")
_CHECKPOINT_SECONDS = 60.0


class _Stop(BaseException):
    """Ctrl-C or SIGTERM, at a moment when the state is whole."""


class Run(Generic[_S]):
    """One method on one target. A method calls `setup`, makes its optimisers, and takes a `step` for each batch."""

    def __init__(self, s: _S, splits: data._Data, device: torch.device, module: str, cleanup: ExitStack) -> None:
        self.settings, self.device, self._data, self._cleanup = s, device, splits, cleanup
        self._ledger = _ledger.Ledger(s, splits, module)
        self.classes, self.domains = len(splits.classes), len(splits.domains)
        self.counts = splits.counts.to(device)  # (domains, classes): the number of training images
        self.steps = s.steps or max(1, round((s.epochs or 1) * len(splits.train) / s.batch_size))
        self.evaluations = s.evaluations
        self.progress = torch.zeros((), device=device)  # 0 to 1; a tensor, so that a compiled loss need not change
        self._dtype = _devices.dtype(s.precision, device)
        self._share = len(np.array_split(np.arange(s.batch_size), _devices.world())[_devices.rank()]) / s.batch_size
        self._pending: list[tuple[int, str, Tensor]] = []  # losses that have not been read back yet
        self._unlabelled: Iterator[data.Batch] | None = None
        self._signal, self._evaluating, self._finishing = 0, False, False

    @property
    def done(self) -> int:
        """The number of batches finished."""
        return self._state.record.done

    def need_domains(self) -> None:
        """For the methods that use domain labels."""
        if self.domains < 2:
            raise _console.Error(
                f"{self.settings.method} learns from domain labels, so it needs two source domains or more, and has "
                f"only {self._data.domains[0]!r}. Add a <domain>/<class>/<image> folder or give --target none if that "
                "leaves two; else use unconditional, deep-all or self-modulated, which need no domain labels"
            )

    def setup(self, model: _M, balanced: bool = False, adapt: bool = False) -> _M:
        """Loads the pretrained weights and moves the model to the device.

        `balanced` batches hold every source as evenly as they can. `adapt` allows `unlabelled`, and marks the result.
        """
        s, self._balanced, self._adapt = self.settings, balanced, adapt
        if adapt and self._data.unlabelled is None:
            raise _console.Error(f"{s.method} adapts to a target's unlabelled images; give a --target")
        if s.batch_size < max(_devices.world(), 2 * self.domains * balanced):
            raise _console.Error("raise --batch-size: each process needs an image, and a per-domain loss two of each")
        pretrained, self._weights = _weights.load(model, str(s.weights))
        classifiers = [part for part in model.modules() if isinstance(part, networks._Classifier)]
        self._base = pretrained or {p for part in [*_weights.backbones(model), *classifiers] for p in part.parameters()}
        model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        scaler = torch.amp.GradScaler(self.device.type, 2.0**12, enabled=self._dtype == torch.float16)
        self._state = _state.State(model, s.average > 0, scaler)
        _devices.share_batch(model)
        return model

    def optimiser(self, parameters: Iterable[Tensor] | Sequence[dict[str, Any]]) -> torch.optim.Optimizer:
        """Adam or SGD, as the settings say. A group's own "lr" or "weight_decay" takes their place."""
        s, given, groups = self.settings, list[Any](parameters), list[dict[str, Any]]()
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            members = [p for p in group["params"] if p.requires_grad]
            new = [p for p in members if p not in self._base]
            old = [p for p in members if p in self._base]
            for part, lr in (old, s.lr), (new, s.lr * s.head_lr):
                groups += [{"lr": lr, "weight_decay": s.l2} | group | {"params": part}] if part else []
        if s.optimiser == "adam":
            optimiser: torch.optim.Optimizer = torch.optim.Adam(groups, betas=(s.beta1, s.beta2), fused=True)
        else:
            optimiser = torch.optim.SGD(groups, momentum=s.beta1)
        for group in optimiser.param_groups:
            group["initial_lr"] = group["lr"]
        self._state.optimisers.append(optimiser)
        return optimiser

    def compile(self, loss: Callable[_P, _R]) -> Callable[_P, _R]:
        """The function in the run's precision, and compiled if the run is long enough to repay that."""
        s = self.settings
        long = self.steps * s.batch_size * s.image_size**2 > 3e10  # 600,000 images at 224 pixels
        if s.compile == "on" or (s.compile == "auto" and long and _devices.can_compile(self.device)):
            loss = torch.compile(loss, dynamic=False)

        def wrapped(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with _devices.autocast(self.device, self._dtype):
                return loss(*args, **kwargs)

        return wrapped

    def whole(self, x: Tensor) -> Tensor:
        """The rows of all processes, for a loss that is no plain mean over images."""
        return _devices.whole(x, self.settings.batch_size)

    def unlabelled(self) -> Tensor:
        """A batch of the target's images, without labels. Call it once for each batch."""
        assert self._unlabelled is not None, "setup(model, adapt=True) comes first"
        return next(self._unlabelled).x

    def step(self, loss: Tensor, *optimisers: torch.optim.Optimizer, **terms: Tensor | tuple[Tensor, Tensor]) -> None:
        """Lowers `loss`, a mean over the batch, with these optimisers alone, and logs the terms.

        It may be called several times for one batch.
        """
        scaler = self._state.scaler
        parameters = [p for optimiser in optimisers for group in optimiser.param_groups for p in group["params"]]
        torch.autograd.backward(scaler.scale(loss * self._share), inputs=parameters)
        _devices.sum_gradients(parameters)
        for optimiser in optimisers:
            scaler.unscale_(optimiser)
        if self.settings.clip:
            nn.utils.clip_grad_norm_(parameters, self.settings.clip)
        for optimiser in optimisers:
            scaler.step(optimiser)
            optimiser.zero_grad()
        scaler.update()
        self.log(**{"": loss}, **(terms or {"loss": loss}))  # the nameless one is only checked to be finite

    def log(self, **terms: Tensor | tuple[Tensor, Tensor]) -> None:
        """Adds terms to the next row of the log: each a mean over the batch, or a weighted sum and its weight."""
        for name, term in terms.items():
            pair = term if isinstance(term, tuple) else (term, torch.ones_like(term))
            self._pending.append((self.done + 1, name, torch.stack(pair).detach().float().view(2, -1)))

    def __iter__(self) -> Iterator[data.Batch]:
        s = self.settings
        self._begin()
        record, remaining = self._state.record, range(self.done, self.steps)
        batches = data._training(self._data.train, s, remaining, self.device, self._balanced)
        if self._adapt and self._data.unlabelled:
            self._unlabelled = data._training(self._data.unlabelled, s, remaining, self.device, False)
        bar = self._cleanup.enter_context(_console.progress("training", self.steps, self.done, "step"))
        saved = time.monotonic()
        timed: tuple[int, float] | None = None
        if self._due() and self.done not in [row["step"] for row in record.rows]:
            self._evaluate()  # the run was stopped while it evaluated
        for step in remaining:
            self._prepare(step)
            yield next(batches)
            record.done += 1
            if self.done > self.steps * (1 - s.average):
                self._state.update_mean()
            bar.update()
            # Reading a loss makes the host wait for an accelerator, so there it is done for many steps at once.
            if self.device.type != "cpu" and self.done % 25 and not self._due():
                continue
            save = self._read_back(time.monotonic() - saved > _CHECKPOINT_SECONDS)
            if timed and step > remaining.start + 1:  # the first steps warm up
                record.timed_steps += self.done - timed[0]
                record.timed_seconds += time.monotonic() - timed[1]
            if self._due():
                row = self._evaluate()
                if row["validation_accuracy"] is not None:
                    bar.set_postfix_str(f"source validation {row['validation_accuracy']:.1f}%", refresh=False)
            if save or self._due():
                self._ledger.save(self._state)
                saved = time.monotonic()
            timed = self.done, time.monotonic()
        bar.close()

    def _due(self) -> bool:
        n = self.evaluations
        return self.done * n // self.steps > max(self.done - 1, 0) * n // self.steps

    def _prepare(self, step: int) -> None:
        """The random state and the learning rates are functions of the step, and so resume by themselves."""
        s = self.settings
        _devices.seed(int(np.random.SeedSequence([s.seed, 3, step]).generate_state(1)[0]), self.device)
        self.progress.fill_(step / self.steps)
        warmup = round(s.warmup * self.steps)
        cosine = (1 + math.cos(math.pi * (step - warmup) / max(self.steps - warmup, 1))) / 2
        factor = (step + 1) / warmup if step < warmup else cosine if s.schedule == "cosine" else 1.0
        for group in (group for optimiser in self._state.optimisers for group in optimiser.param_groups):
            group["lr"] = group["initial_lr"] * factor

    def _read_back(self, save: bool) -> bool:
        """Adds up the losses so far, and lets all processes agree on whether to save or stop."""
        flags = torch.tensor([float(save), float(bool(self._signal))])
        local = torch.cat([*(v.flatten() * self._share for _, _, v in self._pending), flags.to(self.device)])
        values, sums, start = _devices.total(local).cpu().double().numpy(), self._state.record.sums, 0
        for step, name, term in self._pending:
            pair, start = values[start : start + term.numel()].reshape(2, -1), start + term.numel()
            if name:
                sums[name] = (pair + sums.get(name, 0)).tolist()
            elif not np.isfinite(pair).all():
                raise self._diverged(step)
        self._pending.clear()
        if values[-1]:
            raise _Stop
        return bool(values[-2])

    def _diverged(self, step: int) -> _console.Error:
        return _console.Error(f"the loss stopped being finite at step {step}; lower --lr, or give --clip")

    def _score(self, model: nn.Module, split: data._Split | None, dtype: torch.dtype) -> evaluate._Score:
        self._evaluating = True  # nothing changes here, so a signal need not wait
        if self._signal:
            raise _Stop
        score = evaluate._score(model, split, self.device, dtype)
        self._evaluating = False
        return score

    def _evaluate(self) -> dict[str, Any]:
        state, model = self._state, self._state.scored()
        validation = self._score(model, self._data.validation, self._dtype)
        if (
            not math.isfinite(validation.loss or 0)
            or not torch.stack([p.sum() for p in model.parameters()]).isfinite().all()
        ):
            raise self._diverged(self.done)
        row = {"step": self.done, "validation_accuracy": validation.accuracy, "validation_loss": validation.loss}
        row["target_accuracy"] = self._score(model, self._data.target, self._dtype).accuracy  # logged, and never used
        state.record.rows.append(row | state.record.means())
        state.record.sums = {}
        if len(self._data.validation) and evaluate.select(state.record.rows)["step"] == self.done:
            state.best = {name: t.to("cpu", copy=True) for name, t in model.state_dict().items()}
        return row

    def _begin(self) -> None:
        """Takes the run folder and resumes. It comes last, so that no bad input can cost an earlier run."""
        s, splits = self.settings, self._data
        size = sum(p.numel() for p in self._state.model.parameters())
        millions = f" ({size / 1e6:.0f}M)" * (size > 1e7)
        _console.say(
            f"{s.method} on {splits.name}, {splits.held_out or 'nothing'} held out, seed {s.seed}: "
            f"{size:,} parameters{millions}, {self.steps:,} steps on {len(splits.train):,} images, "
            f"weights {s.weights}, {self.device.type} in {str(self._dtype).removeprefix('torch.')}"
        )
        facts: dict[str, Any] = {"steps": self.steps, "parameters": size, "weights": self._weights}
        facts |= {"device": _devices.describe(self.device), "dtype": str(self._dtype)}
        self._ledger.open(self._state, facts, self._cleanup)
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                self._cleanup.callback(signal.signal, number, signal.signal(number, self._on_signal))

    def _on_signal(self, number: int, frame: object) -> None:
        if self._signal and number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        first, self._signal = not self._signal, self._signal or number
        if first and self._evaluating:
            raise _Stop

    def _finish(self, targets: list[str | None]) -> None:
        """Scores the selected weights in float32, as predict.py will."""
        state, splits, self._finishing = self._state, self._data, True
        for model in (state.model, state.scored()) if state.best else ():  # the mean takes its buffers from the model
            model.load_state_dict(state.best)
        test, target = (self._score(state.scored(), split, torch.float32) for split in (splits.test, splits.target))
        evaluate.select(state.record.rows)["target_accuracy"] = target.accuracy
        self._ledger.close(state, test, self._adapt, targets)


def _train_one(
    module: ModuleType, s: settings.Shared, splits: data._Data, device: torch.device, targets: list[str | None]
) -> Path:
    with ExitStack() as cleanup:
        run = Run(s, splits, device, Path(str(module.__file__)).stem, cleanup)
        if run._ledger.finished():
            return run._ledger.folder
        _devices.seed(s.seed, device)
        try:
            with _devices.tf32(s.precision != "float32"):
                module.train(run)
            with _devices.tf32(False):
                run._finish(targets)
        except _Stop:
            if not run._finishing:  # by then the last step is saved, and the weights are not its
                run._ledger.save(run._state)
            again = "the same command" + " without --fresh" * s.fresh
            _console.say(f"stopped and saved at step {run.done}; {again} goes on from there")
            raise SystemExit(128 + (run._signal or signal.SIGTERM)) from None
        return run._ledger.folder


def _launch(module: ModuleType, flags: dict[str, Any]) -> list[Path]:
    s = settings._resolve(module.Settings, module.preset, {"method": module.METHODS[0]} | flags)
    device, scan = _devices.pick(s.device), data._scan(s)
    every = data._targets(replace(s, target=None), scan[0])
    runs = [replace(s, target=target or "none") for target in data._targets(s, scan[0])]
    with _devices.session(device):
        return [_train_one(module, one, data._load(one, scan), device, every) for one in runs]


def train(method: str, **flags: Any) -> list[Path]:
    """Does what a script does, with its flags as arguments. Returns the run folder of each target."""
    if method not in _store.methods():
        raise _console.Error(f"unknown method {method!r}; choose from {', '.join(_store.methods())}")
    flags = {name: str(value) if isinstance(value, Path) else value for name, value in flags.items()}
    return _launch(_store.module(_store.methods()[method]), flags | {"method": method})


def main(name: str, argv: Sequence[str] | None = None) -> None:
    """The command line of the method file whose `__name__` is given."""
    module = sys.modules[name]
    flags = vars(settings._parser(module.Settings, module.METHODS, module.__doc__).parse_args(argv))
    with _console.command():
        folders = _launch(module, flags)
        if _console.first():
            print(_report.summary(folders))
