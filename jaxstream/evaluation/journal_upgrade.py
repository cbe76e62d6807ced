"""Takes over a `predict` folder of format 1, whose default window and score weights were not the model's own."""

import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from jaxstream import console
from jaxstream.config import AHA_SCORE, DEFAULT_WINDOW, Usage, exact
from jaxstream.data.annotations.item import Item
from jaxstream.data.chat_template import ChatTemplate
from jaxstream.data.example import Message
from jaxstream.data.video import frames_differ
from jaxstream.errors import UserError, counted
from jaxstream.evaluation.journal import FORMAT, Journal, flag, read_line
from jaxstream.evaluation.passes import View
from jaxstream.evaluation.prediction_files import INPUTS
from jaxstream.files import read_versioned, replacing, write_json
from jaxstream.inference.engine import frame_tokens
from jaxstream.inference.policy import highlight_score
from jaxstream.weights.source import ModelSource

_OLD_DEFAULTS = {"window": DEFAULT_WINDOW, **AHA_SCORE}


def upgrade(
    journal: Journal,
    inputs: Mapping[str, Any],
    given: Collection[str],
    source: ModelSource,
    usage: Usage,
    items: Sequence[Item],
    view_of: Callable[[Item, Usage], View | None],
) -> None:
    """Keeps the lines that the same command would write now, and leaves the others to be predicted again.

    A folder that differs in anything else is left as it is, for the journal to refuse. The inputs are written last,
    and the rest may be done twice, so a kill does no harm.
    """
    path = journal.folder / INPUTS
    if not path.exists() or (stored := read_versioned(path, FORMAT))["format"] != 1:
        return
    defaults = [
        flag(name) for name, old in _OLD_DEFAULTS.items() if name not in given and stored.get(flag(name)) == old
    ]
    same_weights = source.has_fingerprint(str(stored.get("MODEL")).removeprefix("weights "))
    upgraded = stored | {name: inputs[name] for name in [*defaults, *["MODEL"] * same_weights]} | {"format": FORMAT}
    if any(upgraded.get(name) != value for name, value in inputs.items()):
        return

    template = source.chat_template(usage.system)
    other_frames = functools.cache(lambda view: usage.layout != "published" and _has_other_frames(view))
    same_window = upgraded["--window"] == stored["--window"]
    by_id, dropped = {str(item.id): item for item in items}, set()
    for file in journal.files():
        with file.open("rb") as old, replacing(file) as new:
            for line in (json.loads(text) for text in old if read_line(text, file, 0)):
                item = by_id[str(line["question_id"])]
                fits = same_window or _context_tokens(line, template, usage) <= usage.window
                if (view := view_of(item, usage)) and (not fits or _read_replies(line, usage) or other_frames(view)):
                    dropped.add(item.id)
                    continue
                for frame in (frame for frame in line.get("debug_data", ()) if "highlight_score" in frame):
                    scores = {head: frame[f"{head}_score"] for head in usage.heads}
                    frame["highlight_score"] = float(highlight_score(scores, **usage.model_dump(include={*AHA_SCORE})))
                new.write(json.dumps(line | {"video": item.video}).encode() + b"\n")
    write_json(path, upgraded)
    if dropped:
        console.say(
            f"{counted(len(dropped), 'item')} were predicted with a wrong context or frames, and are done again"
        )


def _context_tokens(line: Mapping[str, Any], template: ChatTemplate, usage: Usage) -> int:
    """At most how many tokens followed the sink."""
    said = [one for one in line.get("model_response_list", ()) if one["time"] or one["role"] == "assistant"]
    kept = [one for one in said if usage.keep_replies or one["role"] != "assistant"]
    reopening = len(template.before_frame("frame", per_frame=True))
    frames = len(line.get("debug_data", ())) * frame_tokens(template, usage)
    return frames + sum(len(template.message(Message(one["role"], one["content"]))) + reopening for one in kept)


def _read_replies(line: Mapping[str, Any], usage: Usage) -> bool:
    """Whether heads that need a context without replies were given one with some."""
    return bool(usage.silent_heads) and any(one["role"] == "assistant" for one in line.get("model_response_list", ()))


def _has_other_frames(view: View) -> bool:
    """Format 1 read every video by the published rule. The line of one that has gone cannot be made again."""
    try:
        return frames_differ(view.path, exact(view.fps), view.source_fps, view.max_frames)
    except UserError:
        return False
