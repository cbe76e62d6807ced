"""`jaxstream NAME ...` runs `python -m jaxstream.NAME ...`."""

import argparse
import importlib
import sys

from jaxstream import __version__

COMMANDS = {
    "train": "train a model, or resume its run",
    "convert": "convert weights from and to Hugging Face's formats",
    "watch": "score a video against a query, and reply as it plays",
    "serve": "watch videos in a web page",
    "predict": "watch every video of a data set",
    "evaluate": "score predictions on a benchmark",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="jaxstream", description="Streaming video-language models in JAX.")
    parser.add_argument("--version", action="version", version=f"jaxstream {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(sys.argv[1:2]).command
    importlib.import_module(f"jaxstream.{command}").main(sys.argv[2:])


if __name__ == "__main__":
    main()
