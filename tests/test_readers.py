# ruff: noqa: F811
import json
import math
import random
from fractions import Fraction

import numpy as np
import pytest

from jaxstream.data.example import Degradation, StreamTurn
from jaxstream.errors import UserError
from tests.annotations import (  # noqa: F401
    CAPTIONS,
    GROUNDING,
    QA,
    assistant,
    caption,
    folder,
    load,
    marks,
    outline,
    query,
    user,
)

PLAIN = {"instructions": ["Go"], "query_wordings": ["{query}"]}


def captioned(folder, captions, duration=10, **keys):
    folder.videos(a=duration)
    return load(folder.entry(CAPTIONS, {"a.mp4": {"1": captions}}, **keys), prompts=PLAIN)


def answered(folder, messages, start=None, duration=10, copies=1, **keys):
    folder.videos(a=duration)
    row = {"video_uid": "a.mp4", "video_start_time": start, "conversation": messages}
    return load(folder.entry(QA, [row] * copies, **keys))


@pytest.mark.parametrize(
    ("captions", "turns", "labels"),
    [
        ([("x", 2.2, [0, 3]), ("y", 4, [3, 5])], [5, "x", 3, "y"], "00111001"),
        ([("x", 99, [2, 100])], [20, "x"], "0" * 19 + "1"),
        ([("x", 1, [0, 2]), ("x", 2, [1, 3]), ("y", 3, [2, 4])], [2, "x", 4, "y"], "010001"),
        ([("x", 1.6, [0, 2]), ("y", 1.9, [1, 9])], [4, "y"], "0111"),
        ([("x", 0, [0, 0]), ("y", 1, [0, 2])], [1, "x", 1, "y"], "11"),
        ([("x", 2, [1, 3]), ("y", 3, [0, 1])], [4, "x", 2, "y"], "000111"),
        ([("x", 1, [0, 8])], [2, "x"], "00"),
        ([("y", 2, [1, 3]), ("x", 1, [0, 2])], [2, "x", 2, "y"], "0101"),
    ],
    ids=["plain", "past-end", "repeat", "same-frame", "time-0", "long-n", "negative-n", "unsorted"],
)
def test_caption_rules(folder, captions, turns, labels):
    (example,) = captioned(folder, [caption(*values) for values in captions]).train
    assert outline(example) == ["Go", *turns]
    assert marks(example) == labels
    assert list(example.labels) == ["informative"]


def test_replacing_a_caption_keeps_its_learn_flag(folder):
    corpus = captioned(folder, [caption("x", 0.9, [0, 1], learn=False), caption("y", 1, [0, 1])])
    assert not corpus.train[0].turns[-1].learn
    assert "1 captions replaced" in list(corpus.summary)[1]


def test_times_are_exact(folder):
    # In floats 0.07 * 100 is above 7, and 0.29 * 100 is below 29.
    assert outline(captioned(folder, [caption("x", 0.07, [0, 1])], frame_fps=100).train[0])[1] == 7
    folder.videos(b="0.29")
    assert load(folder.entry(GROUNDING, [query("b.mp4", [])], frame_fps=100)).train[0].clip.count == 29
    captions = [caption(str(n), 3 * n, [0, 1]) for n in range(1, 100)]
    example = captioned(folder, captions, 600, frame_fps=0.333).train[0]
    assert outline(example)[1::2] == [1] * 99


@pytest.mark.parametrize(
    ("limit", "turns", "labels", "lost"),
    [
        (9, [4, "x", 4, "y"], "01110111", None),
        (8, [4, "x", 4], "01110000", "0 frames, 3 labels above 0 and 1 replies"),
        (6, [4, "x", 2], "011100", "2 frames, 3 labels above 0 and 1 replies"),
        (4, [4], "0000", "4 frames, 6 labels above 0 and 2 replies"),
    ],
)
def test_frame_limit(folder, limit, turns, labels, lost):
    corpus = captioned(folder, [caption("x", 2, [0, 2]), caption("y", 4, [2, 4])], max_num_frames=limit)
    assert (outline(corpus.train[0])[1:], marks(corpus.train[0])) == (turns, labels)
    expected = [f"  max_num_frames={limit} cut 1 examples, losing {lost}"] if lost else []
    assert list(corpus.summary)[1:] == expected


