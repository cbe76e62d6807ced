"""Python functions that a config names, as `module:function` or `path/to/file.py:function`."""

import functools
import pkgutil
import runpy
from collections.abc import Callable
from typing import Any

from jaxstream.errors import UserError


@functools.cache
def load_function(reference: str, setting: str) -> Callable[..., Any]:
    """Only the user's own config reaches here. Nothing stored with a model names code to run."""
    place, _, name = reference.rpartition(":")
    try:
        function = runpy.run_path(place)[name] if place.endswith(".py") else pkgutil.resolve_name(reference)
    except (OSError, ImportError, AttributeError, KeyError, ValueError) as error:
        raise UserError(f"{setting}: cannot load {reference}: {type(error).__name__}: {error}") from None
    if not callable(function):
        raise UserError(f"{setting}: {reference} is not a function")
    return function
