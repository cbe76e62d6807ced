"""The device mesh, and the one table from parameter to partition."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

ROWS = ("data", "fsdp")
"""A micro-batch's rows are spread over these mesh axes."""
HEADS = P(ROWS, None, "tensor")
"""This splits [rows, length, heads, head_dim] by rows and heads."""

# These are the mesh axes of a weight's [outputs, inputs], by module. Anything else is small, and is replicated.
_SPLIT_OUTPUTS, _SPLIT_INPUTS = ("tensor", "fsdp"), ("fsdp", "tensor")
_PARTITIONS = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), _SPLIT_OUTPUTS),
    **dict.fromkeys(("embed_tokens", "lm_head"), _SPLIT_OUTPUTS),
    **dict.fromkeys(("o_proj", "down_proj"), _SPLIT_INPUTS),
}


class MeshShape(NamedTuple):
    data: int
    fsdp: int
    tensor: int

    @property
    def slots(self) -> int:
        """The mesh takes this many rows side by side."""
        return self.data * self.fsdp

    def __str__(self) -> str:
        return " ".join(f"mesh.{axis}={size}" for axis, size in self._asdict().items())


def make_mesh(shape: MeshShape, devices: Sequence[Any]) -> Mesh:
    """The inner axes, which talk the most, fall within a host or on neighbouring TPU chips."""
    if devices[0].platform == "tpu":
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    else:
        grid = np.array(sorted(devices, key=lambda device: (device.process_index, device.id))).reshape(shape)
    return Mesh(grid, MeshShape._fields, axis_types=(AxisType.Auto,) * 3)


def partition(name: str, shape: Sequence[int], mesh: MeshShape) -> P:
    """Says how a parameter, its gradient and its moments are split. An axis that does not divide stays whole."""
    module, leaf = name.split(".")[-2:]
    split = _PARTITIONS.get(module)
    if layer := re.fullmatch(r"projector\..*?(\d+)\.weight", name):
        # A projector's matmuls are numbered from 1, and alternate as those of an MLP do.
        split = _SPLIT_OUTPUTS if int(layer[1]) % 2 else _SPLIT_INPUTS
    if name.startswith("tower.") or leaf != "weight" or len(shape) < 2 or split is None:
        return P()
    axes = (None,) * (len(shape) - 2) + split
    return P(
        *(axis if axis and size % getattr(mesh, axis) == 0 else None for axis, size in zip(axes, shape, strict=True))
    )


def shard_size(name: str, shape: Sequence[int], mesh: MeshShape) -> int:
    """Counts the values of a parameter that each device holds."""
    return math.prod(shape) // math.prod(getattr(mesh, axis) for axis in partition(name, shape, mesh) if axis)


def parameter_sharding(name: str, shape: Sequence[int], mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, partition(name, shape, MeshShape(**mesh.shape)))


def by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, P(ROWS))


def simplified(mesh: Mesh, spec: P) -> NamedSharding:
    """Spells a sharding as jit spells those of its results, so that passing a result back in compiles nothing."""
    groups = [(group,) if isinstance(group, str) else group or () for group in spec]
    axes = [tuple(axis for axis in group if mesh.shape[axis] > 1) or None for group in groups]
    while axes and axes[-1] is None:
        axes.pop()
    return NamedSharding(mesh, P(*axes))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, P())


def local_rows(mesh: Mesh, rows: int) -> dict[range, list[Any]]:
    """Gives the runs of a batch's rows that this host holds, each with the devices that hold it."""
    held: dict[range, list[Any]] = {}
    for device, index in by_rows(mesh).addressable_devices_indices_map((rows,)).items():
        held.setdefault(range(rows)[index[0] if index else slice(None)], []).append(device)
    return dict(sorted(held.items(), key=lambda item: item[0].start))


def all_rows(mesh: Mesh, own: int) -> int:
    """Counts the rows of a whole batch, given this host's."""
    slots = MeshShape(**mesh.shape).slots
    return own * slots // len(local_rows(mesh, slots))


def spread_rows(mesh: Mesh, arrays: Any) -> Any:
    """Makes a batch's arrays on the devices from this host's rows of them."""

    def spread(x: np.ndarray) -> jax.Array:
        return jax.make_array_from_process_local_data(by_rows(mesh), x, (all_rows(mesh, len(x)), *x.shape[1:]))

    return jax.tree.map(spread, arrays)


def join_rows(mesh: Mesh, shards: Sequence[jax.Array]) -> jax.Array:
    """Makes a batch's array from a shard for each of this host's runs of rows, with a copy for each of its devices."""
    rows = all_rows(mesh, sum(map(len, shards)))
    holders = zip(shards, local_rows(mesh, rows).values(), strict=True)
    copies = [jax.device_put(shard, device) for shard, devices in holders for device in devices]
    return jax.make_array_from_single_device_arrays((rows, *shards[0].shape[1:]), by_rows(mesh), copies)


_stack = jax.jit(jnp.stack)


def stack_rows(mesh: Mesh, rows: Sequence[jax.Array]) -> jax.Array:
    """Makes a batch's array from this host's rows, each an array on any one device."""
    holders = local_rows(mesh, all_rows(mesh, len(rows))).values()
    each = len(rows) // len(holders)
    shards = [_stack(jax.device_put(rows[n * each : (n + 1) * each], on[0])) for n, on in enumerate(holders)]
    return join_rows(mesh, shards)


def own_shards(array: jax.Array) -> list[jax.Array]:
    """Gives this host's runs of the rows of an array, in order and once each."""
    shards = {shard.index[0].start or 0: shard.data for shard in reversed(array.addressable_shards)}
    return [shards[first] for first in sorted(shards)]


def own_rows(array: jax.Array) -> np.ndarray:
    return np.asarray(array) if array.is_fully_addressable else np.concatenate(jax.device_get(own_shards(array)))


def replicas(mesh: Mesh) -> int:
    """Counts the devices that hold a whole copy of the model, and so can work apart. It is 1 if weights are split."""
    return mesh.size if mesh.size == mesh.shape["data"] else 1


def _is_on_one_device() -> bool:
    """Whether the code being traced is inside a `shard_map`, where it sees one device's arrays."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def pin_rows(x: Any, mesh: Mesh) -> Any:
    return x if _is_on_one_device() else jax.lax.with_sharding_constraint(x, by_rows(mesh))


def on_each_device(function: Callable, mesh: Mesh, in_specs: Any, out_specs: Any) -> Callable:
    """Runs attention on each device's own rows and heads, since the compiler cannot split a fused kernel."""
    if _is_on_one_device():
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
