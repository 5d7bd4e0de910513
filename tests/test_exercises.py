import sys
from pathlib import Path

import pytest
from helpers import ROOT, python

sys.path.insert(0, str(ROOT / "exercises"))
import checks  # noqa: E402
import run  # noqa: E402

MISTAKES = {  # what students write, in place of what the source has
    "film.FiLM.forward": ("x * self.scale(z)", "x + x * self.scale(z)"),
    "film.penalty": (".square().mean()", ".square().sum()"),
    "conditional.objective": ("out.domain_logits, d)", "out.domain_logits, d, label_smoothing=s.label_smoothing)"),
    "evaluate.select": ("sign * row[key]", "row[key]"),
    "ciddg.beta": ("(L * counts)", "(len(counts) * counts)"),
    "ciddg.conditional_loss": ("scale / counts[d, y]", "1 / counts[d, y]"),
    "ciddg.marginal_loss": ("/ domain_sizes[d]", "/ domain_sizes.float().mean()"),
    "ciddg.Heads.forward": ("if k > 0:", "if True:"),
    "ciddg.GradientReversal.backward": ("-factor * gradient", "factor * gradient"),
    "ciddg.objective": ("return total_loss(l_cla, l_con,", "return total_loss(l_cla, -l_con,"),
}


@pytest.mark.parametrize("exercise", checks.EXERCISES, ids=lambda e: e.function)
def test_a_check_passes_only_the_solution(exercise):
    source = (ROOT / f"{exercise.file}.py").read_text("utf-8")
    right, wrong = MISTAKES[f"{exercise.file}.{exercise.function}"]
    assert source.count(right) == 1 and run.grade(exercise, source, "copy.py") is None
    assert run.grade(exercise, run.blank(source, exercise), "copy.py") == "not started"
    assert run.grade(exercise, source.replace(right, wrong), "copy.py").startswith("wrong: ")


def test_film_must_also_work_for_each_element():
    source = (ROOT / "film.py").read_text("utf-8").replace(".view(-1, *self.shape)", "[:, :, None, None]")
    assert run.grade(checks.EXERCISES[0], source, "copy.py") is not None


def test_progress_and_work_that_is_never_overwritten(monkeypatch, capsys):
    def progress():
        monkeypatch.setattr(sys, "argv", ["run.py", "--folder", "work", "--hint"])
        run.main()
        return capsys.readouterr().out

    assert all(text in progress() for text in ("0 of 10 done", "Next: FiLM.forward", "Hint: "))
    Path("work/film.py").write_text("def broken(:")
    assert "SyntaxError" in progress() and Path("work/film.py").read_text() == "def broken(:"
    for name in {exercise.file for exercise in checks.EXERCISES}:
        Path("work", f"{name}.py").write_text((ROOT / f"{name}.py").read_text("utf-8"), "utf-8")
    assert "10 of 10 done" in progress()
    assert "curves.png" in python("work/ciddg.py", "--dataset", "rotated-digits", "--target", 0, "--steps", 2).stdout
