"""Text-only Qwen3. Like Qwen2, it opens as LLaVA-OneVision without a tower, and `model.tower` can give it one."""

from typing import ClassVar

from jaxstream.data.chat_template import ChatML
from jaxstream.model.backbones.llava_onevision import LlavaOnevision


class Qwen3Template(ChatML):
    default_system = ""
    empty_system = None


class Qwen3(LlavaOnevision):
    family: str = "qwen3"

    model_types: ClassVar = {"qwen3": "Qwen3, alone or with a SigLIP model.tower"}
    template: ClassVar = Qwen3Template
