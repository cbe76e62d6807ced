"""The tower's stage: from rows of frames and cached features to the feature array that a step takes."""

import functools
import hashlib
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.typing import DTypeLike

from jaxstream import console, sharding
from jaxstream.config import CacheSettings
from jaxstream.data.clip_reader import LoadedClip
from jaxstream.data.feature_cache import FeatureCache
from jaxstream.files import cache_home
from jaxstream.model.network import encode_frames, frames_per_block, tower_weights
from jaxstream.model.weight_names import TOWER
from jaxstream.training.forward import Execution
from jaxstream.weights.source import ModelSource

_LEAST_CACHED_BLOCK = 16
"""Smaller blocks cost more calls, and larger ones more copying at each row's end."""


class Blocks(NamedTuple):
    """A block for each device."""

    places: Sequence[np.ndarray]
    """int32[size, 2]: each frame's row on its device, and its place in that row. Padding lies past the last row."""
    frames: Sequence[np.ndarray]


class _Piece(NamedTuple):
    places: np.ndarray
    frames: np.ndarray


def pixel_blocks(rows: Sequence[LoadedClip], devices: int, size: int) -> Iterator[Blocks]:
    """The frames that the tower has to encode."""
    pieces = [None if row.missing is None or row.frames is None else _Piece(row.missing, row.frames) for row in rows]
    return _deal(pieces, devices, size)


def cached_blocks(rows: Sequence[LoadedClip], devices: int, size: int, dtype: DTypeLike) -> Iterator[Blocks]:
    """The features that came from the cache, with zeros for any frames that it lacks."""
    found = (row.features for row in rows)
    pieces = [None if bits is None else _Piece(np.arange(len(bits)), bits.view(dtype)) for bits in found]
    return _deal(pieces, devices, max(size, _LEAST_CACHED_BLOCK))


def _deal(rows: Sequence[_Piece | None], devices: int, size: int) -> Iterator[Blocks]:
    """Each device has an equal run of the rows. One that runs out of frames before the others gets padding."""
    if (sample := next((row.frames for row in rows if row), None)) is None:
        return
    share = len(rows) // devices
    padding = _Piece(np.full((size, 2), share, np.int32), np.zeros((size, *sample.shape[1:]), sample.dtype))
    by_device = [_cut(rows[first : first + share], padding) for first in range(0, len(rows), share)]
    for blocks in itertools.zip_longest(*by_device, fillvalue=padding):
        yield Blocks(*zip(*blocks, strict=True))


def _cut(rows: Sequence[_Piece | None], padding: _Piece) -> Iterator[_Piece]:
    size, room = len(padding.frames), len(padding.frames)
    parts: list[_Piece] = []
    for number, row in enumerate(rows):
        if row is None:
            continue
        places = np.stack([np.full_like(row.places, number), row.places], axis=1).astype(np.int32)
        frames = np.asarray(row.frames)
        while len(frames):
            parts.append(_Piece(places[:room], frames[:room]))
            places, frames, room = places[room:], frames[room:], room - len(parts[-1].frames)
            if not room:
                yield parts[0] if len(parts) == 1 else _joined(parts)
                parts, room = [], size
    if parts:
        yield _joined([*parts, _Piece(padding.places[:room], padding.frames[:room])])


def _joined(parts: Sequence[_Piece]) -> _Piece:
    return _Piece._make(np.concatenate(arrays) for arrays in zip(*parts, strict=True))


_MOST_PENDING_WRITES = 4


def feature_bits(dtype: Any) -> np.dtype:
    return np.dtype(f"u{jnp.dtype(dtype).itemsize}")


def open_cache(settings: CacheSettings, source: ModelSource, execution: Execution) -> FeatureCache | None:
    if not settings.gigabytes or source.spec.tower is None:
        return None
    device = execution.mesh.devices.flat[0]
    computed_as = f"({source.spec.feature_key}, {str(execution.dtype)!r}, {device.device_kind!r})"
    digest = hashlib.sha256(computed_as.encode())
    for name in sorted(name for name in source.tensors if name.startswith(TOWER)):
        digest.update(np.ascontiguousarray(source.tensors[name].read(())).view(np.uint8).data)
    folder = settings.dir or cache_home() / "features"
    return FeatureCache(folder, int(settings.gigabytes * 1e9), digest.hexdigest())


