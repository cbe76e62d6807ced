"""Runs whose `videos.json` has the first format version, from before marks were kept."""

import json
import shlex
from pathlib import Path

import pytest

from jaxstream.data.annotations import labels, plain
from jaxstream.errors import UserError
from jaxstream.train import train
from tests.annotations import lines
from tests.small_runs import history


def test_a_run_with_wrong_labels_says_how_to_continue(small, tmp_path, monkeypatch):
    videos = Path(small[1].removeprefix("data=")).with_name("videos")
    sheet, run_dir = tmp_path / "rows.jsonl", tmp_path / "my run"
    row = {"video": str(videos / "1.mp4"), "query": "thing", "spans": [[0, 1], [3, 3]]}
    sheet.write_text(lines(row))
    settings = [*small, f"data={sheet}", f"run_dir={run_dir}", "steps=1"]
    with monkeypatch.context() as earlier:
        earlier.setattr(plain, "Marks", labels.Spans)
        train(*settings)
        pinned = run_dir / "videos.json"
        pinned.write_text(json.dumps(json.loads(pinned.read_text()) | {"format": 1}))
        train(*settings)

    with pytest.raises(UserError, match="its labels were wrong") as caught:
        train(*settings)
    command = shlex.split(str(caught.value).splitlines()[-1])
    assert command[:3] == ["python", "-m", "jaxstream.train"] and f"model.adapter={run_dir}" in command
    assert len(history(train(*command[3:]).folder)) == 1

    sheet.write_text(lines(row, {"video": row["video"], "query": "other", "events": [[1, 2]]}))
    with pytest.raises(UserError, match=r"(?s)line 2: events holds times.*labels were wrong.*model\.adapter="):
        train(*settings)
    sheet.unlink()
    with pytest.raises(UserError, match=r"No such file or directory$"):
        train(*settings)
