"""Small data sets for tests. A stand-in video is a text file that holds its duration."""

import csv
import json
from fractions import Fraction

import h5py
import numpy as np
import pytest

from jaxstream.config import Config
from jaxstream.data import probing
from jaxstream.data.corpus import load_corpus
from jaxstream.data.example import StreamTurn
from jaxstream.data.video import VideoInfo
from jaxstream.data.video.container import VideoError

CAPTIONS = "DenseVideoCaptioningStreamDataset"
QA = "MAGQAStreamDataset"
GROUNDING = "GroundingStreamDataset"
BARE = {"prompts": {"query_wordings": ["{query}"], "instructions": ["Narrate."]}}
LENIENT = {"loader": {"max_missing_share": 1}}
HIHD_HEADER = ["youtube_id", "query", "duration", "scores", "quality_dropout", "training_split"]


class Folder:
    def __init__(self, path):
        self.path = path
        self.root = path / "videos"
        self.root.mkdir(parents=True)
        self.probed = []

    def probe(self, path):
        self.probed.append(path.name)
        try:
            return VideoInfo(Fraction(path.read_text()), 64, 48)
        except ValueError:
            raise VideoError(f"{path}: not a video") from None

    def videos(self, **durations):
        for name, duration in durations.items():
            (self.root / f"{name}.mp4").write_text(str(duration))

    def entry(self, kind, content, file="anno.json", **keys):
        text = content if isinstance(content, str) else json.dumps(content)
        (self.path / file).write_bytes(text.encode())
        return {"dataset_cls": kind, "video_root": str(self.root), "anno_file": str(self.path / file), **keys}

    def grounding(self, videos, each=1, **keys):
        rows = [query(f"{video}.mp4", [[0, 1]], f"thing {n}") for video in videos for n in range(each)]
        return self.entry(GROUNDING, rows, **keys)

    def hihd(self, rows, **keys):
        with (self.path / "hihd.csv").open("w", newline="") as file:
            csv.writer(file).writerows([HIHD_HEADER, *rows])
        return self.entry("HIHD", (self.path / "hihd.csv").read_text(), "hihd.csv", **keys)

    def hisum(self, scores, table, split=None, **keys):
        with h5py.File(self.path / "scores.h5", "w") as file:
            for key, values in scores.items():
                file[f"{key}/gtscore"] = values
        (self.path / "titles.csv").write_text(table)
        files = {"hisum_h5_file": self.path / "scores.h5", "hisum_metadata": self.path / "titles.csv"}
        keys |= {key: str(path) for key, path in files.items()}
        return self.entry("HiSumDataset", split or {"train_keys": list(scores)}, "split.json", **keys)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    result = Folder(tmp_path / "data")
    monkeypatch.setenv("JAXSTREAM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(probing, "probe", result.probe)
    monkeypatch.setattr(probing, "RETRY_SECONDS", 0)
    return result


def load(*entries, pinned=None, **settings):
    return load_corpus(Config(data=entries, **settings), pinned)


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def examples(folder, text, file="rows.csv", **keys):
    """The training examples of a file in the plain format, at one frame a second."""
    return load(folder.entry("plain", text, file, **{"frame_fps": 1} | keys), **BARE).train


def written(tmp_path, text, name="rows.csv"):
    (tmp_path / name).write_bytes(text.encode())
    return tmp_path / name


def caption(text, time, span, **keys):
    return {"text": text, "time": time, "timespan": span, **keys}


def user(text, time):
    return {"role": "user", "content": text, "time": time}


def assistant(text, time, span=None, **keys):
    return {"role": "assistant", "content": text, "time": time, "timespan": span, **keys}


def query(video, spans, text="a cat"):
    return {"video_uid": video, "query": text, "timestamps": spans}


def outline(conversation):
    """Each turn as its frame count or its text."""
    return [turn.frames if isinstance(turn, StreamTurn) else turn.text for turn in conversation.turns]


def marks(conversation, head="informative"):
    """Labels of 0 and 1 as a string, with a dot where there is none."""
    return "".join("." if np.isnan(value) else str(int(value)) for value in conversation.labels[head])
