"""Writing a run folder: its name, its lock, its checkpoints and its results. Only the first process writes."""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from nanodg import SCRIPTS, Error, __version__, console, files, settings
from nanodg.runs import reading, registry
from nanodg.runs.version import NUMBER as TRAINING_VERSION
from nanodg.training import batches, checkpoint, devices, distributed

LIBRARIES = ("torch", "torchvision", "timm", "numpy", "pillow")
CHECKPOINTS = [checkpoint.LATEST, checkpoint.PREVIOUS]
ANALYSES = ["probes.json", "probes.png", "samples.png", "confusion.png", "grad-cam.png", "swap.png", "table.png"]
ANALYSES += ["projection-features.png", "projection-z.png"]


def name_for(s: settings.Shared, splits: batches.Splits, target: str | None, drawn: Sequence[str] = ()) -> str:
    """<target>-seed<n>-<hash of the settings and the data>. The folder's name adds the hash of the code to this."""
    digit_set = "" if s.family == "images" else s.dataset  # image files are identified by their fingerprint alone
    identity: list[object] = [settings.identity(s), digit_set, splits.fingerprint, target, s.seed]
    identity += splits.extras.identity()
    identity += drawn  # two searches that fix other settings never share a run
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]
    return f"{files.safe_name(target or 'none')}-seed{s.seed}-{digest}"


