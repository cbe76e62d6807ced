"""The tower's stage: from rows of frames and cached features to the feature array that a step takes."""

import functools
import hashlib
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
from jaxstream.data.blocks import cached_blocks, pixel_blocks
from jaxstream.data.feature_cache import FeatureCache
from jaxstream.data.rows import Row
from jaxstream.files import cache_home
from jaxstream.model.network import TOWER, encode_frames, frames_per_block, tower_weights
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

    def features(self, rows: Sequence[Row], firsts: Sequence[int], frames: int) -> jax.Array:
        """The whole batch's [rows, frames, positions, width], given this host's rows and their first frames."""
        shape, devices = (len(rows), frames, *self._spec.feature_shape), len(self._holders)
        local = self._zeros(shape, self._execution.dtype)
        for places, blocks in cached_blocks(rows, devices, self._block, self._execution.dtype):
            local = self._insert(local, self._upload(places), self._upload(blocks))
        for places, blocks in pixel_blocks(rows, devices, self._block):
            local = self._insert(local, self._upload(places), self._encode(self._weights, self._upload(blocks)))
        if any(row.missing is not None for row in rows):
            self._store(rows, firsts, local)
        held = {shard.device: shard.data for shard in local.addressable_shards}
        copies = [jax.device_put(held[devices[0]], device) for devices in self._holders for device in devices]
        whole = (self._rows, *shape[1:])
        return jax.make_array_from_single_device_arrays(whole, sharding.by_rows(self._execution.mesh), copies)

    def _upload(self, blocks: Sequence[np.ndarray]) -> jax.Array:
        """One array from a block for each device, with no copy on the host to join them."""
        shards = jax.device_put(list(blocks), [devices[0] for devices in self._holders])
        shape = (sum(map(len, blocks)), *blocks[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, self._split, shards)

    def _store(self, rows: Sequence[Row], firsts: Sequence[int], features: jax.Array) -> None:
        wanted = [(row.cache_entry, row.missing) for row in rows]

        def write(cache: FeatureCache) -> None:
            shards = sorted(features.addressable_shards, key=lambda shard: shard.index[0].start or 0)
            bits = (row for shard in shards for row in np.asarray(shard.data).view(feature_bits(features.dtype)))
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
