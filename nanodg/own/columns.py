"""Which column of a label file holds what. What is certain is taken. What is not becomes a command to paste."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from nanodg import Error, console
from nanodg.console import Ask, Offer
from nanodg.datasets import decoding, names
from nanodg.own import skipping, spreadsheet
from nanodg.own.finder import Finder
from nanodg.own.spreadsheet import Sheet

# The names for each role, without case or punctuation. If two columns fit, the earlier name is suggested first.
NAMES = {
    "path": [
        *("path", "filename", "filepath", "file"),
        *("image", "imagepath", "imagename", "imageid", "img", "imgpath", "imgfilename", "id"),
    ],
    "class": ["class", "classname", "diagnosis", "label", "labels", "category", "target", "y"],
    "domain": ["domain", "site", "hospital", "center", "centre", "camera", "scanner"],
    "split": ["split", "subset", "partition", "set"],
    "group": ["patientid", "patient", "subjectid", "subject", "group", "groupid"],
}
VAGUE = ("id", "target", "y", "set")  # these count only if the file has no column that is left unused
SIDES = ("train", "validation", "test")
KEYS = (*NAMES, *SIDES, "folder", "encoding", "joiners")  # of --columns
SAMPLE = 50  # rows are looked up on the disk to find the path's column
Given = dict[str, str]  # --columns, by key
Chosen = dict[str, list[int]]  # the positions of each role's columns; only one-hot classes have several


class Doubt(NamedTuple):
    problem: str
    answers: list[Given]  # the likeliest first


def parse_flag(words: Sequence[str]) -> Given:
    given = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or key not in KEYS:
            raise Error(f"--columns {key}: give ROLE=NAME, where ROLE is one of {', '.join(KEYS)}")
        given[key] = value
    return given


def as_flag(given: Given) -> console.Flags:
    return {"--columns": [f"{key}={value}" for key, value in given.items()]}


def header_names(given: Given) -> set[str]:
    """Names that tell a header from a title above it."""
    return {*NAMES["path"], names.plain(given.get("path", "path"))} - {""}


def choose(
    sheet: Sheet, finder: Finder, given: Given, saved: Given, needs_class: bool, in_paths: Sequence[str] = ()
) -> Chosen:
    """`saved` is a trained run's flag. It serves where this file has the same columns. --layout gives `in_paths`."""
    chosen = _named(sheet, given, saved)
    left_out = [*given, *(role for role in ("split", "group") if saved.get(role) == "")]
    roles = [role for role in (NAMES if needs_class else ("path", "domain")) if role not in in_paths]
    open_roles = [role for role in roles if role not in chosen and role not in left_out]
    with_files = _with_files(sheet, finder, _free(sheet, chosen)) if "path" in open_roles else []
    fitting = {}
    for role in open_roles:
        others = [k for k in _free(sheet, chosen) if k not in with_files]
        fitting[role] = with_files if role == "path" and with_files else _by_name(sheet, role, others)
    unused = _free(sheet, chosen | fitting)

    doubts = []
    for role, candidates in fitting.items():
        has_vague_name = any(names.plain(sheet.header[k]) in VAGUE for k in candidates if k not in with_files)
        if len(candidates) == 1 and not (has_vague_name and unused):
            chosen[role] = candidates
        elif role == "class" and not candidates and _is_one_hot(sheet, unused):
            chosen[role] = unused
        elif candidates or role in ("path", "class"):
            doubts.append(_doubt(sheet, finder, role, candidates, unused))
    if "split" in chosen and needs_class:
        doubts += _doubt_about_sides(sheet, chosen["split"][0], saved | given)
    if doubts:
        raise _question(sheet, given, doubts)
    if "path" not in chosen or ("class" in roles and "class" not in chosen):
        raise Error(f"--columns leaves {sheet.file} no path or no class; name a column for each")
    return {role: chosen[role] for role in roles if role in chosen}


def describe(sheet: Sheet, chosen: Chosen) -> str:
    parts = [f"{role} from {console.join(sheet.header[k] for k in positions)}" for role, positions in chosen.items()]
    unused = [sheet.header[k] for k in _free(sheet, chosen)]
    if unused:
        parts.append(f"not using {console.join(unused)}")
    return f"{sheet.file}: {'; '.join(parts)}"


