import functools
import json
import math
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxstream import runtime
from jaxstream.config import LossSettings, OptimizerSettings
from jaxstream.demo.random_model import SHAPES, random_tensors
from jaxstream.errors import UserError
from jaxstream.model import attention as kernels
from jaxstream.model.lora import Dropout
from jaxstream.model.network import parameter_shapes
from jaxstream.model.weight_names import part_of
from jaxstream.recipes import load_config
from jaxstream.training import loss
from jaxstream.training.step import learning_rate
from jaxstream.weights.load import with_new_parts
from jaxstream.weights.source import ModelSource
from tests.closeness import attention_errors

NAN = math.nan


@pytest.mark.parametrize(
    ("length", "heads", "num_kv_heads"), [(1, 2, 2), (37, 4, 4), (275, 14, 2), (601, 14, 2), (733, 2, 2)]
)
def test_blocked_causal_attention(length, heads, num_kv_heads):
    kernel = functools.partial(kernels.attention, kernel="blocked")
    assert max(attention_errors(kernel, (2, length, heads, 8), (2, length, num_kv_heads, 8), causal=True)) < 1e-5


def test_blocked_full_attention_with_fewer_queries_than_keys():
    kernel = functools.partial(kernels.attention, kernel="blocked")
    assert max(attention_errors(kernel, (2, 13, 3, 8), (2, 49, 3, 8), causal=False)) < 1e-5


@pytest.mark.parametrize(
    ("queries", "keys", "causal"), [((1, 3200, 7, 8), (1, 3200, 1, 8), True), ((2, 13, 3, 8), (2, 49, 3, 8), False)]
)
def test_batched_attention(queries, keys, causal):
    kernel = functools.partial(kernels.attention, kernel="batched")
    assert max(attention_errors(kernel, queries, keys, causal=causal)) < 1e-5


def card(platform, capability=None):
    return SimpleNamespace(platform=platform, **({"compute_capability": capability} if capability else {}))


@pytest.mark.parametrize(
    ("device", "precision", "dtype", "kernel"),
    [
        (card("gpu", "7.0"), "auto", "float32", "batched"),  # V100
        (card("gpu", "7.5"), "auto", "float32", "batched"),  # T4
        (card("gpu", "7.5"), "bfloat16", "bfloat16", "batched"),
        (card("gpu", "8.0"), "auto", "bfloat16", "cudnn"),
        (card("gpu", "12.0"), "auto", "bfloat16", "cudnn"),
        (card("gpu", "9.0"), "float32", "float32", "batched"),
        (card("tpu"), "auto", "bfloat16", "splash"),
        (card("cpu"), "auto", "float32", "blocked"),
    ],
)
def test_each_device_gets_a_precision_and_a_kernel_that_suit_it(device, precision, dtype, kernel):
    try:
        chosen = runtime.compute_dtype(precision, device)
    finally:  # float32 on an accelerator sets the precision of the whole process
        jax.config.update("jax_default_matmul_precision", None)
    assert (chosen.name, kernels.choose_kernel(device, chosen)) == (dtype, kernel)


def test_a_gpu_without_cudnn_takes_few_large_steps():
    def loop_lengths(causal, queries, keys):
        shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (queries, keys, keys)]
        text = str(jax.make_jaxpr(functools.partial(kernels.attention, causal=causal, kernel="batched"))(*shapes))
        return list(map(int, re.findall(r"length=(\d+)", text)))

    assert loop_lengths(True, (1, 7168, 28, 128), (1, 7168, 4, 128)) == [15]
    assert loop_lengths(False, (8, 729, 16, 72), (8, 729, 16, 72)) == []


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "most_copies"),
    [
        ((2, 131, 4, 128), (2, 131, 2, 128), True, 16),
        ((1, 600, 2, 128), (1, 600, 1, 128), True, 16),
        ((1, 600, 2, 128), (1, 600, 1, 128), True, 1),
        ((2, 169, 2, 72), (2, 729, 2, 72), False, 16),
    ],
)
def test_splash_attention(queries, keys, causal, most_copies, monkeypatch):
    monkeypatch.setattr(kernels, "_MOST_DQ_COPIES", most_copies)

    def kernel(q, k, v, causal):
        return kernels.splash(q * q.shape[-1] ** -0.5, k, v, causal=causal, interpret=True)

    assert max(attention_errors(kernel, queries, keys, causal=causal)) < 1e-5


