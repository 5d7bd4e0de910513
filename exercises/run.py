"""Ten exercises, from FiLM to Li et al.'s Eq. 17. Each is a real function of nanoDG, left blank in your copy.

    python exercises/run.py

The first call makes the copy. Every call checks it and shows what is next; none overwrites your work.
"""

import ast
import sys
import textwrap
import traceback
from pathlib import Path
from types import ModuleType

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
import checks  # noqa: E402

from nanodg import console  # noqa: E402


def _function(source: str, name: str) -> ast.FunctionDef:
    node: ast.AST = ast.parse(source)
    for part in name.split("."):
        node = next(child for child in ast.iter_child_nodes(node) if getattr(child, "name", "") == part)
    assert isinstance(node, ast.FunctionDef)
    return node


def blank(source: str, exercise: checks.Exercise) -> str:
    """The file, with the statement in place of one function's body. Its signature and docstring stay."""
    node = _function(source, exercise.function)
    lines = source.splitlines(keepends=True)
    start = node.body[0].end_lineno if ast.get_docstring(node) else node.body[0].lineno - 1
    indent = " " * node.body[0].col_offset
    text = f"Exercise {checks.EXERCISES.index(exercise) + 1}. {exercise.statement}"
    comment = textwrap.fill(text, 110, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# ")
    return "".join([*lines[:start], f"{comment}\n{indent}raise NotImplementedError\n", *lines[node.end_lineno :]])


def grade(exercise: checks.Exercise, source: str, path: str) -> str | None:
    """What is wrong, or None. Only this one file is the student's: what it imports is nanoDG's own."""
    module = ModuleType("student")
    sys.modules["student"] = module  # dataclasses look their module up there
    torch.manual_seed(0)
    try:
        exec(compile(source, path, "exec"), vars(module))
        exercise.check(module)
    except checks.Wrong as wrong:
        return f"wrong: {wrong}"
    except NotImplementedError:
        return "not started"
    except Exception as error:
        problem = f"{type(error).__name__}: {console.reason(error)}"
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        if frames:
            problem += f" (line {frames[-1].lineno})"
        return problem
    return None


def make_copy(folder: Path) -> None:
    """Copies the scripts and the package, with the exercises left blank. A file that is there already is kept."""
    for original in [*ROOT.glob("*.py"), *ROOT.glob("nanodg/**/*.py")]:
        copy = folder / original.relative_to(ROOT)
        if copy.exists():
            continue
        source = original.read_text("utf-8")
        for exercise in checks.EXERCISES:
            if original == ROOT / f"{exercise.file}.py":
                source = blank(source, exercise)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(source, "utf-8")


def main() -> None:
    parser = console.parser(__doc__)
    parser.add_argument("--hint", action="store_true", help="show a hint for the next exercise")
    parser.add_argument("--folder", type=Path, default=ROOT / "exercises" / "work", help="where your copy is")
    args = parser.parse_args()
    make_copy(args.folder)
    todo = []
    for number, exercise in enumerate(checks.EXERCISES, 1):
        path = args.folder / f"{exercise.file}.py"
        problem = grade(exercise, path.read_text("utf-8-sig", "replace"), str(path))
        print(f"{number:2}. {exercise.file}.{exercise.function}".ljust(30), problem or "done")
        if problem:
            todo.append((exercise, path))
    print(f"\n{len(checks.EXERCISES) - len(todo)} of {len(checks.EXERCISES)} done.")
    if not todo:
        flags = "--dataset rotated-digits --target 90 --discriminator-steps 0 --out lab/mine"
        print(f"Train with your own code: python {args.folder / 'ciddg.py'} {flags}")
        return
    exercise, path = todo[0]
    print(f"Next: {exercise.function} in {path}\n{textwrap.fill(exercise.statement, 100)}")
    print(f"Hint: {exercise.hint}" if args.hint else "For a hint, add --hint.")


if __name__ == "__main__":
    with console.command():
        main()
