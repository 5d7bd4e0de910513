"""The training loop's machinery: batches, optimisers, precision, evaluation and checkpoints.

A method file ends with `runner.main(__name__)`. That parses the flags, loads the data, and calls the file's
`train(run)` once for each target. `for x, y, d in run` then yields the batches, and `run.step` makes one update.
"""

import math
import signal
import sys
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

from nanodg import Error, console, evaluate, settings
from nanodg.backbones import weights
from nanodg.reports import closing, estimates, overview, plots
from nanodg.runs import registry, writing
from nanodg.training import batches, checkpoint, devices, distributed, loading, meter

S = TypeVar("S", bound=settings.Shared)
M = TypeVar("M", bound=nn.Module)
P = ParamSpec("P")
R = TypeVar("R")
CHECKPOINT_SECONDS = 60.0
COMPILE_PIXELS = 3e10  # 600,000 images at 224 pixels


def main(name: str, argv: Sequence[str] | None = None) -> None:
    """The command line of the method file whose `__name__` is given."""
    with console.command():
        module = registry.running(sys.modules[name])
    parser = settings.parser(module.Settings, module.METHODS, module.__doc__)
    help_text = "print each value and where it comes from, and run nothing"
    parser.add_argument("--print-settings", action="store_true", help=help_text)
    flags = vars(parser.parse_args(argv))
    with console.command():
        if flags.pop("print_settings"):
            print(overview.of_settings(settings.resolve(module, flags), settings.layers(module, flags)))
            return
        folders = launch(module, flags)
        if console.is_main_process():
            print(closing.table(folders))


def train(method: str | Path, **flags: Any) -> list[Path]:
    """Does what a script does, with its flags as arguments. Returns the run folder of each target.

    `method` is a method's name, or the path of a method file.
    """
    module, name = registry.find(method)
    return launch(module, {**flags, "method": name})


def launch(module: ModuleType, flags: dict[str, Any]) -> list[Path]:
    """Trains one method with each target held out in turn. Returns the run folders."""
    s = settings.resolve(module, flags)
    code = registry.checked_hash(module, s.backbone)
    device = devices.pick(s.device)
    dataset = loading.Dataset(s)
    targets = loading.targets(s, dataset.domains)
    folders = []
    with devices.prepared(device), torch.inference_mode(False), torch.enable_grad():  # a notebook may have them off
        for k, target in enumerate(targets):
            one = replace(s, target=target or "none")
            splits = dataset.split(target)
            folder = writing.RunFolder(one, splits, module, code)
            folder.later_targets = targets[k + 1 :]
            if not folder.is_finished():
                Run(one, splits, device, folder).execute(module.train)
            folders.append(folder.path)
    return folders


