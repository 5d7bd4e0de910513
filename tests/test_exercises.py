import ast
import csv
import json
import re
import shutil
import sys
import tomllib
from functools import cache
from pathlib import Path

import answers
import forking
import nbclient
import nbformat
import pytest
from helpers import ROOT, edit, python

sys.path.insert(0, str(ROOT / "exercises"))
import checks  # noqa: E402
import copies  # noqa: E402
import grading  # noqa: E402
import run  # noqa: E402

from nanodg import Error  # noqa: E402


def real(exercise):
    return (ROOT / f"{exercise.file}.py").read_text("utf-8")


def solution(exercise):
    return copies.body_of(real(exercise), exercise.function)


def solve(folder, numbers):
    for exercise in (checks.EXERCISES[number - 1] for number in numbers):
        path = Path(folder, f"{exercise.file}.py")
        path.write_text(copies.with_body(path.read_text("utf-8"), exercise.function, solution(exercise)), "utf-8")


@cache
def with_the_others_blank(exercise):
    source = real(exercise)
    for other in checks.EXERCISES:
        if other.file == exercise.file and other != exercise:
            source = copies.blank(source, other)
    return source


def outcome(exercise, body):
    return grading.check(
        exercise, copies.with_body(with_the_others_blank(exercise), exercise.function, body), "copy.py"
    )


@pytest.mark.parametrize("exercise", checks.EXERCISES, ids=lambda e: e.function)
def test_right_answers_pass_whatever_else_is_blank(exercise):
    assert outcome(exercise, exercise.blank).status == "not started"
    for body in solution(exercise), *answers.RIGHT[exercise.function]:
        assert outcome(exercise, body) == ("passed", ""), body


@pytest.mark.parametrize("exercise", checks.EXERCISES, ids=lambda e: e.function)
def test_wrong_answers_fail(exercise):
    for right, wrong in answers.WRONG[exercise.function]:
        assert right in solution(exercise), right
        found = outcome(exercise, solution(exercise).replace(right, wrong))
        assert found.status == "wrong" or found.detail.startswith(("RuntimeError", "IndexError", "TypeError")), wrong


@pytest.mark.parametrize("slip", ["return (counts", "if counts\n    pass", "x = 1\n      y = 2", "return 'a"])
def test_a_syntax_error_costs_only_its_own_function(slip):
    beta, conditional_loss = checks.EXERCISES[4:6]
    source = copies.with_body(real(beta), beta.function, slip)
    assert re.fullmatch(
        r"error: (Syntax|Indentation)Error: .*, on line \d+", str(grading.check(beta, source, "copy.py"))
    )
    assert grading.check(conditional_loss, source, "copy.py").status == "passed"


def test_progress_and_work_that_is_never_overwritten(capsys):
    copies.make(Path("work"))
    Path("work/evaluate.py").write_text("def broken(:")
    solve("work", [1])
    run.main(["--folder", "work", "--hint"])
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("1 of 10 done", "SyntaxError", "Next: penalty", "Hint: "))
    assert Path("work/evaluate.py").read_text() == "def broken(:"


def test_a_hand_out_stands_alone_and_holds_no_solution():
    run.main(["--handout", "out"])
    texts = [" ".join(path.read_text("utf-8", "replace").split()) for path in Path("out").rglob("*") if path.is_file()]
    for exercise in checks.EXERCISES:
        last_lines = " ".join(" ".join(solution(exercise).splitlines()[-2:]).split())
        assert last_lines in " ".join(real(exercise).split()) and not any(last_lines in text for text in texts)
    mentioned = {name for text in texts for name in re.findall(r"(?<![\w/])docs/[\w-]+\.md", text)}
    assert "docs/new-method.md" in mentioned and all(Path("out", name).exists() for name in mentioned)
    trained = python("baselines.py", "--dataset", "digits", "--steps", 2, cwd="out").stdout
    assert "run: " in trained
    solve("out", [3, 10])
    lines = python("exercises/run.py", cwd="out").stdout.splitlines()
    assert [line.endswith("passed") for line in lines[:10]] == [number in (3, 10) for number in range(1, 11)]
    with pytest.raises(Error, match="not an empty folder"):
        run.main(["--handout", "out"])


def graded(folder, capsys):
    with pytest.raises(SystemExit) as stop:
        run.main(["--grade", folder])
    report = json.loads(capsys.readouterr().out)
    return stop.value.code, [row["outcome"] for row in report["exercises"]]


def test_grading_uses_the_instructors_checks_and_survives_any_answer(capfd, monkeypatch):
    copies.hand_out(Path("student"))
    solve("student", range(1, 11))
    edit("student/film.py", "import torch\n", "import torch\nprint('debugging')\n")
    assert graded("student", capfd) == (0, ["passed"] * 10)
    monkeypatch.setattr(grading, "SECONDS", 4)
    Path("student/exercises/checks.py").write_text("EXERCISES = []")
    edit("student/film.py", "(errors).mean()", "(errors).sum()")
    edit("student/conditional.py", "    losses = F", "    raise SystemExit(0)\n    losses = F")
    Path("student/evaluate.py").unlink()
    edit("student/ciddg.py", "    L = counts.shape[1]\n", "    while True:\n        pass\n")
    edit("student/ciddg.py", "        factor = ctx", "        __import__('os')._exit(0)\n        factor = ctx")
    before = sorted(Path("student").rglob("*"))
    expected = ["passed", "wrong", "error", "missing", "timed out", "passed", "passed", "passed", "error", "passed"]
    assert graded("student", capfd) == (1, expected) and sorted(Path("student").rglob("*")) == before
    Path("empty").mkdir()
    for folder in "studnet", "empty":
        with pytest.raises(Error, match="give --grade the folder"):
            run.main(["--grade", folder])
    assert not Path("studnet").exists()


