"""From a recipe or YAML file and `key=value` settings to a config."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic
import yaml

from jaxstream.config import Config
from jaxstream.errors import UserError, listing, suggestion
from jaxstream.files import read_text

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
    overrides = dict(_parse_override(argument) for argument in arguments[named:])
    values = _merge(_read(recipe, Path(), ()), overrides)
    values.setdefault("recipe", Path(recipe).stem)
    values.setdefault("run_dir", _default_run_dir(Path(recipe).stem, overrides))
    defaults = Config().model_dump()
    try:
        return Config.model_validate(_merge(defaults, values))
    except pydantic.ValidationError as error:
        known = dict(flatten(defaults))
        problems = dict.fromkeys(_explain(problem, known) for problem in error.errors())
        raise UserError(listing(f"bad settings for {recipe}:", problems)) from None


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _parse_yaml(text: str, origin: object) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{origin}: {error}") from None


def _parse_override(argument: str) -> tuple[str, Any]:
    key, equals, text = argument.partition("=")
    if not equals:
        raise UserError(f"{argument}: a setting looks like key=value, and only the first argument names a recipe")
    # Anything else stays text until its setting's type is known, so `run_dir=007` keeps its zeros.
    return key, _parse_yaml(text, argument) if text in ("", "null") or text[0] in "[{" else text


def _read(recipe: str, beside: Path, seen: tuple[Path, ...]) -> dict[str, Any]:
    path = FOLDER / f"{recipe}.yaml" if recipe in names() else beside / recipe
    if not path.exists() and not path.suffix:
        raise UserError(f"there is no recipe or file called {recipe}; {suggestion(recipe, names())}")
    if path.is_dir():
        raise UserError(f"{path} is a folder; to resume a run, give its first command again, or its config.yaml")
    if path.resolve() in seen:
        raise UserError(f"{path} extends itself")
    values = _parse_yaml(read_text(path), path)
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


def _default_run_dir(recipe: str, overrides: Mapping[str, Any]) -> Path:
    """Runs that train differently get different folders, and a run moved to other hardware keeps its own."""
    chosen = [f"{key}={value}" for key, value in sorted(flatten(overrides)) if not is_free(key)]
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
