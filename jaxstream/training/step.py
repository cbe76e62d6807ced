"""The compiled step: gradients are summed over batches, and then AdamW updates the trained weights once."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxstream import console, sharding
from jaxstream.config import OptimizerSettings
from jaxstream.data.plan import Bucket
from jaxstream.model.layers import Shape, Weights
from jaxstream.model.network import described
from jaxstream.model.weight_names import is_stacked
from jaxstream.training.forward import Execution

Arrays = dict[str, Any]
"""A batch on its devices. Every array has a row for each slot, and `weight` is 1 or, for an empty slot, 0."""

LossFunction = Callable[[Weights, Arrays, Execution], tuple[jax.Array, Arrays]]
"""Gives each row's loss, and whatever else is to be reported about each row."""


class State(NamedTuple):
    """What a checkpoint holds."""

    trained: Weights
    first_moments: Weights
    second_moments: Weights
    updates: jax.Array


class Sums(NamedTuple):
    """Over the examples of a step so far. Each array has a leading axis, with a sum for each replica of the model.

    Replicas add their sums together once a step, in the update. Where weights are split there is one replica, whose
    devices exchange gradients for every micro-batch.
    """

    gradients: Weights
    loss: jax.Array
    weight: jax.Array


def learning_rate(settings: OptimizerSettings, done: int, steps: int) -> float:
    """The rate of the update that follows `done` others."""
    warmup = math.ceil(round(settings.warmup_share * steps, 9))
    if done < warmup:
        return settings.learning_rate * done / warmup
    elapsed = (done - warmup) / max(1, steps - warmup)
    remaining = (1 + math.cos(math.pi * elapsed)) / 2 if settings.schedule == "cosine" else 1 - elapsed
    return settings.learning_rate * remaining


class Stepper:
    """Holds the step's functions and the shapes and shardings of their arguments, but no arrays."""

    def __init__(
        self,
        loss: LossFunction,
        shapes: Mapping[str, Shape],
        trained: Collection[str],
        settings: OptimizerSettings,
        execution: Execution,
    ) -> None:
        self._loss, self._settings, self.execution = loss, settings, execution
        mesh, replicas = execution.mesh, sharding.replicas(execution.mesh)

        def parameter(name: str, dtype: Any, *, unrolled: bool) -> Any:
            shape = shapes[name][unrolled and is_stacked(name) :]
            return described(
                name, shapes[name], dtype, sharding.parameter_sharding(name, shape, mesh), unrolled=unrolled
            )

        def scalar(dtype: Any) -> Any:
            return jax.ShapeDtypeStruct((), dtype, sharding=sharding.replicated(mesh))

        def for_each_replica(like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            placement = NamedSharding(mesh, P("data" if replicas > 1 else None, *like.sharding.spec))
            return jax.ShapeDtypeStruct((replicas, *like.shape), like.dtype, sharding=placement)

        weights: Any = {name: parameter(name, jnp.float32, unrolled=False) for name in trained}
        self.frozen: Weights = {
            name: parameter(name, execution.dtype, unrolled=execution.unrolled)
            for name in shapes
            if name not in trained
        }
        self.trained = weights
        self.state = State(weights, weights, weights, scalar(jnp.int32))
        self.sums = jax.tree.map(for_each_replica, Sums(weights, scalar(jnp.float32), scalar(jnp.float32)))
        state_at, sums_at = jax.tree.map(lambda leaf: leaf.sharding, (self.state, self.sums))
        everywhere = sharding.replicated(mesh)
        self.zero_sums = jax.jit(lambda: _zeros(self.sums), out_shardings=sums_at)
        self.fresh_state = jax.jit(
            lambda trained: _zeros(self.state)._replace(trained=trained), donate_argnums=0, out_shardings=state_at
        )
        accumulate: Callable = self._accumulate
        if replicas > 1:
            own = P("data")
            accumulate = jax.shard_map(
                accumulate, mesh=mesh, in_specs=(own, P(), P(), own), out_specs=own, check_vma=False
            )
        self.accumulate = jax.jit(
            accumulate,
            compiler_options=_compiler_options(execution),
            donate_argnums=0,
            out_shardings=(sums_at, everywhere),
        )
        self.update = jax.jit(self._update, donate_argnums=(0, 1), out_shardings=(state_at, sums_at, everywhere))

    def lower(self, batch: Arrays) -> jax.stages.Lowered:
        return self.accumulate.lower(self.sums, self.trained, self.frozen, batch)

    def _accumulate(self, sums: Sums, trained: Weights, frozen: Weights, batch: Arrays) -> tuple[Sums, Arrays]:
        def total(trained: Weights) -> tuple[jax.Array, Arrays]:
            losses, report = self._loss({**frozen, **trained}, batch, self.execution)
            return jnp.sum(jnp.where(batch["weight"] > 0, losses, 0)), report | {"loss": losses}

        (loss, report), gradients = jax.value_and_grad(total, has_aux=True)(trained)
        added = Sums(gradients, loss, batch["weight"].sum())
        return jax.tree.map(jnp.add, sums, added), report | {"weight": batch["weight"]}

    def _update(self, state: State, sums: Sums, rate: jax.Array) -> tuple[State, Sums, Arrays]:
        """Also returns emptied sums. A step that is not finite, or has no example, changes nothing."""
        emptied, sums = _zeros(sums), jax.tree.map(lambda x: x.sum(axis=0), sums)
        count = sums.weight  # with no example the loss is NaN, never 0
        loss, norm = sums.loss / count, optax.tree.norm(sums.gradients) / count
        scale = jnp.minimum(1, self._settings.clip_norm / (norm + 1e-6)) / count
        moments = optax.ScaleByAdamState(state.updates, state.first_moments, state.second_moments)
        steps, moments = optax.scale_by_adam().update(optax.tree.scale(scale, sums.gradients), moments)
        trained = {
            name: weight - rate * (steps[name] + self._settings.weight_decay * _decays(name) * weight)
            for name, weight in state.trained.items()
        }
        finite = jnp.isfinite(loss) & jnp.isfinite(norm)
        updated = State(trained, moments.mu, moments.nu, moments.count)
        state = optax.tree.where(finite, updated, state)
        return state, emptied, {"loss": loss, "grad_norm": norm, "finite": finite}


def compile_each(
    lower: Callable[[Bucket], jax.stages.Lowered], buckets: Sequence[Bucket]
) -> dict[Bucket, jax.stages.Compiled]:
    """Compilations run side by side."""
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(lower(bucket).compile) for bucket in buckets]
        compiled = [future.result() for future in console.progress(futures, desc="Compiling", leave=False, delay=2)]
    return dict(zip(buckets, compiled, strict=True))


def _compiler_options(execution: Execution) -> dict[str, Any]:
    platform = execution.mesh.devices.flat[0].platform
    if platform == "gpu" and not execution.unrolled and jax.__version_info__[:2] == (0, 11):
        # Here this pass runs a scanned layer's gate, up and o matmuls twice. In other versions it saves copies.
        return {"xla_gpu_enable_dynamic_slice_fusion": False}
    # In JAX 0.10 the default order keeps two fifths more activations alive.
    return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} if platform == "cpu" else {}


def _decays(name: str) -> bool:
    """As in transformers, biases and norms do not."""
    return "norm" not in name and not name.endswith(".bias")


def _zeros(like: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), like)
