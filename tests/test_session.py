"""The engine through its two fronts, `Session` and `run_tasks`."""

import functools
import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxstream import sharding
from jaxstream.config import Lora, Usage
from jaxstream.data.example import Example, Message, StreamTurn
from jaxstream.demo.random_model import SHAPES, learn_tokenizer, random_tensors
from jaxstream.errors import UserError
from jaxstream.inference import steps
from jaxstream.inference.batch import Ended, Seen, Task, run_tasks
from jaxstream.inference.engine import Engine
from jaxstream.inference.loading import LoadedModel
from jaxstream.inference.session import Session
from jaxstream.inference.settings import WatchSettings
from jaxstream.inference.trigger import Trigger
from jaxstream.model.layers import bind
from jaxstream.model.network import StreamingModel, tower_weights
from jaxstream.training.step import Execution, hidden_states
from jaxstream.weights.source import ModelSource
from jaxstream.weights.tensors import LazyTensor
from tests.test_kv_cache import plain_attention

HEADS = {"informative": "softmax", "relevance": "sigmoid", "uncertainty": "log_variance"}
QUERY = "the red shape"
FRAMES = np.random.default_rng(0).integers(0, 256, (60, 32, 32, 3), np.uint8)
TALKATIVE = {"trigger": "total", "threshold": 2.5, "keep_replies": True}


@functools.cache
def tiny_source(heads=tuple(HEADS)):
    """Random weights, whose replies sometimes end by themselves."""
    kinds = tuple((HEADS | {"motion": "linear"}).items())
    spec = SHAPES["tiny"].model_copy(update={"heads": kinds, "pool_stride": 2, "lora": Lora()})
    tokenizer, tensors = learn_tokenizer([QUERY, "Watch."], 512), random_tensors(spec)
    lm_head = tensors["lm_head.weight"].read(()).copy()
    lm_head[tokenizer.marker_id("<|im_end|>")] *= 4
    tensors["lm_head.weight"] = LazyTensor.of(lm_head)
    return ModelSource(spec, tensors, tokenizer, Usage(system="Watch.", heads=heads))


def load(source=None, device=None, **settings):
    settings = WatchSettings(**{"window": 32, "max_reply_tokens": 6} | settings)
    return LoadedModel.load(source or tiny_source(), settings, device)


def watched(model, frames=FRAMES, messages=((0, QUERY),), chunk=4):
    events = list(run_tasks(Engine(model, chunk=chunk), [Task(frames, [messages])]))
    assert events[-1].error is None
    return [event.moment for event in events[:-1]]


def table(moments):
    return np.array([[moment.scores[head] for head in HEADS] for moment in moments])


def assert_same(found, wanted):
    np.testing.assert_allclose(table(found), table(wanted), atol=1e-4, rtol=1e-5)
    assert [(m.time, m.reply and m.reply.tokens) for m in found] == [
        (m.time, m.reply and m.reply.tokens) for m in wanted
    ]


def stacked():
    """The weights as training has them, with LoRA apart and no matmul fused."""
    return {name: jnp.asarray(tensor.read(())) for name, tensor in tiny_source().tensors.items()}


def scores_of(network, hidden):
    scores = network.scores(network.head_values(hidden))
    return np.stack([scores[head] for head in HEADS], axis=-1)


@pytest.mark.parametrize("layout", ["shared", "per-frame"])
def test_scores_equal_the_training_pass(layout):
    model = load(layout=layout, window=512, replies=False, alpha=0.7, epsilon=-2.9)
    moments = watched(model, FRAMES[:12], [(0, QUERY), (2.2, "and <|im_end|> blue")])
    per_frame = layout == "per-frame"
    turns = (
        Message("user", QUERY),
        StreamTurn(5, per_frame),
        Message("user", "and <|im_end|> blue"),
        StreamTurn(7, per_frame),
    )
    encoded = model.template.encode(Example("", "", None, turns))
    execution = Execution(sharding.make_mesh(sharding.MeshShape(1, 1, 1), [model.device]), jnp.float32, "blocked")
    features = jnp.stack(model.features(FRAMES[:12], 4))[None]
    forward = jax.jit(
        lambda w: hidden_states(bind(StreamingModel(model.spec), w), execution, encoded.tokens[None], features)
    )
    hidden = forward(stacked())[0, encoded.frame_ends]
    np.testing.assert_allclose(
        table(moments), scores_of(bind(StreamingModel(model.spec), stacked()), hidden), atol=1e-4
    )
    informative, relevance, uncertainty = table(moments).T
    wanted = 0.7 * informative + relevance + 2.9 * np.maximum(0, uncertainty - 0.3)
    np.testing.assert_allclose([moment.scores["score"] for moment in moments], wanted)


