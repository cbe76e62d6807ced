"""What the commands share: options made from settings, and an end with a status and no traceback."""

import argparse
import io
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from jaxstream import errors
from jaxstream.errors import UserError

MODEL_HELP = "a run folder, a converted folder or a hub id"
_NONE = "\0"
"""No text that a user can type stands for None."""


def add_settings(
    parser: argparse.ArgumentParser, settings: Any, title: str, prefix: str = ""
) -> Callable[[argparse.Namespace], dict[str, Any]]:
    """Adds an option for each field of a pydantic model. The result reads the given ones from the parsed arguments."""
    from pydantic_settings import CliSettingsSource, SettingsError

    group = parser.add_argument_group(title)

    def add(_: object, *flags: str, **form: Any) -> None:
        """A setting that is None by default is left to the model or the device, so its help shows no default."""
        form["help"] = form["help"].replace(f"(default: {_NONE})", "")
        if form.get("metavar", "").startswith("{"):
            form["choices"] = form["metavar"].strip("{}").split(",")
        elif "metavar" in form:
            form["metavar"] = {"int": "N", "float": "N", "str": "TEXT"}.get(form["metavar"], "A,B")
        if form.get("action") == "append":  # A list that is given twice is replaced, as any other option is.
            form |= {"action": "store", "nargs": 1}
        group.add_argument(*flags, **form)

    source: Any = CliSettingsSource(
        settings,
        root_parser=parser,
        add_argument_method=add,
        cli_prefix=prefix,
        cli_kebab_case=not prefix,  # Dotted options are spelled as the settings of `train` are.
        cli_implicit_flags=True,
        cli_hide_none_type=True,
        cli_parse_none_str=_NONE,
    )

    def read(arguments: argparse.Namespace) -> dict[str, Any]:
        try:
            return source(parsed_args=arguments)()
        except SettingsError as error:
            raise UserError(f"an option is not valid: {error}") from None

    return read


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
