import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxstream import sharding
from jaxstream.config import CacheSettings
from jaxstream.data import feature_cache
from jaxstream.data.example import Clip, Degradation
from jaxstream.data.feature_cache import FeatureCache
from jaxstream.data.geometry import FrameGeometry
from jaxstream.data.loader import ClipReader
from jaxstream.demo.random_model import SHAPES
from jaxstream.train import train
from jaxstream.training.features import open_cache
from jaxstream.training.step import Execution
from jaxstream.weights.hf import open_base
from jaxstream.weights.tensors import LazyTensor
from tests import small_runs
from tests.test_display import square, write_frames
from tests.test_video import encode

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
        return open_cache(CacheSettings(), source, Execution(mesh, jnp.dtype(dtype), "blocked")).tower

    def nudged(name):
        values = np.array(source.tensors[name].read(()))
        values.flat[-1] += 1
        return replace(source, tensors={**source.tensors, name: LazyTensor.of(values)})

    pooled = replace(source, spec=source.spec.model_copy(update={"pooling": "average"}))
    assert len({key(source), key(source, "bfloat16"), key(pooled), key(nudged("tower.layers.fc2.weight"))}) == 4
    assert key(nudged("projector.linear_1.weight")) == key(source)


@pytest.mark.parametrize(
    ("shape", "pooling", "dtype", "key"),
    [
        ("tiny", "bilinear", "float32", "ad710b1c35637cf2e7a4a549c4a54fdf3ae17cf04944bcfe8dcc88dcbffa5b8a"),
        ("7b", "bilinear", "bfloat16", "59b6c7307bf82aaac0afe6c6f529d3ecb81cd3329488a85f9bd195f43296b0c7"),
        ("7b", "average", "bfloat16", "d9d546273f37d00e97b5b190077e7d79af7e02cbfe490cf96f81affae08d24de"),
    ],
)
def test_the_key_is_the_one_that_stored_caches_have(small, shape, pooling, dtype, key):
    """The keys were computed by commits 841f816 and 68d8f86, which agree."""
    values = {"tower.b": np.arange(6, dtype="f4"), "tower.a": np.ones(3, "f4"), "lm_head.weight": np.ones(2, "f4")}
    source = replace(
        open_base(small_runs.config(small).model.base),
        spec=SHAPES[shape].replace(pooling=pooling),
        tensors={name: LazyTensor.of(x) for name, x in values.items()},
    )
    mesh = sharding.make_mesh(sharding.MeshShape(1, 1, 1), jax.devices()[:1])
    assert open_cache(CacheSettings(), source, Execution(mesh, jnp.dtype(dtype), "blocked")).tower == key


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


def test_no_flipped_bit_or_misplaced_file_gives_a_wrong_feature(tmp_path, clip):
    cache, damaged = FeatureCache(tmp_path / "cache", 10**6, "tower"), []
    entry = cache.entry(clip)
    cache.write(entry, np.arange(2), TRUTH[:2])
    sound = (entry / "0-2.npy").read_bytes()
    header = sound.index(TRUTH[:2].tobytes())
    for place in range(len(sound)):
        (entry / "0-2.npy").write_bytes(sound[:place] + bytes([sound[place] ^ 1 << place % 8]) + sound[place + 1 :])
        assert read(cache, clip) == ({0, 1} if place < header else set())
    for name, data in {"0-2.npy": bytes(len(sound)), "2-4.npy": sound, "4-6.npy": b""}.items():
        (entry / name).write_bytes(data)
    assert not cache.read(entry, range(60), np.zeros_like(TRUTH), damaged.append).any()
    assert len(damaged) == 3 and not list(entry.iterdir())


def test_only_the_frames_that_are_read_are_checked(tmp_path, clip):
    cache = FeatureCache(tmp_path / "cache", 10**6, "tower")
    cache.write(cache.entry(clip), np.arange(60), TRUTH)
    file = cache.entry(clip) / "0-60.npy"
    file.write_bytes(file.read_bytes().replace(TRUTH[30].tobytes(), bytes(TRUTH[30].nbytes)))
    assert read(cache, clip, 20, 30) == set(range(20, 30)) and not read(cache, clip, 25, 35)