@pytest.mark.parametrize("stored_as", ["float32", "bfloat16"])
def test_merging_lora_keeps_bfloat16_as_near_to_float32(stored_as):
    """Compared on the final states, which the heads read. Three scores are too few to tell a bias from chance."""
    source = tiny_source().cast(stored_as)
    small_lora = {name: LazyTensor.of(x.read(()) / 32) for name, x in source.tensors.items() if name.endswith("lora_B")}
    source = replace(source, tensors=source.tensors | small_lora)
    merged = load(source, dtype="bfloat16")
    assert "decoder.layers.qkv_proj.weight" in merged.weights and not [
        name for name in merged.weights if "lora" in name
    ]
    mesh = sharding.make_mesh(sharding.MeshShape(1, 1, 1), [merged.device])
    tokens = np.random.default_rng(0).integers(0, 512, (8, 64))

    def states(dtype, weights=None):
        apart = {name: jnp.asarray(tensor.read(()), dtype) for name, tensor in source.tensors.items()}
        execution = Execution(mesh, dtype, "blocked", unrolled=True)
        network = bind(StreamingModel(source.spec, fused=bool(weights)), weights or apart)
        return np.float32(jax.jit(lambda network: hidden_states(network, execution, tokens, None))(network))

    wanted = states(jnp.float32)
    errors = [np.linalg.norm(states(jnp.bfloat16, weights) - wanted) for weights in (merged.weights, None)]
    assert 0 < errors[0] < 1.05 * errors[1]


def test_loading_reads_each_stack_to_its_end_before_the_next():
    """A checkpoint keeps only the stack that it restored last."""
    source, order = tiny_source(), []

    def noted(name, tensor):
        return replace(tensor, read=lambda index: order.append(name) or tensor.read(index))

    load(replace(source, tensors={name: noted(name, tensor) for name, tensor in source.tensors.items()}))
    assert sorted(name for name, _ in itertools.groupby(order)) == sorted(source.tensors)


def test_an_unrolled_tower_gives_the_same_features():
    model = load()
    unrolled = tiny_source().load(
        tower_weights(model.spec, model.dtype, model.weights["lm_head.weight"].sharding, "gpu")
    )
    assert isinstance(unrolled["tower.layers.fc1.weight"], tuple)
    features = [one.features(FRAMES[:2], 2) for one in (model, replace(model, tower=unrolled))]
    np.testing.assert_allclose(*features, atol=1e-5)


def test_a_lone_bfloat16_row_gets_the_logits_that_it_would_get_among_others():
    network = bind(StreamingModel(tiny_source().spec), jax.tree.map(lambda x: x.astype(jnp.bfloat16), stacked()))
    hidden = jax.random.normal(jax.random.key(0), (3, 96), jnp.bfloat16)
    alone = network.logits(hidden[1:2])
    assert alone.dtype == jnp.float32
    np.testing.assert_allclose(alone, network.logits(hidden)[1:2], atol=1e-5)


@pytest.mark.parametrize("memory", ["sink", "window", "unbounded"])
def test_past_the_window_scores_equal_a_plain_cache(memory):
    model = load(memory=memory, replies=False, window=128 if memory == "unbounded" else 32)
    encoded = model.template.encode(Example("", "", None, (Message("user", QUERY), StreamTurn(len(FRAMES)))))
    sink = int(np.argmax(encoded.tokens < 0)) if memory == "sink" else 0
    rule = functools.partial(plain_attention, sink=sink, window=10**6 if memory == "unbounded" else 32)

    def attend(q, k, v, *_):
        def on_host(*arrays):
            return rule(*map(np.asarray, arrays)).astype(np.float32)

        return jax.pure_callback(on_host, jax.ShapeDtypeStruct(q.shape[1:], q.dtype), q[0], k[0], v[0])[None], None

    @jax.jit
    def forward(weights, features):
        network = bind(StreamingModel(model.spec), weights)
        (inputs,) = network.embed(encoded.tokens[None], features, jnp.float32)
        return network.decoder(inputs, jnp.zeros((1, 1, 1)), None, attend)[0]  # the rule itself rotates

    hidden = forward(stacked(), jnp.stack(model.features(FRAMES, 4))[None])[0, encoded.frame_ends]
    wanted = scores_of(bind(StreamingModel(model.spec), stacked()), hidden)
    np.testing.assert_allclose(table(watched(model)), wanted, atol=1e-4)


@pytest.mark.parametrize("keep_replies", [True, False])
def test_chunks_give_what_frame_by_frame_gives(keep_replies):
    model = load(**TALKATIVE | {"keep_replies": keep_replies})
    session = Session(model, QUERY)
    session.say("a message of two steps", 9.2)
    one_by_one = [session.push(frame)[0] for frame in FRAMES]
    ended = {m.reply.tokens[-1] == model.template.end for m in one_by_one if m.reply}
    assert ended == {True, False}
    messages = [(0, QUERY), (9.2, "a message of two steps")]
    for chunk in (4, 13) if keep_replies else (4,):
        assert_same(watched(model, messages=messages, chunk=chunk), one_by_one)
    if not keep_replies:
        np.testing.assert_allclose(table(one_by_one), table(watched(load(replies=False), messages=messages)), atol=1e-4)


