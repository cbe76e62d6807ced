"""Score each frame of a file, camera or stream against a query, and reply as it plays. Writes JSON Lines."""

import argparse
import json
import os
import re
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO, Any

from jaxstream import cli, console
from jaxstream.data.annotations.schema import parse_time
from jaxstream.errors import UserError, counted, option
from jaxstream.files import is_plot, is_scores, local_path, writable
from jaxstream.inference.settings import WatchSettings, check_queries, check_reel, describe


def watch(
    model: str | os.PathLike,
    video: str | os.PathLike,
    *queries: str,
    settings: WatchSettings | None = None,
    messages: Sequence[tuple[float, str]] = (),
    out: str | Path | None = None,
    plot: str | Path | None = None,
    reel: str | Path | None = None,
    reel_seconds: float = 30,
    reconnect_seconds: float = 60,
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Watches as the command does. For the scores as values, use `jaxstream.load(model).watch(video, query)`."""
    from jaxstream.data.video.reel import is_reel
    from jaxstream.inference.loading import LoadedModel
    from jaxstream.inference.results import Thumbnails, WatchResult
    from jaxstream.inference.watching import frame_results, note_late_messages, open_to_watch, open_video

    # All that could fail only after hours of watching is checked before the model's weights are read.
    check_queries(queries)
    file, settings = open_video(video), WatchSettings.from_options(options, settings)
    plots = [writable(path, "plot", is_plot, overwrite, ".png", file) for path in _numbered(plot, len(queries))]
    reels = [writable(path, "reel", is_reel, overwrite, ".mp4", file) for path in _numbered(reel, len(queries))]
    lines = writable(out, "out", is_scores, overwrite, video=file) if out else None
    if lines and os.path.realpath(lines) in map(os.path.realpath, plots + reels):
        raise UserError(f"{option('out', lines)} would overwrite the plot or the reel")
    source = open_to_watch(model, settings)
    usage = settings.applied_to(source.usage)
    if reel:
        check_reel(usage, reel_seconds, is_live=file is None)
    console.say(*describe(usage, settings))

    loaded, thumbnails = LoadedModel.load(source, settings), Thumbnails() if plot else None
    # An endless stream that gets neither a plot nor a reel keeps nothing in memory.
    results = [WatchResult(query, usage, file, thumbnails) for query in queries] if plot or reel else []
    frames = frame_results(loaded, file or str(video), queries, messages, thumbnails, reconnect_seconds)
    with closing(frames):
        reached, stop = _write_lines(frames, queries, results, lines)
    note_late_messages(messages, reached)
    for number, result in enumerate(results):
        if result and plot:
            console.say(f"Wrote {result.plot(plots[number], overwrite=overwrite)}")
        if result and reel:
            console.say(
                f"Wrote {reels[number]} ({result.reel(reels[number], reel_seconds, overwrite=overwrite):.1f} s)"
            )
    if stop:
        raise stop


def _numbered(place: str | Path | None, queries: int) -> list[Path]:
    """Several queries get a numbered file each."""
    if not place:
        return []
    path = local_path(place)
    return [path.with_stem(f"{path.stem}-{n + 1}") for n in range(queries)] if queries > 1 and path.name else [path]


def _write_lines(
    frames: Iterable[tuple[int, Any]], queries: Sequence[str], results: Sequence[Any], path: Path | None
) -> tuple[float, BaseException | None]:
    """Writes a line for each frame as it comes. Gives the time reached, and any error or Ctrl-C that stopped it."""
    count, reached, started = 0, 0.0, time.monotonic()
    stop: BaseException | None = None
    with ExitStack() as stack:
        bar = stack.enter_context(console.progress(unit=" frames", leave=False)) if path else None
        file: IO[str] | None = None
        try:
            for number, frame in frames:
                # The file is opened late, so that a refused query or video leaves an earlier one as it is.
                file = file or (stack.enter_context(path.open("w")) if path else sys.stdout)
                if results:
                    results[number].add(frame)
                if number == 0:
                    count, reached = count + 1, frame.time
                    if bar is not None:
                        bar.update()
                named = {"query": queries[number]} if len(queries) > 1 else {}
                file.write(json.dumps(named | frame.record()) + "\n")
                file.flush()
        except (UserError, KeyboardInterrupt) as error:
            stop = error
    if count:
        took = f"{counted(count, 'frame')} in {time.monotonic() - started:.1f} s"
        console.say(f"Stopped at {reached:.1f} s of the video, after {took}." if stop else f"Watched {took}.")
    return reached, stop


def _message(text: str) -> tuple[float, str]:
    """The time runs up to the last colon that follows a number, so `1:05:text` is at 65 s."""
    found = re.fullmatch(r"([^:]*(?::\d[\d.,]*)*):(.*)", text, re.DOTALL)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not TIME:TEXT")
    try:
        return parse_time(found[1]), found[2]
    except ValueError as error:
        advice = "; put a space before a text that starts with a number and a colon" if ":" in found[1] else ""
        raise argparse.ArgumentTypeError(f"in {text!r}, the time {found[1]!r} {error}{advice}") from None


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="jaxstream watch", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help=cli.MODEL_HELP)
    add("video", metavar="VIDEO", help="a file, a stream's URL, or a camera as camera:0")
    add("--query", action="append", required=True, metavar="TEXT", help="what to watch for; may be repeated")
    add("--say", action="append", default=[], type=_message, metavar="TIME:TEXT", help="a later message, at 65 or 1:05")
    add("--out", type=Path, metavar="FILE.jsonl", help="where the lines go (default: standard output)")
    add("--plot", type=Path, metavar="FILE.png", help="draw the scores over thumbnails")
    add("--reel", type=Path, metavar="FILE.mp4", help="cut the highlights, with their sound")
    add("--reel-seconds", type=float, default=30, metavar="N", help="the reel's length (default: 30)")
    add("--reconnect-seconds", type=float, default=60, metavar="N", help="wait for a lost stream (default: 60)")
    add("--overwrite", action="store_true", help="let those outputs replace files that watch did not write")
    read_settings = cli.add_settings(parser, WatchSettings, "watching")
    options = parser.parse_args(argv)
    passed_on = ("out", "plot", "reel", "reel_seconds", "reconnect_seconds", "overwrite")

    def command() -> None:
        given = {name: getattr(options, name) for name in passed_on}
        settings = WatchSettings.from_options(read_settings(options))
        watch(options.model, options.video, *options.query, settings=settings, messages=options.say, **given)

    cli.run(command)


if __name__ == "__main__":
    main()
