# ruff: noqa: F811
"""A marked moment is never a negative label, and one that cannot be used is named by its row."""

from fractions import Fraction

import pytest

from jaxstream.data.annotations import read_items
from jaxstream.errors import UserError
from jaxstream.evaluate import evaluate
from tests.annotations import LENIENT, assistant, examples, folder, lines, load, marks, outline, written  # noqa: F401

HEADER = "video,query,start,end\n"


def relevance(found):
    return [marks(one, "relevance") for one in found]


@pytest.mark.parametrize(
    ("span", "labels"),
    [
        ("2,2", "00100"),
        ("0,0", "10000"),
        ("2.1,2.4", "00100"),
        ("2.6,2.9", "00010"),
        ("1.9,2.1", "00100"),
        ("5.4,5.4", "00001"),
        ("5.2,7", "00001"),
        ("1.2,3.4", "01100"),
        ("2.8,3.9", "00010"),
        ("2,3.9", "00100"),
        ("2.8,4", "00110"),
    ],
)
def test_a_point_or_a_short_mark_labels_its_nearest_frame(folder, span, labels):
    folder.videos(a="5.5")
    assert relevance(examples(folder, f"{HEADER}a.mp4,dog,{span}")) == [labels]


def test_a_time_alone_is_a_point_mark(folder):
    folder.videos(a=4, b=2)
    assert relevance(examples(folder, "video,query,time\na.mp4,dog,1\na.mp4,dog,3\nb.mp4,dog,")) == ["0101", "00"]
    with pytest.raises(UserError, match="line 3: a time needs a text"):
        examples(folder, "video,query,time,text\na.mp4,Who?,1,Al\na.mp4,Who?,3,")


def test_scoring_takes_the_frame_that_training_does(tmp_path):
    truth = written(tmp_path, "id," + HEADER + "1,a.mp4,dog,1.8,1.9\n2,a.mp4,cat,90,90")
    frames = [{"time": time, "relevance_score": float(time == 2)} for time in range(4)]
    predicted = written(tmp_path, lines(*({"question_id": id, "debug_data": frames} for id in "12")), "p.jsonl")
    assert evaluate("plain", predicted, truth).figures["relevance_ap"].value == 100
    beyond = read_items(truth).items[1].labels["relevance"]
    assert not beyond.on_frames(4, Fraction(1), Fraction(4)).any()


def test_scores_between_two_frames_label_the_nearer(folder):
    folder.videos(a=3)
    row = {"video": "a.mp4", "query": "dog", "scores": [0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 1], "scores_fps": 4}
    assert relevance(examples(folder, lines(row), "rows.jsonl")) == ["011"]


def test_a_span_with_a_text_is_a_mark_where_its_query_has_marks(folder):
    folder.videos(a=6, b=6)
    sheet = "video,query,start,end,text\na.mp4,dog,0,2,Nice\na.mp4,dog,3,5,\nb.mp4,dog,3,5,Also\nb.mp4,Who?,0,2,Al"
    *marked, asked = examples(folder, sheet)
    assert relevance(marked) == ["110110", "000110"]
    assert "Nice" in outline(marked[0]) and list(asked.labels) == ["informative"]


@pytest.mark.parametrize(
    "second",
    [
        "é.mp4,the cafe\u0301's door",
        "é.mp4,the café's\u200b door\ufeff",
        "é.mp4,The café’s door.",
        "é.mp4,ｔｈｅ café's do\xador",
        "e\u0301.mp4,the café's door",
        "é.mp4\u200e,the café's door",
        "É.MP4,the café's door",
        "../videos/é.mp4,the café's door",
        "{root}/é.mp4,the café's door",
    ],
)
def test_spellings_of_one_query_and_video_merge(folder, second):
    folder.videos(é=4)
    rows = ["é.mp4,the café's door,0,1", second.format(root=folder.root) + ",2,3"]
    for ordered in (rows, rows[::-1]):
        assert relevance(examples(folder, HEADER + "\n".join(ordered))) == ["1010"]


def test_two_files_that_differ_in_case_stay_apart(folder):
    folder.videos(a=2, A=3)
    if len(list(folder.root.iterdir())) == 1:
        pytest.skip("this file system ignores case")
    assert relevance(examples(folder, HEADER + "a.mp4,dog,0,1\nA.mp4,dog,1,2")) == ["10", "010"]


