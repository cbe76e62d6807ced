"""Every kind of data set, and how to tell a file's kind."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from jaxstream.data.annotations.captions import narrate, read_captions, read_segments
from jaxstream.data.annotations.grounding import read_charades, read_grounding, read_qvhighlights
from jaxstream.data.annotations.highlights import read_hihd, read_hisum, write_titled
from jaxstream.data.annotations.item import Item
from jaxstream.data.annotations.layout import lay_out
from jaxstream.data.annotations.plain import read_plain, read_with_function
from jaxstream.data.annotations.plain_layout import lay_out_plain
from jaxstream.data.annotations.qa import converse, read_qa, read_test_file
from jaxstream.data.annotations.source import Source
from jaxstream.data.annotations.tables import json_lines
from jaxstream.data.annotations.timeline import Timeline
from jaxstream.data.annotations.tvsum import read_tvsum
from jaxstream.errors import UserError, suggestion
from jaxstream.files import read_json, read_typed

LIST = "list"
"""Not a data set, but a JSON list of them."""


class Kind(NamedTuple):
    read: Callable[[Source], Iterable[Item]]
    write: Callable[[Item, Timeline], None] = lay_out
    fps: float | None = None
    """The benchmark's frame rate, where an entry gives none."""
    max_frames: int | None = None
    """Where the benchmark stops watching. It does not bear on training."""
    windows: bool = True
    """Whether a long video trains as consecutive windows. The published recipes cut it short."""

    @property
    def is_plain(self) -> bool:
        return self.write is lay_out_plain


KINDS = {
    "plain": Kind(read_plain, lay_out_plain),
    "tvsum": Kind(read_tvsum, fps=1),
    "mrhisum": Kind(read_hisum, write_titled, fps=1),
    "qvhighlights": Kind(read_qvhighlights, fps=1),
    "charades": Kind(read_charades, fps=2, max_frames=400),
    "youcook2": Kind(read_segments, fps=0.5, max_frames=200),
    "activitynet": Kind(read_segments, fps=0.5, max_frames=200),
    "coin": Kind(read_segments, fps=0.5, max_frames=200),
    "questions": Kind(read_test_file, fps=2, max_frames=400),
    "DenseVideoCaptioningStreamDataset": Kind(
        read_captions, lambda item, timeline: narrate(item.messages, timeline), windows=False
    ),
    "MAGQAStreamDataset": Kind(read_qa, converse, windows=False),
    "GroundingStreamDataset": Kind(read_grounding, windows=False),
    "HiSumDataset": Kind(read_hisum, write_titled, windows=False),
    "HIHD": Kind(read_hihd, windows=False),
}

_CHARADES_LINE = re.compile(r"^[ \t]*\S+(?:[ \t]+[-\d.]+){2}[ \t]*##", re.MULTILINE)
_JSON_KEYS = {
    "dataset_cls": LIST,
    "question_id": "questions",
    "database": "youcook2",
    "test_keys": "mrhisum",
    "train_keys": "mrhisum",
    "sentences": "activitynet",
    "qid": "qvhighlights",
}


def kind_named(name: str, place: str) -> Kind:
    if ":" in name:
        return Kind(read_with_function, lay_out_plain)
    if name not in KINDS:
        raise UserError(f"{place}: unknown dataset_cls {name}; {suggestion(name, KINDS)}")
    return KINDS[name]


def kind_of(path: Path) -> str:
    """The kind of a file, by its suffix and the keys of its first record."""
    match path.suffix.lower():
        case ".mat":
            return "tvsum"
        case ".tsv" if "tvsum" in path.name.lower():
            return "tvsum"
        case ".txt" if _CHARADES_LINE.search(read_typed(path)):
            return "charades"
        case ".h5":
            raise UserError(f"{path}: for Mr.HiSum name its split file, and keep this one beside it")
        case ".jsonl":
            first = next(json_lines(path, []), ("", None))[1]
            return "qvhighlights" if {"qid", "vid"} <= _keys(first) else "plain"
        case ".json":
            content = read_json(path, read_typed)
            members = content.values() if isinstance(content, dict) else content
            keys = _keys(content) | _keys(next(iter(members), None) if isinstance(content, dict | list) else None)
            if known := [kind for key, kind in _JSON_KEYS.items() if key in keys]:
                return known[0]
            if not keys & {"video", "query", "messages"} or "video_uid" in keys:
                raise UserError(f"{path}: cannot tell its kind; name it with dataset_cls in a list of data sets")
    return "plain"


def _keys(value: Any) -> set[str]:
    return set(value) if isinstance(value, dict) else set()
