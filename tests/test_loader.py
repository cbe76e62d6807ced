import os
import time
from contextlib import closing

import numpy as np
import pytest

from jaxstream.data import loader
from jaxstream.data.plan import Bucket
from jaxstream.data.rows import SPARE, Row
from jaxstream.data.schedule import cut
from jaxstream.errors import UserError


def crash_on_two(number):
    import jax._src.xla_bridge as bridge

    if number == 2:
        os._exit(1)
    return Row(
        tokens=np.full(3, number), error="a backend started" if bridge.backends_are_initialized() else None
    )


def test_a_row_that_kills_its_worker_fails_alone(monkeypatch):
    monkeypatch.setattr(loader, "_TRIES", 2)
    with closing(loader.Loader(crash_on_two, np.array([2, 3, 4]), 1, 300)) as rows:
        failed, *rest = (rows.next() for _ in range(3))
    assert "stopped a data worker" in failed.error
    assert [(row.tokens[0], row.error) for row in rest] == [(3, None), (4, None)]


def test_rows_that_never_come_stop_the_run():
    with closing(loader.Loader(lambda _: time.sleep(1), np.arange(2), 0, 0.01)) as rows:
        assert "no row came" in rows.next().error
        with pytest.raises(UserError, match="the data workers keep failing"):
            rows.next()


@pytest.mark.parametrize("rows", [1, 3, 8])
def test_batches_hold_each_steps_examples_in_the_least_bucket(rows):
    random = np.random.default_rng(rows)
    lengths, order = random.integers(1, 97, 50), random.integers(0, 50, (20, 8))
    batches = cut(order, lengths, [Bucket(tokens, 0, 0) for tokens in (32, 64, 96)], rows)
    for step, examples in enumerate(order):
        held = np.concatenate([numbers for numbers, _ in batches.of(step)])
        assert sorted(held[held != SPARE]) == sorted(examples) and len(held) - 8 < rows
        for numbers, bucket in batches.of(step):
            assert 0 <= bucket.tokens - lengths[numbers[numbers != SPARE]].max() < 32
