"""SmolVLM2, Qwen2.5-VL and Qwen3-VL against the whole models of transformers, from pixels and text to gradients."""

import functools
from dataclasses import replace
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("torch")

import torch
import transformers

from jaxstream import sharding
from jaxstream.config import Config, Lora, ModelSettings, Usage
from jaxstream.data.example import Clip, Example, Message, StreamTurn
from jaxstream.inference.batch import Seen, Task, run_tasks
from jaxstream.inference.engine import Engine
from jaxstream.inference.loading import LoadedModel
from jaxstream.inference.session import Session
from jaxstream.inference.settings import WatchSettings
from jaxstream.model.layers import bind
from jaxstream.model.lora import PROJECTIONS
from jaxstream.model.network import StreamingModel, encode_frames
from jaxstream.model.weight_names import TOWER, part_of
from jaxstream.training.loss import LossInputs, weighted_terms
from jaxstream.training.step import Execution, hidden_states, next_token_log_probabilities
from jaxstream.weights.hf import open_base
from jaxstream.weights.load import with_new_parts
from jaxstream.weights.tensors import LazyTensor, to_files
from tests import families
from tests.closeness import assert_close, error
from tests.families import FAMILIES, SIZES
from tools.reference.loss import example_loss
from tools.reference.model import TorchExample
from tools.reference.stock import StockModel, StockStream
from tools.reference.stream import head_score
from tools.reference.trainer import set_trained

HEADS = ("informative", "relevance", "uncertainty")
QUERY = "Find the red ball."
LOSS = Config().loss


def pair_of(folder, deviation=0.1, **options):
    """Gives our model and theirs, with the same random LoRA and heads."""
    settings = ModelSettings(train=("lora", "projector", "heads"), lora=Lora(dropout=0, targets=PROJECTIONS), **options)
    source, random = with_new_parts(open_base(folder), settings, seed=0), np.random.default_rng(0)
    added = {
        name: LazyTensor.of(random.normal(0, deviation, tensor.shape).astype(np.float32))
        for name, tensor in source.tensors.items()
        if part_of(name) in ("lora", "heads")
    }
    theirs = StockModel(transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32), settings)
    theirs.adapt()
    set_trained(theirs, {name: x.read(()) for name, x in to_files(added, source.spec.adapter_names[0]).items()})
    return replace(source, tensors={**source.tensors, **added}, usage=source.usage.replace(heads=HEADS)), theirs.eval()


@pytest.fixture(scope="module", params=FAMILIES)
def pair(request, tmp_path_factory):
    folder = families.save(request.param, tmp_path_factory.mktemp(request.param))
    return pair_of(folder, **families.settings_of(request.param))


def example_of(frames, *turns, first=0, **labels):
    clip = Clip("", "", Fraction(2), first, len(frames), aspect=frames[0].shape[1] / frames[0].shape[0])
    return Example("", "", clip, turns, {name: np.array(values, np.float32) for name, values in labels.items()})


