"""The engine against an independent PyTorch loop."""

from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("torch")

from jaxstream.config import ModelSettings, Usage
from jaxstream.inference.loading import LoadedModel
from jaxstream.inference.settings import WatchSettings
from jaxstream.model.backbones.llava_onevision import LMMS
from jaxstream.model.weight_names import part_of
from jaxstream.weights.hf import open_base
from jaxstream.weights.load import with_new_parts
from jaxstream.weights.tensors import LazyTensor, to_files
from tests import hf_models
from tests.test_session import HEADS, table, watched
from tools.reference.model import TorchModel
from tools.reference.stream import Stream
from tools.reference.trainer import set_trained

SIZE = hf_models.IMAGE_SIZE
FRAMES = np.random.default_rng(0).integers(0, 256, (14, SIZE, SIZE, 3), np.uint8)
MESSAGES = [(0, "Find the red ball."), (3.1, "What happens in this video?")]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = hf_models.save(hf_models.random_model(), tmp_path_factory.mktemp("base")).base
    source = with_new_parts(open_base(folder), ModelSettings(), seed=0)
    random = np.random.default_rng(0)
    added = {
        name: LazyTensor.of(random.normal(0, 0.1, tensor.shape).astype(np.float32))
        for name, tensor in source.tensors.items()
        if part_of(name) in ("lora", "heads")
    }
    reference = TorchModel.load(folder, ModelSettings())
    reference.adapt()
    set_trained(reference, {name: tensor.read(()) for name, tensor in to_files(added, LMMS).items()})
    usage = Usage(system="Watch.", heads=tuple(HEADS), trigger="total", threshold=1.2)
    return replace(source, tensors={**source.tensors, **added}, usage=usage), reference.eval()


@pytest.mark.parametrize(
    "settings",
    [
        {"layout": "shared", "keep_replies": True},
        {"layout": "per-frame", "repetition_penalty": 1.5, "reply_gap": 2, "keep_replies": True},
        {"layout": "per-frame", "keep_replies": False},
        {"layout": "published", "keep_replies": False},
    ],
    ids=str,
)
def test_scores_and_replies_equal_pytorch(pair, settings):
    source, reference = pair
    model = LoadedModel.load(source, WatchSettings(max_reply_tokens=8, **settings))
    found = watched(model, FRAMES, MESSAGES)
    wanted = list(Stream(reference, source.tokenizer, model.usage, model.settings).watch(FRAMES, MESSAGES))
    np.testing.assert_allclose(table(found), [[frame[head] for head in HEADS] for frame in wanted], atol=1e-4)
    assert [moment.reply and moment.reply.tokens for moment in found] == [frame.get("reply") for frame in wanted]
    assert sum("reply" in frame for frame in wanted) > 1
