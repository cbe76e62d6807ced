"""The web page. Visitors share the weights; each stream has its own cache, result and reel."""

import html
import math
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gradio as gr
import numpy as np
import pandas as pd

from jaxstream.errors import UserError
from jaxstream.inference.loading import LoadedModel
from jaxstream.inference.moments import peaks
from jaxstream.inference.plots import colour
from jaxstream.inference.policy import has_highlight_score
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


@dataclass
class _Camera:
    """One visitor's webcam."""

    session: Session
    result: WatchResult
    query: str
    started: float


def _clock(seconds: float) -> str:
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes}:{tenths / 10:04.1f}"


def _shown(result: WatchResult) -> tuple[pd.DataFrame, str]:
    """The curves, thinned to the highest of each stretch so that no peak is lost, and the replies."""
    times = result.times
    starts = np.arange(0, len(times), math.ceil(len(times) / _MOST_POINTS))
    curves = {name: np.maximum.reduceat(values, starts) for name, values in result.smoothed.items()}
    table = pd.DataFrame({"seconds": times[starts], **curves}).melt("seconds", var_name="curve")
    return table, "\n".join(f"{_clock(reply.start)}  {reply.text}" for reply in result.replies[-_MOST_REPLIES:])


@contextmanager
def _errors_shown(folder: Path | None = None) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        text = str(error).replace(f"{folder}/", "") if folder else str(error)
        # Gradio shows this as HTML, and it may hold a file's name.
        raise gr.Error(html.escape(text), print_exception=False) from None


def _checked(query: str | None) -> str:
    if not query or not query.strip():
        raise UserError("type a query first")
    return query


def _watch_upload(
    model: LoadedModel, folder: Path, upload: str | None, query: str, seconds: float | None
) -> Iterator[tuple[Any, ...]]:
    """Gives the curves, replies, status, peaks, reel and download button, again and again as they grow."""
    with _errors_shown(Path(upload).parent if upload else None):
        if not upload or not seconds or seconds <= 0:
            raise UserError("give the reel a length above 0" if upload else "upload a video first")
        yield (None, "", "Starting", gr.Radio(choices=[], value=None), None, gr.DownloadButton(interactive=False))
        result, shown_at, stop = WatchResult(_checked(query), model.usage, Path(upload)), 0.0, None
        try:
            with closing(frame_results(model, Path(upload), [query])) as frames:
                for _, frame in frames:
                    result.add(frame)
                    if time.monotonic() - shown_at > _SECONDS_BETWEEN_UPDATES:
                        yield *_shown(result), f"Watching, at {_clock(frame.time)}", *[gr.skip()] * 3
                        shown_at = time.monotonic()
        except UserError as error:
            stop = error
        if result:
            times = result.times
            status = f"Stopped at {_clock(times[-1])}" if stop else f"Watched {len(times):,} frames"
            found: list[Any] = [gr.skip()] * 3
            if has_highlight_score(model.usage):
                scores, reel = result.smoothed["score"], folder / uuid.uuid4().hex / "reel.mp4"
                best = [(f"{_clock(times[i])} ({scores[i]:.2f})", times[i]) for i in peaks(times, scores, _PEAKS)]
                yield *_shown(result), "Cutting the reel", gr.Radio(choices=best), *found[1:]
                result.reel(reel, seconds)
                found[1:] = str(reel), gr.DownloadButton(value=str(reel), interactive=True)
            yield *_shown(result), status, *found
        else:
            yield None, "", "Stopped", *[gr.skip()] * 3
        if stop:
            raise stop


def _watch_camera(model: LoadedModel, rgb: np.ndarray | None, query: str, camera: _Camera | None) -> Any:
    if rgb is None or not query or not query.strip():
        return gr.skip(), gr.skip(), "Type a query", camera
    with _errors_shown():
        if camera is None or camera.query != query:
            session = Session(model, query)
            session.compile()
            camera = _Camera(session, WatchResult(query, model.usage), query, time.monotonic())
        (frame,) = camera.session.push(rgb, time.monotonic() - camera.started)
    camera.result.add(frame)
    return *_shown(camera.result), f"Watching, at {_clock(frame.time)}", camera


def _build(model: LoadedModel, folder: Path) -> gr.Blocks:
    def watch_upload(upload: str | None, query: str, seconds: float | None) -> Iterator[tuple[Any, ...]]:
        yield from _watch_upload(model, folder, upload, query, seconds)

    def watch_camera(rgb: np.ndarray | None, query: str, camera: _Camera | None) -> Any:
        return _watch_camera(model, rgb, query, camera)

    names = [*model.usage.heads, *["score"] * has_highlight_score(model.usage)]
    with gr.Blocks(title="jaxstream", analytics_enabled=False, delete_cache=(3600, 86_400)) as page:
        gr.Markdown("## jaxstream")
        with gr.Row():
            with gr.Column(scale=2):
                query = gr.Textbox(label="Query", placeholder="What should it watch for?", max_lines=1)
                with gr.Tab("Upload"):
                    # With `include_audio` off, or a `format`, Gradio would run the ffmpeg program.
                    video = gr.Video(label="Video", sources=["upload"], include_audio=True, height=280, elem_id="video")
                    seconds = gr.Number(30, label="Reel length in seconds")
                    with gr.Row():
                        start, stop = gr.Button("Watch", variant="primary"), gr.Button("Stop watching")
                    jumps = gr.Radio([], label="Jump to a peak", elem_id="peaks")
                with gr.Tab("Webcam"):
                    webcam = gr.Image(
                        label="Webcam",
                        sources=["webcam"],
                        streaming=True,
                        webcam_options=gr.WebcamOptions(mirror=False),
                        elem_id="webcam",
                    )
                status = gr.Textbox(label="Status", interactive=False)
            with gr.Column(scale=3):
                colours = {name: colour(name, number) for number, name in enumerate(names)}
                curves = gr.LinePlot(
                    x="seconds", y="value", color="curve", color_map=colours, label="Scores", elem_id="curves"
                )
                replies = gr.Textbox(label="Replies", lines=6, max_lines=6, interactive=False)
                reel = gr.Video(label="Highlight reel", interactive=False, height=220, elem_id="reel")
                download = gr.DownloadButton("Download the reel", interactive=False)
        camera = gr.State(time_to_live=600)
        shared: dict[str, Any] = {
            "concurrency_limit": _STREAMS_AT_ONCE,
            "show_progress": "hidden",
            "api_visibility": "private",
        }
        outputs = [curves, replies, status]
        watching = start.click(watch_upload, [video, query, seconds], [*outputs, jumps, reel, download], **shared)
        stop.click(lambda: "Stopped", None, status, cancels=[watching], **shared)
        jumps.input(None, jumps, js=_JUMP)
        webcam.stream(
            watch_camera,
            [webcam, query, camera],
            [*outputs, camera],
            stream_every=1 / model.usage.fps,
            # A webcam holds its place for as long as it runs, so a limit would leave the next visitor waiting unseen.
            **shared | {"concurrency_limit": None},
        )
    return page


def launch(model: LoadedModel, folder: Path, host: str, port: int) -> gr.Blocks:
    """Starts the server and returns. `folder` must be Gradio's own."""
    page = _build(model, folder)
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
