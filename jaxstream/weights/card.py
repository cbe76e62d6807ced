"""The model card and trainer_state.json that go with a conversion."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from jaxstream.config import Target
from jaxstream.files import read_object, write_json, write_text
from jaxstream.weights.hub import is_hub_id
from jaxstream.weights.manifest import CARD, CARD_ENDING
from jaxstream.weights.runs import STATE
from jaxstream.weights.source import ModelSource

_LIBRARIES = {"jaxstream": "jaxstream", "hf": "transformers", "peft": "peft"}


def write(source: ModelSource, kind: Target, folder: Path, name: str) -> None:
    """`name` is what its users will call the model: a hub id or a folder."""
    write_json(folder / STATE, _trainer_state(source))
    write_text(folder / CARD, _card(source, kind, name))


def _trainer_state(source: ModelSource) -> dict[str, Any]:
    """The run's history up to the exported step."""
    state: dict[str, Any] = {"global_step": 0, "log_history": []}
    if source.history and (source.history / STATE).exists():
        state |= read_object(source.history / STATE)
    if training := source.origin.training:
        history = [entry for entry in state["log_history"] if entry.get("step", 0) <= training.step]
        state |= {"global_step": training.step, "log_history": history}
    return state


def _table(title: str, rows: Mapping[str, object]) -> str:
    def cell(value: object) -> str:
        text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        return " ".join(text.replace("|", r"\|").split()) or "none"

    return "\n".join([f"| {title} | value |", "|---|---|", *(f"| {k} | {cell(v)} |" for k, v in rows.items())])


def _in_pytorch(source: ModelSource, kind: Target, name: str) -> list[str]:
    heads = ", ".join(f"`{head}_head`" for head, _ in source.spec.heads)
    if kind == "peft":
        needs = f" It needs bias-free linear modules called {heads}, or PEFT skips them." * bool(heads)
        if source.origin.tower:
            needs += " It is a LLaVA model built from the decoder and the tower; the `hf` export comes assembled."
        code = (
            "from peft import PeftModel\nfrom transformers import GenerationConfig\n\n"
            f'base.generation_config = GenerationConfig.from_pretrained("{name}")  # where replies stop\n'
            f'model = PeftModel.from_pretrained(base, "{name}")'
        )
        lead = f"In PyTorch, `base` is the loaded base model, with module names in the {source.origin.names} layout."
        return [lead + needs, f"```python\n{code}\n```"]
    model = source.spec.to_config({}, ())["architectures"][0] if source.spec.tower else "AutoModelForCausalLM"
    code = f'from transformers import {model}\n\nmodel = {model}.from_pretrained("{name}")'
    beside = f" The heads ({heads}) are in `heads.safetensors`, and read the final hidden state." * bool(heads)
    return [f"In PyTorch, LoRA is already merged in.{beside}", f"```python\n{code}\n```"]


def _card(source: ModelSource, kind: Target, name: str) -> str:
    spec, origin, training = source.spec, source.origin, source.origin.training
    bases = [place for place in (origin.base, origin.tower) if place]
    metadata: dict[str, object] = {"library_name": _LIBRARIES[kind], "tags": ["jaxstream"]}
    if spec.tower:
        metadata["pipeline_tag"] = "video-text-to-text"
    if published := list(filter(is_hub_id, bases)):  # the hub rejects a card that gives a path here
        metadata["base_model"] = published
    model: dict[str, object] = {
        "base": [place if is_hub_id(place) else Path(place).name for place in bases],
        "heads": [f"{head} ({head_kind})" for head, head_kind in spec.heads],
    }
    if spec.tower:
        model |= spec.model_dump(include=set(spec.options)) | {"tokens a frame": spec.geometry.tokens}
    if spec.lora:
        model["LoRA"] = f"rank {spec.lora.rank}, alpha {spec.lora.alpha:g}, on {', '.join(spec.lora.targets)}"
    blocks = [f"---\n{yaml.safe_dump(metadata)}---", f"# {Path(name).name}", _table("model", model)]
    blocks.append("## Training")
    if training:
        run = {"recipe": training.recipe, "data": training.data, "step": training.step}
        blocks += [_table("setting", run | training.settings), "## Metrics"]
        metrics = {metric: f"{value:.4g}" for metric, value in sorted(training.metrics.items())}
        blocks.append(_table("validation", metrics) if metrics else "This checkpoint was not validated.")
    else:
        blocks.append("These weights were converted, not trained, by jaxstream. Their authors give the recipe.")
    blocks.append("## Use")
    if spec.heads:
        blocks += [f'```sh\njaxstream watch {name} VIDEO --query "TEXT"\n```']
        blocks += [_table("default", source.usage.model_dump())]
    if kind != "jaxstream":
        blocks += _in_pytorch(source, kind, name)
    return "\n\n".join([*blocks, CARD_ENDING])