def errors_of_a_step(source, theirs, frames, *, unrolled=False):
    """Compares the logits, the heads, the loss and the gradient of all that trains, on three frames."""
    turns = Message("user", QUERY), StreamTurn(2), Message("assistant", "A blue square comes."), StreamTurn(1)
    example = example_of(frames, *turns, first=19, informative=[0, 1, 0], relevance=[0.2, 1, 0])
    spec, template = source.spec, source.chat_template()
    tokens, ends, learned = (x[None] for x in template.encode(example))
    mesh = sharding.make_mesh(sharding.MeshShape(1, 1, 1), jax.devices()[:1])
    execution, terms = Execution(mesh, jnp.float32, "blocked", unrolled=unrolled), weighted_terms(LOSS, HEADS)
    weights = {name: jnp.asarray(tensor.read(()), jnp.float32) for name, tensor in source.tensors.items()}
    trained = {name: x for name, x in weights.items() if part_of(name) in theirs.settings.train}
    tower = {name: x for name, x in weights.items() if name.startswith(TOWER)}
    pixels = np.stack([template.geometry.preprocess(rgb) for rgb in frames])
    features = jax.jit(functools.partial(encode_frames, spec, "blocked"))(tower, pixels)

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def step(trained, weights, features):
        model = bind(StreamingModel(spec), weights | trained)
        hidden = hidden_states(model, execution, tokens, features[None], np.concatenate([ends, learned], axis=1))
        values, at_text = model.head_values(hidden[0, :3]), hidden[:, 3:]
        losses = -next_token_log_probabilities(model, execution, at_text, tokens, learned)[0]
        labelled = {name: jnp.ones(3, bool) for name in example.labels}
        inputs = LossInputs(values, model.scores(values), example.labels, labelled, losses, np.ones(len(losses), bool))
        loss = sum(weight * term.function(inputs, LOSS) for term, weight in terms.values())
        return loss, (inputs.scores, model.logits(at_text[0]))

    (loss, (scores, logits)), gradients = step(trained, weights, features)

    given = TorchExample.of(tokens[0], ends[0], learned[0], example.labels)
    theirs.zero_grad()
    outputs = theirs(given, families.pixels(theirs.config, frames))
    (wanted := example_loss(outputs, given, LOSS)).backward()
    errors = {("loss",): error(loss, wanted.item()), ("logits",): error(logits, outputs.text_logits.detach())}
    for name, kind in spec.heads:
        errors["heads", name] = error(scores[name], [head_score(kind, x).item() for x in outputs.heads[name]])
    found = to_files({name: LazyTensor.of(np.asarray(x)) for name, x in gradients.items()}, spec.adapter_names[0])
    assert found.keys() == theirs.trained().keys()
    for name, parameter in theirs.trained().items():
        assert parameter.grad.any()
        errors["lora" if "lora" in name else "other gradients", name] = error(found[name].read(()), parameter.grad)
    return errors


@pytest.mark.parametrize(("shape", "unrolled"), [("landscape", False), ("portrait", True)])
def test_a_step_agrees_with_transformers_and_peft(pair, shape, unrolled):
    errors = errors_of_a_step(*pair, families.frames(3, SIZES[shape]), unrolled=unrolled)
    assert_close(f"{pair[0].spec.family}, {shape}", errors)


def watched(model, frames, chunk=None, messages=((0, QUERY),)):
    events = run_tasks(Engine(model, chunk=chunk), [Task(frames, [messages])])
    return [event.moment for event in events if isinstance(event, Seen)]


def table(results):
    return np.array([[result.scores[head] for head in HEADS] for result in results])


def scores_of(theirs, hidden):
    logits = theirs.head_logits(hidden)
    return np.array([[head_score(theirs.settings.heads[x], one).item() for one in logits[x]] for x in HEADS]).T


@pytest.mark.parametrize(("layout", "chunk"), [("shared", 3), ("per-frame", 1)])
def test_a_stream_in_chunks_equals_one_pass_of_transformers(pair, layout, chunk):
    (source, theirs), frames = pair, families.frames(7, SIZES["portrait"])
    model = LoadedModel.load(source, WatchSettings(replies=False, layout=layout))
    found = watched(model, frames, chunk, [(0, QUERY), (1.9, "What happens?")])
    stream = functools.partial(StreamTurn, per_frame=layout == "per-frame")
    turns = Message("user", QUERY), stream(4), Message("user", "What happens?"), stream(3)
    given = TorchExample.of(*model.template.encode(example_of(frames, *turns)), {})
    with torch.no_grad():
        wanted = scores_of(theirs, theirs(given, families.pixels(theirs.config, frames)).hidden[given.frame_ends])
    assert error(table(found), wanted) < 1e-4


def test_replies_equal_those_on_the_cache_of_transformers(pair):
    (source, theirs), frames = pair, families.frames(5, SIZES["landscape"])
    model = LoadedModel.load(source, WatchSettings(threshold=-1, reply_gap=1, max_reply_tokens=6))
    stream = StockStream(theirs, model.template, model.usage, model.settings)
    wanted, found = list(stream.watch(map(model.geometry.preprocess, frames), [(0, QUERY)])), watched(model, frames, 3)
    assert [result.reply and result.reply.tokens for result in found] == [frame.get("reply") for frame in wanted]
    assert sum("reply" in frame for frame in wanted) == 3
    assert error(table(found), [[frame[head] for head in HEADS] for frame in wanted]) < 1e-4


