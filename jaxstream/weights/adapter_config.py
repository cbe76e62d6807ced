"""PEFT's adapter_config.json, in both directions."""

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from jaxstream.config import Lora, validated
from jaxstream.errors import UserError
from jaxstream.files import read_object
from jaxstream.model.lora import PROJECTIONS
from jaxstream.model.spec import require
from jaxstream.model.weight_names import WeightNames

FILE = "adapter_config.json"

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
# The other ways to start, such as PiSSA, also alter the base's weights each time PEFT loads the adapter.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora")


def read(folder: Path) -> dict[str, Any]:
    path = folder / FILE
    config = read_object(path)
    require(config, path, peft_type=("LORA",), bias=("none",), init_lora_weights=_PLAIN_STARTS)
    for key in _UNIMPLEMENTED:
        if config.get(key):
            raise UserError(f"{path}: {key} = {config[key]!r} is not implemented; only plain LoRA is")
    if config.get("layers_to_transform") not in (None, []):
        raise UserError(f"{path}: layers_to_transform is not implemented; LoRA must be on every layer")
    return config


def _module(layout: WeightNames, projection: str, layer: int) -> str:
    return layout.file_name(f"decoder.layers.{projection}.weight", layer).removesuffix(".weight")


def _matches(pattern: str | Collection[str] | None, module: str) -> bool:
    """As PEFT reads it: a regular expression for the whole name, or a list of endings."""
    if isinstance(pattern, str):
        return re.fullmatch(pattern, module) is not None
    return any(f".{module}".endswith(f".{ending}") for ending in pattern or ())


def lora_of(config: Mapping[str, Any], layout: WeightNames, path: Path) -> Lora:
    def is_target(module: str) -> bool:
        return _matches(config.get("target_modules"), module) and not _matches(config.get("exclude_modules"), module)

    try:
        targets = [projection for projection in PROJECTIONS if is_target(_module(layout, projection, 0))]
    except (re.error, TypeError) as error:
        raise UserError(f"{path}: target_modules or exclude_modules is not valid: {error}") from None
    if not targets:
        raise UserError(
            f"{path}: target_modules = {config.get('target_modules')!r} names no projection of the "
            f"decoder's first layer, such as {_module(layout, 'q_proj', 0)}"
        )
    fields = {"rank": config.get("r", 8), "alpha": config.get("lora_alpha", 8), "targets": targets}
    lora = validated(Lora, fields | {"dropout": config.get("lora_dropout", 0)}, path)
    if config.get("use_rslora"):  # its scale is alpha / √rank
        return lora.model_copy(update={"alpha": lora.alpha * math.sqrt(lora.rank)})
    return lora


def of_lora(lora: Lora, layout: WeightNames, base: str, whole_modules: Collection[str]) -> dict[str, Any]:
    """Only keys that old releases of PEFT know too, since those refuse any other."""
    return {
        "peft_type": "LORA",
        "base_model_name_or_path": base,
        "inference_mode": True,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if float(lora.alpha).is_integer() else lora.alpha,
        "lora_dropout": lora.dropout,
        "bias": "none",
        # A list of endings would match the tower's projections too.
        "target_modules": rf"{re.escape(layout.decoder)}layers\.\d+\.\w+\.({'|'.join(lora.targets)})",
        "modules_to_save": sorted(whole_modules) or None,
    }