class FeatureStage:
    """Runs the tower on this host's devices, over blocks of a fixed size, without waiting for them.

    Each device encodes the frames of its own rows, so features never travel between devices, except to
    the others of a `tensor` group.
    """

    def __init__(self, source: ModelSource, execution: Execution, rows: int, cache: FeatureCache | None) -> None:
        self._spec, self._execution, self._cache = source.spec, execution, cache
        self._holders = list(sharding.local_rows(execution.mesh, rows).values())
        mesh = Mesh([devices[0] for devices in self._holders], "rows", axis_types=(AxisType.Auto,))
        self._split = NamedSharding(mesh, P("rows"))
        platform = mesh.devices[0].platform
        self._block = frames_per_block(source.spec, platform)
        self._weights = source.load(tower_weights(source.spec, execution.dtype, sharding.replicated(mesh), platform))
        on_each = functools.partial(jax.shard_map, mesh=mesh, out_specs=P("rows"), check_vma=False)
        tower = functools.partial(encode_frames, source.spec, execution.kernel)
        self._encode = jax.jit(on_each(tower, in_specs=(P(), P("rows"))))
        self._insert = jax.jit(on_each(_insert, in_specs=P("rows")), donate_argnums=0)
        self._zeros = jax.jit(jnp.zeros, static_argnums=(0, 1), out_shardings=self._split)
        self._writer = ThreadPoolExecutor(1)
        self._writes: deque[Future] = deque()

    def features(self, rows: Sequence[LoadedClip], firsts: Sequence[int], frames: int) -> jax.Array:
        """The whole batch's [rows, frames, positions, width], given this host's rows and their first frames."""
        shape, devices = (len(rows), frames, *self._spec.geometry.features), len(self._holders)
        local = self._zeros(shape, self._execution.dtype)
        for places, blocks in cached_blocks(rows, devices, self._block, self._execution.dtype):
            local = self._insert(local, self._upload(places), self._upload(blocks))
        for places, blocks in pixel_blocks(rows, devices, self._block):
            local = self._insert(local, self._upload(places), self._encode(self._weights, self._upload(blocks)))
        if any(row.missing is not None for row in rows):
            self._store(rows, firsts, local)
        return sharding.join_rows(self._execution.mesh, sharding.own_shards(local))

    def _upload(self, blocks: Sequence[np.ndarray]) -> jax.Array:
        """One array from a block for each device, with no copy on the host to join them."""
        shards = jax.device_put(list(blocks), [devices[0] for devices in self._holders])
        shape = (sum(map(len, blocks)), *blocks[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, self._split, shards)

    def _store(self, rows: Sequence[LoadedClip], firsts: Sequence[int], features: jax.Array) -> None:
        wanted = [(row.cache_entry, row.missing) for row in rows]

        def write(cache: FeatureCache) -> None:
            bits = (
                row
                for shard in sharding.own_shards(features)
                for row in np.asarray(shard).view(feature_bits(shard.dtype))
            )
            for row, first, (entry, missing) in zip(bits, firsts, wanted, strict=True):
                if entry is None or missing is None or not self._cache:
                    continue
                is_prefix = missing[-1] == len(missing) - 1
                if not cache.write(entry, first + missing, row[: len(missing)] if is_prefix else row[missing]):
                    self._cache = None
                    console.say(f"The feature cache in {cache.folder} is full or cannot be written; it stops growing.")

        if self._cache:
            self._writes.append(self._writer.submit(write, self._cache))
        while self._writes and (len(self._writes) > _MOST_PENDING_WRITES or self._writes[0].done()):
            self._writes.popleft().result()

    def close(self) -> None:
        self._writer.shutdown()


def _insert(features: jax.Array, places: jax.Array, block: jax.Array) -> jax.Array:
    return features.at[places[:, 0], places[:, 1]].set(block, mode="drop")
