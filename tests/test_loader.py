import os
import shutil
import time
from contextlib import closing
from fractions import Fraction

import numpy as np
import pytest

from jaxstream.data import loader
from jaxstream.data.clip_table import ClipTable
from jaxstream.data.conversation import Clip, Degradation
from jaxstream.data.plan import Bucket
from jaxstream.data.rows import Row
from jaxstream.data.schedule import SPARE, cut
from jaxstream.errors import UserError


def crash_on_one(position):
    import jax._src.xla_bridge as bridge

    if position == 1:
        os._exit(1)
    error = "a backend started" if bridge.backends_are_initialized() else None
    return Row(missing=np.full(3, position), error=error)


def test_a_row_that_kills_its_worker_fails_alone(monkeypatch):
    monkeypatch.setattr(loader, "_TRIES", 2)
    with closing(loader.Loader(crash_on_one, 3, 1, 300)) as rows:
        before, failed, after = (rows.next() for _ in range(3))
    assert "stopped a data worker" in failed.error
    assert [(row.missing[0], row.error) for row in (before, after)] == [(0, None), (2, None)]


def test_rows_that_never_come_stop_the_run():
    with closing(loader.Loader(lambda _: time.sleep(0.5), 2, 0, 0.01)) as rows:
        assert "no row came" in rows.next().error
        with pytest.raises(UserError, match="the data workers keep failing"):
            rows.next()


def test_workers_are_limited_to_what_shared_memory_holds(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loader, "_SHARED_MEMORY", tmp_path)
    free = shutil.disk_usage(tmp_path).free
    assert [loader.affordable_workers(8, size) for size in (1, free // 12, free)] == [8, 2, 0]
    assert "room for 2 of 8" in capsys.readouterr().err


def test_the_table_gives_each_position_its_clip_exactly(tmp_path):
    spoiled = (Degradation(0.1, 2.0, "blackout"),)
    clips = [Clip("a/é.mp4", "é.mp4", Fraction(333, 1000), 5, 7, spoiled, Fraction(30000, 1001)), None]
    table = ClipTable.write(tmp_path, clips, np.array([1, 0, SPARE, 0]))
    assert repr([table[position] for position in range(4)]) == repr([None, clips[0], None, clips[0]])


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
