"""Several processes under torchrun, made to train as one. With a single process, nothing here has any effect."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nanodg import Error, networks

T = TypeVar("T")
TIMEOUT = timedelta(hours=4)  # one machine may have a large dataset to decode
_IS_GATHERED = ContextVar("is_gathered", default=False)
_BATCH_SIZE: ContextVar[int] = ContextVar("batch_size")


def launched() -> bool:
    """Whether torchrun has started several processes."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if _joined() else 0


def world_size() -> int:
    return dist.get_world_size() if _joined() else 1


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Joins the other processes, unless the caller has done so already."""
    if not launched() or _joined():
        yield
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=TIMEOUT)
    yield
    # An error skips these two lines on purpose: waiting for the other processes could then hang.
    dist.barrier()  # in Gloo, a process that exits straight after a collective can abort
    dist.destroy_process_group()


def shard_sizes(batch_size: int) -> list[int]:
    """How many images of a batch each process takes."""
    each, extra = divmod(batch_size, world_size())
    return [each + 1] * extra + [each] * (world_size() - extra)


def share(batch_size: int) -> float:
    """This process's share of a batch. It is 1 for a single process."""
    return shard_sizes(batch_size)[rank()] / batch_size


def all_reduce(x: Tensor) -> Tensor:
    """Sums x over all processes, in place."""
    if world_size() > 1:
        dist.all_reduce(x)
    return x


def any_process(condition: bool, device: torch.device) -> bool:
    """Whether the condition holds in at least one process."""
    if world_size() == 1:
        return condition
    return bool(all_reduce(torch.tensor(float(condition), device=device)))


def broadcast(value: T) -> T:
    """The value of the first process."""
    values = [value]
    if world_size() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def all_reduce_gradients(parameters: Sequence[Tensor]) -> None:
    """Sums the gradients after a backward pass. Unlike DDP, this allows several steps a batch and unused layers."""
    gradients = []
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(parameter.grad)
    if world_size() == 1:
        return
    flat = all_reduce(torch.cat([gradient.flatten() for gradient in gradients]))
    sums = flat.split([gradient.numel() for gradient in gradients])
    for gradient, summed in zip(gradients, sums, strict=True):
        gradient.copy_(summed.view(gradient.shape))


class _AllReduce(torch.autograd.Function):
    """all_reduce with a gradient: every process's loss depends on every process's input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return all_reduce(x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return all_reduce(gradients[0].clone(memory_format=torch.contiguous_format))


def all_gather(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """Concatenates x over all processes, keeping the gradients. `sizes` is the length of x in each process."""
    if world_size() == 1:
        return x
    # Each process puts its rows in place among zeros, so the sum holds all rows.
    before = x.new_zeros(sum(sizes[: rank()]), *x.shape[1:])
    after = x.new_zeros(sum(sizes[rank() + 1 :]), *x.shape[1:])
    return _AllReduce.apply(torch.cat([before, x, after]))


def on_whole_batch(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Applies a function to the rows of all processes, and returns this process's rows of its result."""
    if world_size() == 1:
        return function(*tensors)
    sizes = _sizes_like(len(tensors[0]))
    return function(*(all_gather(x, sizes) for x in tensors)).split(sizes)[rank()]


def _sizes_like(rows: int) -> list[int]:
    """Every process's number of rows, given this one's. Asking the others would make the host wait for a GPU."""
    shards = shard_sizes(_BATCH_SIZE.get())
    rows_per_image, left_over = divmod(rows, shards[rank()])
    if left_over:
        raise Error(
            "under torchrun, batch norm and dropout need a whole batch; choose rows after the model, not before"
        )
    return [rows_per_image * shard for shard in shards]


@contextmanager
def already_gathered() -> Iterator[None]:
    """In this block every process has the whole batch, so batch norm and dropout must not gather it again."""
    token = _IS_GATHERED.set(True)
    try:
        yield
    finally:
        _IS_GATHERED.reset(token)


def _forward_on_whole_batch(layer: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if not layer.training or _IS_GATHERED.get():
        return forward(x)
    # Dropout draws its mask in the order of memory, so the layout must be that of a single process.
    layout = torch.channels_last if x.dim() == 4 else torch.contiguous_format
    return on_whole_batch(lambda whole: forward(whole.contiguous(memory_format=layout)), x)


def synchronise_layers(model: nn.Module, batch_size: int) -> None:
    """Gives batch norm and dropout the whole batch, so that the number of processes does not change a run."""
    if world_size() == 1:
        return
    _BATCH_SIZE.set(batch_size)
    for layer in model.modules():
        drops = isinstance(layer, nn.Dropout) and layer.p > 0  # a transformer has dozens that drop nothing
        if drops or isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | networks.Standardise):
            layer.forward = partial(_forward_on_whole_batch, layer, layer.forward)
