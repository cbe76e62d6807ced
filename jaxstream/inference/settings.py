"""How to watch: the options that `watch`, `predict` and `serve` share. Imports no JAX."""

import argparse
from typing import Any, Literal, get_args, get_origin

from pydantic import Field

from jaxstream.config import DEFAULT_WINDOW, Layout, Precision, Settings, Usage, validated
from jaxstream.errors import UserError

_WEIGHED_HEADS = {"alpha": "informative", "beta": "relevance", "epsilon": "uncertainty", "tau": "uncertainty"}


class WatchSettings(Settings):
    """A setting that `Usage` also has takes the model's own value when left at None."""

    checkpoint: str = Field(default="last", description="of a run folder: last, best or a step")
    dtype: Precision = Field(default="auto", description="auto is bfloat16 on accelerators that have it")
    fps: float | None = Field(default=None, gt=0, le=1000, description="frames watched for each second of video")
    layout: Layout | None = Field(default=None, description="how frames are laid out in turns")
    system: str | None = Field(default=None, description="the system text")
    memory: Literal["sink", "window", "unbounded"] = Field(
        default="sink", description="sink keeps the system text and the query beside the window"
    )
    window: int | None = Field(
        default=None, gt=0, le=2**20, description="tokens remembered; if unbounded, room to start with"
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

    def given(self) -> dict[str, Any]:
        """The settings that take the place of the model's own."""
        return self.model_dump(include=set(Usage.model_fields), exclude_none=True)

    def applied_to(self, stored: Usage) -> Usage:
        """The model's usage with these changes. It has no `trigger_heads` if the model will not speak."""
        given = self.given()
        # The model's own window is what follows a sink. Without one, the query too must find room there.
        window = self.window or (None if self.memory == "sink" else DEFAULT_WINDOW)
        usage = stored.model_copy(update=given | ({"window": window, "silent_window": window} if window else {}))
        needs = [(option, head) for option, head in _WEIGHED_HEADS.items() if given.get(option)]
        if self.replies:
            chosen = given.keys() | self.model_fields_set & {"replies"}
            asked = [option for option in ("trigger_heads", "trigger", "threshold", "replies") if option in chosen]
            needs += [(option, head) for option in asked for head in usage.trigger_heads or ("informative",)]
        for option, head in needs:
            if head not in usage.heads:
                raise missing_head(flag(option), head, usage)
        speaks = self.replies and set(usage.trigger_heads) <= set(usage.heads)
        if not speaks:
            return usage.without_replies()
        if usage.keep_replies and usage.layout != "published":
            return usage
        return usage.without_replies().model_copy(update={"trigger_heads": usage.trigger_heads})


def missing_head(needed_by: str, head: str, usage: Usage) -> UserError:
    return UserError(f"{needed_by} needs a trained {head} head, and this model has {', '.join(usage.heads) or 'none'}")


def check_can_score(model: object, has_tower: bool, usage: Usage) -> None:
    if not has_tower or not usage.heads:
        lacks = "trained head" if has_tower else "vision tower"
        raise UserError(f"{model} has no {lacks}, so it cannot score a video; give a model trained on videos")


def describe(usage: Usage, settings: WatchSettings) -> list[str]:
    """What is printed at the start."""
    memory = {"sink": "the query and the last {:,} tokens", "window": "the last {:,} tokens"}
    summed = " + ".join(usage.trigger_heads)
    watched = f"the running total of {summed}" if usage.trigger == "total" else summed
    manner = f", at least {usage.reply_gap:g} s apart" * bool(usage.reply_gap)
    manner += ", kept in the context" * usage.keep_replies
    manner += f" ({', '.join(usage.silent_heads)} read one without them)" * bool(usage.silent_heads)
    terms = [f"{usage.alpha:g} × informative"] * bool(usage.alpha and "informative" in usage.heads)
    terms += [f"{usage.beta:g} × relevance"] * bool(usage.beta and "relevance" in usage.heads)
    terms += [f"{-usage.epsilon:g} × uncertainty above {usage.tau:g}"] * bool(
        usage.epsilon and "uncertainty" in usage.heads
    )
    return [
        f"Frames:  {usage.fps:g} a second, {usage.layout} layout",
        f"System:  {usage.system}",
        f"Memory:  {memory.get(settings.memory, 'unbounded').format(usage.window)}",
        f"Heads:   {', '.join(usage.heads) or 'none'}",
        f"Score:   {' + '.join(terms) or 'none'}",
        f"Replies: when {watched} is above {usage.threshold:g}{manner}" if summed else "Replies: none",
    ]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds MODEL, and an option for each setting."""
    parser.add_argument("model", metavar="MODEL", help="a run folder, a converted folder or a hub id")
    group = parser.add_argument_group("watching", "Where no default is shown, the model or device gives one.")
    for name, field in WatchSettings.model_fields.items():
        kind = get_args(field.annotation)[0] if field.default is None else field.annotation
        form: dict[str, Any] = {"metavar": "TEXT" if kind is str else "N"}
        if kind is bool:
            form = {"action": argparse.BooleanOptionalAction}
        elif get_origin(kind) is Literal:
            form = {"choices": get_args(kind)}
        elif get_origin(kind) is tuple:
            form = {"metavar": "A,B", "type": lambda text: text.split(",")}
        default = "" if field.default is None else f" (default: {field.default})"
        group.add_argument(flag(name), help=f"{field.description}{default}", **form)


def from_arguments(options: argparse.Namespace) -> WatchSettings:
    given = {name: getattr(options, name) for name in WatchSettings.model_fields}
    return validated(WatchSettings, {name: x for name, x in given.items() if x is not None}, "an option", flag)
