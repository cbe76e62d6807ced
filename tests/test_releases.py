# ruff: noqa: F811
"""Counts are taken from the real files by other means than the readers'."""

import itertools
import json
import math
from fractions import Fraction

import h5py
import numpy as np
import pytest

from jaxstream.data.annotations import read_items
from jaxstream.data.example import Message
from jaxstream.errors import UserError
from tests.annotations import folder, load, marks, outline, user  # noqa: F401


@pytest.fixture
def real(shared):
    return shared / "data/annotations"


def test_qvhighlights(real):
    path = real / "qvhighlights/highlight_val_release.jsonl"
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    items = read_items(path).items
    assert [item.id for item in items] == [row["qid"] for row in rows]
    assert (len(items), items[0].fps, items[0].video) == (1550, 1, rows[0]["vid"] + ".mp4")
    assert [item.ratings.sum() for item in items] == [np.sum(row["saliency_scores"]) for row in rows]
    assert [item.label()["relevance"]["spans"] for item in items] == [row["relevant_windows"] for row in rows]
    assert [item.label() for item in read_items(path.with_stem("highlight_test_release")).items] == [None] * 1542


def test_charades(real):
    path = real / "charades_sta/charades_sta_test.txt"
    items, notes = read_items(path)
    assert [item.video for item in items] == [line[:5] + ".mp4" for line in path.read_text().splitlines()]
    assert (len(items), items[0].fps, items[0].max_frames) == (3720, 2, 400)
    assert all(item.labels["relevance"].end <= item.duration for item in items)
    assert "562 ends of spans" in notes[0]


def test_youcook2_layouts_agree_and_windows_lose_no_caption(real, folder):
    paths = [real / "youcook2/yc2_val.json", real / "youcook2/yc2_annotations_trainval.json"]
    videos = json.loads(paths[0].read_text())
    folder.videos(**{id[2:]: video["duration"] for id, video in videos.items()})
    keys = {"dataset_cls": "youcook2", "video_root": folder.root, "name": "cook", "split": "val"}
    corpora = [load(keys | {"anno_file": path, "frame_fps": 2}) for path in paths]
    first, second = ({one.id: (one.clip, one.turns, marks(one)) for one in corpus.train} for corpus in corpora)
    assert first == second
    assert len({clip.name for clip, _, _ in first.values()}) == 457
    assert max(clip.count for clip, _, _ in first.values()) <= 128
    said = [turn for _, turns, _ in first.values() for turn in turns if isinstance(turn, Message)]
    texts = [video["sentences"] for video in videos.values()]
    repeats = sum(one.strip() == other.strip() for text in texts for one, other in itertools.pairwise(text))
    assert sum(map(len, texts)) == 3492
    assert sum(turn.role == "assistant" for turn in said) == 3492 - repeats
    assert len(read_items(paths[1], split="train").items) == paths[1].read_text().count('"training"') == 1333


def test_tvsum_forms_agree(real, tmp_path):
    path = real / "tvsum/ydata-tvsum50.mat"
    info, anno, means = ["category\tvideo_id\ttitle\turl\tlength"], [], []
    with h5py.File(path, locking=False) as file:
        columns = {name: [file[at][()] for at in column[:, 0]] for name, column in file["tvsum50"].items()}
    for row in zip(*columns.values(), strict=True):
        video = dict(zip(columns, row, strict=True))
        id, title = ("".join(map(chr, video[name].ravel())) for name in ("video", "title"))
        info.append("VT\t{}\t{}\t-\t{}:{:02}".format(id, title, *divmod(round(video["length"].item()), 60)))
        for ratings in video["user_anno"].astype(np.uint8):
            anno.append(f"{id}\tVT\t" + ",".join((ratings + ord("0")).tobytes().decode()))
        means.append(video["gt_score"].ravel() / 5)
    (tmp_path / "ydata-tvsum50-info.tsv").write_text("\n".join(info))
    (tmp_path / "ydata-tvsum50-anno.tsv").write_text("\n".join(anno))
    matlab, pair = read_items(path).items, read_items(tmp_path / "ydata-tvsum50-anno.tsv").items
    assert (len(matlab), len(anno)) == (50, 1000)
    for one, other, mean in zip(matlab, pair, means, strict=True):
        assert (one.id, one.query) == (other.id, other.query)
        np.testing.assert_array_equal(one.labels["relevance"].values, other.labels["relevance"].values)
        np.testing.assert_allclose(one.labels["relevance"].values, mean, atol=1e-6)


