"""--layout: a pattern that says which part of an image's path is its domain, class, split or group.

domain/split/class      whole folders, from the top; `skip` is any folder, and deeper folders are skipped
{class}.*               a last part with a * or other text is the file's name
class/{group}_*         both; {role} takes as little text as it can, * is any text, and # is a number
"""

import re
import unicodedata
from functools import cache

from nanodg import Error
from nanodg.datasets import names
from nanodg.datasets.table import NO_DOMAIN

ROLES = ("domain", "class", "split", "group")
WILDCARDS = {"*": "[^/]*", "#": r"\d+", "{skip}": "[^/]+"} | {f"{{{role}}}": f"(?P<{role}>[^/]+?)" for role in ROLES}


class Layout:
    def __init__(self, text: str) -> None:
        self.text = text
        typed = text.replace("\\", "/").strip("/").split("/")
        parts = [f"{{{part.lower()}}}" if part.lower() in (*ROLES, "skip") else part for part in typed]
        self.roles = [role for role in re.findall(r"\{(.*?)\}", "/".join(parts)) if role != "skip"]
        is_pattern = "{" in text  # otherwise an unknown word is a slip, and not a folder's name
        has_slip = not is_pattern and any(part not in WILDCARDS for part in parts)
        if has_slip or not self.roles or len(self.roles) > len(set(self.roles) & set(ROLES)):
            usage = "name each role once, as in domain/split/class or 'domain/{class}_*'"
            raise Error(f"--layout {text}: {usage}, from {', '.join(ROLES)}; skip stands for any folder")
        names_the_file = parts[-1] == "*" or parts[-1] not in WILDCARDS
        self.expression = _expression(parts[:-1], parts[-1]) if names_the_file else _expression(parts, "*")

    def read(self, path: str) -> dict[str, str] | None:
        """The text in each role, and the image's "name" below its class. None if the folders do not fit."""
        match = self.expression.fullmatch(path)
        if match is None:
            return None
        if match["misfit"]:
            raise Error(f"{path} does not fit --layout {self.text}; change the pattern, or leave it out with --skip")
        found = {role: match[role] or "" for role in self.roles}
        below_class = path[match.end("class") :].partition("/")[2] if "class" in found else ""
        return found | {"name": below_class or path}


def _expression(folders: list[str], file: str) -> re.Pattern[str]:
    """An image may lie directly in its class's folder, although other images have a group or a split below it."""
    needed = len(folders)
    if "{class}" in folders:
        needed = 1 + max(k for k, part in enumerate(folders) if part not in ("{group}", "{split}", "{skip}"))
    start = "".join(f"{_translated(part)}/" for part in folders[:needed])
    optional = "".join(f"(?:{_translated(part)}/)?" for part in folders[needed:])
    return re.compile(f"{start}{optional}(?:[^/]+/)*(?:{_translated(file)}|(?P<misfit>[^/]+))", re.IGNORECASE)


def _translated(part: str) -> str:
    pieces = re.split(r"(\*|#|\{\w+\})", part)
    return "".join(WILDCARDS.get(piece) or re.escape(piece) for piece in pieces)


parse = cache(Layout)


def values(found: dict[str, str]) -> tuple[str, str, str]:
    """The domain, the side of the split and the group that this text stands for."""
    domain = unicodedata.normalize("NFC", found.get("domain", NO_DOMAIN))
    side = names.split_of(found.get("split", ""), loosely=True) or ""
    return domain, side, names.key(found.get("group", ""))
