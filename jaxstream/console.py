"""Messages and progress bars, on standard error."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_silent = False


def silence() -> None:
    """Every host but the first calls this, so that a job logs once."""
    global _silent
    _silent = True


def say(*lines: str) -> None:
    if lines and not _silent:
        tqdm.write("\n".join(lines), file=sys.stderr)


def progress(items: Iterable | None = None, **options: Any) -> tqdm:
    """Returns a progress bar. In a log file it redraws seldom."""
    interval = 0.2 if sys.stderr.isatty() else 15
    return tqdm(items, disable=_silent, mininterval=interval, maxinterval=60, dynamic_ncols=True, **options)
