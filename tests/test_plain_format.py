# ruff: noqa: F811
import json
from fractions import Fraction

import cv2
import numpy as np
import pytest

from jaxstream.config import Config
from jaxstream.data.annotations import read_items
from jaxstream.data.corpus import load_corpus
from jaxstream.data.example import StreamTurn
from jaxstream.data.video import read_clip
from jaxstream.errors import UserError
from jaxstream.files import read_json
from tests.annotations import LENIENT, assistant, examples, folder, lines, load, marks, outline, user, written  # noqa: F401

CLEAN = "video,query,start,end\na.mp4,a dog,1.5,3\na.mp4,a dog,61,62\nb.mp4,a cat,,\n"


def test_a_sheet_trains_directly_and_its_rows_merge(folder):
    folder.videos(a=3, b=2)
    sheet = "video,query,start,end\nvideos/a.mp4,dog,0,1\nvideos/b.mp4,cat,,\nvideos/a.mp4,dog,0:02,0:03\n"
    path = written(folder.path, sheet)
    corpus = load_corpus(Config(data=path, validation={"data": path}))
    assert [(one.query, marks(one, "relevance")) for one in corpus.train] == [("dog", "110011"), ("cat", "0000")]
    assert corpus.train[0].clip.path == str(folder.root / "a.mp4")
    assert len(corpus.validation) == 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.csv", "\ufeff" + CLEAN.replace("\n", "\r\n") + ",,,\r\n"),
        ("rows.csv", "My clips\n\n" + CLEAN.replace(",", ";").replace("1.5", "1,5")),
        ("rows.txt", CLEAN.replace(",", "\t")),
        ("rows.csv", CLEAN.replace("\n", "\r").replace("start", "\u200bstart")),
        ("rows.csv", CLEAN.replace("start,end", "Start (hh:mm:ss),End [sec]").replace("61,62", "00:01:01,1m2s")),
        ("rows.csv", "video,query,startTime (ms),end_min\na.mp4,a dog,1500,0.05\na.mp4,a dog,61000,62s\nb.mp4,a cat"),
        ("rows.csv", "video,query,start_frame,start,end\na.mp4,a dog,9,1.5,3\na.mp4,a dog,9,61,62\nb.mp4,a cat"),
        ("rows.tsv", CLEAN.replace(",", "\t")),
        ("rows.csv", CLEAN.replace("video,query,start,end", "Video, Query, Start time (s), END")),
        ("rows.csv", CLEAN.replace("61,62", "1:01,0:01:02").replace("1.5,3", "00:01.5,3 s")),
        ("rows.csv", CLEAN.replace("a.mp4,a dog,61", ".\\a.mp4,A\xa0 dog ,61")),
        ("rows.csv", "video,query,spans,notes\na.mp4,a dog,1.5-3; 1:01 - 1:02,blurry\nb.mp4,a cat\n"),
        (
            "rows.jsonl",
            lines(
                {"video": "a.mp4", "query": "a dog", "spans": [[1.5, 3], ["1:01", 62]]},
                {"video": "b.mp4", "query": "a cat"},
            ),
        ),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    items = read_items(written(tmp_path, text, name)).items
    assert [(item.id, item.path, item.label()) for item in items] == [
        ("a.mp4: a dog", tmp_path / "a.mp4", {"relevance": {"spans": [[1.5, 3], [61, 62]]}}),
        ("b.mp4: a cat", tmp_path / "b.mp4", {"relevance": {"spans": []}}),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("61,62", "62,61"), "line 3: the span from 62 s to 61 s ends before it starts"),
        (CLEAN.replace("61,62", "61,"), "line 3: start and end go together"),
        (CLEAN.replace("61,62", "1:75,200"), "line 3: start is '1:75': should be seconds, mm:ss"),
        (CLEAN.replace("61,62", '"1,200",1300'), "line 3: start is '1,200': the comma could mark thousands"),
        (CLEAN.replace("a.mp4,a dog,61", ",a dog,61"), "line 3: video is missing"),
        (CLEAN.replace("a dog,61", ",61"), "line 3: query is missing"),
        ("video,query,span\na.mp4,a dog,1-2\n", "unknown column span; did you mean spans"),
        ('video,query,scores\na.mp4,dog,"[0, 7]"\n', r"line 2: scores\[1\] is 7"),
        ("video,query,scores\na.mp4,dog,[0]\na.mp4,dog,[1]\n", "line 3: an earlier row gave relevance scores"),
        ("video,query,scores,spans\na.mp4,dog,[0],1-2\n", "both spans and scores for relevance"),
        ("video,text\na.mp4,Hello\n", "line 2: a reply needs a time"),
        ("id,video\n1,a.mp4\n1,b.mp4\n", "the id 1 names more than one item"),
        ("a.mp4,dog,1,2\n" + CLEAN, "line 1: this row lies above the header"),
        (CLEAN.replace("end", "end,,").replace("61,62", "61,62,70,75"), "line 3: 70 75 stands under no header"),
        (CLEAN.replace("61,62", "1:01:00 AM,1:02:00 AM"), "line 3: start is '1:01:00 AM': is a time of day"),
        ("file,from,to\na.mp4,1,2\n", "the header has no column video"),
    ],
)
def test_errors_name_their_place(tmp_path, text, cause):
    with pytest.raises(UserError, match=f"rows.csv: .*{cause}"):
        read_items(written(tmp_path, text))


