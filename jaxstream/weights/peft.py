"""PEFT adapters: puts one on its base, and writes all that a model holds beyond its base as one."""

import math
import re
import shlex
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxstream.config import AHA_SCORE, HeadKind, Lora, Usage, validated
from jaxstream.errors import UserError, listing, option
from jaxstream.files import expanded, read_object, write_json
from jaxstream.model.lora import PROJECTIONS
from jaxstream.model.network import parameter_shapes
from jaxstream.model.spec import HubConfig, require
from jaxstream.model.weight_names import EMBEDDINGS, LM_HEAD, WeightNames, part_of
from jaxstream.weights import hf, score
from jaxstream.weights.formats import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG
from jaxstream.weights.hub import is_hub_id
from jaxstream.weights.source import Description, ModelSource
from jaxstream.weights.tensors import (
    LazyTensor,
    Tensors,
    from_files,
    no_safetensors,
    open_safetensors,
    to_files,
    write_safetensors,
)

AHA_USAGE = Usage(fps=1, layout="per-frame", trigger="total", threshold=2).replace(**AHA_SCORE)
"""Its relevance head learned from one stream turn a frame, at 1 fps. The trigger is that of YouCook2."""
MMDUET_USAGE = Usage(fps=2, layout="shared", trigger_heads=("informative", "relevance"), threshold=0.5)
"""The rate and the trigger are those of MAGQA."""

# Each of these changes what the adapter computes unless it is empty or false.
_UNIMPLEMENTED = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "lora_bias",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
)
# The other initialisations, such as PiSSA, also alter the base's weights each time PEFT loads the adapter.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "nora")
_PREFIX = "base_model.model."
_OLD_HEADS = {"response_head": "informative_head", "related_head": "relevance_head"}
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_TRAINER_STATE = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state|random_states|sampler|.*_fsdp")
_AS_SAFETENSORS = (
    "import sys, torch, safetensors.torch as s; weights = torch.load(sys.argv[1], 'cpu', weights_only=True); "
    "s.save_file({name: x.contiguous().clone() for name, x in weights.items()}, sys.argv[2])"
)


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists()


def read_config(folder: Path) -> HubConfig:
    """Refuses every variant but plain LoRA and rsLoRA."""
    path = folder / ADAPTER_CONFIG
    config = read_object(path)
    require(config, path, peft_type=("LORA",), bias=("none",), init_lora_weights=_PLAIN_INITS)
    for key in _UNIMPLEMENTED:
        if config.get(key):
            raise UserError(f"{path}: {key} = {config[key]!r} is not implemented; only plain LoRA is")
    if config.get("layers_to_transform") not in (None, []):
        raise UserError(f"{path}: layers_to_transform is not implemented; LoRA must be on every layer")
    return config


def named_base(folder: Path) -> tuple[str, str | None]:
    """Gives the base and the tower that the adapter says it is for."""
    config, path = read_config(folder), folder / ADAPTER_CONFIG
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    how = f"model.base=BASE to train, or convert BASE with {option('adapter', folder)}"
    if not isinstance(base, str) or not (is_hub_id(base) or (base and expanded(base).is_dir())):
        raise UserError(f"{path}: base_model_name_or_path = {base!r} is neither a folder nor a hub id. Name one: {how}")
    if is_hub_id(base) and revision not in (None, "main"):
        raise UserError(
            f"{path}: revision = {revision!r} asks for other weights than the newest. Fetch them with "
            f"`hf download {base} --revision {revision} --local-dir BASE`, and name that folder: {how}"
        )
    described = Description.find(folder)
    return base, described.origin.tower if described else None


