"""A run's folder while the run lasts: taking it, resuming from it, saving to it and closing it."""

import json
import time
from contextlib import ExitStack
from typing import Any

from nanodg import _console, _devices, _report, _state, _store, _weights, data, evaluate, settings


class Ledger:
    """Every process has one, and the first alone writes."""

    def __init__(self, s: settings.Shared, splits: data._Data, module: str) -> None:
        self.settings, self.splits, self.module = s, splits, module
        self.folder = _store.folder(s, splits.name, splits.fingerprint, splits.held_out)
        self.began, self.resumed_from = time.monotonic(), 0

    def finished(self) -> bool:
        """Whether there is nothing left to do."""
        finished = _devices.firsts(not self.settings.fresh and (self.folder / "result.json").exists())
        if finished and _devices.rank() == 0:
            _console.say(f"{self.folder} is finished; --fresh trains it again")
            self._note_changes()
        return finished

    def _note_changes(self) -> None:
        try:
            if _store.read_json(self.folder / "config.json").get("code") != _store.code():
                _console.say(f"the code has changed since {self.folder} was written")
        except _console.Error as error:
            _console.say(str(error))

    def open(self, state: _state.State, facts: dict[str, Any], cleanup: ExitStack) -> None:
        """Holds the folder until `cleanup` ends, resumes `state`, and writes config.json with these `facts`."""
        s, splits, folder, checkpoint = self.settings, self.splits, self.folder, None
        if _devices.rank() == 0:
            cleanup.enter_context(_store.lock(folder))
            if not s.fresh and (folder / "result.json").exists():
                raise _console.Error(f"another process has just finished {folder}; run the command again to see it")
            for name in ["result.json", *_store.CHECKPOINTS, "model.safetensors", "log.jsonl"] if s.fresh else []:
                (folder / name).unlink(missing_ok=True)
            if checkpoint := _store.load_checkpoint(folder):
                self._note_changes()
        if checkpoint := _devices.firsts(checkpoint):
            with _store.reading(folder / _store.CHECKPOINTS[0]):
                state.load(*checkpoint)
            self.resumed_from, self.began = state.record.done, self.began - state.record.seconds
            _console.say(f"resuming from step {self.resumed_from}")
        if _devices.rank() == 0:
            config = {"format": _store.FORMAT, "module": self.module, "settings": settings._record(s)}
            config |= {"classes": splits.classes, "domains": splits.domains, "target": splits.held_out}
            config |= {"fingerprint": splits.fingerprint, **facts, "processes": _devices.world()}
            _store.write_json(folder / "config.json", config | _store.environment())

    def save(self, state: _state.State) -> None:
        if _devices.rank() == 0:
            state.record.seconds = time.monotonic() - self.began
            _store.save_checkpoint(self.folder, *state.save())
            self._write_log(state.record)

    def _write_log(self, record: _state.Record) -> None:
        _store.write(self.folder / "log.jsonl", *(json.dumps(row).encode() + b"\n" for row in record.rows))

    def close(self, state: _state.State, test: evaluate._Score, sees_target: bool, targets: list[str | None]) -> None:
        """Writes the scored model, and result.json last. `test` is its score on the sources."""
        if _devices.rank():
            return
        s, splits, record, model = self.settings, self.splits, state.record, state.scored()
        row, timed = evaluate.select(record.rows), record.timed_steps and state.optimisers
        result = {
            "format": _store.FORMAT,
            "dataset": splits.name,
            "method": s.method,
            "preset": s.preset,
            "target": splits.held_out,
            "seed": s.seed,
            "selected_step": row["step"],
            "resumed_from_step": self.resumed_from,
            "validation_accuracy": row["validation_accuracy"],
            "in_domain_accuracy": test.accuracy,
            "target_accuracy": row["target_accuracy"],
            "oracle_target_accuracy": evaluate.select(record.rows, "oracle")["target_accuracy"],
            "domain_accuracy": test.domain_accuracy,
            "n_target": len(splits.target or []),
            "seconds": round(time.monotonic() - self.began, 2),
            "train_images_per_second": record.timed_steps * s.batch_size / record.timed_seconds if timed else None,
            "sees_target": sees_target,
            "backbone": next((network._name for network in _weights.backbones(model)), s.backbone),
            "targets": targets,
            "fingerprint": splits.fingerprint,
            "settings": settings._identity(s),
        }
        _store.write(self.folder / "model.safetensors", _store.pack(model.state_dict()))
        self._write_log(record)
        _store.write(self.folder / "curves.png", _report.curves(result, record.rows))
        _store.write_json(self.folder / "result.json", result)
        for path in [*(self.folder / name for name in _store.CHECKPOINTS), *self.folder.glob(".*.part")]:
            path.unlink(missing_ok=True)