def side_of(value: str, given: Given) -> str | None:
    """The side of the split that a cell stands for."""
    for side in SIDES:
        if value and value in given.get(side, "").split("+"):
            return side
    return names.split_of(value)


# What is known


def _named(sheet: Sheet, given: Given, saved: Given) -> Chosen:
    chosen = {}
    for role in NAMES:
        name = given.get(role, saved.get(role, ""))
        is_one_hot = role == "class" and not names.match(name, sheet.header)
        wanted = name.split("+") if is_one_hot else [name]
        found = [names.match(part, sheet.header) for part in wanted if part]
        if found and None not in found:
            chosen[role] = [sheet.header.index(str(column)) for column in found]
        elif given.get(role):
            raise Error(f"{sheet.file} has no column {name!r}. {_header_text(sheet)}; correct --columns")
    return chosen


def _header_text(sheet: Sheet) -> str:
    return f"Its header has {console.join((repr(name[:60]) for name in sheet.header), 40)}"


def _free(sheet: Sheet, chosen: Chosen) -> list[int]:
    taken = {k for positions in chosen.values() for k in positions}
    return [k for k, name in enumerate(sheet.header) if name and k not in taken]


def _by_name(sheet: Sheet, role: str, free: list[int]) -> list[int]:
    return [k for name in NAMES[role] for k in free if names.plain(sheet.header[k]) == name]


