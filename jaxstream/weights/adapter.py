"""Puts a PEFT adapter on its base."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxstream.config import AHA_SCORE, HeadKind, Usage
from jaxstream.errors import UserError, listing
from jaxstream.files import expanded, read_object
from jaxstream.model.network import parameter_shapes
from jaxstream.model.weight_names import EMBEDDINGS, LM_HEAD, WeightNames, part_of
from jaxstream.weights import adapter_config
from jaxstream.weights.adapter_files import open_tensors
from jaxstream.weights.base import open_base, sample_of
from jaxstream.weights.description import Description, read_description
from jaxstream.weights.hub import is_hub_id
from jaxstream.weights.names import from_files
from jaxstream.weights.source import ModelSource
from jaxstream.weights.tensors import LazyTensor

AHA_USAGE = Usage(fps=1, layout="per-frame", trigger="total", threshold=2).model_copy(update=AHA_SCORE)
"""Its relevance head learned from one stream turn a frame, at 1 fps. The trigger is that of YouCook2."""
MMDUET_USAGE = Usage(fps=2, layout="shared", trigger_heads=("informative", "relevance"), threshold=0.5)
"""The rate and trigger of MAGQA."""


def is_adapter(folder: Path) -> bool:
    return (folder / adapter_config.FILE).exists()


def named_base(folder: Path) -> tuple[str, str | None]:
    """The base and the tower that the adapter says it is for."""
    config = adapter_config.read(folder)
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    own_base = f"model.base=BASE to train, or `jaxstream convert BASE DEST --adapter {folder}`"
    if not isinstance(base, str) or not (is_hub_id(base) or (base and expanded(base).is_dir())):
        raise UserError(
            f"{folder / adapter_config.FILE}: base_model_name_or_path = {base!r} is neither a folder nor a "
            f"hub id. Name the base yourself: {own_base}"
        )
    if is_hub_id(base) and revision not in (None, "main"):
        raise UserError(
            f"{folder / adapter_config.FILE}: revision = {revision!r} asks for other weights than the newest. Fetch "
            f"them with `hf download {base} --revision {revision} --local-dir BASE`, and name that folder: {own_base}"
        )
    described = read_description(folder)
    return base, described.origin.tower if described else None


def with_adapter(base: ModelSource, folder: Path, *, whole: bool = True) -> ModelSource:
    """Without `whole` only PEFT's two files are read, as they were when a run of format 1 started."""
    config, described = adapter_config.read(folder), read_description(folder)
    if base.spec.lora:
        raise UserError(f"{folder} cannot go on a model that already holds an adapter; use {base.origin.base}")
    # An export of ours has all its tensors in one file, and a folder may also be its adapter's base.
    is_foreign = not described and not (base.companions and base.companions.resolve() == folder.resolve())
    files, paths = open_tensors(folder, beside=whole and is_foreign)
    newline = files.pop("model.image_newline", None)  # video does not use it
    known = base.tokenizer.size
    if whole:
        base = _as_trained(base, folder)
    layout = _layout_of(files, base.spec.adapter_names)
    heads = described.spec.heads if described else _published_heads(files, config)
    lora = adapter_config.lora_of(config, layout, folder / adapter_config.FILE)
    update: dict[str, Any] = {"lora": lora, "heads": heads or base.spec.heads}
    if heads and not base.spec.tower:
        raise UserError(f"{folder} scores frames, and {base.origin.base} has no vision tower; name one")
    fitted = _fit_vocabulary(base, files, layout, bool(config.get("ensure_weight_tying")))
    spec = (fitted.spec.with_options_of(described.spec) if described else fitted.spec).replace(**update)
    if base.tokenizer.size > max(spec.decoder.vocab_size, known):
        raise UserError(
            f"{folder}: its tokenizer has {base.tokenizer.size:,} tokens, and the embeddings have only "
            f"{spec.decoder.vocab_size:,} rows; save the adapter with embed_tokens and lm_head in modules_to_save"
        )

    def is_held(name: str) -> bool:
        if name not in fitted.tensors or (heads and part_of(name) == "heads"):
            return True
        if described and name in described.origin.changed:
            return True
        if part_of(name) == "projector":  # PEFT saves a module whole
            return any(layout.file_name(key) in files for key in fitted.tensors if part_of(key) == "projector")
        return name in (LM_HEAD, EMBEDDINGS) and layout.file_name(name) in files

    shapes = {name: shape for name, shape in parameter_shapes(spec).items() if is_held(name)}
    held = from_files(files, shapes, layout, f"{' with '.join(map(str, paths))}, as an adapter for {base.origin.base}")
    _check_same_base(base, config, described, folder)
    origin = fitted.origin.with_changed(
        *held,
        names=layout.style,
        training=described.origin.training if described else None,
    )
    # The adapter changes what the base's own heads read, so a calibration of the base no longer holds.
    usage = described.usage if described else _published_usage(dict(heads)) if heads else base.usage.uncalibrated()
    tensors, additions = {**fitted.tensors, **held}, (*base.additions, folder)
    if newline:
        fitted = replace(fitted, unused={**fitted.unused, "image_newline": newline})
    return replace(fitted, spec=spec, tensors=tensors, usage=usage, origin=origin, history=folder, additions=additions)


