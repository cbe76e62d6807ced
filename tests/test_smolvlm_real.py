"""The published SmolVLM2-256M, on real video, beside transformers."""

import itertools
from fractions import Fraction

import pytest

pytest.importorskip("torch")

import torch
import transformers

from jaxstream.data.video import read_frames
from jaxstream.files import read_json
from jaxstream.inference.loading import LoadedModel
from jaxstream.inference.settings import WatchSettings
from tests.closeness import assert_close
from tests.test_families import errors_of_a_step, pair_of, watched
from tests.test_parity_real import from_hub
from tools.benchmark.weights import REAL


@pytest.fixture(scope="module")
def folder():
    return from_hub(REAL["smolvlm"])


def frames_of(shared, name, count):
    return list(itertools.islice(read_frames(shared / "data" / name, Fraction(1)), count))


def test_a_step_agrees_with_transformers_and_peft(folder, shared):
    frames = frames_of(shared, "videos/natural/cockatoo.mp4", 3)
    assert_close("SmolVLM2-256M", errors_of_a_step(*pair_of(folder, deviation=0.01), frames))


@pytest.fixture(scope="module")
def describers(folder):
    """New LoRA changes nothing, and the heads only have it speak."""
    source, _ = pair_of(folder, deviation=0)
    settings = WatchSettings(fps=1, trigger="total", threshold=0.75, max_reply_tokens=24)
    return LoadedModel.load(source, settings), transformers.AutoModelForImageTextToText.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "word"),
    [
        ("videos/natural/cockatoo.mp4", "cage"),
        ("videos/natural/bottle-detection.mp4", "bottle"),
        ("falls/subject4-fall-01.mp4", "bed"),
    ],
)
def test_it_describes_a_clip_as_transformers_does(folder, describers, shared, name, word):
    (ours, theirs), frames, question = describers, frames_of(shared, name, 2), "Describe this video."
    reply = watched(ours, frames, 2, [(0, question)])[-1].reply

    video = [part for n in range(2) for part in ({"type": "text", "text": f"\nFrame from 00:0{n}:"}, {"type": "image"})]
    messages = [{"role": "user", "content": content} for content in ([{"type": "text", "text": question}], video)]
    tokenizer, stock = transformers.AutoTokenizer.from_pretrained(folder), read_json(folder / "chat_template.json")
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **stock)
    frame = f"<fake_token_around_image><global-img>{'<image>' * 64}<fake_token_around_image>"
    ids = tokenizer(text.replace("<image>", frame), return_tensors="pt").input_ids
    processor = transformers.SmolVLMImageProcessorPil.from_pretrained(folder, do_image_splitting=False)
    with torch.no_grad():
        pixels = processor([frames], return_tensors="pt").pixel_values
        said = theirs.generate(input_ids=ids, pixel_values=pixels, max_new_tokens=24, do_sample=False, use_cache=True)
    print(f"\n{name}: {reply.text}")
    assert list(reply.tokens) == said[0, ids.shape[1] :].tolist()
    assert (
        reply.text == tokenizer.decode(reply.tokens, skip_special_tokens=True).removeprefix(" ") and word in reply.text
    )
