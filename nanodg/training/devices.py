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
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from nanodg import Error, console
from nanodg.training import distributed


def gpus() -> list[int]:
    """The numbers of the CUDA devices that this build of torch can use."""
    if not torch.cuda.is_available():
        return []
    return [number for number in range(torch.cuda.device_count()) if _has_kernels(number)]


def _has_kernels(number: int) -> bool:
    """Code for sm_80 runs on 8.0 to 8.9, and code for compute_80 on 8.0 and all that came later."""
    if torch.version.cuda is None:  # AMD's cards have other names
        return True
    major, minor = torch.cuda.get_device_capability(number)
    for kind, built_for in re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list())):
        is_old_enough = int(built_for) <= 10 * major + minor
        if is_old_enough and (kind == "compute" or int(built_for) // 10 == major):
            return True
    return False


def _why_no_card(number: int) -> str | None:
    """Why an NVIDIA card cannot be used, and the remedy. None if the machine has no card, or the user has hidden it."""
    install = "Install torch's {} build, as pytorch.org/get-started describes"
    if torch.cuda.is_available():
        card = torch.cuda.get_device_name(number)
        is_new = torch.cuda.get_device_capability(number)[0] >= 10
        build = "newest CUDA" if is_new else "CUDA 12.6"
        return f"torch {torch.__version__} has no kernels for the {card}. {install.format(build)}"
    if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA. {install.format('CUDA')}"
    if torch.version.cuda.startswith("13."):
        cause = f"torch {torch.__version__} cannot start it, and needs NVIDIA's driver 580 or later"
        return f"{cause}. {install.format('CUDA 12.6')}, or update the driver"
    return f"torch cannot start it. Check with nvidia-smi that the driver has CUDA {torch.version.cuda}"


@cache
def _say_once(text: str) -> None:
    console.say(text)


def pick(name: str) -> torch.device:
    """The device that --device names. Under torchrun, each process has its own GPU."""
    available = {
        "cuda": bool(gpus()),
        "mps": torch.backends.mps.is_available() and not distributed.launched(),  # torch.distributed lacks MPS
        "cpu": True,
    }
    if name == "auto":
        name = next(kind for kind in available if available[kind])
        if name != "cuda" and _why_no_card(0):
            _say_once(f"the NVIDIA card is not used: {_why_no_card(0)}")
    kind, _, index = name.partition(":")
    if kind not in available or (index and not index.isdecimal()):
        raise Error(f"unknown --device {name!r}; choose from auto, cuda, cuda:N, mps, cpu")
    if kind == "cuda" and not available[kind] and _why_no_card(0):
        raise Error(f"the NVIDIA card cannot be used: {_why_no_card(0)}")
    if not available[kind]:
        raise Error(f"--device {name}: {kind.upper()} is not available here; leave the flag out or give cpu")
    if kind != "cuda":
        return torch.device(kind)
    rank = int(os.environ.get("LOCAL_RANK", "0"))
    if not index and rank < len(gpus()):
        return torch.device(kind, gpus()[rank])
    number = int(index or rank)
    if number < torch.cuda.device_count() and not _has_kernels(number):
        raise Error(f"CUDA device {number} cannot be used: {_why_no_card(number)}")
    if not index or number not in gpus():
        raise Error(f"no CUDA device {number} among {len(gpus())}; lower --device or --nproc-per-node")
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
    """Whether CUDA may round float32 products to TF32 inside this block.

    It uses `fp32_precision`, because the older `allow_tf32` cannot be read once a caller has set the newer one.
    """
    cudnn: Any = torch.backends.cudnn
    switches = [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn]
    before = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


def send(x: Tensor, device: torch.device) -> Tensor:
    """Copies x to the device. From pinned memory, the copy does not wait for the GPU."""
    if device.type == "cuda" and not x.is_cuda:
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


def layout(device: torch.device) -> torch.memory_format:
    """Convolutions are fastest with the channels last. But on MPS, batch norm then gives wrong gradients.

    See github.com/pytorch/pytorch/issues/175189.
    """
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def move(model: nn.Module, device: torch.device) -> None:
    model.to(device, memory_format=layout(device))  # type: ignore[call-overload]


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
