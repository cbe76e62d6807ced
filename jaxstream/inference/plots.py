"""Score curves over a strip of frames, for TensorBoard and for `watch`."""

import io
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names

from jaxstream.data.example import Message
from jaxstream.files import PLOT_SOFTWARE

THUMBNAILS = 12
"""How many frames a strip shows."""

_REPLY_LINES = 3
_LINE_HEIGHT, _LETTER_WIDTH = 0.1, 0.0085
"""These measure a reply's text, as fractions of the axes."""

_CJK_FONTS = {"Noto Sans CJK JP", "Noto Sans CJK SC", "WenQuanYi Zen Hei", "Arial Unicode MS", "Microsoft YaHei"}
_USERS_TEXT: dict[str, Any] = {"parse_math": False, "family": ["sans-serif", *sorted(_CJK_FONTS & {*get_font_names()})]}
_SCORE_STYLE: dict[str, Any] = {"linewidth": 6, "alpha": 0.35, "zorder": 1}
"""The score is a band behind the other curves, since it often equals one of them."""

COLOURS = {"relevance": "#0072B2", "informative": "#E69F00", "uncertainty": "#999999", "score": "#009E73"}


def colour(name: str, number: int) -> str:
    """A head without a colour of its own gets one by its place among the curves."""
    return COLOURS.get(name) or to_hex(f"C{3 + number}")


def thumbnail_places(frames: int) -> np.ndarray:
    """Picks the frames that stand for equal stretches of a video."""
    count = min(frames, THUMBNAILS)
    return (2 * np.arange(count) + 1) * frames // (2 * count)


def _mark_replies(axes: Axes, replies: Sequence[Message], span: tuple[float, float]) -> int:
    """Marks every reply, and writes out those that are new and have room. Returns the lines that takes."""
    ends, last = [-1.0] * _REPLY_LINES, None
    marks: dict[str, Any] = {
        "transform": axes.get_xaxis_transform(),
        "color": "black",
        "linewidth": 0.6,
        "linestyle": ":",
    }
    axes.vlines([reply.start for reply in replies], 0, 1, **marks)
    for reply in replies:
        time, text = reply.start, reply.text
        label = textwrap.shorten(text, 40, placeholder="…")
        width = len(label) * _LETTER_WIDTH
        left = min((time - span[0]) / (span[1] - span[0]) + _LETTER_WIDTH / 2, 1 - width)
        line = next((line for line, end in enumerate(ends) if end < left), None)
        if text != last and line is not None:
            ends[line], last = left + width, text
            style: dict[str, Any] = {"size": 9, "va": "top", "bbox": {"color": "white", "pad": 0.5}} | _USERS_TEXT
            axes.text(left, 0.99 - line * _LINE_HEIGHT, label, transform=axes.transAxes, **style)
    return sum(end > -1 for end in ends)


def score_picture(
    title: str,
    times: np.ndarray,
    scores: Mapping[str, np.ndarray],
    thumbnails: Sequence[np.ndarray],
    labels: Mapping[str, np.ndarray] | None = None,
    replies: Sequence[Message] = (),
) -> bytes:
    """Draws a PNG. Thumbnails are equal in size and evenly spaced in time, and a missing label is NaN."""
    strip = np.concatenate(thumbnails, axis=1)
    strip_height = min(1.6, 9.2 * strip.shape[0] / strip.shape[1])
    figure = Figure(figsize=(10, 2.9 + strip_height), dpi=90, layout="constrained")
    curves, pictures = figure.subplots(2, sharex=True, height_ratios=(2, strip_height))
    half_step = (times[1] - times[0]) / 2 if len(times) > 1 else 0.5
    span = (times[0] - half_step, times[-1] + half_step)
    for number, (name, values) in enumerate(scores.items()):
        style = _SCORE_STYLE if name == "score" else {"marker": "." if len(times) <= 60 else ""}
        curves.plot(times, values, color=colour(name, number), label=name, **style)
        if labels and name in labels:
            shade = {"step": "mid", "color": colour(name, number), "alpha": 0.18, "linewidth": 0}
            curves.fill_between(times, labels[name], label=f"{name} label", **shade)
    low, high = curves.get_ylim()
    low, high = min(low, -0.03), max(high, 1.03)
    lines = _mark_replies(curves, replies, span)
    curves.set(ylim=(low, low + (high - low) / (1 - _LINE_HEIGHT * lines)), ylabel="score")
    curves.set_title(textwrap.shorten(title, 110, placeholder="…"), loc="left", size=11, **_USERS_TEXT)
    curves.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=6, frameon=False)
    pictures.imshow(strip, extent=(*span, 0, 1), aspect="auto")
    pictures.set(xlim=span, yticks=[], xlabel="seconds")
    png = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s)Glyph .* missing")  # It shows as a box, which says as much.
        figure.savefig(png, format="png", metadata={"Software": PLOT_SOFTWARE})
    return png.getvalue()
