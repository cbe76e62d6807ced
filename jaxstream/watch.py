"""Score each frame of a file, camera or stream against a query, and reply as it plays. Writes JSON Lines."""

import argparse
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from jaxstream import cli, console
from jaxstream.data.annotations.times import parse_time
from jaxstream.errors import UserError
from jaxstream.files import local_path
from jaxstream.inference.settings import WatchSettings, add_arguments, from_arguments
from jaxstream.outputs import check_ours, for_queries, is_plot, is_scores


def watch(
    model: str | Path,
    video: str | Path,
    *queries: str,
    settings: WatchSettings | None = None,
    messages: Sequence[tuple[float, str]] = (),
    out: str | Path | None = None,
    plot: str | Path | None = None,
    reel: str | Path | None = None,
    reel_seconds: float = 30,
    reconnect_seconds: float = 60,
    overwrite: bool = False,
) -> None:
    """Watches as the command does. For the scores as values, use `jaxstream.inference.session.Session`."""
    from jaxstream.data.video.container import Container
    from jaxstream.data.video.live import LiveSource, is_live

    live = is_live(str(video))
    if not queries or not all(query.strip() for query in queries):
        raise UserError("give a query that is not empty")
    if not 0 < reel_seconds < math.inf:
        raise UserError(f"--reel-seconds {reel_seconds:g}: give a length above 0")
    if live and reel:
        raise UserError("--reel needs a file: a live source is not recorded")
    if not live:
        Container(Path(video)).close()  # A bad file is refused before a large model is read.
    lines, picture, cut = (local_path(place) if place else None for place in (out, plot, reel))
    _check_outputs(Path(video), {"--out": lines, "--plot": picture, "--reel": cut})
    if not overwrite:
        _check_only_ours_is_replaced(lines, picture, cut, len(queries))

    from jaxstream.inference.watching import Outputs, load_to_watch, watch_to_end

    loaded = load_to_watch(model, settings, for_reel=bool(reel))
    source = LiveSource(str(video), loaded.usage.frame_rate, reconnect_seconds, console.say) if live else Path(video)
    watch_to_end(loaded, source, queries, messages, Outputs(lines, picture, cut, reel_seconds))


def _check_outputs(video: Path, outputs: dict[str, Path | None]) -> None:
    """What would otherwise fail, or destroy a file, only after hours of watching."""
    taken = {os.path.realpath(video): "the video"}
    for option, path in outputs.items():
        if path is None:
            continue
        suffix = {"--plot": ".png", "--reel": ".mp4"}.get(option)
        if (owner := taken.setdefault(os.path.realpath(path), option)) != option:
            raise UserError(f"{option} {path} would overwrite {owner}")
        if suffix and path.suffix.lower() != suffix:
            raise UserError(f"{option} {path}: the name must end in {suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UserError(f"{option} {path}: {'is a folder' if path.is_dir() else 'cannot be written'}")


def _check_only_ours_is_replaced(lines: Path | None, plot: Path | None, reel: Path | None, queries: int) -> None:
    from jaxstream.data.video.reel import is_reel

    if lines:
        check_ours(lines, "--out", is_scores)
    for option, path, is_ours in (("--plot", plot, is_plot), ("--reel", reel, is_reel)):
        for each in for_queries(path, queries) if path else ():
            check_ours(each, option, is_ours)


def _message(text: str) -> tuple[float, str]:
    """The time runs up to the last colon that follows a number, so `1:05:text` is at 65 s."""
    found = re.fullmatch(r"([^:]*(?::\d[\d.,]*)*):(.*)", text, re.DOTALL)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not TIME:TEXT")
    try:
        return parse_time(found[1]), found[2]
    except ValueError as error:
        advice = "; put a space before a text that starts with a number and a colon" * (":" in found[1])
        raise argparse.ArgumentTypeError(f"in {text!r}, the time {found[1]!r} {error}{advice}") from None


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="jaxstream watch", description=__doc__)
    add_arguments(parser)
    add = parser.add_argument
    add("video", metavar="VIDEO", help="a file, a stream's URL, or a camera as camera:0")
    add("--query", action="append", required=True, metavar="TEXT", help="what to watch for; may be repeated")
    add("--say", action="append", default=[], type=_message, metavar="TIME:TEXT", help="a later message, at 65 or 1:05")
    add("--out", type=Path, metavar="FILE.jsonl", help="where the lines go (default: standard output)")
    add("--plot", type=Path, metavar="FILE.png", help="draw the scores over thumbnails")
    add("--reel", type=Path, metavar="FILE.mp4", help="cut the highlights, with their sound")
    add("--reel-seconds", type=float, default=30, metavar="N", help="the reel's length (default: 30)")
    add("--reconnect-seconds", type=float, default=60, metavar="N", help="wait for a lost stream (default: 60)")
    add("--overwrite", action="store_true", help="let those outputs replace files that watch did not write")
    options = parser.parse_args(argv)
    passed_on = ("out", "plot", "reel", "reel_seconds", "reconnect_seconds", "overwrite")
    cli.run(
        lambda: watch(
            options.model,
            options.video,
            *options.query,
            settings=from_arguments(options),
            messages=options.say,
            **{name: getattr(options, name) for name in passed_on},
        )
    )


if __name__ == "__main__":
    main()
