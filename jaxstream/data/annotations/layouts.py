"""Each format's rules for placing an item's messages among the frames of its video."""

import math
from collections.abc import Iterable, Sequence

from jaxstream.data.annotations.item import Item
from jaxstream.data.annotations.labels import ExampleBuilder, Spans, Unusable
from jaxstream.data.example import Message

MAX_FRAMES_BEFORE_QUESTION = 20
_NO_FRAME = "replies with no frame since the message before"


def plain(item: Item, builder: ExampleBuilder) -> None:
    """Where a release's rules skip an annotation, the plain format's rules use it or name its row."""
    timed = _with_times(item, builder)
    as_written = dict(zip(timed, item.messages, strict=True))
    messages = _by_time(timed)
    _ask_query(item, builder)
    if _is_narration(item):
        builder.ask_for_narration()
        # A row that was pasted twice tells of one moment. The same words at another time tell of another.
        moments = [(message.text, message.span or builder.frame_of(message)) for message in messages]
        messages = _without_repeats(messages, moments, builder)
    for reply in _add_messages(messages, builder, min_informative=1):
        builder.lost.append(("no frame is left for the reply before the video ends", item.places[as_written[reply]]))
    builder.label_video(item.labels)


def release(item: Item, builder: ExampleBuilder) -> None:
    messages = _by_time(_with_times(item, builder))
    _ask_query(item, builder)
    if _is_narration(item):
        _narrate(messages, builder)
    else:
        builder.skipped += [_NO_FRAME for _ in _add_messages(messages, builder)]
    for track in item.labels.values():
        if isinstance(track, Spans):
            spans = track.frames(builder.frames, builder.fps)
            builder.skipped += ["spans that cover no frame" for span in spans if span.start == span.stop]
    builder.label_video(item.labels)


def titled(item: Item, builder: ExampleBuilder) -> None:
    if not item.query:
        raise Unusable("the video has no title")
    release(item, builder)


def captions(item: Item, builder: ExampleBuilder) -> None:
    if not item.messages:
        raise Unusable("there are no captions")
    _narrate(_by_time(item.messages), builder)


def qa(item: Item, builder: ExampleBuilder) -> None:
    """Follows the published recipe: a few frames, the question, and then frames and messages in the file's order."""
    if not item.messages or item.messages[0].role != "user":
        raise Unusable("the conversation does not open with a user message")
    question, *messages = item.messages
    if not 0 < builder.position(question.time) <= builder.end:
        raise Unusable("the question comes at time 0 or after the video's end")
    frame = builder.frame_of(question)
    before = 0
    if item.video_start is not None:
        fewest = math.trunc(frame - builder.position(item.video_start))
        drawn = fewest + builder.draw("frames before") % (frame - fewest + 1)
        before = min(max(drawn, 0), MAX_FRAMES_BEFORE_QUESTION)
    builder.first = builder.now = frame - before
    if before == 1:
        builder.watch(frame)  # The published recipe gives a lone frame no label.
    else:
        builder.watch_quietly(frame)
    builder.ask(question.text)
    for index, message in enumerate(messages):
        position = builder.position(message.time)
        if position > builder.end:
            builder.skipped += ["messages past the end" for _ in messages[index:]]
            break
        if message.role == "user":
            builder.watch_quietly(builder.round_up(position))
            builder.ask(message.text)
        elif builder.round_up(position) > builder.now:
            builder.reply(message, position)
        else:
            builder.skipped.append(_NO_FRAME)


def _ask_query(item: Item, builder: ExampleBuilder) -> None:
    if not (item.labels or item.replies):
        raise Unusable("nothing is labelled")
    if item.query and item.labels:
        builder.ask_query(item.query, item.worded and not item.messages)
    elif item.query:
        builder.ask(item.query)


def _is_narration(item: Item) -> bool:
    return bool(item.messages) and not item.query and len(item.replies) == len(item.messages)


def _by_time(messages: Iterable[Message]) -> list[Message]:
    return sorted(messages, key=lambda message: message.time or 0)


def _with_times(item: Item, builder: ExampleBuilder) -> list[Message]:
    """A reply with only a span comes between half and three quarters of the way through it."""
    messages = list(item.messages)
    for number, message in enumerate(messages):
        if message.time is None and message.span:
            fraction = 0.5 + 0.25 * builder.draw(f"reply {number}") / 2**64
            messages[number] = message._replace(time=message.start + fraction * (message.end - message.start))
    return messages


def _without_repeats(messages: Sequence[Message], keys: Sequence[object], builder: ExampleBuilder) -> list[Message]:
    """Skips each caption whose key is that of the caption before it."""
    kept = [message for index, message in enumerate(messages) if not index or keys[index] != keys[index - 1]]
    builder.skipped += ["repeated captions"] * (len(messages) - len(kept))
    return kept


def _narrate(messages: Sequence[Message], builder: ExampleBuilder) -> None:
    by_frame: dict[int, Message] = {}
    for caption in _without_repeats(messages, [one.text for one in messages], builder):
        frame = max(builder.frame_of(caption), 1)
        if frame in by_frame:
            builder.skipped.append("captions replaced by a later one on their frame")
            caption = by_frame[frame]._replace(text=caption.text)
        by_frame[frame] = caption
    builder.ask_for_narration()
    for frame, caption in by_frame.items():
        builder.reply(caption, frame)


def _add_messages(messages: Iterable[Message], builder: ExampleBuilder, min_informative: int = 0) -> list[Message]:
    """Adds messages that are sorted by time, and returns the replies for which no frame is left."""
    unplaced = []
    for message in messages:
        if message.role == "user":
            builder.watch_quietly(builder.frame_of(message))
            builder.ask(message.text)
        elif builder.now < builder.frames:
            # A model replies only after a frame, so a reply with none before it waits for the next.
            builder.reply(message, max(builder.frame_of(message), builder.now + 1), min_informative)
        else:
            unplaced.append(message)
    return unplaced