def test_misnamed_span_columns_do_not_make_every_row_negative(folder):
    folder.videos(a=3)
    with pytest.raises(UserError, match=r"(?s)nothing is labelled.*column named from"):
        examples(folder, "video,query,from,to\na.mp4,dog,1,2\n")


def test_minutes_saved_as_hours_leave_the_example_out(folder):
    folder.videos(a=100, b=3)
    corpus = load(folder.entry("plain", CLEAN.replace("61,62", "01:01:00,01:02:00"), "rows.csv"), **LENIENT)
    assert [one.query for one in corpus.train] == ["a cat"]
    assert "after the video's end" in corpus.left_out[0]["cause"]


@pytest.mark.parametrize("row", ["a goal,58,01:05:00,", ",58,01:05:00,A goal."])
def test_an_end_far_past_the_video_is_not_taken_for_its_end(folder, row):
    folder.videos(a=100)
    corpus = load(
        folder.entry("plain", f"video,query,start,end,text\na.mp4,{row}\na.mp4,a cat,90,104,", "rows.csv"), **LENIENT
    )
    assert {one.query for one in corpus.train} == {"a cat"}
    assert "after the video's end" in corpus.left_out[0]["cause"]


def test_an_option_that_a_reader_lacks_is_named(folder):
    reader = written(folder.path, "def read(path, keyword='goal'): ...", "reader.py")
    with pytest.raises(UserError, match=r"options do not fit .*read: .*'keywrd'"):
        load(folder.entry(f"{reader}:read", "", "lines.txt", options={"keywrd": "goal"}))


def test_a_repeated_key_is_refused(tmp_path):
    twice = '{"video": "a.mp4", "query": "dog", "spans": [[0, 1]], "spans": []}'
    with pytest.raises(UserError, match="line 1: the key 'spans' comes twice"):
        read_items(written(tmp_path, twice, "rows.jsonl"))
    with pytest.raises(UserError, match=r"a\.json: the key 'spans' comes twice"):
        read_json(written(tmp_path, twice, "a.json"))
    assert read_json(written(tmp_path, '{"a": [1], "a": [1]}', "a.json")) == {"a": [1]}


def test_scores_graded_spans_and_another_head(folder):
    folder.videos(a=4)
    text = lines(
        {"video": "a.mp4", "query": "dog", "scores": [0, 1, 0.5, 1, None, 1, 0.25], "scores_fps": 2},
        {"video": "a.mp4", "query": "cat", "spans": [[0, 2, 0.5], [1, 3, 0.25]], "blur_spans": [[3, 4]]},
    )
    entry = folder.entry("plain", text, "rows.jsonl", frame_fps=1)
    corpus = load(entry)
    scored, graded = corpus.train
    np.testing.assert_array_equal(scored.labels["relevance"], [0, 0.5, np.nan, 0.25])
    assert scored.turns[-1] == StreamTurn(4, per_frame=True)
    assert graded.labels["relevance"].tolist() == [0.5, 0.5, 0.25, 0]
    assert marks(graded, "blur") == "0001"
    assert "no such head: blur" in "".join(corpus.summary)
    heads = {"relevance": "sigmoid", "blur": "sigmoid"}
    assert "no such head" not in "".join(load(entry, model={"heads": heads}).summary)


def test_labels_are_not_called_unused_where_the_adapter_brings_the_heads(folder):
    folder.videos(a=4)
    row = {"video": "a.mp4", "query": "cat", "spans": [[0, 2]]}

    def notes(row, **model):
        entry = folder.entry("plain", lines(row), "rows.jsonl")
        return list(load(entry, model={"heads": {"relevance": None}, **model}).summary[1:])

    assert notes(row, adapter="owner/adapter") == []
    assert notes(row | {"blur_spans": []}, adapter="owner/adapter") == [
        "  labels unused, unless the adapter has their head: blur"
    ]
    assert notes(row) == ["  labels unused, unless the base has their head: relevance"]


