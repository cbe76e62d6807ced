"""Watch every video of a data set, in batches over all devices and hosts. Run it again to resume."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from jaxstream import cli, console
from jaxstream.config import Cluster, validated
from jaxstream.data.example import DegradationKind
from jaxstream.errors import UserError, option, suggestion
from jaxstream.files import local_path
from jaxstream.inference.settings import WatchSettings

SOME_FAILED = 3
"""The exit status of a run that reached its end with failed items."""


def predict(
    model: str | os.PathLike,
    data: str | os.PathLike,
    out: str | os.PathLike,
    *,
    settings: WatchSettings | None = None,
    videos: str | os.PathLike | None = None,
    split: Literal["train", "val", "test"] | None = None,
    degrade: DegradationKind | None = None,
    max_frames: int | None = None,
    batch_size: int | None = None,
    devices: int | None = None,
    cluster: Cluster | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Predicts as the command does, and returns the summary. Failed items are in it, and raise nothing.

    Further keywords are the options of `watch`. They take the place of those in `settings`.
    """
    from jaxstream.data.annotations import read_items

    settings = WatchSettings.from_options(options, settings)
    for name, count in {"max_frames": max_frames, "batch_size": batch_size, "devices": devices}.items():
        if count is not None and count < 1:
            raise UserError(f"{option(name, count)}: give 1 or more")
    if degrade and degrade not in get_args(DegradationKind):
        raise UserError(f"{option('degrade', degrade)}: {suggestion(degrade, get_args(DegradationKind))}")
    if (folder := local_path(os.fspath(out))).is_file():
        raise UserError(f"{option('out', out)}: is a file; give a folder")
    annotations = read_items(Path(data), Path(videos) if videos else None, split=split)

    from jaxstream import runtime
    from jaxstream.evaluation.predicting import predict_items

    runtime.start(cluster)
    console.say(*annotations.notes)
    model, data = os.fspath(model), os.fspath(data)
    return predict_items(model, data, annotations.items, folder, settings, degrade, max_frames, batch_size, devices)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="jaxstream predict", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help=cli.MODEL_HELP)
    add("data", metavar="DATA", help="a file in the plain format, a release, or a JSON list of data sets")
    add("--out", required=True, metavar="DIR", help="the folder for the predictions and their summary")
    add("--videos", metavar="DIR", help="the folder of videos (default: that of DATA)")
    add("--split", choices=("train", "val", "test"), help="which split to read (default: test, or else val)")
    add("--degrade", choices=get_args(DegradationKind), help="degrade every frame in this way")
    add("--max-frames", type=int, metavar="N", help="frames per video (default: the release's limit, or all)")
    add("--batch-size", type=int, metavar="N", help="items at once on a device (default: to suit the data)")
    add("--devices", type=int, metavar="N", help="the most devices to use on each host (default: all)")
    read_settings = cli.add_settings(parser, WatchSettings, "watching")
    read_cluster = cli.add_settings(parser, Cluster, "several hosts, as for train; all must share DIR", "cluster")
    options = parser.parse_args(argv)
    passed_on = ("model", "data", "out", "videos", "split", "degrade", "max_frames", "batch_size", "devices")

    def command() -> int:
        given = {name: getattr(options, name) for name in passed_on}
        cluster = validated(Cluster, read_cluster(options), "an option", "--cluster.{}".format)
        summary = predict(cluster=cluster, **given, **read_settings(options))
        return SOME_FAILED if summary["failures"] else 0

    cli.run(command)


if __name__ == "__main__":
    main()
