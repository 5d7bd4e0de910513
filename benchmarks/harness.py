"""Times nanoDG's real training loop from outside, and measures a child process."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from nanodg import evaluate, runner, settings, supervisor  # noqa: E402
from nanodg.backbones import weights  # noqa: E402
from nanodg.runs import registry, writing  # noqa: E402
from nanodg.training import batches, devices, loading  # noqa: E402


def now(device: torch.device) -> float:
    """The time, once the device has finished its work."""
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.time()


class _Finished(Exception):
    pass


def ours(method: str, warm: int, steps: int, score: bool, **flags: Any) -> dict[str, float]:
    """Times `steps` steps after `warm` steps, uncompiled as in `quick`. Then it times a second pass over the target."""
    figures: dict[str, float] = {}

    class TimedRun(runner.Run[Any]):
        def __iter__(self) -> Iterator[batches.Batch]:
            for backbone in weights.backbones(self.state.model):  # frozen statistics, as with pretrained weights
                backbone.pretrained = True
            self.state.model.train()
            times = {}
            for batch in super().__iter__():
                if self.done in (1, warm, warm + steps):
                    times[self.done] = now(device)
                if self.done == warm + steps:
                    break
                yield batch
            figures["first_step"] = times[1]
            figures["train"] = steps * s.batch_size / (times[warm + steps] - times[warm])
            if score:
                for _ in range(2):
                    start = now(device)
                    evaluate.score(self.state.model, splits.target, device, self.dtype)
                    figures["score"] = len(splits.target or []) / (now(device) - start)
            raise _Finished

    module, _ = registry.find(method)
    short = {"steps": warm + steps + 1, "evaluations": 1, "average": 0, "compile": "off"}
    s, _ = settings.resolve(module, {"method": method, **short, **flags})
    device = devices.pick(s.device)
    supervisor.CHECKPOINT_SECONDS = float("inf")  # the plain recipe writes none either
    with devices.prepared(device), suppress(_Finished):
        splits = loading.load(s)
        TimedRun(s, splits, device, writing.RunFolder(s, splits, module, "")).execute(module.train)
    return figures


def _memory(pid: int) -> float:
    """The GB that a process and its workers hold, apart from the page cache. It is 0 except on Linux."""
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        workers = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:
        return 0.0
    kilobytes = sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon:", "Pss_Shmem:")))
    return kilobytes * 1024 / 1e9 + sum(_memory(int(worker)) for worker in workers)


def measure(script: str, task: dict[str, Any]) -> dict[str, float]:
    """Runs `script --child TASK`. Adds its peak memory, and the seconds to its first output and its first step."""
    start = time.time()
    peak_memory = 0.0
    notes = []
    note_times = []
    command = [sys.executable, script, "--child", json.dumps(task)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:

        def listen() -> None:
            for line in child.stderr or []:
                notes.append(line)
                note_times.append(time.time() - start)

        listener = threading.Thread(target=listen)
        listener.start()
        while listener.is_alive():
            peak_memory = max(peak_memory, _memory(child.pid))
            listener.join(0.5)
        output = child.stdout.read() if child.stdout else ""
    if child.returncode:
        sys.exit(f"{task} failed:\n{''.join(notes)}")
    figures: dict[str, float] = json.loads(output)
    figures["first_step"] -= start
    figures["first_output"] = min(note_times, default=0)
    figures["memory"] = peak_memory
    return figures


def machine(device: torch.device) -> str:
    return f"{devices.describe(device)}; {os.cpu_count()} cores; torch {torch.__version__}"
