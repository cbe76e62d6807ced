"""The errors that a user can mend. Commands print these without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Bad input or a bad setting. The message names the file, the place and the cause."""

    status = 1
    """The exit status of a command that ends with this error."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(choices)}"


def listing(title: str, items: Iterable[str]) -> str:
    """A title with one indented line for each item."""
    return "\n  ".join([title, *items])


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
