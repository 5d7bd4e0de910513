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

from nanodg import Error, console, files  # noqa: E402
from nanodg.reports import tables  # noqa: E402

FILES = list(dict.fromkeys(f"{exercise.file}.py" for exercise in checks.EXERCISES))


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


def has_answers(folder: Path) -> bool:
    return any((folder / name).is_file() for name in FILES)


def answers_in(student: Path) -> Path:
    """The highest folder that has answers. An unzipped submission often has them further down."""
    found = [path.parent for name in FILES for path in student.rglob(name) if "__MACOSX" not in path.parts]
    return min(found, key=lambda folder: (len(folder.parts), folder), default=student)


def grade_class(folder: Path, file: Path) -> bool:
    """Writes a row for each student's folder, and a last row that counts the passes of each exercise."""
    visible = sorted(folder.glob("[!._]*"))
    students = {path.name: answers_in(path) for path in visible if path.is_dir()}
    if not any(has_answers(answers) for answers in students.values()):
        raise Error(
            f"{folder} has none of {console.join(FILES)}; give --grade the folder that holds them, or a class's"
        )
    if file.exists() and not file.read_bytes().startswith(b"student,passed,"):
        raise Error(f"{file} is another kind of file; give --csv a new name")
    loose = [path.name for path in visible if path.is_file() and path.resolve() != file.resolve()]
    if loose:
        console.say(f"not graded, since each student needs a folder: {console.join(loose)}")
    rows: list[list[object]] = [["student", "passed", *(f"{e.file}.{e.function}" for e in checks.EXERCISES)]]
    for student, answers in students.items():
        statuses = [outcome.status for outcome in grading.check_all(answers)]
        console.say(f"{student}: {statuses.count('passed')} of {len(statuses)}")
        rows.append([tables.escape_csv(student), statuses.count("passed"), *statuses])
    counts = [column.count("passed") for column in zip(*rows[1:], strict=True)][2:]
    rows.append(["(all students)", sum(counts), *counts])
    files.write(file, "".join(tables.csv_line(row) + "\n" for row in rows).encode(errors="backslashreplace"))
    print(f"wrote {file}")
    return all(count == len(students) for count in counts)


def grade(folder: Path) -> bool:
    """Prints one student's outcomes as JSON, and returns whether all have passed. It writes nothing into the folder."""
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
    action.add_argument(
        "--grade", type=Path, metavar="DIR", help="for instructors: check a student's folder, or a class"
    )
    parser.add_argument(
        "--csv", type=Path, default=Path("grades.csv"), metavar="FILE", help="where a class's grades go"
    )
    args = parser.parse_args(argv)
    if (args.handout or args.grade) and not copies.HAS_SOLUTIONS:
        raise Error("this is a hand-out, whose checks a student may have changed; run this from a clone of nanoDG")
    if args.handout:
        copies.hand_out(args.handout.expanduser())
        print(f"wrote {args.handout}; students start with its README.md")
    elif args.grade:
        folder = args.grade.expanduser()
        all_passed = grade(folder) if has_answers(folder) else grade_class(folder, args.csv.expanduser())
        sys.exit(0 if all_passed else 1)
    else:
        show_progress(args.folder.expanduser(), args.hint)


if __name__ == "__main__":
    with console.command():
        main()