def test_damaged_features_are_computed_again_and_told_of_once(small, tmp_path, capsys):
    def run(name):
        return train(
            *small, "steps=4", f"cache.dir={tmp_path / 'cache'}", "cache.gigabytes=1", f"run_dir={tmp_path / name}"
        ).folder

    sound = run("sound")
    files = {file: file.read_bytes() for file in (tmp_path / "cache").rglob("*.npy")}
    for file in files:
        np.load(file, mmap_mode="r+")[:] = 0
    assert len(files) > 1 and "damaged." not in capsys.readouterr().err
    small_runs.assert_same_arrays(sound, run("damaged"))
    assert capsys.readouterr().err.count("in the feature cache is damaged") == 1
    assert any(np.load(file).any() for file in files if file.exists())


def write_format_1(folder, path, features):
    """Stores features as version 0.1.0 does. Returns the clip and the file."""
    clip, stat = Clip(str(path), path.name, Fraction(2), 0, len(features)), path.stat()
    key = ascii((str(path.resolve()), [(path.name, stat.st_size, stat.st_mtime_ns)], clip.fps, None, (), "tower"))
    file = folder / "v1" / hashlib.sha256(key.encode()).hexdigest()[:32] / f"0-{len(features)}.npy"
    file.parent.mkdir(parents=True)
    np.save(file, features)
    return clip, file


def row_of(folder, clip, bits):
    return ClipReader(
        [clip], FrameGeometry(((8, 8),), 1, bits.shape[1:]), bits.dtype, FeatureCache(folder, 1, "tower")
    )(0)


def normal_bits(dtype, frames=2):
    values = np.random.default_rng(0).normal(0, 30, (frames, 3, 50)).astype(dtype)
    return values.view(f"u{values.itemsize}")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
def test_format_1_is_counted_used_and_given_checksums_even_in_a_full_cache(tmp_path, dtype):
    bits = normal_bits(dtype, 6)
    clip, old = write_format_1(tmp_path, encode(tmp_path / "video.mp4", range(75)), bits)
    assert FeatureCache(tmp_path, 1, "tower").used() == old.stat().st_size
    for first, count in [(2, 3), (0, 6)]:
        row = row_of(tmp_path, replace(clip, first=first, count=count), bits)
        np.testing.assert_array_equal(row.features, bits[first : first + count])
        assert row.missing is None and not row.damaged and not old.parent.exists()


def test_format_1_serves_where_it_cannot_be_migrated(tmp_path, monkeypatch):
    def refuse(_):
        raise PermissionError

    bits = normal_bits(np.float32)
    clip, old = write_format_1(tmp_path, encode(tmp_path / "video.mp4", range(25)), bits)
    monkeypatch.setattr(feature_cache, "replacing", refuse)
    np.testing.assert_array_equal(row_of(tmp_path, clip, bits).features, bits)
    assert old.exists()


@pytest.mark.parametrize("kind", ["sparse", "hdr", "anamorphic"])
def test_format_1_is_never_used_for_frames_that_have_changed(tmp_path, kind):
    path, bits = tmp_path / "video.mp4", normal_bits(np.float32)
    if kind == "sparse":
        encode(path, [0, 50, 51])
    else:
        write_frames(path, square(48, 48), **({"transfer": 18} if kind == "hdr" else {"aspect": Fraction(4, 3)}))
    clip, old = write_format_1(tmp_path, path, bits)
    row = row_of(tmp_path, clip, bits)
    assert row.features is None and row.missing.tolist() == [0, 1] and not row.damaged and not old.exists()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
@pytest.mark.parametrize(("count", "value"), [(150, 0), (64, 0), (1, np.nan), (1, -np.inf), (1, 1e37)])
def test_plainly_damaged_format_1_does_not_train(tmp_path, dtype, count, value):
    bits = normal_bits(dtype)
    bits.view(dtype)[1].flat[:count] = value
    clip, old = write_format_1(tmp_path, encode(tmp_path / "video.mp4", range(25)), bits)
    row = row_of(tmp_path, clip, bits)
    assert row.features is None and row.damaged == old and not old.exists()
