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
from jaxstream.data.feature_cache import FeatureCache
from jaxstream.data.loader import LoadedClip
from jaxstream.files import cache_home
from jaxstream.model.network import encode_frames, frames_per_block, tower_weights
from jaxstream.model.weight_names import TOWER
from jaxstream.training.step import Execution
from jaxstream.weights.source import ModelSource

_LEAST_CACHED_BLOCK = 16
"""Smaller blocks cost more calls, and larger ones more copying at each row's end."""
_MOST_PENDING_WRITES = 4


class Blocks(NamedTuple):
    """A block of frames for each device. They are pixels for the tower, or features from the cache."""

    are_cached: bool
    places: Sequence[np.ndarray]
    """These are int32[size, 2]: each frame's row on its device, and its index there. Padding is past the last row."""
    frames: Sequence[np.ndarray]


def frame_blocks(rows: Sequence[LoadedClip], devices: int, size: int, dtype: DTypeLike) -> Iterator[Blocks]:
    """Cuts the rows into blocks. Each device has an equal run of the rows, and gets padding once they run out.

    The cached features come first, since they hold zeros in the places of the frames that the tower then encodes.
    All frames of a block have one size.
    """
    cached = [row.features if row.features is None else row.features.view(dtype) for row in rows]
    groups = [(True, cached, max(size, _LEAST_CACHED_BLOCK))]
    shapes = [None if row.frames is None else row.frames.shape[1:] for row in rows]
    for shape in dict.fromkeys(filter(None, shapes)):
        pixels = [row.frames if own == shape else None for row, own in zip(rows, shapes, strict=True)]
        groups.append((False, pixels, size))
    per_device = len(rows) // devices
    for are_cached, arrays, length in groups:
        parts: list[list[np.ndarray]] = [[] for _ in range(devices)]
        places: list[list[tuple[int, int]]] = [[] for _ in range(devices)]
        for number, (row, array) in enumerate(zip(rows, arrays, strict=True)):
            if array is not None:
                device, own_number = divmod(number, per_device)
                indices = range(len(array)) if are_cached or row.missing is None else row.missing
                parts[device].append(array)
                places[device] += [(own_number, index) for index in indices]
                padding = np.zeros((length, *array.shape[1:]), array.dtype)
        for first in range(0, max(map(len, places)), length):
            nowhere = [(per_device, 0)] * length
            at = [np.array((own[first:] + nowhere)[:length], np.int32) for own in places]
            yield Blocks(are_cached, at, [_window(own, first, padding) for own in parts])


def _window(parts: Sequence[np.ndarray], first: int, padding: np.ndarray) -> np.ndarray:
    """Gives `len(padding)` frames of the joined parts, from `first` on. Frames within one part are not copied."""
    taken = []
    for part in parts:
        if len(frames := part[max(0, first) : max(0, first + len(padding))]):
            taken.append(frames)
        first -= len(part)
    if short := len(padding) - sum(map(len, taken)):
        taken.append(padding[:short])
    return taken[0] if len(taken) == 1 else np.concatenate(taken)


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
        self._devices = [holders[0] for holders in sharding.local_rows(execution.mesh, rows).values()]
        mesh = Mesh(self._devices, "rows", axis_types=(AxisType.Auto,))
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

    def features(self, rows: Sequence[LoadedClip], frames: int) -> jax.Array:
        """Gives the whole micro-batch's [rows, frames, *geometry.features], from this host's rows."""
        local = self._zeros((len(rows), frames, *self._spec.geometry.features), self._execution.dtype)
        for blocks in frame_blocks(rows, len(self._devices), self._block, self._execution.dtype):
            block = self._upload(blocks.frames)
            if not blocks.are_cached:
                block = self._encode(self._weights, block)
            local = self._insert(local, self._upload(blocks.places), block)
        if self._cache and any(row.missing is not None for row in rows):
            # The writer is given no pixels, so that they can be freed while it waits.
            entries = [row._replace(frames=None, features=None) for row in rows]
            self._writes.append(self._writer.submit(self._store, entries, local))
        while self._writes and (len(self._writes) > _MOST_PENDING_WRITES or self._writes[0].done()):
            self._writes.popleft().result()
        return sharding.join_rows(self._execution.mesh, sharding.own_shards(local))

    def _upload(self, blocks: Sequence[np.ndarray]) -> jax.Array:
        """Makes one array from a block for each device, with no copy on the host to join them."""
        shards = jax.device_put(list(blocks), self._devices)
        shape = (sum(map(len, blocks)), *blocks[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, self._split, shards)

    def _store(self, rows: Sequence[LoadedClip], features: jax.Array) -> None:
        shards = (np.asarray(shard).view(feature_bits(shard.dtype)) for shard in sharding.own_shards(features))
        for row, bits in zip(rows, itertools.chain.from_iterable(shards), strict=True):
            if not (self._cache and row.cache_entry) or row.missing is None:
                continue
            is_prefix = row.missing[-1] == len(row.missing) - 1
            computed = bits[: len(row.missing)] if is_prefix else bits[row.missing]
            if not self._cache.write(row.cache_entry, row.first + row.missing, computed):
                folder = self._cache.folder
                self._cache = None
                console.say(f"The feature cache in {folder} is full or cannot be written; it stops growing.")

    def close(self) -> None:
        self._writer.shutdown()


def _insert(features: jax.Array, places: jax.Array, block: jax.Array) -> jax.Array:
    return features.at[places[:, 0], places[:, 1]].set(block, mode="drop")
