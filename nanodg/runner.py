"""What a method file calls: `main` for its command line, and `Run` for its batches, optimisers and updates.

A method file ends with `runner.main(__name__)`. That parses the flags, loads the data, and calls the file's
`train(run)` once for each target. `for x, y, d in run` then yields the batches, and `run.step` makes one update.
Between batches, supervisor.py evaluates the model and saves checkpoints.
"""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from nanodg import Error, console, evaluate, files, settings, supervisor
from nanodg.backbones import frozen, weights
from nanodg.reports import closing, overview
from nanodg.runs import code_hash, registry, writing
from nanodg.training import batches, checkpoint, devices, distributed, features, loading, meter, sampling

S = TypeVar("S", bound=settings.Shared)
M = TypeVar("M", bound=nn.Module)
P = ParamSpec("P")
R = TypeVar("R")
COMPILE_PIXELS = 3e10  # a run that draws more pixels than this repays compiling: 600,000 images at 224 pixels


def main(name: str, argv: Sequence[str] | None = None) -> None:
    """The command line of the method file whose `__name__` is given."""
    with console.command():
        module = registry.running(sys.modules[name])
    parser = settings.parser([module.Settings], module.METHODS, module.__doc__ or "")
    help_text = "print each value and where it comes from, and run nothing"
    parser.add_argument("--print-settings", action="store_true", help=help_text)
    with console.command():
        flags = settings.parse(parser, module.Settings, argv)
        if "method" in flags:
            flags["method"] = registry.in_file(module, flags["method"])
        only_prints = flags.pop("print_settings")
        s, layers = settings.resolve(module, flags)
        if only_prints:
            print(overview.of_settings(s, layers))
            return
        dataset = loading.dataset(s)
        folders = launch(module, s, layers, dataset)
        if console.is_main_process():
            print(closing.table(folders, dataset, registry.name_of(module, flags), flags))


def train(method: str | Path, **flags: Any) -> list[Path]:
    """Does what a script does, with its flags as arguments. Returns the run folder of each target.

    `method` is a method's name, or the path of a method file.
    """
    from nanodg.runs import live_code  # only a Python caller can have replaced a function in memory

    module, name = registry.find(method)
    s, layers = settings.resolve(module, {**flags, "method": name})
    live_code.check(module, s.backbone)
    return launch(module, s, layers, loading.dataset(s))


def launch(module: ModuleType, s: settings.Shared, layers: settings.Layers, dataset: loading.Dataset) -> list[Path]:
    """Trains one method with each target held out in turn. Returns the run folders."""
    code = registry.checked_hash(module, s.backbone)
    device = devices.pick(s.device)
    targets = dataset.targets(s.target)
    folders = []
    with devices.prepared(device), torch.inference_mode(False), torch.enable_grad():  # a notebook may have them off
        for k, target in enumerate(targets):
            its_settings = replace(s, target=target or "")  # an empty target holds out nothing
            splits = dataset.split(target)
            splits.check()
            folder = writing.RunFolder(its_settings, splits, module, code, list(layers["draw"]))
            folder.later_targets = targets[k + 1 :]
            if not folder.is_finished():
                Run(its_settings, splits, device, folder).execute(module.train)
            folders.append(folder.path)
    return folders


class TooFewDomains(Error):
    """The method needs two sources or more. A sweep leaves such a method out, and goes on."""


