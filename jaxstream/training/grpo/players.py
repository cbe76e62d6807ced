"""An engine on each of this host's data slots, with its own copy of the policy's weights."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxstream import sharding
from jaxstream.config import Usage
from jaxstream.data.plan import SPARE
from jaxstream.inference.engine import Room
from jaxstream.inference.loading import LoadedModel, read_weights
from jaxstream.inference.settings import WatchSettings
from jaxstream.model.layers import Weights
from jaxstream.training.batches import Loaded, row_count
from jaxstream.training.forward import Execution
from jaxstream.training.grpo.rollouts import Episode, SamplingEngine
from jaxstream.training.job import Job

_FRAMES_A_STEP = 4  # a chunk is read again from each reply, and a sampled policy replies often


def sampler_settings(job: Job, usage: Usage, longest: int) -> WatchSettings:
    """With cache room for the longest rollout and for one more step, so that the cache never has to grow."""
    reply = job.config.grpo.max_reply_tokens
    room = Room.of(job.encoder, usage, _FRAMES_A_STEP * bool(job.source.spec.tower), reply)
    return WatchSettings(memory="unbounded", window=longest + room.reach, max_reply_tokens=reply)


@jax.jit
def _split_frames(features: jax.Array) -> list[list[jax.Array]]:
    return [list(row) for row in features]


def _on(array: jax.Array, device: Any) -> jax.Array:
    return next(shard.data for shard in array.addressable_shards if shard.device == device)


class Players:
    def __init__(self, job: Job, usage: Usage, watching: WatchSettings, execution: Execution, weights: Weights) -> None:
        self._job, settings = job, job.config.grpo
        dtype = np.dtype(execution.dtype)
        self._gather = jax.jit(
            lambda trained: {name: x.astype(dtype) for name, x in trained.items()},
            out_shardings=sharding.replicated(execution.mesh),
        )
        frozen = [name for name in job.step_shapes if name not in job.trained]
        held = sharding.local_rows(execution.mesh, row_count(job, execution))
        self._rows_each = len(next(iter(held)))
        self._engines = []
        for device, *_ in held.values():
            own = read_weights(job.source, frozen, dtype, device)
            model = LoadedModel(job.source.spec, own, {}, job.encoder, watching, usage, dtype, device)
            self._engines.append(SamplingEngine(model, self._rows_each * settings.group, _FRAMES_A_STEP))
        self._threads = ThreadPoolExecutor(len(self._engines))
        self.adopt(weights)
        list(self._threads.map(SamplingEngine.compile, self._engines))

    def adopt(self, weights: Weights) -> None:
        trained = self._gather({name: weights[name] for name in self._job.trained})
        for engine in self._engines:
            own = {name: _on(x, engine.model.device) for name, x in trained.items()}
            engine.model = replace(engine.model, weights={**engine.model.weights, **own})

    def play(
        self, batches: Sequence[Loaded], step: int | None, between_steps: Callable[[], None]
    ) -> list[list[list[Episode]]]:
        """By batch and by this host's row: a sampled group for a step, or else one greedy episode.

        The episodes of a group share their row's features. An empty or failed row has none.
        """
        config = self._job.config

        def chances(number: int) -> list[np.random.Generator | None]:
            members = range(config.grpo.group)
            return [None] if step is None else [np.random.default_rng([config.seed, step, number, n]) for n in members]

        def groups(engine: SamplingEngine, place: int, loaded: Loaded) -> list[list[Episode]]:
            numbers = loaded.present[place * self._rows_each : (place + 1) * self._rows_each]
            features: list[list[jax.Array]] = [[]] * len(numbers)
            if loaded.features is not None:
                features = _split_frames(_on(loaded.features, engine.model.device))
            return [
                [Episode(engine.model, config.grpo, self._job.examples[number], frames, one) for one in chances(number)]
                if number != SPARE
                else []
                for number, frames in zip(numbers, features, strict=True)
            ]

        def on_one(place: int, engine: SamplingEngine) -> list[list[list[Episode]]]:
            by_batch = [groups(engine, place, loaded) for loaded in batches]
            engine.play([episode for found in by_batch for group in found for episode in group], between_steps)
            return by_batch

        by_engine = list(self._threads.map(on_one, range(len(self._engines)), self._engines))
        return [[group for found in same_batch for group in found] for same_batch in zip(*by_engine, strict=True)]