@pytest.mark.parametrize(
    ("messages", "turns", "labels"),
    [
        ([assistant("x", 3.2, [1, 4])], [5, "x"], "00011"),
        ([assistant("x", 2.2, [1, 4])], [3, "x"], "001"),
        ([assistant("x", 3)], [4, "x"], "0001"),
        ([assistant("x", 1.9), assistant("y", 2), assistant("z", 3)], [2, "x", 2, "z"], "0101"),
        ([assistant("x", 2), assistant("y", 11), assistant("z", 3)], [2, "x"], "01"),
        ([user("u", 2), user("v", 2), assistant("x", 3)], [2, "u", "v", 2, "x"], "0001"),
    ],
    ids=["raw-time", "truncation", "no-span", "same-frame", "past-end", "more-questions"],
)
def test_qa_rules(folder, messages, turns, labels):
    (example,) = answered(folder, [user("q", 0.7), *messages]).train
    assert (outline(example), marks(example), example.clip.first) == (["q", *turns], labels, 2)


def test_frames_before_the_question(folder):
    examples = answered(folder, [user("q", 2), assistant("x", 3)], start=3, copies=100).train
    assert {marks(example) for example in examples} == {"01", ".01", "0001", "00001", "000001"}
    assert all(example.clip.indices.stop == 6 for example in examples)
    late = answered(folder, [user("q", 30), assistant("x", 31)], start=0, duration=40).train[0]
    assert (outline(late)[0], late.clip.first) == (20, 40)


def test_a_lone_frame_before_a_question_with_no_reply_has_no_labels(folder):
    """A head of all NaN would train alike, but would change the fingerprints of stored runs."""
    examples = answered(folder, [user("q", 0.5)], start=0).train
    assert [(outline(example), example.labels) for example in examples] == [([1, "q"], {})]


def test_examples_that_rules_drop_are_listed(folder):
    folder.videos(a=10, short="0.4")
    talks = [[], [assistant("x", 1)], [user("q", 0)], [user("q", 11)], [user("q", 1)]]
    talks.append([user("q", 1), assistant("x", 2)])
    rows = [{"video_uid": "a.mp4", "conversation": talk} for talk in talks]
    corpus = load(folder.entry(QA, [*rows, {**rows[-1], "video_uid": "short.mp4"}]), loader={"max_missing_share": 1})
    assert [example.id for example in corpus.train] == ["a.mp4#6"]
    expected = [f"a.mp4#{n}" for n in range(1, 6)] + ["short.mp4#1"]
    assert [item["example"] for item in corpus.left_out] == expected


def test_grounding_spans_may_overlap_and_run_past_the_end(folder):
    folder.videos(a="6.4")
    spans = [[5.2, 9], [1.2, 2.4], [0.9, 1.7], [3.1, 3.2]]
    corpus = load(folder.entry(GROUNDING, [query("a.mp4", spans)]), prompts=PLAIN)
    assert (outline(corpus.train[0]), marks(corpus.train[0], "relevance")) == (["a cat", 12], "011100000011")
    assert "1 spans that cover no frame" in list(corpus.summary)[1]


def test_wordings(folder):
    folder.videos(a=1)
    text = "{query} {0} %s"
    entry = folder.entry(GROUNDING, [query("a.mp4", [], text)] * 1200)
    asked = [example.turns[0].text for example in load(entry).train]
    assert all(text in wording for wording in asked)
    assert 160 < asked.count(text) < 240
    assert len(set(asked)) == 11
    own = load(entry, prompts={"query_wordings": ["{a} <{query}>"]}).train
    assert {example.turns[0].text for example in own} == {text, f"{{a}} <{text}>"}
    with pytest.raises(UserError, match=r"has no \{query\}"):
        load(entry, prompts={"query_wordings": ["Find it"]})


