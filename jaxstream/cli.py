"""What all commands share: messages and progress on standard error, and errors without a traceback."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from tqdm import tqdm

from jaxstream.errors import UserError

_silent = False


def silence() -> None:
    """Every host but the first calls this, so that a job logs once."""
    global _silent
    _silent = True


def say(*lines: str) -> None:
    if lines and not _silent:
        tqdm.write("\n".join(lines), file=sys.stderr)


def progress(items: Iterable | None = None, **options: Any) -> tqdm:
    """A progress bar. In a log file it redraws seldom."""
    interval = 0.2 if sys.stderr.isatty() else 15
    return tqdm(items, disable=_silent, mininterval=interval, maxinterval=60, dynamic_ncols=True, **options)


def run(command: Callable[[], int | None]) -> NoReturn:
    """Runs a command and exits with its status."""
    try:
        sys.exit(command())
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        status = error.status
    except BrokenPipeError:
        status = 141
    except OSError as error:
        print(
            f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}",
            file=sys.stderr,
        )
        status = 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        status = 130
    sys.exit(status)
