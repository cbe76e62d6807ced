"""Writes an export's score.py and score.json, with which PyTorch alone gives the scores of `watch`.

The script is `score_script.txt` with two parts filled in: how to load this kind of export, and the backbone's own
`resize` and `final_states`. It holds nothing that a user wrote. That is all in score.json, as data.
"""

import re
from pathlib import Path
from string import Template
from typing import Any, Literal

from jaxstream.config import AHA_SCORE
from jaxstream.data.example import Message
from jaxstream.files import read_text, write_json, write_text
from jaxstream.model.spec import HubConfig, ModelSpec
from jaxstream.weights.formats import SCORE_SCRIPT, SCORE_SETTINGS
from jaxstream.weights.source import ModelSource

_LOAD = {
    "hf": '''
def load(dtype):
    """Gives the model, in which LoRA is already merged, and the heads."""
    stored = dtype if dtype == torch.float32 else "auto"
    model = transformers.AutoModelForImageTextToText.from_pretrained(FOLDER, dtype=stored)
    for parameter in model.parameters():
        parameter.data = rounded(parameter.data, dtype)
    return model, load_file(FOLDER / "heads.safetensors")
''',
    "peft": '''
def renamed(tensors):
    """Gives each tensor the name that transformers knows, and drops those that scoring does not read."""
    for name, tensor in tensors.items():
        name = name.removeprefix("base_model.model.")
        match, new = next(((found, new) for old, new in SETTINGS["renames"] if (found := re.match(old, name))), (0, 0))
        if new:
            yield new + name[match.end() :], tensor


def base_tensors(place):
    """Reads a base, which is a folder or a hub id."""
    if Path(place).is_absolute() and not Path(place).is_dir():
        sys.exit(f"the adapter's base {place} is not here; write its place under `bases` in score.json")
    wanted = {"allow_patterns": ["*.safetensors", "*.index.json"], "ignore_patterns": "*/*"}
    folder = Path(place if Path(place).is_dir() else snapshot_download(place, **wanted))
    index = folder / "model.safetensors.index.json"
    files = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else ["model.safetensors"]
    if missing := [file for file in files if not (folder / file).exists()]:
        sys.exit(f"the adapter's base {place} has no {missing[0]}")
    return {name: tensor for file in files for name, tensor in renamed(load_file(folder / file))}


def load(dtype):
    """Gives the base with the adapter merged in, and the heads. The base may be in parts, or in another layout."""
    adapter = load_file(FOLDER / "adapter_model.safetensors")
    state = {name: tensor for place in SETTINGS["bases"] for name, tensor in base_tensors(place).items()}
    rows = [x[0, :32].float() for name, x in state.items() if name.endswith("layers.0.mlp.down_proj.weight")]
    if not rows or not np.allclose(rows[0], SETTINGS["base_sample"], rtol=0.01, atol=1e-6):
        sys.exit(f"{SETTINGS['bases'][0]} is not this adapter's base: it has other weights")
    state |= dict(renamed(adapter))
    for module in [name.removesuffix(".lora_A.weight") for name in state if ".lora_A." in name]:
        a, b = (state.pop(f"{module}.lora_{half}.weight").float() for half in "AB")
        state[f"{module}.weight"] = rounded(state[f"{module}.weight"] + SETTINGS["lora_scale"] * b @ a, dtype)
    config = transformers.AutoConfig.for_model(**SETTINGS["config"])
    state = {name: x[: config.text_config.vocab_size] if "embed_tokens" in name else x for name, x in state.items()}
    transformers.logging.set_verbosity_error()  # It would list the tensors that scoring does not read.
    model, report = getattr(transformers, config.architectures[0]).from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True
    )
    if missing := [name for name in report["missing_keys"] if not re.search(SETTINGS["unread"], name)]:
        sys.exit(f"{' and '.join(SETTINGS['bases'])} is not this adapter's base: it lacks {missing[0]}")
    return model, {name.removeprefix("base_model.model."): tensor for name, tensor in adapter.items()}
''',
}

_IMPORTS = (
    (r"re\.", "import json\n", "import re\n"),
    ("cv2", "import av\n", "import cv2\n"),
    (r"Image\.", "import transformers\n", "from PIL import Image\n"),
    ("snapshot_download", "import transformers\n", "from huggingface_hub import snapshot_download\n"),
)
"""Each is a pattern for what a part may use, the line of the script that its import follows, and that import."""


def refusal(source: ModelSource) -> str | None:
    """Says why the script cannot score with this model, if it cannot."""
    if not (source.spec.tower and source.usage.heads):
        return "this model has no trained head, so it cannot score a video"
    if not source.spec.score_code:
        return "transformers has no model of this family, so only jaxstream can score with it"
    if source.usage.layout == "published":
        return "this model is set to the papers' own layout, which only jaxstream computes"
    return None


def script(backbone: type[ModelSpec], kind: Literal["hf", "peft"]) -> str:
    parts = {"load": _LOAD[kind], "family": backbone.score_code}
    text = Template(read_text(Path(__file__).with_name("score_script.txt"))).substitute(parts)
    for used, before, line in _IMPORTS:
        if re.search(rf"\b{used}", "".join(parts.values())):
            text = text.replace(before, before + line, 1)
    return text


def write(source: ModelSource, kind: Literal["hf", "peft"], config: HubConfig, folder: Path) -> None:
    """`config` describes the whole model to transformers."""
    write_text(folder / SCORE_SCRIPT, script(type(source.spec), kind))
    write_json(
        folder / SCORE_SETTINGS, _settings(source) | (_adapter_settings(source, config) if kind == "peft" else {})
    )


def _settings(source: ModelSource) -> dict[str, Any]:
    spec, usage, template = source.spec, source.usage.without_replies(), source.chat_template()
    if cause := refusal(source):
        return {"format": 1, "refusal": cause}
    header, geometry = template.headed("user"), template.geometry
    turn = template.system_turn + template.message(Message("user", ""), template.after_system)
    return {
        "format": 1,
        "refusal": None,
        "fps": usage.fps,
        "window": usage.window,
        "heads": {name: kind for name, kind in spec.heads if name in usage.heads},
        "score_weights": [getattr(usage, name) for name in AHA_SCORE],
        "sizes": geometry.sizes,
        "tokens": [len(geometry.ids(size)) for size in geometry.sizes],
        **dict(zip(("mean", "std"), spec.normalization, strict=True)),
        **spec.model_dump(exclude={"family", "decoder", "tower", "heads", "lora"}),
        "markup": template.tokenizer.markup,
        "prompt": {
            "before_query": turn[: -1 - len(template.tokenizer.encode(header))],
            "query_header": header,
            "after_query": [template.end, *template.before_frame("turn", per_frame=False)],
            "between_frames": template.before_frame("frame", usage.layout == "per-frame"),
            "timestamp": template.timestamp,
            "before_frame": template.frame_markers[0],
            "after_frame": template.frame_markers[1],
        },
    }


def _adapter_settings(source: ModelSource, config: HubConfig) -> dict[str, Any]:
    unread = [
        "lm_head",
        *(name.removesuffix(".weight").removesuffix(".bias").split(".")[-1] for name in source.spec.stand_ins()),
    ]
    return {
        "bases": [place for place in (source.origin.base, source.origin.tower) if place],
        "base_sample": source.origin.sample,
        "lora_scale": source.spec.lora.scale if source.spec.lora else 0,
        "renames": source.spec.score_renames,
        "unread": "|".join(dict.fromkeys([*unread, r"\.head\."])),
        "config": config,
    }
