"""Copies of nanoDG with the exercises left blank: a student's own, and the folder that an instructor hands out."""

import ast
import json
import re
import shutil
import textwrap
from pathlib import Path

import checks

from nanodg import Error

ROOT = Path(__file__).resolve().parents[1]
HAS_SOLUTIONS = (ROOT / "exercises" / "instructors.md").exists()  # a hand-out has neither
STUDENTS_FOLDER = ROOT / "exercises" / "work" if HAS_SOLUTIONS else ROOT
FOR_INSTALLING = ["pyproject.toml", "MANIFEST.in", "LICENSE", "tools/packaging_hook.py"]


def _definition(source: str, name: str) -> ast.FunctionDef:
    """`name` is a function's, or <class>.<method>."""
    node: ast.AST = ast.parse(source)
    for part in name.split("."):
        node = next(child for child in ast.iter_child_nodes(node) if getattr(child, "name", "") == part)
    assert isinstance(node, ast.FunctionDef)
    return node


def _lines_before_body(source: str, node: ast.FunctionDef) -> int:
    """The body is what follows the signature and the docstring. Comments at its start belong to it."""
    first = node.body[0]
    if ast.get_docstring(node):
        return first.end_lineno or first.lineno
    lines = source.splitlines()
    start = first.lineno - 1
    while lines[start - 1].lstrip().startswith("#"):
        start -= 1
    return start


def body_of(source: str, name: str) -> str:
    node = _definition(source, name)
    lines = source.splitlines(keepends=True)[_lines_before_body(source, node) : node.end_lineno]
    return textwrap.dedent("".join(lines))


def with_body(source: str, name: str, body: str) -> str:
    """The file, with another body for one function. Its signature and docstring stay."""
    node = _definition(source, name)
    lines = source.splitlines(keepends=True)
    indented = textwrap.indent(body.rstrip() + "\n", " " * node.body[0].col_offset)
    return "".join([*lines[: _lines_before_body(source, node)], indented, *lines[node.end_lineno :]])


def blank(source: str, exercise: checks.Exercise) -> str:
    """The file, with the exercise's statement in place of its solution."""
    text = f"Exercise {checks.EXERCISES.index(exercise) + 1}. {exercise.statement}"
    comment = textwrap.fill(text, 105, initial_indent="# ", subsequent_indent="# ")
    return with_body(source, exercise.function, f"{comment}\n{exercise.blank}")


def make(folder: Path) -> None:
    """Copies the scripts and the package. A file that is there already is kept."""
    for original in [*ROOT.glob("*.py"), *ROOT.glob("nanodg/**/*.py"), *ROOT.glob("nanodg/**/*.csv")]:
        copy = folder / original.relative_to(ROOT)
        if copy.exists():
            continue
        source = original.read_text("utf-8")
        for exercise in checks.EXERCISES:
            if original == ROOT / f"{exercise.file}.py":
                source = blank(source, exercise)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(source, "utf-8")


def hand_out(folder: Path) -> None:
    """A copy that stands alone: it has the checks and the notebook too, and can be installed."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Error(f"{folder} is not an empty folder; give --handout a new one")
    make(folder)
    exercises = [*ROOT.glob("exercises/*.py"), ROOT / "exercises" / "lab.ipynb"]
    for original in [*exercises, *(ROOT / name for name in FOR_INSTALLING)]:
        copy = folder / original.relative_to(ROOT)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(original, copy)
    shutil.copyfile(ROOT / "exercises" / "README.md", folder / "README.md")
    _copy_manual(folder)
    _empty_notebook(folder / "exercises" / "lab.ipynb")


def _copy_manual(folder: Path) -> None:
    """The pages and the examples that hold no solution and no result. A link to any other becomes plain text."""
    pages = [path for path in ROOT.glob("docs/*.md") if path.stem not in ("results", "speed", "tutorial")]
    examples = [ROOT / "examples" / f"{name}.py" for name in ("coral", "backbone", "mlp", "toy", "toy_plots")]
    for original in [*pages, *examples, *ROOT.glob("docs/tutorial/toy-*.png")]:
        copy = folder / original.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, copy)

    def if_there(link: re.Match[str]) -> str:
        return link[0] if (folder / "docs" / link[2]).exists() else link[1]

    for page in folder.glob("docs/*.md"):
        page.write_text(re.sub(r"!?\[([^]]*)\]\((?!http)([^)#]*)[^)]*\)", if_there, page.read_text("utf-8")), "utf-8")


def _empty_notebook(path: Path) -> None:
    """The instructor may have worked through the notebook. Their answers and outputs must not be handed out."""
    notebook = json.loads(path.read_text("utf-8"))
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            cell.update(outputs=[], execution_count=None)
            cell["source"] = cell["metadata"].get("blank", cell["source"])
    path.write_text(json.dumps(notebook, indent=1), "utf-8")
