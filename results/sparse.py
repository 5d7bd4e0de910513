"""conditional.py, made faster on a CPU for the two large models of `--dataset mnist --preset paper`.

Nearly all of their time goes on FiLM's linear layers. z comes out of a ReLU, so its zeros add nothing to those layers'
outputs or to their weights' gradients, and take no gradient themselves. This skips them, which changes the order of the
sums and nothing else. The final scores come from the ordinary layers. It needs GCC 12 or later.

    python results/sparse.py --dataset mnist --preset paper --method self-modulated
"""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanodg import _console, _devices, conditional, runner

TILE = 48  # outputs, as in sparse.c


@cache
def library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        flags = "-O2 -march=native -fno-strict-aliasing -fopenmp -shared -fPIC".split()
        try:
            subprocess.run(["gcc", *flags, Path(__file__).with_suffix(".c"), "-o", f"{folder}/sparse.so"], check=True)
        except (OSError, subprocess.CalledProcessError):
            raise _console.Error("sparse.c needs GCC 12 or later; install that, or run conditional.py") from None
        return ctypes.CDLL(f"{folder}/sparse.so")


def call(name: str, z: Tensor, w: Tensor, *rest: Tensor | float) -> None:
    values = [ctypes.c_void_p(a.data_ptr()) if isinstance(a, Tensor) else ctypes.c_float(a) for a in (z, w, *rest)]
    getattr(library(), name)(*map(ctypes.c_long, (len(w), *z.shape)), *values)


def tiled(x: Tensor) -> Tensor:
    """(rows, outputs) to (tiles, rows, TILE)."""
    return F.pad(x, (0, -x.shape[1] % TILE)).unflatten(1, (-1, TILE)).transpose(0, 1).contiguous()


def untiled(x: Tensor, outputs: int) -> Tensor:
    return x.transpose(0, 1).flatten(1)[:, :outputs]


class Product(torch.autograd.Function):
    """z w for tiled weights. The backward pass also takes their SGD step."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, w: Tensor, outputs: int, lr: float) -> Tensor:
        ctx.z, ctx.w, ctx.lr = z.detach().contiguous(), w, lr
        call("forward", ctx.z, w, out := z.new_zeros(len(w), len(z), TILE))
        return untiled(out, outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        call("backward", ctx.z, ctx.w, tiled(gradients[0]), dz := torch.zeros_like(ctx.z), ctx.lr)
        return dz, None, None, None


def take_over(linear: nn.Linear, lr: float) -> None:
    """The layer trains a tiled copy of its weights, which follows them in and out of checkpoints."""
    weight, outputs = linear.weight.requires_grad_(False), linear.out_features
    w = tiled(weight.T)

    def load(*_: object) -> None:
        w.copy_(tiled(weight.T))

    linear.register_load_state_dict_post_hook(load)
    linear.register_state_dict_pre_hook(lambda *_: weight.copy_(untiled(w, outputs).T))
    vars(linear)["forward"] = lambda z: Product.apply(z, w, outputs, lr) + linear.bias


def train(run: runner.Run[conditional.Settings], ordinary: Any = conditional.train) -> None:
    s = run.settings
    plain = (s.optimiser, s.beta1, s.clip, s.average, s.warmup, s.schedule) == ("sgd", 0, 0, 0, 0, "constant")
    exact = (s.precision, s.weights, s.backbone) == ("float32", "none", "digits-monteiro") and s.method != "embedding"
    if not (plain and exact and run.device.type == "cpu" and _devices.world() == 1):
        raise _console.Error("this is for --dataset mnist --preset paper --device cpu; run conditional.py for the rest")
    model = conditional.build(s, run.classes, run.domains)
    layers = [layer for layer in model.films.modules() if isinstance(layer, nn.Linear)]
    for layer in layers:
        take_over(layer, s.lr * s.film_lr)
    with patch.object(conditional, "build", return_value=model), patch.object(runner, "_CHECKPOINT_SECONDS", 600):
        ordinary(run)
    for layer in layers:  # the last checkpoint has brought their own weights up to date
        del layer.forward


if __name__ == "__main__":
    with patch.object(conditional, "train", train):
        runner.main(conditional.__name__)
