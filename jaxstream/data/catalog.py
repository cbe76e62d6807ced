"""What each video file is, probed in parallel and remembered between runs."""

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from jaxstream import console
from jaxstream.data.video import probe
from jaxstream.data.video.container import VideoError
from jaxstream.errors import UserError, listing
from jaxstream.files import cache_home, replacing

CACHE_VERSION = 1
"""Raise it when the stored form changes, or when a probe would give another answer."""

RETRY_SECONDS = 0.2
THREADS = min(16, 2 * (os.cpu_count() or 1))


class Video(NamedTuple):
    """A readable file, in plain values that JSON holds exactly."""

    numerator: int
    denominator: int
    width: int
    height: int
    size: int
    """Bytes, or 0 for a folder of images. That is probed at one image a second, whatever its rate."""

    @property
    def duration(self) -> Fraction:
        return Fraction(self.numerator, self.denominator)

    def __str__(self) -> str:
        return f"{float(self.duration):g} s, {self.width}x{self.height}, {self.size:,} bytes"


Finding = Video | str
"""A video, or the reason that there is none."""

_CACHE = TypeAdapter(dict[str, tuple[int, Video]])
"""By name within a folder: the time of the file's last change, and what it then was."""


def survey(root: Path, names: Iterable[str], pinned: Mapping[str, Any]) -> dict[str, Finding]:
    """The finding for each name under `root`. One in `pinned`, from an earlier start of the run, stands."""
    names = list(dict.fromkeys(names))
    earlier = {name: _restored(pinned[name]) for name in names if name in pinned}
    found = _look(root, [name for name in names if not isinstance(earlier.get(name), str)])
    replaced = [
        f"{root / name}: was {before}; is {found[name]}"
        for name, before in earlier.items()
        if isinstance(found.get(name), Video) and found[name] != before
    ]
    if replaced:
        title = "These videos have changed since the run began. Put them back, or start a new run_dir:"
        raise UserError(listing(title, replaced))
    found |= earlier
    return {name: found[name] for name in names}


def stored(findings: Mapping[str, Finding]) -> dict[str, Any]:
    """Findings in the form that `survey` takes as `pinned`, which JSON leaves as it is."""
    return {name: found if isinstance(found, str) else list(found) for name, found in findings.items()}


def _restored(value: Any) -> Finding:
    return value if isinstance(value, str) else Video(*value)


def _look(root: Path, names: Sequence[str]) -> dict[str, Finding]:
    cache_path = _cache_path(root)
    cache = _read_cache(cache_path)
    found: dict[str, Finding] = {}
    unknown: dict[str, os.stat_result] = {}
    for name, status in zip(names, _statuses(root, names), strict=True):
        if isinstance(status, str):
            found[name] = status
        elif name in cache and (cache[name][0], cache[name][1].size) == (status.st_mtime_ns, _size(status)):
            found[name] = cache[name][1]
        else:
            unknown[name] = status
    fresh: dict[str, tuple[int, Video]] = {}
    try:
        for name, finding in _probe_all(root, unknown):
            found[name] = finding
            # Failures are not remembered: their cause may be the storage, not the file.
            if isinstance(finding, Video):
                fresh[name] = (unknown[name].st_mtime_ns, finding)
    finally:
        # Also after an interrupt, as a first pass over a large set is long.
        if fresh:
            _add_to_cache(cache_path, fresh)
    return found


def _statuses(root: Path, names: Sequence[str]) -> list[os.stat_result | str]:
    def status(name: str) -> os.stat_result | str:
        try:
            result = os.stat(os.path.join(root, name))  # noqa: PTH116, PTH118 - Path doubles the time
        except (FileNotFoundError, NotADirectoryError):
            return "absent"
        except OSError as error:
            return f"broken: {error.strerror}"
        except UnicodeEncodeError as error:
            return f"broken: its name is not {error.encoding}, which this system's locale asks for"
        return result if result.st_size or stat.S_ISDIR(result.st_mode) else "empty"

    # Threads hide the latency of network storage; batches keep their own cost small.
    batches = [names[first : first + 512] for first in range(0, len(names), 512)]
    with ThreadPoolExecutor(THREADS) as pool:
        return [result for batch in pool.map(lambda part: [*map(status, part)], batches) for result in batch]


def _size(status: os.stat_result) -> int:
    return 0 if stat.S_ISDIR(status.st_mode) else status.st_size


def _probe_all(root: Path, files: Mapping[str, os.stat_result]) -> Iterable[tuple[str, Finding]]:
    def attempt(name: str) -> tuple[str, Finding]:
        path, size = root / name, _size(files[name])
        try:
            info = probe(path) if size else probe(path, Fraction(1))
        except VideoError as error:
            return name, "broken: " + str(error).replace(f"{path}: ", "").replace(str(path), name)
        numerator, denominator = info.duration.as_integer_ratio()
        return name, Video(numerator, denominator, info.width, info.height, size)

    pool = ThreadPoolExecutor(THREADS)
    try:
        failed = []
        results = pool.map(attempt, files)
        for name, finding in console.progress(
            results, desc=f"Probing {root}", total=len(files), leave=False, unit="video", delay=1
        ):
            if isinstance(finding, str):
                failed.append(name)
            else:
                yield name, finding
        if failed:
            time.sleep(RETRY_SECONDS)
            yield from pool.map(attempt, failed)
    finally:
        pool.shutdown(cancel_futures=True)


def _cache_path(root: Path) -> Path:
    key = hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:32]
    return cache_home() / f"probes-v{CACHE_VERSION}" / f"{key}.json"


def _read_cache(path: Path) -> dict[str, tuple[int, Video]]:
    try:
        return _CACHE.validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return {}


def _add_to_cache(path: Path, fresh: dict[str, tuple[int, Video]]) -> None:
    """Two writers at once may lose some entries, and a read-only cache all. That costs only probes."""
    with contextlib.suppress(OSError), replacing(path) as file:
        file.write(_CACHE.dump_json(_read_cache(path) | fresh))
