"""The hardware: which device to use, and in which precision."""

import ctypes
import importlib.util
import os
import platform
import re
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nanodg import Error, distributed

HELP = "cuda, cuda:N, mps or cpu (default: the first of these that is available)"


def gpus() -> int:
    """The number of usable CUDA devices. device_count alone also counts those that an old driver cannot start."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def pick(name: str) -> torch.device:
    """The device that --device names. Under torchrun, each process has its own GPU."""
    available = {
        "cuda": gpus() > 0,
        "mps": torch.backends.mps.is_available() and not distributed.launched(),  # torch.distributed lacks MPS
        "cpu": True,
    }
    if name == "auto":
        name = next(kind for kind in available if available[kind])
    kind, _, index = name.partition(":")
    if kind not in available or (index and not index.isdecimal()):
        raise Error(f"unknown --device {name!r}; choose from auto, cuda, cuda:N, mps, cpu")
    if not available[kind]:
        raise Error(f"--device {name}: {kind.upper()} is not available here; leave the flag out or give cpu")
    if kind != "cuda":
        return torch.device(kind)
    number = int(index or os.environ.get("LOCAL_RANK", "0"))
    if number >= gpus():
        raise Error(f"no CUDA device {number} among {gpus()}; lower --device or --nproc-per-node")
    return torch.device(kind, number)


def _cpu() -> dict[str, Any]:
    """The CPU's name and instruction sets, if this version of torch reports them."""
    return dict(torch.cpu.get_capabilities()) if hasattr(torch.cpu, "get_capabilities") else {}


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu = _cpu().get("cpu_name") or platform.machine()
    if device.type == "mps":
        return f"{cpu} (MPS)"
    return f"{cpu}, {torch.get_num_threads()} threads"


def dtype(precision: str, device: torch.device) -> torch.dtype:
    """The type that --precision names. 'auto' is 16 bits only where the hardware is faster in them."""
    if precision != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[precision]
    if device.type == "cuda":
        return torch.bfloat16 if _is_ampere_or_later(device) else torch.float16
    cpu = _cpu()
    is_intel = "Intel" in cpu.get("cpu_name", "")
    needed = "amx_bf16" if is_intel else "avx512_bf16"  # without AMX, Intel's bfloat16 is slower than float32
    if device.type == "cpu" and cpu.get(needed):
        return torch.bfloat16
    return torch.float32


def _is_ampere_or_later(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] >= 8


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def can_compile(device: torch.device) -> bool:
    """Compiling for CUDA needs Triton, a GPU that it supports, a C compiler and Python's headers."""
    if device.type != "cuda" or not _is_ampere_or_later(device):
        return False
    has_triton = importlib.util.find_spec("triton") is not None
    has_compiler = bool(shutil.which("gcc") or shutil.which("clang"))
    has_headers = os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
    return has_triton and has_compiler and has_headers


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Whether CUDA may round float32 products to TF32 inside this block."""
    matmul_before = torch.backends.cuda.matmul.allow_tf32
    cudnn_before = torch.backends.cudnn.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = matmul_before
        torch.backends.cudnn.allow_tf32 = cudnn_before


def send(x: Tensor, device: torch.device) -> Tensor:
    """Copies x to the device. From pinned memory, the copy does not wait for the GPU."""
    if device.type == "cuda" and not x.is_cuda:
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


def move(model: nn.Module, device: torch.device) -> None:
    """Moves a model to the device, in the memory layout that convolutions are fastest in."""
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def seed(value: int, device: torch.device) -> None:
    """Like torch.manual_seed, but for one device, which makes it cheap enough for every step."""
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.manual_seed(value)
    if device.type == "mps":
        torch.mps.manual_seed(value)


def _keep_freed_memory() -> None:
    """By default glibc returns each large tensor to the kernel, and the next step has to fault its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(-4, 0)  # M_MMAP_MAX
        mallopt(-1, -1)  # M_TRIM_THRESHOLD: never


@contextmanager
def prepared(device: torch.device) -> Iterator[None]:
    """Sets the process up for this device. It is done here so that importing nanoDG changes nothing."""
    _keep_freed_memory()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    try:
        with distributed.process_group(device):
            yield
    except RuntimeError as error:
        if not re.search("out of memory|can't allocate memory|not enough memory", str(error)):
            raise
        raise Error(
            f"{device} is out of memory; lower --batch-size or --image-size, or give a smaller --backbone, "
            "--precision bfloat16 or, to conditional.py, --domain-net shared"
        ) from error
