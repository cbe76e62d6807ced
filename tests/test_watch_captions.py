"""How well a trained run captions its held-out videos. Set JAXSTREAM_RUN to a default run's folder."""

import os
from pathlib import Path

import pytest

from jaxstream.data.made import VIDEO_FOLDER
from jaxstream.data.prompts import INSTRUCTIONS
from jaxstream.files import read_json
from jaxstream.inference.batch import Seen, Task, run_tasks
from jaxstream.inference.engine import Engine
from jaxstream.inference.loading import LoadedModel


def caption_counts(run_dir, settings=None):
    """The events that get their caption inside their span, all events, and all replies."""
    demo = Path(run_dir, "demo")
    tasks = [
        Task(demo / VIDEO_FOLDER / name, [[(0, INSTRUCTIONS[number % len(INSTRUCTIONS)])]], key=events["0"])
        for number, (name, events) in enumerate(read_json(demo / "validation-captions.json").items())
    ]
    seen = run_tasks(Engine(LoadedModel.load(run_dir, settings), rows=8), tasks)
    replies = [(e.task, e.moment) for e in seen if isinstance(e, Seen) and e.moment.reply]
    hits = [
        any(
            of is task
            and said.reply.text == event["text"]
            and event["timespan"][0] <= said.time <= event["timespan"][1]
            for of, said in replies
        )
        for task in tasks
        for event in task.key
    ]
    return sum(hits), len(hits), len(replies)


@pytest.mark.skipif("JAXSTREAM_RUN" not in os.environ, reason="JAXSTREAM_RUN names no trained default run")
def test_most_events_get_their_caption_inside_their_span():
    hits, events, _ = caption_counts(os.environ["JAXSTREAM_RUN"])
    assert hits >= 0.8 * events
