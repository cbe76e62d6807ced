import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxstream import sharding
from jaxstream.config import Cache
from jaxstream.data.conversation import Clip, Degradation
from jaxstream.data.feature_cache import FeatureCache
from jaxstream.training.features import open_cache
from jaxstream.training.forward import Execution
from jaxstream.weights.base import open_base
from jaxstream.weights.tensors import Stored
from tests import small_runs

TRUTH = np.random.default_rng(0).integers(1, 2**16, (60, 3, 50), np.uint16)


@pytest.fixture
def clip(tmp_path):
    (tmp_path / "video.mp4").write_bytes(b"video")
    return Clip(str(tmp_path / "video.mp4"), "video.mp4", Fraction(2), 0, 60)


def read(cache, clip, first=0, stop=60):
    out = np.zeros_like(TRUTH[first:stop])
    found = cache.read(cache.entry(clip), range(first, stop), out)
    np.testing.assert_array_equal(out, TRUTH[first:stop] * found[:, None, None])
    return set((first + np.flatnonzero(found)).tolist())


def test_any_range_gets_exactly_the_frames_that_any_writer_stored(tmp_path, clip):
    random = np.random.default_rng(1)
    pieces = [np.sort(random.choice(60, 8, replace=False)) for _ in range(6)] * 2

    def write(indices):
        cache = FeatureCache(tmp_path / "cache", 10**6, "tower")
        return cache.write(cache.entry(clip), indices, TRUTH[indices])

    with ThreadPoolExecutor(4) as writers:
        assert all(writers.map(write, pieces))
    for first, stop in np.sort(random.integers(0, 61, (30, 2))).tolist():
        wanted = set(np.concatenate(pieces).tolist()) & set(range(first, stop))
        assert read(FeatureCache(tmp_path / "cache", 0, "tower"), clip, first, stop) == wanted


def test_whatever_changes_a_feature_changes_its_key(tmp_path, clip):
    cache = FeatureCache(tmp_path, 0, "tower")
    assert cache.entry(replace(clip, first=5, count=3, name="other")) == cache.entry(clip)
    entries = [cache.entry(clip), FeatureCache(tmp_path, 0, "other").entry(clip)]
    entries += [
        cache.entry(replace(clip, fps=Fraction(1))),
        cache.entry(replace(clip, degradations=(Degradation(0, 1, "blackout"),))),
    ]
    os.utime(clip.path, ns=(1, 1))
    entries.append(cache.entry(clip))
    (tmp_path / "video.mp4").write_bytes(b"longer video")
    os.utime(clip.path, ns=(1, 1))
    assert len({*entries, cache.entry(clip)}) == 6


def test_the_towers_weights_pooling_and_precision_are_in_the_key(small):
    source = open_base(small_runs.config(small).model.base)
    mesh = sharding.make_mesh(sharding.MeshShape(1, 1, 1), jax.devices()[:1])

    def key(source, dtype="float32"):
        return open_cache(Cache(), source, Execution(mesh, jnp.dtype(dtype), "blocked")).tower

    def nudged(name):
        values = np.array(source.tensors[name].read(()))
        values.flat[-1] += 1
        return replace(source, tensors={**source.tensors, name: Stored.of(values)})

    pooled = replace(source, spec=source.spec.model_copy(update={"pooling": "average"}))
    assert len({key(source), key(source, "bfloat16"), key(pooled), key(nudged("tower.layers.fc2.weight"))}) == 4
    assert key(nudged("projector.linear_1.weight")) == key(source)


def test_a_full_cache_stops_adding_and_keeps_what_it_has(tmp_path, clip):
    cache = FeatureCache(tmp_path / "cache", 7000, "tower")
    stored = [cache.write(cache.entry(clip), np.arange(n, n + 10), TRUTH[n : n + 10]) for n in range(0, 40, 10)]
    assert stored == [True, True, False, False] and cache.used() <= 7000
    assert read(cache, clip) == set(range(20))


def test_damaged_and_abandoned_files_are_misses(tmp_path, clip):
    cache = FeatureCache(tmp_path / "cache", 10**6, "tower")
    entry = cache.entry(clip)
    cache.write(entry, np.array([0, 1, 5, 6]), TRUTH[[0, 1, 5, 6]])
    os.truncate(entry / "0-2.npy", 300)
    (entry / ".killed.partial").write_bytes(b"half")
    os.utime(entry / ".killed.partial", (1, 1))
    assert read(cache, clip) == {5, 6}
    assert cache.used() == (entry / "5-7.npy").stat().st_size and len(list(entry.iterdir())) == 1