def _as_trained(base: ModelSource, folder: Path) -> ModelSource:
    """The base with the tokenizer and the config.json that were saved beside the adapter, as LLaVA loads it."""
    base, path = replace(base, tokenizer=base.tokenizer.adapted(folder)), folder / "config.json"
    if not path.exists():
        return base
    spec = base.spec.with_adapter_config(read_object(path), path)
    own, given = spec.decoder.to_config(), base.spec.decoder.to_config()
    if differing := [f"{key} is {own[key]}, and the base's is {given[key]}" for key in own if own[key] != given[key]]:
        title = f"{path} describes another decoder than {base.origin.base}; use the base that it was trained on:"
        raise UserError(listing(title, differing))
    return replace(base, spec=spec)


def _layout_of(files: Mapping[str, LazyTensor], ways: Sequence[WeightNames]) -> WeightNames:
    return next((way for way in ways if any(key.startswith(f"{way.decoder}layers.") for key in files)), ways[0])


def _published_heads(files: Mapping[str, LazyTensor], config: Mapping[str, Any]) -> tuple[tuple[str, HeadKind], ...]:
    """Aha's heads or MMDuet's, or none for an adapter that was never meant to score frames."""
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


def _published_usage(heads: Mapping[str, HeadKind]) -> Usage:
    usage = MMDUET_USAGE if heads["relevance"] == "softmax" else AHA_USAGE
    usage = usage.model_copy(update={"heads": tuple(heads)})
    return usage if "uncertainty" in heads else usage.with_plain_score()


def _fit_vocabulary(
    base: ModelSource, files: Mapping[str, LazyTensor], layout: WeightNames, keep_tied: bool
) -> ModelSource:
    """Unties and resizes the base's embeddings as the adapter's own `lm_head` or embeddings need."""
    decoder, tensors = base.spec.decoder, dict(base.tensors)
    own = {name: files[key] for name in (EMBEDDINGS, LM_HEAD) if (key := layout.file_name(name)) in files}
    # PEFT trains a copy of a module, so the other half of a tied pair keeps the base's values.
    if decoder.tied and (LM_HEAD in own or (own and not keep_tied)):
        decoder, tensors[LM_HEAD] = decoder.model_copy(update={"tied": False}), tensors[EMBEDDINGS]
    rows = min((tensor.shape[0] for tensor in own.values() if tensor.shape), default=0)
    if own and len(own) == (1 if decoder.tied else 2) and rows >= base.tokenizer.size:  # perhaps resized for new tokens
        decoder = decoder.model_copy(update={"vocab_size": rows})
    # The transformers layout pads the vocabulary with rows that no token uses.
    elif base.origin.names == "transformers" and base.tokenizer.size <= rows < decoder.vocab_size:
        decoder = decoder.model_copy(update={"vocab_size": rows})
        tensors |= {name: tensors[name].first_rows(rows) for name in (EMBEDDINGS, LM_HEAD) if name in tensors}
    return replace(base, spec=base.spec.model_copy(update={"decoder": decoder}), tensors=tensors)


def _check_same_base(base: ModelSource, config: Mapping[str, Any], described: Description | None, folder: Path) -> None:
    """Shapes cannot tell two bases of one size apart, so compare weights where we can, and else hub names."""
    wanted, given = str(config.get("base_model_name_or_path") or ""), base.origin.base
    sample = described.origin.sample if described else _sample_in(wanted)
    if sample and base.origin.sample:
        same = np.allclose(sample, sample_of(base.tensors), rtol=0.01, atol=1e-6)
    elif is_hub_id(wanted) and is_hub_id(given):
        # A model keeps its name when it is mirrored, or ported to the transformers layout.
        same = len({Path(name).name.lower().removesuffix("-hf") for name in (wanted, given)}) == 1
    else:
        return
    if not same:
        raise UserError(f"{folder} is an adapter for another base: it was trained on {wanted}, not on {given}")


def _sample_in(place: str) -> tuple[float, ...]:
    try:
        return open_base(place, whole=False).origin.sample if place and Path(place).is_dir() else ()
    except UserError:  # whatever is there now says nothing about the base that was given
        return ()
