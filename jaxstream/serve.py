"""Watch uploaded videos or a webcam in a web page on this machine."""

import argparse
import importlib.util
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxstream import cli, console
from jaxstream.errors import UserError, option
from jaxstream.inference.settings import WatchSettings, describe

HOST = "127.0.0.1"


def serve(model: str | os.PathLike, settings: WatchSettings | None = None, port: int = 7860, **options: Any) -> None:
    """Serves until it is interrupted, and then deletes all uploads and results. Port 0 is any free one."""
    if importlib.util.find_spec("gradio") is None:
        raise UserError("the page needs Gradio: in the checkout, run pip install '.[serve]'")
    try:
        with socket.create_server((HOST, port)) as trial:
            port = trial.getsockname()[1]
    except (OSError, OverflowError) as error:
        raise UserError(f"{option('port', port)} cannot be used: {error}") from None

    from jaxstream.inference.loading import LoadedModel
    from jaxstream.inference.watching import open_to_watch

    settings = WatchSettings.from_options(options, settings)
    loaded = LoadedModel.load(open_to_watch(model, settings), settings)
    console.say(*describe(loaded.usage, settings))
    with tempfile.TemporaryDirectory(prefix="jaxstream-page-") as folder:
        # Gradio serves every file in its folder, so it gets one of its own, and no other.
        os.environ.update(GRADIO_TEMP_DIR=folder, GRADIO_ALLOWED_PATHS="", GRADIO_ANALYTICS_ENABLED="False")
        from jaxstream.server.page import launch

        page = launch(loaded, Path(folder), HOST, port)
        try:
            console.say(f"Open http://{HOST}:{port}")
            threading.Event().wait()
        finally:
            page.close(verbose=False)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="jaxstream serve", description=__doc__)
    parser.add_argument("model", metavar="MODEL", help=cli.MODEL_HELP)
    read_settings = cli.add_settings(parser, WatchSettings, "watching")
    parser.add_argument("--port", type=int, default=7860, metavar="N", help="0 for any free one (default: 7860)")
    options = parser.parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that uploads are deleted then too
    cli.run(lambda: serve(options.model, WatchSettings.from_options(read_settings(options)), options.port))


if __name__ == "__main__":
    main()
