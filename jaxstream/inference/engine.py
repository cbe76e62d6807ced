"""A KV cache with a row for each dialogue, and the step that moves all rows on, in shapes that are compiled once."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxstream import runtime, sharding
from jaxstream.config import Usage
from jaxstream.data.chat_template import ChatTemplate
from jaxstream.data.plan import round_up
from jaxstream.errors import UserError, option
from jaxstream.inference import steps
from jaxstream.inference.clock import Clock
from jaxstream.inference.dialogue import Chunk, Dialogue, FrameResult
from jaxstream.inference.loading import LoadedModel
from jaxstream.model.attention import choose_kernel
from jaxstream.model.kv_cache import Cursor, KVCache, Slots

_TOKENS_A_STEP = 800
"""With this many, matmuls take the time and not reading the weights. More would only be wasted at each reply."""
_MOST_FRAMES_A_STEP = 32
_TEXT_TOKENS_A_STEP = 128
_SINK_UNIT = 64
_USUAL_SECONDS, _LATE_SECONDS = 999, 999_999
"""Timestamps grow. A step has room for a whole chunk up to the first time, and for one frame up to the second.
After that, a frame may take two steps."""

Rows = Sequence[Dialogue | None]


class Room(NamedTuple):
    """How many tokens one step may add to a row."""

    prefill: int
    prompt: int
    """These open a reply."""
    most: int
    """This covers a prefill, and also a prompt with its reply."""

    @classmethod
    def of(cls, template: ChatTemplate, usage: Usage, chunk: int, reply_tokens: int, multiple: int = 8) -> Self:
        after_reply = 1 + len(template.before_frame("turn", per_frame=False)) if usage.keep_replies else 0
        later_stamp = template.frame_length(_LATE_SECONDS) - template.frame_length(_USUAL_SECONDS)
        frames = round_up(chunk * frame_tokens(template, usage) + later_stamp + after_reply, multiple)
        prefill, prompt = frames if chunk else _TEXT_TOKENS_A_STEP, len(template.before_reply("frame"))
        return cls(prefill, prompt, max(prefill, prompt + reply_tokens))


def frame_tokens(template: ChatTemplate, usage: Usage) -> int:
    """Counts the tokens that a frame adds after another."""
    return len(template.before_frame("frame", usage.layout == "per-frame")) + template.frame_length(_USUAL_SECONDS)


class Engine:
    """Runs `rows` dialogues together on the model's mesh, each at its own pace. A `Scheduler` fills the rows.

    `chunk` is the most frames that a row reads in a step. Only with `sampling` does a dialogue's temperature count.
    Where the mesh spans hosts, `rows` are this host's, all hosts step together, and the KV cache must not need to grow.
    """

    def __init__(self, model: LoadedModel, rows: int = 1, chunk: int | None = None, *, sampling: bool = False) -> None:
        self.model, self.rows, self._sampling = model, rows, sampling
        spec, usage, settings, mesh = model.spec, model.usage, model.settings, model.mesh
        self._spans_hosts, self._is_split = mesh.is_multi_process, mesh.size > 1
        self.chunk = 0
        if spec.tower:
            fitting = _TOKENS_A_STEP // (rows * frame_tokens(model.template, usage))
            self.chunk = chunk or settings.chunk or min(max(1, fitting), _MOST_FRAMES_A_STEP)
        multiple = 1 if model.device.platform == "cpu" else 8
        self._room = room = Room.of(model.template, usage, self.chunk, settings.max_reply_tokens, multiple)
        # A reply that is not kept is taken back whole.
        spare = max(room.prefill, room.prompt) if usage.keep_replies else room.most
        slots = Slots(0, usage.window, round_up(usage.window + spare, 16) - usage.window)
        self._setup = steps.Setup(spec, slots, model.dtype, choose_kernel(model.device, model.dtype), mesh)
        shape = slots.shape(spec.decoder, sharding.all_rows(mesh, rows))
        placement = sharding.simplified(mesh, steps.CACHE_PARTITION)
        self.cache = KVCache._make(jnp.zeros(shape, model.dtype, device=placement) for _ in KVCache._fields)
        # It lies on one device as real features do, or each mix of the two would be compiled anew.
        self._no_frame = jnp.zeros(spec.geometry.features, model.dtype, device=model.device)
        self._twins = Engine(replace(model, usage=usage.silent()), rows, self.chunk) if usage.silent_heads else None

    def on_any_host(self, condition: bool) -> bool:
        """A step runs on all the mesh's hosts or on none."""
        return bool(runtime.all_gather(np.array(condition)).any()) if self._spans_hosts else condition

    def compile(self, rows: Rows) -> None:
        """Runs each step on nothing, so that a live stream does not wait at its first frame or reply."""
        if self._twins:
            self._twins.compile([row and row.twin for row in rows])
        if self.model.settings.memory == "sink":
            self._make_room(max((row.opening_length() for row in rows if row), default=0), 0)
        self._prefill(rows, [Chunk()] * self.rows)
        if self.model.usage.trigger_heads or not self.model.usage.heads:  # A model without heads only answers text.
            self._decode(rows, [[]] * self.rows)

    def step(self, rows: Rows) -> list[tuple[int, FrameResult]]:
        """Prefills a chunk in every row, and decodes the replies that this triggers. Each result comes with its row."""
        try:
            if self._twins:
                self._run_twins(self._twins, rows)
            return self._read(rows) + self._reply(rows)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            advice = f"lower {option('window')} or {option('chunk')}"
            if self.model.settings.memory == "unbounded":
                advice = f"use {option('memory', 'sink')}"
            raise UserError(
                f"the device ran out of memory; {advice}, or run fewer queries at once ({option('batch_size')})"
            ) from None

    def _run_twins(self, engine: "Engine", rows: Rows) -> None:
        """Has each dialogue's twin score the frames that the dialogue may read in this step."""
        pairs = {place: (row, row.twin) for place, row in enumerate(rows) if row and row.twin}
        for row, twin in pairs.values():
            if row.is_busy and (scored := len(row.twin_scores)) < self.chunk:
                twin.frames.extend(itertools.islice(row.frames, scored, scored + self.chunk))
        while engine.on_any_host(any(twin.is_busy for _, twin in pairs.values())):
            for place, result in engine.step([row and row.twin for row in rows]):
                pairs[place][0].twin_scores.append(result.scores)
        for row, twin in pairs.values():
            row.error = row.error or twin.error

    def _read(self, rows: Rows) -> list[tuple[int, FrameResult]]:
        room, trained = self._room, self.model.usage.heads
        chunks = [
            row.next_chunk(room.prefill, self.chunk) if row and not row.prompt(room.prompt) else Chunk() for row in rows
        ]
        if not self.on_any_host(any(chunk.ids for chunk in chunks)):
            return []
        results, spoiled, names = [], [False] * self.rows, [name for name, _ in self.model.spec.heads]
        for place, (row, chunk, scores) in enumerate(zip(rows, chunks, self._prefill(rows, chunks), strict=True)):
            if row and chunk.ids:
                named = ({n: x for n, x in zip(names, frame, strict=True) if n in trained} for frame in scores)
                results += [(place, result) for result in row.accept(chunk, named)]
                spoiled[place] = row.error is not None
        if self.on_any_host(any(spoiled)):
            # A masked value is multiplied by 0, so a NaN would spoil the row's next dialogue too.
            mask = self._to_devices(np.array(spoiled))[:, None, None, None]
            self.cache = KVCache._make(jnp.where(mask, 0, x) for x in self.cache)
        return results

    def _reply(self, rows: Rows) -> list[tuple[int, FrameResult]]:
        prompts = [row.prompt(self._room.prompt) if row else [] for row in rows]
        if not self.on_any_host(any(prompts)):
            return []
        ids, log_probabilities, counts = self._decode(rows, prompts)
        return [
            (place, row.finish(prompts[place], ids[place][:count], log_probabilities[place][:count]))
            for place, (row, count) in enumerate(zip(rows, counts, strict=True))
            if row and count
        ]

    def _prefill(self, rows: Rows, chunks: Sequence[Chunk]) -> list:
        tokens = self._tokens(rows, [chunk.ids for chunk in chunks], self._room.prefill)
        padding = [self._no_frame] * self.chunk
        features: Any = [x for chunk in chunks for x in (*chunk.features, *padding)[: self.chunk]]
        if features and self._is_split:
            features = sharding.stack_rows(self.model.mesh, features)
        ends = self._to_devices(_padded([chunk.frame_ends for chunk in chunks], max(1, self.chunk)))
        self.cache, scores = steps.prefill(self._setup, self.model.weights, self.cache, tokens, features, ends)
        return sharding.own_rows(scores).tolist()

    def _decode(self, rows: Rows, prompts: Sequence[Sequence[int]]) -> list[list]:
        model, tokens = self.model, self._tokens(rows, prompts, self._room.prompt)
        limits, sampler = (model.settings.max_reply_tokens, model.template.stops), self._to_devices(self._sampler(rows))
        self.cache, decoded = steps.decode(self._setup, *limits, model.weights, self.cache, tokens, sampler)
        return [sharding.own_rows(x).tolist() for x in jax.copy_to_host_async(decoded)]

    def _sampler(self, rows: Rows) -> steps.Sampler:
        penalties = keys = temperatures = None
        if (penalty := self.model.settings.repetition_penalty) != 1:
            penalties = np.ones((self.rows, self.model.spec.decoder.vocab_size), np.float32)
            for place, row in enumerate(rows):
                penalties[place, list(row.spoken) if row else []] = penalty
        if self._sampling:
            keys = np.array([row.key if row else (0, 0) for row in rows], np.uint32)
            temperatures = np.array([row.temperature if row else 0 for row in rows], np.float32)
        return steps.Sampler(penalties, keys, temperatures)

    def _tokens(self, rows: Rows, ids: Sequence[Sequence[int]], room: int) -> steps.Tokens:
        geometry, sinks = self.model.template.geometry, [row.sink if row else 0 for row in rows]
        clocks = [row.clock if row else Clock.start(0, 1) for row in rows]
        lengths, positions = [clock.length for clock in clocks], [clock.position for clock in clocks]
        # The window may first fill among these very tokens.
        anchors = [clock.after(own, geometry).anchor for clock, own in zip(clocks, ids, strict=True)]
        self._make_room(max(sinks), max(lengths) + self._room.most)
        counts = np.array(list(map(len, ids)), np.int32)
        cursor = Cursor.at(lengths, positions, sinks, anchors, self._setup.slots)
        return self._to_devices(steps.Tokens._make((_padded(ids, room), counts, cursor)))

    def _to_devices(self, arrays: Any) -> Any:
        """On one device, a compiled step takes NumPy arrays faster by itself."""
        return sharding.spread_rows(self.model.mesh, arrays) if self._is_split else arrays

    def _make_room(self, sink: int, length: int) -> None:
        """The KV cache changes size only for a new query longer than any before, or if it is unbounded."""
        old = self._setup.slots
        new = old._replace(sink=max(old.sink, round_up(sink, _SINK_UNIT)))
        while self.model.settings.memory == "unbounded" and new.window < length:
            new = new._replace(window=2 * new.window)
        if new != old:
            widened = jax.device_put(self.cache.widened(old, new), self.cache.keys.sharding)
            self.cache, self._setup = widened, self._setup._replace(slots=new)


def _padded(rows: Sequence[Sequence[int]], length: int) -> np.ndarray:
    array = np.zeros((len(rows), length), np.int32)
    for place, row in enumerate(rows):
        array[place, : len(row)] = row
    return array