@pytest.mark.parametrize(
    ("fps", "seconds"), [(1, [0, 1, 2, 3]), (2, [0, 0, 1, 1, 2, 2, 3, 3]), (0.5, [0, 2]), (1 / 3, [0, 3])]
)
def test_scores_follow_the_frame_rate(folder, fps, seconds):
    folder.videos(yt=9)
    scores = np.array([0.1, 0.2, 0.3, 0.4], np.float32)
    entry = folder.hisum({"video_1": scores}, "video_id,youtube_id,title\nvideo_1,yt,T\n", frame_fps=fps)
    (example,) = load(entry, prompts=PLAIN).train
    assert example.turns[1:] == (StreamTurn(len(seconds), per_frame=True),)
    np.testing.assert_array_equal(example.labels["relevance"], scores[seconds])


def test_hisum_errors(folder):
    official = "video_id,yt8m_file,random_id,youtube_id,duration,views,labels\nv1,t,r,yt,3,9,[8]\n"
    with pytest.raises(UserError, match=r"no column title\. The official Mr\.HiSum file has none"):
        load(folder.hisum({"v1": [0.5]}, official))
    table = "video_id,youtube_id,title\nv1,a,A\nv2,b,B\n"
    with pytest.raises(UserError, match=r"(?s)v1: gtscore should lie.*v2: gtscore is missing.*v3: no row"):
        load(folder.hisum({"v1": [np.nan]}, table, {"train_keys": ["v1", "v2", "v3"]}))


def test_hihd_and_its_splits(folder):
    folder.videos(a="2.5", b=3)
    rows = [["a", "A, b", 3, "[0.5, 1, 0]", '[[0, 1.5, "blackout"]]', "train"], ["b", "B", 3, "[1]", "", "val"]]
    entry = folder.hihd(rows, frame_fps=1)
    (folder.path / "list.json").write_text(json.dumps([entry]))
    corpus = load(entry, validation={"data": folder.path / "list.json"})
    assert [outline(example) for example in corpus.train + corpus.validation] == [["A, b", 2], ["B", 1]]
    assert corpus.train[0].clip.degradations == (Degradation(0, 1.5, "blackout"),)
    assert corpus.train[0].labels["relevance"].tolist() == [0.5, 1]


TABLE = 'youtube_id,query,scores,quality_dropout,training_split\n007,"x, y; z","[0.5, 1]",[],train\n'


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        "My scores\n,,,,\n" + TABLE.replace("\n", "\n\n,,,,\n"),
        TABLE + TABLE.splitlines()[0],
        'YouTube ID;Query;Scores;Quality Dropout;Training Split;\n007;"x, y; z";[0.5, 1];;Train;',
        "n\tyoutube_id\tquery\tscores\tquality_dropout\ttraining_split\n0\t007\tx, y; z\t[0.5, 1]\t[]\ttrain",
        TABLE.replace("1]", "1" + ", 0" * 100_000 + "]"),
    ],
    ids=["plain", "windows", "title", "header-twice", "semicolons", "tabs", "long-cell"],
)
def test_tables_as_people_save_them(folder, text):
    folder.videos(**{"007": 2})
    (example,) = load(folder.entry("HIHD", text, "t.csv", frame_fps=1)).train
    assert (outline(example), example.labels["relevance"].tolist()) == (["x, y; z", 2], [0.5, 1])


