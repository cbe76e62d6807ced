import itertools

import numpy as np
import pytest

from jaxstream.config import Config
from jaxstream.data.example import Example
from jaxstream.data.plan import Bucket, fit_buckets, make_plan
from jaxstream.errors import UserError


def sizes_of(tokens):
    tokens = np.asarray(tokens)
    return np.stack([tokens, tokens // 50, tokens % 97], axis=1)


def plan(counts, weights=None, sizes=None, **settings):
    train = [Example(str(n), name, None, ()) for name, count in counts.items() for n in range(count)]
    weights = dict.fromkeys(counts, 1.0) | (weights or {})
    return make_plan(train, weights, sizes_of([100] * len(train)) if sizes is None else sizes, Config(**settings))


def padded(tokens, lengths):
    return np.array(lengths)[np.searchsorted(lengths, tokens)]


def test_worked_buckets():
    sizes = np.array([[90, 9, 0], [1000, 3, 0], [1025, 2, 33]])
    assert fit_buckets(sizes) == (Bucket(96, 9, 0), Bucket(1024, 9, 0), Bucket(1152, 9, 64))
    assert fit_buckets(sizes, most=1) == (Bucket(1152, 9, 64),)
    assert len(fit_buckets(sizes_of([4000] * 99 + [3000]))) == 1
    assert fit_buckets(sizes_of([])) == ()


@pytest.mark.parametrize("seed", range(10))
def test_buckets_are_the_best_of_their_number_and_hold_every_example(seed):
    tokens = np.random.default_rng(seed).integers(20, 3000, 12)
    buckets = fit_buckets(sizes_of(tokens), most=4)
    lengths = [bucket.tokens for bucket in buckets]
    allowed = [*range(32, 1025, 32), *range(1152, 3200, 128)]
    *shorter, longest = np.unique(padded(tokens, allowed))
    choices = itertools.combinations(shorter, len(buckets) - 1)
    assert set(lengths) <= set(allowed)
    assert padded(tokens, lengths).sum() == min(padded(tokens, [*some, longest]).sum() for some in choices)
    for (length, frames, text), bucket in itertools.product(sizes_of(tokens), buckets):
        assert length > bucket.tokens or (frames <= bucket.frames and text <= bucket.text)


@pytest.mark.parametrize("seed", range(3))
def test_padding_on_lengths_like_the_published_recipe(seed):
    # The published run's mix: highlight videos, nearly all at the frame limit; COIN at 60 to 120 frames;
    # and two sets of short clips.
    rng = np.random.default_rng(seed)
    parts = [
        rng.integers(6950, 7000, 10_298),
        rng.integers(3000, 6100, 4506),
        np.minimum(1900 + rng.exponential(700, 24_000), 7000).astype(int),
    ]
    tokens = np.concatenate(parts)
    lengths = [bucket.tokens for bucket in fit_buckets(sizes_of(tokens))]
    assert len(lengths) <= 8
    assert 1 - tokens.sum() / padded(tokens, lengths).sum() <= 0.06
    order = plan({"a": len(tokens)}, sizes=sizes_of(tokens), loader={"group_by_length": True}).order
    longest = tokens[order].max(axis=1)
    assert 1 - tokens[order].sum() / (8 * padded(longest, lengths).sum()) <= 0.10
    assert len(np.unique(order)) == order.size
    assert abs(np.corrcoef(longest, np.arange(len(order)))[0, 1]) < 0.1


def test_epochs_and_steps():
    three = plan({"a": 20, "b": 15}, epochs=3)
    assert (three.order.shape, three.order.dtype, three.steps_per_epoch) == ((12, 8), np.int32, 4)
    epochs = three.order.reshape(3, 32).tolist()
    assert all(len(set(epoch)) == 32 for epoch in epochs)
    assert epochs[0] != epochs[1]
    for steps in (2, 11):
        shorter = plan({"a": 20, "b": 15}, steps=steps, mesh={"data": 8}, examples_per_device=2)
        np.testing.assert_array_equal(shorter.order, three.order[:steps])
    assert plan({"a": 20, "b": 15}, epochs=3, seed=1).order.tolist() != three.order.tolist()


def test_weights():
    order = plan({"a": 8, "b": 16, "c": 8}, {"a": 2.5, "b": 0.25, "c": 0}, epochs=2).order
    first, second = (np.bincount(epoch, minlength=32) for epoch in order.reshape(2, 24))
    assert sorted(first[:8]) == [2] * 4 + [3] * 4
    assert sorted(first[8:24]) == [0] * 12 + [1] * 4
    assert not first[24:].any()
    assert first.tolist() != second.tolist()


def test_too_few_examples_repeat_evenly_to_fill_a_step():
    order = plan({"a": 3}, epochs=5).order
    assert [sorted(np.bincount(step)) for step in order] == [[2, 3, 3]] * 5


def test_plans_too_small_or_too_large():
    with pytest.raises(UserError, match="leave no example"):
        plan({"a": 7}, {"a": 0.01})
    with pytest.raises(UserError, match="past the limits"):
        plan({"a": 8}, steps=10**9)
