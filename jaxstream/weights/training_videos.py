"""Which videos a model was trained on, so that an evaluation on them can say so. Imports no JAX.

A video is known by a digest of its file's name and size, which needs no read and shows no name.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

import xxhash

from jaxstream.data.corpus import VIDEOS_FORMAT
from jaxstream.files import read_versioned, write_json
from jaxstream.weights.upgrade import PROBES

FORMAT = 1
FILE = "training-videos.json"


def _digest(name: str, size: int) -> str:
    return xxhash.xxh3_64_hexdigest(ascii((PurePath(name).name, size)).encode())


def of_file(path: Path) -> str:
    """A folder of images has size 0, as it does in a probe."""
    return _digest(path.name, path.stat().st_size if path.is_file() else 0)


def of_probes(probes: Mapping[str, Mapping[str, Any]], names: Iterable[tuple[str, str]]) -> set[str]:
    """`probes` are what a run found in each data set's videos, and each of `names` is a data set and a video."""
    found = ((name, probes[dataset][name]) for dataset, name in names)
    return {_digest(name, probe[-1]) for name, probe in found if not isinstance(probe, str)}


def read(folder: Path | None) -> set[str]:
    """A run of format 1 has only its probes, which also cover the share that it held out for validation."""
    if folder and (folder / FILE).exists():
        return set(read_versioned(folder / FILE, FORMAT).get("videos", ()))
    if folder and (folder / PROBES).exists():
        probes = read_versioned(folder / PROBES, VIDEOS_FORMAT).get("train", {})
        return of_probes(probes, ((dataset, name) for dataset in probes for name in probes[dataset]))
    return set()


def write(folder: Path, videos: set[str]) -> None:
    if videos:
        write_json(folder / FILE, {"format": FORMAT, "videos": sorted(videos)})
