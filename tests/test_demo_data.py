import json
import os
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from jaxstream.data.video import read_frames
from jaxstream.demo import shapes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    shapes.render(folder)
    return folder


def annotations(folder, split):
    return [json.loads(Path(entry["anno_file"]).read_text()) for entry in shapes.datasets(folder, split)]


def colours_on_show(path):
    names = {(1, 0, 0): "red", (0, 1, 0): "green", (0, 0, 1): "blue", (1, 1, 0): "yellow", (0, 0, 0): "none"}
    bright = [(frame > 150).mean((0, 1)) > 0.1 for frame in read_frames(path, Fraction(2))]
    return [names[tuple(channels.tolist())] for channels in bright]


def test_labels_say_what_the_frames_show(folder):
    grounding, captions = annotations(folder, "validation")
    assert len(captions) == 24
    for name, described in captions.items():
        seen = colours_on_show(folder / "videos" / name)
        asked, told = ["none"] * 24, ["none"] * 24
        queries = [entry for entry in grounding if entry["video_uid"] == name]
        for entry in queries:
            for start, end in entry["timestamps"]:
                asked[int(start * 2) : int(end * 2)] = [entry["query"].split()[1]] * int((end - start) * 2)
        for caption in described["0"]:
            start, end = caption["timespan"]
            assert 2 <= end - start <= 3
            assert 0.499 <= (caption["time"] - start) / (end - start) <= 0.751
            assert seen[int(end * 2) : int(end * 2) + 1] in ([], ["none"])
            told[int(start * 2) : int(end * 2)] = [caption["text"].split()[1]] * int((end - start) * 2)
        assert seen == asked == told
        assert len({entry["query"] for entry in queries}) == 3


def test_lists_and_texts_cover_the_annotations(folder):
    grounding, captions = annotations(folder, "train")
    assert json.loads((folder / "train.json").read_text()) == list(shapes.datasets(folder, "train"))
    assert not captions.keys() & annotations(folder, "validation")[1].keys()
    said = {caption["text"] for video in captions.values() for caption in video["0"]}
    assert said | {entry["query"] for entry in grounding} == set(shapes.texts())
    starts = [entry["timestamps"][0][0] for entry in grounding]
    assert np.unique(starts, return_counts=True)[1].max() < 0.2 * len(starts)


def test_a_finished_set_is_kept_and_an_unfinished_one_is_made_again_the_same(folder):
    video = folder / "videos" / "validation-023.mp4"
    before, written = video.read_bytes(), video.stat().st_mtime_ns
    shapes.render(folder)
    assert video.stat().st_mtime_ns == written
    video.unlink()
    (folder / "validation.json").unlink()
    shapes.render(folder)
    assert video.read_bytes() == before


def test_another_process_renders_the_same_bytes(folder, tmp_path):
    code = "import sys, pathlib, jaxstream.demo.shapes as shapes; shapes.render(pathlib.Path(sys.argv[1]))"
    # glibc then fills fresh memory with this byte, which shows up any that is read before it is written.
    subprocess.run([sys.executable, "-c", code, tmp_path], env=os.environ | {"MALLOC_PERTURB_": "85"}, check=True)
    here, there = ({path.name: path.read_bytes() for path in root.glob("videos/*")} for root in (folder, tmp_path))
    assert len(here) == 184
    assert [name for name in here if here[name] != there[name]] == []
