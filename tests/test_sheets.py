"""Encodings, workbooks, and the ways in which people write a time."""

from datetime import date, time, timedelta
from fractions import Fraction

import numpy as np
import openpyxl
import pytest

from jaxstream.data.annotations import read_items
from jaxstream.data.annotations.schema import parse_time
from jaxstream.data.video.write import write_video
from jaxstream.errors import UserError
from tests.annotations import lines, written

HEADER = ["video", "query", "start", "end"]


def spans(path):
    return [item.label()["relevance"]["spans"] for item in read_items(path).items]


@pytest.mark.parametrize(
    ("text", "seconds"),
    {
        "65": 65,
        " 65,5 ": 65.5,
        "1:05": 65,
        "90:00": 5400,
        "1:01:05.5": 3665.5,
        "00:01:05,500": 65.5,
        "1m5s": 65,
        "１：０５": 65,
        "1,262.25": 1262.25,
        "1.262,25": 1262.25,
        "1 h 2 Min 3 secs": 3723,
        "1.5min": 90,
        "1500ms": 1.5,
    }.items(),
)
def test_times(text, seconds):
    assert parse_time(text) == seconds


@pytest.mark.parametrize("text", ["", "s", "-1", "nan", "inf", "1:75", "1:5", "1h30", "5s1m", "1,200", "0:01:05:12"])
def test_what_is_no_time_or_could_be_two(text):
    with pytest.raises(ValueError, match=r"should be|could mark"):
        parse_time(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("query", ["café goal", "„Fuß“", "è gol", "niño", "£5 – €6", "it’s naïve"])
def test_short_sheets_in_each_encoding(tmp_path, encoding, query):
    (tmp_path / "a.csv").write_text(f"video,query,start,end\r\na.mp4,{query},1,2\r\n", encoding)
    assert read_items(tmp_path / "a.csv").items[0].query == query


@pytest.mark.parametrize("query", ["гол", "進球", "a\u200bb", "Ã©", "+AGE- ~{a~}"])
def test_valid_utf8_is_never_read_as_anything_else(tmp_path, query):
    assert read_items(written(tmp_path, f"video,query\na.mp4,{query}")).items[0].query == query


@pytest.mark.parametrize(("encoding", "query"), [("utf-8", "café"), ("utf-8-sig", "café"), ("utf-8-sig", "cafe")])
def test_one_line_in_another_encoding_is_named(tmp_path, encoding, query):
    (tmp_path / "a.csv").write_bytes(f"video,query\na.mp4,{query}\n".encode(encoding) + b"a.mp4,caf\xe9")
    with pytest.raises(UserError, match=r"a\.csv: line 3 is not UTF-8"):
        read_items(tmp_path / "a.csv")


def test_milliseconds_whose_point_could_mark_thousands(tmp_path):
    with pytest.raises(UserError, match=r"line 2: start is '10\.000 ms': the point could mark thousands"):
        read_items(written(tmp_path, "video;query;start (ms);end (ms)\na.mp4;dog;10.000;20.000"))


def test_bytes_of_no_known_encoding_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("video,query\na.mp4,ゴールシーン", "shift_jis")
    with pytest.raises(UserError, match=r"a\.csv is not text in UTF-8, UTF-16 or Windows-1252"):
        read_items(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("rate", "text", "seconds"),
    [
        (25, "00:01:05:12", 65.48),
        (Fraction(30000, 1001), "00:10:00:00", 600.6),
        (Fraction(30000, 1001), "00:10:00;00", 599.9994),
        (Fraction(30000, 1001), "00:01:00;02", 60.06),
        (25, "50 frames", 2),
    ],
)
def test_timecodes_count_the_frames_of_their_video(tmp_path, rate, text, seconds):
    write_video(tmp_path / "a.mp4", np.zeros((8, 16, 16, 3), np.uint8), rate)
    sheet = f"video,query,start,end,spans\na.mp4,at {text},{text},{text}\na.mp4,b,,,0-{text}"
    assert spans(written(tmp_path, sheet)) == [[[pytest.approx(seconds)] * 2], [[0, pytest.approx(seconds)]]]
    assert read_items(tmp_path / "rows.csv").items[0].query == f"at {text}"


def test_a_timecode_needs_a_rate_that_fits(tmp_path):
    row = {"video": "a.mp4", "query": "dog", "spans": [["00:00:01:12", "00:00:02:00"]]}
    assert spans(written(tmp_path, lines(row | {"source_fps": 24}), "a.jsonl")) == [[[1.5, 2]]]
    assert spans(written(tmp_path, "video,query,source_fps,start_frame,End (frames)\na,dog,10,5,20")) == [[[0.5, 2]]]
    with pytest.raises(UserError, match=r"(?s)line 1: .*give it as source_fps .*absent.*line 2: .*names frame 12"):
        read_items(written(tmp_path, lines(row, row | {"source_fps": 10}), "a.jsonl"))


def workbook(tmp_path, *rows, header=HEADER, **other_sheets):
    """A cell is a value, or a value and the number format that Excel gives it as it is typed."""
    book = openpyxl.Workbook()
    for title, more in other_sheets.items():
        book.create_sheet(title, 0).append(more)
    for number, row in enumerate([["My clips"], [], header, *rows], 1):
        for column, content in enumerate(row, 1):
            value, form = content if isinstance(content, tuple) else (content, None)
            cell = book["Sheet"].cell(number, column, value)
            cell.number_format = form or cell.number_format
    book.save(tmp_path / "a.xlsx")
    return tmp_path / "a.xlsx"


def test_a_workbook_gives_times_as_they_were_typed(tmp_path):
    path = workbook(
        tmp_path,
        ["a.mp4", "dog", (time(1, 5), "h:mm"), (timedelta(hours=40, minutes=31), "[h]:mm:ss")],
        ["a.mp4", "dog", (time(0, 1, 5, 500_000), "mm:ss.0"), (time(1, 2), "h:mm:ss")],
        ["a.mp4", "dog", 1.5, "0:03"],
        ["b.mp4", 7, (None, "h:mm"), None],
        Notes=["Marked on Monday"],
    )
    assert spans(path) == [[[65, 2431], [65.5, 3720], [1.5, 3]], []]
    assert read_items(path).notes == ["a: skipped 1 sheet named Notes"]


def test_a_header_that_names_hours_wins_over_the_format(tmp_path):
    header = ["video", "query", "Start (hh:mm:ss)", "End (hh:mm:ss)"]
    row = ["a.mp4", "dog", (time(0, 1), "h:mm"), (time(0, 1, 30), "h:mm:ss")]
    assert spans(workbook(tmp_path, row, header=header)) == [[[60, 90]]]


def test_other_columns_do_not_change_how_times_are_read(tmp_path):
    row = ["a.mp4", "dog", *((clock, "h:mm") for clock in (time(0, 5), time(0, 12), time(14, 3, 22)))]
    assert spans(workbook(tmp_path, row, header=[*HEADER, "created"])) == [[[5, 12]]]


def test_a_format_that_hides_seconds_does_not_shrink_times(tmp_path):
    assert spans(workbook(tmp_path, ["a.mp4", "dog", (time(0, 1), "h:mm"), (time(0, 1, 5), "h:mm")])) == [[[60, 65]]]


@pytest.mark.parametrize(
    ("row", "sheets", "cause"),
    [
        (["a.mp4", "dog", "=1+1", "=2+2"], {}, "sheet Sheet, row 4: start is a formula with no stored value"),
        (["a.mp4", "dog", date(2024, 5, 1), 2], {}, "sheet Sheet, row 4: start is '2024-05-01"),
        (["a.mp4", "dog", 1, 2], {"Test": HEADER}, "the sheets Test, Sheet each hold a table"),
    ],
)
def test_errors_of_a_workbook(tmp_path, row, sheets, cause):
    with pytest.raises(UserError, match=f"a.xlsx: {cause}"):
        read_items(workbook(tmp_path, row, **sheets))


def test_a_file_that_is_no_workbook(tmp_path):
    with pytest.raises(UserError, match=r"a\.xlsx: not a readable Excel workbook"):
        read_items(written(tmp_path, "video,query", "a.xlsx"))
