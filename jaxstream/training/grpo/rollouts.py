"""Samples what the policy does, through the engine that `watch` uses, and keeps the tokens that it read."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstream.config import GrpoSettings
from jaxstream.data.example import Example, Message, StreamTurn
from jaxstream.inference.dialogue import Dialogue, FrameResult, Offer, TimedText
from jaxstream.inference.engine import Engine
from jaxstream.inference.loading import LoadedModel
from jaxstream.training.grpo.rewards import Answer, Rollout, Utterance


class Choice(NamedTuple):
    """One action: the next token, or whether to speak, as chosen from the state at `position`."""

    position: int
    log_probability: float
    speaks: bool = False


def _script(example: Example) -> tuple[list[TimedText], list[Answer]]:
    """The messages that the policy is given, and the replies that the data wants of it."""
    frame, fps = (example.clip.first, float(example.clip.fps)) if example.clip else (0, 1)
    messages: list[TimedText] = []
    answers = []
    for turn in example.turns:
        if isinstance(turn, StreamTurn):
            frame += turn.frames
        elif turn.role == "user" or (example.clip is None and turn is not example.turns[-1]):
            messages.append((frame / fps, turn.text, turn.role))
        elif turn.learn:
            # The frame before the data's own reply always counts, even where the span falls between frames.
            time = max(0, frame - 1) / fps
            start, end = turn.span or (time, time)
            answers.append(Answer(turn.text, min(start, time), max(end, time)))
    return messages, answers


class Episode(Dialogue):
    """A dialogue that samples when to speak. Without `chance` it is greedy, as `watch` is."""

    def __init__(
        self,
        model: LoadedModel,
        settings: GrpoSettings,
        example: Example,
        features: Sequence[jax.Array],
        chance: np.random.Generator | None,
    ) -> None:
        messages, self._answers = _script(example)
        super().__init__(model.encoder, model.usage, model.settings, messages)
        self._example, self._most_replies, self._chance = example, settings.max_replies, chance
        self.temperature = settings.temperature if chance else 0.0
        self.key = self._new_key()
        self.tokens: list[int] = []
        self.frame_choices: list[Choice] = []
        self.token_choices: list[Choice] = []
        self.replies: list[Utterance] = []
        self.trigger = self._decide
        if clip := example.clip:
            times = (index / float(clip.fps) for index in clip.indices)
            self.frames.extend(zip(times, features, strict=False))
        else:
            self.ask()

    def _new_key(self) -> np.ndarray:
        return self._chance.integers(0, 2**32, 2, np.uint32) if self._chance else np.zeros(2, np.uint32)

    def _decide(self, _: float, scores: Mapping[str, float]) -> bool:
        position, probability = next(self._frame_ends), scores["informative"]
        if len(self.replies) == self._most_replies:
            return False
        speaks = self._chance.random() < probability if self._chance else probability > 0.5
        self.frame_choices.append(Choice(position, math.log(probability if speaks else 1 - probability), speaks))
        return speaks

    def accept(self, offer: Offer, head_scores: Iterable[dict[str, float]]) -> list[FrameResult]:
        before = self.length
        self._frame_ends = (before + end for end in offer.frame_ends)
        moments = super().accept(offer, head_scores)
        self.tokens[before : self.length] = offer.ids[: self.length - before]
        return moments

    def finish(self, prompt: Sequence[int], tokens: list[int], log_probabilities: list[float]) -> FrameResult:
        self.tokens[self.length :] = [*prompt, *tokens]
        first = self.length + len(prompt) - 1
        self.token_choices += [Choice(*pair) for pair in enumerate(log_probabilities, first)]
        moment = super().finish(prompt, tokens, log_probabilities)
        if self._chance and self._usage.keep_replies and self._text[:1] != tokens[-1:]:
            # The turn closes with its own marker. The trainer must still find the stop token that was sampled.
            self._text.insert(0, tokens[-1])
        self.replies.append(Utterance(moment.time, moment.reply.text if moment.reply else ""))
        self.key = self._new_key()
        return moment

    def rollout(self) -> Rollout:
        example = self._example
        prompt = "\n".join(turn.text for turn in example.turns if isinstance(turn, Message) and turn.role == "user")
        return Rollout(example.dataset, example.id, prompt, tuple(self.replies), tuple(self._answers))


class Sampler(NamedTuple):
    """Each row has its own key, so that its reply does not depend on the rows beside it."""

    keys: Any
    temperatures: Any
    """0 for a greedy row."""

    def __call__(self, logits: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        def noise(key: jax.Array) -> jax.Array:
            key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), index)
            return jax.random.gumbel(key, logits.shape[1:])

        temperatures = self.temperatures[:, None]
        tokens = jnp.argmax(logits + temperatures * jax.vmap(noise)(self.keys), axis=-1)
        log_probabilities = jax.nn.log_softmax(logits / jnp.where(temperatures > 0, temperatures, 1))
        return tokens, jnp.take_along_axis(log_probabilities, tokens[:, None], axis=1)[:, 0]


class SamplingEngine(Engine):
    def chooser(self) -> Sampler:
        keys, temperatures = np.zeros((len(self.rows), 2), np.uint32), np.zeros(len(self.rows), np.float32)
        for place, row in enumerate(self.rows):
            if isinstance(row, Episode):
                keys[place], temperatures[place] = row.key, row.temperature
        return Sampler(keys, temperatures)

    def play(self, episodes: Sequence[Episode], between_steps: Callable[[], None]) -> None:
        self.rows = [*episodes, *[None] * (len(self.rows) - len(episodes))]
        while self.is_busy:
            between_steps()
            self.step()
        self.check()
