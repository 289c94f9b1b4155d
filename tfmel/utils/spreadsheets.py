"""Keeping text from being evaluated when a CSV is opened in a spreadsheet."""

import re
from typing import Any

# Text that already starts with quotes gets one more, so that removing one always restores it.
FORMULA_PATTERN = re.compile(r"^(?!-[\d.]+$)(?='*[=+\-@\t\r])")
# Without `=`, parentheses, `|` or `!`, a spreadsheet can call no function and open no link.
INERT_NAME_PATTERN = re.compile(r"[+\-@][\w .+\-@/]*")
QUOTED_FORMULA_PATTERN = re.compile(r"^'(?='*[=+\-@\t\r])")
FORMULA_INITIALS = list("'=+-@\t\r")  # no other text is escaped


def escape_formula(cell: Any) -> Any:
    """Return `cell`, with a quote in front if it is text that a spreadsheet would evaluate."""
    return FORMULA_PATTERN.sub("'", cell) if isinstance(cell, str) else cell


def escape_name(name: Any) -> Any:
    """Return `name` unchanged if it is inert in a spreadsheet, as `-abc` is, and `escape_formula(name)` otherwise."""
    return name if isinstance(name, str) and INERT_NAME_PATTERN.fullmatch(name) else escape_formula(name)


def unescape_formula(cell: str) -> str:
    """Invert `escape_formula`."""
    return QUOTED_FORMULA_PATTERN.sub("", cell)