def test_all_problems_come_in_one_error(folder):
    rows = [query("a.mp4", [[3, 1]]), {"video_uid": "a.mp4", "timestamps": [[-1, math.nan]]}, 5]
    with pytest.raises(UserError) as caught:
        load(
            folder.entry(GROUNDING, [*rows, query("a.mp4", [], "\ud800")], "g.json"),
            folder.entry(CAPTIONS, {"a.mp4": {"7": [caption(" ", "soon", [1])]}, "b.mp4": []}, "c.json"),
            folder.entry(QA, "[{,]", "q.json"),
            folder.entry(QA, {}, "r.json"),
            folder.entry(QA, [], "s.json", frame_fsp=1, max_num_frames=10**6),
            folder.entry("HIDH", [], "t.json", video_root="nowhere"),
            folder.hihd([["a", "A", 1, "[2]", '[[0, 1, "fog"]]', "train"], ["a", "A", 1, "[1", "", "train"]]),
            folder.entry("HIHD", TABLE + 'a,"open,[1],[],train\n', "u.csv"),
            folder.entry("HIHD", TABLE + "a,x,[0, 1],[],train\na,x,[1],[],trian", "v.csv"),
        )
    for part in [
        "g.json: entry 1: timestamps[0] is [3, 1]: ends before it starts",
        "g.json: entry 2: query is missing",
        "entry 2: timestamps[0][0] is -1",
        "entry 2: timestamps[0][1] is nan",
        "entry 3: it is 5: should be an object",
        "g.json: entry 4: query",
        "c.json: entry a.mp4, id 7: captions[0].text is ' '",
        "captions[0].time is 'soon'",
        "c.json: entry b.mp4",
        "q.json: line 1, column 3",
        "r.json: expected a JSON list",
        "data: entry 5: unknown key frame_fsp; did you mean frame_fps?",
        "max_num_frames is 1000000",
        "did you mean HIHD?",
        "nowhere is not a folder",
        "hihd.csv: line 2: scores is '[2]': should lie between 0 and 1",
        "quality_dropout[0][2] is 'fog'",
        "hihd.csv: line 3: scores",
        "u.csv: a quote is out of place in the row after line 2",
        "v.csv: line 3: more cells than the header",
        "v.csv: line 4: training_split is 'trian': should be train, val or test",
    ]:
        assert part in str(caught.value)


@pytest.mark.parametrize("seed", range(12))
def test_random_annotations_keep_frames_and_labels_in_step(folder, seed):
    rng = random.Random(seed)
    fps, limit, duration = rng.choice([0.333, 0.5, 2, 29.97]), rng.choice([1, 7, 128]), rng.randint(10, 40)
    folder.videos(a=duration)

    def time():
        return round(rng.uniform(0, 1.1 * duration), rng.randint(0, 2))

    def span():
        return sorted([time(), time()])

    def talk():
        times = sorted(time() for _ in range(6))
        rest = [rng.choice([user("u", at), assistant("x", at, span())]) for at in times[1:]]
        return {"video_uid": "a.mp4", "video_start_time": time(), "conversation": [user("q", times[0]), *rest]}

    captions = {n: [caption(rng.choice("xyz"), time(), span()) for _ in range(5)] for n in range(20)}
    keys = {"frame_fps": fps, "max_num_frames": limit}
    corpus = load(
        folder.entry(CAPTIONS, {"a.mp4": captions}, "c.json", **keys),
        folder.entry(QA, [talk() for _ in range(20)], "q.json", **keys),
        folder.entry(GROUNDING, [query("a.mp4", [span(), span()]) for _ in range(20)], "g.json", **keys),
    )
    assert len(corpus.train) + len(corpus.left_out) == 60
    for example in corpus.train:
        (labels,) = example.labels.values()
        counts = [turn.frames for turn in example.turns if isinstance(turn, StreamTurn)]
        assert 0 < min(counts) <= sum(counts) == example.clip.count == len(labels) <= limit
        assert 0 <= example.clip.first < example.clip.indices.stop <= duration * Fraction(str(fps))
        assert labels.dtype == np.float32
        seen = 0
        for turn, after in zip(example.turns, [*example.turns[1:], None], strict=True):
            if isinstance(turn, StreamTurn) and "informative" in example.labels:
                own = np.nan_to_num(labels[seen : seen + turn.frames]).tolist()
                assert own == sorted(own)
                assert not any(own) or after.role == "assistant"
                seen += turn.frames
