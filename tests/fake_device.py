"""Trains, scores and predicts on a device that is not there, with tensors that have a device and no values.

    python tests/fake_device.py DEVICE PRECISION

torch then raises if two devices meet in one operation, or if a step reads a value back. It prints each case's outcome.
Fake cuda has CUDA's autocast and no backward pass. Fake meta has the backward pass.
"""

import copy
import json
import os
import sys
import traceback
import warnings
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from helpers import DEEP, resolve, small_weights, tree  # noqa: E402

from nanodg import ciddg, evaluate, predict, runner, supervisor  # noqa: E402
from nanodg.backbones import frozen  # noqa: E402
from nanodg.reports import overview  # noqa: E402
from nanodg.runs import opening, registry, writing  # noqa: E402
from nanodg.training import checkpoint, devices, features, loading  # noqa: E402

CASES = {method: dict(method=method, backbone="digits-small") for method in DEEP}
CASES["dctn"] |= dict(rounds=1, steps=4)
CASES["resnet"] = dict(method="conditional", backbone="resnet18", domain_net="shared", gamma=1, clip=1, preset="best")
CASES["transformer"] = dict(method="conditional", backbone="test_vit", freeze=0.5, augment=["shift", "jitter"])
CASES["sgd"] = dict(method="ciddg", backbone="digits-pooled", optimiser="sgd", discriminator_steps=0)
for method in "conditional", "ciddg", "mcd":
    CASES[f"frozen {method}"] = dict(method=method, preset="frozen", backbone="test_vit.r160_in1k", weights="vit.pth")
CASES["planted tensor"] = CASES["planted read"] = CASES["ciddg"]
PLANTED = {
    "planted tensor": lambda counts: torch.ones(counts.shape),
    "planted read": lambda counts: counts / counts.sum().item(),
}


def module_to(module, device, memory_format=torch.preserve_format):
    """Module.to cannot swap a real tensor for a fake one."""
    if device.type == "cpu":
        return module
    for layer in module.modules():
        for name, tensor in layer._parameters.items():
            if tensor is not None:
                moved = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                layer._parameters[name] = nn.Parameter(moved, tensor.requires_grad)
        for name, tensor in layer._buffers.items():
            if tensor is not None:
                layer._buffers[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return module


def zeros_like(tensor):
    return np.zeros(tensor.shape, float if tensor.is_floating_point() else int)


class FakeSupervisor(supervisor.Supervisor):
    def after_batch(self):
        self.state.record.done += 1
        self.state.record.rows.append({})
        if self.state.mean is not None:
            self.state.update_mean()

    def finish(self, adapts, trunk):
        model = self.state.model
        with (
            patch.object(FakeTensor, "numpy", zeros_like),
            patch.object(FakeTensor, "tolist", lambda t: zeros_like(t).tolist()),
        ):
            assert evaluate.score(model, self.splits.test, DEVICE, self.dtype).accuracy is not None
            if trunk:
                model = frozen.WithTrunk(module_to(self.trunk, DEVICE), model)
                assert len(list(features.extract(self.trunk, self.images, np.arange(4), DEVICE))) == 1
            predictor = object.__new__(predict.Predictor)
            vars(predictor).update(device=DEVICE, model=model.eval(), image_size=32, folder="run")
            vars(predictor).update(classes=self.splits.classes, domains=self.splits.domains, pixel_range=None)
            predictor._run = opening.FinishedRun("run", {}, self.settings, model)
            with patch.object(FakeTensor, "__bool__", lambda _: False):
                assert len(predictor("set/c", domain="a")) == 20


class FakeRun(runner.Run):
    def setup(self, model, **options):
        """The model is built on the CPU, with real tensors, and so are frozen features. From here on they are fake."""
        self.supervisor = FakeSupervisor(
            replace(self.settings, precision=PRECISION), self.splits, DEVICE, self.supervisor.folder
        )
        if self.settings.preset == "frozen":
            self.supervisor.images = copy.copy(self.splits.test)  # a split stays with the device that first read it
            self._use_cached_features(model)
            self._use_cached_features = lambda model: None
            self.supervisor.trunk = features.load_trunk(self._trunk._replace(dtype=self.supervisor.dtype))
        twin = copy.deepcopy(model)  # for the average of the weights; fake tensors cannot be copied
        self.stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        self.stack.enter_context(self.supervisor.watching())
        self.device = DEVICE
        self.dtype = self.supervisor.dtype
        self.counts = self.counts.to(DEVICE)
        self.progress = torch.zeros((), device=DEVICE)
        with patch.object(checkpoint, "copy", SimpleNamespace(deepcopy=lambda _: module_to(twin, DEVICE))):
            super().setup(model, **options)
        self._backbone_parameters = set()
        return model


def check(name, flags):
    s = resolve(**dict(dataset="set", target="c", image_size=32, weights="none", steps=2, batch_size=8) | flags)
    module, _ = registry.find(s.method)
    splits = loading.load(s)
    run = FakeRun(s, splits, torch.device("cpu"), writing.RunFolder(s, splits, module, ""))
    with ExitStack() as run.stack:
        if name in PLANTED:
            run.stack.enter_context(patch.object(ciddg, "beta", PLANTED[name]))
        run.execute(module.train)


DEVICE = torch.device(sys.argv[1])
PRECISION = sys.argv[2]
tree(Path("set"))
small_weights("vit.pth")
warnings.simplefilter("ignore")
nn.Module.to = module_to
devices.describe = str
overview.of_data = overview.of_optimisers = lambda *_: ""
if DEVICE.type == "cuda":
    torch.autograd.backward = lambda *args, **kwargs: None
    torch._fused_sgd_ = lambda *args, **kwargs: None  # it has no fake version
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.cuda.is_bf16_supported = lambda *args, **kwargs: True
    torch.cuda.mem_get_info = lambda device: (2**30, 2**30)
    torch.Tensor.pin_memory = lambda tensor: tensor
else:  # meta has neither autocast nor fused optimisers
    torch.autocast = lambda *_, **__: nullcontext()
    torch.optim.Adam = lambda groups, betas, fused: torch.optim.SGD(groups)
outcomes = {}
for name in sys.argv[3:] or CASES:
    try:
        check(name, CASES[name])
        outcomes[name] = "ok"
    except Exception:
        outcomes[name] = traceback.format_exc()
print(json.dumps(outcomes), flush=True)
os._exit(0)  # torch's own exit would look for the card
