"""The tower's stage: from rows of frames and cached features to the feature array that a step takes."""

import functools
import hashlib
import math
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxstream import console, sharding
from jaxstream.config import Cache
from jaxstream.data.feature_cache import FeatureCache
from jaxstream.data.rows import Row
from jaxstream.files import cache_home
from jaxstream.model.layers import Weights
from jaxstream.model.network import TOWER, encode_frames, frames_per_block
from jaxstream.training.forward import Execution
from jaxstream.weights.source import Source

_MOST_PENDING_WRITES = 4


def feature_bits(dtype: Any) -> np.dtype:
    return np.dtype(f"u{jnp.dtype(dtype).itemsize}")


def open_cache(settings: Cache, source: Source, execution: Execution) -> FeatureCache | None:
    if not settings.gigabytes or source.spec.tower is None:
        return None
    device = execution.mesh.devices.flat[0]
    computed_as = (source.spec.tower, source.spec.pooled_lines().tolist(), str(execution.dtype), device.device_kind)
    digest = hashlib.sha256(repr(computed_as).encode())
    for name in sorted(name for name in source.tensors if name.startswith(TOWER)):
        digest.update(np.ascontiguousarray(source.tensors[name].read(())).view(np.uint8).data)
    folder = settings.dir or cache_home() / "features"
    return FeatureCache(folder, int(settings.gigabytes * 1e9), digest.hexdigest())


class FeatureStage:
    """Runs the tower on this host's devices, over blocks of a fixed size, without waiting for them.

    Each device encodes the frames of its own rows, so features never travel between devices, except to
    the others of a `tensor` group.
    """

    def __init__(self, source: Source, execution: Execution, rows: int, cache: FeatureCache | None) -> None:
        self._spec, self._execution, self._rows, self._cache = source.spec, execution, rows, cache
        self._holders = list(sharding.local_rows(execution.mesh, rows).values())
        mesh = Mesh([devices[0] for devices in self._holders], "rows", axis_types=(AxisType.Auto,))
        self._split = NamedSharding(mesh, P("rows"))
        self._block = frames_per_block(source.spec, mesh.devices[0].platform)
        self._weights: Weights = source.load(
            {
                name: jax.ShapeDtypeStruct(tensor.shape, execution.dtype, sharding=sharding.replicated(mesh))
                for name, tensor in source.tensors.items()
                if name.startswith(TOWER)
            }
        )
        on_each = functools.partial(jax.shard_map, mesh=mesh, out_specs=P("rows"), check_vma=False)
        tower = functools.partial(encode_frames, source.spec, execution.kernel)
        self._encode = jax.jit(on_each(tower, in_specs=(P(), P("rows"))))
        self._insert = jax.jit(on_each(_insert, in_specs=P("rows")), donate_argnums=0)
        self._zeros = jax.jit(jnp.zeros, static_argnums=(0, 1), out_shardings=self._split)
        self._writer = ThreadPoolExecutor(1)
        self._writes: deque[Future] = deque()

    def features(self, rows: Sequence[Row], firsts: Sequence[int], frames: int) -> jax.Array:
        """The whole batch's [rows, frames, positions, width], given this host's rows and their first frames."""
        shape = (len(rows), frames, *self._spec.feature_shape)
        dtype = self._execution.dtype
        if any(row.features is not None for row in rows):
            cached = np.zeros(shape, feature_bits(dtype))
            for place, row in enumerate(rows):
                if row.features is not None:
                    cached[place, : len(row.features)] = row.features
            local = jax.device_put(cached.view(dtype), self._split)
        else:
            local = self._zeros(shape, dtype)
        if any(row.missing is not None for row in rows):
            local = self._encode_missing(rows, local)
            self._store(rows, firsts, local)
        held = {shard.device: shard.data for shard in local.addressable_shards}
        copies = [jax.device_put(held[devices[0]], device) for devices in self._holders for device in devices]
        whole = (self._rows, *shape[1:])
        return jax.make_array_from_single_device_arrays(whole, sharding.by_rows(self._execution.mesh), copies)

    def _encode_missing(self, rows: Sequence[Row], features: jax.Array) -> jax.Array:
        devices, block = len(self._holders), self._block
        share = len(rows) // devices
        work: list[list[tuple[int, int, np.ndarray]]] = [[] for _ in range(devices)]
        for place, row in enumerate(rows):
            if row.missing is not None and row.frames is not None:
                work[place // share] += [(place % share, *pair) for pair in zip(row.missing, row.frames, strict=True)]
        frame_shape = next(todo[0][2].shape for todo in work if todo)
        for number in range(math.ceil(max(map(len, work)) / block)):
            pixels = np.zeros((devices * block, *frame_shape), np.uint8)
            places = np.full((devices * block, 2), share, np.int32)  # out of range, so padding is dropped
            for device, todo in enumerate(work):
                for at, (row_place, frame_place, frame) in enumerate(todo[number * block : (number + 1) * block]):
                    pixels[device * block + at], places[device * block + at] = frame, (row_place, frame_place)
            on_device = jax.device_put((pixels, places), self._split)
            features = self._insert(features, on_device[1], self._encode(self._weights, on_device[0]))
        return features

    def _store(self, rows: Sequence[Row], firsts: Sequence[int], features: jax.Array) -> None:
        wanted = [(place, row.cache_entry, row.missing) for place, row in enumerate(rows)]

        def write(cache: FeatureCache) -> None:
            bits = np.asarray(features).view(feature_bits(features.dtype))
            for place, entry, missing in wanted:
                if entry is None or missing is None or not self._cache:
                    continue
                if not cache.write(entry, firsts[place] + missing, bits[place, missing]):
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
