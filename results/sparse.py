"""conditional.py, made faster on a CPU for the two large models of `--dataset mnist --preset paper`.

Nearly all of their time goes on FiLM's linear layers, and most of those layers' products are with zeros: z comes out of
a ReLU, and much of it is the same in every digit. This leaves those products out, which changes the order of the sums
and nothing else. The final scores come from the ordinary layers. It needs GCC 12 or later.

    python results/sparse.py --dataset mnist --preset paper --method self-modulated
"""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanodg import _console, _devices, conditional, networks, runner

TILE = 48  # outputs, as in sparse.c


@cache
def library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O2", "-march=native", "-fno-strict-aliasing", "-fopenmp", "-shared", "-fPIC"]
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


def take_over(linear: nn.Linear, matrix: Tensor, lr: float) -> Callable[[Tensor], Tensor]:
    """x -> x @ matrix, a view of the layer's weights. It trains a tiled copy, which checkpoints save and restore."""
    linear.weight.requires_grad_(False)
    w, outputs = tiled(matrix), matrix.shape[1]

    def load(*_: object) -> None:
        w.copy_(tiled(matrix))

    linear.register_load_state_dict_post_hook(load)
    linear.register_state_dict_pre_hook(lambda *_: matrix.copy_(untiled(w, outputs)))
    return lambda x: Product.apply(x, w, outputs, lr)


def shortcuts(model: conditional.Model, lr: float) -> Iterator[tuple[nn.Module, Callable[[Tensor], Any]]]:
    """Each layer that changes, and its new `forward`."""
    *rest, last = (layer for layer in model.films.modules() if isinstance(layer, nn.Linear))
    fc, times_w, batch = model.task.get_submodule("fc"), take_over(last, last.weight.data, lr), SimpleNamespace()

    def domain(x: Tensor) -> networks.Output:
        """Most of a digit is background, so z differs in few places from the z of its background alone."""
        colours, which = x[:, :, :1, :1].unique(dim=0, return_inverse=True)
        batch.which = F.one_hot(which).float()
        out = type(model.domain).forward(model.domain, torch.cat([x, colours.expand(-1, *x.shape[1:])]))
        batch.z, blank = out.features[: len(x)], out.features[len(x) :]
        batch.rows = torch.cat([batch.z - batch.which @ blank, blank])
        return networks.Output(out.logits[: len(x)], batch.z)

    def linear(product: Callable[[Tensor], Tensor], bias: Tensor, z: Tensor) -> Tensor:
        """W z = W (z - blank) + W blank"""
        out = product(batch.rows)
        return out[: len(z)] + batch.which @ (out[len(z) :] + bias)

    yield model.domain, domain
    for layer in rest:
        yield layer, partial(linear, take_over(layer, layer.weight.data.T, lr), layer.bias)
    # The last offset, W z + b, goes straight into the classifier A. With ten classes, (A W) z costs less than A (W z).
    yield last, lambda z: last.bias
    yield fc, lambda h: type(fc).forward(fc, h) + batch.z @ times_w(fc.get_parameter("weight")).T


def train(run: runner.Run[conditional.Settings], ordinary: Any = conditional.train) -> None:
    s = run.settings
    needs = dict(optimiser="sgd", beta1=0, clip=0, average=0, warmup=0, schedule="constant", gamma=0, weights="none")
    needs |= dict(precision="float32", backbone="digits-monteiro", per_element=True, domain_net="full")
    wrong = s.method not in ("conditional", "self-modulated") or any(getattr(s, k) != v for k, v in needs.items())
    if wrong or run.device.type != "cpu" or _devices.world() > 1:
        raise _console.Error("this needs --dataset mnist --preset paper --device cpu; else run conditional.py")
    model = conditional.build(s, run.classes, run.domains)
    with ExitStack() as patches:  # the last checkpoint brings the layers' own weights up to date
        for layer, forward in shortcuts(model, s.lr * s.film_lr):
            patches.enter_context(patch.object(layer, "forward", forward))
        patches.enter_context(patch.object(conditional, "build", return_value=model))
        patches.enter_context(patch.object(runner, "_CHECKPOINT_SECONDS", 600))
        ordinary(run)


if __name__ == "__main__":
    with patch.object(conditional, "train", train):
        runner.main(conditional.__name__)
