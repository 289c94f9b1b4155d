"""Errors that the command line prints as one line, and helpers that format their messages."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UserError(Exception):
    """An error that the user can fix. The message gives the cause and a hint."""


class InfeasibleConfigError(UserError):
    """A config that is inconsistent, diverges or runs out of memory. `tune` fails the trial and continues."""


def find_closest_match(word: str, choices: Iterable[str]) -> str:
    """Return the element of `choices` that is most similar to `word`."""
    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0)[0]


def format_list(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` of `items` and count the rest, so that a message fits on one line."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + suffix


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralized unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def import_optional(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Import `module`, or raise a `UserError` saying that `purpose` needs the pip `package`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{purpose} needs {module}: pip install '{package or module}'") from error
