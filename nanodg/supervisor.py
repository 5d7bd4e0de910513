"""What happens around a method's loop: resuming, the learning rate, evaluations, checkpoints and the result."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from nanodg import Error, console, evaluate, networks, settings
from nanodg.backbones import frozen
from nanodg.reports import overview, plots, result, tables
from nanodg.runs import reading, writing
from nanodg.training import batches, checkpoint, contexts, devices, distributed, features, meter

CHECKPOINT_SECONDS = 60.0
SCORING_COST = 0.6  # the time to score an image, as a share of the time to train on one; it is only for the time left


class Supervisor:
    """`runner.Run` calls `begin`, then `before_batch` and `after_batch` for each step, and then `finish`."""

    def __init__(self, s: settings.Shared, splits: batches.Splits, device: torch.device, folder: writing.RunFolder):
        self.settings = s
        self.splits = splits
        self.device = device
        self.folder = folder
        self.dtype = devices.dtype(s.precision, device)
        self.meter = meter.Meter(distributed.share(s.batch_size), device)
        self.signals = checkpoint.Signals()
        self.has_begun = False
        self.lr_factor = 1.0  # of the schedule, at this step
        self.reads_validation = False  # the method itself needs validation data
        self._cleanup = ExitStack()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wraps the whole run. On Ctrl-C or SIGTERM, it saves and exits."""
        with self._cleanup:
            try:
                yield
            except checkpoint.Stopped:
                if self._saved_step != self.done:
                    self._save()
                command = "the same command without --fresh" if self.settings.fresh else "the same command"
                console.say(f"stopped and saved at step {self.done}; {command} goes on from there")
                raise SystemExit(128 + (self.signals.received or signal.SIGTERM)) from None

    @property
    def done(self) -> int:
        return self.state.record.done

    # Before the first batch

    def begin(self, state: checkpoint.State, steps: int, evaluations: int, weights: dict[str, str] | None) -> None:
        """Opens the run folder and resumes. This comes after all checks, so bad input never touches a folder."""
        self.targets = self.splits.targets()
        if networks.needs(state.model) == "context":
            for name, split in self.targets.items():
                contexts.check_size(name, len(split))
        self.state = state
        self.steps = steps
        self.has_begun = True
        size = sum(p.numel() for p in state.model.parameters())
        summary = self._summary(size)
        console.detail(summary)
        self._cleanup.enter_context(self.folder.locked())
        self.folder.resume(state)
        facts = {
            "steps": steps,
            "parameters": size,
            "weights": weights,
            "device": devices.describe(self.device),
            "device_type": self.device.type,
            "dtype": str(self.dtype),
        }
        self.folder.write_config(facts, summary, overview.split_csv(self.splits))
        self._saved_step = -1
        self._saved_at = time.monotonic()
        self._cleanup.enter_context(self.signals.held_back())
        self._bar = self._cleanup.enter_context(console.progress("training", steps, self.done, "step"))

        count = min(evaluations, steps)
        self._evaluation_steps = {math.ceil(k * steps / count) for k in range(1, count + 1)}
        logged_steps = [row["step"] for row in state.record.rows]
        if self.done in self._evaluation_steps and self.done not in logged_steps:
            self._evaluate()  # the run was stopped during this evaluation
        self._restart_clock()

    def _summary(self, parameters: int) -> str:
        s = self.settings
        heading = (
            f"{tables.method_name(s.method)} on {self.splits.name}, {self.splits.held_out or 'nothing'} held out, "
            f"seed {s.seed}: "
            f"{parameters:,} parameters, {self.steps:,} steps on {len(self.splits.train):,} images, "
            f"weights {s.weights}, {self.device.type} in {str(self.dtype).removeprefix('torch.')}"
        )
        optimisers = overview.of_optimisers(self.state.model, self.state.optimisers)
        images_drawn = self.steps * s.batch_size if self.state.optimisers else None
        return "\n".join([heading, optimisers, overview.of_data(self.splits, images_drawn)])

    # Around each batch

    def before_batch(self, step: int) -> None:
        """The random state and the learning rate are functions of the step, so a checkpoint need not hold them."""
        s = self.settings
        step_seed = np.random.SeedSequence([s.seed, 3, step]).generate_state(1)[0]
        devices.seed(int(step_seed), self.device)
        self.lr_factor = schedule(step, self.steps, s.warmup, s.schedule)
        for optimiser in self.state.all_optimisers():
            for group in optimiser.param_groups:
                if group.get("scheduled", True):
                    group["lr"] = group["initial_lr"] * self.lr_factor

    def after_batch(self) -> None:
        self._count_step()
        must_evaluate = self.done in self._evaluation_steps
        # Everything below makes the host wait for a GPU, so there it is done only every 25 steps.
        if self.device.type != "cpu" and self.done % 25 != 0 and not must_evaluate:
            return
        self.meter.read(self.state.record)
        if distributed.any_process(self.signals.received != 0, self.device):
            raise checkpoint.Stopped
        self._read_clock()
        self._show_progress()
        if must_evaluate:
            self._evaluate()
        if self.done == self.steps or time.monotonic() - self._saved_at > CHECKPOINT_SECONDS:
            self._save()
        self._restart_clock()

    def _count_step(self) -> None:
        self.state.record.done += 1
        if self.done == self.folder.resumed_from + 1:
            self._bar.unpause()  # the first step warms up, so the time left does not count it
        self._bar.update()
        if self.done > self.steps * (1 - self.settings.average):
            self.state.update_mean()

    def _restart_clock(self) -> None:
        """The clock measures the speed of training, without evaluations and checkpoints."""
        self._clock_step = self.done
        self._clock_time = time.monotonic()

    def _read_clock(self) -> None:
        if self._clock_step >= self.folder.resumed_from + 2:  # the first two steps warm up
            self.state.record.timed_steps += self.done - self._clock_step
            self.state.record.timed_seconds += time.monotonic() - self._clock_time

    def _show_progress(self) -> None:
        record = self.state.record
        notes = []
        if record.rows and record.rows[-1]["validation_accuracy"] is not None:
            notes.append(f"source validation {record.rows[-1]['validation_accuracy']:.1f}%")
        if self.folder.later_targets and record.timed_steps:
            notes.append(f"about {console.duration(self._seconds_for_all_targets())} until the last target is done")
        self._bar.set_postfix_str(", ".join(notes), refresh=False)

    def _seconds_for_all_targets(self) -> float:
        """The time left for this run and for the command's later targets, if each of those takes as long."""
        s = self.settings
        evaluations = len(self._evaluation_steps)
        scored = evaluations * len(self.splits.validation) + len(self.splits.test)
        scored += len(self.splits.target or []) * (evaluations if s.oracle else 1)
        whole_run = self.steps + SCORING_COST * scored / s.batch_size  # in steps
        steps_left = whole_run * (1 + len(self.folder.later_targets)) - self.done
        return steps_left * self.state.record.timed_seconds / self.state.record.timed_steps

    def _save(self) -> None:
        self.folder.save(self.state)
        self._saved_step = self.done
        self._saved_at = time.monotonic()
        self._bar.unpause()

    # Evaluating

    def _score(self, split: batches.Split | None, dtype: torch.dtype) -> evaluate.Score:
        with self.signals.interruptible():
            return evaluate.score(self.state.scored_model(), split, self.device, dtype)

    def _score_targets(self, dtype: torch.dtype) -> dict[str, evaluate.Score]:
        return {name: self._score(split, dtype) for name, split in self.targets.items()}

    def _evaluate(self) -> None:
        """Adds a row to the log, and keeps the weights if they are the best so far on source validation data."""
        s = self.settings
        record = self.state.record
        validation = self._score(self.splits.validation, self.dtype)
        self._check_finite(validation)
        row = {"step": self.done, "validation_accuracy": validation.accuracy, "validation_loss": validation.loss}
        row["target_accuracy"] = None
        row["site_balanced_accuracy"] = validation.site_balanced_accuracy  # it compares runs that balance with others
        row["site_balanced_loss"] = validation.site_balanced_loss
        if s.balances:  # then a model cannot win by naming each site's usual class
            row["balanced_validation_accuracy"] = validation.site_balanced_accuracy
        is_selected = evaluate.select([*record.rows, row])["step"] == self.done
        # The target's score is logged for the oracle alone. If these are the final weights, `finish` scores them.
        if s.oracle and not (is_selected and self.done == self.steps):
            row |= result.target_columns(self._score_targets(self.dtype), self.targets)
        record.rows.append(row | meter.means(record.sums))
        record.sums = {}
        if is_selected and validation.accuracy is not None:
            self.state.keep_as_best()
        self.folder.write_log_so_far(record.rows)
        self._bar.unpause()

    def _check_finite(self, validation: evaluate.Score) -> None:
        weight_sums = torch.stack([p.sum() for p in self.state.scored_model().parameters()])
        if not weight_sums.isfinite().all():
            raise meter.diverged(self.done, math.nan)
        if validation.loss is not None and self.state.all_optimisers():  # without one, scores need not be logits
            meter.check_loss(validation.loss, self.done, self.state.record)

    # After the last batch

    def finish(self, adapts: bool, trunk: features.TrunkSpec | None) -> None:
        """Scores the selected weights in float32, as predict.py will run them, and writes the result."""
        if not self.has_begun or not self.state.record.rows:
            raise Error("train(run) ended before any evaluation; let its loop finish, and shorten --steps")
        self._bar.close()
        if self._saved_step != self.done:
            self._save()  # the next line replaces the last weights, so they cannot be saved after it
        self.state.restore_best()
        with devices.tf32(False):
            in_domain = self._score(self.splits.test, torch.float32)
            targets = self._score_targets(torch.float32)
        if not self.folder.writes:
            return
        rows = self.state.record.rows
        step = evaluate.select(rows)["step"]
        selected = next(row for row in rows if row["step"] == step)
        selected |= result.target_columns(targets, self.targets)
        has_read_a_target = bool(targets) and networks.needs(self.state.model) == "context"
        facts = self._facts(sees_target=adapts or has_read_a_target)
        facts |= result.of_sources(self.splits, selected, in_domain)
        facts |= result.of_targets(self.splits, targets, rows, self.settings)
        facts["reference_logits"] = self._reference_logits(trunk)
        self.folder.finish(self.state, facts, plots.curves(facts, rows))

    def _facts(self, sees_target: bool) -> dict[str, Any]:
        """What result.json says about the run itself. docs/reference.md describes that file."""
        s = self.settings
        record = self.state.record
        is_timed = record.timed_steps and self.state.all_optimisers()
        speed = record.timed_steps * s.batch_size / record.timed_seconds if is_timed else None
        backbones = frozen.backbone_names(self.state.model)
        return {
            "format": reading.FORMAT,
            "dataset": self.splits.name,
            "method": s.method,
            "preset": s.preset,
            "target": self.splits.held_out,
            "seed": s.seed,
            "resumed_from_step": self.folder.resumed_from,
            "seconds": round(time.monotonic() - self.folder.start_time, 2),
            "train_images_per_second": speed,
            "sees_target": sees_target,
            "reads_validation": self.reads_validation,
            "own_data": s.own_data,
            "differs_from_benchmark": self.splits.differs_from_benchmark,
            "backbone": backbones[0] if backbones else s.backbone,
            "targets": self.splits.all_targets,
            "fingerprint": self.splits.fingerprint,
            "settings": settings.identity(s),
            "drawn": [] if s.draw is None else ["draw", *self.folder.drawn],
            "code": self.folder.code,
        }

    def _reference_logits(self, trunk: features.TrunkSpec | None) -> list[list[float]]:
        if trunk is None:
            x = writing.reference_images(self.settings.image_size).to(self.device)
        else:
            x = _reference_features(trunk._replace(dtype=torch.float32), self.device)
        return writing.reference_logits(self.state.scored_model(), x).tolist()


@lru_cache(1)
def _reference_features(trunk: features.TrunkSpec, device: torch.device) -> torch.Tensor:
    """The frozen runs of one process share these, so the backbone runs once."""
    with torch.no_grad(), devices.tf32(False):
        return features.shared_trunk(trunk, device)(writing.reference_images(trunk.image_size).to(device))


def schedule(step: int, steps: int, warmup: float, kind: str) -> float:
    """The factor on the learning rate: a linear warm-up, then constant or half a cosine."""
    warmup_steps = round(warmup * steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    if kind == "constant":
        return 1.0
    return (1 + math.cos(math.pi * (step - warmup_steps) / (steps - warmup_steps))) / 2
