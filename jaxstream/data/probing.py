"""Probes the duration and size of each video in parallel, and caches the results between runs."""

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


class ProbedVideo(NamedTuple):
    """A readable video, in plain values that JSON holds exactly."""

    numerator: int
    denominator: int
    width: int
    height: int
    size: int
    """The file's bytes. It is 0 for a folder of images, which is probed at one image a second whatever its rate."""
    stretch: float | None = None
    """This is `VideoInfo.stretch`. Stored probes may lack it, and are made again only for a model that needs it."""

    @property
    def identity(self) -> tuple[int, ...]:
        """A video counts as unchanged while these are."""
        return self.numerator, self.denominator, self.width, self.height, self.size

    @property
    def aspect(self) -> float:
        return self.width / self.height * (self.stretch or 1)

    @property
    def duration(self) -> Fraction:
        return Fraction(self.numerator, self.denominator)

    def __str__(self) -> str:
        return f"{float(self.duration):g} s, {self.width}x{self.height}, {self.size:,} bytes"


ProbeResult = ProbedVideo | str
"""A video, or the reason that it cannot be used."""

_CACHE = TypeAdapter(dict[str, tuple[int, ProbedVideo]])
"""Maps each name in a folder to the file's modification time and to what the probe found then."""


def probe_videos(
    root: Path, names: Iterable[str], pinned: Mapping[str, Any], need_stretch: bool = False
) -> dict[str, ProbeResult]:
    """Probes each name under `root`. The results in `pinned`, from an earlier start of the run, take precedence."""
    names = list(dict.fromkeys(names))
    results = _cached_or_probed(root, [name for name in names if not isinstance(pinned.get(name), str)], need_stretch)
    replaced = []
    for name in filter(pinned.__contains__, names):
        before = pinned[name] if isinstance(pinned[name], str) else ProbedVideo(*pinned[name])
        now = results.get(name)
        if isinstance(now, ProbedVideo) and isinstance(before, ProbedVideo) and now.identity != before.identity:
            replaced.append(f"{root / name}: was {before}; is {now}")
        results[name] = before
    if replaced:
        title = "These videos have changed since the run began. Put them back, or start a new run_dir:"
        raise UserError(listing(title, replaced))
    return {name: results[name] for name in names}


def to_json(results: Mapping[str, ProbeResult]) -> dict[str, Any]:
    """Returns the results in the form that `probe_videos` takes as `pinned`."""
    return {name: found if isinstance(found, str) else list(found) for name, found in results.items()}


def _cached_or_probed(root: Path, names: Sequence[str], need_stretch: bool) -> dict[str, ProbeResult]:
    """Takes each result from the cache if its file is unchanged, and probes the rest."""
    key = hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:32]
    cache_path = cache_home() / f"probes-v{CACHE_VERSION}" / f"{key}.json"
    cache = {name: entry for name, entry in _read_cache(cache_path).items() if entry[1].stretch or not need_stretch}
    results: dict[str, ProbeResult] = {}
    unknown: dict[str, tuple[int, int]] = {}
    fresh = {}
    pool = ThreadPoolExecutor(THREADS)
    try:
        # Threads hide the latency of network storage, and batches keep their own cost small.
        batches = [names[first : first + 512] for first in range(0, len(names), 512)]
        for batch in pool.map(lambda batch: {name: _stat(root, name) for name in batch}, batches):
            for name, status in batch.items():
                if isinstance(status, str):
                    results[name] = status
                elif name in cache and (cache[name][0], cache[name][1].size) == status:
                    results[name] = cache[name][1]
                else:
                    unknown[name] = status
        for attempt in range(2):
            if attempt and unknown:
                time.sleep(RETRY_SECONDS)
            probes = pool.map(lambda name: (name, _probe(root, name, unknown[name][1])), list(unknown))
            for name, result in console.progress(
                probes, desc=f"Probing {root}", total=len(unknown), leave=False, unit="video", delay=1
            ):
                results[name] = result
                # A failure is retried and never cached, since its cause may be the storage and not the file.
                if isinstance(result, ProbedVideo):
                    fresh[name] = (unknown.pop(name)[0], result)
    finally:
        pool.shutdown(cancel_futures=True)
        # The cache is written after an interrupt too, since the first pass over a large set is long.
        # Two writers at once may lose some entries, and a read-only cache all of them. That costs only probes.
        if fresh:
            with contextlib.suppress(OSError), replacing(cache_path) as file:
                file.write(_CACHE.dump_json(_read_cache(cache_path) | fresh))
    return results


def _stat(root: Path, name: str) -> tuple[int, int] | str:
    """Returns the modification time and the size, or the reason that there is no file to probe."""
    try:
        status = os.stat(os.path.join(root, name))  # noqa: PTH116, PTH118 - Path doubles the time
    except (FileNotFoundError, NotADirectoryError):
        return "absent"
    except OSError as error:
        return f"broken: {error.strerror}"
    except UnicodeEncodeError as error:
        return f"broken: its name is not {error.encoding}, which this system's locale asks for"
    if stat.S_ISDIR(status.st_mode):
        return status.st_mtime_ns, 0
    return (status.st_mtime_ns, status.st_size) if status.st_size else "empty"


def _probe(root: Path, name: str, size: int) -> ProbeResult:
    path = root / name
    try:
        info = probe(path) if size else probe(path, Fraction(1))
    except VideoError as error:
        return "broken: " + str(error).replace(f"{path}: ", "").replace(str(path), name)
    return ProbedVideo(*info.duration.as_integer_ratio(), info.width, info.height, size, float(info.stretch))


def _read_cache(path: Path) -> dict[str, tuple[int, ProbedVideo]]:
    try:
        return _CACHE.validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return {}
