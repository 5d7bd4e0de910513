"""The hardware: which device to use, and in which precision."""

import ctypes
import importlib.util
import os
import platform
import re
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nanodg import Error, console, files
from nanodg.training import distributed

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
AMPERE = (8, 0)  # the first NVIDIA cards with bfloat16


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


def _why_no_card() -> str | None:
    """Why the NVIDIA card cannot be used, and the remedy. None if there is no card, or the user has hidden it."""
    name = f"torch {torch.__version__}"
    install = "Install torch's {} build, as pytorch.org/get-started describes"
    if torch.cuda.is_available():
        is_new = torch.cuda.get_device_capability(0)[0] >= 10
        build = "newest CUDA" if is_new else "CUDA 12.6"
        return f"{name} has no kernels for the {torch.cuda.get_device_name(0)}. {install.format(build)}"
    if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if torch.version.cuda is None:
        return f"{name} is built without CUDA. {install.format('CUDA')}"
    if torch.version.cuda.startswith("13."):
        problem = f"{name} cannot start the NVIDIA card, and needs driver 580 or later"
        return f"{problem}. {install.format('CUDA 12.6')}, or update the driver"
    return f"{name} cannot start the NVIDIA card. Check with nvidia-smi that the driver has CUDA {torch.version.cuda}"


def pick(name: str) -> torch.device:
    """The device that --device names. Under torchrun, each process has its own GPU."""
    _keep_to_the_quota()
    available = {
        "cuda": bool(gpus()),
        "mps": torch.backends.mps.is_available() and not distributed.launched(),  # torch.distributed lacks MPS
        "cpu": True,
    }
    if name == "auto":
        name = next(kind for kind in available if available[kind])
        if name != "cuda" and _why_no_card():
            console.say(str(_why_no_card()))
    kind, _, index = name.partition(":")
    if kind not in available or (index and not index.isdecimal()):
        raise Error(f"unknown --device {name!r}; choose from auto, cuda, cuda:N, mps, cpu")
    if not available[kind]:
        reason = _why_no_card() if kind == "cuda" else None
        raise Error(reason or f"--device {name}: {kind.upper()} is not available here; leave the flag out or give cpu")
    if kind != "cuda":
        return torch.device(kind)
    if index and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1:
        raise Error(f"--device {name} would put all of this machine's processes on one card; give --device cuda")
    rank = int(os.environ.get("LOCAL_RANK", "0"))
    wanted = [int(index)] if index else gpus()[rank:]
    if not wanted or wanted[0] not in gpus():
        raise Error(f"torch can use only the CUDA devices {gpus()}; change --device or lower --nproc-per-node")
    return torch.device(kind, wanted[0])


def _keep_to_the_quota() -> None:
    """torch starts a thread for each core of the machine. Under a container's quota they would wait for each other."""
    if "OMP_NUM_THREADS" not in os.environ and files.cpus() < torch.get_num_threads():
        torch.set_num_threads(files.cpus())
        os.environ["OMP_NUM_THREADS"] = str(files.cpus())  # for SciPy, and for the workers of a sweep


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
        return DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= AMPERE else torch.float16
    cpu = _cpu()
    is_intel = "Intel" in cpu.get("cpu_name", "")
    needed = "amx_bf16" if is_intel else "avx512_bf16"  # without AMX, Intel's bfloat16 is slower than float32
    if device.type == "cpu" and cpu.get(needed):
        return torch.bfloat16
    return torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def can_compile(device: torch.device) -> bool:
    """torch.compile needs a compiler and Python's headers, and Triton for CUDA."""
    has_headers = os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
    if device.type == "cuda":
        has_triton = importlib.util.find_spec("triton") is not None
        return has_headers and has_triton and bool(shutil.which("gcc") or shutil.which("clang"))
    usual = {"Windows": "cl", "Darwin": "clang++"}.get(platform.system(), "g++")  # as torch looks for it
    return has_headers and bool(shutil.which(os.environ.get("CXX", usual)))


def gains_from_compiling(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= AMPERE and can_compile(device)


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Whether CUDA may round float32 products to TF32 inside this block.

    torch has older switches and newer ones, and reading an older one raises an error unless they agree.
    """
    backends: Any = torch.backends
    newer = [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn]

    def switch(precisions: list[str]) -> None:
        on_cuda, on_cpu, in_convolutions, _ = precisions
        level = "medium" if on_cpu == "bf16" else "high"
        torch.set_float32_matmul_precision(level if on_cuda == "tf32" else "highest")
        backends.cudnn.allow_tf32 = in_convolutions == "tf32"
        for backend, precision in zip(newer, precisions, strict=True):
            backend.fp32_precision = precision

    before = [backend.fp32_precision for backend in newer]
    switch(["tf32", "ieee", "tf32", "tf32"] if allowed else ["ieee"] * 4)
    try:
        yield
    finally:
        switch(before)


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


def prepared(device: torch.device) -> AbstractContextManager[None]:
    """Sets the process up for this device. It is done here so that importing nanoDG changes nothing."""
    # By default glibc returns each large tensor to the kernel, and the next step has to fault its pages in again.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(-4, 0)  # M_MMAP_MAX
        mallopt(-1, -1)  # M_TRIM_THRESHOLD: never
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    return distributed.process_group(device)
