"""The small modules that the tower and the decoder share.

A module is built with shapes alone, and `bind` gives it arrays, so nothing large is ever made
unsharded. Weights keep PyTorch's [output, input] order, so files load and save without a transpose.
Modules inside a layer stack carry a leading axis, given as `stack`.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jaxstream.model.attention import SAVED

Weights = Mapping[str, Any]
"""Arrays by dotted parameter name, such as `decoder.layers.q_proj.weight`.

A parameter of a layer stack is one array with a leading axis, or a tuple with an array for each layer.
"""

Shape = tuple[int, ...]
Module = TypeVar("Module", bound=nnx.Module)


def parameter(*shape: int) -> nnx.Param:
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


def named_parameters(module: nnx.Module, prefix: str = "") -> dict[str, Any]:
    """Gives the parameters by the names in weight_names.py, which leave out the block that a projection is in."""
    found = ((".".join(map(str, path)), node) for path, node in nnx.iter_graph(module) if isinstance(node, nnx.Param))
    parameters = {prefix + re.sub(r"(?<=layers\.)(self_attn|mlp)\.", "", path): node for path, node in found}
    return dict(sorted(parameters.items()))


def bind(module: Module, weights: Weights, prefix: str = "") -> Module:
    """Gives a newly built module its arrays."""
    for name, param in named_parameters(module, prefix).items():
        param.set_raw_value(weights[name])
    return module


def _is_tuple(value: object) -> bool:
    return isinstance(value, tuple)


def is_unstacked(stack: nnx.Module) -> bool:
    """Tells whether any parameter of a bound stack has an array for each layer, which rules out a scan."""
    return any(map(_is_tuple, jax.tree.leaves(stack, is_leaf=_is_tuple)))


def unstack(stack: Module, layers: int) -> list[Module]:
    """Gives each layer of a bound stack as a module of its own."""
    parameters, structure = jax.tree.flatten(stack, is_leaf=_is_tuple)
    # The gradient of `jnp.unstack` is one concatenation. That of indexing would pad each layer to the whole stack.
    by_layer = [x if _is_tuple(x) else jnp.unstack(x) for x in parameters]
    return [jax.tree.unflatten(structure, [x[index] for x in by_layer]) for index in range(layers)]


def run_layers(stack: Module, numbers: range, run: Callable[[Module, jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Takes `x` through these layers of a tower's bound stack."""
    if len(numbers) > 1 and not is_unstacked(stack):
        # A loop compiles sooner, and copies each layer's weights out of their stacks.
        return jax.lax.fori_loop(numbers.start, numbers.stop, lambda i, x: run(_layer(stack, i), x), x)
    traced_once = jax.jit(run)
    for number in numbers:
        x = traced_once(_layer(stack, number), x)
    return x


def _layer(stack: Module, number: Any) -> Module:
    return jax.tree.map(lambda weights: weights[number], stack, is_leaf=_is_tuple)


def select(states: jax.Array, positions: jax.Array) -> jax.Array:
    """Picks each row's [rows, count] positions out of [rows, length, ...]."""
    return jax.vmap(lambda row, at: row.at[at].get(mode="promise_in_bounds"))(states, positions)


def matmul(x: jax.Array, weight: jax.Array, result: DTypeLike | None = None) -> jax.Array:
    """Computes `x @ weight.T` in the dtype of `x`, which is also the result's unless `result` is given.

    Every weight of the model is applied through this function.
    """
    is_mixed = weight.dtype != x.dtype or (result is not None and result != x.dtype)
    return (_mixed_matmul if is_mixed else _plain_matmul)(x, weight, result)


def _plain_matmul(x: jax.Array, weight: jax.Array, result: DTypeLike | None) -> jax.Array:
    return jnp.einsum("...i,oi->...o", x, weight.astype(x.dtype), preferred_element_type=result)


def _matmul_backward(_: object, saved: tuple[jax.Array, ...], g: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Plain autodiff would round a float32 weight's gradient to bf16, or else leave the bf16 tensor cores."""
    x, weight = saved
    g = g.astype(x.dtype)
    weight_gradient = jnp.einsum("...o,...i->oi", g, x, preferred_element_type=weight.dtype)
    return jnp.einsum("...o,oi->...i", g, weight.astype(x.dtype)), weight_gradient


_mixed_matmul = jax.custom_vjp(_plain_matmul, nondiff_argnums=(2,))
_mixed_matmul.defvjp(lambda x, weight, result: (_plain_matmul(x, weight, result), (x, weight)), _matmul_backward)


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, *, bias: bool, stack: Shape = ()) -> None:
        self.weight = parameter(*stack, outputs, inputs)
        self.bias = parameter(*stack, outputs) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = matmul(x, self.weight[...])
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class Embedding(nnx.Module):
    def __init__(self, rows: int, hidden_size: int) -> None:
        self.weight = parameter(rows, hidden_size)


def _unit_rms(x: jax.Array, eps: float) -> jax.Array:
    # Saving one number for each token spares the backward pass a reading of `x`.
    return x * jax.lax.rsqrt(checkpoint_name(jnp.mean(x * x, axis=-1, keepdims=True), SAVED) + eps)


class LayerNorm(nnx.Module):
    def __init__(self, hidden_size: int, eps: float, stack: Shape = ()) -> None:
        self.eps = eps
        self.weight = parameter(*stack, hidden_size)
        self.bias = parameter(*stack, hidden_size)

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        return (
            _unit_rms(wide - wide.mean(axis=-1, keepdims=True), self.eps) * self.weight[...] + self.bias[...]
        ).astype(x.dtype)


class RMSNorm(nnx.Module):
    def __init__(self, hidden_size: int, eps: float, stack: Shape = ()) -> None:
        self.eps = eps
        self.weight = parameter(*stack, hidden_size)

    def __call__(self, x: jax.Array) -> jax.Array:
        return (_unit_rms(x.astype(jnp.float32), self.eps) * self.weight[...]).astype(x.dtype)
