"""The web page. Visitors share the weights; each stream has its own KV cache, result and reel."""

import html
import math
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import gradio as gr
import numpy as np
import pandas as pd

from jaxstream.errors import UserError
from jaxstream.inference.loading import LoadedModel
from jaxstream.inference.moments import has_highlight_score, peaks
from jaxstream.inference.plots import colour
from jaxstream.inference.results import WatchResult
from jaxstream.inference.session import Session
from jaxstream.inference.watching import frame_results

_STREAMS_AT_ONCE = 4
_SECONDS_BETWEEN_UPDATES = 0.3
_MOST_POINTS = 500
_MOST_REPLIES = 500
_PEAKS = 5
_JUMP = """seconds => {
    const video = document.querySelector("#video video");
    if (video && seconds !== null) video.currentTime = seconds;
}"""


Updates = dict[Any, Any]
"""This maps components to their new values. Gradio leaves the others as they are."""


class _Webcam(NamedTuple):
    session: Session
    result: WatchResult
    started: float


def _clock(seconds: float) -> str:
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes}:{tenths / 10:04.1f}"


@contextmanager
def _errors_shown(folder: Path | None = None) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        text = str(error).replace(f"{folder}/", "") if folder else str(error)
        # Gradio shows this as HTML, and it may hold a file's name.
        raise gr.Error(html.escape(text), print_exception=False) from None


