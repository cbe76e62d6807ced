"""Adapters and runs give the same outputs here and in PyTorch. `pytest -s` prints the worst errors."""

import functools
import json
import shutil
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest

pytest.importorskip("torch")

import huggingface_hub
import peft
import torch
from safetensors.torch import load_file

from jaxstream import sharding
from jaxstream.config import Lora, ModelSettings
from jaxstream.convert import convert
from jaxstream.data.video.write import write_video
from jaxstream.demo import shapes
from jaxstream.errors import UserError
from jaxstream.model.layers import bind
from jaxstream.model.network import StreamingModel, encode_frames
from jaxstream.model.weight_names import EMBEDDINGS, LM_HEAD
from jaxstream.recipes import load_config
from jaxstream.train import train
from jaxstream.training.step import Execution, hidden_states
from jaxstream.weights import export
from jaxstream.weights.load import open_model, open_start, resolve, with_new_parts
from jaxstream.weights.tensors import LazyTensor, open_safetensors
from tests import hf_models
from tests.closeness import error
from tests.test_convert import bits, edit_json, edit_tensors
from tests.test_convert_round_trip import load
from tools.reference.model import TorchExample, TorchModel

AHA, MMDUET = (load_config(recipe).model for recipe in ("aha", "mmduet"))
WEIGHTS, CONFIG, KEY = "adapter_model.safetensors", "adapter_config.json", "base_model.model."

FRAMES = np.random.default_rng(0).integers(0, 256, (2, hf_models.IMAGE_SIZE, hf_models.IMAGE_SIZE, 3), np.uint8)
TOKENS = np.array([5, 9, 200, *[-1] * 98, 17, 3, 250], np.int32)
FRAME_ENDS = np.array([51, 100])


@functools.partial(jax.jit, static_argnums=0)
def forward(spec, weights):
    execution = Execution(sharding.make_mesh(sharding.MeshShape(1, 1, 1), jax.devices()[:1]), np.float32, "blocked")
    model, features = bind(StreamingModel(spec), weights), encode_frames(spec, "blocked", weights, FRAMES)
    hidden = hidden_states(model, execution, TOKENS[None], features[None])[0]
    heads = {name: hidden[FRAME_ENDS] @ model.heads[name].weight[...].T for name, _ in spec.heads}
    return {"logits": model.logits(hidden)} | heads


@torch.no_grad()
def assert_same_outputs(source, model):
    ours = forward(source.spec, {name: np.float32(tensor.read(())) for name, tensor in source.tensors.items()})
    example = TorchExample.of(TOKENS, FRAME_ENDS, np.arange(len(TOKENS)), {})
    outputs = model.eval()(example, model.features(torch.tensor(FRAMES)))
    theirs = {"logits": outputs.text_logits[:, : source.spec.decoder.vocab_size]} | outputs.heads
    assert outputs.text_logits.argmax(-1).max() < source.spec.decoder.vocab_size  # An export may add placeholders.
    assert ours.keys() == theirs.keys()
    worst = max(error(ours[name], theirs[name]) for name in theirs)
    print(f"worst error {worst:.1e}")
    assert worst < 1e-4


def saved_by_peft(folder, base, settings=AHA, **kind):
    """Returns the PyTorch model, whose adapter is in `folder` and names `base`."""
    model = TorchModel(hf_models.random_model(**kind), settings)
    adapted = model.adapt()
    hf_models.randomise(torch.nn.ParameterList(model.trained().values()), seed=1)
    adapted.save_pretrained(folder)
    edit_json(folder / CONFIG, base_model_name_or_path=str(base))
    return model


def with_peft(folder, settings=AHA, **kind):
    model = TorchModel(hf_models.random_model(**kind), settings)
    peft.PeftModel.from_pretrained(model, folder)
    return model


def with_transformers(folder, settings=AHA):
    model = TorchModel(load(folder), settings)
    assert not model.load_state_dict(load_file(folder / "heads.safetensors"), strict=False).unexpected_keys
    return model


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return hf_models.save(hf_models.random_model(), tmp_path_factory.mktemp("base"), "lmms").base