def test_a_conversation_shares_the_marks_of_its_video_and_query(folder):
    folder.videos(a=4)
    row = {"video": "a.mp4", "query": "dog"}
    text = lines(row | {"spans": [[0, 1]]}, row | {"spans": [[2, 3]], "messages": [assistant("There", 3)]})
    assert relevance(examples(folder, text, "rows.jsonl")) == ["1010", "1010"]


@pytest.mark.parametrize("key", ["timestamps", "segments", "relevant_windows", "time_spans"])
def test_spans_under_the_names_of_other_formats(folder, key):
    folder.videos(a=3)
    rows = [{"query": "x", "start": 0, "end": 1}, {"query": "y"}, {"query": "z", key: [[1, 2]]}]
    text = lines(*(row | {"video": "a.mp4", "duration": 3, "length": "0:03"} for row in rows))
    assert relevance(examples(folder, text, "rows.jsonl")) == ["100", "000", "010"]


@pytest.mark.parametrize(
    "cells",
    [
        {"events": [[1, 2]]},
        {"events": [{"from": 1, "to": 2}]},
        {"from": 1, "to": 2},
        {"when": "0:01-0:02"},
        {"seen": "1:05"},
        {"ts": 12},
        {"when": 12},
        {"s": 12, "e": 14},
        {"offset": 12, "duration": 4},
        {"begin_ms": 12000},
        {"frames": [120]},
        {"events": "5-9"},
        {"relevant_spans": [[1, 2]]},
    ],
)
def test_times_that_are_not_read_do_not_make_a_negative(tmp_path, cells):
    text = lines({"video": "a.mp4", "query": "x", "start": 0, "end": 1}, {"video": "a.mp4", "query": "y", **cells})
    with pytest.raises(UserError, match=f"line 2: {next(iter(cells))} holds times"):
        read_items(written(tmp_path, text, "rows.jsonl"))


@pytest.mark.parametrize(
    "cells",
    [
        *({name: text} for name in ("notes", "seen", "") for text in ("0-0 draw", "2 3 players", "2 - 1", "1")),
        *({name: "2024-05-01"} for name in ("created_at", "checked_at", "time_checked", "timestamp", "when")),
        {"notes": "1:05"},
        {"timestamp": 1714521600},
        {"timestamp": "2024-05-01T10:30:00Z"},
        {"meta": {"camera": 1, "take": 2}},
        {"video_length": "0:40"},
        {"segments": 0, "start_frame": -1},
    ],
)
def test_notes_on_a_negative_row_are_not_taken_for_marks(tmp_path, cells):
    row = {"video": "a.mp4", "query": "x", "start": None, "end": None}
    path = written(tmp_path, lines(row | {"start": 0, "end": 1}, row | {"query": "y"} | cells), "rows.jsonl")
    assert read_items(path).items[1].label() == {"relevance": {"spans": []}}


@pytest.mark.parametrize(
    ("columns", "marked", "other"),
    [
        ("start,end,timestamps", "1,2,0:01-0:02", ",,0:03-0:05"),
        ("start,end,segments", "1,2,1", ",,3-5"),
        ("start,end,timestamps", "1,2,", "3,4,0:04-0:05"),
        ("spans,timestamps,moments", "1-2,,", ',3-4,"[[4, 5]]"'),
        ("spans,start (ms),end (ms)", "1-2,1000,2000", ",3000,5000"),
        ("start,end,start_frame,end_frame,fps", "1,2,25,50,", ",,6,10,2"),
    ],
)
def test_time_columns_are_read_row_by_row(folder, columns, marked, other):
    folder.videos(a=6)
    sheet = f"video,query,{columns}\na.mp4,x,{marked}\na.mp4,y,{other}\na.mp4,z"
    assert relevance(examples(folder, sheet)) == ["010000", "000110", "000000"]


def test_times_beside_marks_excuse_a_column_only_if_they_lie_elsewhere(tmp_path):
    sheet = "video,query,start,end,{}\na.mp4,x,1,2,{}\na.mp4,y,,,0:20"
    assert len(read_items(written(tmp_path, sheet.format("kickoff", "15:00"))).items) == 2
    for name, time in [("goal_time", "0:01"), ("timestamp", "0:30")]:
        with pytest.raises(UserError, match=f"line 3: {name} holds times"):
            read_items(written(tmp_path, sheet.format(name, time)))


def test_a_reply_may_not_tell_of_a_span_that_scores_zero(folder):
    folder.videos(a=4)
    row = {"video": "a.mp4", "query": "dog"}
    scored, reply = row | {"scores": [0, 0, 0, 1]}, row | {"start": 1, "text": "There"}
    assert relevance(examples(folder, lines(scored, reply | {"end": 4}), "rows.jsonl")) == ["0001"]
    with pytest.raises(UserError, match=r"line 2: the span from 1 s to 3 s would train as a negative.*line 1"):
        examples(folder, lines(scored, reply | {"end": 3}), "rows.jsonl")


