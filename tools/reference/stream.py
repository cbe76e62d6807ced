"""Watching in PyTorch, a frame at a time, as the reference runs it. It lays out its own turns."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.models.qwen2.modeling_qwen2 import rotate_half

from jaxstream.config import Usage
from jaxstream.data.tokenizer import Tokenizer
from jaxstream.inference.settings import WatchSettings
from tools.reference.model import TorchModel


class FrameLoop(ABC):
    """Gives a model its frames one at a time, each after the messages that are due."""

    usage: Usage

    @abstractmethod
    def say(self, text: str) -> None: ...

    @abstractmethod
    def push(self, time: float, picture: np.ndarray) -> dict[str, Any]: ...

    def watch(self, pictures: Iterable[np.ndarray], messages: Iterable[tuple[float, str]]) -> Iterator[dict[str, Any]]:
        waiting = sorted(messages, key=lambda message: message[0])
        for index, picture in enumerate(pictures):
            time = index / self.usage.fps
            while waiting and waiting[0][0] <= time:
                self.say(waiting.pop(0)[1])
            yield self.push(time, picture)


class Stream(FrameLoop):
    """One conversation. Within the window it computes what jaxstream must.

    Past the window it does the reference's work, not ours: before each frame, old keys are dropped and
    the rest are rotated again to close the gap.
    """

    def __init__(self, model: TorchModel, tokenizer: Tokenizer, usage: Usage, settings: WatchSettings) -> None:
        self.model, self.tokenizer, self.usage, self.settings = model, tokenizer, usage, settings
        self.device = model.model.device
        self.cache = DynamicCache()
        takes = inspect.signature(model.model.forward).parameters  # transformers has renamed it
        self.cache_argument = "cache" if "cache" in takes else "past_key_values"
        self.sink: int | None = None
        self.start, self.end = map(tokenizer.marker_id, ("<|im_start|>", "<|im_end|>"))
        self.system = [self.start, *tokenizer.encode(f"system\n{usage.system}"), self.end]
        self.waiting = [] if usage.layout == "published" else list(self.system)
        self.turn_is_open = False
        self.total, self.last_reply = 0.0, -math.inf
        self.spoken: list[int] = []

    def _next_turn(self, content: str) -> list[int]:
        tokenizer = self.tokenizer
        closing = [self.end] if self.turn_is_open else []
        return [*closing, *tokenizer.encode("\n"), self.start, *tokenizer.encode(content)]

    def say(self, text: str) -> None:
        self.waiting += [*self._next_turn(f"user\n{text}"), self.end]
        self.turn_is_open = False

    def _embed(self, ids: list[int]) -> Tensor:
        return self.model.model.embed_tokens(torch.tensor(ids, dtype=torch.long, device=self.device))

    def _read(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The last hidden state and its logits. The reference computes logits at every position."""
        outputs = self.model.model(inputs_embeds=inputs[None], use_cache=True, **{self.cache_argument: self.cache})
        hidden = outputs.last_hidden_state[0]
        return hidden[-1], self.model.lm_head(hidden).float()[-1]

    def _forget(self, coming: int) -> None:
        sink = self.sink or 0
        excess = self.cache.get_seq_length() + coming - sink - self.usage.window
        if excess <= 0 or self.settings.memory == "unbounded":
            return
        back = torch.tensor([[-excess]], device=self.device)
        cos, sin = self.model.model.rotary_emb(self.cache.layers[0].keys, back)
        for layer in self.cache.layers:
            kept = layer.keys[:, :, sink + excess :]
            layer.keys = torch.cat([layer.keys[:, :, :sink], kept * cos + rotate_half(kept) * sin], dim=2)
            layer.values = torch.cat([layer.values[:, :, :sink], layer.values[:, :, sink + excess :]], dim=2)

    @torch.no_grad()
    def push(self, time: float, picture: np.ndarray) -> dict[str, Any]:
        """`picture` is letterboxed. Gives the heads' scores, and the tokens of a `reply` if there is one."""
        usage = self.usage
        if not self.turn_is_open or usage.layout == "per-frame":
            self.waiting += self._next_turn("stream\n")
        if self.sink is None:
            self.waiting += self.system if usage.layout == "published" and usage.system else []
            self.sink = len(self.waiting)
        features = self.model.features(torch.tensor(picture[None], device=self.device))
        inputs = torch.cat([self._embed(self.waiting), self.model.frame_tokens(features)[0]])
        self.waiting, self.turn_is_open = [], True
        self._forget(len(inputs))
        logits = self.model.head_logits(self._read(inputs)[0])
        kinds = self.model.settings.heads
        scores = {name: head_score(kinds[name], logits[name]).item() for name in usage.heads}

        signal = sum(scores[name] for name in usage.trigger_heads)
        self.total = self.total + signal if usage.trigger == "total" else signal
        may_speak = usage.trigger_heads and time - self.last_reply >= usage.reply_gap
        if may_speak and self.total > usage.threshold:
            self.total, self.last_reply = 0.0, time
            return {**scores, "reply": self.reply()}
        return scores

    @torch.no_grad()
    def reply(self) -> tuple[int, ...]:
        end, stops, penalty = self.end, (self.end, *self.tokenizer.stops), self.settings.repetition_penalty
        before = self.cache.get_seq_length()
        ids, tokens = self.waiting + self._next_turn("assistant\n"), []
        while len(tokens) < self.settings.max_reply_tokens and not (tokens and tokens[-1] in stops):
            logits = self._read(self._embed(ids))[1]
            if penalty != 1:
                said = logits[self.spoken]
                logits[self.spoken] = torch.where(said > 0, said / penalty, said * penalty)
            ids = [int(logits.argmax())]
            tokens += ids
        self.spoken += [token for token in tokens if token not in stops]
        if self.usage.keep_replies:
            self.waiting, self.turn_is_open = [end] if ids[0] in stops else [*ids, end], False
        else:
            for layer in self.cache.layers:
                layer.keys, layer.values = layer.keys[:, :, :before], layer.values[:, :, :before]
        return tuple(tokens)


def head_score(kind: str | None, logits: Tensor) -> Tensor:
    if kind == "softmax":
        return logits.softmax(-1)[1]
    return {"sigmoid": torch.sigmoid, "log_variance": torch.exp, "linear": torch.clone}[kind or ""](logits[0])
