"""A sweep's job: one method with one target, one seed and one set of flags."""

import sys
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from nanodg import console, files, runner, settings
from nanodg.runs import registry
from nanodg.training import loading

Flags = dict[str, Any]
dataset = lru_cache(2)(loading.dataset)  # a worker reads and splits the data once, and not for each job


class Job(NamedTuple):
    name: str  # as it was given to --methods
    script: list[str]  # what follows `python` in its command
    method: str
    flags: Flags
    is_helper: bool = False  # it holds out a source too, for leave-one-domain-out validation

    def words(self) -> list[str]:
        """The flags as they are typed."""
        method = "erm" if self.name == "erm" else self.method
        return settings.words({"method": method, **self.flags})

    def command(self) -> str:
        return console.quoted([sys.executable, *self.script, *self.words()])

    def resolve(self, **more: Any) -> tuple[ModuleType, settings.Shared, settings.Layers]:
        module, method = registry.find(self.name)
        return module, *settings.resolve(module, self.flags | {"method": method} | more)

    def train(self, device: str) -> Path:
        """Returns the run's folder. If another sweep is running the same job, it waits for that one."""
        module, s, layers = self.resolve(device=device)
        while True:
            try:
                return runner.launch(module, s, layers, dataset(settings.only_data(s)))[0]
            except files.Busy as busy:
                busy.wait()
