"""An export of LLaVA-OneVision in other hands: its score.py, its processor, its placeholders and its dtypes."""

import functools
import runpy
import subprocess
import sys
from dataclasses import replace

import av
import numpy as np
import pytest

pytest.importorskip("torch")

import peft
import torch
import transformers
from safetensors.torch import load_file

from jaxstream.config import Lora, ModelSettings, Usage
from jaxstream.convert import convert
from jaxstream.data.video.write import write_video
from jaxstream.files import read_json, write_json
from jaxstream.model.backbones import backbones
from jaxstream.weights import export, hf, score
from jaxstream.weights.load import open_model, with_new_parts
from jaxstream.weights.tensors import LazyTensor
from tests import families, hf_models
from tests import score_script as script


def trained(folder, layout, dtype=torch.float32, vocab_size=hf_models.VOCABULARY, **options):
    """Gives a model with random values in all that a run would train."""
    base = hf.open_base(*hf_models.save(hf_models.random_model(dtype=dtype, vocab_size=vocab_size), folder, layout))
    source, random = with_new_parts(base, ModelSettings(lora=Lora(), **options), 0), np.random.default_rng(0)
    changed = [name for name in source.tensors if name not in base.tensors or name.startswith("projector.")]
    new = {name: LazyTensor.of(random.normal(0, 0.1, source.tensors[name].shape).astype("f4")) for name in changed}
    heads, layout = ("informative", "relevance", "uncertainty"), "per-frame" if layout == "lmms" else "shared"
    usage = Usage(fps=1.5, heads=heads, layout=layout, alpha=0.7, epsilon=-2.9, system="Watch <|im_end|>", window=400)
    return replace(source, tensors=source.tensors | new, origin=source.origin.with_changed(*new), usage=usage)


def exported(source, kind, folder):
    export.write(source, kind, folder, "model")
    return folder


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """It is turned, as a phone's video is, and some of its frames come late enough for an earlier one to be held."""
    path = tmp_path_factory.mktemp("video") / "phone.mp4"
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", rate=20, width=96, height=54)
        stream.set_display_rotation(90)
        for tick, rgb in zip([0, 5, 14, 15, 24, 33, 40, 41, 60], families.frames(9, (96, 54)), strict=True):
            frame = av.VideoFrame.from_ndarray(rgb)
            frame.pts = tick
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return path


@pytest.mark.parametrize(
    ("layout", "kind", "options"),
    [
        ("lmms", "peft", {}),
        ("transformers", "peft", {"pooling": "max", "pool_stride": 9}),
        ("separate", "peft", {"pooling": "average", "pool_stride": 27, "dtype": torch.bfloat16}),
        ("separate", "hf", {"pooling": "average", "pool_stride": 27, "dtype": torch.bfloat16, "vocab_size": 270}),
    ],
)
def test_it_prints_what_watch_does(layout, kind, options, video, tmp_path):
    source = trained(tmp_path / "base", layout, **options)
    folder, unrounded = exported(source, kind, tmp_path / kind), exported(source, "jaxstream", tmp_path / "ours")
    script.assert_scores_as_watch_does(folder, video, "the <video> of a <|im_start|>ball", folder, unrounded)


@pytest.fixture(scope="module")
def joined(tmp_path_factory):
    """As in `small`, the tokenizer fills the vocabulary and has no placeholders."""
    folder = tmp_path_factory.mktemp("joined")
    source = trained(folder / "base", "separate", torch.bfloat16, vocab_size=270)
    return source, exported(source, "hf", folder / "hf")


def test_transformers_finds_a_processor_and_its_placeholders(joined):
    source, folder = joined
    model, tokenizer = (
        x.from_pretrained(folder) for x in (transformers.AutoModelForImageTextToText, transformers.AutoTokenizer)
    )
    assert source.tokenizer.size == 270 and model.get_input_embeddings().num_embeddings == 272
    assert (
        [model.config.image_token_id, model.config.video_token_id]
        == tokenizer("<image><video>").input_ids
        == [270, 271]
    )
    assert {x.dtype for x in load_file(folder / "heads.safetensors").values()} == {model.dtype} == {torch.float32}

    processor = transformers.LlavaOnevisionImageProcessorPil.from_pretrained(folder)
    pixels = processor(families.frames(1, (55, 55))[0], return_tensors="pt").pixel_values[:, :1]
    tokens = 1 + (round(read_json(folder / "processor_config.json")["num_image_tokens"] ** 0.5 / 2 + 0.1)) ** 2
    assert model(input_ids=torch.tensor([[5] + [271] * tokens]), pixel_values_videos=pixels).logits.isfinite().all()
    assert "pool it to 196 tokens" in (folder / "README.md").read_text()
    assert open_model(folder).spec == source.spec.replace(lora=None)