@pytest.mark.parametrize("kernel", ["blocked", "splash"])
def test_segments_attend_as_if_each_were_a_row_of_its_own(kernel):
    ends, size = [0, 5, 420, 700], 128 if kernel == "splash" else 8
    q, k, v = (jax.random.normal(jax.random.key(n), (1, ends[-1], heads, size)) for n, heads in enumerate((4, 2, 2)))
    segments = np.searchsorted(ends, np.arange(ends[-1]), side="right")[None]

    def packed(q, k, v):
        if kernel == "splash":
            return kernels.splash(q * size**-0.5, k, v, segments, causal=True, interpret=True)
        return kernels.attention(q, k, v, segments, causal=True, kernel=kernel)

    def apart(*qkv):
        parts = zip(*(jnp.split(x, ends[1:-1], axis=1) for x in qkv), strict=True)
        return jnp.concatenate([jax.nn.dot_product_attention(*part, is_causal=True) for part in parts], axis=1)

    def with_gradients(function):
        out, backward = jax.vjp(function, q, k, v)
        return out, *backward(q)

    for found, wanted in zip(with_gradients(packed), with_gradients(apart), strict=True):
        np.testing.assert_allclose(found, wanted, atol=5e-5)


def drops(seeds, length=512, width=512, rate=0.25):
    dropout = Dropout(jnp.asarray(seeds, jnp.uint32)[:, None], jnp.arange(length)[None])
    return ~np.asarray(dropout.mask(0, width, rate)).reshape(-1, length, width)


SEEDS = np.random.default_rng(0).integers(2**32, size=(4, 2))


@pytest.mark.parametrize("rate", [0, 0.05, 0.5])
def test_dropout_rate(rate):
    dropped = drops(SEEDS, rate=rate)
    variance = rate * (1 - rate)
    assert abs(dropped.mean() - rate) <= 4 * math.sqrt(variance / dropped.size)
    for axis in (1, 2):  # no position and no column is favoured
        assert dropped.mean(axis).var() == pytest.approx(variance / 512, rel=0.15)


def test_dropout_is_independent_across_positions_columns_and_seeds():
    dropped = drops(SEEDS)
    pairs = [(dropped[0], dropped[1]), (dropped[0], dropped[0].T), tuple(drops([[0, 0], [1, 1]]))]
    pairs += [(dropped, np.roll(dropped, shift, axis)) for shift in (1, 2, 49, 128) for axis in (1, 2)]
    for first, second in pairs:
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 5 / math.sqrt(first.size)
    for lines in (dropped[0], dropped[0].T):
        assert np.abs(np.corrcoef(lines) - np.eye(512)).max() < 6 / math.sqrt(512)


def test_dropout_is_unchanged_by_padding_and_by_other_rows():
    np.testing.assert_array_equal(drops(SEEDS[2:3], length=37), drops(SEEDS)[2:3, :37])


def test_trained_values_of_the_7b_recipe():
    settings = load_config("aha").model
    source = with_new_parts(ModelSource(SHAPES["7b"], random_tensors(SHAPES["7b"]), None), settings, 0)
    shapes = parameter_shapes(source.spec)
    assert sum(math.prod(shapes[name]) for name in shapes if part_of(name) in settings.train) == 570_479_616
    assert (source.spec.geometry.tokens, source.spec.geometry.features) == (49, (169, 1152))


