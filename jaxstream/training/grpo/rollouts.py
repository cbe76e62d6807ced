"""Samples what the policy does, through the scheduler that `watch` uses and on the trainer's own weights."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jaxstream import sharding
from jaxstream.config import GrpoSettings, Usage
from jaxstream.data.example import Example, Message, StreamTurn
from jaxstream.data.plan import NO_EXAMPLE
from jaxstream.inference.dialogue import Chunk, Dialogue, EncodedFrame, FrameResult
from jaxstream.inference.engine import Engine, Room
from jaxstream.inference.loading import LoadedModel
from jaxstream.inference.scheduler import Request, Scheduler
from jaxstream.inference.settings import WatchSettings
from jaxstream.model.layers import Weights
from jaxstream.training.batches import Batch, row_count
from jaxstream.training.grpo.rewards import Rollout
from jaxstream.training.job import Job
from jaxstream.training.step import Execution

_FRAMES_A_STEP = 4  # A chunk is read again from each reply, and a sampled policy replies often.


class Action(NamedTuple):
    """The choice of a token, or of whether to speak, as it was made from the hidden state at `position`."""

    position: int
    log_probability: float
    speaks: bool = False


def _script(example: Example) -> tuple[list[Message], list[Message]]:
    """Gives the messages that the policy is told, and the replies that the data wants of it."""
    frame, fps = (example.clip.first, float(example.clip.fps)) if example.clip else (0, 1)
    told, wanted = [], []
    for turn in example.turns:
        if isinstance(turn, StreamTurn):
            frame += turn.frames
        elif turn.role == "user" or (example.clip is None and turn is not example.turns[-1]):
            told.append(turn._replace(time=frame / fps))
        elif turn.learn:
            # The frame before the data's own reply always counts, even where the span falls between frames.
            time = max(0, frame - 1) / fps
            start, end = turn.span or (time, time)
            wanted.append(Message("assistant", turn.text, span=(min(start, time), max(end, time))))
    return told, wanted


class Episode(Dialogue):
    """A dialogue that samples when to speak, and keeps its tokens. Without `rng` it is greedy, as `watch` is."""

    def __init__(
        self,
        model: LoadedModel,
        settings: GrpoSettings,
        example: Example,
        features: Sequence[jax.Array],
        rng: np.random.Generator | None,
    ) -> None:
        messages, self._answers = _script(example)
        super().__init__(model.template, model.usage, model.settings, messages)
        self._example, self._most_replies, self._rng = example, settings.max_replies, rng
        self.tokens: list[int] = []
        self.frames_read = 0
        self.frame_actions: list[Action] = []
        self.token_actions: list[Action] = []
        self.replies: list[Message] = []
        self.trigger = self._decide
        if rng:
            self.temperature, self.key = settings.temperature, rng.integers(0, 2**32, 2, np.uint32)
        if clip := example.clip:
            size, frames = model.template.size_of(clip), zip(clip.indices, features, strict=False)
            self.frames.extend(EncodedFrame(float(index / clip.fps), own, size) for index, own in frames)
        else:
            self.ask()

    def _decide(self, _: float, scores: Mapping[str, float]) -> bool:
        position, probability = next(self._frame_ends), scores["informative"]
        self.frames_read += 1
        if len(self.replies) == self._most_replies:
            return False
        speaks = self._rng.random() < probability if self._rng else probability > 0.5
        self.frame_actions.append(Action(position, math.log(probability if speaks else 1 - probability), speaks))
        return speaks

    def accept(self, chunk: Chunk, head_scores: Iterable[dict[str, float]]) -> list[FrameResult]:
        before = self.length
        self._frame_ends = (before + end for end in chunk.frame_ends)
        results = super().accept(chunk, head_scores)
        self.tokens[before : self.length] = chunk.ids[: self.length - before]
        return results

    def finish(self, prompt: Sequence[int], tokens: list[int], log_probabilities: list[float]) -> FrameResult:
        self.tokens[self.length :] = [*prompt, *tokens]
        self.token_actions += [Action(*pair) for pair in enumerate(log_probabilities, self.length + len(prompt) - 1)]
        result = super().finish(prompt, tokens, log_probabilities)
        self.replies.append(Message("assistant", result.reply.text if result.reply else "", result.time))
        if self._rng:
            self.key = self._rng.integers(0, 2**32, 2, np.uint32)
            if self._usage.keep_replies and self._text[:1] != tokens[-1:]:
                # The turn closes with its own marker. The trainer must still find the stop token that was sampled.
                self._text.insert(0, tokens[-1])
        return result

    def rollout(self) -> Rollout:
        example = self._example
        prompt = "\n".join(turn.text for turn in example.turns if isinstance(turn, Message) and turn.role == "user")
        return Rollout(example.dataset, example.id, prompt, tuple(self.replies), tuple(self._answers))


def sampler_settings(job: Job, usage: Usage, longest: int) -> WatchSettings:
    """The KV cache gets room for the longest rollout and for one more step, so that it never has to grow."""
    reply = job.config.grpo.max_reply_tokens
    room = Room.of(job.template, usage, _FRAMES_A_STEP if job.source.spec.tower else 0, reply)
    return WatchSettings(memory="unbounded", window=longest + room.most, max_reply_tokens=reply)


@jax.jit
def _split_frames(features: jax.Array) -> list[list[jax.Array]]:
    return [list(row) for row in features]


class RolloutSampler:
    """An engine on the trainer's mesh, with a row for each member of each group in a micro-batch."""

    def __init__(self, job: Job, usage: Usage, settings: WatchSettings, execution: Execution, weights: Weights) -> None:
        self._job, mesh = job, execution.mesh
        model = LoadedModel(job.source.spec, {}, {}, job.template, settings, usage, np.dtype(execution.dtype), mesh)
        rows = sum(map(len, sharding.local_rows(mesh, row_count(job, execution)))) * job.config.grpo.group
        self._engine = Engine(model, rows, _FRAMES_A_STEP, sampling=True)
        self._scheduler = Scheduler(self._engine)
        self.use_weights(weights)
        self._scheduler.compile()

    def use_weights(self, weights: Weights) -> None:
        """The frozen arrays are the trainer's own. Trained ones are cast here, and not again for each token."""
        model = self._engine.model
        trained = {name: weights[name].astype(model.dtype) for name in self._job.trained}
        self._engine.model = replace(model, weights={**weights, **trained})

    def sample(
        self, batches: Sequence[Batch], step: int | None, between_steps: Callable[[], None]
    ) -> list[list[list[Episode]]]:
        """Gives, by micro-batch and by this host's row, a sampled group, or with no `step` one greedy episode.

        The episodes of a group share their row's features. An empty or failed row has none.
        """
        groups = [self._groups(loaded, step) for loaded in batches]
        # This order puts each episode on the device that holds its features.
        request = Request([episode for row in zip(*groups, strict=True) for group in row for episode in group])
        self._scheduler.admit(request)
        self._scheduler.drain(between_steps)
        self._scheduler.release(request)
        return groups

    def _groups(self, loaded: Batch, step: int | None) -> list[list[Episode]]:
        config = self._job.config
        features: list[list[jax.Array]] = [[] for _ in loaded.local_examples]
        if "features" in loaded.arrays:
            shards = sharding.own_shards(loaded.arrays["features"])
            features = [row for shard in shards for row in _split_frames(shard)]

        def rngs(number: int) -> list[np.random.Generator | None]:
            members = range(config.grpo.group)
            return [None] if step is None else [np.random.default_rng([config.seed, step, number, n]) for n in members]

        return [
            [Episode(self._engine.model, config.grpo, self._job.examples[number], frames, rng) for rng in rngs(number)]
            if number != NO_EXAMPLE
            else []
            for number, frames in zip(loaded.local_examples, features, strict=True)
        ]