def _sample(sheet: Sheet, k: int) -> list[str]:
    step = max(1, len(sheet.lines) // SAMPLE)
    return [spreadsheet.value(line.cells[k]) for line in sheet.lines[::step] if line.cells[k]]


def _with_files(sheet: Sheet, finder: Finder, free: list[int]) -> list[int]:
    """The columns that name image files on the disk, extension and all. Those with a path's name come first."""
    found = []
    for k in dict.fromkeys([*_by_name(sheet, "path", free), *free]):
        named = [name for name in _sample(sheet, k) if decoding.has_image_suffix(name)]
        if _photos(named, finder):
            found.append(k)
    return found


def _photos(listed: list[str], finder: Finder) -> set[str]:
    """The images that these names lead to, unless they are masks."""
    paths = sorted({path for name in listed for path in finder.find(name)})
    return set() if not paths or skipping.are_masks(finder.root, paths) else set(paths)


def _values(sheet: Sheet, k: int) -> set[str]:
    return {spreadsheet.value(cell) for cell in set(sheet.column(k))} - {""}


def _is_one_hot(sheet: Sheet, positions: list[int]) -> bool:
    """Columns of zeros and ones, of which no row marks two."""
    if len(positions) < 2 or not all(_values(sheet, k) <= {"0", "1"} for k in positions):
        return False
    return max(_marks(sheet, positions)) == 1


def _marks(sheet: Sheet, positions: list[int]) -> list[int]:
    """How many of these columns each row marks."""
    return [sum(spreadsheet.value(line.cells[k]) == "1" for k in positions) for line in sheet.lines]


# What is only suspected


def _doubt(sheet: Sheet, finder: Finder, role: str, candidates: list[int], unused: list[int]) -> Doubt:
    listing = " and ".join(repr(sheet.header[k]) for k in candidates)
    if len(candidates) > 1:
        problem = f"has {len(candidates)} columns for the {role}: {listing}"
    elif candidates:
        problem = f"has a column {listing}, which may or may not be the {role}"
    else:
        problem = f"has no column for the {role}"
    if role == "path":
        answers = _path_answers(sheet, finder, candidates, unused)
    elif role == "class":
        answers = _class_answers(sheet, candidates, unused)
    elif role == "split":
        answers = [{"split": sheet.header[k], **_likely_sides(sheet, k, {})} for k in candidates] + [{"split": ""}]
    else:
        answers = [{role: sheet.header[k]} for k in candidates]
    return Doubt(problem, answers)


def _path_answers(sheet: Sheet, finder: Finder, candidates: list[int], unused: list[int]) -> list[Given]:
    """The columns whose values lead to different images. Those that lead to the most come first."""
    images_found = {}
    tried = candidates if len(candidates) > 1 else [*candidates, *unused]
    for k in tried:
        images_found[k] = len(_photos(_sample(sheet, k), finder))
    best = [k for k, count in images_found.items() if count == max(images_found.values()) > 0]
    offered = best or candidates
    for k in [*candidates, *unused]:
        lost = [name for name in _sample(sheet, k) if decoding.has_image_suffix(name)]
        has_only_ids = not any(decoding.has_image_suffix(name) for j in offered for name in _sample(sheet, j))
        if lost and has_only_ids and not any(finder.find(name) for name in lost):  # ids may fit files by accident
            problem = f"{sheet.file} names images in its column {sheet.header[k]!r}, but {lost[0]} matches no file"
            raise Error(f"{problem}. Correct the paths; docs/data.md has a pandas recipe, under Choosing rows")
    return [{"path": sheet.header[k]} for k in offered]


def _class_answers(sheet: Sheet, candidates: list[int], unused: list[int]) -> list[Given]:
    """Columns with a class's name, then one-hot columns, and then others whose values repeat: words before numbers."""
    if len(candidates) > 1:
        return [{"class": sheet.header[k]} for k in candidates]
    repeating = [k for k in unused if 1 < len(_values(sheet, k)) <= max(2, len(sheet.lines) / 2)]
    words = [k for k in repeating if any(character.isalpha() for character in min(_values(sheet, k)))]
    answers = [{"class": sheet.header[k]} for k in dict.fromkeys([*words, *candidates, *repeating])]
    binary = [k for k in unused if _values(sheet, k) and _values(sheet, k) <= {"0", "1"}]
    if len(binary) > 1 and not candidates:
        marks = _marks(sheet, binary)
        is_likely = marks.count(1) > len(marks) / 2
        answers.insert(0 if is_likely else len(answers), {"class": "+".join(sheet.header[k] for k in binary)})
    return answers[:4]


def _doubt_about_sides(sheet: Sheet, k: int, given: Given) -> list[Doubt]:
    unknown = sorted(value for value in _values(sheet, k) if side_of(value, given) is None)
    if not unknown:
        return []
    problem = f"has the splits {console.join(map(repr, unknown))}, which are not named train, validation or test"
    return [Doubt(problem, [_likely_sides(sheet, k, given), {"split": ""}])]


def _likely_sides(sheet: Sheet, k: int, given: Given) -> Given:
    """For 0, 1 and 2, that is train=0 validation=1 test=2. Beside a value called train, the others are held out."""
    counts = Counter(spreadsheet.value(cell) for cell in sheet.column(k) if cell)
    unknown = sorted(value for value in counts if side_of(value, given) is None)
    guesses = {value: names.split_of(value, loosely=True) or "test" for value in unknown}
    has_training = "train" in {*guesses.values(), *(side_of(value, given) for value in counts)}
    if unknown and not has_training:
        commonest = max(unknown, key=lambda value: counts[value])
        others = [value for value in unknown if value != commonest]
        guesses = dict.fromkeys(unknown, "train") | dict(zip(reversed(others), ("test", "validation"), strict=False))
    sides = {side: given[side] for side in SIDES if side in given}
    for value, side in guesses.items():
        sides[side] = f"{sides[side]}+{value}" if sides.get(side) else value
    return sides


def _question(sheet: Sheet, given: Given, doubts: list[Doubt]) -> Error:
    """Every offer settles all the doubts. The first has the likeliest answers, and each other one changes one."""
    problem = f"{sheet.file} {', and '.join(doubt.problem for doubt in doubts)}. {_header_text(sheet)}."
    if not all(doubt.answers for doubt in doubts):
        return Error(f"{problem} Add the column, or name it, as in --columns path=NAME class=NAME")
    likeliest = [doubt.answers[0] for doubt in doubts]
    readings = [likeliest]
    for k, doubt in enumerate(doubts):
        readings += [[*likeliest[:k], answer, *likeliest[k + 1 :]] for answer in doubt.answers[1:]]
    offers = []
    for reading in readings:
        answers = {key: value for answer in reading for key, value in answer.items()}
        meaning = ", ".join(f"{key} from {value}" if value else f"no {key}" for key, value in answers.items())
        offers.append(Offer(f"For {meaning}", as_flag(given | answers)))
    return Ask(problem, offers)
