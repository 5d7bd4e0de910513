"""Reading run folders. It reads JSON and safetensors only, so nothing in a run folder is ever executed."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import nn

from nanodg import Error, registry, settings

FORMAT = 1


class FinishedRun(NamedTuple):
    folder: Path
    config: dict[str, Any]
    settings: Any
    model: nn.Module


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong while a run's file is read into an error that names the file."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        state = "damaged" if path.exists() else "missing"
        raise Error(f"{path} is {state}; restore it, or train the run again with --fresh") from error


def read_json(path: Path) -> dict[str, Any]:
    """config.json or result.json."""
    with reading(path):
        value = dict(json.loads(path.read_bytes()))
        if value["format"] > FORMAT:
            raise Error(f"{path} has format {value['format']}, from a later nanoDG; upgrade to open it")
        return value


def read_log(folder: Path) -> list[dict[str, Any]]:
    path = folder / "log.jsonl"
    with reading(path):
        return [dict(json.loads(line)) for line in path.read_bytes().splitlines() if line.strip()]


def finished(path: str | Path) -> list[Path]:
    """The folders of the finished runs at or below a path."""
    path = Path(path).expanduser()
    if path.is_file():
        path = path.parent
    folders = [result.parent for result in sorted(path.rglob("result.json"))]
    if not folders:
        raise Error(f"no finished run in {path}; give a folder that has a result.json in it or below it")
    return folders


def load(path: str | Path) -> FinishedRun:
    """The one finished run at or below a path, with its model ready to predict."""
    folders = finished(path)
    if len(folders) > 1:
        raise Error(f"{path} holds {len(folders)} runs; give one, such as {folders[0]}")
    folder = folders[0]
    config = read_json(folder / "config.json")
    with reading(folder / "config.json"):
        module = registry.module(config["module"])
        s = settings.from_dict(module.Settings, config["settings"])
        settings.check(s)
        with torch.random.fork_rng(devices=[]):  # the caller's random state stays as it is
            model = module.build(s, len(config["classes"]), len(config["domains"]))
    with reading(folder / "model.safetensors"):
        model.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
    return FinishedRun(folder, config, s, model.eval())
