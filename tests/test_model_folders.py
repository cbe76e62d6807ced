"""Every file of a base's or an adapter's folder that bears on the model is used, or refused by name."""

import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("torch")

import peft
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from jaxstream.config import ModelSettings, Usage
from jaxstream.convert import convert
from jaxstream.data.tokenizer import Tokenizer
from jaxstream.errors import UserError
from jaxstream.files import write_json
from jaxstream.weights import export
from jaxstream.weights.hf import open_base
from jaxstream.weights.load import open_model, open_start, with_new_parts
from jaxstream.weights.peft import with_adapter
from jaxstream.weights.source import Training
from tests import hf_models
from tests.closeness import error
from tests.test_chat_template import END, START
from tests.test_convert import bits, edit_json
from tests.test_convert_round_trip import load

TEXT = "It's 2024:\n\n  Find the red ball, é 猫! <goal> a<goal>b"


def adapted(model, folder, base, **options):
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options))
    hf_models.randomise(torch.nn.ParameterList(p for p in model.parameters() if p.requires_grad), seed=1)
    model.peft_config["default"].base_model_name_or_path = str(base)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


@pytest.fixture
def lmms(tmp_path):
    return hf_models.save(hf_models.random_model(), tmp_path / "lmms", "lmms").base


@pytest.fixture
def adapter(lmms, tmp_path):
    adapted(hf_models._language_model(hf_models.random_model()), tmp_path / "my adapter", lmms)
    return tmp_path / "my adapter"


def test_a_pickled_projector_is_refused_with_the_step_that_makes_it_usable(lmms, adapter, tmp_path):
    before, trained = bits(open_model(adapter).tensors), hf_models.random_model(seed=3).model
    projector = trained.multi_modal_projector.state_dict()
    named = {"mm_projector." + k.replace("linear_1", "0").replace("linear_2", "2"): x for k, x in projector.items()}
    named["image_newline"] = trained.image_newline.data
    torch.save({f"base_model.model.model.{name}": x for name, x in named.items()}, adapter / "non_lora_trainables.bin")
    for name in ("training_args.bin", "optimizer.pt", "rng_state_0.pth", "adapter_model.bin"):
        (adapter / name).write_text("not weights")
    with pytest.raises(UserError, match=r"non_lora_trainables\.bin is a pickle") as refusal:
        open_model(adapter)
    subprocess.run([sys.executable, *shlex.split(str(refusal.value).splitlines()[-1])[1:]], check=True)

    exported = convert(adapter, tmp_path / "peft", to="peft")
    for source in (adapter, exported):
        merged = load(convert(source, tmp_path / "hf", to="hf", overwrite=True)).model
        torch.testing.assert_close(merged.multi_modal_projector.state_dict(), projector, atol=0, rtol=0)
    np.testing.assert_array_equal(open_model(adapter).unused["image_newline"].read(()), named["image_newline"])
    assert bits(with_adapter(open_base(lmms), adapter, whole=False).tensors) == before


def test_other_tensors_beside_an_adapter_are_refused_by_name(adapter):
    save_file({"model.resampler.weight": torch.zeros(2)}, adapter / "more.safetensors")
    with pytest.raises(UserError, match=r"(?s)more\.safetensors.*model\.resampler\.weight is unexpected"):
        open_model(adapter)


def test_the_config_beside_an_adapter_counts(lmms, adapter):
    path = shutil.copy(lmms / "config.json", adapter / "config.json")
    edit_json(path, mm_spatial_pool_mode="max", quantization_config={"load_in_4bit": True})
    assert open_model(adapter).spec.pooling == "max"
    edit_json(path, rope_theta=5e6)
    with pytest.raises(UserError, match=r"rope_theta is 5000000\.0, and the base's is 1000000"):
        open_model(adapter)
    edit_json(path, rope_scaling={"type": "linear", "factor": 2})
    with pytest.raises(UserError, match=r"adapter/config\.json: RoPE scaling"):
        open_model(adapter)


