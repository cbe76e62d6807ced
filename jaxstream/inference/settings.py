"""How to watch: the options that `watch`, `predict` and `serve` share. Imports no JAX."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import Field

from jaxstream.config import DEFAULT_WINDOW, Layout, Precision, Settings, Usage, validated
from jaxstream.errors import UserError, option, suggestion
from jaxstream.inference.moments import has_highlight_score

_WEIGHED_HEADS = {"alpha": "informative", "beta": "relevance", "epsilon": "uncertainty", "tau": "uncertainty"}


class WatchSettings(Settings):
    """A setting that `Usage` also has takes the model's own value when left at None."""

    checkpoint: str = Field(
        default="last", coerce_numbers_to_str=True, description="of a run folder: last, best or a step"
    )
    dtype: Precision = Field(default="auto", description="auto is bfloat16 on accelerators that have it")
    fps: float | None = Field(default=None, gt=0, le=1000, description="frames watched for each second of video")
    layout: Layout | None = Field(default=None, description="how frames are laid out in turns")
    system: str | None = Field(default=None, description="the system text")
    memory: Literal["sink", "window", "unbounded"] = Field(
        default="sink", description="sink keeps the system text and the query beside the window"
    )
    window: int | None = Field(
        default=None, gt=0, le=2**20, description="tokens in the KV cache; if unbounded, room to start with"
    )
    chunk: int | None = Field(default=None, gt=0, le=1024, description="frames of a recording in each step")
    replies: bool = Field(default=True, description="whether the model may speak")
    trigger: Literal["threshold", "total"] | None = Field(
        default=None, description="reply when the heads' sum, or its running total, is above the threshold"
    )
    trigger_heads: tuple[str, ...] | None = Field(default=None, min_length=1, description="the heads in that sum")
    threshold: float | None = Field(default=None, description="what the sum must pass")
    reply_gap: float | None = Field(default=None, ge=0, description="least seconds between replies")
    max_reply_tokens: int = Field(default=200, gt=0, le=2**15, description="longest reply")
    # Training never scores relevance after a reply, and a model may take its own words for a new query.
    keep_replies: bool | None = Field(default=None, description="whether replies stay in the context")
    repetition_penalty: float = Field(default=1, gt=0, description="on the tokens of earlier replies")
    alpha: float | None = Field(default=None, description="weight of informative in the score")
    beta: float | None = Field(default=None, description="weight of relevance in the score")
    epsilon: float | None = Field(
        default=None, description="weight taken off for uncertainty above tau; below 0, added"
    )
    tau: float | None = Field(default=None, description="uncertainty that counts for nothing")
    smoothing: int | None = Field(default=None, ge=0, description="frames averaged on each side, in plots and reels")

    @classmethod
    def from_options(cls, options: Mapping[str, Any], base: Self | None = None) -> Self:
        """Gives `base` with these options, and a clear error for each that is unknown or has a bad value."""
        for name in options:
            if name not in cls.model_fields:
                raise UserError(f"there is no option called {name}; {suggestion(name, cls.model_fields)}")
        given = {**(base.model_dump(exclude_unset=True) if base else {}), **options}
        if isinstance(heads := given.get("trigger_heads"), str):
            given["trigger_heads"] = heads.split(",")
        return validated(cls, given, "an option", option)

    def given(self) -> dict[str, Any]:
        """Gives the settings that take the place of the model's own."""
        return self.model_dump(include=set(Usage.model_fields), exclude_none=True)

    def applied_to(self, stored: Usage) -> Usage:
        """Gives the model's usage with these changes. It has no `trigger_heads` if the model will not speak."""
        given = self.given()
        # The model's own window is what follows a sink. Without one, the query too must find room there.
        window = self.window or (None if self.memory == "sink" else DEFAULT_WINDOW)
        usage = stored.model_copy(update=given | ({"window": window, "silent_window": window} if window else {}))
        needs = [(name, head) for name, head in _WEIGHED_HEADS.items() if given.get(name)]
        if self.replies:
            chosen = given.keys() | self.model_fields_set & {"replies"}
            asked = [name for name in ("trigger_heads", "trigger", "threshold", "replies") if name in chosen]
            needs += [(name, head) for name in asked for head in usage.trigger_heads or ("informative",)]
        for name, head in needs:
            if head not in usage.heads:
                raise _missing_head(option(name), head, usage)
        speaks = self.replies and set(usage.trigger_heads) <= set(usage.heads)
        if not speaks:
            return usage.without_replies()
        if usage.keep_replies and usage.layout != "published":
            return usage
        return usage.without_replies().model_copy(update={"trigger_heads": usage.trigger_heads})


def _missing_head(needed_by: str, head: str, usage: Usage) -> UserError:
    return UserError(f"{needed_by} needs a trained {head} head, and this model has {', '.join(usage.heads) or 'none'}")


def check_can_score(model: object, has_tower: bool, usage: Usage) -> None:
    if not has_tower or not usage.heads:
        lacks = "trained head" if has_tower else "vision tower"
        raise UserError(f"{model} has no {lacks}, so it cannot score a video; give a model trained on videos")


def describe(usage: Usage, settings: WatchSettings) -> list[str]:
    """Gives the lines that are printed at the start."""
    memory = {"sink": "the query and the last {:,} tokens", "window": "the last {:,} tokens"}
    summed = " + ".join(usage.trigger_heads)
    watched = f"the running total of {summed}" if usage.trigger == "total" else summed
    manner = f", at least {usage.reply_gap:g} s apart" if usage.reply_gap else ""
    if usage.keep_replies:
        manner += ", kept in the context"
    if usage.silent_heads:
        manner += f" ({', '.join(usage.silent_heads)} read one without them)"
    weights = {"informative": usage.alpha, "relevance": usage.beta, "uncertainty": -usage.epsilon}
    terms = [f"{weight:g} × {head}" for head, weight in weights.items() if weight and head in usage.heads]
    terms = [term.replace("uncertainty", f"uncertainty above {usage.tau:g}") for term in terms]
    return [
        f"Frames:  {usage.fps:g} a second, {usage.layout} layout",
        f"System:  {usage.system or 'none'}",
        f"Memory:  {memory.get(settings.memory, 'unbounded').format(usage.window)}",
        f"Heads:   {', '.join(usage.heads) or 'none'}",
        f"Score:   {' + '.join(terms) or 'none'}",
        f"Replies: when {watched} is above {usage.threshold:g}{manner}" if summed else "Replies: none",
    ]


def check_queries(query: str | Sequence[str]) -> Sequence[str]:
    """Checks one query or several, and gives them as a sequence."""
    queries = [query] if isinstance(query, str) else query
    if not queries or not all(isinstance(one, str) and one.strip() for one in queries):
        raise UserError("give a query that is not empty")
    return queries


def check_reel(usage: Usage, seconds: float, is_live: bool) -> None:
    if is_live:
        raise UserError(f"{option('reel')} needs a file: a live source is not recorded")
    if not has_highlight_score(usage):
        raise _missing_head(option("reel"), "informative or relevance", usage)
    if not 0 < seconds < math.inf:
        raise UserError(f"a reel cannot last {seconds:g} seconds; give a length above 0")
