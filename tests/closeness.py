"""Measures how far results are from what they should be."""

import jax
import jax.numpy as jnp
import numpy as np


def error(found, expected, floor=1e-30):
    """The largest difference, as a share of the largest expected value or of `floor`."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    assert np.isfinite(found).all() and np.isfinite(expected).all()
    return np.abs(found - expected).max(initial=0) / max(np.abs(expected).max(initial=0), floor)


def plain_attention(q, k, v, causal):
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest") / q.shape[-1] ** 0.5
    if causal:
        scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v, precision="highest")


def attention_errors(kernel, queries, keys, *, causal, dtype=jnp.float32, gradients=True):
    """The errors of a kernel's output and of its three gradients, for inputs of these shapes."""
    random = np.random.default_rng(0)
    inputs = [random.normal(size=shape).astype(dtype) for shape in (queries, queries, keys, keys)]

    def results(function, cotangent, q, k, v):
        if not gradients:
            return [function(q, k, v, causal=causal)]
        output, backward = jax.vjp(lambda *qkv: function(*qkv, causal=causal), q, k, v)
        return [output, *backward(cotangent)]

    run = jax.jit(results, static_argnums=0)
    expected = run(plain_attention, *(x.astype(np.float32) for x in inputs))
    return [error(*pair, floor=1) for pair in zip(run(kernel, *inputs), expected, strict=True)]


def assert_close(title, errors, tolerance=1e-4):
    """`errors` is keyed by tuples that start with a kind. Prints the worst of each kind."""
    worst = {key[0]: value for key, value in sorted(errors.items(), key=lambda item: item[1])}
    print(f"\n{title}: " + ", ".join(f"{kind} {value:.1e}" for kind, value in sorted(worst.items())))
    assert not {key: value for key, value in errors.items() if value > tolerance}