def test_a_revision_of_the_base_is_not_taken_for_the_newest(lmms, adapter):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="lab/model", revision="v1")
    with pytest.raises(UserError, match="hf download lab/model --revision v1"):
        open_model(adapter)
    assert open_model(lmms, adapter=adapter).spec.lora


@pytest.mark.parametrize("rows", [None, 290, 410], ids=["spare row", "cut", "grown"])
def test_an_adapters_new_token(tmp_path, rows):
    base, _ = hf_models.save(hf_models.random_model(vocab_size=400), tmp_path / "base", "separate", texts=["a b"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(base / "tokenizer.json"))
    tokenizer.save_pretrained(base)
    tokenizer.add_tokens(["<goal>"])
    model, adapter = load(base, transformers.AutoModelForCausalLM), tmp_path / "adapter"
    model.resize_token_embeddings(rows, mean_resizing=False)
    model = adapted(model, adapter, base, modules_to_save=["embed_tokens", "lm_head"])
    tokenizer.save_pretrained(adapter)
    ids, goal = tokenizer.encode(TEXT), tokenizer.convert_tokens_to_ids("<goal>")

    ours = convert(adapter, tmp_path / "ours")
    exports = [convert(ours, tmp_path / kind, to=kind) for kind in ("hf", "peft")]
    for folder in (adapter, ours, *exports):
        found = open_model(folder).tokenizer
        assert (found.encode(TEXT), found.count([TEXT]), found.decode(ids)) == (ids, [len(ids)], TEXT)
    for folder in exports:
        assert transformers.AutoTokenizer.from_pretrained(folder).encode("<goal>") == [goal]
    merged, tokens = load(exports[0], transformers.AutoModelForCausalLM), torch.tensor([ids])
    with torch.no_grad():
        assert error(merged(tokens).logits, model(tokens).logits) < 1e-4


def test_a_new_token_needs_a_row(lmms, adapter):
    size = open_model(lmms).tokenizer.size
    write_json(adapter / "added_tokens.json", {f"<word {n}>": n for n in range(size, hf_models.VOCABULARY + 1)})
    with pytest.raises(UserError, match="its tokenizer has 321 tokens, and the embeddings have only 320 rows"):
        open_model(adapter)


def as_vocabulary_and_merges(folder):
    """Returns the tokens to add, with their ids."""
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([*hf_models.TEXTS, "2024 It's"] * 2, 300, show_progress=False)
    backend.save_model(str(folder))
    (folder / "tokenizer.json").unlink()
    added = ("<|endoftext|>", START, END, "<image>", "<goal>")
    return {token: id for id, token in enumerate(added, backend.get_vocab_size())}


@pytest.mark.parametrize("listed_in", ["tokenizer_config.json", "added_tokens.json", "both"])
def test_a_base_with_only_a_vocabulary_and_merges(lmms, tmp_path, listed_in):
    added = as_vocabulary_and_merges(lmms)
    entries = {id: {"content": token, "special": token != "<goal>"} for token, id in added.items()}
    settings = {"tokenizer_class": "Qwen2Tokenizer"}
    write_json(lmms / "tokenizer_config.json", settings | {"added_tokens_decoder": entries})
    theirs = transformers.Qwen2Tokenizer.from_pretrained(lmms)
    if listed_in != "tokenizer_config.json":
        write_json(lmms / "added_tokens.json", added)
        first = {"added_tokens_decoder": dict(list(entries.items())[:3])} if listed_in == "both" else {}
        write_json(lmms / "tokenizer_config.json", settings | first)
    for folder in (lmms, convert(lmms, tmp_path / "hf", to="hf")):
        ours = open_model(folder).tokenizer
        assert ours.encode(TEXT) == theirs.encode(TEXT) and added["<goal>"] in ours.encode(TEXT)
        assert (ours.marker_id(START), ours.marker_id(END), ours.size) == (added[START], added[END], len(theirs))
        assert not {*added.values()} & {*ours.encode(f"<image>{END}<|endoftext|>")}
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").encode(TEXT + END) == theirs.encode(TEXT + END)


def test_an_added_token_never_gets_another_id(lmms):
    write_json(lmms / "added_tokens.json", as_vocabulary_and_merges(lmms) | {"<goal>": 999})
    with pytest.raises(UserError, match=r"added_tokens\.json gives <goal> the id 999"):
        open_model(lmms)


def test_the_real_vocabulary_in_an_lmms_folder(shared, lmms):
    (lmms / "tokenizer.json").unlink()
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):
        (lmms / name).symlink_to(shared / "data/qwen2" / name)
    write_json(lmms / "added_tokens.json", {"<image>": 151646})
    ours, theirs = Tokenizer.load(lmms), transformers.AutoTokenizer.from_pretrained(shared / "data/qwen2")
    assert ours.encode(TEXT) == theirs.encode(TEXT)
    assert (ours.marker_id(END), ours.decode([151646])) == (151645, "<image>")


