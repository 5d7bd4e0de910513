"""What lab.ipynb calls: it checks an answer, trains with the student's own copy of nanoDG, and draws figures."""

import inspect
import io
import subprocess
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import checks
import copies
import grading
import numpy as np
from IPython.display import Image, display

from nanodg import Error, settings
from nanodg.datasets import mnist
from nanodg.reports import overview, plots, tables
from nanodg.runs import reading
from nanodg.training import loading

# The exercises that each method needs
NEEDS = {"erm": [], "conditional": [1, 2, 3], "context": [1, 2, 3], "ciddg": [5, 6, 7, 9, 10]}
FOR_THE_TOY = [1, 2, 5, 6, 7, 9]
FAMILIES = ("circle", "painted")
WITH_SHIFTED_PRIORS = ("erm", "deep-domain", "ciddg")
PRIOR_SHIFT = 0.9

TRAIN = """
from nanodg import runner
for method, flags in {jobs!r}:
    print(runner.train(method, steps={steps!r}, out={out!r}, **flags)[0])
"""
TOY = """
import sys
sys.path.append({examples!r})
import toy
toy.main(["--out", {out!r}])
"""
CONFUSE = """
import torch
from nanodg import evaluate
from nanodg.reports import tables
from nanodg.runs import opening
from nanodg.training import loading
for folder in {folders!r}:
    run = opening.load(folder)
    target = loading.load(run.settings).target
    predicted = evaluate.score(run.model, target, torch.device("cpu"), torch.float32).predicted
    swapped = ((target.y == 6) & (predicted == 9)) | ((target.y == 9) & (predicted == 6))
    errors = (predicted != target.y).sum()
    print(f"{{tables.method_name(run.settings.method)}}: {{errors}} errors, of which {{swapped.sum()}} confuse 6 and 9")
"""
ANALYSE = """
import torch
from nanodg import analyze
from nanodg.runs import opening
from nanodg.training import loading
run = opening.load({folder!r})
with torch.no_grad():
    analyze.Analysis(run.folder, run.model, loading.load(run.settings), torch.device("cpu")).{call}
"""
ANALYSES = {"swap": "swap()", "probes": "probes()", "projection-features": "projection('features', 't-SNE')"}


def available_digits() -> str:
    """'mnist' if it is here or can be fetched, and otherwise 'digits', which come with scikit-learn."""
    try:
        mnist.read(settings.request(settings.Shared()))
    except Error:
        print("MNIST can be neither found nor fetched, so the lab uses the bundled digits. They are noisier.")
        return "digits"
    return "mnist"


