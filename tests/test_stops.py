"""Replies end at every declared stop token: here, in GRPO's rollouts, and in transformers after an export."""

import json
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

pytest.importorskip("torch")

import peft
import torch
import transformers

from jaxstream.config import GrpoSettings
from jaxstream.convert import convert
from jaxstream.data.example import Clip, Example, Message, StreamTurn
from jaxstream.data.tokenizer import Tokenizer
from jaxstream.demo.random_model import SHAPES, write_random_base
from jaxstream.errors import UserError
from jaxstream.files import write_json
from jaxstream.inference.batch import Task, run_tasks
from jaxstream.inference.engine import Engine
from jaxstream.inference.loading import LoadedModel
from jaxstream.inference.settings import WatchSettings
from jaxstream.train import train
from jaxstream.training.grpo.rollouts import Episode
from jaxstream.weights.load import open_model
from tests import test_session
from tests.test_convert import edit_json

END = "<|im_end|>"
SECOND = "<|endoftext|>"
SYSTEM = 'Say "yes" \\ {{ 猫 }}.'


@pytest.fixture
def base(tmp_path):
    """As a Qwen that is not an Instruct model: it has the markers of turns, and stops at another token alone."""
    folder = tmp_path / "base"
    write_random_base(folder, SHAPES["tiny"].model_copy(update={"tower": None}), ["say yes"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token=SECOND)
    tokenizer.chat_template = "the base's"
    tokenizer.save_pretrained(folder)
    write_json(folder / "special_tokens_map.json", {"eos_token": {"content": SECOND}})
    write_json(folder / "generation_config.json", {"eos_token_id": tokenizer.eos_token_id, "max_new_tokens": 12})
    edit_json(folder / "config.json", eos_token_id=tokenizer.eos_token_id)
    return folder


def answer(model, query):
    engine = Engine(LoadedModel.load(model, WatchSettings(max_reply_tokens=12)))
    return next(run_tasks(engine, [Task(None, [[(0, query)]])])).moment.reply


def generated(model, ids):
    return tuple(model.generate(torch.tensor([ids]))[0, len(ids) :].tolist())


def prompt(source, query):
    template = source.chat_template()
    return template.system_turn + template.message(Message("user", query)) + template.before_reply("turn")


def test_a_reply_ends_where_transformers_ends_it(base, tmp_path):
    endless = answer(base, "say").tokens
    edit_json(base / "generation_config.json", eos_token_id=[open_model(base).chat_template().end, endless[3]])
    source = open_model(base)
    wanted = generated(transformers.AutoModelForCausalLM.from_pretrained(base), prompt(source, "say"))
    assert len(wanted) <= 4 < len(endless)
    for model in (base, convert(base, tmp_path / "ours"), convert(tmp_path / "ours", tmp_path / "back", to="hf")):
        reply = answer(model, "say")
        assert (reply.tokens, reply.text) == (wanted, source.tokenizer.decode(wanted[:-1]))
    # A folder that version 0.1.0 converted has them only among the base's files.
    for name in ("tokenizer_config.json", "generation_config.json"):
        (tmp_path / "ours" / name).unlink()
    assert open_model(tmp_path / "ours").chat_template().stops == source.chat_template().stops


def test_where_stop_tokens_are_declared(base):
    end, second = open_model(base).chat_template().stops
    edit_json(base / "config.json", eos_token_id=[7, 8])
    assert open_model(base).chat_template().stops == (end, second)
    (base / "generation_config.json").unlink()
    assert open_model(base).chat_template().stops == (end, 7, 8, second)
    edit_json(base / "config.json", eos_token_id=None, text_config={"eos_token_id": 9})
    assert open_model(base).chat_template().stops == (end, 9, second)
    edit_json(base / "config.json", eos_token_id=END)
    with pytest.raises(UserError, match=r"config\.json: eos_token_id = '<\|im_end\|>' should be"):
        Tokenizer.load(base)


def test_a_tuned_base_stops_in_transformers_and_peft(base, tmp_path):
    data = tmp_path / "chat.jsonl"
    data.write_text("".join(json.dumps({"query": f"say {n}", "text": "yes"}) + "\n" for n in range(8)))
    write_json(tmp_path / "recipe.yaml", {"extends": "finetune", "prompts": {"system": SYSTEM}})
    settings = [f"data={data}", f"model.base={base}", "steps=20", "optimizer.learning_rate=0.02", "loader.workers=0"]
    settings += ["model.train=[lora,lm_head]", "validation.share=0", "validation.at_start=false"]
    run = train(str(tmp_path / "recipe.yaml"), f"run_dir={tmp_path / 'run'}", *settings).folder
    source = open_model(run)
    wanted = (*source.tokenizer.encode("yes"), source.chat_template().end)

    merged, adapter = (convert(run, tmp_path / kind, to=kind) for kind in ("hf", "peft"))
    card = {"base": transformers.AutoModelForCausalLM.from_pretrained(base)}
    code = (adapter / "README.md").read_text().split("```python")[1].split("```")[0]
    exec(code.replace('"peft"', repr(str(adapter))), card)
    assert isinstance(card["model"], peft.PeftModel)
    for folder, model in (
        (merged, transformers.AutoModelForCausalLM.from_pretrained(merged)),
        (adapter, card["model"]),
    ):
        tokenizer, ids = transformers.AutoTokenizer.from_pretrained(folder), prompt(source, "say 1")
        for system in ([], [{"role": "system", "content": SYSTEM}]):
            chat = [*system, {"role": "user", "content": "say 1"}]
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            assert text == source.tokenizer.decode(ids)
        assert (generated(model, ids), tokenizer.eos_token) == (wanted, END)
        assert model.generation_config.max_new_tokens == 12
    assert transformers.AutoConfig.from_pretrained(merged).eos_token_id == list(source.chat_template().stops)


def test_an_untrained_base_keeps_its_own_template(base, tmp_path):
    back = convert(convert(base, tmp_path / "ours"), tmp_path / "back", to="hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(back)
    assert (tokenizer.chat_template, tokenizer.eos_token) == ("the base's", SECOND)


@pytest.mark.parametrize("sampled", [True, False], ids=["sampled", "greedy"])
def test_a_rollout_stops_and_closes_its_turn(sampled):
    source = test_session.tiny_source()
    stops = range(2, 512, 2)
    source = replace(source, tokenizer=Tokenizer(source.tokenizer._backend, stops))
    model = test_session.load(source, memory="unbounded", window=512, keep_replies=True)
    turns = Message("user", "say"), StreamTurn(12), Message("assistant", "yes")
    example = Example("set", "one", Clip("a.mp4", "a.mp4", Fraction(2), 0, 12), turns)
    features = model.features(test_session.FRAMES[:12], 4)
    episode = Episode(model, GrpoSettings(), example, features, np.random.default_rng(0) if sampled else None)
    engine, replies = Engine(model, 1, 4, sampling=True), []
    while episode.is_busy:
        replies += [moment.reply.tokens for _, moment in engine.step([episode]) if moment.reply]
    assert any(reply[-1] in stops for reply in replies[:-1])
    assert not any(token in stops for reply in replies for token in reply[:-1])
    actions = [episode.tokens[choice.position + 1] for choice in episode.token_actions]
    end, said = source.chat_template().end, [token for reply in replies for token in reply]
    # The trainer finds each sampled action in `tokens`. Otherwise the marker takes its place, as in `watch`.
    assert actions[:-1] == (said if sampled else [end if token in stops else token for token in said])[:-1]
    assert episode.tokens.count(end) >= episode.tokens.count(source.tokenizer.marker_id("<|im_start|>")) - 1
