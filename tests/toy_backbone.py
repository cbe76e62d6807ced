"""A whole model family in one file, with wide frames, a linear tower, and markup and weight names of its own."""

from typing import ClassVar

import cv2
import jax.numpy as jnp
from flax import nnx

from jaxstream.data.chat_template import ChatTemplate
from jaxstream.data.geometry import FrameGeometry
from jaxstream.model.layers import Linear
from jaxstream.model.spec import FileMap, FrameCosts, ModelSpec, TransformerSpec
from jaxstream.model.weight_names import WeightNames

WIDTH, HEIGHT, STRIPS = 12, 4, 3
STRIP_VALUES = 3 * HEIGHT * WIDTH // STRIPS
NAMES = WeightNames("transformers", "text.", "output.", {"tower.": "eye.", "projector.": "bridge."}, "bridge")


class Markup(ChatTemplate):
    start_of_turn = ("<turn>",)
    header = "{role}: "
    end_of_turn = "<end>"
    between_turns = " "


class ToyTowerSpec(TransformerSpec):
    hidden_size: int
    config_keys: ClassVar = {"hidden_size": ("hidden_size", 8)}


class ToyTower(nnx.Module):
    def __init__(self, spec):
        self.strips = Linear(STRIP_VALUES, spec.hidden_size, bias=False)

    def __call__(self, frames, kernel):
        strips = frames.swapaxes(1, 2).reshape(len(frames), STRIPS, STRIP_VALUES)
        return self.strips((strips / 255).astype(jnp.float32))


class ToyProjector(nnx.Module):
    def __init__(self, spec):
        self.linear = Linear(spec.tower.hidden_size, spec.decoder.hidden_size, bias=True)

    def __call__(self, features):
        return self.linear(features)


class Toy(ModelSpec):
    family: str = "toy"
    tower: ToyTowerSpec

    model_types: ClassVar = {"toy": "Toy"}
    template: ClassVar = Markup
    stored_names: ClassVar = NAMES
    adapter_names: ClassVar = (NAMES,)

    def build_tower(self):
        return ToyTower(self.tower)

    def build_projector(self):
        return ToyProjector(self)

    @property
    def geometry(self):
        return FrameGeometry(((WIDTH, HEIGHT),), STRIPS, (STRIPS, self.tower.hidden_size), cv2.resize)

    def costs_at(self, size):
        return FrameCosts(patches=STRIPS, tower_flops=2 * STRIPS * STRIP_VALUES * self.tower.hidden_size)

    @classmethod
    def from_files(cls, files):
        tower = ToyTowerSpec.from_keys(files.config["vision_config"], files.path)
        return cls(decoder=files.decoder(files.config["text_config"], NAMES), tower=tower), FileMap(NAMES, {})

    def to_config(self, original, unused):
        parts = {"text_config": self.decoder.to_config(), "vision_config": self.tower.to_keys()}
        return {"model_type": "toy", "architectures": ["ToyModel"], **parts}
