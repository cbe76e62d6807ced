"""The compiled step: the forward pass, gradients summed over micro-batches, and one AdamW update."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jaxstream import sharding
from jaxstream.config import OptimizerSettings
from jaxstream.model.attention import SAVED, Kernel, attention, save_matmuls
from jaxstream.model.layers import Shape, Weights, select
from jaxstream.model.network import StreamingModel, described
from jaxstream.model.weight_names import is_stacked

Arrays = dict[str, Any]
"""A micro-batch on its devices. Every array has a row for each slot, and `weight` is 1 or, for an empty slot, 0."""

Remat = Literal["named", "full"]

TEXT_CHUNK = 512
"""Under full remat, the logits of at most this many positions of a row exist at once."""


@dataclass(frozen=True)
class Execution:
    """How a step is computed. Apart from rounding, none of this changes its result."""

    mesh: Mesh
    dtype: DTypeLike
    kernel: Kernel
    remat: Remat = "named"
    unrolled: bool = False
    """Whether the decoder's layers are written out one by one, each with frozen arrays of its own, or scanned."""

    def checkpointed(self, body: Callable, *, scanned: bool) -> Callable:
        """Wraps a function, so that its backward pass keeps only what the remat policy says."""
        policy = save_matmuls() if self.remat == "named" else None
        return jax.checkpoint(body, policy=policy, prevent_cse=not scanned)

    def by_rows(self, x: jax.Array) -> jax.Array:
        """Pins activations to their rows' devices. The compiler might otherwise move them to the weights."""
        return sharding.pin_rows(x, self.mesh)


def hidden_states(
    model: StreamingModel,
    execution: Execution,
    tokens: jax.Array,
    features: jax.Array | None,
    wanted: jax.Array | None = None,
    dropout_keys: jax.Array | None = None,
    segments: jax.Array | None = None,
) -> jax.Array:
    """Gives the final normed states at the [rows, count] `wanted` positions, or at all."""
    causal = functools.partial(attention, causal=True, kernel=execution.kernel)
    in_specs = (sharding.HEADS, sharding.HEADS, sharding.HEADS, P(sharding.ROWS))

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, segments: Any, wanted: Any, *_: Any) -> tuple[jax.Array, None]:
        q, k, v = q.astype(v.dtype), k.astype(v.dtype), checkpoint_name(v, SAVED)
        if not model.spec.decoder.qk_norm:  # Otherwise they are made again from what the norms have kept.
            q, k = checkpoint_name((q, k), SAVED)
        attended = sharding.on_each_device(causal, execution.mesh, in_specs, sharding.HEADS)(q, k, v, segments)
        return attended if wanted is None else select(attended, wanted), None

    def remat(layer: Callable) -> Callable:
        def pinned(carry: tuple[jax.Array, None], inputs: Any) -> Any:
            return layer((execution.by_rows(carry[0]), None), inputs)

        return execution.checkpointed(pinned, scanned=not execution.unrolled)

    inputs, *deepstack = map(execution.by_rows, model.embed(tokens, features, execution.dtype))
    hidden, _ = model.decoder(
        inputs,
        model.spec.geometry.positions(tokens),
        segments,
        attend,
        deepstack=deepstack,
        wanted=wanted,
        dropout_keys=dropout_keys,
        wrap_layer=remat,
        unrolled=execution.unrolled,
    )
    return execution.by_rows(hidden)


def next_token_log_probabilities(
    model: StreamingModel, execution: Execution, hidden: jax.Array, tokens: jax.Array, positions: jax.Array
) -> jax.Array:
    """Gives the log-probability of the token after each of [rows, count] positions, from their `hidden` states."""
    rows, count = positions.shape
    if not count:
        return jnp.zeros(positions.shape)
    chunks = math.ceil(count / TEXT_CHUNK)
    targets = jnp.maximum(jnp.take_along_axis(tokens, positions + 1, axis=1, mode="clip"), 0)

    def score(_: None, chunk: tuple[jax.Array, jax.Array]) -> tuple[None, jax.Array]:
        states, wanted = chunk
        logits = checkpoint_name(model.logits(execution.by_rows(states)), SAVED)
        return None, -optax.softmax_cross_entropy_with_integer_labels(logits, wanted)

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, -count % chunks), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(rows, chunks, -1, *x.shape[2:]).swapaxes(0, 1)

    _, scores = jax.lax.scan(execution.checkpointed(score, scanned=True), None, (split(hidden), split(targets)))
    return scores.swapaxes(0, 1).reshape(rows, -1)[:, :count]


