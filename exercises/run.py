"""Ten exercises, from FiLM to Li et al.'s Eq. 17. Each is a real function of nanoDG, left blank in your copy.

    python exercises/run.py

The first call makes the copy. Every call checks it and shows what is next; none overwrites your work.
"""

import json
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import checks  # noqa: E402
import copies  # noqa: E402
import grading  # noqa: E402

from nanodg import Error, console  # noqa: E402


def show_progress(folder: Path, hint: bool) -> None:
    if not folder.exists():
        console.say(f"making a new copy in {folder}")
    copies.make(folder)
    todo = []
    for number, (exercise, outcome) in enumerate(zip(checks.EXERCISES, grading.check_all(folder), strict=True), 1):
        print(f"{number:2}. {exercise.file}.{exercise.function}".ljust(36), outcome)
        if outcome.status != "passed":
            todo.append(exercise)
    print(f"\n{len(checks.EXERCISES) - len(todo)} of {len(checks.EXERCISES)} done.")
    if not todo:
        flags = "--dataset rotated-digits --target 90 --out lab/mine"
        print(f"Train with your own code: python {folder / 'ciddg.py'} {flags}")
        return
    exercise = todo[0]
    print(f"Next: {exercise.function} in {folder / exercise.file}.py\n{textwrap.fill(exercise.statement, 100)}")
    print(f"Hint: {exercise.hint}" if hint else "For a hint, add --hint.")


def grade(folder: Path) -> bool:
    """Prints the outcomes as JSON, and returns whether all have passed. It writes nothing into the folder."""
    files = dict.fromkeys(f"{exercise.file}.py" for exercise in checks.EXERCISES)
    if not any((folder / name).is_file() for name in files):
        problem = "has none of" if folder.is_dir() else "is not a folder with"
        raise Error(f"{folder} {problem} {console.join(files)}; give --grade the folder that holds them")
    if folder.resolve() == copies.ROOT:
        raise Error(f"{folder} holds the solutions; give --grade a student's folder")
    outcomes = grading.check_all(folder)
    rows = []
    for number, (exercise, outcome) in enumerate(zip(checks.EXERCISES, outcomes, strict=True), 1):
        name = f"{exercise.file}.{exercise.function}"
        rows.append({"number": number, "function": name, "outcome": outcome.status, "detail": outcome.detail})
    passed = sum(outcome.status == "passed" for outcome in outcomes)
    print(json.dumps({"folder": str(folder), "passed": passed, "total": len(rows), "exercises": rows}, indent=1))
    return passed == len(rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = console.parser(__doc__)
    parser.add_argument("--hint", action="store_true", help="show a hint for the next exercise")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--folder", type=Path, default=copies.STUDENTS_FOLDER, help="where your copy is, or is to be")
    action.add_argument("--handout", type=Path, metavar="DIR", help="for instructors: write a folder to hand out")
    action.add_argument("--grade", type=Path, metavar="DIR", help="for instructors: check a student's folder")
    args = parser.parse_args(argv)
    if (args.handout or args.grade) and not copies.HAS_SOLUTIONS:
        raise Error("this is a hand-out, whose checks a student may have changed; run this from a clone of nanoDG")
    if args.handout:
        copies.hand_out(args.handout.expanduser())
        print(f"wrote {args.handout}; students start with its README.md")
    elif args.grade:
        sys.exit(0 if grade(args.grade.expanduser()) else 1)
    else:
        show_progress(args.folder.expanduser(), args.hint)


if __name__ == "__main__":
    with console.command():
        main()