def test_the_files_of_one_list_share_their_marks(folder):
    folder.videos(a=4)

    def entry(name, **cells):
        return folder.entry("plain", lines({"video": "a.mp4", "query": "dog"} | cells), f"{name}.jsonl", frame_fps=1)

    first, second = entry("p", spans=[[0, 1]]), entry("q", spans=[[2, 3]], video="../videos/a.mp4", query="Dog.")
    assert relevance(load(first, second).train) == ["1010", "1010"]
    apart = load(first, validation={"data": [second]})
    assert relevance(apart.train + apart.validation) == ["1000", "0010"]
    scored = entry("r", scores=[0, 1, 0, 0])
    assert relevance(load(scored, scored).train) == ["0100", "0100"]
    for other in (first, entry("s", scores=[1, 0, 0, 0])):
        with pytest.raises(UserError, match=r"jsonl: line 1: .* other relevance labels in .*r\.jsonl: line 1"):
            load(scored, other)


def test_every_window_keeps_the_query_of_its_labels(folder):
    folder.videos(a=6)
    row = {"video": "a.mp4", "query": "dog"}
    text = lines(row | {"spans": [[4, 5]]}, row | {"text": "Who?", "role": "user", "time": 1})
    windows = examples(folder, text, "rows.jsonl", max_num_frames=3)
    assert [outline(one) for one in windows] == [["dog", 1, "Who?", 2], ["dog", "Who?", 3]]
    assert relevance(windows) == ["000", "010"]


@pytest.mark.parametrize(
    ("rows", "turns", "labels"),
    [
        ("1,,,Goal\n3,,,Goal\n4,,,End", [1, "Goal", 2, "Goal", 1, "End"], "1011"),
        ("1.2,,,Shot\n1.8,,,Goal", [2, "Shot", 1, "Goal"], "011"),
        ("2,,,Goal\n2,,,Goal", [2, "Goal"], "01"),
        ("2,1,6,Early", [2, "Early"], "01"),
    ],
    ids=["same-words", "same-frame", "pasted-twice", "before-the-middle"],
)
def test_every_caption_is_said_and_is_informative(folder, rows, turns, labels):
    folder.videos(a=6)
    sheet = "video,time,start,end,text\n" + "".join(f"a.mp4,{row}\n" for row in rows.split("\n"))
    (example,) = examples(folder, sheet)
    assert (outline(example)[1:], marks(example)) == (turns, labels)


def test_informative_spans_do_not_erase_a_reply(folder):
    folder.videos(a=4)
    row = {"video": "a.mp4", "time": 1, "text": "Goal", "informative_spans": [[2, 3]]}
    assert marks(examples(folder, lines(row), "rows.jsonl")[0]) == "1010"


def test_what_cannot_be_used_is_named_by_its_rows(folder):
    folder.videos(a=4)
    rows = [
        {"query": "dog", "spans": [[0, 1]]},
        {"query": "dog", "spans": [[9, 10]]},
        {"query": "cat", "scores": [0] * 100},
        {"time": 4, "text": "One"},
        {"time": 4, "text": "Two"},
        {"video": "gone.mp4", "query": "dog"},
    ]
    corpus = load(folder.entry("plain", lines(*({"video": "a.mp4"} | row for row in rows)), "r.jsonl"), **LENIENT)
    named = [(loss["rows"].rpartition("r.jsonl: ")[2], loss["cause"][:14]) for loss in corpus.left_out]
    causes = ["absent", "a time lies af", "the scores go ", "no frame is le"]
    assert named == list(zip(["line 6", "line 2", "line 3", "line 5"], causes, strict=True))
    assert all(f"r.jsonl: {row}" in "\n".join(corpus.summary) for row, _ in named)


def test_minutes_saved_as_hours_are_not_trusted_inside_a_long_video(folder):
    folder.videos(a=600)
    rows = "a.mp4,early,00:05:00,00:07:00\na.mp4,typed,0:00:05,0:01:00\n"
    assert len({one.query for one in examples(folder, HEADER + rows)}) == 2
    corpus = load(folder.entry("plain", HEADER + rows + "a.mp4,late,01:05:00,01:07:00", "rows.csv"), **LENIENT)
    assert {one.query for one in corpus.train} == {"typed"}
