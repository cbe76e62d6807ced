"""Published weights, and transformers' own defaults, give the same model here as there."""

import functools

import jax
import numpy as np
import pytest

pytest.importorskip("torch")

import torch
import transformers

from jaxstream import sharding
from jaxstream.errors import UserError
from jaxstream.model.layers import bind
from jaxstream.model.network import StreamingModel, encode_frames
from jaxstream.model.siglip import SiglipSpec
from jaxstream.model.spec import DecoderSpec
from jaxstream.model.weight_names import TOWER
from jaxstream.training.step import Execution, hidden_states
from jaxstream.weights.hf import open_base
from jaxstream.weights.hub import local_folder
from tests import hf_models
from tests.closeness import assert_close, error
from tools.benchmark.decoding import scene


def from_hub(name):
    try:
        return local_folder(name)
    except UserError as refusal:
        pytest.skip(str(refusal))


def float32_weights(source, prefix=""):
    placement = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    shapes = {name: tensor.shape for name, tensor in source.tensors.items() if name.startswith(prefix)}
    return source.load({name: jax.ShapeDtypeStruct(shapes[name], np.float32, sharding=placement) for name in shapes})


def test_siglip_so400m(tmp_path):
    folder = from_hub("google/siglip-so400m-patch14-384")
    source = open_base(hf_models.save(hf_models.random_model(), tmp_path, "separate").base, folder)
    frames = next(scene(384, 1))[None, :, :384].copy()
    ours = jax.jit(functools.partial(encode_frames, source.spec, "blocked"))(float32_weights(source, TOWER), frames)

    tower = transformers.SiglipVisionModel.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        states = tower(torch.tensor(frames).permute(0, 3, 1, 2) / 127.5 - 1, output_hidden_states=True).hidden_states
    lines = source.spec.pooled_lines()
    expected = states[-2].numpy().reshape(27, 27, -1)[np.ix_(lines, lines)].reshape(1, 169, 1152)
    assert_close("SigLIP so400m", {("features",): error(ours, expected)})


def test_smollm2():
    folder = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    source = open_base(folder)
    tokens = np.array([source.tokenizer.encode(" ".join(hf_models.TEXTS * 3))], np.int32)
    execution = Execution(sharding.make_mesh(sharding.MeshShape(1, 1, 1), jax.devices()[:1]), np.float32, "blocked")

    @jax.jit
    def logits(weights):
        model = bind(StreamingModel(source.spec), weights)
        return model.logits(hidden_states(model, execution, tokens, None))

    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor(tokens))
    assert_close("SmolLM2", {("logits",): error(logits(float32_weights(source)), expected.logits)})


@pytest.mark.parametrize("family", ["qwen2", "llama"])
@pytest.mark.parametrize("given", [{}, {"num_attention_heads": 64}, {"num_key_value_heads": None}])
def test_decoder_defaults_are_those_of_transformers(family, given):
    whole = transformers.AutoConfig.for_model(family, **given).to_dict()
    brief, spelled_out = (
        DecoderSpec.from_config(config, "", tied=False) for config in (given | {"model_type": family}, whole)
    )
    assert brief == spelled_out
    # A key that transformers no longer writes would fall back to our default on both sides.
    assert {key for key, _ in DecoderSpec.config_keys.values()} <= {*whole, *whole["rope_parameters"]}


def test_tower_defaults_are_those_of_transformers():
    ours = SiglipSpec.from_config({}, "").to_config() | {"vision_use_head": None}
    whole = transformers.SiglipVisionConfig().to_dict() | {"vision_use_head": None}
    assert ours == {key: whole[key] for key in ours}