def with_adapter(base: ModelSource, folder: Path, *, whole: bool = True) -> ModelSource:
    """Without `whole` only PEFT's two files are read, as they were when a run of format 1 started."""
    config, described = read_config(folder), Description.find(folder)
    if base.spec.lora:
        raise UserError(f"{folder} cannot go on a model that already holds an adapter; use {base.origin.base}")
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise no_safetensors(folder, ADAPTER_WEIGHTS)
    paths = [folder / ADAPTER_WEIGHTS]
    # An export of ours has all its tensors in one file, and a folder may also be its adapter's base.
    if whole and not described and not (base.base_folder and base.base_folder.resolve() == folder.resolve()):
        paths += _files_beside(folder)
    files = _open_tensors(paths)
    unused = {stored: files.pop(name) for name, stored in base.spec.unused_in_adapters.items() if name in files}
    ways = base.spec.adapter_names
    names = next((way for way in ways if any(key.startswith(f"{way.decoder}layers.") for key in files)), ways[0])

    rows, spare = base.spec.decoder.vocab_size, hf.placeholder_rows(base)
    for key in files.keys() & map(names.file_name, (EMBEDDINGS, LM_HEAD)):
        if spare and files[key].shape[:1] == (rows + spare,):
            files[key] = files[key].first_rows(rows)
    source = _as_trained(base, folder) if whole else base
    source = _fit_vocabulary(source, files, names, bool(config.get("ensure_weight_tying")))
    heads = described.spec.heads if described else _published_heads(files, config)
    spec = source.spec.with_options_of(described.spec) if described else source.spec
    spec = spec.replace(lora=_lora_of(config, names, folder / ADAPTER_CONFIG), heads=heads or spec.heads)
    if heads and not spec.tower:
        raise UserError(f"{folder} scores frames, and {base.origin.base} has no vision tower; name one")
    if source.tokenizer.size > max(spec.decoder.vocab_size, base.tokenizer.size):
        raise UserError(
            f"{folder}: its tokenizer has {source.tokenizer.size:,} tokens, and the embeddings have only "
            f"{spec.decoder.vocab_size:,} rows; save the adapter with embed_tokens and lm_head in modules_to_save"
        )

    def is_in_adapter(name: str) -> bool:
        if name not in source.tensors or (heads and part_of(name) == "heads"):
            return True
        if described and name in described.origin.changed:
            return True
        if part_of(name) == "projector":  # PEFT saves a module whole.
            projector = (key for key in source.tensors if part_of(key) == "projector")
            return any(
                names.file_name(key) in files for key in projector if names.module_of(key) == names.module_of(name)
            )
        return name in (LM_HEAD, EMBEDDINGS) and names.file_name(name) in files

    shapes = {name: shape for name, shape in parameter_shapes(spec).items() if is_in_adapter(name)}
    own = from_files(files, shapes, names, f"{' with '.join(map(str, paths))}, as an adapter for {base.origin.base}")
    _check_same_base(base, config, described, folder)
    return replace(
        source,
        spec=spec,
        tensors={**source.tensors, **own},
        unused={**source.unused, **unused},
        usage=described.usage if described else _published_usage(dict(heads), base),
        origin=base.origin.with_changed(*own, names=names.style, training=described and described.origin.training),
        history=folder,
        additions=(*base.additions, folder),
    )


def _files_beside(folder: Path) -> list[Path]:
    """Finds the weights that a trainer saved beside PEFT's, such as a projector in non_lora_trainables.bin."""
    paths = [path for path in sorted(folder.iterdir()) if not _TRAINER_STATE.match(path.name) and path.name[0] != "."]
    for path in paths:
        if path.suffix in _PICKLES and not (safe := path.with_suffix(".safetensors")).exists():
            command = f'python -c "{_AS_SAFETENSORS}" {shlex.join([str(path), str(safe)])}'
            raise UserError(
                f"{path} is a pickle, which can run code and is never read. If it holds no weights of this adapter, "
                f"move it out of the folder. If it does, and you trust it, save them as safetensors:\n  {command}"
            )
    return [path for path in paths if path.suffix == ".safetensors" and path.name != ADAPTER_WEIGHTS]


def _open_tensors(paths: list[Path]) -> dict[str, LazyTensor]:
    """Gives the tensors by their module names, with today's names for the heads."""
    files: dict[str, LazyTensor] = {}
    for path in paths:
        for key, tensor in open_safetensors(path).items():
            module, dot, rest = key.removeprefix(_PREFIX).partition(".")
            name = _OLD_HEADS.get(module, module) + dot + rest
            if name in files:
                raise UserError(f"{path}: the adapter has {name} twice, once as {key}")
            files[name] = tensor
    return files


