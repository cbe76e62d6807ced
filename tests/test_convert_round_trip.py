"""Import then export gives back every tensor, in files that transformers loads."""

import pytest

pytest.importorskip("torch")

import torch
import transformers

from jaxstream.convert import convert
from jaxstream.errors import UserError
from jaxstream.weights.load import open_model
from tests import hf_models
from tests.test_convert import bits, edit_json


def load(folder, kind=transformers.LlavaOnevisionForConditionalGeneration):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def assert_same_bits(found, expected):
    found, expected = found.state_dict(), expected.state_dict()
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype
        assert torch.equal(found[name].view(torch.uint8), tensor.view(torch.uint8)), name


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", hf_models.LAYOUTS)
def test_every_tensor_comes_back_bit_for_bit(layout, dtype, tied, tmp_path):
    model = hf_models.random_model(tied=tied, dtype=dtype)
    model.lm_head.weight.data[0, :4] = torch.tensor([-0.0, torch.nan, torch.inf, 1e-40])
    base, tower = hf_models.save(model, tmp_path / "any name", layout)
    ours = convert(base, tmp_path / "ours", tower=tower)
    if not tower:
        exported = load(convert(ours, tmp_path / "back", to="hf"))
        assert_same_bits(exported, model)
        assert exported.config.tie_word_embeddings == tied
        return
    # Separate parts make a LLaVA only once a projector is trained. Until then each is checked alone.
    direct, stored = open_model(base, tower=tower), open_model(ours)
    assert bits(stored.tensors | stored.unused) == bits(direct.tensors | direct.unused)
    with pytest.raises(UserError, match="no projector yet"):
        convert(ours, tmp_path / "back", to="hf")
    back = convert(convert(base, tmp_path / "text"), tmp_path / "back", to="hf")
    assert_same_bits(*(load(folder, transformers.AutoModelForCausalLM) for folder in (back, base)))


def test_shards_that_transformers_wrote(tmp_path):
    model, base = hf_models.random_model(), tmp_path / "base"
    hf_models.save(model, base)
    (base / "model.safetensors").unlink()
    model.config.video_token_index = 7
    model.save_pretrained(base, max_shard_size="200KB")
    assert len(list(base.glob("*.safetensors"))) > 2
    exported = load(convert(convert(base, tmp_path / "ours"), tmp_path / "back", to="hf"))
    assert_same_bits(exported, model)
    assert exported.config.video_token_index == 7


def test_tie_flags_may_disagree(tmp_path):
    model = hf_models.random_model(tied=True)
    base, _ = hf_models.save(model, tmp_path / "base")
    edit_json(base / "config.json", tie_word_embeddings=False)
    assert_same_bits(load(convert(base, tmp_path / "back", to="hf")), model)


def test_an_exported_llama_computes_and_tokenizes_the_same(tmp_path):
    base, _ = hf_models.save(hf_models.random_model("llama"), tmp_path / "base", "separate")
    back, text = convert(base, tmp_path / "back", to="hf"), " ".join(hf_models.TEXTS)
    tokens = transformers.AutoTokenizer.from_pretrained(back)(text, return_tensors="pt").input_ids
    assert tokens[0].tolist() == open_model(base).tokenizer.encode(text)
    found, expected = (load(folder, transformers.AutoModelForCausalLM)(tokens).logits for folder in (back, base))
    assert torch.equal(found, expected)