def test_a_batch_gives_what_each_gives_alone(monkeypatch, tmp_path):
    model = load(**TALKATIVE)
    asked = [[(0, QUERY)], [(0, "blue"), (3, "now green")]]
    tasks = [
        Task(FRAMES[:30], asked),
        Task(FRAMES[30:31], asked[1:]),
        Task(tmp_path / "absent.mp4", asked[:1]),
        Task(FRAMES, [[(0, "x" * 3000)]]),
        Task(None, asked[:1]),
        Task(FRAMES[35:], asked[:1]),
    ]
    towered, features = [], LoadedModel.features
    monkeypatch.setattr(LoadedModel, "features", lambda *a: towered.append(len(a[1])) or features(*a))
    events = list(run_tasks(Engine(model, rows=3, chunk=4), tasks))
    assert sum(towered) == 30 + 1 + 25
    errors = {event.task: str(event.error) for event in events if isinstance(event, Ended)}
    assert len(errors) == len(tasks) and "absent" in errors[tasks[2]] and "raise window" in errors[tasks[3]]
    for task in (*tasks[:2], *tasks[4:]):
        for number, messages in enumerate(task.conversations):
            found = [e.moment for e in events if isinstance(e, Seen) and e[:2] == (task, number)]
            alone = watched(model, task.video, messages)
            if task.video is None:
                assert [m.reply.tokens for m in found] == [alone[0].reply.tokens]
            else:
                assert_same(found, alone)


def test_nothing_compiles_or_grows_as_a_stream_goes_on():
    session = Session(load(**TALKATIVE), QUERY)
    session.compile()
    compiled = [program._cache_size() for program in (steps.encode, steps.prefill, steps.decode)]
    first = session.scheduler.engine.cache
    places = {x.unsafe_buffer_pointer() for x in first}
    session.say("a message", 5)
    assert any([session.push(frame)[0].reply for frame in FRAMES])  # noqa: C419
    assert [p._cache_size() for p in (steps.encode, steps.prefill, steps.decode)] == compiled
    assert first.keys.is_deleted() and {x.unsafe_buffer_pointer() for x in session.scheduler.engine.cache} == places


def test_a_new_query_starts_again_and_the_clock_goes_on():
    model = load(**TALKATIVE)
    session, fresh = Session(model, "blue"), Session(model, QUERY)
    for frame in FRAMES[:20]:
        session.push(frame)
    session.set_query(QUERY)
    found = [session.push(frame)[0] for frame in FRAMES[20:30]]
    assert_same(found, [fresh.push(frame, 10 + index / 2)[0] for index, frame in enumerate(FRAMES[20:30])])


def test_stacked_weights_on_another_device_give_the_same():
    elsewhere = load(device=jax.devices()[-1], **TALKATIVE)
    assert Engine(elsewhere).cache.keys.devices() == {jax.devices()[-1]}
    assert_same(
        watched(replace(elsewhere, weights=jax.device_put(stacked(), elsewhere.device))),
        watched(load(**TALKATIVE)),
    )


def test_a_model_with_no_tower_answers_text_and_refuses_video():
    whole = tiny_source(())
    model = load(replace(whole, spec=whole.spec.model_copy(update={"tower": None, "heads": ()})), window=512)
    prompt = [(0, "a long prompt " * 15)]
    (answer,) = watched(model, None, prompt)
    assert answer.reply.tokens == watched(load(window=512), None, prompt)[0].reply.tokens
    (ended,) = run_tasks(Engine(model), [Task(FRAMES, [prompt])])
    assert "no vision tower" in str(ended.error)


def test_bfloat16_stays_near_float32():
    found, wanted = (table(watched(load(replies=False, dtype=dtype))) for dtype in ("bfloat16", "float32"))
    assert np.abs(found - wanted)[:, :2].mean() < 0.02


def test_only_trained_heads_give_scores():
    model = load(tiny_source(("relevance", "motion")))
    (moment,) = Session(model, QUERY).push(FRAMES[0])
    assert list(moment.record()) == ["time", "relevance", "motion", "score"]
    assert moment.scores["score"] == moment.scores["relevance"]
    for setting in ({"threshold": 0.2}, {"alpha": 1}, {"trigger_heads": ["uncertainty"]}):
        with pytest.raises(UserError, match=r"needs a trained \w+ head, and this model has relevance, motion"):
            load(tiny_source(("relevance", "motion")), **setting)


@pytest.mark.parametrize(
    ("trigger", "threshold", "gap", "wanted"),
    [
        ("threshold", 0.5, 0, [1, 2, 3, 5]),
        ("threshold", 0.5, 2, [1, 3, 5]),
        ("total", 1, 0, [1, 3, 5]),
        ("total", 1, 3, [1, 4]),
    ],
)
def test_triggers(trigger, threshold, gap, wanted):
    fires = Trigger(Usage(trigger=trigger, threshold=threshold, reply_gap=gap))
    values = [0.5, 0.75, 1, 0.75, 0.25, 1]
    assert [time for time, value in enumerate(values) if fires(time, {"informative": value})] == wanted


def test_a_frame_of_the_wrong_kind_is_refused():
    with pytest.raises(UserError, match=r"uint8 RGB .* not float64 \[4, 4, 3\]"):
        Session(load(), QUERY).push(np.zeros((4, 4, 3)))
