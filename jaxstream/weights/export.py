"""Writes an opened model in one of the three formats, a tensor at a time, with its model card."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from jaxstream import console
from jaxstream.config import Target
from jaxstream.files import read_object, write_json, write_text
from jaxstream.weights import formats, hf, orbax, peft, runs, score, upgrade
from jaxstream.weights.destination import building
from jaxstream.weights.formats import STATE
from jaxstream.weights.hub import is_hub_id
from jaxstream.weights.source import Description, ModelSource

_WRITERS = {"jaxstream": orbax, "hf": hf, "peft": peft}
_LIBRARIES = {"jaxstream": "jaxstream", "hf": "transformers", "peft": "peft"}


def write(source: ModelSource, kind: Target, folder: Path, name: str, check: Callable[[], None] = lambda: None) -> None:
    """Replaces the conversion in `folder`, unless `check` raises just before. The model card calls the model `name`."""
    tensors = _WRITERS[kind].tensors_of(source)
    # A conversion of format 1 has no checksums, and new ones must not vouch for plain damage.
    if source.history and (described := Description.find(source.history)) and described.format == 1:
        tensors = {key: upgrade.checked_finite(tensor, key, source.history) for key, tensor in tensors.items()}
    size = sum(tensor.bytes for tensor in tensors.values())
    with (
        building(folder, size) as partial,
        console.progress(total=size, unit="B", unit_scale=True, desc="Converting") as bar,
    ):

        def count(array: np.ndarray) -> np.ndarray:
            bar.update(array.nbytes)
            return array

        write_card(source, kind, partial, name)
        write_json(partial / STATE, _trainer_state(source))
        _WRITERS[kind].write(source, {key: tensor.map(count) for key, tensor in tensors.items()}, partial)
        runs.write_training_videos(partial, runs.read_training_videos(source.history))
        check()


def _trainer_state(source: ModelSource) -> dict[str, Any]:
    """Gives the run's history up to the exported step."""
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


def _without_jaxstream(source: ModelSource) -> list[str]:
    if score.refusal(source):
        return []
    window = source.usage.without_replies().window
    return [
        f"`{formats.SCORE_SCRIPT}` prints the same scores with PyTorch alone, for ordinary video that fits the model's "
        f"window of {window:,} tokens. It refuses a longer one.",
        "```sh\npip install torch transformers av opencv-python-headless pillow\n"
        f'python {formats.SCORE_SCRIPT} VIDEO "TEXT"\n```',
        "**Use it, and not the stock `forward`, for scores.** The stock model has no heads. "
        + source.spec.stock_difference,
    ]


def _in_pytorch(source: ModelSource, kind: Target, name: str) -> list[str]:
    heads = ", ".join(f"`{head}_head`" for head, _ in source.spec.heads)
    if kind == "peft":
        needs = f" It needs bias-free linear modules called {heads}, or PEFT skips them." if heads else ""
        if source.origin.tower:
            needs += " It is the decoder and the tower joined into one model; the `hf` export comes assembled."
        code = (
            "from peft import PeftModel\nfrom transformers import GenerationConfig\n\n"
            f'base.generation_config = GenerationConfig.from_pretrained("{name}")  # where replies stop\n'
            f'model = PeftModel.from_pretrained(base, "{name}")'
        )
        lead = f"In PyTorch, `base` is the loaded base model, with module names in the {source.origin.names} layout."
        return [lead + needs, f"```python\n{code}\n```"]
    model = source.spec.to_config({}, ())["architectures"][0] if source.spec.tower else "AutoModelForCausalLM"
    code = f'from transformers import {model}\n\nmodel = {model}.from_pretrained("{name}")'
    beside = f" The heads ({heads}) are in `heads.safetensors`, and read the final hidden state." if heads else ""
    cast = " Load it in its own dtype, since a cast to a narrower one would round much of that away."
    return [f"In PyTorch, LoRA is already merged in.{cast * bool(source.spec.lora)}{beside}", f"```python\n{code}\n```"]


def write_card(source: ModelSource, kind: Target, folder: Path, name: str) -> None:
    spec, origin, training = source.spec, source.origin, source.origin.training
    bases = [place for place in (origin.base, origin.tower) if place]
    metadata: dict[str, object] = {"library_name": _LIBRARIES[kind], "tags": ["jaxstream"]}
    if spec.tower:
        metadata["pipeline_tag"] = "video-text-to-text"
    if published := list(filter(is_hub_id, bases)):  # The hub rejects a card that gives a path here.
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
        blocks += _without_jaxstream(source) + _in_pytorch(source, kind, name)
    write_text(folder / formats.CARD, "\n\n".join([*blocks, "The base's licence applies to these weights too.\n"]))
