"""When two names of a class, a domain or a split mean the same."""

import re
import unicodedata
from collections.abc import Collection
from functools import cache

from nanodg import Error, console

SPLIT_WORDS = {
    "train": ("train", "training", "trainval"),
    "validation": ("val", "valid", "validate", "validation", "dev", "crossval"),
    "test": ("test", "testing", "eval", "evaluation", "holdout"),
}


def fold(name: str) -> str:
    """Equal for names that differ only in letter case or Unicode form."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name).casefold())


@cache
def key(name: str) -> str:
    """Also equal for `wall clock`, `wall_clock` and `wall-clock`. A sign at either end, as in `A-`, still counts."""
    name = unicodedata.normalize("NFKC", fold(name)).strip().removesuffix(".")  # as typed: full width, a full stop
    return re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", " ", name)


def plain(name: str) -> str:
    """Only the letters and digits. Sorting by this gives DomainNet's classes their official order."""
    return "".join(character for character in fold(name) if character.isalnum())


@cache
def split_of(name: str, loosely: bool = False) -> str | None:
    """Whether a name such as `Training`, `val` or `test_set` means "train", "validation" or "test".

    `loosely` also accepts a name that only contains such a word, as `seg_train` and `test2` do.
    """
    words = [re.sub("(set|data|images|split)$", "", plain(key(name)))]
    if loosely:
        words += re.findall("[a-z]+", fold(name))
    return next((side for word in words for side in SPLIT_WORDS if word in SPLIT_WORDS[side]), None)


def match(name: str, valid: Collection[str]) -> str | None:
    """The one valid name that this is a spelling of."""
    for form in str, fold, key, plain:
        matches = [candidate for candidate in valid if form(candidate) == form(name)]
        if len(matches) == 1 and form(name):
            return matches[0]
    return None


def same_class(label: str, classes: Collection[str]) -> str:
    """The one class that a label is a spelling of, or else the label."""
    matches = [name for name in classes if key(name) == key(label)]
    return matches[0] if len(matches) == 1 else label


def choose(flag: str, name: str, valid: Collection[str]) -> str:
    """The domain that a flag names."""
    found = match(name, valid)
    if found is None:
        raise Error(f"unknown {flag} {name!r}; choose from {console.join(valid, 40)}")
    return found


def without(domains: Collection[str], exclude: Collection[str]) -> list[str]:
    """The domains that --exclude leaves."""
    excluded = {choose("--exclude", name, domains) for name in exclude}
    if len(excluded) == len(domains):
        raise Error("--exclude leaves no domain; name fewer")
    return [domain for domain in domains if domain not in excluded]
