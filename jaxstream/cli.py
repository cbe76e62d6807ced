"""How every command ends: with its status, and an error without a traceback."""

import io
import sys
from collections.abc import Callable
from typing import NoReturn

from jaxstream import errors
from jaxstream.errors import UserError


def run(command: Callable[[], int | None]) -> NoReturn:
    """Runs a command and exits with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    errors.spell_as_flags = True
    try:
        sys.exit(command())
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        status = error.status
    except BrokenPipeError:
        status = 141
    except OSError as error:
        print(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        status = 130
    finally:
        errors.spell_as_flags = False
    sys.exit(status)