def test_a_large_model_keeps_the_dtype_of_its_base_for_its_heads_too(joined, video, tmp_path, monkeypatch):
    monkeypatch.setattr(hf, "_MOST_VALUES_IN_FLOAT32", 1000)
    folder = exported(joined[0], "hf", tmp_path / "hf")
    dtype = transformers.AutoModelForImageTextToText.from_pretrained(folder).dtype
    assert {x.dtype for x in load_file(folder / "heads.safetensors").values()} == {dtype} == {torch.bfloat16}
    script.assert_scores_as_watch_does(folder, video, "a ball", folder)


def test_an_adapters_script_refuses_another_base(joined, video, tmp_path):
    folder = exported(joined[0], "peft", tmp_path / "peft")
    other, _ = hf_models.save(hf_models.randomise(hf_models.random_model(), seed=1), tmp_path / "other")
    for base, message in {other: "it has other weights", tmp_path: "has no model.safetensors"}.items():
        write_json(folder / "score.json", read_json(folder / "score.json") | {"bases": [str(base)]})
        ran = script.score(folder, video, "a ball")
        assert ran.returncode == 1 and not ran.stdout and ran.stderr.count("\n") == 1 and message in ran.stderr


def test_adapters_with_lm_head_go_both_ways_on_an_export_with_placeholders(joined, tmp_path):
    base, tokens = joined[1], torch.tensor([[5, 9, 200]])
    load = functools.partial(transformers.AutoModelForImageTextToText.from_pretrained, base)
    config = peft.LoraConfig(target_modules=r".*language_model.*q_proj", modules_to_save=["lm_head"])
    adapted = peft.get_peft_model(load(), config)
    hf_models.randomise(torch.nn.ParameterList(p for p in adapted.parameters() if p.requires_grad), seed=1)
    adapted.save_pretrained(tmp_path / "theirs")
    back = peft.PeftModel.from_pretrained(load(), convert(tmp_path / "theirs", tmp_path / "ours", to="peft"))
    torch.testing.assert_close(*(model(input_ids=tokens).logits[..., :270] for model in (back, adapted)))


def test_its_rounding_keeps_a_small_update(joined):
    rounded = runpy.run_path(str(joined[1] / "score.py"))["rounded"]
    weights = torch.randn(100_000, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    assert torch.equal(rounded(weights, torch.bfloat16).float(), weights)
    assert (rounded(weights * 1.001, torch.bfloat16) / weights - 1).mean() == pytest.approx(0.001, rel=0.05)


def test_it_refuses_with_one_line_and_prints_no_score(joined, tmp_path):
    write_video(tmp_path / "long.mp4", families.frames(6, (32, 32)), 1)
    (tmp_path / "text.mp4").write_text("not a video")
    for name, message in {"long.mp4": "400 tokens holds its first 5.33333 s", "text.mp4": "Invalid data"}.items():
        ran = script.score(joined[1], tmp_path / name, "a ball")
        assert ran.returncode == 1 and not ran.stdout and ran.stderr.count("\n") == 1
        assert name in ran.stderr and message in ran.stderr


@pytest.mark.parametrize("kind", ["hf", "peft"])
def test_every_familys_script_passes_the_linter(kind, tmp_path):
    pytest.importorskip("ruff")
    for name, backbone in backbones().items():
        if backbone.score_code:
            (tmp_path / f"{name}.py").write_text(score.script(backbone, kind))
    lint = [sys.executable, "-m", "ruff", "check", "--select=E,F,W,B,I", "--line-length=120", "--no-cache", tmp_path]
    ran = subprocess.run(lint, capture_output=True, text=True)
    assert ran.returncode == 0 and len(list(tmp_path.iterdir())) >= 5, ran.stdout