class Page:
    """The components, and the handlers that fill them. One page serves every visitor."""

    def __init__(self, model: LoadedModel, folder: Path) -> None:
        self._model, self._folder = model, folder
        with gr.Blocks(title="jaxstream", analytics_enabled=False, delete_cache=(3600, 86_400)) as self.blocks:
            gr.Markdown("## jaxstream")
            with gr.Row():
                with gr.Column(scale=2):
                    self._add_inputs()
                with gr.Column(scale=3):
                    self._add_outputs()
            self._connect()

    def _add_inputs(self) -> None:
        self.query = gr.Textbox(label="Query", placeholder="What should it watch for?", max_lines=1)
        with gr.Tab("Upload"):
            # With `include_audio` off, or a `format`, Gradio would run the ffmpeg program.
            self.video = gr.Video(label="Video", sources=["upload"], include_audio=True, height=280, elem_id="video")
            self.seconds = gr.Number(30, label="Reel length in seconds")
            with gr.Row():
                self.start, self.stop = gr.Button("Watch", variant="primary"), gr.Button("Stop watching")
            self.peaks = gr.Radio([], label="Jump to a peak", elem_id="peaks")
        with gr.Tab("Webcam"):
            unmirrored = gr.WebcamOptions(mirror=False)
            self.webcam = gr.Image(
                label="Webcam", sources=["webcam"], streaming=True, webcam_options=unmirrored, elem_id="webcam"
            )
        self.status = gr.Textbox(label="Status", interactive=False)

    def _add_outputs(self) -> None:
        colours = {name: colour(name, number) for number, name in enumerate([*self._model.usage.heads, "score"])}
        if not has_highlight_score(self._model.usage):
            del colours["score"]
        self.curves = gr.LinePlot(
            x="seconds", y="value", color="curve", color_map=colours, label="Scores", elem_id="curves"
        )
        self.replies = gr.Textbox(label="Replies", lines=6, max_lines=6, interactive=False)
        self.reel = gr.Video(label="Highlight reel", interactive=False, height=220, elem_id="reel")
        self.download = gr.DownloadButton("Download the reel", interactive=False)

    def _connect(self) -> None:
        self.webcam_state = gr.State(time_to_live=600)
        hidden: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}
        watching = self.start.click(
            self._watch_upload,
            [self.video, self.query, self.seconds],
            [self.curves, self.replies, self.status, self.peaks, self.reel, self.download],
            concurrency_limit=_STREAMS_AT_ONCE,
            **hidden,
        )
        self.stop.click(lambda: "Stopped", None, self.status, cancels=[watching], **hidden)
        self.peaks.input(None, self.peaks, js=_JUMP)
        self.webcam.stream(
            self._watch_webcam,
            [self.webcam, self.query, self.webcam_state],
            [self.curves, self.replies, self.status, self.webcam_state],
            stream_every=1 / self._model.usage.fps,
            # A webcam holds its place for as long as it runs, so a limit would leave the next visitor waiting unseen.
            concurrency_limit=None,
            **hidden,
        )

    def _show(self, result: WatchResult, status: str) -> Updates:
        """The curves are thinned to the highest point of each stretch, so that no peak is lost."""
        if not result:
            return {self.curves: None, self.replies: "", self.status: status}
        starts = np.arange(0, len(result), math.ceil(len(result) / _MOST_POINTS))
        curves = {name: np.maximum.reduceat(values, starts) for name, values in result.smoothed.items()}
        table = pd.DataFrame({"seconds": result.times[starts], **curves}).melt("seconds", var_name="curve")
        replies = "\n".join(f"{_clock(reply.start)}  {reply.text}" for reply in result.replies[-_MOST_REPLIES:])
        return {self.curves: table, self.replies: replies, self.status: status}

    def _watch_upload(self, upload: str | None, query: str, seconds: float | None) -> Iterator[Updates]:
        with _errors_shown(Path(upload).parent if upload else None):
            if not upload:
                raise UserError("upload a video first")
            if not seconds or seconds <= 0:
                raise UserError("give the reel a length above 0")
            if not query or not query.strip():
                raise UserError("type a query first")
            result, shown_at = WatchResult(query, self._model.usage, Path(upload)), 0.0
            yield self._show(result, "Starting") | {
                self.peaks: gr.Radio(choices=[], value=None),
                self.reel: None,
                self.download: gr.DownloadButton(interactive=False),
            }
            try:
                with closing(frame_results(self._model, Path(upload), [query])) as frames:
                    for _, frame in frames:
                        result.add(frame)
                        if time.monotonic() - shown_at > _SECONDS_BETWEEN_UPDATES:
                            yield self._show(result, f"Watching, at {_clock(frame.time)}")
                            shown_at = time.monotonic()
            except UserError:  # A video that breaks off still gets its results up to there.
                status = f"Stopped at {_clock(result.times[-1])}" if result else "Stopped"
                yield from self._finish(result, seconds, status)
                raise
            yield from self._finish(result, seconds, f"Watched {len(result):,} frames")

    def _finish(self, result: WatchResult, seconds: float, status: str) -> Iterator[Updates]:
        updates: Updates = {}
        if result and has_highlight_score(self._model.usage):
            times, scores = result.times, result.smoothed["score"]
            best = [(f"{_clock(times[i])} ({scores[i]:.2f})", times[i]) for i in peaks(times, scores, _PEAKS)]
            yield self._show(result, "Cutting the reel") | {self.peaks: gr.Radio(choices=best)}
            reel = str(self._folder / uuid.uuid4().hex / "reel.mp4")
            result.reel(reel, seconds)
            updates = {self.reel: reel, self.download: gr.DownloadButton(value=reel, interactive=True)}
        yield self._show(result, status) | updates

    def _watch_webcam(self, rgb: np.ndarray | None, query: str, webcam: _Webcam | None) -> Updates:
        if rgb is None or not query or not query.strip():
            return {self.status: "Type a query", self.webcam_state: webcam}
        with _errors_shown():
            if webcam is None or webcam.result.query != query:
                session = Session(self._model, query)
                session.compile()
                webcam = _Webcam(session, WatchResult(query, self._model.usage), time.monotonic())
            (frame,) = webcam.session.push(rgb, time.monotonic() - webcam.started)
        webcam.result.add(frame)
        return self._show(webcam.result, f"Watching, at {_clock(frame.time)}") | {self.webcam_state: webcam}


def launch(model: LoadedModel, folder: Path, host: str, port: int) -> gr.Blocks:
    """Starts the server and returns. `folder` must be Gradio's own."""
    page = Page(model, folder).blocks
    page.launch(
        server_name=host,
        server_port=port,
        # These are named so that no environment variable can turn them on.
        share=False,
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
        theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
        footer_links=[],
        quiet=True,
        prevent_thread_lock=True,
    )
    return page