def test_a_json_file_trains_without_a_list(folder):
    folder.videos(a=2)
    rows = [{"video": "videos/a.mp4", "query": "dog", "spans": [[0, 1]]}]
    (example,) = load_corpus(Config(data=written(folder.path, json.dumps(rows), "rows.json"))).train
    assert marks(example, "relevance") == "1100"
    release = {"a": {"duration": 2, "timestamps": [[0, 2]], "sentences": ["Cut"]}}
    (example,) = load_corpus(Config(data=written(folder.path, json.dumps(release), "train.json"))).train
    assert outline(example)[1:] == [1, "Cut"]


def test_timed_messages_and_text_alone(folder):
    folder.videos(a=9, b=9)
    sheet = "video,query,time,start,end,text\na.mp4,Who?,5,,,Bo\na.mp4,Who?,2,,,Al\nb.mp4,,,0,4,Cut\n,2+2?,,,,4\n"
    asked, narrated, text = examples(folder, sheet)
    assert (outline(asked), marks(asked)) == (["Who?", 2, "Al", 3, "Bo"], "01001")
    assert (outline(narrated), marks(narrated)) == (["Narrate.", 3, "Cut"], "011")
    assert (text.clip, outline(text)) == (None, ["2+2?", "4"])
    items = read_items(folder.path / "rows.csv").items
    assert [said.text for said in items[0].prompt()] == ["Who?"]
    assert (items[2].path, items[2].label()) == (None, "4")


def test_windows_keep_every_label_and_reply(folder):
    folder.videos(a=10)
    talk = [user("A?", 0), assistant("a", 3), user("B?", 3), assistant("b", 5), assistant("c", 9)]
    rows = [{"video": "a.mp4", "query": "dog", "spans": [[2, 4], [9, 10]]}, {"video": "a.mp4", "messages": talk}]
    windows = examples(folder, lines(*rows), "rows.jsonl", max_num_frames=4)
    assert [(one.clip.first, outline(one), marks(one, "relevance")) for one in windows[:3]] == [
        (0, ["dog", 3], "001"),
        (3, ["dog", 3], "100"),
        (6, ["dog", 4], "0001"),
    ]
    assert [(outline(one), marks(one)) for one in windows[3:]] == [
        (["A?", 3, "a"], "001"),
        (["B?", 2, "b", 1], "010"),
        (["B?", 3, "c"], "001"),
    ]
    assert len({one.id for one in windows}) == 6


def test_a_folder_of_images_is_a_video(tmp_path):
    (tmp_path / "shots").mkdir()
    for number in range(12):
        cv2.imwrite(str(tmp_path / f"shots/{number}.png"), np.full((8, 8, 3), 20 * number, np.uint8))
    for rate, shades in [(4, [0, 40, 80, 120, 160, 200]), (12, [0, 120])]:
        path = written(tmp_path, f"video,source_fps,query,spans\nshots,{rate},dog,0-1\n")
        (example,) = load_corpus(Config(data=path)).train
        assert example.clip.source_fps == Fraction(rate)
        assert [frame[0, 0, 0] for frame in read_clip(example.clip, 8)] == shades
    with pytest.raises(UserError, match="no source_fps"):
        load_corpus(Config(data=written(tmp_path, "video,query,spans\nshots,dog,0-1\n")))


def test_a_function_is_a_reader(folder):
    folder.videos(a=4)
    code = """
import numpy as np
def read(path, query):
    for name in path.read_text().split():
        yield {"video": name + ".mp4", "query": query, "spans": np.array([[1, 3]])}
"""
    kind = f"{written(folder.path, code, 'mine.py')}:read"
    entry = folder.entry(kind, "a", "names.txt", options={"query": "dog"}, frame_fps=1)
    assert marks(load(entry).train[0], "relevance") == "0110"
    with pytest.raises(UserError, match="read: row 1: query is missing"):
        load(entry | {"options": {"query": ""}})


def test_items_of_a_list_keep_their_order_and_need_no_video(folder):
    sets = [folder.grounding(["b", "a"], each=2, name="g", frame_fps=0.5), folder.entry("plain", CLEAN, "p.csv")]
    items = read_items(written(folder.path, json.dumps(sets), "list.json"), videos=folder.path).items
    ids = ["g/b.mp4#1", "g/b.mp4#2", "g/a.mp4#1", "g/a.mp4#2", "p/a.mp4: a dog", "p/b.mp4: a cat"]
    assert [item.id for item in items] == ids
    assert (items[0].path, items[0].fps, items[-1].fps) == (folder.path / "b.mp4", Fraction(1, 2), None)
