"""How a weight is named: here, and in each layout of Hugging Face files.

Our names are those of checkpoints, such as `decoder.layers.q_proj.weight`. One name covers all layers of a stack.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from jaxstream.config import AdapterNames, Part

TOWER = "tower."
LAYERS = "decoder.layers."
EMBEDDINGS = "decoder.embed_tokens.weight"
LM_HEAD = "lm_head.weight"

_BLOCKS = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj", "out_proj", "q_norm", "k_norm"), "self_attn"),
    **dict.fromkeys(("gate_proj", "up_proj", "down_proj", "fc1", "fc2", "linear_fc1", "linear_fc2"), "mlp"),
}
"""The block of a layer that each projection belongs to. Hugging Face's names include the block, and ours do not."""


def is_stacked(name: str) -> bool:
    return name.startswith((LAYERS, f"{TOWER}layers."))


def part_of(name: str) -> Part | None:
    """Gives the entry of `model.train` that makes this parameter train. The tower is always frozen, and has none."""
    if ".lora_" in name:
        return "lora"
    if name == EMBEDDINGS:
        return "embeddings"
    parts: dict[str, Part] = {"decoder": "decoder", "projector": "projector", "heads": "heads", "lm_head": "lm_head"}
    return parts.get(name.partition(".")[0])


@dataclass(frozen=True)
class WeightNames:
    """One layout of files, as the prefixes that take the place of ours."""

    style: AdapterNames
    decoder: str
    lm_head: str
    vision: Mapping[str, str]
    """The prefixes of the tower and the projector. The first that matches is used, with `{layer}` filled in."""
    projector_modules: str
    """This regular expression finds, in the name of one of the projector's tensors, the module that PEFT saves."""

    def file_name(self, name: str, layer: int | None = None) -> str:
        """Gives these files' name for a parameter, or for one layer of it."""
        if name.startswith("heads."):
            return name.removeprefix("heads.").removesuffix(".weight") + "_head.weight"
        prefixes = {LAYERS: self.decoder + "layers.{layer}.", "decoder.": self.decoder, "lm_head.": self.lm_head}
        ours, theirs = next(item for item in {**prefixes, **self.vision}.items() if name.startswith(item[0]))
        rest = name.removeprefix(ours)
        if is_stacked(name) and (block := _BLOCKS.get(rest.partition(".")[0])):
            rest = f"{block}.{rest}"
        return theirs.replace("{layer}", str(layer)) + rest + (".weight" if ".lora_" in name else "")

    def module_of(self, name: str) -> str:
        """Gives the PyTorch module that PEFT saves a parameter with: a whole projector, or the one just above it."""
        if part_of(name) == "projector":
            return re.findall(self.projector_modules, self.file_name(name))[0]
        return self.file_name(name).split(".")[-2]

    def file_names(self, name: str, shape: tuple[int, ...]) -> list[str]:
        layers = range(shape[0]) if is_stacked(name) else [None]
        return [self.file_name(name, layer) for layer in layers]
