"""What an owner of a GPU runs first. It takes ten minutes at most, and downloads nothing.

    python benchmarks/gpu_check.py

It goes on past a failure, and writes one record into results/gpu-check, to commit or to paste into a bug report.
With --cpu it runs the same steps on the CPU, where it may take longer.
"""

import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.export.passes import move_to_device_pass

from nanodg import SCRIPTS, Error, __version__, console, files
from nanodg.reports import tables
from nanodg.runs import opening, reading, writing
from nanodg.training import devices

DIGITS = ["--dataset", "rotated-digits", "--target", "90"]
LOOPS = ["unconditional", "conditional", "ciddg", "irm", "dann", "mcd", "svm"]
SMALL_VIT = "test_vit.r160_in1k"
CPU_ALLOWANCE = 10  # times the seconds that a card gets
LINES_KEPT = 40  # of a step's output


class NoVerdict(Exception):
    """A step was skipped, or ran out of time. That says nothing against the card."""


class Bench:
    """Starts nanoDG's commands in a scratch folder, and collects what they print."""

    def __init__(self, device: str, scratch: Path, seconds: float) -> None:
        self.device = device
        self.scratch = scratch
        self.deadline = time.monotonic() + seconds
        self.output = scratch / "output.txt"
        self.output.write_bytes(b"")

    def start(self, *words: object, **variables: str) -> subprocess.Popen[bytes]:
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1"} | variables
        command = [sys.executable, *map(str, words)]
        with self.output.open("ab") as output:  # a file, since a pipe would wait for the command's own children
            return subprocess.Popen(command, cwd=self.scratch, env=environment, stdout=output, stderr=output)

    def wait(self, process: subprocess.Popen[bytes]) -> int:
        try:
            return process.wait(self.deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            process.terminate()  # a sweep then stops its jobs
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)
            process.kill()
            raise NoVerdict("not finished: it ran out of time") from None

    def run(self, *words: object, **variables: str) -> None:
        status = self.wait(self.start(*words, **variables))
        if status != 0:
            raise Error(f"it ended with the status {status}")


def tests(bench: Bench) -> None:
    bench.run("-m", "pytest", "-q", "--tb=line", SCRIPTS / "tests" / "test_cuda.py", NANODG_TEST_DEVICE=bench.device)


def loops(bench: Bench) -> None:
    flags = ["--methods", *LOOPS, "--steps", 200, "--jobs", 2, "--device", bench.device, "--cache-dir", "cache"]
    bench.run(SCRIPTS / "sweep.py", *DIGITS, *flags, "--out", "loops")


def resume(bench: Bench) -> None:
    if platform.system() == "Windows":
        raise NoVerdict("skipped: on Windows, one program cannot ask another to save and stop")
    command = [SCRIPTS / "ciddg.py", *DIGITS, "--steps", 600, "--device", bench.device, "--out", "resumed"]
    process = bench.start(*command)
    while not list(bench.scratch.glob("resumed/*/*/*/log.jsonl")):  # until its first evaluation
        if process.poll() is not None or time.monotonic() > bench.deadline:
            break
        time.sleep(0.02)
    process.terminate()
    bench.wait(process)
    bench.run(*command)
    (folder,) = reading.finished(bench.scratch / "resumed")
    if reading.read_json(folder / "result.json")["resumed_from_step"] == 0:
        raise Error("the second command did not go on from a checkpoint")


def predict(bench: Bench) -> None:
    bench.run(SCRIPTS / "conditional.py", *DIGITS, "--steps", 50, "--device", bench.device, "--out", "trained")
    Image.radial_gradient("L").save(bench.scratch / "image.png")
    bench.run(SCRIPTS / "predict.py", "trained", "image.png", "--device", "cpu", CUDA_VISIBLE_DEVICES="")
    check_reference_logits(bench.scratch / "trained")


def check_reference_logits(path: Path) -> None:
    """The CPU must give the logits that the run recorded on the device that trained it."""
    run = opening.load(path)
    recorded = torch.tensor(reading.read_json(run.folder / "result.json")["reference_logits"])
    on_cpu = writing.reference_logits(run.model, writing.reference_images(run.settings.image_size))
    _check_close(on_cpu, recorded, "the run's reference logits")


def _check_close(on_cpu: torch.Tensor, on_card: torch.Tensor, what: str) -> None:
    if not torch.allclose(on_cpu, on_card, rtol=1e-3, atol=1e-3):
        raise Error(f"{what} differ from the CPU's by {(on_cpu - on_card).abs().max():.2g}")


def transformer(bench: Bench) -> None:
    """The default recipe and --preset frozen, on a small transformer whose random weights stand for pretrained ones."""
    import timm

    torch.manual_seed(0)
    torch.save(timm.create_model(SMALL_VIT).state_dict(), bench.scratch / "vit.pth")
    _write_images(bench.scratch / "images")
    flags = ["--dataset", "images", "--target", "c", "--backbone", SMALL_VIT, "--weights", "vit.pth", "--steps", 40]
    flags += ["--image-size", 32, "--look-alikes", "keep", "--device", bench.device, "--cache-dir", "cache"]
    for preset in "quick", "frozen":
        bench.run(SCRIPTS / "conditional.py", *flags, "--preset", preset, "--out", preset)
        check_reference_logits(bench.scratch / preset)
        bench.run(SCRIPTS / "predict.py", preset, "images/c/0/0.png", "--device", bench.device, "--export", "model.pt2")
        program = torch.export.load(bench.scratch / "model.pt2")
        x = writing.reference_images(32)
        on_cpu = program.module()(x)
        with devices.tf32(False):
            on_card = move_to_device_pass(program, bench.device).module()(x.to(bench.device)).cpu()
        _check_close(on_cpu, on_card, "the exported model's logits")
        (folder,) = reading.finished(bench.scratch / preset)
        if reading.read_json(folder / "result.json")["target_accuracy"] < 80:
            raise Error(f"under --preset {preset}, the transformer has not learnt to tell red from green")