@pytest.mark.parametrize("layout", ["lmms", "transformers", "separate"])
def test_a_missing_vocabulary_size_is_that_of_the_embeddings(layout, tmp_path):
    base, _ = hf_models.save(hf_models.random_model(vocab_size=400), tmp_path, layout)
    spec, config = open_base(base).spec, json.loads((base / "config.json").read_text())
    del config.get("text_config", config)["vocab_size"]
    write_json(base / "config.json", config)
    assert open_base(base).spec.decoder == open_base(base, weights=False).spec.decoder == spec.decoder


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors.index.json", {"weight_map": {"a": "shard.safetensors"}}, "two sets of weights"),
        ("heads.safetensors", {}, "heads.safetensors cannot be used without"),
        ("siglip/preprocessor_config.json", {"image_mean": [0.48, 0.46, 0.41]}, "image_mean"),
    ],
)
def test_what_a_base_would_leave_unused_is_refused(tmp_path, name, content, message):
    base, tower = hf_models.save(hf_models.random_model(), tmp_path, "separate")
    shutil.copy(base / "model.safetensors", base / "shard.safetensors")
    write_json(base / name, content)
    with pytest.raises(UserError, match=message):
        open_base(base, tower)
    assert open_base(base, tower, whole=False).spec.tower


def test_a_resampler_is_refused(lmms):
    edit_json(lmms / "config.json", mm_resampler_type="spatial_pool")
    with pytest.raises(UserError, match="mm_resampler_type = 'spatial_pool' is not implemented"):
        open_model(lmms)


def pooling(source, **settings):
    spec = with_new_parts(source, ModelSettings(**settings), seed=0).spec
    return spec.pooling, spec.pool_stride


def test_training_starts_with_the_pooling_that_the_base_names(lmms):
    edit_json(lmms / "config.json", mm_spatial_pool_mode="average")
    assert pooling(open_start(lmms)) == ("average", 4)
    assert pooling(open_start(lmms), pooling="max", pool_stride=3) == ("max", 3)


@pytest.mark.parametrize("heads", [(), ("heads",)], ids=["no heads", "heads"])
@pytest.mark.parametrize("kind", ["jaxstream", "hf", "peft"])
def test_a_continued_export_keeps_its_pooling_heads_and_usage(lmms, tmp_path, kind, heads):
    start, out = open_start(lmms), tmp_path / "out"
    source = with_new_parts(start, ModelSettings(train=("lora", *heads), pooling="max", pool_stride=9), seed=0)
    training = Training(recipe="aha", step=1, data=(), settings={}, metrics={})
    origin = source.origin.with_changed(*source.tensors.keys() - start.tensors.keys(), training=training)
    usage = Usage(system="Watch.", layout="per-frame", fps=3)
    export.write(replace(source, origin=origin, usage=usage), kind, out, "out")
    for weights in (True, False):
        opened = open_start(lmms, adapter=out, weights=weights) if kind == "peft" else open_start(out, weights=weights)
        assert (opened.usage, opened.spec.heads, pooling(opened)) == (usage, source.spec.heads, ("max", 9))