def _matches(pattern: str | Collection[str] | None, module: str) -> bool:
    """PEFT takes a regular expression for the whole name, or a list of endings."""
    if isinstance(pattern, str):
        return re.fullmatch(pattern, module) is not None
    return any(f".{module}".endswith(f".{ending}") for ending in pattern or ())


def _lora_of(config: HubConfig, names: WeightNames, path: Path) -> Lora:
    modules = {x: names.file_name(f"decoder.layers.{x}.weight", 0).removesuffix(".weight") for x in PROJECTIONS}
    included, excluded = config.get("target_modules"), config.get("exclude_modules")
    try:
        targets = [x for x in PROJECTIONS if _matches(included, modules[x]) and not _matches(excluded, modules[x])]
    except (re.error, TypeError) as error:
        raise UserError(f"{path}: target_modules or exclude_modules is not valid: {error}") from None
    if not targets:
        raise UserError(
            f"{path}: target_modules = {included!r} names no projection of the decoder's first layer, "
            f"such as {modules['q_proj']}"
        )
    fields = {"rank": config.get("r", 8), "alpha": config.get("lora_alpha", 8), "targets": targets}
    lora = validated(Lora, fields | {"dropout": config.get("lora_dropout", 0)}, path)
    # The scale of rsLoRA is alpha / √rank.
    return lora.replace(alpha=lora.alpha * math.sqrt(lora.rank)) if config.get("use_rslora") else lora


def _as_trained(base: ModelSource, folder: Path) -> ModelSource:
    """Gives the base the tokenizer and the config.json that the adapter's trainer saved beside it."""
    path = folder / CONFIG
    spec = base.spec.with_adapter_config(read_object(path), path) if path.exists() else base.spec
    own, given = spec.decoder.to_config(), base.spec.decoder.to_config()
    if differing := [f"{key} is {own[key]}, and the base's is {given[key]}" for key in own if own[key] != given[key]]:
        title = f"{path} describes another decoder than {base.origin.base}; use the base that it was trained on:"
        raise UserError(listing(title, differing))
    return replace(base, spec=spec, tokenizer=base.tokenizer.adapted(folder))


def _fit_vocabulary(base: ModelSource, files: Tensors, names: WeightNames, keep_tied: bool) -> ModelSource:
    """Unties and resizes the base's embeddings as the adapter's own `lm_head` or embeddings need."""
    own = {name: files[key] for name in (EMBEDDINGS, LM_HEAD) if (key := names.file_name(name)) in files}
    # PEFT trains a copy of a module, so the other half of a tied pair keeps the base's values.
    if base.spec.decoder.tied and (LM_HEAD in own or (own and not keep_tied)):
        base = base.untied()
    rows = min((tensor.shape[0] for tensor in own.values() if tensor.shape), default=0)
    kept = [name for name in (EMBEDDINGS, LM_HEAD) if name in base.tensors and name not in own]
    # An adapter that replaces both may have been resized for new tokens. Otherwise it may only drop the padding
    # that the transformers layout adds to the vocabulary, which no token uses.
    drops_padding = base.origin.names == "transformers" and rows < base.spec.decoder.vocab_size
    if rows < base.tokenizer.size or (kept and not drops_padding):
        return base
    return base.with_vocab_size(rows)


def _published_heads(files: Tensors, config: HubConfig) -> tuple[tuple[str, HeadKind], ...]:
    """Gives Aha's heads or MMDuet's, or none for an adapter that was never meant to score frames."""
    named = [*files, *map(str, config.get("modules_to_save") or ())]
    if not any(re.match(r"(informative|relevance|uncertainty|response|related)_head", name) for name in named):
        return ()
    relevance = files.get("relevance_head.weight")
    heads: dict[str, HeadKind] = {
        "informative": "softmax",
        "relevance": "softmax" if relevance and relevance.shape[:1] == (2,) else "sigmoid",
    }
    if "uncertainty_head.weight" in files:
        heads["uncertainty"] = "log_variance"
    return tuple(heads.items())