def _write_images(root: Path) -> None:
    """Noise, whose colour gives the class."""
    rng = np.random.default_rng(0)
    for site, label, number in product("abc", (0, 1), range(20)):
        pixels = rng.integers(0, 120, (32, 32, 3), np.uint8)
        pixels[:, :, label] += 120
        (root / site / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / site / str(label) / f"{number}.png")


def compile_loops(bench: Bench) -> None:
    if not devices.can_compile(torch.device(bench.device)):
        raise NoVerdict("skipped: this machine lacks a compiler, Python's headers or Triton")
    bench.run(SCRIPTS / "benchmarks" / "compiled.py", "--device", bench.device)


def speed(bench: Bench) -> None:
    bench.run(SCRIPTS / "benchmarks" / "speed.py", "--suite", "plain", "--rounds", 1, "--device", bench.device)


STEPS: dict[str, tuple[Callable[[Bench], None], int]] = {  # each has some seconds, and gets what those before it left
    "The CUDA tests": (tests, 120),
    "Each kind of loop, two jobs at a time": (loops, 50),
    "Stop and resume": (resume, 30),
    "Predict on the CPU": (predict, 30),
    "A transformer: fine-tuned, frozen, exported": (transformer, 70),
    "Compiled against eager kernels": (compile_loops, 160),
    "Speed against the plain recipe": (speed, 120),
}


class Outcome(NamedTuple):
    name: str
    verdict: str
    seconds: float
    output: str


def run_steps(device: str) -> list[Outcome]:
    outcomes = []
    deadline = time.monotonic()
    for name, (step, seconds) in STEPS.items():
        start = time.monotonic()
        deadline += seconds * (CPU_ALLOWANCE if device == "cpu" else 1)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            bench = Bench(device, Path(scratch), deadline - start)
            try:
                step(bench)
                verdict = "passed"
            except NoVerdict as reason:
                verdict = str(reason)
            except Exception as error:  # whatever went wrong, the record should have it
                verdict = f"FAILED: {error}"
            output = bench.output.read_text("utf-8", "replace")
        outcomes.append(Outcome(name, _without_paths(verdict), time.monotonic() - start, _without_paths(output)))
        console.say(f"{name}: {verdict}")
    return outcomes


def _without_paths(text: str) -> str:
    """The record may be published, and a path may hold the user's name."""
    places = {sys.executable: "python", sys.prefix: "ENV", SCRIPTS: ".", tempfile.gettempdir(): "TMP", Path.home(): "~"}
    for place, word in places.items():
        if len(Path(str(place)).parts) > 1:
            text = text.replace(str(place), word)
    return text


def record(device: torch.device, outcomes: list[Outcome]) -> str:
    facts: dict[str, Any] = {
        "nanoDG": f"{__version__}, commit {writing.commit()}",
        "system": f"{platform.system()} {platform.machine()}, {files.cpus()} cores, Python {platform.python_version()}",
        "torch": f"{torch.__version__}, built for CUDA {torch.version.cuda}",
        "precision": devices.dtype("auto", device),
    }
    rows = [["step", "outcome", "seconds"], *([one.name, one.verdict, f"{one.seconds:.0f}"] for one in outcomes)]
    parts = [f"# gpu-check: {devices.describe(device)}"]
    parts.append("\n".join(f"- {name}: {value}" for name, value in facts.items()))
    parts.append(tables.grid(rows))
    for outcome in outcomes:
        last_lines = "\n".join(outcome.output.strip().splitlines()[-LINES_KEPT:])
        parts.append(f"## {outcome.name}\n\n````\n{last_lines}\n````")
    return "\n\n".join(parts) + "\n"


def main(argv: list[str] | None = None) -> None:
    parser = console.parser(__doc__)
    parser.add_argument("--cpu", action="store_true", help="run the same steps on the CPU")
    parser.add_argument("--record", type=Path, metavar="FILE", help="default: results/gpu-check/<device>.md")
    args = parser.parse_args(argv)
    if not args.cpu and devices.pick("auto").type != "cuda":  # that also says why a card cannot be used
        raise Error(
            "there is no CUDA card to check; for the same steps on the CPU, give --cpu, or make gpu-check FLAGS=--cpu"
        )
    device = devices.pick("cpu" if args.cpu else "cuda")
    name = files.safe_name(devices.describe(device).partition(",")[0].replace(" ", "-"))
    path = args.record or SCRIPTS / "results" / "gpu-check" / f"{name}.md"
    files.folder("--record", str(path.parent)).mkdir(parents=True, exist_ok=True)
    outcomes = run_steps(device.type)
    files.write(path, record(device, outcomes).encode())
    print(f"record: {path}")
    failed = [outcome.name for outcome in outcomes if outcome.verdict.startswith("FAILED")]
    if failed:
        raise Error(f"{len(failed)} of {len(outcomes)} steps failed; paste the record into a bug report")


if __name__ == "__main__":
    with console.command():
        main()
