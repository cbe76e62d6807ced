"""The seam around model families: one that is defined outside the package works everywhere."""

import re
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import jaxstream
from jaxstream.convert import convert
from jaxstream.data.example import Example, Message, StreamTurn
from jaxstream.demo.random_model import SHAPES, write_random_base
from jaxstream.train import train
from jaxstream.weights.load import open_model
from tests.small_runs import history
from tests.toy_backbone import Toy, ToyTowerSpec


@pytest.fixture(scope="module")
def settings(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    write_random_base(folder / "base", Toy(decoder=SHAPES["tiny"].decoder, tower=ToyTowerSpec(hidden_size=8)), ["a"])
    return [*small, f"model.base={folder / 'base'}", "cache.gigabytes=1", f"cache.dir={folder / 'cache'}"]


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    return train(*settings, "steps=12", f"run_dir={tmp_path_factory.mktemp('run')}").folder


def test_it_trains_in_its_own_markup(run):
    losses = [loss for _, loss in history(run)]
    assert np.mean(losses[-3:]) < 0.8 * np.mean(losses[:3])
    example = Example("", "", None, (Message("user", "a"), StreamTurn(1)))
    text = open_model(run).chat_template("Hi").render(example)
    assert text == "<turn>system: Hi<end> <turn>user: a<end> <turn>stream: <image><image><image><end>"


@pytest.mark.parametrize("kind", ["jaxstream", "hf", "peft"])
def test_each_conversion_watches_as_the_run_does(run, small, kind, tmp_path):
    video = Path(small[1].removeprefix("data=")).with_name("videos") / "2.mp4"
    found, wanted = (
        jaxstream.load(model, threshold=0, max_reply_tokens=3).watch(video, "thing")
        for model in (convert(run, tmp_path / kind, to=kind), run)
    )
    np.testing.assert_allclose(found.scores["relevance"], wanted.scores["relevance"], atol=1e-5)
    assert found.replies == wanted.replies != []
    if kind == "hf":
        with safe_open(next((tmp_path / kind).glob("model-*.safetensors")), "numpy") as file:
            assert {"eye.strips.weight", "bridge.linear.bias", "text.layers.1.mlp.up_proj.weight"} <= {*file.keys()}


def test_it_learns_from_rewards(settings, run, tmp_path):
    grpo = ["steps=1", "grpo.group=2", "grpo.max_reply_tokens=3", "grpo.max_replies=2", "validation.share=0"]
    train("grpo", *settings[1:], f"model.adapter={run}", *grpo, f"run_dir={tmp_path}")
    assert history(tmp_path, "sampler_gap")[0][1] < 1e-5 < history(tmp_path, "replies")[0][1]


def test_only_the_backbone_and_the_demo_know_the_family():
    root = Path(jaxstream.__file__).parent
    knowing = re.compile(
        r"LlavaOnevision|SmolVlm|Qwen\d*Vl|backbones\.\w+ import|mm_projector\.\d|spec\.pool_|isinstance\(\S*spec,"
    )
    found = {path.relative_to(root).as_posix() for path in root.rglob("*.py") if knowing.search(path.read_text())}
    assert {path for path in found if not path.startswith("model/backbones/")} == {
        "model/qwen_vl.py",
        "demo/random_model.py",
    }


def test_pixels_to_logits_agree_with_the_whole_forward_of_transformers(tmp_path):
    """transformers always pools with a stride of 2, and puts its `image_newline` after a video's last frame."""
    torch = pytest.importorskip("torch")
    import jax
    import jax.numpy as jnp
    import transformers

    from jaxstream import sharding
    from jaxstream.model.layers import bind
    from jaxstream.model.network import StreamingModel, encode_frames
    from jaxstream.training.step import Execution, hidden_states
    from tests import hf_models

    theirs, newline = hf_models.random_model(), 300
    theirs.config.video_token_id = video = 301
    theirs.get_input_embeddings().weight.data[newline] = theirs.model.image_newline.data
    source = open_model(hf_models.save(theirs, tmp_path).base)
    spec, size = source.spec.replace(pool_stride=2), hf_models.IMAGE_SIZE
    frames = np.random.default_rng(0).integers(0, 256, (3, size, size, 3), np.uint8)
    tokens = np.array([[5, 6, 7, *[-1] * (3 * 14 * 14), newline, 8, 9, 10]])

    processor = transformers.SiglipImageProcessorPil(size={"height": size, "width": size})
    pixels = processor(list(frames), return_tensors="pt").pixel_values[None]
    ids = torch.tensor(np.where((tokens < 0) | (tokens == newline), video, tokens))
    with torch.no_grad():
        wanted = theirs(input_ids=ids, pixel_values_videos=pixels).logits.numpy()

    weights = {name: jnp.asarray(tensor.read(())) for name, tensor in source.tensors.items()}
    execution = Execution(sharding.make_mesh(sharding.MeshShape(1, 1, 1), jax.devices()[:1]), jnp.float32, "blocked")

    @jax.jit
    def logits(weights):
        model, features = bind(StreamingModel(spec), weights), encode_frames(spec, "blocked", weights, frames)
        return model.logits(hidden_states(model, execution, tokens, features[None]))

    error = np.abs(logits(weights) - wanted).max() / np.abs(wanted).max()
    print(f"worst error of the logits: {error:.1e}")
    assert error < 1e-4
