import os
import shutil
import threading
import time
from contextlib import closing
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from jaxstream.data import loader
from jaxstream.data.example import Clip, Degradation
from jaxstream.data.loader import ClipTable, LoadedClip
from jaxstream.data.plan import NO_EXAMPLE, Bucket, micro_batches
from jaxstream.errors import UserError
from jaxstream.training import batches


def crash_on_one(position):
    import jax._src.xla_bridge as bridge

    if position == 1:
        os._exit(1)
    error = "a backend started" if bridge.backends_are_initialized() else None
    return LoadedClip(missing=np.full(3, position), error=error)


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


def test_workers_are_limited_to_what_shared_memory_and_the_host_hold(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loader, "_SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**60))
    free = shutil.disk_usage(tmp_path).free
    assert [loader.affordable_workers(8, size) for size in (1, free // 12, free)] == [8, 2, 0]
    assert f"{tmp_path} has room for 2 of 8" in capsys.readouterr().err
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**31))
    assert loader.affordable_workers(8, 1) == 3
    assert "memory has room for 3 of 8" in capsys.readouterr().err


@pytest.mark.parametrize(("cores", "cards", "workers"), [(224, 8, 222), (224, 1, 48), (16, 1, 14)])
def test_the_default_workers_grow_with_the_cards(cores, cards, workers, monkeypatch):
    monkeypatch.setattr(batches, "usable_cores", lambda: cores)
    monkeypatch.setattr(
        batches, "jax", SimpleNamespace(default_backend=lambda: "gpu", local_device_count=lambda: cards)
    )
    assert batches._default_workers() == workers


def test_two_whole_batches_wait_in_the_queue():
    read = threading.Semaphore(0)
    with closing(loader.Loader(lambda _: read.release() or LoadedClip(), 100, 0, 300, batch=8)):
        assert all(read.acquire(timeout=300) for _ in range(2 * 8 + 1))


def large_row(position):
    return LoadedClip(missing=np.arange(4), frames=np.full((4, 2**16), position, np.uint8))


def test_rows_are_copied_out_of_shared_memory_that_could_not_hold_them():
    with closing(loader.Loader(large_row, 2, 1, 300, batch=8, row_bytes=2**50)) as rows:
        assert all(rows.next().frames.flags.owndata for _ in range(2))


def test_rows_stay_in_shared_memory_for_as_long_as_they_are_held():
    with closing(loader.Loader(large_row, 12, 1, 300)) as rows:
        first = rows.next().frames
        kept, name = np.asarray(first)[1:], first.metadata.name
        del first
        assert [rows.next().frames[0, 0] for _ in range(11)] == list(range(1, 12))
    assert not kept.any() and (loader._SHARED_MEMORY / name).exists()
    del kept
    deadline = time.monotonic() + 300
    while (loader._SHARED_MEMORY / name).exists():  # Grain frees it in a thread
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_table_gives_each_position_its_clip_exactly(tmp_path):
    spoiled = (Degradation(0.1, 2.0, "blackout"),)
    clips = [Clip("a/é.mp4", "é.mp4", Fraction(333, 1000), 5, 7, spoiled, Fraction(30000, 1001)), None]
    table = ClipTable.write(tmp_path, clips, np.array([1, 0, NO_EXAMPLE, 0]))
    assert repr([table[position] for position in range(4)]) == repr([None, clips[0], None, clips[0]])


@pytest.mark.parametrize("rows", [1, 3, 8])
def test_batches_hold_each_steps_examples_in_the_least_bucket(rows):
    rng = np.random.default_rng(rows)
    lengths, order = rng.integers(1, 97, 50), rng.integers(0, 50, (20, 8))
    planned = micro_batches(order, lengths, [Bucket(tokens, 0, 0) for tokens in (32, 64, 96)], rows)
    for step, examples in enumerate(order):
        held = np.concatenate([numbers for numbers, _ in planned.of(step)])
        assert sorted(held[held != NO_EXAMPLE]) == sorted(examples) and len(held) - 8 < rows
        for numbers, bucket in planned.of(step):
            assert 0 <= bucket.tokens - lengths[numbers[numbers != NO_EXAMPLE]].max() < 32