@pytest.fixture
def adapter(base, tmp_path):
    saved_by_peft(tmp_path / "adapter", base)
    return tmp_path / "adapter"


@pytest.mark.parametrize("layout", ["lmms", "transformers"])
@pytest.mark.parametrize(
    ("settings", "tied"), [(AHA, False), (AHA, True), (MMDUET, False)], ids=["aha", "tied", "mmduet"]
)
def test_an_adapter_that_peft_saved(settings, tied, layout, tmp_path):
    base, _ = hf_models.save(hf_models.random_model(tied=tied), tmp_path / "base", layout)
    adapter = tmp_path / "adapter"
    model = saved_by_peft(adapter, base, settings, tied=tied)
    ours = convert(base, tmp_path / "ours", adapter=adapter)
    source = open_model(ours)
    assert_same_outputs(source, model)
    assert source.usage.heads == tuple(model.head_names)
    assert (source.usage.fps, source.usage.layout) == ((1, "per-frame") if settings is AHA else (2, "shared"))

    back, merged = (convert(ours, tmp_path / kind, to=kind) for kind in ("peft", "hf"))
    assert bits(open_safetensors(back / WEIGHTS)) == bits(open_safetensors(adapter / WEIGHTS))
    assert_same_outputs(source, with_peft(back, settings, tied=tied))
    assert_same_outputs(source, with_transformers(merged, settings))
    for folder in (adapter, back, merged):
        assert (open_model(folder).usage, open_model(folder).spec.heads) == (source.usage, source.spec.heads)


def test_rank_stabilised_lora(adapter):
    edit_json(adapter / CONFIG, use_rslora=True)
    assert_same_outputs(open_model(adapter), with_peft(adapter))


def test_a_base_with_a_grown_vocabulary(adapter, tmp_path):
    grown = hf_models.random_model()
    grown.resize_token_embeddings(hf_models.VOCABULARY + 64, mean_resizing=False)
    base, _ = hf_models.save(grown, tmp_path / "grown", texts=["a"])
    assert_same_outputs(open_model(convert(base, tmp_path / "ours", adapter=adapter)), with_peft(adapter))


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_on_the_transformers_class(tied, tmp_path):
    model = hf_models.random_model(tied=tied)
    base, _ = hf_models.save(model, tmp_path / "base")
    config = peft.LoraConfig(
        target_modules=["q_proj", "down_proj"],
        exclude_modules=".*vision_tower.*",
        modules_to_save=["multi_modal_projector", "embed_tokens"],
    )
    adapted = peft.get_peft_model(model, config)
    hf_models.randomise(torch.nn.ParameterList(p for p in adapted.parameters() if p.requires_grad), seed=1)
    adapted.save_pretrained(tmp_path / "adapter")
    back, merged = (convert(base, tmp_path / to, adapter=tmp_path / "adapter", to=to) for to in ("peft", "hf"))
    tokens = torch.tensor([[5, 9, 200]])
    with torch.no_grad():
        for other in (peft.PeftModel.from_pretrained(load(base), back), load(merged)):
            expected = adapted(input_ids=tokens).logits  # An export adds tokens for images and video.
            assert error(other(input_ids=tokens).logits[..., : expected.shape[-1]], expected) < 1e-4


def test_older_names_of_the_heads(adapter):
    expected, files, changes = bits(open_model(adapter).tensors), open_safetensors(adapter / WEIGHTS), {}
    for new, old in (("informative", "response"), ("relevance", "related")):
        name = f"{KEY}{new}_head.weight"
        changes |= {name: None, name.replace(new, old): np.array(files[name].read(()))}
    edit_tensors(adapter / WEIGHTS, changes)
    edit_json(adapter / CONFIG, modules_to_save=["connector", "mm_projector", "response_head", "related_head"])
    assert bits(open_model(adapter).tensors) == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("rank_pattern", {"q_proj": 2}),
        ("alpha_pattern", {"q_proj": 2}),
        ("layers_to_transform", 0),
        ("bias", "all"),
        ("init_lora_weights", "pissa"),
        ("peft_type", "IA3"),
        ("target_modules", "("),
        ("target_modules", ["fc1"]),
        ("base_model_name_or_path", None),
    ],
)
def test_settings_are_refused_by_name(adapter, key, value):
    edit_json(adapter / CONFIG, **{key: value})
    with pytest.raises(UserError, match=f"{CONFIG}: {key}"):
        open_model(adapter)