class Run(Generic[S]):
    """One method on one target. A method calls `setup`, makes its optimisers, and takes a `step` for each batch."""

    def __init__(self, s: S, splits: batches.Splits, device: torch.device, folder: writing.RunFolder) -> None:
        self.settings = s
        self.splits = splits
        self.device = device
        self.folder = folder
        self.dtype = devices.dtype(s.precision, device)
        self.classes = len(splits.classes)
        self.domains = len(splits.domains)  # the number of sources
        epoch = batches.epoch_of(splits.train, s)
        counts = splits.count(epoch)  # (domains, classes): the number of images in an epoch
        self.counts = counts.to(device)
        self._largest_source = int(counts.sum(1).max())
        self.evaluations = s.evaluations
        self.steps = s.steps or max(1, round((s.epochs or 1) * len(epoch) / s.batch_size))
        self.steps = max(self.steps, math.ceil(s.min_epochs * len(epoch) / s.batch_size))
        self.progress = torch.zeros((), device=device)  # 0 to 1; a number would make torch.compile recompile each step
        self._shard_sizes = distributed.shard_sizes(s.batch_size)
        self._share = self._shard_sizes[distributed.rank()] / s.batch_size  # of each batch; 1 with a single process
        self._meter = meter.Meter(self._share, device)
        self._signals = checkpoint.Signals()
        self._cleanup = ExitStack()
        self._unlabelled: Iterator[batches.Batch] | None = None

    # What a method calls

    def need_domains(self) -> None:
        """Stops with an explanation unless there are two sources or more."""
        if self.domains < 2:
            problem = f"{self.settings.method} needs two source domains or more, and has only {self.splits.domains[0]}"
            raise Error(f"{problem}; add one, give --target none, or use unconditional or self-modulated")

    def setup(self, model: M, balanced: bool = False, adapt: bool = False) -> M:
        """Loads the pretrained weights and moves the model to the device.

        `balanced` gives every source an equal share of each batch. `adapt` allows `unlabelled`, and marks the result.
        """
        s = self.settings
        if adapt and self.splits.unlabelled is None:
            raise Error(f"{s.method} adapts to a target's unlabelled images; give a --target")
        if s.batch_size < distributed.world_size():
            raise Error(f"raise --batch-size: each of the {distributed.world_size()} processes needs an image")
        if balanced and s.batch_size < 2 * self.domains:
            raise Error(f"raise --batch-size: {s.method} needs two images from each of {self.domains} sources")
        if balanced:  # a pass over the largest source then takes as many images from each of the others
            epoch_size = self._largest_source * self.domains
            self.steps = max(self.steps, math.ceil(s.min_epochs * epoch_size / s.batch_size))
        self.balanced = balanced
        self._adapt = adapt
        pretrained, self._weights_record = weights.load(model, str(s.weights))
        self._backbone_parameters = pretrained or weights.backbone_parameters(model)
        for backbone in weights.backbones(model):
            backbone.freeze(s.freeze)
        devices.move(model, self.device)
        scaler = torch.amp.GradScaler(self.device.type, init_scale=2.0**12, enabled=self.dtype == torch.float16)
        self.state = checkpoint.State(model, s.average > 0, scaler)
        distributed.synchronise_layers(model)
        return model

    def optimiser(self, parameters: Iterable[Tensor] | Sequence[dict[str, Any]]) -> torch.optim.Optimizer:
        """Adam or SGD, on parameters or groups of them. A group's own "lr" or "weight_decay" overrides the settings.

        The backbone learns at --lr, and the layers that are added to it at --head-lr times that.
        A group with "scheduled": False keeps a constant rate.
        """
        s = self.settings
        given: list[Any] = list(parameters)
        if not isinstance(given[0], dict):
            given = [{"params": given}]
        groups = []
        for group in given:
            trainable = [p for p in group["params"] if p.requires_grad]
            backbone = [p for p in trainable if p in self._backbone_parameters]
            added = [p for p in trainable if p not in self._backbone_parameters]
            for members, usual_lr in (backbone, s.lr), (added, s.lr * s.head_lr):
                lr = group.get("lr", usual_lr)
                l2 = group.get("weight_decay", s.l2)
                if members:
                    groups.append(group | {"params": members, "lr": lr, "initial_lr": lr, "weight_decay": l2})
        if not groups:
            raise Error(f"--freeze {s.freeze:g} leaves a part of {s.method} nothing to train; lower it")
        optimiser: torch.optim.Optimizer
        if s.optimiser == "adam":
            optimiser = torch.optim.Adam(groups, betas=(s.beta1, s.beta2), fused=True)
        else:
            optimiser = torch.optim.SGD(groups, momentum=s.beta1, fused=self.device.type == "cuda")
            for p in checkpoint.parameters_of(optimiser):  # fused SGD leaves this unset if float16 skips the first step
                optimiser.state[p]["momentum_buffer"] = torch.zeros_like(p)
        self.state.optimisers.append(optimiser)
        return optimiser

    def keep(self, module: M) -> M:
        """Moves a module to the device and saves it in checkpoints, but not in the finished model."""
        self.state.extras.append(module.to(self.device))
        return module

    def compile(self, function: Callable[P, R]) -> Callable[P, R]:
        """The function in the run's precision, and compiled if the run is long enough to repay that."""
        s = self.settings
        is_long = self.steps * s.batch_size * s.image_size**2 > COMPILE_PIXELS
        if s.compile == "on" or (s.compile == "auto" and is_long and devices.can_compile(self.device)):
            function = torch.compile(function, dynamic=False)

        def in_precision(*args: P.args, **kwargs: P.kwargs) -> R:
            with devices.autocast(self.device, self.dtype):
                return function(*args, **kwargs)

        return in_precision

    def __iter__(self) -> Iterator[batches.Batch]:
        """Yields each step's batch. Between batches, it evaluates and saves."""
        s = self.settings
        self._begin()
        remaining = range(self.done, self.steps)
        source_batches = batches.for_training(self.splits.train, s, remaining, self.device, self.balanced)
        if self._adapt and self.splits.unlabelled:
            self._unlabelled = batches.for_training(self.splits.unlabelled, s, remaining, self.device)
        for step in remaining:
            self._before_batch(step)
            yield next(source_batches)
            self._after_batch()
        self._bar.close()

    def trials(self, choices: Sequence[R]) -> Iterator[R]:
        """In place of the batches, for a method that is fitted in one go. The model is scored after each choice."""
        self.steps = self.evaluations = len(choices)
        self._begin()
        for choice in choices[self.done :]:
            yield choice
            self._after_batch()
        self._bar.close()

    def step(self, loss: Tensor, *optimisers: torch.optim.Optimizer, **terms: meter.Term) -> None:
        """One update of these optimisers' parameters, and of no others. It may be called several times for a batch.

        `loss` is a mean over the batch. `terms` are logged.
        """
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            raise Error("the loss given to run.step has no gradient; give the tensor, without .item() or .detach()")
        scaler = self.state.scaler  # it does nothing unless the precision is float16
        parameters = checkpoint.parameters_of(*optimisers)
        scaled_loss = scaler.scale(loss * self._share)
        torch.autograd.backward(scaled_loss, inputs=parameters)
        distributed.all_reduce_gradients(parameters)
        for optimiser in optimisers:
            scaler.unscale_(optimiser)
        if self.settings.clip:
            nn.utils.clip_grad_norm_(parameters, self.settings.clip)
        for optimiser in optimisers:
            scaler.step(optimiser)
            optimiser.zero_grad()
        scaler.update()
        if not terms:
            terms = {"loss": loss}
        self.log(**terms)
        task = terms.get("task")  # a penalty may rightly be huge, so the task loss is watched where there is one
        self._meter.watch(self.done + 1, loss, task if isinstance(task, Tensor) else loss)

    def log(self, **terms: meter.Term) -> None:
        """Adds terms to the next row of the log. Each is a mean over the batch, or a weighted sum and its weight."""
        for name, term in terms.items():
            self._meter.add(name, term)

    def whole(self, x: Tensor) -> Tensor:
        """Gathers x from all processes (an all-gather). Needed by losses that compare images across the batch."""
        return distributed.all_gather(x, self._shard_sizes)

    def own(self, x: Tensor) -> Tensor:
        """The reverse of `whole`: this process's rows of a tensor that has one for each image of the batch."""
        return x.split(self._shard_sizes)[distributed.rank()]

    def unlabelled(self) -> Tensor:
        """A batch of the target's images, without labels. Call it once for each batch."""
        assert self._unlabelled is not None, "call setup(model, adapt=True) first"
        return next(self._unlabelled).x

    @property
    def done(self) -> int:
        """The number of batches finished."""
        return self.state.record.done

    # What happens around the method's loop

    def execute(self, train: Callable[["Run[S]"], None]) -> None:
        """Calls the method's `train`, then writes the results. On Ctrl-C or SIGTERM, it saves and exits."""
        s = self.settings
        devices.seed(s.seed, self.device)
        trained = False
        with self._cleanup:
            try:
                with devices.tf32(s.precision != "float32"):
                    train(self)
                if not hasattr(self, "state") or not self.state.record.rows:
                    raise Error("train(run) ended before any evaluation; let its loop finish, and shorten --steps")
                trained = True
                self._finish()
            except checkpoint.Stopped:
                if not trained:  # after training, the last step is saved already
                    self.folder.save(self.state)
                command = "the same command without --fresh" if s.fresh else "the same command"
                console.say(f"stopped and saved at step {self.done}; {command} goes on from there")
                raise SystemExit(128 + (self._signals.received or signal.SIGTERM)) from None

    def _begin(self) -> None:
        """Opens the run folder and resumes. This comes after all checks, so bad input never touches a folder."""
        s = self.settings
        size = sum(p.numel() for p in self.state.model.parameters())
        console.say(
            f"{s.method} on {self.splits.name}, {self.splits.held_out or 'nothing'} held out, seed {s.seed}: "
            f"{size:,} parameters, {self.steps:,} steps on {len(self.splits.train):,} images, "
            f"weights {s.weights}, {self.device.type} in {str(self.dtype).removeprefix('torch.')}"
        )
        console.say(overview.of_optimisers(self.state.model, self.state.optimisers))
        console.say(overview.of_data(self.splits, self.steps * s.batch_size if self.state.optimisers else None))
        self._cleanup.enter_context(self.folder.locked())
        self.folder.resume(self.state)
        facts = {
            "steps": self.steps,
            "parameters": size,
            "weights": self._weights_record,
            "device": devices.describe(self.device),
            "dtype": str(self.dtype),
        }
        self.folder.write_config(facts, overview.split_csv(self.splits))
        self._cleanup.enter_context(self._signals.held_back())
        self._bar = self._cleanup.enter_context(console.progress("training", self.steps, self.done, "step"))

        count = min(self.evaluations, self.steps)
        self._evaluation_steps = {math.ceil(k * self.steps / count) for k in range(1, count + 1)}
        logged_steps = [row["step"] for row in self.state.record.rows]
        if self.done in self._evaluation_steps and self.done not in logged_steps:
            self._evaluate()  # the run was stopped during this evaluation
        self._saved_at = time.monotonic()
        self._clock = (self.done, time.monotonic())

    def _before_batch(self, step: int) -> None:
        """The random state and the learning rate are functions of the step, so a checkpoint need not hold them."""
        s = self.settings
        step_seed = np.random.SeedSequence([s.seed, 3, step]).generate_state(1)[0]
        devices.seed(int(step_seed), self.device)
        self.progress.fill_(step / self.steps)
        factor = schedule(step, self.steps, s.warmup, s.schedule)
        for optimiser in self.state.optimisers:
            for group in optimiser.param_groups:
                if group.get("scheduled", True):
                    group["lr"] = group["initial_lr"] * factor

    def _after_batch(self) -> None:
        self.state.record.done += 1
        if self.done == self.folder.resumed_from + 1:
            self._bar.unpause()  # the first step warms up, so the time left does not count it
        self._bar.update()
        if self.done > self.steps * (1 - self.settings.average):
            self.state.update_mean()
        must_evaluate = self.done in self._evaluation_steps
        # Everything below makes the host wait for a GPU, so there it is done only every 25 steps.
        if self.device.type != "cpu" and self.done % 25 != 0 and not must_evaluate:
            return
        self._meter.read(self.state.record)
        if distributed.any_process(self._signals.received != 0, self.device):
            raise checkpoint.Stopped
        since_step, since_time = self._clock
        if since_step >= self.folder.resumed_from + 2:  # the first two steps warm up
            self.state.record.timed_steps += self.done - since_step
            self.state.record.timed_seconds += time.monotonic() - since_time
        if must_evaluate:
            self._evaluate()
        if must_evaluate or time.monotonic() - self._saved_at > CHECKPOINT_SECONDS:
            self.folder.save(self.state)
            self._saved_at = time.monotonic()
            self._bar.unpause()
        self._clock = (self.done, time.monotonic())

    def _score(self, split: batches.Split | None, dtype: torch.dtype) -> evaluate.Score:
        with self._signals.interruptible():
            return evaluate.score(self.state.scored_model(), split, self.device, dtype)

    def _evaluate(self) -> None:
        """Adds a row to the log, and keeps the weights if they are the best so far on source validation data."""
        record = self.state.record
        validation = self._score(self.splits.validation, self.dtype)
        weight_sums = torch.stack([p.sum() for p in self.state.scored_model().parameters()])
        if not weight_sums.isfinite().all():
            raise meter.diverged(self.done, math.nan)
        if validation.loss is not None and self.state.optimisers:  # without an optimiser, scores need not be logits
            meter.check_loss(validation.loss, self.done, record)
        row = {"step": self.done, "validation_accuracy": validation.accuracy, "validation_loss": validation.loss}
        if self.settings.balance_classes:
            row["balanced_validation_accuracy"] = validation.balanced_accuracy
        is_selected = selected([*record.rows, row]) is row
        # The target is logged for the oracle, and never selects. `_finish` scores the final choice, so once is enough.
        wants_target = self.settings.oracle and not (is_selected and self.done == self.steps)
        row["target_accuracy"] = self._score(self.splits.target if wants_target else None, self.dtype).accuracy
        record.rows.append(row | meter.means(record.sums))
        record.sums = {}
        if is_selected and validation.accuracy is not None:
            self.state.keep_as_best()
        if validation.accuracy is not None:
            self._bar.set_postfix_str(f"source validation {validation.accuracy:.1f}%", refresh=False)

    def _finish(self) -> None:
        """Scores the selected weights in float32, as predict.py will run them."""
        self.state.restore_best()
        with devices.tf32(False):
            in_domain = self._score(self.splits.test, torch.float32)
            target = self._score(self.splits.target, torch.float32)
        row = selected(self.state.record.rows)
        row["target_accuracy"] = target.accuracy
        uses_context = target.accuracy is not None and getattr(self.state.model, "uses_context", False)
        result = self.folder.result(self.state, row, in_domain, target, sees_target=self._adapt or uses_context)
        if self.settings.own_data:
            result["in_domain_estimate"] = self._estimate(in_domain, self.splits.test, "test")
            result["target_estimate"] = self._estimate(target, self.splits.target, "target")
        if self.folder.writes:
            self.folder.finish(self.state, result, plots.curves(result, self.state.record.rows))

    def _estimate(self, score: evaluate.Score, split: batches.Split | None, side: str) -> estimates.Estimate | None:
        if not split or score.accuracy is None:
            return None
        groups = np.array([row.group for row, its_side in self.splits.assignments if its_side == side])
        return estimates.of(score.predicted == split.y, split.y, groups)


def selected(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The evaluation whose weights a run keeps: the best on source validation data, and of equals the last.

    It is the default rule of `evaluate.select`. Training does not call that function, since it is an exercise.
    """
    key = "balanced_validation_accuracy" if "balanced_validation_accuracy" in rows[0] else "validation_accuracy"
    return max(reversed(rows), key=lambda row: row[key] or 0)


def schedule(step: int, steps: int, warmup: float, kind: str) -> float:
    """The factor on the learning rate: a linear warm-up, then constant or half a cosine."""
    warmup_steps = round(warmup * steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    if kind == "constant":
        return 1.0
    return (1 + math.cos(math.pi * (step - warmup_steps) / (steps - warmup_steps))) / 2