class Lab:
    """`digits` is 'mnist' or 'digits'. `steps` shortens every run."""

    def __init__(self, digits: str | None = None, steps: int | None = None) -> None:
        self.digits = digits or available_digits()
        self.steps = steps
        self.folder = copies.STUDENTS_FOLDER
        self.runs: dict[tuple[str, str], Path] = {}  # by method and family
        copies.make(self.folder)

    def toy(self) -> None:
        """Runs examples/toy.py with the student's answers. Until those pass, it shows the tutorial's pictures."""
        pictures = copies.ROOT / "docs" / "tutorial"
        if all(self._has_passed(number) for number in FOR_THE_TOY):
            pictures = self.folder / "lab" / "toy"
            print("These figures come from your own code.")
            print(_python(self.folder, TOY.format(examples=str(copies.ROOT / "examples"), out=str(pictures))))
        for name in "toy-prior-shift.png", "toy-ring.png":
            _show((pictures / name).read_bytes())

    def look(self, family: str) -> None:
        """One image of each class in each domain."""
        splits = loading.load(settings.Shared(dataset=f"{family}-{self.digits}"))
        assert splits.target is not None
        rows = {f"source {name}": (splits.train, m) for m, name in enumerate(splits.domains)}
        rows[f"target {splits.held_out}"] = (splits.target, -1)
        strips = []
        for split, m in rows.values():
            firsts = [np.flatnonzero((split.d == m) & (split.y == j))[0] for j in range(10)]
            strips.append(np.concatenate(list(split.read(np.array(firsts)).numpy()), axis=1))
        png = io.BytesIO()
        with plots.figure(png, 6, 0.5 + 0.45 * len(rows)) as figure:
            axes = figure.subplots()
            axes.imshow(np.concatenate(strips), cmap="gray")
            axes.set_xticks(14 + 28 * np.arange(10), splits.classes)
            axes.set_yticks(14 + 28 * np.arange(len(rows)), list(rows))
        _show(png.getvalue())

    def check(self, number: int, answer: Callable[..., Any]) -> None:
        """Checks the body of `answer` in its place in the real file. If it is right, it is saved there."""
        exercise = checks.EXERCISES[number - 1]
        path = self.folder / f"{exercise.file}.py"
        body = copies.body_of(textwrap.dedent(inspect.getsource(answer)), answer.__name__)
        source = copies.with_body(path.read_text("utf-8-sig"), exercise.function, body)
        outcome = grading.check(exercise, source, str(path))
        if outcome.status == "passed":
            path.write_text(source, "utf-8")
            print(f"Exercise {number} has passed, and is saved in {path}")
        elif outcome.status == "not started" and self._has_passed(number):
            print(f"Exercise {number} has passed already, in {path}")
        else:
            print(f"Exercise {number}, {outcome}. For a hint: lab.hint({number})")

    def hint(self, number: int) -> None:
        print(checks.EXERCISES[number - 1].hint)

    def _has_passed(self, number: int) -> bool:
        exercise = checks.EXERCISES[number - 1]
        path = self.folder / f"{exercise.file}.py"
        return grading.check(exercise, path.read_text("utf-8-sig"), str(path)).status == "passed"

    def _code_for(self, method: str) -> Path | None:
        """The student's copy once its exercises pass. Until then nanoDG's own, which a hand-out does not have."""
        todo = ", ".join(str(number) for number in NEEDS[method] if not self._has_passed(number))
        if not todo:
            return self.folder
        if copies.HAS_SOLUTIONS:
            print(f"Exercises {todo} are still open, so nanoDG's own code runs {method}.")
            return copies.ROOT
        print(f"{method} needs exercises {todo}. Run this cell again when they pass.")
        return None

    def train(self, method: str) -> None:
        """Trains on both datasets. A run that has finished before is not repeated."""
        code = self._code_for(method)
        if code is None:
            return
        print(f"training {method}", flush=True)
        jobs = [(method, {"dataset": f"{family}-{self.digits}"}) for family in FAMILIES]
        for family, folder in zip(FAMILIES, self._run(code, jobs), strict=True):
            self.runs[method, family] = folder

    def shift_priors(self) -> None:
        """Trains three methods on painted digits whose sources have different class priors."""
        code = self._code_for("ciddg")
        if code is None:
            return
        flags = {"dataset": f"painted-{self.digits}", "prior_shift": PRIOR_SHIFT}
        splits = loading.load(settings.from_dict(settings.Shared, flags))
        print(overview.of_data(splits, None), flush=True)
        self._run(code, [(method, flags) for method in WITH_SHIFTED_PRIORS])

    def _run(self, code: Path, jobs: Sequence[tuple[str, Mapping[str, object]]]) -> list[Path]:
        """Each job is a method and its flags. Prints their accuracies, and returns their folders."""
        program = TRAIN.format(jobs=jobs, steps=self.steps, out=str(self.folder / "lab"))
        folders = [Path(line) for line in _python(code, program).splitlines()[-len(jobs) :]]
        for folder in folders:
            result = reading.read_json(folder / "result.json")
            name = tables.method_name(result["method"])
            print(
                f"{name} on {result['dataset']}: {result['validation_accuracy']:.1f}% on source "
                f"validation data, {result['target_accuracy']:.1f}% on the target"
            )
        return folders

    def six_and_nine(self) -> None:
        """How often ERM and the conditional model confuse those two digits on circle's target."""
        if ("conditional", "circle") in self.runs:
            keys = [("erm", "circle"), ("conditional", "circle")]
            folders = [str(self.runs[key]) for key in keys if key in self.runs]
            print(_python(self._code_for("conditional") or self.folder, CONFUSE.format(folders=folders)))

    def analyse(self, method: str, family: str, figure: str) -> None:
        """Shows one of the figures of analyze.py, which ANALYSES lists."""
        folder = self.runs.get((method, family))
        if folder is not None:
            program = ANALYSE.format(folder=str(folder), call=ANALYSES[figure])
            print(_python(self._code_for(method) or self.folder, program))
            _show((folder / f"{figure}.png").read_bytes())

    def compare(self) -> None:
        """The target accuracy of every method that has run so far."""
        png = io.BytesIO()
        with plots.figure(png, 9, 2.4) as figure:
            for axes, family in zip(figure.subplots(1, 2), FAMILIES, strict=True):
                for k, method in enumerate(NEEDS):
                    if (method, family) in self.runs:
                        accuracy = reading.read_json(self.runs[method, family] / "result.json")["target_accuracy"]
                        label = {"erm": "ERM", "context": "context (sees unlabelled target)"}.get(method, method)
                        axes.bar_label(axes.barh(label, accuracy, color=plots.colour(k)), fmt="%.1f", padding=3)
                axes.set(title=f"{family}-{self.digits}", xlim=(0, 112), xlabel="accuracy on the target (%)")
                axes.invert_yaxis()
        _show(png.getvalue())


def _python(code: Path, program: str) -> str:
    """Runs the program in a new process, which imports the files of `code` as they are now. Returns what it prints."""
    command = [sys.executable, "-X", "utf8", "-c", program]
    done = subprocess.run(command, cwd=code, capture_output=True, encoding="utf-8")
    if done.returncode != 0:
        raise Error(done.stderr[-2000:])
    return done.stdout


def _show(png: bytes) -> None:
    display(Image(png))  # type: ignore[no-untyped-call]
