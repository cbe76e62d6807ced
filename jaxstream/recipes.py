"""Makes a config from a recipe or YAML file and the settings that override it, and names its default run folder."""

import contextlib
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic
import yaml

from jaxstream import console, errors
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
_PATHS = re.compile(r"(validation\.)?data|model\.(base|tower|adapter)|(loss|grpo)\.functions\..*")

# What PyTorch, transformers, PEFT and a list of data sets call some of the settings.
_OTHER_NAMES = {
    "data": "dataset train_dataset train_file data_path",
    "run_dir": "output_dir out_dir save_dir",
    "epochs": "num_train_epochs num_epochs max_epochs",
    "steps": "max_steps num_steps",
    "examples_per_step": "batch_size train_batch_size global_batch_size gradient_accumulation_steps",
    "examples_per_device": "per_device_train_batch_size micro_batch_size",
    "recompute": "remat gradient_checkpointing",
    "video.fps": "fps frame_fps frame_rate",
    "video.max_frames": "max_frames max_num_frames num_frames window",
    "model.base": "model model_name model_id model_name_or_path",
    "model.dtype": "bf16 torch_dtype precision",
    "model.lora.rank": "r lora_r lora_rank",
    "model.lora.alpha": "lora_alpha",
    "model.lora.dropout": "lora_dropout",
    "model.lora.targets": "target_modules",
    "optimizer.learning_rate": "lr",
    "optimizer.schedule": "lr_scheduler_type scheduler",
    "optimizer.warmup_share": "warmup_ratio warmup_steps",
    "optimizer.clip_norm": "max_grad_norm",
    "validation.data": "eval_dataset validation_file",
    "validation.every_steps": "eval_steps",
    "loader.workers": "num_workers dataloader_num_workers",
    "checkpoint.every_steps": "save_steps",
    "checkpoint.keep": "save_total_limit",
}
_MEANT = {other: key for key, others in _OTHER_NAMES.items() for other in others.split()}

_MAX_NAME_BYTES = 240  # File systems allow 255, and a hash may follow.


def is_free(key: str) -> bool:
    """Whether a setting leaves the trained weights as they are, so that it may change on resume."""
    return _FREE.fullmatch(key) is not None


def is_path(key: str) -> bool:
    """Whether a setting says where the data, a model or a function is."""
    return _PATHS.fullmatch(key) is not None


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.yaml"))


def towers() -> set[str]:
    """Gives the vision models that the shipped recipes add to a text-only base."""
    return {tower for name in names() if (tower := _read(name, Path(), ()).get("model", {}).get("tower"))}


def load_config(*arguments: str | os.PathLike[str], **keywords: Any) -> Config:
    """`arguments` are an optional recipe or YAML file, then `key=value` settings. `keywords` are settings too."""
    texts = [os.fspath(argument) for argument in arguments]
    # A default run folder has "=" in its name, so the path of its config.yaml looks like a setting.
    is_named = bool(texts) and ("=" not in texts[0] or os.path.exists(texts[0]))  # noqa: PTH110 - Path's may raise
    keywords = _plain(keywords)
    recipe = texts.pop(0) if is_named else str(keywords.pop("recipe", "default"))
    overrides: dict[str, Any] = functools.reduce(_merge, [*map(_parse_setting, texts), keywords], {})
    if not is_named and overrides.get("recipe") in names():
        console.say(
            f"recipe={overrides['recipe']} only labels the run; to use that recipe, give it as the first argument"
        )

    values = _merge(_read(recipe, Path(), ()), overrides)
    stem = recipe if recipe in names() else Path(recipe).stem  # A shipped name may have a dot.
    config = _validate({"recipe": stem} | values, recipe)
    if "run_dir" in values:
        return config
    released = Path("runs", _released_run_name(stem, texts, keywords))
    run_dir = released if os.path.isdir(released) else Path("runs", _run_name(stem, config, overrides))  # noqa: PTH112
    return config.replace(run_dir=run_dir)


def _validate(values: Mapping[str, Any], recipe: str) -> Config:
    try:
        config = Config.model_validate(_merge(Config().model_dump(), values))
    except pydantic.ValidationError as error:
        problems = dict.fromkeys(map(_explain, error.errors()))
        raise UserError(listing(f"bad settings for {recipe}:", problems)) from None
    read = dict(flatten(config.model_dump()))
    for key, text in flatten(values):
        if type(read.get(key)) is int and re.fullmatch(r"[1-9]\d{0,2}\.000", str(text)):
            raise UserError(f"{recipe}: {key}={text}: the point could mark thousands or decimals; leave it out")
    return config


