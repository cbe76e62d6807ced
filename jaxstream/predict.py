"""Watch every video of a data set, in batches over all devices and hosts. Run it again to resume."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from jaxstream import cli, console
from jaxstream.config import Cluster, validated
from jaxstream.data.example import DegradationKind
from jaxstream.errors import UserError, suggestion
from jaxstream.files import local_path
from jaxstream.inference.settings import WatchSettings

SOME_FAILED = 3
"""The exit status of a run that reached its end with failed items."""


def predict(
    model: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    settings: WatchSettings | None = None,
    videos: str | Path | None = None,
    split: Literal["train", "val", "test"] | None = None,
    degrade: DegradationKind | None = None,
    max_frames: int | None = None,
    batch_size: int | None = None,
    devices: int | None = None,
    cluster: Cluster | None = None,
) -> dict[str, Any]:
    """Predicts as the command does, and returns the summary. Failed items are in it, and raise nothing."""
    from jaxstream.data.annotations import read_items

    for option, count in {"--max-frames": max_frames, "--batch-size": batch_size, "--devices": devices}.items():
        if count is not None and count < 1:
            raise UserError(f"{option} {count}: give 1 or more")
    if degrade and degrade not in get_args(DegradationKind):
        raise UserError(f"--degrade {degrade}: {suggestion(degrade, get_args(DegradationKind))}")
    if (folder := local_path(out)).is_file():
        raise UserError(f"--out {out}: is a file; give a folder")
    items = read_items(Path(data), Path(videos) if videos else None, split=split)

    from jaxstream import runtime
    from jaxstream.evaluation.predicting import PredictionJob, run

    runtime.start(cluster)
    console.say(*items.notes)
    request = PredictionJob(str(model), str(data), items.items, settings or WatchSettings(), degrade, max_frames)
    return run(request, folder, batch_size, devices)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="jaxstream predict", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help=cli.MODEL_HELP)
    add("data", metavar="DATA", help="a file in the plain format, a release, or a JSON list of data sets")
    add("--out", required=True, metavar="DIR", help="the folder for the predictions and their summary")
    add("--videos", metavar="DIR", help="the folder of videos (default: that of DATA)")
    add("--split", choices=("train", "val", "test"), help="of a file with several (default: test, or val)")
    add("--degrade", choices=get_args(DegradationKind), help="spoil every frame in this way")
    add("--max-frames", type=int, metavar="N", help="of each video (default: the benchmark's limit, or all)")
    add("--batch-size", type=int, metavar="N", help="items at once on a device (default: to suit the data)")
    add("--devices", type=int, metavar="N", help="the most to use on each host (default: all)")
    read_settings = cli.add_settings(parser, WatchSettings, "watching")
    read_cluster = cli.add_settings(parser, Cluster, "several hosts, as for train; all must share DIR", "cluster")
    options = parser.parse_args(argv)
    passed_on = ("model", "data", "out", "videos", "split", "degrade", "max_frames", "batch_size", "devices")

    def command() -> int:
        given = {name: getattr(options, name) for name in passed_on}
        cluster = validated(Cluster, read_cluster(options), "an option", "--cluster.{}".format)
        summary = predict(settings=WatchSettings.from_options(read_settings(options)), cluster=cluster, **given)
        return SOME_FAILED if summary["failures"] else 0

    cli.run(command)


if __name__ == "__main__":
    main()