def _delete(folder: Path, names: list[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)


@cache
def commit() -> str | None:
    """The commit of a clone, with "-dirty" after it if there are edits."""
    if not (SCRIPTS / ".git").exists():
        return None
    command = ["git", "-C", str(SCRIPTS), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


class RunFolder:
    """<out>/<dataset>/<method>/<name>-<code>"""

    def __init__(
        self, s: settings.Shared, splits: batches.Splits, module: ModuleType, code: str, drawn: Sequence[str] = ()
    ) -> None:
        self.drawn = drawn  # the names of the settings that a search draws
        self.settings = s
        self.splits = splits
        self.module = module
        self.code = code
        self.later_targets: Sequence[str | None] = ()  # those that the same command trains after this one
        self.writes = distributed.rank() == 0
        self.start_time = time.monotonic()
        self.resumed_from = 0

        out = files.folder("--out", s.out)
        name = name_for(s, splits, splits.held_out, drawn)
        self.path = out / files.safe_name(splits.name) / files.safe_name(s.method) / f"{name}-{self.code}"
        self.versions = self._existing(name)  # of this experiment, with any code
        self.path = next((folder for folder in self.versions if folder.name == self.path.name), self.path)
        self.staging = self.path / reading.STAGING
        self.work = self.path  # where training writes

    def _existing(self, name: str) -> list[Path]:
        """This method's folders that start with this name. The same images may have had another dataset name."""
        return sorted(self.path.parents[2].glob(f"*/{self.path.parent.name}/{name}*"))

    def is_finished(self) -> bool:
        """Whether there is nothing to train. A --fresh run that was stopped counts as unfinished."""
        finished = distributed.broadcast(self._has_final_result())
        if finished:
            console.detail(f"{self.path} is finished; --fresh trains it again")
        return finished

    def _has_final_result(self) -> bool:
        if self.settings.fresh or self.staging.exists():
            return False
        with suppress(Error):
            return reading.is_sound(self.path / "model.safetensors", reading.read_json(self.path / "result.json"))
        return False

    @contextmanager
    def locked(self) -> Iterator[None]:
        if not self.writes:
            yield
            return
        if self.versions and not self.path.exists():
            latest = max(self.versions, key=os.path.getmtime)
            console.detail(f"the code has changed, so this is a new run beside {latest}; its config names its commit")
        with files.lock(
            self.path / "run", f"another process is running {self.path}; wait, or give another --out", "--out"
        ):
            if self._has_final_result():
                message = f"another process has just finished {self.path}; run the command again to see it"
                raise files.Busy(message, self.path / "run")
            if self.settings.fresh:
                self._start_again()
            if (self.path / "result.json").exists() or self.staging.exists():
                self.work = self.staging  # an old result stays until the new one is complete
                self.work.mkdir(exist_ok=True)
            yield
        with suppress(OSError):
            if (self.path / "result.json").exists():
                (self.path / ".run.lock").unlink()

    def _start_again(self) -> None:
        """It marks the later targets too. So if the command is stopped, and goes on without --fresh, all are new."""
        for target in self.splits.held_out, *self.later_targets:
            for folder in self._existing(f"{name_for(self.settings, self.splits, target, self.drawn)}-{self.code}"):
                for place in folder, folder / reading.STAGING:
                    _delete(place, CHECKPOINTS)
                if (folder / "result.json").exists():
                    (folder / reading.STAGING).mkdir(exist_ok=True)

    def resume(self, state: checkpoint.State) -> None:
        """Loads the last checkpoint into `state`, if there is one."""
        saved = checkpoint.read(self.work) if self.writes else None
        saved = distributed.broadcast(saved)
        if saved is None:
            return
        with reading.checked(self.work / checkpoint.LATEST):
            state.load(saved)
        self.resumed_from = state.record.done
        self.start_time -= state.record.seconds
        console.say(f"resuming from step {self.resumed_from}")

    def write_config(self, facts: dict[str, Any], summary: str, split_csv: bytes) -> None:
        if not self.writes:
            return
        precisions = [facts["dtype"]]
        if self.resumed_from:  # another machine may have trained the first part
            with suppress(Error):
                precisions += reading.read_json(self.work / "config.json").get("precisions", [])
        method_file = registry.path_of(self.module)
        config = {
            "format": reading.FORMAT,
            "version": __version__,
            "training_version": TRAINING_VERSION,
            "module": method_file.stem,
            "method_file": str(method_file) if registry.is_outside(self.module) else None,
            "settings": settings.to_dict(self.settings),
            "classes": self.splits.classes,
            "domains": self.splits.domains,
            "target": self.splits.held_out,
            "fingerprint": self.splits.fingerprint,
            **self.splits.extras.config(),
            **facts,
            "precisions": sorted(set(precisions)),
            "processes": distributed.world_size(),
            "versions": {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES},
            "commit": commit(),
            "code": self.code,
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
        }
        files.write_json(self.work / "config.json", config)
        files.write(self.work / "summary.txt", f"{summary}\n".encode(errors="backslashreplace"))
        if self.splits.assignments:
            files.write(self.work / "split.csv", split_csv)
            _write_what_was_seen(self.work, self.splits)

    def save(self, state: checkpoint.State) -> None:
        if self.writes:
            state.record.seconds = time.monotonic() - self.start_time
            checkpoint.write(self.work, state.save())

    def write_log_so_far(self, rows: list[dict[str, Any]]) -> None:
        if self.writes:
            with suppress(Error):  # on Windows, a reader may hold it open, and it is written again later
                self._write_log(rows)

    def _write_log(self, rows: list[dict[str, Any]]) -> None:
        lines = [json.dumps(row) + "\n" for row in rows]
        files.write(self.work / "log.jsonl", "".join(lines).encode())

    def finish(self, state: checkpoint.State, result: dict[str, Any], curves_png: bytes) -> None:
        """Writes the selected model and the results. result.json comes last, so it marks a finished run."""
        model = state.scored_model()
        content = safetensors.torch.save({name: x.cpu().contiguous() for name, x in model.state_dict().items()})
        result["model_sha256"] = hashlib.sha256(content).hexdigest()
        files.write(self.work / "model.safetensors", content)
        self._write_log(state.record.rows)
        files.write(self.work / "curves.png", curves_png)
        files.write_json(self.work / "result.json", result)
        if self.work == self.staging:
            self._replace_old_result()
        with suppress(OSError):  # the run is finished, and what is left over does no harm
            _delete(self.path, [*CHECKPOINTS, *(path.name for path in self.path.glob(".*.part"))])

    def _replace_old_result(self) -> None:
        """It only renames, so a full disk cannot stop it. If it is killed, the staged checkpoint still has the run."""
        _delete(self.path, ["result.json", *ANALYSES])
        for name in sorted(os.listdir(self.staging), key=lambda name: name == "result.json"):  # that one last
            if name not in CHECKPOINTS:
                files.replace(self.staging / name, self.path / name)
        _delete(self.staging, CHECKPOINTS)
        shutil.rmtree(self.staging, ignore_errors=True)


def _write_what_was_seen(folder: Path, splits: batches.Splits) -> None:
    """Hashes of the training and validation images, so that `evaluate.py --on` never scores those as new."""
    train = {row.content for row, side in splits.assignments if side == "train"}
    validation = {row.content for row, side in splits.assignments if side == "validation"}
    files.write(folder / "trained-on.txt", "\n".join(sorted(train)).encode())
    record = {"format": reading.FORMAT, "validation": sorted(validation)}
    files.write_json(folder / "seen.json", record | splits.extras.seen())


def reference_images(size: int) -> Tensor:
    """Two fixed patterns."""
    return torch.arange(2 * 3 * size**2).view(2, 3, size, size) * 7 % 97 / 96


@torch.no_grad()
def reference_logits(model: nn.Module, x: Tensor) -> Tensor:
    """The model's first logits for the reference images. Code that still computes the same model gives these again."""
    with devices.tf32(False):
        return model.eval()(x, x.new_zeros(len(x), dtype=torch.int64)).logits[:, :10].float().cpu()