class Run(Generic[S]):
    """One method on one target. A method calls `setup`, makes its optimisers, and takes a `step` for each batch."""

    def __init__(self, s: S, splits: batches.Splits, device: torch.device, folder: writing.RunFolder) -> None:
        self.settings = s
        self.splits = splits
        self.device = device
        self.dtype = devices.dtype(s.precision, device)
        self.classes = len(splits.classes)  # the number of classes
        self.domains = len(splits.domains)  # the number of sources
        self.counts = splits.count(sampling.repeats_of(splits.train, s)).to(device)  # (domains, classes), in an epoch
        self.steps = count_steps(s, splits.train)
        self.progress = torch.zeros((), device=device)  # 0 to 1; a number would make torch.compile recompile each step
        self.supervisor = supervisor.Supervisor(s, splits, device, folder)
        self._shard_sizes = distributed.shard_sizes(s.batch_size)  # how many images of a batch each process takes
        # `setup` sets the rest.
        self.state: checkpoint.State
        self.balanced = False
        self.class_weights: Tensor | None = None  # for the `weight` of F.cross_entropy
        self._adapt = False
        self._has_compiled = False
        self._weights_record: dict[str, str] | None = None  # for config.json
        self._unlabelled: Iterator[batches.Batch] | None = None
        self._trunk: features.TrunkSpec | None = None  # the frozen backbone, under --preset frozen

    def need_domains(self) -> None:
        """Stops with an explanation unless there are two sources or more."""
        if self.domains < 2:
            problem = f"{self.settings.method} needs two source domains or more, and has only {self.splits.domains[0]}"
            remedy = "add one, or use erm or self-modulated. adaptation.py adapts to a target's unlabelled images"
            raise TooFewDomains(f"{problem}; {remedy}")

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
        if balanced and s.balances:
            self.class_weights = self._weigh_the_classes()
        self.balanced = balanced
        self._adapt = adapt
        if s.preset == "frozen":
            self._use_cached_features(model)
        else:
            self._load_backbones(model)
        devices.move(model, self.device)
        scaler = torch.amp.GradScaler(self.device.type, init_scale=2.0**12, enabled=self.dtype == torch.float16)
        self.state = checkpoint.State(model, s.average > 0, scaler)
        distributed.synchronise_layers(model, s.batch_size)
        return model

    def _weigh_the_classes(self) -> Tensor:
        """With an equal share for each source, a class that few sources have is rare in the batches.

        So its loss is weighted by 1 / (classes * its share of the batches), and all classes count equally again.
        """
        train = self.splits.train
        repeats = sampling.repeats_of(train, self.settings)
        share_of_source = repeats / np.bincount(train.d, repeats)[train.d]  # each image's
        shares = torch.tensor(np.bincount(train.y, share_of_source, minlength=self.classes) / self.domains)
        weights = torch.where(shares > 0, 1 / (shares.count_nonzero() * shares), 0)
        return weights.float().to(self.device)

    def _load_backbones(self, model: nn.Module) -> None:
        s = self.settings
        self._weights_record = weights.load(model, str(s.weights), s.backbone)
        weights.continue_from_run(model, str(s.weights), self.splits.classes)
        for backbone in weights.backbones(model):
            backbone.freeze(s.freeze)

    def _use_cached_features(self, model: nn.Module) -> None:
        """The model is a head. From here on, the splits hold the trunk's features in place of images."""
        s = self.settings
        trunks = {reader.trunk.backbone for reader in frozen.readers(model)}
        if len(trunks) != 1:
            raise Error("--preset frozen needs a model that is built on one backbone, from networks.build")
        backbone = trunks.pop()
        source = str(s.weights)
        path = weights.locate(source, Path(backbone).name, weights.offline_remedy(s.backbone, backbone))
        checksum = files.checksum(path)
        self._trunk = features.TrunkSpec(
            backbone, s.image_size, source, checksum, self.dtype, code_hash.of_trunk(backbone)
        )
        features.use_cached(model, self.splits, self._trunk, settings.cache_folder(s), self.device)
        name = str(path.absolute()) if path == Path(source).expanduser() else source
        self._weights_record = {"name": name, "backbone": backbone, "sha256": checksum}

    def optimiser(self, parameters: Iterable[Tensor] | Sequence[dict[str, Any]]) -> torch.optim.Optimizer:
        """Adam or SGD, on parameters or groups of them. A group's own "lr" or "weight_decay" overrides the settings.

        The backbone learns at --lr, and the layers that are added to it at --head-lr times that.
        A group with "scheduled": False keeps a constant rate.
        """
        s = self.settings
        given: list[Any] = list(parameters)
        if not isinstance(given[0], dict):
            given = [{"params": given}]
        in_backbones = weights.backbone_parameters(pretrained=s.weights != "none")
        groups = []
        for group in given:
            trainable = [p for p in group["params"] if p.requires_grad]
            backbone = [p for p in trainable if p in in_backbones]
            added = [p for p in trainable if p not in in_backbones]
            for members, usual_lr in [(backbone, s.lr), (added, s.lr * s.head_lr)]:
                lr = group.get("lr", usual_lr)
                l2 = group.get("weight_decay", s.l2)
                if members:
                    groups.append(group | {"params": members, "lr": lr, "weight_decay": l2})
        if not groups:
            raise Error(f"--freeze {s.freeze:g} leaves a part of {s.method} nothing to train; lower it")
        optimiser: torch.optim.Optimizer
        if s.optimiser == "adam":
            optimiser = torch.optim.Adam(groups, betas=(s.beta1, s.beta2), fused=True)
        else:
            optimiser = torch.optim.SGD(groups, momentum=s.beta1, fused=self.device.type == "cuda")
        if not self.supervisor.has_begun:  # `step` takes care of any other
            self.state.add(optimiser)
        return optimiser

    def keep(self, module: M) -> M:
        """Moves a module to the device and saves it in checkpoints, but not in the finished model."""
        self.state.extras.append(module.to(self.device))
        return module

    def compile(self, function: Callable[P, R]) -> Callable[P, R]:
        """The function in the run's precision. In a long run on a recent GPU, it is compiled too."""
        s = self.settings
        is_long = self.steps * s.batch_size * self.splits.train.size**2 > COMPILE_PIXELS
        if s.compile == "on" and not devices.can_compile(self.device):
            raise Error("--compile on needs a C++ compiler and Python's headers, and on CUDA also Triton; leave it out")
        if s.compile == "on" or (s.compile == "auto" and is_long and devices.gains_from_compiling(self.device)):
            if not self._has_compiled:  # torch compiles a function eight times at most, and earlier runs count too
                torch.compiler.reset()
            self._has_compiled = True
            function = torch.compile(function, dynamic=False)

        def in_precision(*args: P.args, **kwargs: P.kwargs) -> R:
            with devices.autocast(self.device, self.dtype):
                return function(*args, **kwargs)

        return in_precision

    def __iter__(self) -> Iterator[batches.Batch]:
        """Yields each step's batch. Between batches, it evaluates and saves."""
        s = self.settings
        self.supervisor.begin(self.state, self.steps, s.evaluations, self._weights_record)
        remaining = range(self.done, self.steps)
        source_batches = sampling.for_training(self.splits.train, s, remaining, self.device, self.balanced)
        if self._adapt and self.splits.unlabelled:
            self._unlabelled = sampling.for_training(self.splits.unlabelled, s, remaining, self.device)
        for step in remaining:
            self.progress.fill_(step / self.steps)
            self.supervisor.before_batch(step)
            yield next(source_batches)
            self.supervisor.after_batch()

    def trials(self, choices: Sequence[R]) -> Iterator[R]:
        """In place of the batches, for a method that is fitted in one go. The model is scored after each choice."""
        self.steps = len(choices)
        self.supervisor.reads_validation = True
        self.supervisor.begin(self.state, self.steps, self.steps, self._weights_record)
        for choice in choices[self.done :]:
            yield choice
            self.supervisor.after_batch()

    def step(self, loss: Tensor, *optimisers: torch.optim.Optimizer, **terms: meter.Term) -> None:
        """One update of these optimisers' parameters, and of no others. It may be called several times for a batch.

        `loss` is a mean over the batch. `terms` are logged.
        """
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            raise Error("the loss given to run.step has no gradient; give the tensor, without .item() or .detach()")
        for optimiser in optimisers:
            if optimiser not in self.state.all_optimisers():
                self.state.adopt(optimiser, self.supervisor.lr_factor)
        scaler = self.state.scaler  # it does nothing unless the precision is float16
        parameters = checkpoint.parameters_of(*optimisers)
        share = distributed.share(self.settings.batch_size)  # of the batch; it is 1 with one process
        scaled_loss = scaler.scale(loss * share)
        torch.autograd.backward(scaled_loss, inputs=parameters)
        distributed.all_reduce_gradients(parameters)
        for optimiser in optimisers:
            scaler.unscale_(optimiser)
        if self.settings.clip:
            nn.utils.clip_grad_norm_(parameters, self.settings.clip)
        for optimiser in optimisers:
            _start_momentum(optimiser)
            scaler.step(optimiser)
            optimiser.zero_grad()
        scaler.update()
        if not terms:
            terms = {"loss": loss}
        self.log(**terms)
        task = terms.get("task")  # a penalty may rightly be huge, so the task loss is watched where there is one
        self.supervisor.meter.watch(self.done + 1, loss, task if isinstance(task, Tensor) else loss)

    def log(self, **terms: meter.Term) -> None:
        """Adds terms to the next row of the log. Each is a mean over the batch, or a weighted sum and its weight."""
        for name, term in terms.items():
            self.supervisor.meter.add(name, term)

    def validation_loss(self) -> float:
        """The model's cross-entropy on the source validation images, with the weights that it has now."""
        self.supervisor.reads_validation = True
        loss = evaluate.score(self.state.model, self.splits.validation, self.device, self.dtype).loss
        if loss is None:
            raise Error(f"{self.settings.method} reads the validation loss; give --validation a share above 0")
        return loss

    def whole(self, x: Tensor) -> Tensor:
        """Gathers x from all processes, for a loss that compares images. With one process, it changes nothing."""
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

    def execute(self, method_train: Callable[["Run[S]"], None]) -> None:
        """Calls the method's `train`, then writes the results."""
        devices.seed(self.settings.seed, self.device)
        with self.supervisor.watching():
            with devices.tf32(self.settings.precision != "float32"):
                method_train(self)
            self.supervisor.finish(self._adapt, self._trunk)


def count_steps(s: settings.Shared, split: batches.Split) -> int:
    """The number of steps. It depends on the settings that all methods share, so they all get the same number."""
    epoch = sampling.pool_of(split, s).size
    steps = s.steps or max(1, round((s.epochs or 1) * epoch / s.batch_size))
    return max(steps, math.ceil(s.min_epochs * epoch / s.batch_size))


def _start_momentum(optimiser: torch.optim.Optimizer) -> None:
    """If float16 skips a step, fused SGD leaves a momentum that it had to make uninitialised.

    A method may clear the optimiser's state at any time, so this is checked at every step.
    """
    if isinstance(optimiser, torch.optim.SGD) and not optimiser.state and not optimiser.defaults["dampening"]:
        for parameter in checkpoint.parameters_of(optimiser):
            optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