def to_yaml(config: Config) -> str:
    return dump_yaml(config.model_dump(mode="json"))


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _plain(value: Any) -> Any:
    """Turns a keyword's paths, tuples and NumPy values into what YAML would hold."""
    if isinstance(value, Mapping):
        return {key: _plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(member) for member in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _parse_setting(argument: str) -> dict[str, Any]:
    key, equals, text = argument.partition("=")
    if not equals:
        raise UserError(f"{argument}: a setting looks like key=value, and only the first argument names a recipe")
    # Anything else stays text until its setting's type is known, so `run_dir=007` keeps its zeros.
    return {key: parse_yaml(text, argument, key) if _is_yaml(text) else text}


def _is_yaml(text: str) -> bool:
    return text in ("", "null") or text[0] in "[{"


def _read(recipe: str, beside: Path, seen: tuple[Path, ...]) -> dict[str, Any]:
    path = FOLDER / f"{recipe}.yaml" if recipe in names() else beside / recipe
    if not path.exists() and not re.fullmatch(r"\.[A-Za-z]\w*", path.suffix):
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
    """Returns `base` with `changes`, whose keys may be dotted."""
    merged = dict(base)
    for dotted, value in changes.items():
        key, _, rest = str(dotted).partition(".")
        value = {rest: value} if rest else value
        if isinstance(value, Mapping):
            value = _merge(merged[key] if isinstance(merged.get(key), Mapping) else {}, value)
        merged[key] = value
    return merged


def _run_name(recipe: str, config: Config, overrides: Mapping[str, Any]) -> str:
    """Shows each override that changes the result, so a run that moves to other hardware keeps its name.

    It is made from the validated values, so `1e-4` and `0.0001` give one name. A hash follows if anything is left out.
    """
    given = dict(flatten(overrides))
    chosen = {key: x for key, x in sorted(flatten(config.model_dump(mode="json"))) if key in given and not is_free(key)}
    for width in (64, 32, 16, 8):
        parts = [_name_part(key, value, width) for key, value in chosen.items()]
        name = "-".join([recipe, *(text for text, _ in parts)])
        if len(name.encode()) <= _MAX_NAME_BYTES:
            if all(is_exact for _, is_exact in parts):
                return name
            break
    digest = hashlib.sha256(json.dumps([recipe, chosen], sort_keys=True).encode()).hexdigest()[:8]
    return f"{name.encode()[:_MAX_NAME_BYTES].decode(errors='ignore')}-{digest}"


def _name_part(key: str, value: Any, width: int) -> tuple[str, bool]:
    """Returns `key=value` with its texts cut to `width`, and whether that still says all. Numbers are never cut."""
    members = value if isinstance(value, list) else [value]
    has_entries = any(isinstance(member, Mapping) for member in members)
    if has_entries:
        members = [leaf for entry in members for _, leaf in sorted(flatten(entry))]
    whole = [x if isinstance(x, str) else json.dumps(x).removesuffix(".0") for x in members]
    words = [
        text if isinstance(x, int | float) else _shorten(Path(text).name if is_path(key) else text, width)
        for x, text in zip(members, whole, strict=True)
    ]
    short_key = re.sub(r"^(model|optimizer|prompts|loader|video)\.", "", key)  # The rest is unique without these.
    shown_key = _shorten(short_key, width)
    is_exact = words == whole and all(words) and shown_key == short_key and "-" not in key and not has_entries
    return f"{shown_key}={'+'.join(words)}", is_exact


def _shorten(text: str, width: int) -> str:
    """Keeps both ends of a long text, and only the characters that need no quotes in a shell."""
    word = re.sub(r"[^\w.-]+", "_", text)
    return word if len(word) <= width else f"{word[: width // 2]}..{word[2 - width // 2 :]}"


def _released_run_name(recipe: str, arguments: Sequence[str], keywords: Mapping[str, Any]) -> str:
    """Returns the name that release 0.1.0 gave, which spells lists and maps as PyYAML reads them."""
    spelled: dict[str, Any] = {}
    for key, _, text in (argument.partition("=") for argument in arguments):
        value = text
        with contextlib.suppress(ValueError, yaml.YAMLError):
            value = yaml.safe_load(text) if _is_yaml(text) else text
        spelled |= flatten({key: value})
    spelled |= flatten(keywords)
    chosen = [f"{key}={value}" for key, value in sorted(spelled.items()) if not is_free(key)]
    if not chosen:
        return recipe
    words = re.sub(r"[^\w.=-]+", "_", "-".join(chosen))[:60]
    return f"{recipe}-{words}-{hashlib.sha256(repr(chosen).encode()).hexdigest()[:6]}"


def _explain(problem: Mapping[str, Any]) -> str:
    key, value = ".".join(str(part) for part in problem["loc"] if "[" not in str(part)), problem["input"]
    leaf = next(flatten(value, f"{key}."), (key,))[0] if isinstance(value, Mapping) else key
    if problem["type"] == "extra_forbidden" or (leaf != key and leaf.rpartition(".")[2] in _MEANT):
        return f"{leaf}: there is no such setting; {hint(leaf)}"
    if problem["type"] == "model_type":
        return f"{key}={value!r}: this is a group of settings; {hint(key)}"
    message = "should be a list, as in [a,b]" if problem["type"] == "tuple_type" else problem["msg"]
    return f"{key}={value!r}: {message}"


def hint(key: str) -> str:
    """Returns the end of a message about a key that is not a setting."""
    known = dict(flatten(Config().model_dump()))
    last = key.rpartition(".")[2]
    meant = [_MEANT[last]] if last in _MEANT else [name for name in known if f".{name}".endswith(f".{last}")]
    if not meant:
        return suggestion(key, [name for name in known if name.startswith(f"{key}.")] or known)
    group, *inner = meant[0].split(".")
    if errors.spell_as_flags or not inner:
        return f"did you mean {' or '.join(meant)}?"
    nested = "".join(f'{{"{name}": ' for name in inner) + "..." + "}" * len(inner)
    return f"did you mean {' or '.join(meant)}? As a keyword it is {group}={nested}"
