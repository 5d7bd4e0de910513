"""Writing a run folder: its name, its lock, its checkpoints and its results. Only the first process writes."""

import hashlib
import importlib.metadata
import json
import platform
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from nanodg import (
    SCRIPTS,
    Error,
    checkpoint,
    console,
    data,
    distributed,
    evaluate,
    files,
    report,
    runs,
    settings,
    weights,
)


def path_for(s: settings.Shared, dataset: str, fingerprint: str, target: str | None) -> Path:
    """<out>/<dataset>/<method>/<target>-seed<n>-<hash>"""
    digit_set = "" if s.family == "images" else s.dataset  # image files are identified by their fingerprint alone
    identity = json.dumps([settings.identity(s), digit_set, fingerprint, target, s.seed], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()[:10]
    name = f"{files.safe_name(target or 'none')}-seed{s.seed}-{digest}"
    out = Path(s.out).expanduser()
    method = files.safe_name(s.method)
    existing = sorted(out.glob(f"*/{method}/{name}"))  # the same images may have had another folder name
    return existing[0] if existing else out / files.safe_name(dataset) / method / name


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Refuses a second process on the same run. The system frees the lock of a process that dies."""
    folder.mkdir(parents=True, exist_ok=True)
    file_lock = filelock.FileLock(folder / ".lock")
    try:
        file_lock.acquire(timeout=0)
    except filelock.Timeout:
        raise Error(f"another process is running {folder}; wait for it, or give another --out") from None
    try:
        yield
    finally:
        file_lock.release()
        if (folder / "result.json").exists():
            with suppress(OSError):
                (folder / ".lock").unlink()


def code_hash() -> str:
    """Changes when the code does."""
    digest = hashlib.sha256()
    for path in sorted({*SCRIPTS.glob("*.py"), *Path(__file__).parent.rglob("*.py")}):
        digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:16]


def _commit() -> str | None:
    """The commit of a clone, with "-dirty" after it if there are edits."""
    if not (SCRIPTS / ".git").exists():
        return None
    command = ["git", "-C", str(SCRIPTS), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in "torch", "torchvision", "numpy", "pillow":
        versions[library] = importlib.metadata.version(library)
    return versions


class RunFolder:
    def __init__(self, s: settings.Shared, splits: data.Splits, module: str) -> None:
        self.settings = s
        self.splits = splits
        self.module = module  # the stem of the method's file
        self.path = path_for(s, splits.name, splits.fingerprint, splits.held_out)
        self.writes = distributed.rank() == 0
        self.start_time = time.monotonic()
        self.resumed_from = 0

    def is_finished(self) -> bool:
        finished = (self.path / "result.json").exists() and not self.settings.fresh
        finished = distributed.broadcast(finished)
        if finished and self.writes:
            console.say(f"{self.path} is finished; --fresh trains it again")
            if runs.read_json(self.path / "config.json").get("code") != code_hash():
                console.say(f"the code has changed since {self.path} was written")
        return finished

    @contextmanager
    def locked(self) -> Iterator[None]:
        if not self.writes:
            yield
            return
        with lock(self.path):
            if self.settings.fresh:
                for name in "result.json", checkpoint.LATEST, checkpoint.PREVIOUS, "model.safetensors", "log.jsonl":
                    (self.path / name).unlink(missing_ok=True)
            if (self.path / "result.json").exists():
                raise Error(f"another process has just finished {self.path}; run the command again to see it")
            yield

    def resume(self, state: checkpoint.State) -> None:
        """Loads the last checkpoint into `state`, if there is one."""
        saved = checkpoint.read(self.path) if self.writes else None
        saved = distributed.broadcast(saved)
        if saved is None:
            return
        with runs.reading(self.path / checkpoint.LATEST):
            state.load(*saved)
        self.resumed_from = state.record.done
        self.start_time -= state.record.seconds
        console.say(f"resuming from step {self.resumed_from}")

    def write_config(self, facts: dict[str, Any]) -> None:
        if not self.writes:
            return
        config = {
            "format": runs.FORMAT,
            "module": self.module,
            "settings": settings.to_dict(self.settings),
            "classes": self.splits.classes,
            "domains": self.splits.domains,
            "target": self.splits.held_out,
            "fingerprint": self.splits.fingerprint,
            **facts,
            "processes": distributed.world_size(),
            "versions": _versions(),
            "commit": _commit(),
            "code": code_hash(),
        }
        files.write_json(self.path / "config.json", config)

    def save(self, state: checkpoint.State) -> None:
        if self.writes:
            state.record.seconds = time.monotonic() - self.start_time
            checkpoint.write(self.path, *state.save())
            self._write_log(state.record.rows)

    def _write_log(self, rows: list[dict[str, Any]]) -> None:
        lines = [json.dumps(row) + "\n" for row in rows]
        files.write(self.path / "log.jsonl", "".join(lines).encode())

    def finish(self, state: checkpoint.State, in_domain: evaluate.Score, sees_target: bool) -> None:
        """Writes the selected model and the results. result.json comes last, so it marks a finished run."""
        if not self.writes:
            return
        result = self._result(state, in_domain, sees_target)
        files.write(self.path / "model.safetensors", checkpoint.to_safetensors(state.scored_model().state_dict()))
        self._write_log(state.record.rows)
        files.write(self.path / "curves.png", report.curves(result, state.record.rows))
        files.write_json(self.path / "result.json", result)
        for path in [self.path / checkpoint.LATEST, self.path / checkpoint.PREVIOUS, *self.path.glob(".*.part")]:
            path.unlink(missing_ok=True)

    def _result(self, state: checkpoint.State, in_domain: evaluate.Score, sees_target: bool) -> dict[str, Any]:
        s = self.settings
        record = state.record
        selected = evaluate.select(record.rows)
        backbones = weights.backbones(state.model)
        speed = None
        if record.timed_steps and state.optimisers:
            speed = record.timed_steps * s.batch_size / record.timed_seconds
        return {
            "format": runs.FORMAT,
            "dataset": self.splits.name,
            "method": s.method,
            "preset": s.preset,
            "target": self.splits.held_out,
            "seed": s.seed,
            "selected_step": selected["step"],
            "resumed_from_step": self.resumed_from,
            "validation_accuracy": selected["validation_accuracy"],
            "in_domain_accuracy": in_domain.accuracy,
            "target_accuracy": selected["target_accuracy"],
            "oracle_target_accuracy": evaluate.select(record.rows, "oracle")["target_accuracy"],
            "domain_accuracy": in_domain.domain_accuracy,
            "n_target": len(self.splits.target or []),
            "seconds": round(time.monotonic() - self.start_time, 2),
            "train_images_per_second": speed,
            "sees_target": sees_target,
            "backbone": backbones[0].name if backbones else s.backbone,
            "targets": self.splits.all_targets,
            "fingerprint": self.splits.fingerprint,
            "settings": settings.identity(s),
        }