def with_the_rule(theirs, tokens, pixels, sink, window):
    """Gives transformers' final states, with its attention replaced by a plain statement of the cache's rule.

    Its queries and keys are already rotated by their own positions. A query past the window is rotated back, and then
    to the position of the token that first filled the window, before it meets the sink.
    """
    decoder, rotations = theirs.model.get_decoder(), []
    i, j = torch.arange(len(tokens))[:, None], torch.arange(len(tokens))

    def rotated(x, cos, sin):
        return x * cos + torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1) * sin

    def attention(module, q, k, v, *_, scaling, **__):
        (cos, sin), near = rotations[0], j.clamp(max=sink + window - 1)
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        for_sink = rotated(rotated(q, cos, -sin), cos[:, near], sin[:, near])
        scores = torch.where(j < sink, for_sink @ k.mT, q @ k.mT) * scaling
        visible = (j <= i) & ((j < sink) | (j > i - window))
        return (scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v).transpose(1, 2), None

    transformers.AttentionInterface.register("rule", attention)
    hook = decoder.rotary_emb.register_forward_hook(lambda _, __, output: rotations.append(output))
    before, decoder.config._attn_implementation = decoder.config._attn_implementation, "rule"
    try:
        with torch.no_grad():
            tokens = torch.tensor(tokens)
            return theirs.states(tokens, (tokens < 0).nonzero()[:, 0], pixels, use_cache=False)
    finally:
        hook.remove()
        decoder.config._attn_implementation = before


@pytest.mark.parametrize(("window", "speaks"), [(71, False), (64, True)], ids=["fills in a frame", "with replies"])
def test_past_the_window_a_stream_follows_the_rule(pair, window, speaks):
    """The stream changes its shape on the way. Its replies stay in the context, so the window can fill within one."""
    source, theirs = pair
    frames = [*families.frames(6, SIZES["landscape"]), *families.frames(6, SIZES["portrait"])]
    options = {"threshold": -1, "reply_gap": 2, "keep_replies": True} if speaks else {"replies": False}
    model = LoadedModel.load(source, WatchSettings(window=window, max_reply_tokens=40, **options))
    template, found = model.template, watched(model, frames, 2)

    tokens, ends, after = (
        template.system_turn + template.message(Message("user", QUERY), template.after_system),
        [],
        "turn",
    )
    sink = len(tokens + template.before_frame("turn", per_frame=False))
    for rgb, result in zip(frames, found, strict=True):
        size = model.geometry.preprocess(rgb).shape[1::-1]
        tokens += template.before_frame(after, per_frame=False) + template.stamp(result.time) + template.frame(size)
        ends.append(len(tokens) - 1)
        after = "turn" if result.reply else "frame"
        if result.reply:
            body = [token for token in result.reply.tokens if token not in template.stops]
            tokens += [*template.before_reply("frame"), *body, template.end]
    hidden = with_the_rule(theirs, tokens, families.pixels(theirs.config, frames), sink, window)
    assert len(tokens) > sink + 3 * window
    assert error(table(found), scores_of(theirs, hidden[ends])) < 1e-4
    if speaks:
        said = slice(ends[0] + len(template.before_reply("frame")), None)
        greedy = theirs.lm_head(hidden[said]).argmax(-1).tolist()
        assert list(found[0].reply.tokens) == greedy[: len(found[0].reply.tokens)]


def test_a_live_stream_takes_timestamps_of_any_length(pair):
    """The last of these is too long for one step."""
    (source, theirs), frames, times = pair, families.frames(3, SIZES["landscape"]), [0.5, 1234.5, 1e30]
    model = LoadedModel.load(replace(source, usage=Usage(heads=HEADS)), WatchSettings(replies=False))
    session, stream = Session(model, QUERY), StockStream(theirs, model.template, model.usage, model.settings)
    stream.say(QUERY)
    for time, rgb in zip(times, frames, strict=True):
        wanted = stream.push(time, model.geometry.preprocess(rgb))
        assert error(table(session.push(rgb, time)), [[wanted[head] for head in HEADS]]) < 1e-4
