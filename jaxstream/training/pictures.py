"""Pictures of a few held-out examples: their score curves against their labels, over their frames."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from jaxstream import console, plots
from jaxstream.data.container import VideoError
from jaxstream.data.conversation import Conversation, Message
from jaxstream.data.video import read_clip
from jaxstream.training.job import Job

_THUMBNAIL_SIZE = 96


def validation_pictures(job: Job, scores: Mapping[int, Mapping[str, np.ndarray]]) -> dict[str, bytes]:
    """PNGs by name, of different videos, from each data set in turn. `scores` is by example number."""
    turn, places = Counter[str](), {}
    for number, curves in scores.items():
        example = job.examples[number]
        if example.clip and curves and (key := (example.dataset, example.clip.name)) not in places:
            turn[example.dataset] += 1
            places[key] = turn[example.dataset], number
    pictures = {}
    for _, number in sorted(places.values())[: job.config.validation.pictures]:
        example = job.examples[number]
        try:
            pictures[f"{example.dataset}/{example.id}"] = _picture(example, scores[number])
        except VideoError as error:
            console.say(f"No picture of {example.id}: {error}")
    return pictures


def _picture(example: Conversation, scores: Mapping[str, np.ndarray]) -> bytes:
    clip = example.clip
    assert clip is not None
    thumbnails = list(read_clip(clip, _THUMBNAIL_SIZE, (clip.first + plots.thumbnail_places(clip.count)).tolist()))
    asked = next((turn.text for turn in example.turns if isinstance(turn, Message)), "")
    # A head that this kind of example does not train would only clutter its picture.
    shown = {name: x for name, x in scores.items() if name.replace("uncertainty", "relevance") in example.labels}
    times = np.array(clip.indices) / float(clip.fps)
    return plots.score_picture(f"{clip.name}: {asked}", times, shown or scores, thumbnails, example.labels)
