"""Rows of dialogues that advance together, each at its own pace, in shapes that are compiled once."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxstream.config import Usage
from jaxstream.data.chat_template import ChatTemplate
from jaxstream.data.plan import round_up
from jaxstream.errors import UserError
from jaxstream.inference import steps
from jaxstream.inference.dialogue import Dialogue, FrameResult, Offer, TimedText, between_frames
from jaxstream.inference.loading import LoadedModel
from jaxstream.model.attention import choose_kernel
from jaxstream.model.kv_cache import Cursor, KVCache, Slots

_TOKENS_A_STEP = 800
"""Enough that products, not reading the weights, take the time. More would only be wasted at each reply."""
_MOST_FRAMES_A_STEP = 32
_TEXT_TOKENS_A_STEP = 128
_SINK_UNIT = 64


class Room(NamedTuple):
    """The tokens that one step may add to a row."""

    read: int
    prompt: int
    """Those that open a reply."""
    reach: int
    """By reading or by replying."""

    @classmethod
    def of(cls, encoder: ChatTemplate, usage: Usage, chunk: int, reply_tokens: int, multiple: int = 8) -> Self:
        after_reply = len(encoder.close_turn() + encoder.open_turn("stream")) if usage.keep_replies else 0
        read = round_up(chunk * _frame_tokens(encoder, usage) + after_reply, multiple) if chunk else _TEXT_TOKENS_A_STEP
        prompt = len(encoder.close_turn() + encoder.open_turn("assistant"))
        return cls(read, prompt, max(read, prompt + reply_tokens))


def _frame_tokens(encoder: ChatTemplate, usage: Usage) -> int:
    return encoder.tokens_per_frame + len(between_frames(encoder, usage))


class Engine:
    """Put a `dialogue()` in any of `rows`, give it frames, and call `step` while `is_busy`.

    `chunk` is the most frames that a row reads in a step. A row may be emptied or reused at any time.
    A dialogue that gets an `error` stops, and the others go on.
    """

    def __init__(self, model: LoadedModel, rows: int = 1, chunk: int | None = None) -> None:
        self.model = model
        self.rows: list[Dialogue | None] = [None] * rows
        spec, encoder, settings = model.spec, model.encoder, model.settings
        window, on_cpu = model.usage.window, model.device.platform == "cpu"
        self.chunk = 0
        if spec.tower:
            fitting = _TOKENS_A_STEP // (rows * _frame_tokens(encoder, model.usage))
            self.chunk = chunk or settings.chunk or min(max(1, fitting), _MOST_FRAMES_A_STEP)
        self._room = room = Room.of(encoder, model.usage, self.chunk, settings.max_reply_tokens, 1 if on_cpu else 8)
        # A reply that is not kept is taken back whole.
        spare = max(room.read, room.prompt) if model.usage.keep_replies else room.reach
        slots = Slots(0, window, round_up(window + spare, 16) - window)
        self._setup = steps.Setup(spec, slots, model.dtype, choose_kernel(model.device, model.dtype), model.fused)
        self.cache = KVCache(*(self._zeros(slots.shape(spec.decoder, rows)) for _ in KVCache._fields))
        self._no_frame = self._zeros(spec.feature_shape)
        self._twins = None
        if model.usage.silent_heads:
            self._twins = Engine(replace(model, usage=model.usage.silent()), rows, self.chunk)

    def _zeros(self, shape: Sequence[int]) -> jax.Array:
        return jnp.zeros(shape, self.model.dtype, device=self.model.device)

    def dialogue(self, messages: Iterable[TimedText]) -> Dialogue:
        return Dialogue(self.model.encoder, self.model.usage, self.model.settings, messages)

    @property
    def is_busy(self) -> bool:
        return any(row.is_busy for row in self.rows if row)

    def check(self) -> None:
        """Raises the error of a dialogue that has one."""
        for row in self.rows:
            if row and row.error:
                raise row.error

    def step(self) -> list[tuple[int, FrameResult]]:
        """Reads a chunk in every row, and makes the replies that it calls for. Gives moments by row."""
        try:
            return self._step()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            advice = "use --memory sink" if self.model.settings.memory == "unbounded" else "lower --window or --chunk"
            raise UserError(
                f"the device ran out of memory; {advice}, or run fewer queries at once (--batch-size)"
            ) from None

    def _borrow_scores(self, twins: "Engine") -> None:
        """Has each dialogue's twin score the frames that the dialogue may read in this step."""
        twins.rows = [row and row.twin for row in self.rows]
        for row in self.rows:
            if row and row.twin and row.is_busy and len(row.lent) < self.chunk:
                row.twin.frames.extend(itertools.islice(row.frames, len(row.lent), len(row.lent) + self.chunk))
        while twins.is_busy:
            for place, moment in twins.step():
                if row := self.rows[place]:
                    row.lent.append(moment.scores)
        for row in self.rows:
            if row and row.twin:
                row.error = row.error or row.twin.error

    def _step(self) -> list[tuple[int, FrameResult]]:
        if self._twins:
            self._borrow_scores(self._twins)
        offers = [
            row.offer(self._room.read, self.chunk) if row and not row.prompt(self._room.prompt) else Offer()
            for row in self.rows
        ]
        moments = []
        if any(offer.ids for offer in offers):
            names, trained = [name for name, _ in self.model.spec.heads], self.model.usage.heads
            for place, (row, scores) in enumerate(zip(self.rows, self._advance(offers).tolist(), strict=True)):
                named = ({n: x for n, x in zip(names, frame, strict=True) if n in trained} for frame in scores)
                moments += [(place, moment) for moment in (row.accept(offers[place], named) if row else ())]
                if row and row.error and offers[place].ids:
                    # A masked value is multiplied by 0, so a NaN would spoil the row's next dialogue.
                    self.cache = KVCache._make(x.at[:, place].set(0) for x in self.cache)
        prompts = [row.prompt(self._room.prompt) if row else [] for row in self.rows]
        if any(prompts):
            ids, log_probabilities, counts = self._generate(prompts)
            for place, (row, count) in enumerate(zip(self.rows, counts, strict=True)):
                if row and count:
                    reply = ids[place, :count].tolist(), log_probabilities[place, :count].tolist()
                    moments.append((place, row.finish(prompts[place], *reply)))
        return moments

    def compile(self) -> None:
        """Runs each program on nothing, so that a live stream does not wait at its first frame or reply."""
        if self._twins:
            self._twins.rows = [row and row.twin for row in self.rows]
            self._twins.compile()
        if self.model.settings.memory == "sink":
            self._make_room(max((row.opening_length() for row in self.rows if row), default=0), 0)
        self._advance([Offer()] * len(self.rows))
        if self.model.usage.trigger_heads or not self.model.usage.heads:  # without heads it can only answer text
            self._generate([[]] * len(self.rows))

    def chooser(self) -> steps.Chooser:
        """How the rows' next replies pick their tokens. Override it to sample."""
        penalty = self.model.settings.repetition_penalty
        if penalty == 1:
            return steps.Greedy()
        penalties: Any = np.ones((len(self.rows), self.model.spec.decoder.vocab_size), np.float32)
        for place, row in enumerate(self.rows):
            penalties[place, list(row.spoken) if row else []] = penalty
        return steps.Greedy(penalties)

    def _advance(self, offers: Sequence[Offer]) -> np.ndarray:
        tokens = self._tokens([offer.ids for offer in offers], self._room.read)
        features = [x for o in offers for x in (*o.features, *[self._no_frame] * self.chunk)[: self.chunk]]
        ends = _padded([offer.frame_ends for offer in offers], max(1, self.chunk))
        self.cache, scores = steps.advance(self._setup, self.model.weights, self.cache, tokens, features, ends)
        return np.asarray(scores)

    def _generate(self, prompts: Sequence[Sequence[int]]) -> steps.Generated:
        model, tokens = self.model, self._tokens(prompts, self._room.prompt)
        limits = model.settings.max_reply_tokens, model.encoder.tokenizer.stops
        self.cache, generated = steps.generate(self._setup, *limits, model.weights, self.cache, tokens, self.chooser())
        return jax.device_get(generated)

    def _tokens(self, ids: Sequence[Sequence[int]], room: int) -> steps.Tokens:
        lengths = [row.length if row else 0 for row in self.rows]
        sinks = [row.sink if row else 0 for row in self.rows]
        self._make_room(max(sinks), max(lengths) + self._room.reach)
        cursor = Cursor.at(lengths, sinks, self._setup.slots)
        return steps.Tokens._make((_padded(ids, room), np.array(list(map(len, ids)), np.int32), cursor))

    def _make_room(self, sink: int, length: int) -> None:
        """The cache changes size only for a new query longer than any before, or if it is unbounded."""
        old = self._setup.slots
        new = old._replace(sink=max(old.sink, round_up(sink, _SINK_UNIT)))
        while self.model.settings.memory == "unbounded" and new.window < length:
            new = new._replace(window=2 * new.window)
        if new != old:
            self.cache, self._setup = self.cache.widened(old, new), self._setup._replace(slots=new)


def _padded(rows: Sequence[Sequence[int]], length: int) -> np.ndarray:
    array = np.zeros((len(rows), length), np.int32)
    for place, row in enumerate(rows):
        array[place, : len(row)] = row
    return array