def test_tvsum_trains_on_the_sampled_frames(folder):
    folder.videos(a=Fraction(8, 3))
    (folder.path / "x-info.tsv").write_text("video_id\ttitle\tlength\na\tA dog\t0:03\n")
    (example,) = load(
        folder.entry("tvsum", "a\tVT\t1,1,2,1,1,3,5,1\na\tVT\t1,1,4,1,1,5,5,1", "x-anno.tsv", frame_fps=2)
    ).train
    # The file has 3 frames a second, so the frames at or after each half second are 0, 2, 3, 5 and 6.
    assert example.labels["relevance"] == pytest.approx([0.2, 0.6, 0.2, 0.8, 1])


def test_mrhisum_split_and_files_beside_it(real, tmp_path):
    text = (real / "mrhisum/mr_hisum_split.json").read_text()
    splits = json.loads(text)
    assert [len(splits[f"{name}_keys"]) for name in ("train", "val", "test")] == [27892, 2000, 2000]
    (tmp_path / "split.json").write_text(text)
    rows = "".join(f"{key},y{key}\n" for key in splits["test_keys"])
    (tmp_path / "metadata.csv").write_text("video_id,youtube_id\n" + rows)
    with h5py.File(tmp_path / "mr_hisum.h5", "w") as file:
        for key in splits["test_keys"]:
            file[f"{key}/gtscore"] = [0.5]
    items = read_items(tmp_path / "split.json", scoring=True).items
    assert [item.extra["h5_identifier"] for item in items] == splits["test_keys"]
    with pytest.raises(UserError, match="add each video's YouTube title"):
        read_items(tmp_path / "split.json")


def test_coin_replies_come_in_the_third_quarter_and_videos_are_found(folder):
    (folder.root / "task").mkdir()
    (folder.root / "task/a.webm").write_text("900")
    steps = [{"segment": [40 * n, 40 * n + 40], "label": f"step {n}"} for n in range(20)]
    videos = {
        "a": {"duration": 900, "subset": "training", "class": "X", "annotation": steps},
        "b": {"duration": 9, "subset": "testing", "class": "X", "annotation": steps},
    }
    (example,) = load(folder.entry("coin", {"database": videos}, max_num_frames=1000)).train
    assert (example.clip.name, example.clip.fps) == ("task/a.webm", 0.5)
    seconds = 2 * np.cumsum(outline(example)[1::2]) - 40 * np.arange(20)
    assert 20 <= seconds.min() < seconds.max() <= math.ceil(0.75 * 40)
    assert [item.id for item in read_items(folder.path / "anno.json").items] == ["b"]


def test_the_references_test_files(tmp_path):
    rated = {"relevant_clip_ids": [1], "saliency_scores": [[4, 3, 2]], "relevant_windows": [[2, 4]]}
    rows = [
        {"conversation": [user("What?", 1.5)], "answer": [{"content": "A cat.", "time": [2, 5]}]},
        {"conversation": [user("Find a dog", 0)], "timestamps": [[1, 2]]},
        {"conversation": [user("Find a dog", 0)], "answer": rated, "duration": 6},
    ]
    path = tmp_path / "test.json"
    path.write_text(json.dumps([row | {"question_id": n, "video": "a.mp4"} for n, row in enumerate(rows)]))
    asked, grounded, salient = read_items(path).items
    assert (asked.id, asked.prompt()[0][:3]) == (0, ("user", "What?", 1.5))
    assert asked.label() == {"replies": [{"content": "A cat.", "time": None, "timespan": [2, 5]}]}
    assert [said[:3] for said in grounded.prompt()] == [("user", "Find a dog", 0)]
    assert salient.ratings.tolist() == [[0, 0, 0], [4, 3, 2], [0, 0, 0]]