@pytest.mark.parametrize(
    ("name", "shape", "problem"),
    [
        ("relevance_head.weight", None, "is missing"),
        ("model.mm_projector.2.bias", None, "is missing"),
        ("model.layers.1.mlp.gate_proj.lora_B.weight", None, "is missing"),
        ("model.layers.0.mlp.up_proj.lora_A.weight", (8, 112), "is unexpected"),
        ("model.layers.0.self_attn.q_proj.lora_A.weight", (8, 64), "has shape"),
        ("lm_head.weight", (100, 112), "has shape"),
    ],
)
def test_tensors_are_refused_by_name(adapter, name, shape, problem):
    edit_tensors(adapter / WEIGHTS, {KEY + name: shape and np.zeros(shape, np.float32)})
    with pytest.raises(UserError, match=f"{name} {problem}"):
        open_model(adapter)


def test_a_pickled_adapter_is_refused(adapter):
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(UserError, match="Pickled weights"):
        open_model(adapter)


def test_another_base_of_the_same_size_is_refused(base, adapter, tmp_path):
    other, _ = hf_models.save(hf_models.random_model(seed=5), tmp_path / "other")
    rounded, _ = hf_models.save(hf_models.random_model(dtype=torch.bfloat16), tmp_path / "rounded")
    for folder in (adapter, convert(adapter, tmp_path / "exported", to="peft")):
        open_start(rounded, adapter=folder)
        with pytest.raises(UserError, match="for another base"):
            open_start(other, adapter=folder)
    edit_json(adapter / CONFIG, base_model_name_or_path="lab/model-ov")
    folders = {"lab/adapter": adapter, "port/model-ov-hf": base, "lab/model-ov": base, "lab/model-si": base}
    with mock.patch.object(huggingface_hub, "snapshot_download", lambda name, **_: folders[name]):
        assert open_model("lab/adapter").origin.base == "lab/model-ov"
        open_start("port/model-ov-hf", adapter="lab/adapter")
        with pytest.raises(UserError, match="trained on lab/model-ov, not on lab/model-si"):
            open_start("lab/model-si", adapter="lab/adapter")


