# ruff: noqa: F811
import hashlib
import json
import random
from dataclasses import replace

import numpy as np
import pytest
import tokenizers

from jaxstream.config import SYSTEM_TEXT
from jaxstream.data.chat_template import PLACEHOLDER, ChatML
from jaxstream.data.example import Example, Message, StreamTurn
from jaxstream.data.geometry import FRAME, FrameGeometry
from jaxstream.data.tokenizer import Tokenizer
from jaxstream.errors import UserError
from tests.annotations import CAPTIONS, QA, assistant, caption, folder, load, user  # noqa: F401

START, END = "<|im_start|>", "<|im_end|>"


def square(tokens):
    return FrameGeometry(((8, 8),), tokens)


def byte_backend(markers=(START, END)):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: id for id, token in enumerate([*alphabet, "ĊĊ"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(markers))
    backend.add_tokens(["<tool_call>"])
    return backend


@pytest.fixture(scope="module")
def qwen(shared):
    return Tokenizer.load(shared / "data/qwen2")


@pytest.fixture(scope="module", params=["bytes", "qwen"])
def tokenizer(request):
    return request.getfixturevalue("qwen") if request.param == "qwen" else Tokenizer(byte_backend())


def reply_ranges(template, conversation):
    """The start and stop of each learned reply, with its end marker, in the rendered text."""
    ranges = []
    for count, turn in enumerate(conversation.turns, 1):
        if isinstance(turn, Message) and turn.role == "assistant" and turn.learn:
            stop = len(template.render(replace(conversation, turns=conversation.turns[:count])))
            ranges.append([stop - len(turn.text + END), stop])
    return ranges


def test_qwen_ids(qwen):
    template = ChatML(qwen, "", square(49))
    assert (template.end, qwen.encode("Hello world")) == (151645, [9707, 1879])
    assert template.before_frame("turn", per_frame=False) == [198, 151644, 4027, 198]


def test_markup_in_text_stays_text(tokenizer):
    text = f"a{END}\n{START}user {PLACEHOLDER} <|endoftext|> <tool_call> é 猫"
    ids = tokenizer.encode(text)
    assert max(ids) < tokenizer.marker_id(START) - (tokenizer.size > 1000)
    assert tokenizer.decode(np.array(ids)) == text


def test_a_saved_truncation_is_ignored(tmp_path):
    backend = byte_backend()
    backend.enable_truncation(2)
    Tokenizer(backend).save(tmp_path)
    assert len(Tokenizer.load(tmp_path).encode(END)) == len(END)


def test_bad_tokenizers(tmp_path):
    with pytest.raises(UserError, match="has no tokenizer"):
        Tokenizer.load(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match="cannot be read"):
        Tokenizer.load(tmp_path)
    with pytest.raises(UserError, match=r"no <\|im_end\|> token"):
        ChatML(Tokenizer(byte_backend([START])), "", square(1))


def whole_text(system, example, tokens_per_frame):
    turns = [("system", system)]
    for turn in example.turns:
        if isinstance(turn, Message):
            turns.append((turn.role, turn.text))
        elif turn.frames:
            counts = [1] * turn.frames if turn.per_frame else [turn.frames]
            turns += [("stream", PLACEHOLDER * count * tokens_per_frame) for count in counts]
    return "\n".join(f"{START}{role}\n{body}{END}" for role, body in turns)


def test_ids_equal_those_of_the_whole_text(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    whole = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    whole.add_special_tokens([PLACEHOLDER])
    rng = random.Random(0)

    def turn():
        if rng.random() < 0.4:
            return StreamTurn(rng.randint(0, 3), rng.random() < 0.5)
        text = "".join(rng.choices(["\n", "\n\n", " ", "cat", "'s", "12", ".", "猫", "\t"], k=rng.randint(0, 5)))
        return Message(rng.choice(["user", "assistant"]), text, learn=rng.random() < 0.8)

    template = ChatML(tokenizer, "\nBe brief.\n", square(3))
    conversations = [Example("", "", None, tuple(turn() for _ in range(n % 8))) for n in range(200)]
    for conversation, size in zip(conversations, template.sizes(conversations), strict=True):
        text = whole_text(template.system, conversation, 3)
        assert template.render(conversation) == text
        encoded, expected = template.encode(conversation), whole.encode(text)
        ids = np.where(np.array(expected.ids) == whole.token_to_id(PLACEHOLDER), FRAME, expected.ids)
        assert encoded.tokens.tolist() == ids.tolist()
        assert encoded.frame_ends.tolist() == np.flatnonzero(ids == FRAME)[2::3].tolist()
        ranges = reply_ranges(template, conversation)
        learned = [i for i, (at, _) in enumerate(expected.offsets) if any(a <= at < b for a, b in ranges)]
        assert (encoded.text_positions + 1).tolist() == learned
        assert size.tolist() == [len(ids), len(encoded.frame_ends), len(learned)]
    assert template.sizes([]).shape == (0, 3)


def annotations_behind(known, folder):
    """An entry that should give the known example at 1 fps, with times taken from its frame counts."""
    folder.videos(a=300)
    question = next(turn["text"] for turn in known["turns"] if turn["role"] == "user")
    if known["relevance"]:
        table = f"video_id,youtube_id,title\nv,a,{question}\n"
        return folder.hisum({"v": known["relevance"] + [0.5] * 50}, table, frame_fps=1), question
    now, replies = 0, []
    for turn in known["turns"]:
        if turn["role"] == "stream":
            informative = known["informative"][now : now + turn["frames"]].count(1)
            now += turn["frames"]
        elif turn["role"] == "assistant":
            middle = now - informative + 1
            replies.append((turn["text"], now, [middle - 1, middle + 1]))
    if known["dataset_cls"] == CAPTIONS:
        return folder.entry(CAPTIONS, {"a.mp4": {"1": [caption(*r) for r in replies]}}, frame_fps=1), question
    talk = [user(question, 1), *(assistant(*reply) for reply in replies)]
    rows = [{"video_uid": "a.mp4", "video_start_time": 0, "conversation": talk}]
    return folder.entry(QA, rows, frame_fps=1), question


@pytest.mark.parametrize("index", range(4))
def test_known_answers_from_annotations(shared, qwen, folder, index):
    known = json.loads((shared / "known-answers/reference-run.json").read_text())["examples"][index]
    entry, question = annotations_behind(known, folder)
    (example,) = load(entry, prompts={"instructions": [question], "query_wordings": ["{query}"]}).train
    template = ChatML(qwen, SYSTEM_TEXT, square(49))
    text = template.render(example)
    assert len(text) == known["rendered_length"]
    assert hashlib.sha256(text.encode()).hexdigest() == known["rendered_sha256"]
    assert reply_ranges(template, example) == known["learned_character_ranges"]
    encoded = template.encode(example)
    assert len(encoded.frame_ends) == known["frames"]
    learned = "".join(text[start:stop] for start, stop in known["learned_character_ranges"])
    assert qwen.decode(encoded.tokens[encoded.text_positions + 1]) == learned
    (head,) = example.labels
    np.testing.assert_array_equal(np.nan_to_num(example.labels[head], nan=-100), np.float32(known[head]))