class State(NamedTuple):
    """What a checkpoint holds."""

    trained: Weights
    first_moments: Weights
    second_moments: Weights
    updates: jax.Array


class Sums(NamedTuple):
    """The sums over a step's examples so far. Each array has a leading axis, with a sum for each replica of the model.

    Replicas add their sums together once a step, in the update. Where weights are split there is one replica, whose
    devices exchange gradients for every micro-batch.
    """

    gradients: Weights
    loss: jax.Array
    weight: jax.Array


def learning_rate(settings: OptimizerSettings, done: int, steps: int) -> float:
    """Returns the rate of the update that follows `done` others.

    Optax's schedules compute in float32 on a device. The host would wait for that device to log a rate, and the rate
    would not be the float64 one that transformers logs.
    """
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
        loss: Callable[[Weights, Arrays, Execution], tuple[jax.Array, Arrays]],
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

    def compile_update(self) -> jax.stages.Compiled:
        return self.update.lower(self.state, self.sums, self.put_scalar(0)).compile()

    def put_scalar(self, value: float) -> jax.Array:
        """Copies a number to every device. On several hosts, `jax.device_put` would wait to compare their values."""
        return jax.make_array_from_callback((), sharding.replicated(self.execution.mesh), lambda _: np.float32(value))

    def _accumulate(self, sums: Sums, trained: Weights, frozen: Weights, batch: Arrays) -> tuple[Sums, Arrays]:
        def total(trained: Weights) -> tuple[jax.Array, Arrays]:
            losses, report = self._loss({**frozen, **trained}, batch, self.execution)
            return jnp.sum(jnp.where(batch["weight"] > 0, losses, 0)), report | {"loss": losses}

        (loss, report), gradients = jax.value_and_grad(total, has_aux=True)(trained)
        added = Sums(gradients, loss, batch["weight"].sum())
        return jax.tree.map(jnp.add, sums, added), report | {"weight": batch["weight"]}

    def _update(self, state: State, sums: Sums, rate: jax.Array) -> tuple[State, Sums, Arrays]:
        """Also returns emptied sums. A step that is not finite, or has no example, changes nothing."""
        with jax.named_scope("optimizer"):
            total = jax.tree.map(lambda x: x.sum(axis=0), sums)
            loss = total.loss / total.weight  # With no example this is NaN, never 0.
            norm = optax.tree.norm(total.gradients) / total.weight

            # Optax's `clip_by_global_norm` makes XLA keep another copy of the gradients. Here one factor takes
            # their mean and clips it, with PyTorch's epsilon.
            scale = jnp.minimum(1, self._settings.clip_norm / (norm + 1e-6)) / total.weight
            decayed = {name: _has_weight_decay(name) for name in state.trained}
            optimizer = optax.chain(
                optax.scale(scale),
                optax.adamw(rate, weight_decay=self._settings.weight_decay, mask=decayed),
            )
            # Checkpoints store only Adam's part of Optax's state. The other parts hold no arrays.
            stored = {"mu": state.first_moments, "nu": state.second_moments, "count": state.updates}
            adam = optax.tree.set(optimizer.init(state.trained), **stored)
            changes, adam = optimizer.update(total.gradients, adam, state.trained)
            updated = State(optax.apply_updates(state.trained, changes), *(optax.tree.get(adam, key) for key in stored))

            finite = jnp.isfinite(loss) & jnp.isfinite(norm)
            metrics = {"loss": loss, "grad_norm": norm, "finite": finite}
            return optax.tree.where(finite, updated, state), _zeros(sums), metrics


def _compiler_options(execution: Execution) -> dict[str, Any]:
    platform = execution.mesh.devices.flat[0].platform
    if platform == "gpu" and not execution.unrolled and jax.__version_info__[:2] == (0, 11):
        # Here this pass runs a scanned layer's gate, up and o matmuls twice. In other versions it saves copies.
        return {"xla_gpu_enable_dynamic_slice_fusion": False}
    # In JAX 0.10 the default order keeps two fifths more activations alive.
    return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} if platform == "cpu" else {}


def _has_weight_decay(name: str) -> bool:
    """As in transformers, biases and norms have none."""
    return "norm" not in name and not name.endswith(".bias")


def _zeros(like: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), like)
