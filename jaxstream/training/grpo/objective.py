"""GRPO's loss and its objective: each micro-batch of prompts becomes one of rollouts for each member of the group."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstream import sharding
from jaxstream.config import GrpoSettings
from jaxstream.data.plan import Bucket, round_up
from jaxstream.errors import UserError
from jaxstream.model.layers import Weights, bind
from jaxstream.model.network import StreamingModel
from jaxstream.model.spec import ModelSpec
from jaxstream.training.batches import Batch, BatchSource
from jaxstream.training.dispatch import Dispatcher, Outcome
from jaxstream.training.grpo.rewards import Rewards, Rollout, advantages, reply_f1
from jaxstream.training.grpo.rollouts import Episode, RolloutSampler, sampler_settings
from jaxstream.training.job import Job, usage_of
from jaxstream.training.objective import Objective, Summary, means, step_flops
from jaxstream.training.step import Arrays, Execution, hidden_states, next_token_log_probabilities

_SAMPLES = 4
_SAMPLES_EVERY_STEPS = 10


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


class GrpoObjective(Objective):
    def __init__(self, job: Job) -> None:
        self._job, self._settings = job, job.config.grpo
        spec, decoder = job.source.spec, job.source.spec.decoder
        self._rewards = Rewards(self._settings)
        self._watches = bool(job.sizes[:, 1].any())
        if self._watches and "informative" not in dict(spec.heads):
            raise UserError("GRPO on videos samples when to speak from the informative head, and this model has none")
        self.trained_heads = {"informative"} if self._watches else set()
        rewards = [f"reward_{name}" for name in self._rewards.weights]
        timing = ["replies", "reply_f1"] if self._watches else []
        self.metric_names = ["reward", *rewards, "reply_tokens", *timing]
        self.largest = self._with_replies(job.buckets[-1])
        longest = max(self._with_replies(bucket).tokens for bucket in (*job.buckets, *job.validation_buckets))
        usage = usage_of(job, self.trained_heads)
        self._watching = sampler_settings(job, usage, longest)
        # Rollouts read only the informative head, so they need no second context for the others.
        self._usage = usage.replace(silent_heads=(), window=self._watching.window)
        self._log_probabilities = functools.partial(action_log_probabilities, spec, self._settings.temperature)
        self._samples: dict[str, str] = {}

        # The sampler keeps a cast copy of the trained weights, and the starting model keeps another.
        weights = 2 * sum(math.prod(job.shapes[name]) for name in job.trained)
        # The KV cache has keys and values, and XLA keeps a transposed copy of both while it decodes.
        slots = job.config.examples_per_device * self._settings.group * self._usage.window
        self.extra_values = weights + 4 * slots * decoder.num_layers * decoder.num_kv_heads * decoder.head_dim

    def _with_replies(self, bucket: Bucket) -> Bucket:
        settings = self._settings
        replies = max(1, min(bucket.frames, settings.max_replies))
        tokens = bucket.tokens + replies * (settings.max_reply_tokens + self._job.template.tokens_around_reply)
        return Bucket(round_up(tokens, 16), bucket.frames, replies * settings.max_reply_tokens)

    def _empty_rows(self, bucket: Bucket, rows: int) -> dict[str, Any]:
        size = self._with_replies(bucket)
        actions = (rows, size.frames + size.text)
        return {
            "tokens": np.zeros((rows, size.tokens), np.int32),
            "positions": np.zeros(actions, np.int32),
            "speaks": np.zeros((rows, size.frames), bool),
            "taken": np.zeros(actions, bool),
            "sampled": np.zeros(actions, np.float32),
            "reference": np.zeros(actions, np.float32),
            "advantage": np.zeros(rows, np.float32),
            "weight": np.zeros(rows, np.float32),
            "sizes": np.zeros((rows, 3), np.int32),
            "metrics": {name: np.zeros(rows, np.float32) for name in (*self.metric_names, "reward_spread")},
        }

    def loss(self, weights: Weights, batch: Arrays, execution: Execution) -> tuple[jax.Array, Arrays]:
        losses, metrics = policy_loss(self._settings, self._log_probabilities(execution, weights, batch), batch)
        return losses, {"metrics": batch["metrics"] | metrics, "sizes": batch["sizes"]}

    def start(self, source: BatchSource, execution: Execution, weights: Weights) -> None:
        job, mesh = self._job, execution.mesh
        self._source, self._mesh = source, mesh
        self._sampler = RolloutSampler(job, self._usage, self._watching, execution, weights)
        like = {
            name: jax.ShapeDtypeStruct(weights[name].shape, execution.dtype, sharding=weights[name].sharding)
            for name in job.trained
        }
        self._starting_weights = {**weights, **job.source.load(like)}
        reference = jax.jit(functools.partial(self._log_probabilities, execution), out_shardings=sharding.by_rows(mesh))
        lower = functools.partial(reference.lower, self._starting_weights)
        self._reference = self.compile_each(lower, source.steps.used_buckets(), execution)
        self._to_all_hosts = jax.jit(lambda arrays: arrays, out_shardings=sharding.replicated(mesh))

    def batches(self, step: int, weights: Weights) -> Iterator[Batch]:
        self._sampler.use_weights(weights)
        for number, prompts in enumerate(self._source.training(step)):
            (groups,) = self._sampler.sample([prompts], step, self._source.while_waiting)
            if number == 0 and step % _SAMPLES_EVERY_STEPS == 1:
                self._samples = {"rollouts/train": self._shown(groups[0])}
            for rows in self._members(groups, prompts.bucket, self._settings.group):
                batch = prompts.with_rows(rows, self._mesh)
                batch.arrays["reference"] = self._reference[batch.bucket](self._starting_weights, batch.arrays)
                yield batch

    def _members(self, groups: Sequence[Sequence[Episode]], bucket: Bucket, count: int) -> list[dict[str, Any]]:
        """Makes this host's rows of `count` micro-batches, in which row r of micro-batch m is member m of group r."""
        batches = [self._empty_rows(bucket, len(groups)) for _ in range(count)]
        for row, group in enumerate(groups):
            metrics = [self._measure(episode) for episode in group]
            rewards = [measured["reward"] for measured in metrics]
            spread = {"reward_spread": np.std(rewards, ddof=1)} if len(group) > 1 else {}
            for arrays, episode, measured, advantage in zip(
                batches, group, metrics, advantages(rewards or [0]), strict=False
            ):
                arrays["tokens"][row, : len(episode.tokens)] = episode.tokens
                arrays["speaks"][row, : len(episode.frame_actions)] = [c.speaks for c in episode.frame_actions]
                for first, actions in ((0, episode.frame_actions), (bucket.frames, episode.token_actions)):
                    at = row, slice(first, first + len(actions))
                    arrays["positions"][at] = [action.position for action in actions]
                    arrays["sampled"][at] = [action.log_probability for action in actions]
                    arrays["taken"][at] = True
                arrays["sizes"][row] = len(episode.tokens), episode.frames_read, len(episode.token_actions)
                arrays["advantage"][row], arrays["weight"][row] = advantage, 1
                for name, value in (measured | spread).items():
                    arrays["metrics"][name][row] = value
        return batches

    def _measure(self, episode: Episode) -> dict[str, float]:
        rollout = episode.rollout()
        measured = self._rewards(rollout) | {"reply_tokens": len(episode.token_actions) / max(1, len(rollout.replies))}
        return measured | ({"replies": len(rollout.replies), "reply_f1": reply_f1(rollout)} if self._watches else {})

    def _shown(self, episodes: Sequence[Episode]) -> str:
        rollouts = [episode.rollout() for episode in episodes[:_SAMPLES]]
        return "\n\n".join(_transcript(rollout, self._rewards(rollout)["reward"]) for rollout in rollouts)

    def summarize(self, outcomes: Sequence[Outcome]) -> Summary:
        sizes = np.array([report["sizes"] for _, report in outcomes]).reshape(-1, 3)
        metrics = means(item for _, report in outcomes for item in report["metrics"].items()) | self._work(sizes)
        # Sampling and the reference model are a forward pass each, which together cost a step that trains nothing.
        metrics["flops"] += float(step_flops(self._job.source.spec, (), sizes).sum())
        samples, self._samples = self._samples, {}
        return Summary(metrics, texts=samples)

    def validate(self, step: int, weights: Weights, dispatcher: Dispatcher) -> Summary:
        """Scores one greedy rollout for each held-out prompt."""
        shown: list[Episode] = []

        def reports() -> Iterator[tuple[Arrays, np.ndarray]]:
            batches = self._source.validation(step)
            while some := list(itertools.islice(batches, self._settings.group)):  # This many fill the engine.
                sampled = self._sampler.sample(some, None, dispatcher.stop_if_alone)
                for batch, groups in zip(some, sampled, strict=True):
                    (rows,) = self._members(groups, batch.bucket, 1)
                    report = {key: rows[key] for key in ("metrics", "weight")}
                    yield self._to_all_hosts(sharding.spread_rows(self._mesh, report)), batch.examples
                    shown[:] = [*shown, *itertools.chain(*groups)][:_SAMPLES]

        self._sampler.use_weights(weights)
        values: list[tuple[str, Any]] = []
        for number, report in dispatcher.fetch(reports()):
            metrics = {name: report["metrics"][name] for name in self.metric_names}
            values += [*metrics.items(), *self._by_dataset(number, metrics)]
        return Summary(means(values), texts={"rollouts/validation": self._shown(shown)})


def _transcript(rollout: Rollout, reward: float) -> str:
    wanted = [f"wanted {answer.start:g}-{answer.end:g} s: {answer.text}" for answer in rollout.answers]
    said = [f"said at {reply.time:g} s: {reply.text}" for reply in rollout.replies]
    return "\n".join([f"{rollout.dataset} {rollout.id}, reward {reward:.3f}", rollout.prompt, *wanted, *said])