def test_learning_rates_of_the_reference_run(shared):
    known = json.loads((shared / "known-answers/reference-run.json").read_text())["schedule"]
    settings, steps = load_config("aha").optimizer, known["total_steps"]
    rates = [learning_rate(settings, known["first_step"] + i, steps) for i in range(26)]
    assert rates == pytest.approx(known["learning_rates"], rel=1e-12, abs=0)
    assert learning_rate(settings, known["warmup_steps"], steps) == known["peak"]


def test_linear_schedule():
    settings = OptimizerSettings(learning_rate=1, schedule="linear", warmup_share=0.3)
    assert [learning_rate(settings, done, 6) for done in range(6)] == [0, 0.5, 1, 0.75, 0.5, 0.25]


def terms(values, labels, settings):
    """Every term of an example in which each head, and the text, has the same values and labels."""
    labelled = ~jnp.isnan(labels)
    heads = ("informative", "relevance", "uncertainty")
    example = loss.LossInputs(
        values=dict.fromkeys(heads, values),
        scores=dict.fromkeys(heads, jax.nn.sigmoid(values)),
        labels=dict.fromkeys(heads, jnp.where(labelled, labels, 0)),
        labelled=dict.fromkeys(heads, labelled),
        token_losses=values,
        learned=labelled,
    )
    return {name: term.function(example, settings) for name, term in loss.TERMS.items()}


def nll(residual, variance):
    return residual**2 / (2 * variance + 1e-6) + math.log(2 * math.pi * variance) / 2


LN3 = math.log(3)  # a score of 3/4, and a variance of 3
SETTINGS = LossSettings(spread_bonus=0.1, log_variance_range=(-4, 1.5))
CASES = {
    "many": (
        [LN3, 50, 0, -LN3, -50],
        [1, NAN, 0, 1, NAN],
        {
            "informative": -math.log(3 / 4 * 1 / 2 * 1 / 4) / 3,
            "joint": -math.log(3 / 4 * 1 / 2 * 1 / 4) / 3,
            "relevance": (1 / 16 + 1 / 4 + 9 / 16) / 2 / 3,
            "smoothness": 1 / 16,
            "uncertainty": (nll(1 / 4, 3) + nll(1 / 2, 1) + nll(3 / 4, 1 / 3)) / 3 - 0.1 * LN3,
        },
    ),
    "one": (
        [50, LN3, -50],
        [NAN, 0, NAN],
        {
            "text": LN3,
            "informative": math.log(4),
            "joint": math.log(4),
            "relevance": 9 / 32,
            "uncertainty": nll(3 / 4, 3),
        },
    ),
    "none": ([500, 0, -500], [NAN] * 3, {}),
    "no frames": ([], [], {}),
    "clipped above": ([50, 50], [1, 1], {"text": 50, "uncertainty": nll(0, math.exp(1.5))}),
    "floored": ([-50, -50], [0, 0], {"text": -50}),
}


@pytest.mark.parametrize(("values", "labels", "expected"), CASES.values(), ids=CASES)
def test_loss_terms_on_worked_cases(values, labels, expected):
    values, labels = np.float32(values), np.float32(labels)
    found = jax.jit(lambda values: terms(values, labels, SETTINGS))(values)
    assert jax.tree.map(float, found) == pytest.approx(dict.fromkeys(loss.TERMS, 0) | expected, abs=1e-5)
    gradient = jax.jit(jax.grad(lambda values: sum(terms(values, labels, SETTINGS).values())))(values)
    assert np.isfinite(gradient).all()
    assert not np.asarray(gradient)[np.isnan(labels)].any()


def test_smoothness_is_weighted_within_relevance():
    chosen = loss.weighted_terms(LossSettings(), ("informative", "relevance", "uncertainty"))
    assert chosen["smoothness"][1] == pytest.approx(6 * 0.05)


@pytest.mark.parametrize(
    ("weights", "message"),
    [({"txet": 1}, "no such term"), ({"uncertainty": 1}, "uncertainty head"), ({"text": 0}, "nothing to")],
)
def test_bad_loss_weights(weights, message):
    with pytest.raises(UserError, match=message):
        loss.weighted_terms(LossSettings(weights=weights), ("relevance",))
