"""The one table between our parameter names and Hugging Face's, for both directions."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from jaxstream.config import Part
from jaxstream.errors import UserError, listing
from jaxstream.model.layers import Shape
from jaxstream.model.network import is_stacked
from jaxstream.model.spec import ModelSpec
from jaxstream.weights.tensors import LazyTensor

EMBEDDINGS = "decoder.embed_tokens.weight"
LM_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class WeightNames:
    """Where a family of files keeps each part."""

    decoder: str
    lm_head: str
    tower: str
    projector: tuple[str, str]

    def file_name(self, name: str, layer: int | None = None) -> str:
        """What these files call parameter `name`, or its slice for one layer."""
        module, _, leaf = name.rpartition(".")
        leaf += ".weight" if leaf.startswith("lora_") else ""
        match module.split("."):
            case ["lm_head"]:
                path = self.lm_head
            case ["heads", head]:
                path = f"{head}_head"
            case ["projector", linear]:
                path = self.projector[linear == "linear_2"]
            case ["decoder", "layers", inner]:
                path = f"{self.decoder}layers.{layer}.{_BLOCKS.get(inner, '')}{inner}"
            case ["decoder", outer]:
                path = self.decoder + outer
            case ["tower", "layers", inner]:
                path = f"{self.tower}encoder.layers.{layer}.{_BLOCKS.get(inner, '')}{inner}"
            case ["tower", embedding]:
                path = f"{self.tower}embeddings.{embedding}"
        return f"{path}.{leaf}"

    def file_names(self, name: str, shape: Shape) -> list[str]:
        layers = range(shape[0]) if is_stacked(name) else [None]
        return [self.file_name(name, layer) for layer in layers]


_BLOCKS = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj", "out_proj"), "self_attn."),
    **dict.fromkeys(("gate_proj", "up_proj", "down_proj", "fc1", "fc2"), "mlp."),
}

LMMS = WeightNames(
    decoder="model.",
    lm_head="lm_head",
    tower="model.vision_tower.vision_tower.vision_model.",
    projector=("model.mm_projector.0", "model.mm_projector.2"),
)
TRANSFORMERS = WeightNames(
    decoder="language_model.model.",
    lm_head="language_model.lm_head",
    tower="vision_tower.vision_model.",
    projector=("multi_modal_projector.linear_1", "multi_modal_projector.linear_2"),
)
TRANSFORMERS_MODULES = WeightNames(
    decoder="model.language_model.",
    lm_head="lm_head",
    tower="model.vision_tower.",
    projector=("model.multi_modal_projector.linear_1", "model.multi_modal_projector.linear_2"),
)
MODULES = (LMMS, TRANSFORMERS_MODULES, TRANSFORMERS)
"""How loaded models name their modules, and so how adapters do. The last is transformers before 4.52."""


def detect_layout(names: Collection[str], default: WeightNames) -> WeightNames:
    """The layout that these names follow. Releases of transformers nest the parts differently."""

    def before(landmark: str, default_path: str) -> str:
        found = next((name for name in names if name.endswith(landmark)), None)
        return default_path if found is None else found.removesuffix(landmark)

    outer = before("multi_modal_projector.linear_1.weight", "")
    return WeightNames(
        decoder=before("embed_tokens.weight", default.decoder),
        lm_head=before("lm_head.weight", default.lm_head.removesuffix("lm_head")) + "lm_head",
        tower=before("embeddings.patch_embedding.weight", default.tower),
        projector=(outer + default.projector[0], outer + default.projector[1]),
    )


def part_of(name: str) -> Part | None:
    """The entry of `model.train` that makes this parameter train. The tower has none."""
    if ".lora_" in name:
        return "lora"
    if name.startswith("decoder.embed_tokens."):
        return "embeddings"
    parts: dict[str, Part] = {"decoder": "decoder", "projector": "projector", "heads": "heads", "lm_head": "lm_head"}
    return parts.get(name.partition(".")[0])


def to_files(tensors: Mapping[str, LazyTensor], layout: WeightNames) -> dict[str, LazyTensor]:
    return {
        file_name: tensor.layer(layer) if is_stacked(name) else tensor
        for name, tensor in tensors.items()
        for layer, file_name in enumerate(layout.file_names(name, tensor.shape))
    }


def stand_ins(spec: ModelSpec, dtype: DTypeLike) -> dict[str, LazyTensor]:
    """Video never reads these, but transformers would warn and draw them at random if they were absent."""
    assert spec.tower is not None
    return {
        "image_newline": LazyTensor.of(np.zeros(spec.decoder.hidden_size, dtype)),
        f"{TRANSFORMERS.tower}post_layernorm.weight": LazyTensor.of(np.ones(spec.tower.hidden_size, dtype)),
        f"{TRANSFORMERS.tower}post_layernorm.bias": LazyTensor.of(np.zeros(spec.tower.hidden_size, dtype)),
    }


def from_files(
    files: Mapping[str, LazyTensor],
    shapes: Mapping[str, Shape],
    layout: WeightNames,
    origin: object,
    unused: Collection[str] = (),
) -> dict[str, LazyTensor]:
    """The parameters in `shapes`. Every tensor in `files` must be one of them, or be named in `unused`."""
    wanted = {
        file_name: shape[is_stacked(name) :]
        for name, shape in shapes.items()
        for file_name in layout.file_names(name, shape)
    }
    problems = [f"{name} is unexpected" for name in files if name not in wanted and name not in unused]
    for name, shape in wanted.items():
        if name not in files:
            problems.append(f"{name} is missing")
        elif files[name].shape != shape:
            problems.append(f"{name} has shape {list(files[name].shape)}, and should have {list(shape)}")
        elif files[name].dtype.kind == "i":
            problems.append(f"{name} holds integers")
    for name, shape in shapes.items():
        if len({files[key].dtype for key in layout.file_names(name, shape) if key in files}) > 1:
            problems.append(f"{layout.file_name(name, 0)} has another dtype in other layers")
    if problems:
        shown = problems[:20] + [f"and {len(problems) - 20} more"] * (len(problems) > 20)
        raise UserError(listing(f"{origin}: the tensors do not fit the model:", shown))
    layers = {name: [files[key] for key in layout.file_names(name, shape)] for name, shape in shapes.items()}
    return {name: LazyTensor.stack(found) if is_stacked(name) else found[0] for name, found in layers.items()}