def test_a_class_is_graded_into_one_file_and_a_loop_at_the_top_runs_once(monkeypatch):
    monkeypatch.setattr(grading, "SECONDS", 4)
    for folder in "class/=ada", "class/bo/unzipped":
        Path(folder).mkdir(parents=True)
        for name in run.FILES:
            shutil.copy(ROOT / name, folder)
    loop = "print('loaded', file=open('loads.txt', 'a'), flush=True)\nwhile True: pass\nMETHODS ="
    edit("class/bo/unzipped/ciddg.py", "\nMETHODS =", "\n" + loop)
    with pytest.raises(SystemExit, match="1"):
        run.main(["--grade", "class"])
    assert list(csv.reader(Path("grades.csv").read_text().splitlines()))[1:] == [
        ["'=ada", "10", *["passed"] * 10],
        ["bo", "4", *["passed"] * 4, *["timed out"] * 6],
        ["(all students)", "14", *"2222111111"],
    ]
    assert Path("loads.txt").read_text() == "loaded\n"


NOTEBOOK = ROOT / "exercises" / "lab.ipynb"


def answer_cells(notebook):
    cells = [cell for cell in notebook.cells if "blank" in cell.metadata]
    return {checks.EXERCISES[int(cell.source.split("lab.check(")[1].split(",")[0]) - 1]: cell for cell in cells}


def with_solutions(notebook):
    for exercise, cell in answer_cells(notebook).items():
        cell.source = copies.with_body(cell.source, exercise.function.split(".")[-1], solution(exercise))
    return notebook


def execute(notebook, folder):
    """Returns what it prints, and how many figures it shows."""
    first = next(cell for cell in notebook.cells if cell.cell_type == "code")
    first.source = first.source.replace("DIGITS = None", "DIGITS = 'digits'").replace("STEPS = None", "STEPS = 2")
    if forking.CAN_FORK:
        first.source += (
            f"\nsys.path.append({str(ROOT / 'tests')!r}); import forking; sys.modules['lab'].subprocess = forking"
        )
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    figures = sum("image/png" in output.get("data", {}) for output in outputs)
    return "".join(output.get("text", "") for output in outputs), figures


def test_the_notebook_has_no_outputs_and_its_blanks_have_the_real_signatures():
    notebook = nbformat.read(NOTEBOOK, 4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    assert [checks.EXERCISES.index(exercise) + 1 for exercise in answer_cells(notebook)] == [1, 2, 3, 5, 6, 7, 9, 10]
    for exercise, cell in answer_cells(notebook).items():
        ours = copies._definition(cell.source, exercise.function.split(".")[-1])
        theirs = copies._definition(real(exercise), exercise.function)
        assert [a.arg for a in ours.args.args] == [a.arg for a in theirs.args.args]
        assert cell.source == cell.metadata["blank"]


def test_the_lab_runs_from_the_hand_out_with_a_students_answers():
    copies.hand_out(Path("out"))
    printed, figures = execute(with_solutions(nbformat.read("out/exercises/lab.ipynb", 4)), "out/exercises")
    assert printed.count("has passed, and is saved") == 8 and printed.count("on the target") == 11 and figures == 13
    assert printed.count("These figures come from your own code") == 1
    assert printed.count("confuse 6 and 9") == 2 and "deep-domain on painted-digits" in printed
    assert solution(checks.EXERCISES[5]).splitlines()[-1] in Path("out/ciddg.py").read_text("utf-8")


def test_a_blank_notebook_says_what_is_missing_in_a_hand_out():
    copies.hand_out(Path("out"))
    notebook = nbformat.read("out/exercises/lab.ipynb", 4)
    notebook.cells = [cell for cell in notebook.cells if '"erm"' not in cell.source]
    printed, _ = execute(notebook, ".")  # from above the hand-out, as on Colab
    assert "conditional needs exercises 1, 2, 3" in printed and printed.count("not started") == 8


def test_in_a_clone_the_lab_trains_before_any_exercise_is_done_and_offline(monkeypatch, tmp_path, capsys):
    import lab

    monkeypatch.setattr(copies, "STUDENTS_FOLDER", tmp_path / "work")
    monkeypatch.setattr(lab, "FAMILIES", ["circle"])
    lab.Lab(steps=1).train("ciddg")
    assert "nanoDG's own code runs ciddg.\ntraining ciddg\nciddg on circle-digits: " in capsys.readouterr().out


def test_an_instructors_answers_are_not_handed_out():
    shutil.copy(NOTEBOOK, "lab.ipynb")
    nbformat.write(with_solutions(nbformat.read("lab.ipynb", 4)), "lab.ipynb")
    copies._empty_notebook(Path("lab.ipynb"))
    assert nbformat.read("lab.ipynb", 4).cells == nbformat.read(NOTEBOOK, 4).cells


def test_the_notebook_installs_nothing_where_nanodg_is_installed():
    """It looks for some packages. If one were not a dependency, running it would replace the installed nanoDG."""
    source = "".join(cell.source for cell in nbformat.read(NOTEBOOK, 4).cells)
    needed = ast.literal_eval(re.search(r"needed = (\[.*\])", source)[1])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    dependencies = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"]}
    assert {name.replace("sklearn", "scikit-learn") for name in needed} <= dependencies
