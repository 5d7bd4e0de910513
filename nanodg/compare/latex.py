"""A table of methods by targets as LaTeX, ready for a paper. A user's names stay text."""

import re

from nanodg import console
from nanodg.compare.scores import IMAGES, Cell, Scores

ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: "{" + character + "}" for character in "[]*"},  # after \\, these would be read as its options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}
IN_CAPITALS = "ciddg coral dann dctn dica g2dm irm kda m3sda mcd mtae sca svm swad pacs vlcs"
AS_IN_PAPERS = {name: name.upper() for name in IN_CAPITALS.split()} | {
    "conditional": "Conditional",
    "self-modulated": "Self-modulated",
    "adversarial": "Adversarial",
    "constant": "Constant",
    "deep-domain": "DeepD",
    "deep-conditional": "DeepC",
    "deep-normalized": "DeepN",
    "groupdro": "GroupDRO",
    "mixstyle": "MixStyle",
    "mixup": "Mixup",
    "rex": "REx",
    "undo-bias": "Undo-Bias",
    "officehome": "OfficeHome",
    "domainnet": "DomainNet",
}
TABLE = r"""%% needs \usepackage{booktabs}
\begin{table}
\centering
\caption{%s}
\label{tab:%s}
\begin{tabular}{%s}
\toprule
%s \\
\midrule
%s
\bottomrule
\end{tabular}
\end{table}"""


def escape(text: str) -> str:
    text = " ".join(text.split())
    return "".join(ESCAPES.get(character, character) for character in text)


def as_in_papers(text: str) -> str:
    """The text, with its first word as papers write it."""
    return re.sub(r"^[^\s,]+", lambda word: AS_IN_PAPERS.get(word[0], word[0]), text)


def table(scores: Scores) -> str:
    """A booktabs table, with the best cell of each column in bold. The notes go to standard error."""
    for note in scores.notes:
        console.say(note)
    seed_counts = {cell.seeds for cells in scores.rows.values() for cell in cells if cell and cell.seeds}
    body = []
    for label, cells in scores.rows.items():
        texts = [escape(as_in_papers(name)) for name in scores.names(label)]
        for column, cell in enumerate(cells):
            text = _cell_text(cell, scores.signed, with_seeds=len(seed_counts) > 1)
            texts.append(rf"\textbf{{{text}}}" if _is_best(scores, column, cell) else text)
        body.append(" & ".join(texts) + r" \\")
    if scores.images:
        body.append(" & ".join([*scores.names(IMAGES), *(f"{count:,}" for count in scores.images)]) + r" \\")
    caption = escape(f"{scores.caption} {_about_cells(scores, seed_counts)}")
    label = re.sub("[^a-z0-9]+", "-", scores.label.lower()).strip("-")
    header = " & ".join(escape(name) for name in [*map(str.capitalize, scores.headings), *scores.columns])
    return TABLE % (caption, label, "l" * len(scores.headings) + "c" * len(scores.columns), header, "\n".join(body))


def _cell_text(cell: Cell | None, signed: bool, with_seeds: bool) -> str:
    if cell is None:
        return "--"
    text = f"{cell.mean:+z.1f}".replace("-", "$-$") if signed else f"{cell.mean:.1f}"
    if cell.bounds:
        text += " ({:.0f}--{:.0f})".format(*cell.bounds)
    elif cell.half_width is not None:
        text += rf" $\pm$ {cell.half_width:.1f}"
    return f"{text} ({cell.seeds})" if with_seeds and cell.seeds else text


def _about_cells(scores: Scores, seed_counts: set[int]) -> str:
    if seed_counts <= {1} and not scores.images:
        return "Each cell is one seed."
    seeds = "the number of seeds in brackets"
    if len(seed_counts) == 1:
        seeds = "one seed" if 1 in seed_counts else f"{max(seed_counts)} seeds"
    if scores.images:
        return f"Cells give the mean and its {scores.spread} over {seeds} and the number of images."
    return f"Cells give the mean ± {scores.spread} over {seeds}."


def _is_best(scores: Scores, column: int, cell: Cell | None) -> bool:
    """Ties, as printed, are all best. Among differences, a cell must also beat the baseline's 0."""
    rivals = [cells[column] for cells in scores.rows.values()]
    means = [round(rival.mean, 1) for rival in rivals if rival]
    if scores.signed:
        means.append(0)
    return cell is not None and round(cell.mean, 1) == max(means)
