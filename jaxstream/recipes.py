"""From a recipe or YAML file and `key=value` settings to a config."""

import contextlib
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic
import yaml

from jaxstream import console
from jaxstream.config import Config
from jaxstream.errors import UserError, listing, suggestion
from jaxstream.files import read_typed
from jaxstream.yaml_values import dump_yaml, parse_yaml

_PACKAGE = Path(__file__).parent
FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

_FREE = re.compile(
    r"(recipe|run_dir|examples_per_device|recompute|unroll|profile_steps|optimizer\.max_bad_steps"
    r"|(cache|checkpoint|mesh|cluster)\..*|loader\.(?!group_by_length).*"
    r"|validation\.(every_steps|at_start|pictures|shuffled_queries))"
)


def is_free(key: str) -> bool:
    """Whether a setting leaves the trained weights as they are, so that it may change on resume."""
    return _FREE.fullmatch(key) is not None


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.yaml"))


def load_config(*arguments: str) -> Config:
    """`arguments` are an optional recipe or YAML file, then `key=value` settings."""
    named = bool(arguments) and "=" not in arguments[0]
    recipe = arguments[0] if named else "default"
    overrides = _parse_overrides(arguments[named:])
    values = _merge(_read(recipe, Path(), ()), overrides)
    values.setdefault("recipe", Path(recipe).stem)
    values.setdefault("run_dir", _default_run_dir(Path(recipe).stem, arguments[named:]))
    defaults = Config().model_dump()
    try:
        config = Config.model_validate(_merge(defaults, values))
    except pydantic.ValidationError as error:
        known = dict(flatten(defaults))
        problems = dict.fromkeys(_explain(problem, known) for problem in error.errors())
        raise UserError(listing(f"bad settings for {recipe}:", problems)) from None
    _check_counts(values, config, recipe)
    return config


def _check_counts(values: Mapping[str, Any], config: Config, recipe: str) -> None:
    read = dict(flatten(config.model_dump()))
    for key, text in flatten(values):
        if type(read.get(key)) is int and re.fullmatch(r"[1-9]\d{0,2}\.000", str(text)):
            raise UserError(f"{recipe}: {key}={text}: the point could mark thousands or decimals; leave it out")


def to_yaml(config: Config) -> str:
    return dump_yaml(config.model_dump(mode="json"))


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _parse_overrides(arguments: Sequence[str]) -> dict[str, Any]:
    """As with any command's options, the last value of a setting counts."""
    overrides: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals:
            raise UserError(f"{argument}: a setting looks like key=value, and only the first argument names a recipe")
        # Anything else stays text until its setting's type is known, so `run_dir=007` keeps its zeros.
        change = _merge({}, {key: parse_yaml(text, argument, key) if _is_yaml(text) else text})
        before = dict(flatten(overrides))
        for name, value in flatten(change):
            if before.get(name, value) != value:
                console.say(f"{name} is given twice; the later value counts")
        overrides = _merge(overrides, change)
    return overrides


def _is_yaml(text: str) -> bool:
    return text in ("", "null") or text[0] in "[{"


def _read(recipe: str, beside: Path, seen: tuple[Path, ...]) -> dict[str, Any]:
    path = FOLDER / f"{recipe}.yaml" if recipe in names() else beside / recipe
    if not path.exists() and not path.suffix:
        raise UserError(f"there is no recipe or file called {recipe}; {suggestion(recipe, names())}")
    if path.is_dir():
        raise UserError(f"{path} is a folder; to resume a run, give its first command again, or its config.yaml")
    if path.resolve() in seen:
        raise UserError(f"{path} extends itself")
    values = parse_yaml(read_typed(path), path)
    if values is None:
        raise UserError(f"{path} is empty")
    if not isinstance(values, dict):
        raise UserError(f"{path} should hold `key: value` settings; for a list of data sets use data={path}")
    parent = values.pop("extends", None)
    return _merge(_read(str(parent), path.parent, (*seen, path.resolve())) if parent else {}, values)


def _merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes`, whose keys may be dotted."""
    merged = dict(base)
    for dotted, value in changes.items():
        key, _, rest = str(dotted).partition(".")
        value = {rest: value} if rest else value
        if isinstance(value, Mapping):
            value = _merge(merged[key] if isinstance(merged.get(key), Mapping) else {}, value)
        merged[key] = value
    return merged


def _default_run_dir(recipe: str, arguments: Sequence[str]) -> Path:
    """Runs that train differently get different folders, and a run moved to other hardware keeps its own."""
    spelled: dict[str, Any] = {}
    for key, _, text in (argument.partition("=") for argument in arguments):
        value = text
        # Stored runs are found by this name, which spells lists and maps as PyYAML reads them.
        with contextlib.suppress(ValueError, yaml.YAMLError):
            value = yaml.safe_load(text) if _is_yaml(text) else text
        spelled |= flatten({key: value})
    chosen = [f"{key}={value}" for key, value in sorted(spelled.items()) if not is_free(key)]
    if not chosen:
        return Path("runs", recipe)
    words = re.sub(r"[^\w.=-]+", "_", "-".join(chosen))[:60]
    return Path("runs", f"{recipe}-{words}-{hashlib.sha256(repr(chosen).encode()).hexdigest()[:6]}")


def _explain(problem: Mapping[str, Any], known: Mapping[str, Any]) -> str:
    key = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
    if problem["type"] == "extra_forbidden":
        if isinstance(problem["input"], Mapping):
            key = next(flatten(problem["input"], f"{key}."), (key,))[0]
        same_ending = [name for name in known if name.endswith(f".{key.rpartition('.')[2]}")]
        hint = f"did you mean {' or '.join(same_ending)}?" if same_ending else suggestion(key, known)
        return f"{key}: there is no such setting; {hint}"
    message = "should be a list, as in [a,b]" if problem["type"] == "tuple_type" else problem["msg"]
    return f"{key}={problem['input']!r}: {message}"