def _published_usage(heads: dict[str, HeadKind], base: ModelSource) -> Usage:
    if not heads:  # The adapter changes what the base's own heads read, so a calibration of the base no longer holds.
        return base.usage.uncalibrated()
    usage = (MMDUET_USAGE if heads["relevance"] == "softmax" else AHA_USAGE).replace(heads=tuple(heads))
    usage = usage.replace(system=base.spec.template.default_system)
    return usage if "uncertainty" in heads else usage.with_plain_score()


def _check_same_base(base: ModelSource, config: HubConfig, described: Description | None, folder: Path) -> None:
    """Shapes cannot tell two bases of one size apart, so this compares weights where it can, and else hub names."""
    wanted, given = str(config.get("base_model_name_or_path") or ""), base.origin.base
    sample = described.origin.sample if described else ()
    if not described and wanted and Path(wanted).is_dir():
        with suppress(UserError):  # Whatever else is there now says nothing about the base that was given.
            sample = hf.open_base(wanted, whole=False).origin.sample
    if sample and base.origin.sample:
        same = np.allclose(sample, hf.sample_of(base.tensors), rtol=0.01, atol=1e-6)
    elif is_hub_id(wanted) and is_hub_id(given):
        # A model keeps its name when it is mirrored, or ported to the transformers layout.
        same = len({Path(name).name.lower().removesuffix("-hf") for name in (wanted, given)}) == 1
    else:
        return
    if not same:
        raise UserError(f"{folder} is an adapter for another base: it was trained on {wanted}, not on {given}")


def _as_adapter(model: ModelSource) -> tuple[ModelSource, Lora, WeightNames]:
    """Gives the same function in a form that PEFT can load, with its LoRA settings and its module names."""
    changed = model.origin.changed
    if not changed:
        raise UserError(f"{model.origin.base} is a base with nothing trained on it; give a run, or {option('adapter')}")
    if any(part_of(name) == "decoder" for name in changed):
        raise UserError(
            "this model's whole decoder was trained (model.train had decoder), and a LoRA adapter cannot "
            f"hold that; use {option('to', 'hf')}"
        )
    # PEFT replaces each half of a tied pair apart.
    source = model.untied() if model.spec.decoder.tied and EMBEDDINGS in changed else model
    # PEFT refuses an adapter that targets nothing, so a model without LoRA gets one that is zero.
    lora = model.spec.lora or Lora(rank=1, alpha=1, dropout=0, targets=("q_proj",))
    spec, tensors = source.spec.replace(lora=lora), dict(source.tensors)
    if not model.spec.lora:
        shapes = parameter_shapes(spec).items()
        tensors |= {name: LazyTensor.of(np.zeros(shape, np.float32)) for name, shape in shapes if name not in tensors}
    origin = model.origin.with_changed(*tensors.keys() - model.tensors.keys())
    if not (names := next((names for names in spec.adapter_names if names.style == origin.names), None)):
        raise UserError(f"{option('names', origin.names)}: {origin.base} has no such layout; leave the option out")
    return replace(source, spec=spec, tensors=tensors, origin=origin), lora, names


def tensors_of(source: ModelSource) -> Tensors:
    source, _, names = _as_adapter(source)
    source = source.with_vocab_size(source.spec.decoder.vocab_size + hf.placeholder_rows(source))
    return to_files({name: source.tensors[name] for name in source.origin.changed}, names)


def write(source: ModelSource, tensors: Tensors, folder: Path) -> None:
    source, lora, names = _as_adapter(source)
    write_safetensors(folder / ADAPTER_WEIGHTS, {_PREFIX + name: x for name, x in tensors.items()}, checksummed=True)
    hf.write_prompt_files(source, folder)
    source.description("peft").write(folder)
    score.write(source, "peft", hf.config_of(source), folder)
    saved = {names.module_of(name) for name in source.origin.changed if part_of(name) != "lora"}
    # These are only keys that old releases of PEFT know too, since those refuse any other.
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": source.origin.base,
        "inference_mode": True,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if float(lora.alpha).is_integer() else lora.alpha,
        "lora_dropout": lora.dropout,
        "bias": "none",
        # A list of endings would match the tower's projections too.
        "target_modules": rf"{re.escape(names.decoder)}layers\.\d+\.\w+\.({'|'.join(lora.targets)})",
        "modules_to_save": sorted(saved) or None,
    }
    write_json(folder / ADAPTER_CONFIG, config)
