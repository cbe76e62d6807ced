"""The policy's log-probabilities of its actions, and GRPO's loss over them."""

import jax
import jax.numpy as jnp

from jaxstream.config import GrpoSettings
from jaxstream.model.layers import Weights, bind
from jaxstream.model.network import StreamingModel
from jaxstream.model.spec import ModelSpec
from jaxstream.training.forward import Execution, hidden_states, next_token_log_probabilities
from jaxstream.training.step import Arrays


def action_log_probabilities(
    spec: ModelSpec, temperature: float, execution: Execution, weights: Weights, batch: Arrays
) -> jax.Array:
    """Gives [rows, actions], first for each frame's choice to speak and then for each reply token, with no dropout."""
    model = bind(StreamingModel(spec), weights)
    hidden = hidden_states(model, execution, batch["tokens"], batch.get("features"), batch["positions"])
    frames = batch["speaks"].shape[1]
    at_frames, at_tokens = jnp.split(hidden, [frames], axis=1)
    positions = batch["positions"][:, frames:]
    words = next_token_log_probabilities(model, execution, at_tokens / temperature, batch["tokens"], positions)
    if not frames:
        return words
    log_odds = model.head_values(at_frames)["informative"]
    return jnp.concatenate([jax.nn.log_sigmoid(jnp.where(batch["speaks"], log_odds, -log_odds)), words], axis=1)


def policy_loss(settings: GrpoSettings, log_probabilities: jax.Array, batch: Arrays) -> tuple[jax.Array, Arrays]:
    """Gives each rollout's mean over its actions of the clipped objective and the KL penalty."""
    taken = batch["taken"]

    def mean(x: jax.Array) -> jax.Array:
        return jnp.sum(x * taken, axis=1) / jnp.maximum(taken.sum(axis=1), 1)

    from_sampler = jnp.where(taken, log_probabilities - batch["sampled"], 0)
    to_start = jnp.where(taken, batch["reference"] - log_probabilities, 0)
    ratio, advantage = jnp.exp(from_sampler), batch["advantage"][:, None]
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - settings.clip, 1 + settings.clip) * advantage)
    # The estimate is weighted by the ratio, so that its gradient too is that of the true divergence.
    kl = ratio * (jnp.expm1(to_start) - to_start)
    return mean(settings.kl * kl - gain), {"kl": mean(kl), "sampler_gap": mean(jnp.abs(from_sampler))}
