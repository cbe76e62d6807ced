"""The supervised loss of one example, term by term. `TERMS` is the one list of them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxstream.config import LossSettings, load_function
from jaxstream.errors import UserError, suggestion


class LossInputs(NamedTuple):
    """What a loss term sees. Arrays have one entry a frame, or a learned token, and are padded."""

    values: Mapping[str, jax.Array]
    """These are the logits, log-odds or log-variances, by head."""
    scores: Mapping[str, jax.Array]
    """These are the scores that `watch` would give, by head."""
    labels: Mapping[str, jax.Array]
    """A label is 0 where `labelled` is false."""
    labelled: Mapping[str, jax.Array]
    token_losses: jax.Array
    learned: jax.Array


def masked_mean(x: jax.Array, mask: jax.Array) -> jax.Array:
    """Gives the mean where `mask` holds, and 0 if that is nowhere."""
    return jnp.sum(jnp.where(mask, x, 0)) / jnp.maximum(mask.sum(), 1)


def _cross_entropy(example: LossInputs, *heads: str) -> jax.Array:
    losses = [optax.sigmoid_binary_cross_entropy(example.values[head], example.labels[head]) for head in heads]
    return masked_mean(jnp.stack(losses), jnp.stack([example.labelled[head] for head in heads]))


def text(example: LossInputs, _: LossSettings) -> jax.Array:
    return masked_mean(example.token_losses, example.learned)


def informative(example: LossInputs, _: LossSettings) -> jax.Array:
    return _cross_entropy(example, "informative")


def joint(example: LossInputs, _: LossSettings) -> jax.Array:
    """This is MMDuet's one cross-entropy over the labels of both heads."""
    return _cross_entropy(example, "informative", "relevance")


def relevance(example: LossInputs, _: LossSettings) -> jax.Array:
    errors = optax.huber_loss(example.scores["relevance"], example.labels["relevance"])
    return masked_mean(errors, example.labelled["relevance"])


def smoothness(example: LossInputs, _: LossSettings) -> jax.Array:
    labelled_first = jnp.argsort(~example.labelled["relevance"], stable=True)
    jumps = jnp.diff(example.scores["relevance"][labelled_first])
    return masked_mean(jumps**2, example.labelled["relevance"][labelled_first][1:])


def uncertainty(example: LossInputs, settings: LossSettings) -> jax.Array:
    mask = example.labelled["relevance"]
    log_variance = jnp.clip(example.values["uncertainty"], *settings.log_variance_range)
    residual = example.labels["relevance"] - example.scores["relevance"]
    nll = residual**2 / (2 * jnp.exp(log_variance) + 1e-6) + (jnp.log(2 * jnp.pi) + log_variance) / 2
    deviations = jnp.where(mask, log_variance - masked_mean(log_variance, mask), 0)
    variance = jnp.sum(deviations**2) / jnp.maximum(mask.sum() - 1, 1)
    spread = jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)  # The slope stays finite.
    return jnp.maximum(0, masked_mean(nll, mask) - settings.spread_bonus * spread)


@dataclass(frozen=True)
class Term:
    function: Callable[[LossInputs, LossSettings], jax.Array]
    heads: tuple[str, ...] = ()
    """The term trains these heads."""
    labels: tuple[str, ...] = ()
    """An example counts in the term if it has any of these labels, or if none is named."""
    within: str | None = None
    """The weight of the term that this names multiplies this term's own."""


TERMS = {
    "text": Term(text, labels=("text",)),
    "informative": Term(informative, ("informative",), ("informative",)),
    "relevance": Term(relevance, ("relevance",), ("relevance",)),
    "smoothness": Term(smoothness, ("relevance",), ("relevance",), within="relevance"),
    "uncertainty": Term(uncertainty, ("relevance", "uncertainty"), ("relevance",)),
    "joint": Term(joint, ("informative", "relevance"), ("informative", "relevance")),
}


def weighted_terms(settings: LossSettings, heads: Collection[str]) -> dict[str, tuple[Term, float]]:
    """Gives the terms with a weight above 0, the user's own included, each with its whole weight."""
    known = TERMS | {
        name: Term(load_function(path, f"loss.functions.{name}")) for name, path in settings.functions.items()
    }
    chosen = {}
    for name, weight in (dict.fromkeys(settings.functions, 1.0) | settings.weights).items():
        if name not in known:
            raise UserError(f"loss.weights.{name}: there is no such term; {suggestion(name, known)}")
        term = known[name]
        weight *= settings.weights.get(term.within, 0) if term.within else 1
        if weight and (absent := [head for head in term.heads if head not in heads]):
            raise UserError(f"loss term {name} needs the {absent[0]} head; add it, or set loss.weights.{name}=0")
        if weight:
            chosen[name] = term, weight
    if not chosen:
        raise UserError("every entry of loss.weights is 0, so there is nothing to learn")
    return chosen