def test_resolve(base, adapter):
    assert resolve(ModelSettings(base=None, adapter=str(adapter))).base == str(base)
    assert resolve(ModelSettings(base="mine", adapter=str(adapter))).base == "mine"
    with pytest.raises(UserError, match=r"set model\.adapter"):
        resolve(ModelSettings(base=None))
    with pytest.raises(UserError, match="neither a PEFT adapter"):
        resolve(ModelSettings(base=None, adapter=str(base)))
    with pytest.raises(UserError, match="not a base"):
        open_start(adapter)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trains for two steps on a few short videos, and keeps both checkpoints."""
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    events = {f"{number}.mp4": [shapes.Event(0, 2, "the red ball", "A ball.")] for number in range(4)}
    for name in events:
        write_video(folder / shapes.VIDEO_FOLDER / name, random.integers(0, 256, (2, 48, 64, 3), np.uint8), 1)
    shapes.write_split(folder, "train", 1, events, random)
    settings = [f"data={folder / 'train.json'}", "steps=2", "examples_per_step=8", "checkpoint.every_steps=1"]
    settings += ["optimizer.learning_rate=0.01", "optimizer.warmup_share=0", "prompts.system=Watch."]
    settings += ["loader.workers=0", "cache.gigabytes=0", "validation.pictures=0"]

    def run(recipe, run_dir, *more, validate=False):
        held_out = [f"validation.data={folder / 'train.json'}"] * validate
        return train(recipe, f"run_dir={run_dir}", *settings, *held_out, "validation.share=0", *more).folder

    return run


def test_a_run_is_exported_and_continued(base, run, tmp_path):
    first = run("aha", tmp_path / "first", f"model.base={convert(base, tmp_path / 'converted')}")
    source = open_model(first)
    adapter, merged = (convert(first, tmp_path / kind, to=kind) for kind in ("peft", "hf"))
    assert_same_outputs(source, with_peft(adapter))
    assert_same_outputs(source, with_transformers(merged))
    for folder in (adapter, merged):
        assert {path.suffix for path in folder.iterdir()} == {".jinja", ".json", ".md", ".py", ".safetensors"}
        assert open_model(folder).usage == source.usage
        assert "| recipe | aha |\n| data | train.json |" in (folder / "README.md").read_text()

    early = convert(first, tmp_path / "early", to="peft", checkpoint="1")
    state = json.loads((early / "trainer_state.json").read_text())
    assert (state["global_step"], [entry["step"] for entry in state["log_history"]]) == (1, [1])
    assert bits(open_model(early).tensors) == bits(open_model(first / "checkpoints/step-000001").tensors)
    assert bits(open_model(early).tensors) != bits(source.tensors)
    with pytest.raises(UserError, match="has no checkpoint 7; it has 1, 2, last"):
        open_model(first, "7")

    second = run("finetune", tmp_path / "second", f"model.adapter={first}", validate=True)
    history = json.loads((second / "trainer_state.json").read_text())["log_history"]
    assert history[0]["step"] == 0
    continued = convert(second, tmp_path / "continued", to="peft")
    assert_same_outputs(open_model(second), with_peft(continued))
    assert "| loss |" in (continued / "README.md").read_text()
    for folder in (first, second, tmp_path / "converted"):
        shutil.rmtree(folder)
    before, after = bits(open_model(adapter).tensors), bits(open_model(continued).tensors)
    assert after[LM_HEAD] == before[LM_HEAD] != bits(open_model(base).tensors)[LM_HEAD]
    assert after["decoder.layers.q_proj.lora_B"] != before["decoder.layers.q_proj.lora_B"]


def test_finetune_takes_its_model_from_a_published_adapter(base, run, tmp_path):
    settings = MMDUET.model_copy(update={"lora": Lora(rank=3, alpha=5, targets=("v_proj", "up_proj"))})
    adapter = convert(base, tmp_path / "earlier", to="hf") / "adapter"
    saved_by_peft(adapter, base, settings)
    tuned = run("finetune", tmp_path / "run", f"model.adapter={adapter}")
    assert open_model(tuned).spec == open_model(adapter).spec
    with pytest.raises(UserError, match="adapter, which this model comes from"):
        convert(tuned, adapter.parent, to="peft", overwrite=True)
    assert_same_outputs(open_model(tuned), with_peft(convert(tuned, tmp_path / "out", to="peft"), settings))


def test_separate_parts_without_lora(tmp_path):
    start = open_start(*hf_models.save(hf_models.random_model(tied=True), tmp_path / "base", "separate"))
    source = with_new_parts(start, ModelSettings(train=("projector", "heads")), seed=0)
    trained = [EMBEDDINGS, *source.tensors.keys() - start.tensors.keys()]
    embeddings = LazyTensor.of(source.tensors[EMBEDDINGS].read(()) * 2)
    source = replace(source, tensors=source.tensors | {EMBEDDINGS: embeddings})
    source = replace(source, origin=source.origin.with_changed(*trained))
    export.write(source, "jaxstream", tmp_path / "ours", "ours")
    adapter, merged = (convert(tmp_path / "ours", tmp_path / kind, to=kind) for kind in ("peft", "hf"))
    assert_same_outputs(source, with_peft(adapter, tied=True))
    assert_same_outputs(source, with_transformers(merged))
    assert bits(open_model(adapter).tensors)[LM_HEAD] == bits(source.tensors)[EMBEDDINGS]

    whole = replace(source, origin=source.origin.with_changed("decoder.norm.weight"))
    with pytest.raises(UserError, match=r"whole decoder was trained.*to='hf'"):
        export.write(whole, "peft", tmp_path / "refused", "refused")
