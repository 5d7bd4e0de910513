"""The hardware: which device, which precision, and how several processes act as one."""

import ctypes
import importlib.util
import os
import platform
import re
import shutil
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nanodg import _console

_T = TypeVar("_T")


def cards() -> int:
    """torch also counts the cards that an old driver cannot start."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def pick(name: str) -> torch.device:
    """CUDA when present, else Apple's MPS, else the CPU. Under torchrun, each process has its own card."""
    counts = {"cuda": cards(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        counts["mps"] = 0  # torch.distributed has no backend for it
    kind, _, index = (next(k for k in counts if counts[k]) if name == "auto" else name).partition(":")
    if kind not in counts or (index and not index.isdecimal()):
        raise _console.Error(f"unknown --device {name!r}; choose from auto, cuda, cuda:N, mps, cpu")
    if not counts[kind]:
        raise _console.Error(f"--device {name}: {kind.upper()} is not available here; leave the flag out or give cpu")
    if kind != "cuda":
        return torch.device(kind)
    number = int(index or os.environ.get("LOCAL_RANK", "0"))
    if number >= counts[kind]:
        raise _console.Error(f"no CUDA device {number} among {counts[kind]}; lower --device or --nproc-per-node")
    return torch.device(kind, number)


def _cpu() -> dict[str, Any]:
    """Its name and instruction sets, where this version of torch tells them."""
    return dict(torch.cpu.get_capabilities()) if hasattr(torch.cpu, "get_capabilities") else {}


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu = _cpu().get("cpu_name") or platform.machine()
    return f"{cpu} (MPS)" if device.type == "mps" else f"{cpu}, {torch.get_num_threads()} threads"


def dtype(precision: str, device: torch.device) -> torch.dtype:
    """For 'auto': 16 bits only where the hardware computes faster in them than in float32."""
    if precision != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    cpu = _cpu()
    fast = cpu.get("amx_bf16" if "Intel" in cpu.get("cpu_name", "") else "avx512_bf16")  # Intel's is slow without AMX
    return torch.bfloat16 if device.type == "cpu" and fast else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def can_compile(device: torch.device) -> bool:
    """Compiling for CUDA takes Triton, a card that it supports, a C compiler and Python's headers."""
    tools = importlib.util.find_spec("triton") and (shutil.which("gcc") or shutil.which("clang"))
    headers = os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
    return device.type == "cuda" and bool(tools) and headers and torch.cuda.get_device_capability(device)[0] >= 8


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before


def send(x: Tensor, device: torch.device) -> Tensor:
    """Copies to the device. From pinned memory, a CUDA copy does not wait for the card."""
    if device.type == "cuda" and not x.is_cuda:
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


def seed(value: int, device: torch.device) -> None:
    """Like torch.manual_seed, but cheap enough for every step: that one also visits the devices that are not there."""
    torch.default_generator.manual_seed(value)
    if device.type != "cpu":
        getattr(torch, device.type).manual_seed(value)


@contextmanager
def session(device: torch.device) -> Iterator[None]:
    """Everything that changes the process as a whole, so that importing nanoDG changes nothing."""
    if platform.libc_ver()[0] == "glibc":
        # By default glibc returns every large tensor to the kernel, and the next step faults its pages in again.
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(-4, 0)  # M_MMAP_MAX
        mallopt(-1, -1)  # M_TRIM_THRESHOLD: never
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    several = int(os.environ.get("WORLD_SIZE", 1)) > world()
    if several:  # the long timeout lets one machine decode a large dataset while the others wait
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=4))
    try:
        yield
    except RuntimeError as error:
        if not re.search("out of memory|can't allocate memory|not enough memory", str(error)):
            raise
        raise _console.Error(
            f"{device} is out of memory; lower --batch-size or --image-size, or give a smaller --backbone, "
            "--precision bfloat16 or, to conditional.py, --domain-net shared"
        ) from error
    if several:  # not on errors: there, waiting for the other processes could hang
        dist.barrier()  # a process that leaves straight after a collective can abort in Gloo
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def total(x: Tensor) -> Tensor:
    """The sum over all processes, in place."""
    if world() > 1:
        dist.all_reduce(x)
    return x


def everyones(value: _T) -> list[_T]:
    """The value that each process holds, in the order of their ranks."""
    values = [value] * world()
    if world() > 1:
        dist.all_gather_object(values, value)
    return values


def firsts(value: _T) -> _T:
    """The value that the first process holds."""
    values = [value]
    if world() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def sum_gradients(parameters: Sequence[Tensor]) -> None:
    """One all-reduce after the backward pass. Unlike DDP, it allows any number of steps and any unused part."""
    gradients = []
    for p in parameters:
        p.grad = torch.zeros_like(p) if p.grad is None else p.grad
        gradients.append(p.grad)
    if world() > 1:
        sums = total(torch.cat([g.flatten() for g in gradients])).split([g.numel() for g in gradients])
        for gradient, summed in zip(gradients, sums, strict=True):
            gradient.copy_(summed.view(gradient.shape))


class _Total(torch.autograd.Function):
    """`total` with a gradient: every process's loss depends on every process's input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return total(x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return total(gradients[0].clone(memory_format=torch.contiguous_format))


def _gather(x: Tensor, sizes: Sequence[int]) -> Tensor:
    before, after = sum(sizes[: rank()]), sum(sizes[rank() + 1 :])
    padded = torch.cat([x.new_zeros(before, *x.shape[1:]), x, x.new_zeros(after, *x.shape[1:])])
    return _Total.apply(padded)


def whole(x: Tensor, batch_size: int) -> Tensor:
    """Every process's rows of a batch, in order and with their gradients."""
    n = world()
    return x if n == 1 else _gather(x, [batch_size // n + (r < batch_size % n) for r in range(n)])


def _on_whole_batch(module: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if not module.training:
        return forward(x)
    sizes = everyones(len(x))
    # The same layout as in one process, since dropout draws its mask in the order of memory.
    layout = torch.channels_last if x.dim() == 4 else torch.contiguous_format
    return forward(_gather(x, sizes).contiguous(memory_format=layout)).split(sizes)[rank()]


def share_batch(model: nn.Module) -> None:
    """Gives batch norm and dropout the whole batch, so that the number of processes does not change a run."""
    for module in model.modules():
        if world() > 1 and isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.Dropout):
            module.forward = partial(_on_whole_batch, module, module.forward)  # type: ignore[method-assign]
