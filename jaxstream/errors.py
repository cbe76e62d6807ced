"""The errors that a user can fix. Commands print these without a traceback."""

import difflib
import os
import re
from collections.abc import Iterable


class UserError(Exception):
    """Bad input or a bad setting. The message names the file, the place and the cause."""

    status = 1
    """A command that ends with this error exits with this status."""

    def __str__(self) -> str:
        """A path into a bucket can stand wherever a path can, so any message that names one says how to mount it."""
        message = super().__str__()
        # `pathlib` drops one of the two slashes.
        if (found := re.search(r"\bgs://?([\w.-]+)", message)) is None or "gcsfuse" in message:
            return message
        bucket, folder = found[1], f"/mnt/{found[1]}"
        return (
            f"{message}\njaxstream opens only folders. Mount the bucket on every host, with "
            f"`gcsfuse --implicit-dirs {bucket} {folder}`, and write {folder} in place of gs://{bucket}"
        )


spell_as_flags = False
"""`cli.run` sets this while a command runs."""


def option(name: str, value: object = None) -> str:
    """Spells an option as its user gives it: `--reel-seconds 5` to a command, and `reel_seconds=5` in Python."""
    if not spell_as_flags:
        return name if value is None else f"{name}={os.fspath(value) if isinstance(value, os.PathLike) else value!r}"
    flag = "--" + name.replace("_", "-")
    return flag if value is None or value is True else f"{flag} {value}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns the end of a message about an unknown name: the nearest known one, or else all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(choices)}"


def listing(title: str, items: Iterable[str]) -> str:
    """Returns the title with one indented line for each item."""
    return "\n  ".join([title, *items])


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
